//! Continuous batching: decides what the next step prefills and decodes, and who holds which KV pages. It does no I/O
//! and reads no clock.

mod drafts;
mod fair_share;
mod headroom;
mod kv_pool;
mod next_step;
mod planner;
mod tuning;

use std::collections::BTreeMap;

use standfast_control::Limits;
use standfast_device::{PAGE_TOKENS, PagePart};
use standfast_journal::{PrefixHash, SlotRef};

pub use self::fair_share::{FairShare, PREFILL_TOKEN_COST};
use self::headroom::Headroom;
pub use self::headroom::QUIET_STEPS_KEPT;
#[cfg(test)]
pub use self::headroom::RowCosts;
pub use self::kv_pool::KvPagePool;
use self::next_step::NextStep;
use self::planner::{Planner, RecentQuiet};
pub use self::tuning::Tuning;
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
    /// How many pages it held before this plan.
    pub pages_before: usize,
}

impl ScheduledSequence {
    pub fn rows(&self) -> usize {
        self.tokens + self.draft.len()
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

    /// The total weight of the tenants that have requests.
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

    /// Adds a new sequence, or a recovered one with what its tenant has been `served`. It keeps the pages that it
    /// brings only if it can hold all of them.
    pub fn add(&mut self, mut sequence: Sequence, served: Option<f64>) -> &Sequence {
        sequence.account = self.shares.join(&sequence.request.tenant, sequence.request.weight, served);
        let claimed = sequence.pages.iter().take_while(|&&page| self.pool.hold(page)).count();
        if claimed < sequence.pages.len() {
            self.pool.release(&sequence.pages[..claimed]);
            (sequence.pages, sequence.cached) = (Vec::new(), 0);
        }
        let index =
            self.sequences.partition_point(|other| other.slot_ref.request_number < sequence.slot_ref.request_number);
        self.sequences.insert_mut(index, sequence)
    }

    /// Offers a sequence's full pages to the prefix cache. Returns those that the journal does not show there yet.
    pub fn publish(&mut self, index: usize) -> Vec<(u32, PrefixHash)> {
        let (sequence, mut unpublished) = (&mut self.sequences[index], Vec::new());
        for index in sequence.published..sequence.full_pages() {
            let (page, prefix) = (sequence.pages[index], sequence.prefixes(index + 1)[index]);
            unpublished.extend(self.pool.publish(page, prefix).then_some((page, prefix)));
        }
        sequence.published = sequence.full_pages();
        unpublished
    }

    pub fn remove(&mut self, slot: usize) {
        if let Some(index) = self.sequences.iter().position(|sequence| sequence.slot_ref.slot == slot) {
            let sequence = self.sequences.remove(index);
            self.pool.release(&sequence.pages);
            self.shares.leave(sequence.account);
        }
    }

    /// Withholds the `quarantined` pages, and gives each sequence fresh ones for all that it has yet to write.
    /// Returns the old parts that hold some of its positions, each with its fresh page. `None` if too few are free.
    pub fn leave_quarantine(&mut self, quarantined: &[u32]) -> Option<Vec<(PagePart, u32)>> {
        quarantined.iter().for_each(|&page| self.pool.withhold(page));
        let needed: usize = self.sequences.iter().map(|sequence| sequence.pages.len() - sequence.full_pages()).sum();
        if needed > self.pool.available() {
            return None;
        }
        let mut copies = Vec::new();
        for sequence in &mut self.sequences {
            for index in sequence.full_pages()..sequence.pages.len() {
                let old = std::mem::replace(&mut sequence.pages[index], self.pool.take());
                self.pool.release(&[old]);
                self.pool.withhold(old);
                let part = PagePart { page: old, positions: 0..sequence.cached.saturating_sub(index * PAGE_TOKENS) };
                copies.extend((!part.positions.is_empty()).then_some((part, sequence.pages[index])));
            }
        }
        Some(copies)
    }

    pub fn end_quarantine(&mut self) {
        self.pool.end_quarantine();
    }

    /// Takes every sequence's pages away, and empties the prefix cache. The plan has no work.
    pub fn preempt_all(&mut self) -> Plan {
        let preempted: Vec<_> = (0..self.sequences.len()).filter(|&index| self.sequences[index].is_running()).collect();
        preempted.iter().for_each(|&index| self.preempt(index));
        self.pool.forget_all();
        // What a prompt had found in the cache was of no use to it.
        self.sequences
            .iter_mut()
            .filter(|sequence| sequence.generated() == 0)
            .for_each(|sequence| sequence.reused = None);
        Plan { preempted, ..Plan::default() }
    }

    /// Makes the pool end at page `extent`. Sequences that reach beyond lose their pages. The plan has no work.
    pub fn resize(&mut self, extent: u32) -> Plan {
        let reaches_beyond = |&index: &usize| self.sequences[index].pages.iter().any(|&page| page >= extent);
        let preempted: Vec<_> = (0..self.sequences.len()).filter(reaches_beyond).collect();
        preempted.iter().for_each(|&index| self.preempt(index));
        self.pool.resize(extent);
        Plan { preempted, ..Plan::default() }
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

    /// The cached pages that a waiting sequence could begin with. Its last token is always computed, for the logits.
    fn reusable(&mut self, index: usize) -> Vec<u32> {
        let sequence = &mut self.sequences[index];
        let pages = if sequence.is_scoring() { 0 } else { (sequence.tokens.len() - 1) / PAGE_TOKENS };
        self.pool.find(sequence.prefixes(pages))
    }

    /// Whether another choice of its request is computing pages that it could then share.
    fn awaits_sibling(&self, index: usize) -> bool {
        let sequence = &self.sequences[index];
        let is_computing = |other: &Sequence| {
            other.request.id == sequence.request.id
                && other.is_running()
                && other.published < (other.prompt_len - 1) / PAGE_TOKENS
                && other.tokens[..other.prompt_len] == sequence.tokens[..sequence.prompt_len]
        };
        sequence.request.repeats_prompt && self.sequences[..index].iter().any(is_computing)
    }

    fn reuse(&mut self, index: usize, pages: Vec<u32>) {
        assert!(pages.iter().all(|&page| self.pool.hold(page)), "a cached page can be shared");
        let sequence = &mut self.sequences[index];
        (sequence.cached, sequence.published, sequence.pages) = (pages.len() * PAGE_TOKENS, pages.len(), pages);
        sequence.reused.get_or_insert(sequence.cached);
    }

    /// A sequence gets the pages for its whole prompt at once, so prompts cannot starve each other halfway.
    fn take_missing_pages(&mut self, index: usize) {
        for _ in 0..self.pages_missing(index) {
            self.sequences[index].pages.push(self.pool.take());
        }
    }

    fn pages_missing(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.pages.len()
    }

    fn preempt(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        self.pool.release(&std::mem::take(&mut sequence.pages));
        (sequence.cached, sequence.published) = (0, 0);
    }
}
