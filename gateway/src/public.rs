//! The public port's routes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::HeaderMap;
use hyper::body::Body;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use standfast_control::{ModelStatus, Port, Role, Status, Tenant};

use crate::admission::Admitted;
use crate::body::{self, Request, RequestBody, Response};
use crate::books::{Demand, Limit};
use crate::conversation::Exchange;
use crate::directory::{Caller, Directory};
use crate::error::ApiError;
use crate::observe::Refusal;
use crate::ports::require_method;
use crate::request::{Api, Job, tokens};
use crate::resources::{TenantResources, tenant_id};
use crate::state::{Gateway, Model};
use crate::{encoders, load, node, output_memory, reply};

/// A larger request takes long enough to encode that it would delay the streams on its thread.
const LARGE_BODY_BYTES: usize = 2 << 10;
/// A larger one leaves tens of megabytes of freed memory behind.
const HUGE_BODY_BYTES: usize = 64 << 10;
/// What a body of unknown length counts for, until it is read.
const CHUNKED_BODY_BYTES: u64 = 1 << 20;

type Identify = fn(&Directory, &HeaderMap) -> Result<Caller, ApiError>;

enum Route {
    Job(Api),
    Tokens(tokens::Route),
}

pub async fn route(gateway: Arc<Gateway>, request: Request) -> Result<Response, ApiError> {
    let exchange = exchange_of(&request);
    if let Some(inherited) = exchange.admitted() {
        return reply::respond(gateway, inherited, exchange).await;
    }
    let get = require_method(&request, "GET");
    match request.uri().path() {
        "/health" => get.map(|()| body::json(&json!({"status": "ok"}))),
        "/ready" => get.and_then(|()| ready(&gateway, request.uri().query())),
        path if path.starts_with("/node/") => node::route(gateway, request).await,
        "/metrics" if gateway.settings.load().public_metrics => get.map(|()| load::report(&gateway)),
        _ => openai(gateway, Directory::caller, request).await,
    }
}

pub async fn openai(gateway: Arc<Gateway>, identify: Identify, request: Request) -> Result<Response, ApiError> {
    let caller = identify(&gateway.directory, request.headers());
    if let Ok(caller) = &caller {
        exchange_of(&request).note_caller(tenant_id(&caller.tenant.name));
    }
    let route = match request.uri().path() {
        "/v1/models" => {
            return require_method(&request, "GET").and(caller).map(|caller| list_models(&gateway, &caller));
        }
        path if let Some(id) = path.strip_prefix("/v1/models/") => {
            return require_method(&request, "GET").and(caller).and_then(|caller| show_model(&gateway, &caller, id));
        }
        "/v1/chat/completions" => Route::Job(Api::Chat),
        "/v1/completions" => Route::Job(Api::Text),
        "/v1/responses" => Route::Job(Api::Responses),
        "/v1/embeddings" => Route::Job(Api::Embeddings),
        "/tokenize" => Route::Tokens(tokens::tokenize),
        "/detokenize" => Route::Tokens(tokens::detokenize),
        _ => return Err(ApiError::UnknownRoute),
    };
    let tenant = caller?.tenant;
    let mut response = post(Arc::clone(&gateway), &tenant.name, identify, route, request)
        .await
        .unwrap_or_else(ApiError::into_response);
    if let Some(refusal) = response.extensions_mut().get_mut::<Refusal>() {
        refusal.attribute(&tenant.name, &gateway.tenant_labels);
    }
    Ok(response)
}

pub fn exchange_of(request: &Request) -> Exchange {
    request.extensions().get::<Exchange>().expect("a conversation brings each request").clone()
}

