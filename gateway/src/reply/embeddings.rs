//! The replies of `/v1/embeddings`. Each input's vector is a section.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::json;
use standfast_journal::End;
use standfast_store::Outcome;

use super::document::{self, Document, Json};
use crate::admission::{Admission, Admitted};
use crate::body::Response;
use crate::conversation::Exchange;
use crate::error::ApiError;
use crate::pacing::Slices;
use crate::state::{Gateway, Model};
use crate::tracker::Tracker;

struct List {
    admission: Arc<Admission>,
    model: Arc<Model>,
    inputs: usize,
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

pub async fn respond(
    gateway: Arc<Gateway>,
    admitted: Admitted,
    slices: Slices,
    exchange: Exchange,
) -> Result<Response, ApiError> {
    let mut tracker = Tracker::new(gateway, &admitted);
    let Admitted { admission, model, cursor, .. } = admitted;
    if cursor.is_none() {
        tracker.start().await?;
    }
    let ended = tracker.wait(|progress| progress[0].filter(|progress| progress.end.is_some())).await;
    let ended =
        ended.and_then(|progress| (progress.end == Some(End::Stop)).then_some(progress).ok_or(ApiError::Failed));
    let list = List { admission, model, inputs: ended.inspect_err(|_| tracker.settle(Outcome::Failed))?.generated };
    document::respond(list, tracker, slices, cursor.and_then(|cursor| cursor.document), exchange).await
}

impl Document for List {
    fn sections(&self) -> usize {
        self.inputs
    }

    fn step(&mut self, index: usize, _: usize, json: &mut Json) -> Result<bool, ApiError> {
        let values = self.model.desk.journal().vector(self.admission.places[0].slot, index)?;
        let embedding = match self.admission.form.base64 {
            true => Vector::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice(&values))),
            false => Vector::Floats(values),
        };
        let before = if index == 0 { r#"{"object":"list","data":["# } else { "," };
        json.value(before, &Embedding { object: "embedding", index, embedding });
        if index + 1 == self.inputs {
            let tokens = self.admission.prompt_tokens();
            json.value(r#"],"model":"#, &self.model.id);
            json.value(r#","usage":"#, &json!({"prompt_tokens": tokens, "total_tokens": tokens}));
            json.raw("}");
        }
        Ok(true)
    }
}
