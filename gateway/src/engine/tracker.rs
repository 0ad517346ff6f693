//! Follows one request through its slots: it waits for the executor, counts tokens for billing, and records metrics.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use futures_util::future::OptionFuture;
use standfast_ipc::monotonic_now;
use standfast_journal::{EndReason, Progress};
use standfast_store::Outcome;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::admission::{AdmittedRequest, RequestInfo};
use super::detokenizer::TokenOutput;
use super::journal_client::{Progresses, RequestHandle};
use crate::error::ApiError;
use crate::metrics::{ErrorMarker, RequestMetrics};

pub struct RequestTracker {
    engine: Arc<Engine>,
    info: Arc<RequestInfo>,
    /// It is weak, so that the slots are always closed on the main thread.
    handle: Weak<RequestHandle>,
    /// `None` if the request has lost its slots.
    progress: Option<watch::Receiver<Progresses>>,
    /// How far the request had come under an earlier gateway, whose metrics have counted that.
    inherited: Progresses,
    arrival: Instant,
    pub completion_tokens: usize,
    /// One for each choice of a stream.
    unsent: Vec<UnsentTokens>,
    sent_tokens: Option<u32>,
    metrics: RequestMetrics,
}

/// A choice's latest tokens, none of whose text has been in an event yet.
#[derive(Clone, Default)]
struct UnsentTokens {
    lengths: VecDeque<usize>,
    bytes: usize,
}

impl RequestTracker {
    pub fn new(engine: Arc<Engine>, request: &AdmittedRequest) -> Self {
        let AdmittedRequest { info, model, handle, inherited_sent_tokens } = request;
        let progress = handle.as_ref().map(|handle| handle.progress.clone());
        let arrival = Instant::now() - monotonic_now().saturating_sub(info.arrival);
        let metrics = RequestMetrics::new(&model.id, engine.tenant_labels.of(&info.tenant), arrival);
        let is_low_priority = handle.as_ref().is_some_and(|handle| handle.is_low_priority);
        Self {
            metrics: if is_low_priority { metrics.without_latencies() } else { metrics },
            engine,
            handle: handle.as_ref().map(Arc::downgrade).unwrap_or_default(),
            info: Arc::clone(info),
            inherited: progress.as_ref().map(|progress| progress.borrow().clone()).unwrap_or_default(),
            progress,
            arrival,
            completion_tokens: 0,
            unsent: vec![UnsentTokens::default(); info.slot_refs.len()],
            sent_tokens: *inherited_sent_tokens,
        }
    }

    /// Returns once the executor has started on the request. Until then, an error can still be sent as an HTTP status.
    pub async fn start(&mut self) -> Result<(), ApiError> {
        self.leave_queue().await.inspect_err(|_| self.finish(Outcome::Failed))
    }

    /// Waits until `find` finds something in the slots' progress.
    pub async fn wait<T>(&mut self, find: impl Fn(&[Option<Progress>]) -> Option<T>) -> Result<T, ApiError> {
        // A stream that lags behind its executor always finds something, and would be cut without an error event.
        if self.info.options.stream && self.engine.control.aborting.is_cancelled() {
            return Err(ApiError::ShuttingDown);
        }
        let (progress, timeout) =
            (self.progress.as_mut().ok_or(ApiError::Failed)?, self.engine.control.limits().request_timeout);
        let displaced =
            self.handle.upgrade().filter(|handle| handle.is_low_priority).map(|handle| handle.displaced.clone());
        tokio::select! {
            biased;
            progress = progress.wait_for(|progress| find(progress).is_some()) => {
                progress.ok().and_then(|progress| find(&progress)).ok_or(ApiError::Failed)
            }
            Some(()) = OptionFuture::from(displaced.map(CancellationToken::cancelled_owned)) => {
                Err(ApiError::Overloaded("this model's queue is full"))
            }
            () = sleep_until(self.arrival + timeout) => Err(ApiError::RequestTimeout(timeout)),
            () = self.engine.control.aborting.cancelled() => Err(ApiError::ShuttingDown),
        }
    }

    /// Counts the token at `index` of a choice.
    pub fn count_token(&mut self, choice: usize, index: usize) {
        self.completion_tokens += 1;
        self.handle.upgrade().inspect(|handle| handle.token_counts().advance_read(self.completion_tokens));
        match self.inherited[choice] {
            Some(inherited) if index < inherited.generated => self.metrics.skip_token(),
            _ => self.metrics.token(),
        }
    }

