//! Asks the keeper for the changes that only it can make.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use standfast_control::{Change, Report, Requester};
use standfast_ipc::KeeperChannel;
use tokio::sync::oneshot;

use crate::error::ApiError;

/// How often a reload is repeated to a new keeper. It is limited, since the reload may be what crashes the keepers.
const REPEATS_MAX: u32 = 2;

type Waiting = HashMap<String, PendingCall>;

struct PendingCall {
    answer: oneshot::Sender<Option<String>>,
    /// Set for a reload, which does no harm if it is done twice.
    repeatable: Option<Requester>,
    repeats: u32,
}

pub struct KeeperClient {
    channel: Arc<KeeperChannel>,
    /// The calls that have no answer yet, by their ids.
    waiting: Mutex<Waiting>,
}

impl KeeperClient {
    pub fn new(channel: Arc<KeeperChannel>) -> Self {
        Self { channel, waiting: Mutex::default() }
    }

    /// The keeper is asked at once, whether or not the answer is awaited.
    pub fn ask(&self, change: Change, requester: &Requester) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let ((sender, answer), mut waiting) = (oneshot::channel(), self.waiting());
        let repeatable = matches!(change, Change::Reload).then(|| requester.clone());
        if self.channel.report(&Report::Ask(change.into(), requester.clone())) || repeatable.is_some() {
            waiting.insert(requester.call.clone(), PendingCall { answer: sender, repeatable, repeats: 0 });
        }
        async { answer.await.map_err(|_| ApiError::NoKeeper)?.map(ApiError::Conflict).map_or(Ok(()), Err) }
    }

    pub fn answer(&self, call: &str, error: Option<String>) {
        self.waiting().remove(call).map(|pending| pending.answer.send(error));
    }

    /// Call it when the keeper has died.
    pub fn give_up_all_but_reloads(&self) {
        self.waiting().retain(|_, pending| pending.repeatable.is_some() && pending.repeats < REPEATS_MAX);
    }

    /// Call it when a new keeper has connected.
    pub fn repeat_reloads(&self) {
        for pending in self.waiting().values_mut() {
            pending.repeats += 1;
            let ask =
                |requester: &Requester| self.channel.report(&Report::Ask(Change::Reload.into(), requester.clone()));
            pending.repeatable.as_ref().map(ask);
        }
    }

    /// Call it when no other keeper will come.
    pub fn give_up(&self) {
        self.waiting().clear();
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
