//! Runs a request that has no connection.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::StatusCode;

use super::body::RequestBody;
use super::dialect::Route;
use super::fields::Fields;
use super::prepare::{self, Parser};
use super::reply::PendingReply;
use super::{ApiState, Exchange, routes};
use crate::engine::{AdmittedRequest, Identity, ModelInstance, ParsedRequest};
use crate::error::ApiError;
use crate::tenants::Caller;
use crate::transport::ResumeState;

/// Bills no tokens for a reply that is dropped before its end.
struct Undelivered(AdmittedRequest);

/// Answers `body` as a `POST` to `path` would be answered without streaming, and returns once the bill is on the disk.
/// However often it is run with one `identity`, it has one bill. Call it on the main thread.
///
/// An error means that the request was not admitted. `adjust` is applied to the parsed request.
pub async fn run(
    state: &Arc<ApiState>,
    caller: &Caller,
    (path, body): (&str, Vec<u8>),
    identity: Identity,
    adjust: fn(&mut ParsedRequest),
) -> Result<(StatusCode, Vec<u8>), ApiError> {
    let (parse, is_embedding) = match routes::find(path) {
        Some((_, Route::Generate(parse))) => (parse, false),
        Some((_, Route::Embed(parse))) => (parse, true),
        _ => return Err(ApiError::UnknownRoute),
    };
    let parse = move |fields: &Fields<'_>, model: &ModelInstance| {
        let (mut parsed, format) = parse(fields, model)?;
        parsed.options.stream = false;
        adjust(&mut parsed);
        Ok((parsed, format))
    };
    let (exchange, resources) = (Exchange::detached(), state.tenants.resources.of(&caller.tenant.name));
    let parser = Parser { parse, is_embedding, identity: Some(identity) };
    let (request, format) = prepare::admit(state, caller, &resources, &exchange, RequestBody::of(body), parser).await?;
    let _undelivered = Undelivered(request.clone());
    let reply = PendingReply::new(request, format);
    let (head, body) = tokio::select! {
        biased;
        response = async {
            let (head, body) = reply.clone().respond(state, exchange.clone()).await.into_parts();
            let Ok(body) = body.collect().await;
            (head, body)
        } => response,
        () = exchange.aborted() => return Err(ApiError::Failed),
    };
    reply.on_status(head.status);
    reply.before_end().await;
    Ok((head.status, body.to_bytes().into()))
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        self.0.mark_undelivered();
    }
}
