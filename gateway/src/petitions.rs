//! Asks the keeper for the changes that only it can make.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use standfast_control::{Change, Origin, Report};
use standfast_ipc::Tether;
use tokio::sync::oneshot;

use crate::error::ApiError;

/// A reload may itself be what ends the keepers.
const REPEATS_MAX: u32 = 2;

type Waiting = HashMap<String, Petition>;

struct Petition {
    answer: oneshot::Sender<Option<String>>,
    /// Of a reload, which does no harm if it is done twice.
    repeatable: Option<Origin>,
    repeats: u32,
}

pub struct Petitions {
    tether: Arc<Tether>,
    /// By call.
    waiting: Mutex<Waiting>,
}

impl Petitions {
    pub fn new(tether: Arc<Tether>) -> Self {
        Self { tether, waiting: Mutex::default() }
    }

    /// The keeper is asked at once, whether or not the answer is awaited.
    pub fn ask(&self, change: Change, origin: &Origin) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let ((sender, answer), mut waiting) = (oneshot::channel(), self.waiting());
        let repeatable = matches!(change, Change::Reload).then(|| origin.clone());
        if self.tether.report(&Report::Ask(change.into(), origin.clone())) || repeatable.is_some() {
            waiting.insert(origin.call.clone(), Petition { answer: sender, repeatable, repeats: 0 });
        }
        async { answer.await.map_err(|_| ApiError::NoKeeper)?.map(ApiError::Refused).map_or(Ok(()), Err) }
    }

    pub fn answer(&self, call: &str, refusal: Option<String>) {
        self.waiting().remove(call).map(|petition| petition.answer.send(refusal));
    }

    /// When the keeper has gone.
    pub fn give_up_all_but_reloads(&self) {
        self.waiting().retain(|_, petition| petition.repeatable.is_some() && petition.repeats < REPEATS_MAX);
    }

    /// When the next has come.
    pub fn repeat_reloads(&self) {
        for petition in self.waiting().values_mut() {
            petition.repeats += 1;
            let ask = |origin: &Origin| self.tether.report(&Report::Ask(Change::Reload.into(), origin.clone()));
            petition.repeatable.as_ref().map(ask);
        }
    }

    /// When no other will come.
    pub fn give_up(&self) {
        self.waiting().clear();
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
