//! Continuous batching: decides what the next step prefills and decodes, and who holds which KV pages. It does no I/O
//! and reads no clock.

mod drafts;
mod fair_share;
mod headroom;
mod holdings;
mod kv_pool;
mod next_step;
mod planner;
mod prefix_cache;
mod tuning;

use std::collections::BTreeMap;

use standfast_control::Limits;
use standfast_journal::SlotRef;

#[cfg(test)]
pub use self::drafts::DraftCosts;
pub use self::fair_share::{FairShare, PREFILL_TOKEN_COST};
use self::headroom::Headroom;
pub use self::headroom::QUIET_STEPS_KEPT;
#[cfg(test)]
pub use self::headroom::RowCosts;
pub use self::kv_pool::KvPagePool;
use self::next_step::NextStep;
use self::planner::{Planner, RecentQuiet};
pub use self::prefix_cache::Published;
pub use self::tuning::{Tuning, weights_of};
use crate::sequence::Sequence;

pub struct Scheduler {
    /// In order of arrival, which is the order of priority within a tenant.
    sequences: Vec<Sequence>,
    shares: FairShare,
    steps: u64,
    pool: KvPagePool,
    running_max: usize,
    prefill_chunk: usize,
    tuning: Tuning,
    recent_quiet: Option<RecentQuiet>,
    /// Low-priority work runs in short steps up to this one.
    short_until_step: u64,
    next_step: Option<NextStep>,
}

#[cfg(test)]
thread_local! {
    /// Nothing else tells a plan that was made ahead from a fresh one.
    pub static PLANS_ADOPTED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// One step. Sequences are named by their index in [`Scheduler::sequences`].
#[derive(Default)]
pub struct Plan {
    pub work: Vec<ScheduledSequence>,
    /// These lost their pages, and will compute them again.
    pub preempted: Vec<usize>,
    /// Outputs for a prompt's log-probabilities, beyond the one that each scheduled sequence has.
    pub further_outputs: usize,
    /// The headroom that is left for draft tokens. `None` if only one tenant has requests.
    headroom: Option<Headroom>,
}

impl Plan {
    /// The most outputs that the step has without drafts. A device has room for `running_max`.
    fn outputs(&self) -> usize {
        self.work.len() + self.further_outputs
    }

    fn room_for(&self, sequence: &Sequence, token_cost: f64) -> usize {
        self.headroom.as_ref().map_or(usize::MAX, |headroom| headroom.tokens_for(sequence, token_cost))
    }

    fn use_room(&mut self, sequence: &Sequence, tokens: usize, token_cost: f64) {
        self.headroom.iter_mut().for_each(|headroom| headroom.spend(sequence, tokens, token_cost));
    }
}

pub struct ScheduledSequence {
    pub sequence: usize,
    /// How many of its uncached tokens to compute: one to decode, or a chunk to prefill.
    pub tokens: usize,
    /// Draft tokens that follow those, and are verified in the same step.
    pub draft: Vec<u32>,
    /// After how many of its `tokens` its recurrent state is saved for the prefix cache, besides after all of them.
    pub snapshots: Vec<usize>,
    /// The length of its page table before this plan.
    pub pages_before: usize,
}

impl ScheduledSequence {
    pub fn new(sequence: usize, tokens: usize, pages_before: usize) -> Self {
        Self { sequence, tokens, draft: Vec::new(), snapshots: Vec::new(), pages_before }
    }

    pub fn rows(&self) -> usize {
        self.tokens + self.draft.len()
    }

    /// After how many rows the step writes which of the sequence's state slots. A commit may end after any draft token.
    pub fn saves(&self, sequence: &Sequence) -> impl Iterator<Item = (usize, usize)> + use<'_> {
        self.snapshots.iter().copied().chain(self.tokens..=self.rows()).zip(sequence.states.held().spares())
    }
}

impl Scheduler {
    pub fn new(pool: KvPagePool, limits: &Limits, tuning: Tuning) -> Self {
        let (running_max, prefill_chunk) = limits.batch_shape();
        Self {
            sequences: Vec::new(),
            pool,
            shares: FairShare::default(),
            steps: 0,
            running_max,
            prefill_chunk,
            tuning,
            recent_quiet: None,
            short_until_step: 0,
            next_step: None,
        }
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    pub fn sequence_mut(&mut self, index: usize) -> &mut Sequence {
        &mut self.sequences[index]
    }

    pub fn pool(&self) -> &KvPagePool {
        &self.pool
    }

    pub fn running(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.is_running()).count()
    }

    /// The weight with which the executor asks for its device.
    pub fn total_weight(&self) -> f64 {
        self.shares.total_weight()
    }

    /// Each tenant's fair-share counter, and the slot that stores it through a crash: that of the tenant's newest
    /// request, which is likely to outlast the others.
    pub fn counters(&self) -> impl Iterator<Item = (SlotRef, f64)> {
        let youngest: BTreeMap<_, _> =
            self.sequences.iter().map(|sequence| (sequence.account, sequence.slot_ref)).collect();
        youngest.into_iter().map(|(account, slot_ref)| (slot_ref, self.shares[account].served))
    }

    /// Adds a new sequence, or a recovered one with what its tenant has been `served`.
    pub fn add(&mut self, mut sequence: Sequence, served: Option<f64>) -> &Sequence {
        sequence.account = self.shares.join(&sequence.request, served);
        self.hold_recovered(&mut sequence);
        let index =
            self.sequences.partition_point(|other| other.slot_ref.request_number < sequence.slot_ref.request_number);
        self.sequences.insert_mut(index, sequence)
    }

    pub fn remove(&mut self, slot: usize) {
        if let Some(index) = self.sequences.iter().position(|sequence| sequence.slot_ref.slot == slot) {
            self.preempt(index);
            let sequence = self.sequences.remove(index);
            self.shares.leave(sequence.account);
            if !sequence.is_low_priority() {
                self.short_until_step = self.steps + QUIET_STEPS_KEPT;
            }
        }
    }

    /// Plans one forward pass: for the oldest sequence that is suspected of a crash, alone, or else for all that are
    /// not.
    pub fn schedule(&mut self) -> Plan {
        if let Some(plan) = self.adopt_next_step() {
            return plan;
        }
        self.begin_step();
        for suspect in 0..self.sequences.len() {
            if self.sequences[suspect].is_suspect && !self.sequences[suspect].awaits_matcher() {
                let plan = Planner::plan(self, |index, _| index == suspect);
                if !plan.work.is_empty() || !plan.preempted.is_empty() {
                    return plan;
                }
            }
        }
        Planner::plan(self, |_, sequence| !sequence.is_suspect && !sequence.awaits_matcher())
    }

    fn begin_step(&mut self) {
        self.steps += 1;
        self.shares.lift();
        self.recent_quiet.take_if(|quiet| self.steps > quiet.until_step || self.sequences.is_empty());
    }
}
