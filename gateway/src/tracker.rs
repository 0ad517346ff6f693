//! Follows one request through its slots: it waits for the executor, keeps the tab, and feeds the metrics.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use standfast_ipc::monotonic_now;
use standfast_journal::{End, Progress};
use standfast_store::Outcome;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::admission::{Admission, Admitted};
use crate::choice::Piece;
use crate::desk::{Claim, Progresses};
use crate::error::ApiError;
use crate::observe::{Meter, Refusal};
use crate::request::Api;
use crate::state::Gateway;

pub struct Tracker {
    gateway: Arc<Gateway>,
    admission: Arc<Admission>,
    /// Weak, so that the slots are closed by the thread that serves.
    claim: Weak<Claim>,
    /// `None` if the request has lost its slots.
    progress: Option<watch::Receiver<Progresses>>,
    /// How far it had come under an earlier gateway, whose metrics have counted that.
    inherited: Progresses,
    arrival: Instant,
    pub completion_tokens: usize,
    /// For each choice of a stream.
    held: Vec<Held>,
    sent_tokens: Option<u32>,
    meter: Meter,
}

/// A choice's last tokens, of which no event has had anything yet.
#[derive(Clone, Default)]
struct Held {
    lengths: VecDeque<usize>,
    bytes: usize,
}

impl Tracker {
    pub fn new(gateway: Arc<Gateway>, Admitted { admission, model, claim, cursor }: &Admitted) -> Self {
        let progress = claim.as_ref().map(|claim| claim.progress.clone());
        let arrival = Instant::now() - monotonic_now().saturating_sub(admission.arrival);
        Self {
            meter: Meter::new(&model.id, gateway.tenant_labels.of(&admission.tenant), arrival),
            gateway,
            claim: claim.as_ref().map(Arc::downgrade).unwrap_or_default(),
            admission: Arc::clone(admission),
            inherited: progress.as_ref().map(|progress| progress.borrow().clone()).unwrap_or_default(),
            progress,
            arrival,
            completion_tokens: 0,
            held: vec![Held::default(); admission.places.len()],
            sent_tokens: cursor.and_then(|cursor| cursor.sent_tokens),
        }
    }

    /// Returns once the executor has started on the job, so that a wait in vain can still get its HTTP status.
    pub async fn start(&mut self) -> Result<(), ApiError> {
        self.leave_queue().await.inspect_err(|_| self.settle(Outcome::Failed))
    }

    /// Waits until `find` finds something in the slots' progress.
    pub async fn wait<T>(&mut self, find: impl Fn(&[Option<Progress>]) -> Option<T>) -> Result<T, ApiError> {
        let (progress, patience) =
            (self.progress.as_mut().ok_or(ApiError::Failed)?, self.gateway.limits().request_timeout);
        tokio::select! {
            biased;
            progress = progress.wait_for(|progress| find(progress).is_some()) => {
                progress.ok().and_then(|progress| find(&progress)).ok_or(ApiError::Failed)
            }
            () = sleep_until(self.arrival + patience) => Err(ApiError::RequestTimeout(patience)),
            () = self.gateway.aborting.cancelled() => Err(ApiError::ShuttingDown),
        }
    }

    /// The reply has gained this choice's token at `index`.
    pub fn count_token(&mut self, choice: usize, index: usize) {
        self.completion_tokens += 1;
        self.claim.upgrade().inspect(|claim| claim.note_tokens(self.completion_tokens));
        match self.inherited[choice] {
            Some(inherited) if index < inherited.generated => self.meter.skip_token(),
            _ => self.meter.token(),
        }
    }

    /// Call it with each piece, once its token is counted.
    pub fn note_piece(&mut self, piece: &Piece) {
        let form = &self.admission.form;
        if !form.stream {
            return;
        }
        let (held, is_token) = (&mut self.held[piece.choice], piece.token.is_some());
        held.lengths.extend(is_token.then_some(piece.text_bytes));
        held.bytes += piece.text_bytes;
        if piece.finish.is_some() || piece.score.is_some() || form.return_token_ids && form.api != Api::Responses {
            held.release(0);
        } else if piece.deltas.is_empty() {
            return;
        } else {
            held.release(piece.held_bytes);
        }
        let sent = self.completion_tokens - self.held.iter().map(|held| held.lengths.len()).sum::<usize>();
        self.sent_tokens = self.sent_tokens.max(Some(sent as u32));
        self.claim.upgrade().inspect(|claim| claim.note_sent(sent as u32));
    }

    /// Those in the stream's events so far. `None` until it has had some of the reply.
    pub fn sent_tokens(&self) -> Option<u32> {
        self.sent_tokens
    }

    pub fn skip_tokens(&mut self, tokens: usize) {
        self.completion_tokens = tokens;
        self.meter.skip_token();
    }

    /// The gateway has ended this choice, and others go on.
    pub fn halt(&self, choice: usize) {
        self.claim.upgrade().inspect(|claim| claim.halt(choice));
    }

    /// Notes the outcome, for the bill that is written when the reply's end is about to be recorded.
    pub fn settle(&self, outcome: Outcome) {
        let Some(claim) = self.claim.upgrade() else { return };
        // Again, since it may have failed through damage to its slot.
        self.sent_tokens.inspect(|&tokens| claim.note_sent(tokens));
        claim.conclude(outcome);
        // A stop string may have ended it, and the executor is not to go on while the reply goes out.
        if outcome == Outcome::Complete {
            (0..claim.places.len()).for_each(|choice| claim.halt(choice));
        }
    }

    /// For an error within a stream, whose response has been counted as a success.
    pub fn note_failure(&self, error: &ApiError) {
        let mut refusal = Refusal { code: error.status_and_code().1, tenant: None };
        refusal.attribute(&self.admission.tenant, &self.gateway.tenant_labels);
    }

    /// Each prompt counts once.
    pub fn cached_tokens(&self) -> usize {
        let sum = |progress: &Progresses| {
            progress.iter().step_by(self.admission.form.n).flatten().map(|first| first.reused).sum()
        };
        self.progress.as_ref().map_or(0, |progress| sum(&progress.borrow()))
    }

    async fn leave_queue(&mut self) -> Result<(), ApiError> {
        let patience = self.gateway.limits().queue_timeout;
        let displaced = self.claim.upgrade().ok_or(ApiError::Failed)?.displaced.clone();
        let progress = tokio::select! {
            biased;
            () = displaced.cancelled() => Err(ApiError::Overloaded("this model's queue is full, and this tenant has more than its share of it")),
            started = timeout_at(self.arrival + patience, self.wait(|progress| progress.iter().find_map(|slot| *slot))) => {
                started.unwrap_or(Err(ApiError::QueueTimeout(patience)))
            }
        }?;
        self.claim.upgrade().inspect(|claim| claim.note_tokens(0));
        if progress.generated == 0 && progress.end.is_some_and(|end| end != End::Stuck) {
            return Err(ApiError::Failed);
        }
        if self.inherited.iter().all(Option::is_none) {
            self.meter.started(self.admission.prompt_tokens());
        }
        Ok(())
    }
}

impl Held {
    /// An event has had all but the last `bytes` of their text.
    fn release(&mut self, bytes: usize) {
        while (self.bytes > bytes || bytes == 0)
            && let Some(length) = self.lengths.pop_front()
        {
            self.bytes -= length;
        }
    }
}
