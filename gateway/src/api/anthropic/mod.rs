//! Anthropic's dialect of the API: `/v1/messages`.

mod error;
mod messages;
pub mod parser;
mod ping;
mod tools;
mod writer;

use std::sync::Arc;

use hyper::HeaderMap;
use standfast_store::KeyDigest;

use self::error::error_body;
use self::writer::MessageWriter;
use super::dialect::Dialect;
use super::reply::ReplyContext;
use super::sse::{self, EventWriter, Events};
use crate::engine::Generation;
use crate::error::ApiError;
use crate::tenants::{Pacer, TimeSlices, bearer};
use crate::transport::Response;

pub const DIALECT: Dialect = Dialect { api_key, error_body };

/// A client that is given a token also sends any key that its environment has for another server, so the token wins.
fn api_key(headers: &HeaderMap) -> Option<KeyDigest> {
    bearer(headers).or_else(|| Some(KeyDigest::of(headers.get("x-api-key")?.to_str().ok()?.trim())))
}

pub async fn respond(context: ReplyContext, pacer: Arc<Pacer>) -> Result<Response, ApiError> {
    let ReplyContext { engine, request, cursor, exchange } = context;
    let (mut generation, mut slices) = (Generation::new(engine, &request), TimeSlices::new(Arc::clone(&pacer)));
    if cursor.is_none() {
        generation.tracker.start().await?;
    }
    let is_streamed = request.info.options.stream;
    let mut writer = MessageWriter::new(request.info, request.model, generation.usage());
    if is_streamed {
        return Ok(pacer.run(|| sse::respond(writer, generation, slices, cursor, exchange)).map(ping::while_silent));
    }
    // It is made in memory. It has one choice and no log-probabilities, so the context bounds its size.
    while !generation.is_over() {
        slices.pause_if_due(false).await;
        writer.take(slices.input(generation.next()).await?, &mut Events::muted_if(true));
    }
    Ok(writer.whole(generation.usage()))
}
