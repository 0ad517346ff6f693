//! The public port's routes.

use std::sync::Arc;

use serde_json::json;
use standfast_control::{ModelStatus, Role};

use crate::admission::Admitted;
use crate::auth::Caller;
use crate::body::{self, Request, Response};
use crate::conversation::Exchange;
use crate::error::ApiError;
use crate::ports::require_method;
use crate::request::{Api, Job};
use crate::state::Gateway;
use crate::{encoders, reply};

/// A larger request takes long enough to encode that it would delay the streams on its thread.
const LARGE_BODY_BYTES: usize = 2 << 10;
/// A larger one leaves tens of megabytes of freed memory behind.
const HUGE_BODY_BYTES: usize = 64 << 10;

pub async fn route(gateway: Arc<Gateway>, request: Request) -> Result<Response, ApiError> {
    let exchange = request.extensions().get::<Exchange>().expect("a conversation brings each request").clone();
    if let Some(inherited) = exchange.admitted() {
        return reply::respond(gateway, inherited, exchange).await;
    }
    let get = require_method(&request, "GET");
    let caller = gateway.keys.caller(request.headers());
    match request.uri().path() {
        "/health" => get.map(|()| body::json(&json!({"status": "ok"}))),
        "/ready" => get.and_then(|()| ready(&gateway, request.uri().query())),
        "/v1/models" => get.and(caller).map(|caller| list_models(&gateway, &caller)),
        "/v1/chat/completions" => complete(gateway, caller?, Api::Chat, request, exchange).await,
        "/v1/completions" => complete(gateway, caller?, Api::Text, request, exchange).await,
        _ => Err(ApiError::UnknownRoute),
    }
}

fn ready(gateway: &Gateway, query: Option<&str>) -> Result<Response, ApiError> {
    let status = gateway.status.load();
    let wanted = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).find(|(name, _)| name == "model");
    // Without a keeper the status stands still, and nobody replaces an executor.
    let is_kept = status.processes.iter().any(|process| process.role == Role::Keeper);
    let has_executor = |id: &str| gateway.model(id).is_some_and(|model| model.desk.journal().leases()[0].is_held());
    let serves = |model: &ModelStatus| model.ready && (is_kept || has_executor(&model.id));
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
    let models = gateway.models_of(caller).into_iter().map(|model| {
        json!({
            "id": model.id, "object": "model", "created": model.created_unix_s, "owned_by": "standfast",
            "max_model_len": model.context(),
        })
    });
    body::json(&json!({"object": "list", "data": models.collect::<Vec<_>>()}))
}

async fn complete(
    gateway: Arc<Gateway>,
    caller: Arc<Caller>,
    api: Api,
    request: Request,
    exchange: Exchange,
) -> Result<Response, ApiError> {
    require_method(&request, "POST")?;
    let body = gateway.bodies.read(request.into_body(), &exchange).await?;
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
        encoders::run(Arc::clone(&gateway), exchange.task(), prepare_and_tidy).await?
    } else {
        prepare()?
    };
    let admitted = Admitted::submit(&gateway, job)?;
    exchange.admit(admitted.clone());
    reply::respond(gateway, admitted, exchange).await
}
