//! The public port's routes.

use std::sync::Arc;

use hyper::HeaderMap;
use serde_json::json;
use standfast_control::{ModelStatus, Role};

use crate::admission::Admitted;
use crate::body::{self, Request, Response};
use crate::books::Demand;
use crate::conversation::Exchange;
use crate::directory::{Caller, Directory};
use crate::error::ApiError;
use crate::observe::Refusal;
use crate::ports::require_method;
use crate::request::{Api, Job};
use crate::state::Gateway;
use crate::{encoders, reply};

/// A larger request takes long enough to encode that it would delay the streams on its thread.
const LARGE_BODY_BYTES: usize = 2 << 10;
/// A larger one leaves tens of megabytes of freed memory behind.
const HUGE_BODY_BYTES: usize = 64 << 10;

type Identify = fn(&Directory, &HeaderMap) -> Result<Caller, ApiError>;

pub async fn route(gateway: Arc<Gateway>, request: Request) -> Result<Response, ApiError> {
    let exchange = exchange_of(&request);
    if let Some(inherited) = exchange.admitted() {
        return reply::respond(gateway, inherited, exchange).await;
    }
    let get = require_method(&request, "GET");
    match request.uri().path() {
        "/health" => get.map(|()| body::json(&json!({"status": "ok"}))),
        "/ready" => get.and_then(|()| ready(&gateway, request.uri().query())),
        _ => openai(gateway, Directory::caller, request).await,
    }
}

pub async fn openai(gateway: Arc<Gateway>, identify: Identify, request: Request) -> Result<Response, ApiError> {
    let caller = identify(&gateway.directory, request.headers());
    let api = match request.uri().path() {
        "/v1/models" => {
            return require_method(&request, "GET").and(caller).map(|caller| list_models(&gateway, &caller));
        }
        "/v1/chat/completions" => Api::Chat,
        "/v1/completions" => Api::Text,
        _ => return Err(ApiError::UnknownRoute),
    };
    let tenant = caller?.tenant;
    let mut response = complete(Arc::clone(&gateway), &tenant.name, identify, api, request)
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
    let status = gateway.status.load();
    let wanted = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).find(|(name, _)| name == "model");
    // Without a keeper the status stands still, and nobody replaces an executor.
    let is_kept = status.processes.iter().any(|process| process.role == Role::Keeper);
    let has_executor = |lane| gateway.model(lane).is_some_and(|model| model.desk.journal().leases()[0].is_held());
    let serves = |model: &ModelStatus| model.ready && (is_kept || has_executor(model.lane));
    let is_ready = match wanted {
        Some((_, id)) => serves(status.models.iter().find(|model| model.id == id).ok_or(ApiError::unknown_model(&id))?),
        None => status.models.iter().any(serves),
    };
    match (status.started, is_ready) {
        (false, _) => Err(ApiError::Starting),
        (true, false) => Err(ApiError::ModelFailed),
        (true, true) => Ok(body::json(&json!({"status": "ready"}))),
    }
}

fn list_models(gateway: &Gateway, caller: &Caller) -> Response {
    let models = gateway.models_of(&caller.tenant).into_iter().map(|model| {
        json!({
            "id": model.id, "object": "model", "created": model.created_unix_s, "owned_by": "standfast",
            "max_model_len": model.context(),
        })
    });
    body::json(&json!({"object": "list", "data": models.collect::<Vec<_>>()}))
}

async fn complete(
    gateway: Arc<Gateway>,
    tenant: &str,
    identify: Identify,
    api: Api,
    request: Request,
) -> Result<Response, ApiError> {
    let exchange = exchange_of(&request);
    require_method(&request, "POST")?;
    let (head, body) = request.into_parts();
    let body = gateway.bodies.read(body, &exchange, tenant, gateway.limits()).await?;
    // Again, since a body can take minutes to come, and the key may be revoked by now.
    let caller = identify(&gateway.directory, &head.headers)?;
    let tenant = Arc::clone(&caller.tenant);
    // A tenant that is at a limit costs no encoding.
    gateway.books.check(&tenant, Demand::LEAST)?;
    let body_bytes = body.bytes.len();
    let prepare = {
        let gateway = Arc::clone(&gateway);
        move || Job::prepare(&gateway, &caller, api, &body)
    };
    let job = if body_bytes > LARGE_BODY_BYTES {
        let prepare_and_tidy = move || {
            let job = prepare();
            if body_bytes > HUGE_BODY_BYTES {
                standfast_ipc::trim_heap();
            }
            job
        };
        encoders::run(Arc::clone(&gateway), &tenant.name, exchange.task(), prepare_and_tidy).await?
    } else {
        prepare()?
    };
    let admitted = Admitted::submit(&gateway, &tenant, job)?;
    exchange.admit(admitted.clone());
    reply::respond(gateway, admitted, exchange).await
}
