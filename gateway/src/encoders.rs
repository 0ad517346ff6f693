//! Threads for large requests, where their encoding delays no stream.

use std::sync::Arc;
use std::time::Instant;

use standfast_control::{ENCODER_THREADS, Task};
use tokio::sync::{Mutex, OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::error::ApiError;
use crate::resources::TenantResources;
use crate::state::{Gateway, MAIN_LANE};

/// The pulse's lanes that are free, each of which is a turn on a thread.
pub struct Encoders {
    give: mpsc::UnboundedSender<usize>,
    take: Mutex<mpsc::UnboundedReceiver<usize>>,
}

/// It goes with the work, which a hang-up cannot stop.
struct Turn {
    gateway: Arc<Gateway>,
    lane: usize,
    tenant: Arc<TenantResources>,
    _place: OwnedSemaphorePermit,
}

impl Encoders {
    pub fn new() -> Self {
        let (give, take) = mpsc::unbounded_channel();
        (MAIN_LANE + 1..).take(ENCODER_THREADS).for_each(|lane| _ = give.send(lane));
        Self { give, take: Mutex::new(take) }
    }
}

pub async fn run<T: Send + 'static>(
    gateway: Arc<Gateway>,
    tenant: &str,
    task: Task,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let tenant = gateway.resources.of(tenant);
    // In a task of its own, since a connection's task stands still while its client does not read.
    let in_turn = async move {
        let _place = Arc::clone(&tenant.encoders).acquire_owned().await.expect("nobody closes it");
        tenant.pacer.ready_to_encode().await;
        let lane = gateway.encoders.take.lock().await.recv().await.expect("the gateway has the sender");
        let turn = Turn { gateway, lane, tenant, _place };
        tokio::task::spawn_blocking(move || turn.run(task, work)).await
    };
    AbortOnDropHandle::new(tokio::spawn(in_turn)).await.flatten().unwrap_or(Err(ApiError::Failed))
}

impl Turn {
    fn run<T>(self, task: Task, work: impl FnOnce() -> T) -> T {
        // Not the thread's processor time, since it may wait for a process that does the work.
        let (_at_work, started) = (self.gateway.at_work(self.lane, task), Instant::now());
        let outcome = work();
        self.tenant.pacer.charge_encoding(started.elapsed());
        outcome
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = self.gateway.encoders.give.send(self.lane);
    }
}
