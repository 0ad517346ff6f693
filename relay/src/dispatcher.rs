//! Gives each of the journal's requests to one node at a time, and commits what comes back. It has no socket and no clock.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use standfast_control::{NodeStatus, RelayCommand};
use standfast_journal::{
    Assignment, Damaged, EndReason, Fenced, Journal, Progress, RequestNumber, ResultBatch, SlotRef, Writer,
    numerics_digest,
};

use crate::request::RelayedRequest;
use crate::routing::{Discovery, Node, Route, Router};

/// A request that loses this many nodes in a row, and comes no further, may be what brings them down.
pub const LOSSES_MAX: u32 = 8;

/// Carries assignments to nodes.
pub trait Transport {
    /// Dropping it hangs up.
    type Handle;

    fn send(&self, node: &Node, assignment: Assignment, attempt_id: AttemptId) -> Self::Handle;
}

/// Names one attempt at one request.
#[derive(Clone, Copy, Debug)]
pub struct AttemptId {
    request_number: RequestNumber,
    attempt: u64,
}

pub enum Event {
    Discovered(Discovery),
    Outcome(AttemptId, Outcome),
}

pub enum Outcome {
    ResultBatch(ResultBatch),
    /// The node has not taken it, though another may.
    Declined,
    /// No node would take it.
    Rejected(String),
    /// The node has died, stalled or given up.
    Lost(String),
}

pub struct Dispatcher<'a, C: Transport> {
    journal: &'a Journal,
    writer: Writer<'a>,
    command: &'a RelayCommand,
    transport: C,
    router: Router,
    /// The oldest is dispatched first, and those of low priority last.
    jobs: BTreeMap<RequestNumber, RelayedRequest<C::Handle>>,
    attempts: u64,
}

impl<'a, C: Transport> Dispatcher<'a, C> {
    /// Start-up and recovery are the same: whatever the journal shows is dispatched, with its results so far.
    pub fn take_over(journal: &'a Journal, command: &'a RelayCommand, transport: C) -> Self {
        let (writer, router) = (Writer::take_over(journal), Router::new(journal.dims().page_tokens));
        Self { journal, writer, command, transport, router, jobs: BTreeMap::new(), attempts: 0 }
    }

    pub fn takeover(&self) -> u64 {
        self.writer.takeover
    }

    pub fn nodes(&self) -> Option<Vec<NodeStatus>> {
        self.router.status()
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        let (attempt_id, outcome) = match event {
            Event::Discovered(discovery) => return self.router.handle_discovery(discovery),
            Event::Outcome(attempt_id, outcome) => (attempt_id, outcome),
        };
        let Some(job) = self.jobs.get_mut(&attempt_id.request_number) else { return };
        let Some(attempt) = job.attempt.as_ref().filter(|attempt| attempt.number == attempt_id.attempt) else { return };
        let (node, generated) = (attempt.node.clone(), job.generated());
        match outcome {
            Outcome::ResultBatch(result_batch) => {
                if job.receive(&result_batch, self.command.facts.vocabulary, &mut self.writer).is_err() {
                    return self.lose(attempt_id.request_number, &node, "it has sent what cannot be", now);
                }
                if job.generated() > generated {
                    job.losses = 0;
                    self.router.handle_progress(&node);
                }
                result_batch.end.into_iter().for_each(|end| self.end(attempt_id.request_number, end));
            }
            Outcome::Declined => {
                job.attempt = None;
                self.router.release(&node);
                self.router.handle_decline(&node, now);
            }
            Outcome::Rejected(cause) => {
                tracing::error!(job.id, %node, "a node rejects a request: {cause}");
                self.end(attempt_id.request_number, EndReason::Failed);
            }
            Outcome::Lost(cause) => self.lose(attempt_id.request_number, &node, &cause, now),
        }
    }

    /// Says whether the gateway has something new to read. `beat` is called after each large piece of work.
    pub fn step(&mut self, now: Duration, beat: impl Fn()) -> Result<bool, Fenced> {
        // First, so that the journal shows what has ended, and all that is sent on is committed.
        let has_output = self.writer.commit()?;
        self.read_journal(&beat);
        // A further choice waits for the first, whose node then has their prompt in its cache.
        let mut prompts_under_way = HashSet::new();
        // A tenant tries full nodes with one request at a time, or all that wait would be sent again and again.
        let mut tenants_on_full_nodes = HashSet::new();
        let mut request_numbers = Vec::from_iter(self.jobs.keys().copied());
        request_numbers.sort_by_key(|request_number| self.jobs[request_number].is_low_priority);
        for request_number in request_numbers {
            let job = &self.jobs[&request_number];
            let prompt = job.prefixes.last().filter(|_| job.generated() == 0);
            let is_first = prompt.is_none_or(|&prompt| prompts_under_way.insert(prompt));
            let is_taken = job.attempt.as_ref().is_some_and(|attempt| attempt.is_taken);
            let may_use_full_node = !is_taken
                && !job.is_low_priority
                && !tenants_on_full_nodes.contains(&job.tenant)
                && tenants_on_full_nodes.insert(job.tenant.clone());
            if job.attempt.is_none() && (is_first || !job.repeats_prompt) {
                self.dispatch(request_number, may_use_full_node, now)
                    .unwrap_or_else(|error| self.fail_damaged(request_number, &error));
                beat();
            }
        }
        let running = self.jobs.values().filter(|job| job.attempt.is_some() && job.progress.is_some()).count();
        self.journal.counters().running.store(running as u64, Relaxed);
        self.journal.counters().waiting.store((self.jobs.len() - running) as u64, Relaxed);
        Ok(self.writer.commit()? || has_output)
    }

