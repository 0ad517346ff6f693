//! Decides what the next step computes, and who holds which KV pages. It does no I/O and reads no clock.

use std::collections::BTreeSet;

use standfast_control::Limits;
use standfast_device::PAGE_TOKENS;

use crate::sequence::Sequence;

/// While streams are running, prompts get this fraction of a chunk, so that the gaps between tokens stay short.
const CHUNK_DIVISOR_BESIDE_DECODES: usize = 4;

pub struct Scheduler {
    /// In order of arrival, which is the order of priority.
    sequences: Vec<Sequence>,
    /// The lowest page goes first, so that the pool touches no more memory than it has ever needed at once.
    free_pages: BTreeSet<u32>,
    /// In no table, but an earlier executor may still write them.
    withheld_pages: Vec<u32>,
    running_max: usize,
    prompt_chunk: usize,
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
    pub fn new(pages: usize, limits: &Limits) -> Self {
        let (running_max, prompt_chunk) = limits.batch_shape();
        let free_pages = (0..pages as u32).collect();
        Self { sequences: Vec::new(), free_pages, withheld_pages: Vec::new(), running_max, prompt_chunk }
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

    /// Adds a new or a recovered sequence. It keeps the pages that it brings only if all of them are free.
    pub fn add(&mut self, mut sequence: Sequence) -> &Sequence {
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
            self.free_pages.extend(self.sequences.remove(index).pages);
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
        Plan { preempted: (0..self.running()).map(|_| self.preempt_youngest()).collect(), work: Vec::new() }
    }

    /// Plans one forward pass: for the oldest suspect that can run, or else for all who are not suspected.
    pub fn poll_plan(&mut self) -> Plan {
        for suspect in 0..self.sequences.len() {
            if self.sequences[suspect].is_suspect {
                let plan = self.plan_for(|index, _| index == suspect);
                if !plan.work.is_empty() || !plan.preempted.is_empty() {
                    return plan;
                }
            }
        }
        self.plan_for(|_, sequence| !sequence.is_suspect)
    }

    /// Decodes go first, so that a long prompt cannot stall live streams.
    fn plan_for(&mut self, takes_part: impl Fn(usize, &Sequence) -> bool) -> Plan {
        let mut plan = Plan::default();
        self.plan_decodes(&mut plan, &takes_part);
        let divisor = if plan.work.is_empty() { 1 } else { CHUNK_DIVISOR_BESIDE_DECODES };
        self.plan_prompts(&mut plan, &takes_part, self.prompt_chunk.div_ceil(divisor));
        plan
    }

    fn plan_decodes(&mut self, plan: &mut Plan, takes_part: impl Fn(usize, &Sequence) -> bool) {
        for index in 0..self.sequences.len() {
            let is_decoding =
                |sequence: &Sequence| takes_part(index, sequence) && sequence.is_running() && sequence.uncached() == 1;
            while is_decoding(&self.sequences[index]) && self.pages_missing(index) > self.free_pages.len() {
                plan.preempted.push(self.preempt_youngest());
            }
            if is_decoding(&self.sequences[index]) {
                plan.work.push(self.assign(index, 1));
            }
        }
    }

    fn plan_prompts(&mut self, plan: &mut Plan, takes_part: impl Fn(usize, &Sequence) -> bool, mut budget: usize) {
        let mut running = self.running();
        // Admitting now would rewrite a page table that the journal still shows as in use.
        let mut admitting = plan.preempted.is_empty();
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            if !takes_part(index, sequence) {
                // It keeps its place in the queue.
                admitting &= sequence.is_running();
                continue;
            }
            if budget == 0 || sequence.is_running() && sequence.uncached() == 1 {
                continue;
            }
            if !sequence.is_running() {
                // A page stays free for each running sequence, or the newcomer would soon be preempted again.
                admitting &= running < self.running_max && self.pages_missing(index) + running <= self.free_pages.len();
                if !admitting {
                    continue;
                }
                running += 1;
            }
            let tokens = sequence.uncached().min(budget);
            budget -= tokens;
            plan.work.push(self.assign(index, tokens));
        }
    }

    /// A sequence gets the pages for its whole prompt at once, so prompts cannot starve each other halfway.
    fn assign(&mut self, index: usize, tokens: usize) -> Work {
        let pages_before = self.sequences[index].pages.len();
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

    /// The pool holds a whole context, so the oldest sequence gets to its end, once no pages are withheld.
    fn preempt_youngest(&mut self) -> usize {
        let index = self.sequences.iter().rposition(Sequence::is_running).expect("the caller is running");
        self.free_pages.extend(self.sequences[index].pages.drain(..));
        self.sequences[index].cached = 0;
        index
    }
}
