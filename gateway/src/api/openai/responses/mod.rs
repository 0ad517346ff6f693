//! `/v1/responses`.

mod background;
mod conversation;
mod create;
mod custom_input;
mod follow;
mod input;
pub mod parser;
mod routes;
mod storage;
mod stored_json;
mod tools;
mod writer;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_store::Outcome;

pub use self::background::{Background, supervise};
pub use self::create::create;
use self::parser::EchoedParams;
pub use self::routes::route;
use self::storage::{Storage, StoringWriter};
use self::writer::ResponseWriter;
use crate::api::body;
use crate::api::reply::ReplyContext;
use crate::api::sse::{self, EventWriter, Events};
use crate::engine::Generation;
use crate::error::ApiError;
use crate::tenants::{Pacer, TimeSlices};
use crate::transport::Response;

#[derive(Serialize, Deserialize)]
pub struct ResponseFormat {
    #[serde(with = "shared")]
    echoed: Arc<EchoedParams>,
    /// If the response is to be stored.
    storage: Option<Storage>,
}

pub async fn respond(
    format: Arc<ResponseFormat>,
    context: ReplyContext,
    pacer: Arc<Pacer>,
) -> Result<Response, ApiError> {
    let ReplyContext { engine, request, cursor, exchange } = context;
    let (mut generation, mut slices) =
        (Generation::new(Arc::clone(&engine), &request), TimeSlices::new(Arc::clone(&pacer)));
    if cursor.is_none() {
        generation.tracker.start().await?;
    }
    let is_streamed = request.info.options.stream;
    let writer = ResponseWriter::new(Arc::clone(&format.echoed), request.info, request.model);
    let mut writer = StoringWriter::new(writer, format, engine);
    if is_streamed {
        return Ok(pacer.run(|| sse::respond(writer, generation, slices, cursor, exchange)));
    }
    // It is made in memory. It has one choice and no log-probabilities, so the context bounds its size.
    while !generation.is_over() {
        slices.pause_if_due(false).await;
        writer.take(slices.input(generation.next()).await?, &mut Events::muted_if(true));
    }
    let usage = generation.usage();
    writer.before_close(usage).await.inspect_err(|_| generation.tracker.finish(Outcome::Failed))?;
    Ok(body::json_bytes(writer.inner.json(Some(usage)).into()))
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