fn ready(gateway: &Gateway, query: Option<&str>) -> Result<Response, ApiError> {
    gateway.directory.check_ready()?;
    let status = gateway.status.load();
    let parameter = |key| form_urlencoded::parse(query.unwrap_or_default().as_bytes()).find(|(name, _)| name == key);
    // For a rollout, which must not go on with servers that lack a model.
    let lacks_some = match parameter("models") {
        Some((_, value)) if value != "all" => return Err(ApiError::invalid("models", "must be `all`")),
        asked => asked.is_some() && !status.has_served_all,
    };
    let serves = |model: &ModelStatus| serves(gateway, &status, model);
    let is_ready = match parameter("model") {
        Some((_, id)) => serves(status.models.iter().find(|model| model.id == id).ok_or(ApiError::unknown_model(&id))?),
        None => status.models.iter().any(serves),
    };
    require_state_dir(&status)?;
    match (status.started, is_ready && !lacks_some) {
        (false, _) => Err(ApiError::Starting),
        (true, false) => Err(ApiError::ModelFailed),
        (true, true) => gateway.books.check_health().map(|()| body::json(&json!({"status": "ready"}))),
    }
}

/// Without it, no process that dies could be replaced.
fn require_state_dir(status: &Status) -> Result<(), ApiError> {
    status.state_dir_error.clone().map(ApiError::Store).map_or(Ok(()), Err)
}

pub fn serves(gateway: &Gateway, status: &Status, model: &ModelStatus) -> bool {
    // Without a keeper the status stands still, and nobody replaces an executor.
    let is_kept = status.processes.iter().any(|process| process.role == Role::Keeper);
    let has_executor = || gateway.model(model.lane).is_some_and(|model| model.desk.journal().leases()[0].is_held());
    model.ready && (is_kept || has_executor())
}

fn list_models(gateway: &Gateway, caller: &Caller) -> Response {
    let models: Vec<_> = gateway.models_of(&caller.tenant).iter().map(|model| describe(model)).collect();
    body::json(&json!({"object": "list", "data": models}))
}

/// The slashes of an id may be escaped or not.
fn show_model(gateway: &Gateway, caller: &Caller, id: &str) -> Result<Response, ApiError> {
    let id = percent_decode_str(id).decode_utf8_lossy();
    let model = gateway.models_of(&caller.tenant).into_iter().find(|model| model.id == id);
    model.map(|model| body::json(&describe(&model))).ok_or_else(|| ApiError::unknown_model(&id))
}

fn describe(model: &Model) -> Value {
    let mut description = json!({
        "id": model.id, "object": "model", "created": model.created_unix_s, "owned_by": "standfast",
        "max_model_len": model.context(),
    });
    if let Some(dimensions) = model.dimensions() {
        description["dimensions"] = dimensions.into();
    }
    description
}

async fn post(
    gateway: Arc<Gateway>,
    tenant: &str,
    identify: Identify,
    route: Route,
    request: Request,
) -> Result<Response, ApiError> {
    let exchange = exchange_of(&request);
    require_method(&request, "POST")?;
    let resources = gateway.resources.of(tenant);
    let busy = gateway.connections.busy(Port::Public);
    resources.check_connections(gateway.connection_limits.public.saturating_sub(busy))?;
    resources.check_unsent()?;
    let (head, body) = request.into_parts();
    let expected_bytes = body.size_hint().upper().unwrap_or(CHUNKED_BODY_BYTES).min(gateway.limits().max_body_size.0);
    let arriving =
        resources.hold_arriving(exchange.head_bytes() + body::UNCOUNTED_BYTES.min(expected_bytes as usize))?;
    let tokenizing = matches!(route, Route::Tokens(_)).then(|| resources.hold_tokenizing(expected_bytes as usize));
    let _tokenizing = tokenizing.transpose()?;
    exchange.set_tenant(Arc::clone(&resources));
    let body = gateway.bodies.read(body, &exchange, tenant, gateway.limits()).await?;
    let preparation = gateway.preparations.begin();
    // Again, since a body can take minutes to come, and the key may be revoked by now.
    let caller = identify(&gateway.directory, &head.headers)?;
    let tenant = Arc::clone(&caller.tenant);
    let api = match route {
        Route::Job(api) => api,
        Route::Tokens(answer) => return convert(&gateway, caller, &resources, &exchange, body, answer).await,
    };
    require_state_dir(&gateway.status.load())?;
    // A tenant that is at a limit costs no encoding.
    gateway.books.check(&tenant, Demand::LEAST)?;
    let prepare = move |gateway: &Gateway, body: &[u8]| Job::prepare(gateway, &caller, api, body);
    let body_bytes = body.bytes.len();
    let mut job = digest(&gateway, &tenant.name, &exchange, body, prepare).await?;
    if job.has_unchecked_grammar() {
        let Job { choices, .. } = &job;
        let each = choices[0].0.grammar.as_ref().map_or(0, String::len) + size_of_val(&*choices[0].0.logit_bias);
        let _unchecked = resources.hold_unchecked(body_bytes + choices.len() * each)?;
        job = encoders::run(Arc::clone(&gateway), &tenant.name, exchange.task(), || job.check_grammar()).await?;
    }
    let admitted = submit(&gateway, &tenant, &resources, job).await?;
    exchange.admit(admitted.clone());
    drop((preparation, arriving));
    reply::respond(gateway, admitted, exchange).await
}