    fn read_journal(&mut self, beat: impl Fn()) {
        let journal = self.journal;
        for slot_ref in
            (0..journal.dims().slots).filter(|&slot| journal.is_live(slot)).map(|slot| journal.slot_ref(slot))
        {
            if self.jobs.contains_key(&slot_ref.request_number) {
                continue;
            }
            match RelayedRequest::derive(journal, slot_ref, self.command.facts.vocabulary) {
                Ok(job) => _ = self.jobs.insert(slot_ref.request_number, job),
                Err(error) => {
                    tracing::error!(slot_ref.slot, "{error}");
                    self.writer.stage(slot_ref, Progress { end: Some(EndReason::Failed), ..Progress::default() });
                }
            }
            beat();
        }
        // The request numbers differ only in a slot that has been damaged.
        let is_unwanted = |slot_ref: &SlotRef| {
            journal.is_closed(slot_ref.slot)
                || journal.is_halted(slot_ref.slot)
                || journal.slot_ref(slot_ref.slot) != *slot_ref
        };
        let unwanted: Vec<_> = self.jobs.values().map(|job| job.slot_ref).filter(is_unwanted).collect();
        unwanted.into_iter().for_each(|slot_ref| self.end(slot_ref.request_number, EndReason::Closed));
    }

    fn dispatch(
        &mut self,
        request_number: RequestNumber,
        may_use_full_node: bool,
        now: Duration,
    ) -> Result<(), Damaged> {
        let job = self.jobs.get_mut(&request_number).expect("it was just listed");
        match self.router.assign(&job.prefixes, job.numerics, may_use_full_node, now) {
            Route::Node(node, numerics) => {
                self.attempts += 1;
                let remainder = self.journal.remainder(job.slot_ref.slot, job.generated());
                let (request, tokens) = remainder.inspect_err(|_| self.router.release(&node))?;
                let (digest, attempt_id) =
                    (numerics_digest(&numerics), AttemptId { request_number, attempt: self.attempts });
                let assignment = Assignment { model: self.command.model.clone(), numerics, request, tokens };
                let handle = self.transport.send(&node, assignment, attempt_id);
                job.begin(attempt_id.attempt, node, digest, handle);
            }
            // The gateway bounds the wait of one that has not begun.
            Route::NoNode if job.progress.is_some() => {
                if now - *job.unroutable_since.get_or_insert(now) >= self.command.limits.reissue_timeout {
                    tracing::error!(job.id, "no node with its numerics can go on with a reply, so it fails");
                    self.end(request_number, EndReason::Failed);
                }
            }
            Route::NoNode | Route::Later => {}
        }
        Ok(())
    }

    fn fail_damaged(&mut self, request_number: RequestNumber, error: &Damaged) {
        tracing::error!(id = self.jobs[&request_number].id, "{error}");
        self.end(request_number, EndReason::Failed);
    }

    fn lose(&mut self, request_number: RequestNumber, node: &Node, cause: &str, now: Duration) {
        let job = self.jobs.get_mut(&request_number).expect("it has an attempt");
        (job.attempt, job.losses) = (None, job.losses + 1);
        self.router.release(node);
        self.router.handle_loss(node, now);
        self.journal.counters().failovers.fetch_add(1, Relaxed);
        tracing::warn!(job.id, %node, tokens = job.generated(), "a request has lost its node: {cause}");
        if job.losses == LOSSES_MAX {
            tracing::error!(job.id, "a request keeps losing nodes, and is given up");
            self.end(request_number, EndReason::Failed);
        }
    }

    fn end(&mut self, request_number: RequestNumber, end: EndReason) {
        let job = self.jobs.remove(&request_number).expect("a job ends once");
        job.attempt.iter().for_each(|attempt| self.router.release(&attempt.node));
        self.writer.stage(job.slot_ref, Progress { end: Some(end), ..job.progress.unwrap_or_default() });
    }
}
