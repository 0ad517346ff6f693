//! Turns large requests into jobs on other threads, where they delay no stream.

use std::sync::{Arc, Mutex, PoisonError};

use standfast_control::{ENCODER_THREADS, Task};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;
use crate::state::{Gateway, MAIN_LANE};

pub struct Encoders {
    turns: Arc<Semaphore>,
    /// One for each turn that is free.
    lanes: Mutex<Vec<usize>>,
}

/// It goes with the work, which a hang-up cannot stop.
struct Turn {
    gateway: Arc<Gateway>,
    lane: usize,
    _permit: OwnedSemaphorePermit,
}

impl Encoders {
    pub fn new() -> Self {
        let lanes = (MAIN_LANE + 1..).take(ENCODER_THREADS).collect();
        Self { turns: Arc::new(Semaphore::new(ENCODER_THREADS)), lanes: Mutex::new(lanes) }
    }
}

pub async fn run<T: Send + 'static>(
    gateway: Arc<Gateway>,
    task: Task,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let permit = Arc::clone(&gateway.encoders.turns).acquire_owned().await.expect("it is never closed");
    let lane = gateway.encoders.lanes.lock().unwrap_or_else(PoisonError::into_inner).pop().expect("a turn has a lane");
    let turn = Turn { gateway, lane, _permit: permit };
    let outcome = tokio::task::spawn_blocking(move || {
        let _at_work = turn.gateway.at_work(turn.lane, task);
        work()
    });
    outcome.await.unwrap_or(Err(ApiError::Failed))
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.gateway.encoders.lanes.lock().unwrap_or_else(PoisonError::into_inner).push(self.lane);
    }
}