async fn submit(
    gateway: &Arc<Gateway>,
    tenant: &Tenant,
    resources: &TenantResources,
    job: Job,
) -> Result<Admitted, ApiError> {
    let output_bytes = output_memory::certain_bytes(gateway, &job)?;
    let mut submission = pin!(Admitted::submit(gateway, tenant, job));
    // It may wait for a shared store, while others of the tenant's requests get in.
    let attempt = poll_fn(|context| {
        output_bytes.map_or(Ok(()), |bytes| output_memory::check_room(gateway, &tenant.name, bytes))?;
        resources.pacer.run(|| submission.as_mut().poll(context))
    });
    attempt.await.inspect(|admitted| output_memory::track(gateway, admitted, output_bytes.unwrap_or(0)))
}

/// `/tokenize` and `/detokenize` count as requests in their tenant's limits, but use none of its tokens.
async fn convert(
    gateway: &Arc<Gateway>,
    caller: Caller,
    resources: &Arc<TenantResources>,
    exchange: &Exchange,
    body: RequestBody,
    answer: tokens::Route,
) -> Result<Response, ApiError> {
    let (tenant, demand) = (Arc::clone(&caller.tenant), Demand { tokens: 0, certain_tokens: 0 });
    gateway.books.check(&tenant, demand)?;
    if let Some(limit) = tenant.max_concurrent.filter(|limit| resources.tokenizing.get() >= limit.get() as usize) {
        let (limit, wait) = (Limit::Concurrency(limit.get()), Duration::from_secs(1));
        return Err(ApiError::Limited { limit, wait, headers: Vec::new() });
    }
    exchange.hold_until_sent(resources.tokenizing.hold(1));
    let (headers, resources) = (gateway.books.take(&tenant, demand), Arc::clone(resources));
    let answer = move |gateway: &Gateway, body: &[u8]| {
        // Replies may have piled up while it has waited.
        resources.check_unsent()?;
        Ok(body::json(&answer(gateway, &caller, body)?))
    };
    let mut response = digest(gateway, &tenant.name, exchange, body, answer).await?;
    body::add_headers(&mut response, &headers);
    Ok(response)
}

/// Does `work` on a body: on this thread if it is small, and otherwise on an encoder's thread.
pub async fn digest<T: Send + 'static>(
    gateway: &Arc<Gateway>,
    tenant: &str,
    exchange: &Exchange,
    body: RequestBody,
    work: impl FnOnce(&Gateway, &[u8]) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (shared, body_bytes) = (Arc::clone(gateway), body.bytes.len());
    if body_bytes <= LARGE_BODY_BYTES {
        let resources = gateway.resources.of(tenant);
        resources.pacer.ready().await;
        return resources.pacer.run(|| work(gateway, &body.bytes));
    }
    let work_and_tidy = move || {
        let outcome = work(&shared, &body.bytes);
        drop(body);
        if body_bytes > HUGE_BODY_BYTES {
            standfast_ipc::trim_heap();
        }
        outcome
    };
    encoders::run(Arc::clone(gateway), tenant, exchange.task(), work_and_tidy).await
}
