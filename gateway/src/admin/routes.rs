//! The admin port's routes.

use std::sync::Arc;

use hyper::Method;
use serde_json::{Map, Value, json};
use standfast_control::{CONSOLE_TENANT, Change, DEFAULT_TENANT, NO_FREE_INSTANCE, Requester, Status, Tenant};
use standfast_store::{Call, Caller};

use super::command::AdminCommand;
use super::{Admin, console, guard, redact, status};
use crate::api::{self, ApiState, Exchange, body, require_method};
use crate::error::ApiError;
use crate::metrics::PROMETHEUS_TEXT;
use crate::tenants::StoreSync;
use crate::transport::{Request, Response};

/// A small limit, since the body is parsed on the main thread.
const BODY_BYTES_MAX: usize = 64 << 10;

pub async fn route(admin: Arc<Admin>, request: Request) -> Result<Response, ApiError> {
    let (state, is_loopback) = (&admin.api, admin.is_loopback);
    let exchange = Exchange::of(&request);
    if let Some(inherited) = exchange.admitted() {
        return Ok(inherited.respond(state, exchange).await);
    }
    guard::check(&request, is_loopback)?;
    let is_admin = state.tenants.auth.is_admin(request.headers());
    if let Some(asset) = console::asset(request.uri().path()).filter(|_| is_loopback || is_admin) {
        return require_method(&request, "GET").map(|()| asset.response());
    }
    let has_token = is_admin || guard::is_monitor(&state.control, &request);
    let page = match request.uri().path() {
        _ if !is_loopback && !has_token => return Err(ApiError::Unauthorized),
        "/admin/status" if has_token => body::json(&status::current(state)),
        "/admin/status" => body::json(&redact::status(&status::current(state))),
        "/metrics" if has_token => body::text(PROMETHEUS_TEXT, admin.render_metrics()),
        "/metrics" => body::text(PROMETHEUS_TEXT, redacted_metrics(&admin)),
        _ if !is_admin => return Err(ApiError::Unauthorized),
        path if path.starts_with("/v1/") => {
            return Ok(api::handle_console(state, request).await);
        }
        _ => return run_command(state, request, exchange).await,
    };
    require_method(&request, "GET").map(|()| page)
}

/// The label of callers without a key is no secret, unless a tenant has that name, here or on a front.
fn redacted_metrics(admin: &Admin) -> String {
    let state = &admin.api;
    let is_nobody =
        state.tenants.auth.tenant(DEFAULT_TENANT).is_none() && state.control.settings.load().node_token.is_none();
    redact::metrics(&admin.render_metrics(), is_nobody.then_some(DEFAULT_TENANT))
}

async fn run_command(state: &ApiState, request: Request, exchange: Exchange) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let fields =
        fields(&state.bodies.read(body, &exchange, CONSOLE_TENANT, None, state.control.limits()).await?.bytes)?;
    let method = if head.method == Method::HEAD { Method::GET } else { head.method };
    // The call's id is the same if the next gateway has to repeat the request, since that resumes the same connection
    // at the same checkpoint.
    let (task, server_id) = (exchange.task(), state.control.settings.load().server_id);
    let requester =
        Requester { actor: "admin API".into(), call: format!("{server_id:x}-{}-{}", task.subject, task.reached) };
    match AdminCommand::parse(&method, &head.uri, fields)? {
        AdminCommand::Store(call) => call_store(state, call, requester).await,
        AdminCommand::Keeper(change) => {
            state.control.keeper.ask(change, &requester).await?;
            Ok(body::json(&json!({"models": state.engine.models.status().models})))
        }
        AdminCommand::Models => Ok(body::json(&json!({"models": state.engine.models.status().models}))),
    }
}

fn fields(body: &[u8]) -> Result<Map<String, Value>, ApiError> {
    match body.trim_ascii() {
        [] => Ok(Map::new()),
        json if json.len() > BODY_BYTES_MAX => Err(ApiError::BodyTooLarge(bytesize::ByteSize(BODY_BYTES_MAX as u64))),
        json => serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
            .map_err(|error| ApiError::Malformed(format!("the body is not a JSON object: {error}"))),
    }
}

/// A change takes effect before it is answered, and a client that hangs up does not leave it half done.
async fn call_store(state: &ApiState, call: Call, requester: Requester) -> Result<Response, ApiError> {
    let subject = match &call {
        Call::PutTenant(name, _) | Call::PatchTenant(name, _) | Call::DeleteTenant(name) => Some(name.clone()),
        _ => None,
    };
    if matches!(call, Call::Usage(_)) {
        state.tenants.billing.sync().await;
    }
    let (control, tenants, name) = (Arc::clone(&state.control), Arc::clone(&state.tenants), subject.clone());
    let work = move || {
        let is_dedicated =
            || name.as_ref().and_then(|name| tenants.auth.tenant(name)).is_some_and(|tenant| tenant.dedicated);
        let (settings, was_dedicated) = (control.settings.load_full(), is_dedicated());
        let (mut store, caller) =
            (tenants.billing.open_store()?, Caller { requester: &requester, configured: &settings.tenants });
        let answer = match &settings.store {
            Some(_) if call.needs_shared_store() => StoreSync::answer(&settings, &call, &caller)?,
            _ => store.answer(call, &caller)?,
        };
        tenants.auth.catch_up(&store)?;
        let keeper_reply =
            (was_dedicated || is_dedicated()).then(|| control.keeper.ask(Change::DedicatedTenantsChanged, &requester));
        Ok::<_, ApiError>((body::json(&answer), keeper_reply))
    };
    let (response, keeper_reply) = tokio::task::spawn_blocking(work).await.unwrap_or(Err(ApiError::Failed))?;
    if let Some(keeper_reply) = keeper_reply {
        keeper_reply.await?;
        let tenant = subject.and_then(|name| state.tenants.auth.tenant(&name)).filter(|tenant| tenant.dedicated);
        if let Some(cause) = tenant.and_then(|tenant| missing_executor_cause(&state.engine.models.status(), &tenant)) {
            return Err(ApiError::Conflict(format!("the tenant is stored, but lacks an executor of its own: {cause}")));
        }
    }
    Ok(response)
}

fn missing_executor_cause(status: &Status, tenant: &Tenant) -> Option<String> {
    let mut models = status.models.iter().filter(|model| model.weight_bytes > 0 && tenant.may_use(&model.id));
    models.find_map(|model| {
        status
            .own_instance(&model.id, &tenant.name)
            .map_or(Some(NO_FREE_INSTANCE.into()), |instance| instance.error.clone())
    })
}
