//! Preemption: frees KV pages by taking them from sequences, which prefill again later.

use std::collections::HashMap;

use super::Planner;

impl Planner<'_> {
    /// Frees the pages that a running sequence needs for its next step, and returns whether it is still running. A
    /// tentative plan assumes that they are free.
    pub(super) fn make_room(&mut self, index: usize) -> bool {
        while self.scheduler.sequences[index].is_running() {
            if self.is_tentative || self.scheduler.pages_missing(index) <= self.scheduler.pool.available() {
                return true;
            }
            if self.preempt_low_priority() {
                continue;
            }
            // No tenant loses its last sequence while another has two. So the oldest gets to its end, since the
            // pool holds a whole context.
            let crowded = self.queues.iter().filter(|(_, queue)| queue.running.len() > 1);
            let largest =
                crowded.max_by_key(|&(&account, queue)| self.pages_per_weight(account, queue.pages).to_bits());
            let youngest = || self.queues.values().filter_map(|queue| queue.running.last().copied()).max();
            let victim = largest.and_then(|(_, queue)| queue.running.last().copied()).or_else(youngest);
            self.preempt(victim.expect("the caller is running"));
        }
        false
    }

    /// Chooses sequences to preempt, to free the `shortfall` pages that the one at `waiting` needs. To avoid thrashing,
    /// a victim must be unable to take the pages back: its tenant still holds `least` without it, or it overtook the
    /// waiting one while that one's tenant had nothing running. A tenant with running sequences never preempts one that
    /// has been served less.
    pub(super) fn victims(&self, waiting: usize, mut shortfall: usize, least: f64) -> Option<Vec<usize>> {
        let (taker, mut candidates) = (self.scheduler.sequences[waiting].account, Vec::new());
        let has_nothing = self.queues[&taker].running.is_empty();
        for (&account, queue) in self.queues.iter().filter(|_| shortfall > 0) {
            let (is_ahead, mut pages) =
                (self.scheduler.shares[account].served >= self.scheduler.shares[taker].served, queue.pages);
            for &index in queue.running.iter().rev() {
                let before = self.pages_per_weight(account, pages);
                pages -= self.claim(index);
                let keeps_enough = self.pages_per_weight(account, pages) >= least && (has_nothing || is_ahead);
                if !(keeps_enough || has_nothing && is_ahead && index > waiting) {
                    break;
                }
                candidates.push((before.to_bits(), index));
            }
        }
        candidates.sort_unstable();
        let (mut victims, mut released) = (Vec::new(), HashMap::<_, usize>::new());
        while shortfall > 0 {
            let (_, index) = candidates.pop()?;
            let victim = &self.scheduler.sequences[index];
            let freed = victim.held_pages().filter(|&page| {
                *released.entry(page).and_modify(|holders| *holders += 1).or_insert(1)
                    == self.scheduler.pool.holders(page)
            });
            shortfall = shortfall.saturating_sub(freed.count() + self.scheduler.reserve(victim));
            victims.push(index);
        }
        Some(victims)
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let (pages, queue) = (self.claim(index), self.queue(self.scheduler.sequences[index].account));
        queue.running.retain(|&other| other != index);
        queue.pages -= pages;
        self.running -= 1;
        self.scheduler.preempt(index);
        self.plan.work.retain(|work| work.sequence != index);
        self.plan.preempted.push(index);
    }

    pub(super) fn claim(&self, index: usize) -> usize {
        let sequence = &self.scheduler.sequences[index];
        self.scheduler.claim(sequence, sequence.full_runs())
    }

    pub(super) fn pages_per_weight(&self, account: usize, pages: usize) -> f64 {
        pages as f64 / self.scheduler.shares[account].weight
    }
}
