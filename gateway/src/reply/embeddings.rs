//! The replies of `/v1/embeddings`.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use standfast_journal::End;
use standfast_store::Outcome;

use crate::admission::Admitted;
use crate::body::{self, Response};
use crate::conversation::Exchange;
use crate::encoders;
use crate::error::ApiError;
use crate::state::Gateway;
use crate::tracker::Tracker;

/// More than this take long enough to encode that they would delay streams.
const LARGE_REPLY_VALUES: usize = 4096;

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Embedding>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub async fn respond(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let mut tracker = Tracker::new(Arc::clone(&gateway), &admitted);
    let Admitted { admission, model, .. } = admitted;
    tracker.start().await?;
    let read = async {
        let progress = tracker.wait(|progress| progress[0].filter(|progress| progress.end.is_some())).await?;
        if progress.end != Some(End::Stop) {
            return Err(ApiError::Failed);
        }
        (0..progress.generated).map(|input| Ok(model.desk.journal().vector(admission.places[0].slot, input)?)).collect()
    };
    let vectors: Result<Vec<_>, _> = read.await;
    tracker.settle(if vectors.is_ok() { Outcome::Complete } else { Outcome::Failed });
    let (vectors, tenant) = (vectors?, admission.tenant.clone());
    let is_large = vectors.iter().map(Vec::len).sum::<usize>() > LARGE_REPLY_VALUES;
    let encode = move || {
        let embedding = |(index, values): (usize, Vec<f32>)| {
            let embedding = match admission.form.base64 {
                true => Vector::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice(&values))),
                false => Vector::Floats(values),
            };
            Embedding { object: "embedding", index, embedding }
        };
        let (data, tokens) = (vectors.into_iter().enumerate().map(embedding).collect(), admission.prompt_tokens());
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(body::json(&List { object: "list", data, model: &model.id, usage }))
    };
    if is_large { encoders::run(gateway, &tenant, exchange.task(), encode).await } else { encode() }
}
