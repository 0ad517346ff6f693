//! `/v1/responses`.

mod custom_input;
mod input;
pub mod parser;
mod tools;
mod writer;

use std::sync::Arc;

use self::parser::EchoedParams;
use self::writer::ResponseWriter;
use crate::api::reply::ReplyContext;
use crate::api::sse::{self, EventWriter, Events};
use crate::engine::Generation;
use crate::error::ApiError;
use crate::tenants::{Pacer, TimeSlices};
use crate::transport::Response;

pub async fn respond(
    echoed: Arc<EchoedParams>,
    context: ReplyContext,
    pacer: Arc<Pacer>,
) -> Result<Response, ApiError> {
    let ReplyContext { engine, request, cursor, exchange } = context;
    let (mut generation, mut slices) = (Generation::new(engine, &request), TimeSlices::new(Arc::clone(&pacer)));
    if cursor.is_none() {
        generation.tracker.start().await?;
    }
    let is_streamed = request.info.options.stream;
    let mut writer = ResponseWriter::new(echoed, request.info, request.model);
    if is_streamed {
        return Ok(pacer.run(|| sse::respond(writer, generation, slices, cursor, exchange)));
    }
    // It is made in memory. It has one choice and no log-probabilities, so the context bounds its size.
    while !generation.is_over() {
        slices.pause_if_due(false).await;
        writer.take(slices.input(generation.next()).await?, &mut Events::muted_if(true));
    }
    Ok(writer.whole(generation.usage()))
}

/// Serializes an `Arc` as its content.
pub mod shared {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(value: &Arc<T>, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(value, serializer)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<T>, D::Error> {
        T::deserialize(deserializer).map(Arc::new)
    }
}
