//! Bounds the log-probabilities and vectors that a tenant's requests keep in the journals until their replies are sent.
//!
//! Most replies end long before `max_tokens`, so a request first counts for what it is certain to need, and then for
//! what it has. At the limit, the tenant's new requests of this kind are refused, and its newest replies that still
//! grow are ended.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use standfast_journal::{Progress, Request, TOP_LOGPROBS_MAX};

use super::admission::{AdmittedRequest, RequestInfo};
use super::journal_client::RequestHandle;
use super::request::PreparedRequest;

use crate::control::Control;
use crate::error::ApiError;

pub const OUTPUT_MEMORY_FULL: &str = "this tenant's open requests hold too many log-probabilities or vectors";
/// What one token's log-probabilities take in a journal, whatever `top_logprobs` is.
const LOGPROB_ROW_BYTES: usize = (2 + TOP_LOGPROBS_MAX) * size_of::<u64>();
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Each tenant's requests, in order of arrival. A task watches each tenant's entry, and removes it when it is empty.
pub struct OutputMemory {
    control: Arc<Control>,
    tenants: Mutex<HashMap<String, Vec<TrackedRequest>>>,
}

struct TrackedRequest {
    handle: Weak<RequestHandle>,
    info: Arc<RequestInfo>,
    row_bytes: usize,
    certain_bytes: usize,
    /// Vectors cannot be cut short, and a reply is halted only once.
    may_halt: bool,
}

impl OutputMemory {
    pub fn new(control: Arc<Control>) -> Self {
        Self { control, tenants: Mutex::default() }
    }

    /// The bytes that a request is certain to need, or `None` if it has no such output. It fails if they could never
    /// fit.
    pub fn certain_bytes(&self, prepared: &PreparedRequest) -> Result<Option<usize>, ApiError> {
        let Some(row_bytes) = row_bytes(prepared.options.recorded_logprobs(), prepared.model.dimensions()) else {
            return Ok(None);
        };
        let rows = |(request, prompt): &(Request, Arc<[u32]>)| {
            let is_endless = request.ignore_eos && request.stop_tokens.is_empty() && prepared.options.stops.is_empty();
            let (echoed, drawn) = (usize::from(request.scores_prompt), usize::from(is_endless));
            request.inputs.len() + echoed * prompt.len() + drawn * request.max_tokens
        };
        let (bytes, limit) =
            (prepared.choices.iter().map(rows).sum::<usize>() * row_bytes, self.control.limits().max_output_memory);
        if bytes as u64 > limit.0 {
            let (param, what) = match prepared.model.dimensions() {
                Some(_) => ("input", "vectors"),
                None => ("logprobs", "log-probabilities"),
            };
            let size = ByteSize(bytes as u64);
            return Err(ApiError::invalid(param, format!("the {what} would take {size}, and the limit is {limit}")));
        }
        Ok(Some(bytes))
    }

    /// A request of low priority leaves half to the others, unless it is alone.
    pub fn check_room(&self, tenant: &str, bytes: usize, is_low_priority: bool) -> Result<(), ApiError> {
        let (tenants, limit) = (self.tenants(), self.control.limits().max_output_memory);
        let held: usize = tenants.get(tenant).into_iter().flatten().map(|tracked| tracked.measure().0).sum();
        let room = if is_low_priority && held > 0 { limit.0 / 2 } else { limit.0 };
        if (held + bytes) as u64 > room { Err(ApiError::Overloaded(OUTPUT_MEMORY_FULL)) } else { Ok(()) }
    }

    pub fn track(
        self: &Arc<Self>,
        AdmittedRequest { info, model, handle, .. }: &AdmittedRequest,
        certain_bytes: usize,
    ) {
        let Some((row_bytes, handle)) =
            row_bytes(info.options.recorded_logprobs(), model.dimensions()).zip(handle.as_ref())
        else {
            return;
        };
        let mut tenants = self.tenants();
        let requests = tenants.entry(info.tenant.clone()).or_insert_with(|| {
            tokio::spawn(Arc::clone(self).watch(info.tenant.clone()));
            Vec::new()
        });
        requests.retain(TrackedRequest::is_open);
        let (handle, info) = (Arc::downgrade(handle), Arc::clone(info));
        requests.push(TrackedRequest {
            handle,
            info,
            row_bytes,
            certain_bytes,
            may_halt: model.dimensions().is_none(),
        });
    }

    async fn watch(self: Arc<Self>, tenant: String) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let mut tenants = self.tenants();
            let requests = tenants.get_mut(&tenant).expect("only this task removes it");
            requests.retain(TrackedRequest::is_open);
            if requests.is_empty() {
                tenants.remove(&tenant);
                return;
            }
            let measures: Vec<_> = requests.iter().map(TrackedRequest::measure).collect();
            let mut total: usize = measures.iter().map(|(bytes, _)| bytes).sum();
            for (tracked, (bytes, grows)) in requests.iter_mut().zip(measures).rev() {
                if grows && total as u64 > self.control.limits().max_output_memory.0 {
                    tracked.halt();
                    total -= bytes;
                }
            }
        }
    }

    fn tenants(&self) -> MutexGuard<'_, HashMap<String, Vec<TrackedRequest>>> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The bytes for one token or input, or `None` for a request without such output.
fn row_bytes(top_logprobs: Option<usize>, dimensions: Option<usize>) -> Option<usize> {
    dimensions.map(|values| values * size_of::<f32>()).or(top_logprobs.map(|_| LOGPROB_ROW_BYTES))
}

impl TrackedRequest {
    fn is_open(&self) -> bool {
        self.handle.strong_count() > 0
    }

    /// The bytes that it counts for, and whether they are rising.
    fn measure(&self) -> (usize, bool) {
        let Some(handle) = self.handle.upgrade() else { return (0, false) };
        let (slots, echoes) = (handle.produced(), self.info.options.scores_prompt());
        let rows = |(choice, progress): (usize, &Option<Progress>)| {
            progress.map_or(0, |progress| progress.generated + usize::from(echoes) * self.info.prompt_len(choice))
        };
        let bytes = slots.iter().enumerate().map(rows).sum::<usize>() * self.row_bytes;
        let is_live = slots.iter().any(|progress| progress.is_none_or(|progress| progress.end.is_none()));
        let may_halt = is_live && self.may_halt;
        (bytes.max(self.certain_bytes), may_halt && bytes > self.certain_bytes)
    }

    fn halt(&mut self) {
        self.may_halt = false;
        if let Some(handle) = self.handle.upgrade() {
            (0..handle.slot_refs.len()).for_each(|choice| handle.halt(choice));
        }
    }
}
