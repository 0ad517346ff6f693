//! A worker's routes under `/node/`. They take a front's requests as tokens, and bill nobody.

mod writer;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use standfast_control::{ASSIGNMENTS_PATH, ModelStatus, OFFERS_PATH, Offer};

use standfast_journal::Assignment;

pub use self::writer::respond;
use super::reply::{PendingReply, ReplyFormat};
use super::{ApiState, Exchange, body, require_method};
use crate::engine::{AdmittedRequest, Engine, ModelInstance};
use crate::error::ApiError;
use crate::transport::{Request, Response};

/// A front has applied its own limit to the client's body. This one has room for millions of tokens.
pub const ASSIGNMENT_SIZE_MAX: ByteSize = ByteSize::mib(32);
/// The name under which all fronts share one tenant's limits on large bodies.
const FRONTS: &str = "(fronts)";

pub async fn route(state: &ApiState, request: Request) -> Result<Response, ApiError> {
    if state.control.settings.load().node_token.is_none() {
        return Err(ApiError::UnknownRoute);
    }
    if !Exchange::of(&request).is_with_front() {
        return Err(ApiError::Forbidden("these routes answer only over the node link's TLS; upgrade the front"));
    }
    match request.uri().path() {
        OFFERS_PATH => require_method(&request, "GET").map(|()| body::json(&offers(&state.engine))),
        ASSIGNMENTS_PATH => take_assignment(state, request).await,
        _ => Err(ApiError::UnknownRoute),
    }
}

fn offers(engine: &Engine) -> Vec<Offer> {
    let status = engine.models.status();
    let offer = |instance: &ModelStatus| {
        let model = engine.models.instance(instance.instance_id)?;
        let (counters, dims) = (model.journal().counters(), model.journal().dims());
        Some(Offer {
            model: instance.id.clone(),
            ready: engine.models.is_serving(&status, instance) && !engine.control.draining.is_cancelled(),
            vocabulary: model.fingerprint.vocabulary,
            numerics: model.numerics(&status, instance),
            context: dims.context,
            kv_pages: dims.pages,
            running_max: model.batch.running(),
            requests_max: engine.control.limits().requests_max(model.batch),
            requests: counters.running.load(Relaxed).saturating_add(counters.waiting.load(Relaxed)) as usize,
        })
    };
    status.models.iter().filter_map(offer).collect()
}

async fn take_assignment(state: &ApiState, request: Request) -> Result<Response, ApiError> {
    let exchange = Exchange::of(&request);
    require_method(&request, "POST")?;
    let body = state.assignments.read(request.into_body(), &exchange, FRONTS, None, state.control.limits()).await?;
    let parse = |body: &[u8]| {
        serde_json::from_slice(body).map_err(|error| ApiError::Malformed(format!("it is no assignment: {error}")))
    };
    let assignment = state.process_body(&state.tenants.resources.of(FRONTS), &exchange, body, parse).await?;
    let reply = PendingReply::new(admit(&state.engine, assignment)?, ReplyFormat::Node);
    exchange.admit(reply.clone());
    Ok(reply.respond(state, exchange).await)
}

fn admit(engine: &Engine, mut assignment: Assignment) -> Result<AdmittedRequest, ApiError> {
    let model = instance_for(engine, &assignment)?;
    // The next gateway would take slots with the same id for one request, and a front may send the same request twice.
    assignment.request.id += &format!("-{:016x}", fastrand::u64(..));
    assignment.request.is_from_front = true;
    if !model.journal().has_room_for(&assignment) {
        return Err(ApiError::invalid("tokens", "do not fit this model"));
    }
    engine.submit_from_front(model, assignment.request, assignment.tokens)
}

/// Checks the model's numerics again: the front has chosen this node by its offer, and it may have restarted since.
fn instance_for(
    engine: &Engine,
    Assignment { model: id, numerics: wanted, request, .. }: &Assignment,
) -> Result<Arc<ModelInstance>, ApiError> {
    let status = engine.models.status();
    let instance =
        status.own_instance(id, &request.tenant).or_else(|| status.models.iter().find(|instance| instance.id == *id));
    let instance = instance.ok_or_else(|| ApiError::unknown_model(id))?;
    let model =
        engine.models.instance(instance.instance_id).filter(|model| instance.ready && !model.journal().is_shut());
    let model = model.ok_or(ApiError::Starting)?;
    match model.numerics(&status, instance) {
        own if own == *wanted => Ok(model),
        own => Err(ApiError::Conflict(format!("this node's numerics are `{own}`, which give other bits"))),
    }
}
