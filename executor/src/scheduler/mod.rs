//! Decides what the next step computes, and who holds which KV pages. It does no I/O and reads no clock.

mod planner;
mod shares;

use std::collections::{BTreeMap, BTreeSet};

use standfast_control::Limits;
use standfast_device::PAGE_TOKENS;
use standfast_journal::Place;

use self::planner::Planner;
use self::shares::Shares;
use crate::sequence::Sequence;

pub struct Scheduler {
    /// In order of arrival, which is the order of priority within a tenant.
    sequences: Vec<Sequence>,
    shares: Shares,
    steps: u64,
    /// The lowest page goes first, so that the pool touches no more memory than it has ever needed at once.
    free_pages: BTreeSet<u32>,
    /// In no table, but an earlier executor may still write them.
    withheld_pages: Vec<u32>,
    running_max: usize,
    prompt_chunk: usize,
    /// With this many in a step, each further row makes it slower.
    saturating_rows: usize,
}

/// One step. Sequences are named by their index in [`Scheduler::sequences`].
#[derive(Default)]
pub struct Plan {
    pub work: Vec<Work>,
    /// These lost their pages, and will compute them again.
    pub preempted: Vec<usize>,
}

pub struct Work {
    pub sequence: usize,
    /// How many of its uncached tokens to compute.
    pub tokens: usize,
    /// How many pages it held before this plan.
    pub pages_before: usize,
}

impl Scheduler {
    pub fn new(pages: usize, limits: &Limits, saturating_rows: usize) -> Self {
        let (running_max, prompt_chunk) = limits.batch_shape();
        let free_pages = (0..pages as u32).collect();
        Self {
            sequences: Vec::new(),
            free_pages,
            shares: Shares::default(),
            steps: 0,
            withheld_pages: Vec::new(),
            running_max,
            prompt_chunk,
            saturating_rows,
        }
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    pub fn sequence_mut(&mut self, index: usize) -> &mut Sequence {
        &mut self.sequences[index]
    }

    pub fn unheld_pages(&self) -> usize {
        self.free_pages.len() + self.withheld_pages.len()
    }

    pub fn running(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.is_running()).count()
    }

    /// Of the tenants that have requests.
    pub fn total_weight(&self) -> f64 {
        self.shares.total_weight()
    }

    /// Each tenant's counter, with its youngest request, which is likely to outlast the others.
    pub fn counters(&self) -> impl Iterator<Item = (Place, f64)> {
        let youngest: BTreeMap<_, _> =
            self.sequences.iter().map(|sequence| (sequence.account, sequence.place)).collect();
        youngest.into_iter().map(|(account, place)| (place, self.shares[account].served))
    }

    /// Adds a new sequence, or a recovered one with what its tenant has been `served`. It keeps the pages that it
    /// brings only if all of them are free.
    pub fn add(&mut self, mut sequence: Sequence, served: Option<f64>) -> &Sequence {
        sequence.account = self.shares.join(&sequence.request.tenant, sequence.request.weight, served);
        let claimed = sequence.pages.iter().take_while(|page| self.free_pages.remove(page)).count();
        if claimed < sequence.pages.len() {
            self.free_pages.extend(&sequence.pages[..claimed]);
            (sequence.pages, sequence.cached) = (Vec::new(), 0);
        }
        let index = self.sequences.partition_point(|other| other.place.ticket < sequence.place.ticket);
        self.sequences.insert_mut(index, sequence)
    }

    pub fn remove(&mut self, slot: usize) {
        if let Some(index) = self.sequences.iter().position(|sequence| sequence.place.slot == slot) {
            let sequence = self.sequences.remove(index);
            self.free_pages.extend(sequence.pages);
            self.shares.leave(sequence.account);
        }
    }

    /// Withholds the `quarantined` pages, and gives each sequence fresh ones for all that it has yet to write.
    /// Returns the pairs of old and fresh pages that hold some of its positions. `None` if too few are free.
    pub fn evacuate(&mut self, quarantined: &[u32]) -> Option<Vec<(u32, u32)>> {
        self.withheld_pages.extend(quarantined.iter().filter(|page| self.free_pages.remove(page)));
        let needed: usize = self.sequences.iter().map(|sequence| sequence.pages.len() - sequence.full_pages()).sum();
        if needed > self.free_pages.len() {
            return None;
        }
        let mut copies = Vec::new();
        for sequence in &mut self.sequences {
            for index in sequence.full_pages()..sequence.pages.len() {
                let old = std::mem::replace(&mut sequence.pages[index], self.free_pages.pop_first()?);
                self.withheld_pages.push(old);
                copies.extend((index * PAGE_TOKENS < sequence.cached).then_some((old, sequence.pages[index])));
            }
        }
        Some(copies)
    }

    pub fn end_quarantine(&mut self) {
        self.free_pages.extend(self.withheld_pages.drain(..));
    }

    /// Takes every sequence's pages away. The plan has no work.
    pub fn preempt_all(&mut self) -> Plan {
        let preempted: Vec<_> = (0..self.sequences.len()).filter(|&index| self.sequences[index].is_running()).collect();
        preempted.iter().for_each(|&index| self.preempt(index));
        Plan { preempted, work: Vec::new() }
    }

    /// Plans one forward pass: for the oldest suspect that can run, or else for all who are not suspected.
    pub fn poll_plan(&mut self) -> Plan {
        self.steps += 1;
        self.shares.lift();
        for suspect in 0..self.sequences.len() {
            if self.sequences[suspect].is_suspect {
                let plan = Planner::plan(self, |index, _| index == suspect);
                if !plan.work.is_empty() || !plan.preempted.is_empty() {
                    return plan;
                }
            }
        }
        Planner::plan(self, |_, sequence| !sequence.is_suspect)
    }

    /// A sequence gets the pages for its whole prompt at once, so prompts cannot starve each other halfway.
    fn assign(&mut self, index: usize, tokens: usize) -> Work {
        let pages_before = self.sequences[index].pages.len();
        self.sequences[index].last_step = self.steps;
        for _ in 0..self.pages_missing(index) {
            let page = self.free_pages.pop_first().expect("the caller has counted the free pages");
            self.sequences[index].pages.push(page);
        }
        Work { sequence: index, tokens, pages_before }
    }

    fn pages_missing(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.pages.len()
    }

    fn preempt(&mut self, index: usize) {
        self.free_pages.extend(self.sequences[index].pages.drain(..));
        self.sequences[index].cached = 0;
    }
}