    /// Works out how many tokens have been sent. Call it with each output, after its token has been counted.
    pub fn record_output(&mut self, output: &TokenOutput) {
        let options = &self.info.options;
        if !options.stream {
            return;
        }
        let (unsent, is_token) = (&mut self.unsent[output.choice], output.token.is_some());
        unsent.lengths.extend(is_token.then_some(output.text_bytes));
        unsent.bytes += output.text_bytes;
        if output.finish.is_some() || output.logprobs.is_some() || options.return_token_ids {
            unsent.release(0);
        } else if output.deltas.is_empty() {
            return;
        } else {
            unsent.release(output.held_bytes);
        }
        let sent = self.completion_tokens - self.unsent.iter().map(|unsent| unsent.lengths.len()).sum::<usize>();
        self.sent_tokens = self.sent_tokens.max(Some(sent as u32));
        self.handle.upgrade().inspect(|handle| handle.token_counts().advance_sent(sent as u32));
    }

    /// The number of tokens in the stream's events so far. `None` until an event has carried some of the reply.
    pub fn sent_tokens(&self) -> Option<u32> {
        self.sent_tokens
    }

    pub fn skip_tokens(&mut self, tokens: usize) {
        self.completion_tokens = tokens;
        self.metrics.skip_token();
    }

    /// Stops the executor's work on a choice that the gateway has ended, while other choices go on.
    pub fn halt(&self, choice: usize) {
        self.handle.upgrade().inspect(|handle| handle.halt(choice));
    }

    /// Sets the outcome for the bill, which is written just before the reply's end is recorded.
    pub fn finish(&self, outcome: Outcome) {
        let Some(handle) = self.handle.upgrade() else { return };
        // The count is written again, since the request may have failed through damage to its slot.
        self.sent_tokens.inspect(|&tokens| handle.token_counts().advance_sent(tokens));
        handle.set_outcome(outcome);
        // A stop string may have ended it, and the executor should not go on while the reply is being sent.
        if outcome == Outcome::Complete {
            (0..handle.slot_refs.len()).for_each(|choice| handle.halt(choice));
        }
    }

    /// Counts an error within a stream, whose response has already been counted as a success.
    pub fn count_error(&self, error: &ApiError) {
        let mut marker = ErrorMarker { code: error.status_and_code().1, tenant: None };
        marker.attribute(&self.info.tenant, &self.engine.tenant_labels);
    }

    /// The prompt tokens that came from the prefix cache. Each prompt counts once.
    pub fn cached_tokens(&self) -> usize {
        let sum = |progress: &Progresses| {
            progress.iter().step_by(self.info.options.n).flatten().map(|first| first.reused).sum()
        };
        self.info.cached_tokens.unwrap_or_else(|| self.progress.as_ref().map_or(0, |progress| sum(&progress.borrow())))
    }

    async fn leave_queue(&mut self) -> Result<(), ApiError> {
        let timeout = self.engine.control.limits().queue_timeout;
        let displaced = self.handle.upgrade().ok_or(ApiError::Failed)?.displaced.clone();
        let (engine, instance_id) = (Arc::clone(&self.engine), self.info.instance_id);
        let progress = tokio::select! {
            biased;
            () = displaced.cancelled() => Err(ApiError::Overloaded("this model's queue is full, and this tenant has more than its share of it")),
            started = timeout_at(self.arrival + timeout, self.wait(|progress| progress.iter().find_map(|slot| *slot))) => {
                started.unwrap_or(Err(ApiError::QueueTimeout(timeout)))
            }
            () = engine.models.wake_failure(instance_id) => Err(ApiError::ModelFailed),
        }?;
        self.handle.upgrade().inspect(|handle| handle.token_counts().advance_read(0));
        if progress.generated == 0 && progress.end.is_some_and(|end| end != EndReason::Stuck) {
            return Err(ApiError::Failed);
        }
        if self.inherited.iter().all(Option::is_none) {
            self.metrics.started(self.info.prompt_tokens());
        }
        Ok(())
    }
}

impl UnsentTokens {
    /// Forgets the tokens that have been sent, given that an event has carried all but the last `bytes` of their text.
    fn release(&mut self, bytes: usize) {
        while (self.bytes > bytes || bytes == 0)
            && let Some(length) = self.lengths.pop_front()
        {
            self.bytes -= length;
        }
    }
}
