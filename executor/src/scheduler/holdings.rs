//! The pages that a sequence holds: which it needs, and when it lets go of them.

use standfast_device::{NO_PAGE, PAGE_TOKENS, PagePart};

use super::{Plan, Scheduler};
use crate::sequence::Sequence;

impl Scheduler {
    /// The most pages that a sequence needs at once for the tokens that it has, if it has filled `full_runs`.
    pub(super) fn claim(&self, sequence: &Sequence, full_runs: usize) -> usize {
        let (paging, passed) = (sequence.paging, sequence.paging.window_start(full_runs));
        paging.full_groups * passed + paging.pages_max(sequence.runs() - passed, self.chunk_runs())
    }

    /// What a newcomer must leave free for a running sequence, or one of them would soon be preempted: the rest of its
    /// claim, and at least its next run.
    pub(super) fn reserve(&self, sequence: &Sequence) -> usize {
        self.claim(sequence, sequence.full_runs()).saturating_sub(sequence.pages_held()).max(sequence.paging.groups())
    }

    /// For its next step.
    pub(super) fn pages_missing(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        self.entries_missing(sequence) + if sequence.states.has_spare() { 0 } else { sequence.paging.state_pages }
    }

    pub(super) fn take_missing_pages(&mut self, index: usize) {
        for _ in 0..self.entries_missing(&self.sequences[index]) {
            self.sequences[index].pages.push(self.pool.take());
        }
        if !self.sequences[index].states.has_spare() {
            self.take_state_slot(index);
        }
    }

    pub(super) fn take_state_slot(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        if sequence.paging.state_pages > 0 {
            sequence.states.add_spare((0..sequence.paging.state_pages).map(|_| self.pool.take()).collect());
        }
    }

    /// A sequence gets the pages for its whole prompt at once, so prompts cannot starve each other halfway. With
    /// windows it gets them chunk by chunk as it frees others, and its reserve does that job.
    fn entries_missing(&self, sequence: &Sequence) -> usize {
        let reach = match sequence.paging.window_groups {
            0 => usize::MAX,
            _ => sequence.full_runs() + 1 + self.chunk_runs(),
        };
        (sequence.runs().min(reach) * sequence.paging.groups()).saturating_sub(sequence.pages.len())
    }

    fn chunk_runs(&self) -> usize {
        self.prefill_chunk.div_ceil(PAGE_TOKENS)
    }

    /// Releases the pages that its windows have left behind since position `start`. Until the step's commit they are
    /// needed to repeat it, and no page is taken before that.
    pub(super) fn slide_windows(&mut self, index: usize, start: usize) {
        let sequence = &mut self.sequences[index];
        let paging = sequence.paging;
        for run in paging.window_start(start / PAGE_TOKENS)..paging.window_start(sequence.full_runs()) {
            let passed = &mut sequence.pages[run * paging.groups()..][paging.full_groups..paging.groups()];
            self.pool.release_as(passed, sequence.request.is_low_priority);
            passed.fill(NO_PAGE);
        }
    }

    /// A recovered sequence keeps the pages that it brings only if it can hold all of them.
    pub(super) fn hold_recovered(&mut self, sequence: &mut Sequence) {
        let claimed = sequence.held_pages().take_while(|&page| self.pool.hold(page)).count();
        if claimed < sequence.pages_held() {
            self.pool.release(&Vec::from_iter(sequence.held_pages().take(claimed)));
            sequence.forget_pages();
        }
    }

    /// Takes all of its pages away.
    pub(super) fn preempt(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        self.pool.release_as(&Vec::from_iter(sequence.held_pages()), sequence.is_low_priority());
        sequence.forget_pages();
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
        let reaches_beyond = |&index: &usize| self.sequences[index].held_pages().any(|page| page >= extent);
        let preempted: Vec<_> = (0..self.sequences.len()).filter(reaches_beyond).collect();
        preempted.iter().for_each(|&index| self.preempt(index));
        self.pool.resize(extent);
        Plan { preempted, ..Plan::default() }
    }

    /// Withholds the `quarantined` pages, and gives each sequence fresh ones for all that it has yet to write.
    /// Returns the old parts that hold some of its positions, each with its fresh page. `None` if too few are free.
    pub fn leave_quarantine(&mut self, quarantined: &[u32]) -> Option<Vec<(PagePart, u32)>> {
        quarantined.iter().for_each(|&page| self.pool.withhold(page));
        // A recovered sequence has no spare state slot, and takes one in its next step.
        let needed = |sequence: &Sequence| sequence.unfilled().len() + sequence.paging.state_pages;
        let running = self.sequences.iter().filter(|sequence| sequence.is_running());
        if running.map(needed).sum::<usize>() > self.pool.available() {
            return None;
        }
        let mut copies = Vec::new();
        for sequence in &mut self.sequences {
            for index in sequence.unfilled() {
                let old = std::mem::replace(&mut sequence.pages[index], self.pool.take());
                self.pool.release(&[old]);
                self.pool.withhold(old);
                let first = index / sequence.paging.groups() * PAGE_TOKENS;
                let part = PagePart { page: old, positions: 0..sequence.cached.saturating_sub(first) };
                copies.extend((!part.positions.is_empty()).then_some((part, sequence.pages[index])));
            }
        }
        Some(copies)
    }

    pub fn end_quarantine(&mut self) {
        self.pool.end_quarantine();
    }
}
