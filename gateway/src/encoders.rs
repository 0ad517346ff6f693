//! Threads for large requests and replies, where their encoding delays no stream.

use std::sync::Arc;

use standfast_control::{ENCODER_THREADS, Task};
use tokio::sync::{Mutex, OwnedSemaphorePermit, mpsc};

use crate::allowance::Allowance;
use crate::error::ApiError;
use crate::state::{Gateway, MAIN_LANE};

/// The pulse's lanes that are free, each of which is a turn on a thread.
pub struct Encoders {
    give: mpsc::UnboundedSender<usize>,
    take: Mutex<mpsc::UnboundedReceiver<usize>>,
    /// A tenant's further work waits here, so that another's never waits behind much of it.
    queue_places: Allowance,
}

/// It goes with the work, which a hang-up cannot stop.
struct Turn {
    gateway: Arc<Gateway>,
    lane: usize,
    _place: OwnedSemaphorePermit,
}

impl Encoders {
    pub fn new() -> Self {
        let (give, take) = mpsc::unbounded_channel();
        (MAIN_LANE + 1..).take(ENCODER_THREADS).for_each(|lane| _ = give.send(lane));
        Self { give, take: Mutex::new(take), queue_places: Allowance::new(ENCODER_THREADS) }
    }
}

pub async fn run<T: Send + 'static>(
    gateway: Arc<Gateway>,
    tenant: &str,
    task: Task,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let _place = gateway.encoders.queue_places.of(tenant).acquire_owned().await.expect("nobody closes it");
    let lane = gateway.encoders.take.lock().await.recv().await.expect("the gateway has the sender");
    let turn = Turn { gateway, lane, _place };
    let outcome = tokio::task::spawn_blocking(move || {
        let _at_work = turn.gateway.at_work(turn.lane, task);
        work()
    });
    outcome.await.unwrap_or(Err(ApiError::Failed))
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = self.gateway.encoders.give.send(self.lane);
    }
}
