//! Bounds the log-probabilities and vectors that a tenant's requests keep in the journals until their replies are out.
//!
//! Most replies end long before `max_tokens`, so a request counts for what it is certain to need, and then for what
//! it has. A tenant at the limit gets no further such request in, and its youngest replies that still grow are ended.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use standfast_journal::{Progress, Request, TOP_LOGPROBS_MAX};

use crate::admission::{Admission, Admitted};
use crate::desk::Claim;
use crate::error::ApiError;
use crate::request::{Api, Job};
use crate::state::Gateway;

pub const EXHAUSTED: &str = "this tenant's open requests hold too many log-probabilities or vectors";
/// In a journal, whatever `top_logprobs` is.
const SCORED_TOKEN_BYTES: usize = (2 + TOP_LOGPROBS_MAX) * size_of::<u64>();
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// By tenant, in order of arrival. A task watches each entry, and removes it.
#[derive(Default)]
pub struct OutputMemory(Mutex<HashMap<String, Vec<Holder>>>);

struct Holder {
    claim: Weak<Claim>,
    admission: Arc<Admission>,
    row_bytes: usize,
    certain_bytes: usize,
    is_halted: bool,
}

/// `None` for a job without such output. One that could never fit is refused.
pub fn certain_bytes(gateway: &Gateway, job: &Job) -> Result<Option<usize>, ApiError> {
    let Some(row_bytes) = row_bytes(job.form.top_logprobs, job.model.dimensions()) else { return Ok(None) };
    let rows = |(request, prompt): &(Request, Arc<[u32]>)| {
        let is_endless = request.ignore_eos && request.stop_tokens.is_empty() && job.form.stops.is_empty();
        let (echoed, drawn) = (usize::from(request.scores_prompt), usize::from(is_endless));
        request.inputs.len() + echoed * prompt.len() + drawn * request.max_tokens
    };
    let (bytes, limit) = (job.choices.iter().map(rows).sum::<usize>() * row_bytes, gateway.limits().max_output_memory);
    if bytes as u64 > limit.0 {
        let (param, what) = match job.form.api {
            Api::Embeddings => ("input", "vectors"),
            _ => ("logprobs", "log-probabilities"),
        };
        let size = ByteSize(bytes as u64);
        return Err(ApiError::invalid(param, format!("the {what} would take {size}, and the limit is {limit}")));
    }
    Ok(Some(bytes))
}

pub fn check_room(gateway: &Gateway, tenant: &str, bytes: usize) -> Result<(), ApiError> {
    let (tenants, limit) = (gateway.output_memory.tenants(), gateway.limits().max_output_memory);
    let held: usize = tenants.get(tenant).into_iter().flatten().map(|holder| holder.measure().0).sum();
    if (held + bytes) as u64 > limit.0 { Err(ApiError::Overloaded(EXHAUSTED)) } else { Ok(()) }
}

pub fn track(gateway: &Arc<Gateway>, Admitted { admission, model, claim, .. }: &Admitted, certain_bytes: usize) {
    let Some((row_bytes, claim)) = row_bytes(admission.form.top_logprobs, model.dimensions()).zip(claim.as_ref())
    else {
        return;
    };
    let mut tenants = gateway.output_memory.tenants();
    let holders = tenants.entry(admission.tenant.clone()).or_insert_with(|| {
        tokio::spawn(watch(Arc::clone(gateway), admission.tenant.clone()));
        Vec::new()
    });
    holders.retain(Holder::is_open);
    let (claim, admission) = (Arc::downgrade(claim), Arc::clone(admission));
    holders.push(Holder { claim, admission, row_bytes, certain_bytes, is_halted: false });
}

/// `None` for a request without such output.
fn row_bytes(top_logprobs: Option<usize>, dimensions: Option<usize>) -> Option<usize> {
    dimensions.map(|values| values * size_of::<f32>()).or(top_logprobs.map(|_| SCORED_TOKEN_BYTES))
}

async fn watch(gateway: Arc<Gateway>, tenant: String) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let mut tenants = gateway.output_memory.tenants();
        let holders = tenants.get_mut(&tenant).expect("only this task removes it");
        holders.retain(Holder::is_open);
        if holders.is_empty() {
            tenants.remove(&tenant);
            return;
        }
        let measures: Vec<_> = holders.iter().map(Holder::measure).collect();
        let mut total: usize = measures.iter().map(|(bytes, _)| bytes).sum();
        for (holder, (bytes, grows)) in holders.iter_mut().zip(measures).rev() {
            if grows && total as u64 > gateway.limits().max_output_memory.0 {
                holder.halt();
                total -= bytes;
            }
        }
    }
}

impl OutputMemory {
    fn tenants(&self) -> MutexGuard<'_, HashMap<String, Vec<Holder>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Holder {
    fn is_open(&self) -> bool {
        self.claim.strong_count() > 0
    }

    /// The bytes that it counts for, and whether they are rising.
    fn measure(&self) -> (usize, bool) {
        let Some(claim) = self.claim.upgrade() else { return (0, false) };
        let (slots, echoes) = (claim.made(), !self.admission.form.echoes.is_empty());
        let rows = |(choice, progress): (usize, &Option<Progress>)| {
            progress.map_or(0, |progress| progress.generated + usize::from(echoes) * self.admission.prompt_len(choice))
        };
        let bytes = slots.iter().enumerate().map(rows).sum::<usize>() * self.row_bytes;
        let is_live = slots.iter().any(|progress| progress.is_none_or(|progress| progress.end.is_none()));
        let may_halt = is_live && !self.is_halted && self.admission.form.api != Api::Embeddings;
        (bytes.max(self.certain_bytes), may_halt && bytes > self.certain_bytes)
    }

    fn halt(&mut self) {
        self.is_halted = true;
        if let Some(claim) = self.claim.upgrade() {
            (0..claim.places.len()).for_each(|choice| claim.halt(choice));
        }
    }
}
