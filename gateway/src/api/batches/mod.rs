//! Runs tenants' batches in the active gateway. Their routes are in `openai/batches.rs`.
//!
//! Each unfinished batch has a task, and a tenant's batches run one after another. A line is a request of low priority.
//! Its result is committed first and billed then, so a line without a result costs nothing and can simply be run again.

mod input;
mod line;
mod results;
mod run;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::line::ENDPOINTS;
use super::ApiState;
use crate::counter::SharedCounter;
use crate::error::ApiError;
use crate::files::Batch;
use crate::tenants::TenantSemaphore;

const SWEEP_INTERVAL: Duration = Duration::from_mins(10);
/// After trouble with the disk.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct Batches {
    /// For each batch that has a task, what cancels it.
    tasks: Mutex<HashMap<String, CancellationToken>>,
    /// One permit for each tenant.
    turns: TenantSemaphore,
    /// The batches that have their turn.
    running: SharedCounter,
}

impl Batches {
    pub fn new() -> Self {
        Self { tasks: Mutex::default(), turns: TenantSemaphore::new(1), running: SharedCounter::default() }
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<String, CancellationToken>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives a saved batch its task if it has none, and tells that if the batch is being cancelled.
pub fn follow(state: &Arc<ApiState>, batch: &Batch) {
    let cancelled = match state.batches.tasks().entry(batch.id.clone()) {
        Entry::Occupied(task) => task.get().clone(),
        Entry::Vacant(task) => {
            let cancelled = task.insert(CancellationToken::new()).clone();
            tokio::spawn(see_through(Arc::clone(state), batch.clone(), cancelled.clone()));
            cancelled
        }
    };
    if batch.cancelling.is_some() {
        cancelled.cancel();
    }
}

/// Takes up the batches of earlier gateways, and then keeps removing what has expired.
pub async fn sweep(state: Arc<ApiState>) {
    loop {
        let outcome = sweep_once(&state).await.inspect_err(|error| tracing::warn!("cannot sweep the files: {error}"));
        sleep(if outcome.is_ok() { SWEEP_INTERVAL } else { RETRY_PAUSE }).await;
    }
}

async fn sweep_once(state: &Arc<ApiState>) -> Result<(), ApiError> {
    let (limits, mut outcome) = (state.control.limits(), Ok(()));
    for name in state.files.sweep(limits.request_timeout.saturating_add(limits.client_timeout)).await? {
        let auth = Arc::clone(&state.tenants.auth);
        match state.files.in_named_folder(&name, move |folder| folder.sweep(|owner| auth.is_former(owner))).await {
            Ok(unfinished) => unfinished.iter().for_each(|batch| follow(state, batch)),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// A drain drops the lines under way, and leaves the batch to the next gateway.
async fn see_through(state: Arc<ApiState>, batch: Batch, cancelled: CancellationToken) {
    let attempts = async {
        loop {
            match run::run(&state, &batch, &cancelled).await {
                Ok(()) | Err(ApiError::NotFound(_)) => return,
                Err(error) => tracing::warn!(batch.id, "a batch is held up: {error}"),
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    state.control.draining.run_until_cancelled(attempts).await;
    state.batches.tasks().remove(&batch.id);
}
