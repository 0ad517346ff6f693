//! A request from the moment that it is in a journal. Its reply is made from this alone, by whichever gateway.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use standfast_ipc::monotonic_now;
use standfast_journal::Place;

use crate::desk::Claim;
use crate::error::ApiError;
use crate::reply::Cursor;
use crate::request::{Form, Job};
use crate::state::{Gateway, Model};

/// What the transcript keeps of it.
#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub model: String,
    pub place: Place,
    pub id: String,
    pub tenant: String,
    pub prompt_tokens: usize,
    pub top_logprobs: Option<usize>,
    pub form: Form,
    pub created_unix_s: u64,
    /// On the monotonic clock.
    pub arrival: Duration,
}

#[derive(Clone)]
pub struct Admitted {
    pub admission: Arc<Admission>,
    pub model: Arc<Model>,
    /// Without one, the reply can only fail.
    pub claim: Option<Arc<Claim>>,
    /// If an earlier gateway has begun the stream: how far it has recorded it.
    pub cursor: Option<Cursor>,
}

impl Admitted {
    /// Should the gateway die before this is recorded, the next one gives up the slot and admits the request afresh.
    pub fn submit(gateway: &Gateway, Job { model, request, prompt, form }: Job) -> Result<Self, ApiError> {
        let claim = model.desk.submit(&request, &prompt, gateway.limits.requests_max());
        let claim = claim.ok_or(ApiError::Overloaded("this model's queue is full"))?;
        let admission = Admission {
            model: model.id.clone(),
            place: claim.place,
            id: request.id,
            tenant: request.tenant,
            prompt_tokens: prompt.len(),
            top_logprobs: request.logprobs,
            form,
            created_unix_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            arrival: monotonic_now(),
        };
        Ok(Self { admission: Arc::new(admission), model, claim: Some(Arc::new(claim)), cursor: None })
    }

    pub fn inherit(gateway: &Gateway, admission: Admission, cursor: Option<Cursor>) -> io::Result<Self> {
        let model = gateway.model(&admission.model).ok_or_else(|| io::Error::other("its model is not served"))?;
        let claim = model.desk.inherit(admission.place).map(Arc::new);
        Ok(Self { admission: Arc::new(admission), model, claim, cursor })
    }
}
