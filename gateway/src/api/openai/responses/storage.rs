//! Stores a response before its client sees it end. A gateway that takes over stores it again, which changes nothing.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use standfast_store::{NewResponse, Owner};

use super::ResponseFormat;
use super::writer::ResponseWriter;
use crate::api::sse::{EventWriter, Events};
use crate::engine::{Engine, TokenOutput, Usage};
use crate::error::ApiError;

#[derive(Serialize, Deserialize)]
pub struct Storage {
    pub owner: Owner,
    /// The whole conversation.
    pub input: Box<RawValue>,
    /// The request has `store: true`. Otherwise a response that cannot be stored is sent all the same, and says so.
    pub is_required: bool,
}

pub struct StoringWriter {
    pub inner: ResponseWriter,
    format: Arc<ResponseFormat>,
    engine: Arc<Engine>,
}

impl StoringWriter {
    pub fn new(mut inner: ResponseWriter, format: Arc<ResponseFormat>, engine: Arc<Engine>) -> Self {
        inner.is_stored = format.storage.is_some();
        Self { inner, format, engine }
    }
}

impl EventWriter for StoringWriter {
    const CAN_SKIP: bool = ResponseWriter::CAN_SKIP;

    fn open(&mut self, events: &mut Events) {
        self.inner.open(events);
    }

    fn take(&mut self, output: TokenOutput, events: &mut Events) {
        self.inner.take(output, events);
    }

    async fn before_close(&mut self, usage: Usage) -> Result<(), ApiError> {
        let Some(Storage { owner, is_required, .. }) = &self.format.storage else { return Ok(()) };
        let (info, model, format) =
            (Arc::clone(&self.inner.info), self.inner.model.id.clone(), Arc::clone(&self.format));
        let (response, bytes_max) = (self.inner.json(Some(usage)), self.engine.control.limits().max_stored_size.0);
        let added = self.engine.replies.run(owner, move |store, owner, expiry| {
            let input = format.storage.as_ref().map_or("", |storage| storage.input.get());
            let new = NewResponse { id: &info.id, model: &model, response: &response, input, job: None };
            store.add_response(owner, &new, bytes_max, expiry)
        });
        let added = added.await;
        self.inner.is_stored = matches!(added, Ok(true));
        match added {
            Ok(false) if *is_required => {
                Err(ApiError::invalid("store", "the response is larger than all that this tenant may store"))
            }
            Err(error) if *is_required => Err(error),
            _ => Ok(()),
        }
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.inner.close(usage, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.inner.is_stored = false;
        self.inner.fail(error, events);
    }
}
