//! The admin port's routes.

mod console;
mod errand;
mod guard;
mod redact;

use std::sync::Arc;

use hyper::Method;
use serde_json::{Map, Value, json};
use standfast_control::{CONSOLE_TENANT, Change, DEFAULT_TENANT, NO_FREE_LANE, Origin, Status, Tenant};
use standfast_store::{Call, Caller};

use self::errand::Errand;
use crate::body::{self, Request, Response};
use crate::books::Liaison;
use crate::conversation::Exchange;
use crate::error::ApiError;
use crate::ports::require_method;
use crate::state::Gateway;
use crate::{live_status, observe, public, reply};

/// It is parsed on the thread that serves.
const BODY_BYTES_MAX: usize = 64 << 10;

pub async fn route(gateway: Arc<Gateway>, is_loopback: bool, request: Request) -> Result<Response, ApiError> {
    let exchange = public::exchange_of(&request);
    if let Some(inherited) = exchange.admitted() {
        return reply::respond(gateway, inherited, exchange).await;
    }
    guard::check(&request, is_loopback)?;
    let is_admin = gateway.directory.is_admin(request.headers());
    if let Some(asset) = console::asset(request.uri().path()).filter(|_| is_loopback || is_admin) {
        return require_method(&request, "GET").map(|()| asset.response());
    }
    let has_token = is_admin || guard::is_monitor(&gateway, &request);
    let page = match request.uri().path() {
        _ if !is_loopback && !has_token => return Err(ApiError::Unauthorized),
        "/admin/status" if has_token => body::json(&live_status::current(&gateway)),
        "/admin/status" => body::json(&redact::status(&live_status::current(&gateway))),
        "/metrics" if has_token => body::text(observe::CONTENT_TYPE, observe::render(&gateway)),
        "/metrics" => body::text(observe::CONTENT_TYPE, redacted_metrics(&gateway)),
        _ if !is_admin => return Err(ApiError::Unauthorized),
        path if path.starts_with("/v1/") => {
            return public::openai(gateway, |directory, _| Ok(directory.console()), request).await;
        }
        _ => return administer(gateway, request, exchange).await,
    };
    require_method(&request, "GET").map(|()| page)
}

/// Callers without a key are nobody's secret, unless a tenant has their name, here or on a front.
fn redacted_metrics(gateway: &Gateway) -> String {
    let is_nobody = gateway.directory.tenant(DEFAULT_TENANT).is_none() && gateway.settings.load().node_token.is_none();
    redact::metrics(&observe::render(gateway), is_nobody.then_some(DEFAULT_TENANT))
}

async fn administer(gateway: Arc<Gateway>, request: Request, exchange: Exchange) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let fields = fields(&gateway.bodies.read(body, &exchange, CONSOLE_TENANT, gateway.limits()).await?.bytes)?;
    let method = if head.method == Method::HEAD { Method::GET } else { head.method };
    // A successor that has to repeat the request stands at the same bookmark of the same connection.
    let (task, instance) = (exchange.task(), gateway.settings.load().instance);
    let origin = Origin { actor: "admin API".into(), call: format!("{instance:x}-{}-{}", task.subject, task.reached) };
    match Errand::parse(&method, &head.uri, fields)? {
        Errand::Store(call) => consult(gateway, call, origin).await,
        Errand::Keeper(change) => {
            gateway.petitions.ask(change, &origin).await?;
            Ok(body::json(&json!({"models": gateway.status.load().models})))
        }
        Errand::Models => Ok(body::json(&json!({"models": gateway.status.load().models}))),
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

/// A change is in force before it is answered, and a hang-up does not leave it half done.
async fn consult(gateway: Arc<Gateway>, call: Call, origin: Origin) -> Result<Response, ApiError> {
    let subject = match &call {
        Call::PutTenant(name, _) | Call::PatchTenant(name, _) | Call::DeleteTenant(name) => Some(name.clone()),
        _ => None,
    };
    if matches!(call, Call::Usage(_)) {
        gateway.books.sync().await;
    }
    let (shared, name) = (Arc::clone(&gateway), subject.clone());
    let work = move || {
        let is_dedicated =
            || name.as_ref().and_then(|name| shared.directory.tenant(name)).is_some_and(|tenant| tenant.dedicated);
        let (settings, was_dedicated) = (shared.settings.load_full(), is_dedicated());
        let (mut store, caller) =
            (shared.books.open_store()?, Caller { origin: &origin, configured: &settings.tenants });
        let answer = match &settings.store {
            Some(_) if call.needs_shared_store() => Liaison::answer(&settings, &call, &caller)?,
            _ => store.answer(call, &caller)?,
        };
        shared.directory.catch_up(&store)?;
        let staffing = (was_dedicated || is_dedicated()).then(|| shared.petitions.ask(Change::Dedication, &origin));
        Ok::<_, ApiError>((body::json(&answer), staffing))
    };
    let (response, staffing) = tokio::task::spawn_blocking(work).await.unwrap_or(Err(ApiError::Failed))?;
    if let Some(staffing) = staffing {
        staffing.await?;
        let tenant = subject.and_then(|name| gateway.directory.tenant(&name)).filter(|tenant| tenant.dedicated);
        if let Some(cause) = tenant.and_then(|tenant| lack_of_executor(&gateway.status.load(), &tenant)) {
            return Err(ApiError::Refused(format!("the tenant is stored, but lacks an executor of its own: {cause}")));
        }
    }
    Ok(response)
}

fn lack_of_executor(status: &Status, tenant: &Tenant) -> Option<String> {
    let mut models = status.models.iter().filter(|model| model.weight_bytes > 0 && tenant.may_use(&model.id));
    models.find_map(|model| {
        status.own_lane(&model.id, &tenant.name).map_or(Some(NO_FREE_LANE.into()), |lane| lane.error.clone())
    })
}
