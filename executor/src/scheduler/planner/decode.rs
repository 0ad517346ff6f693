//! Decode: one token a step for each running sequence whose prefill is done.

use super::Planner;
use crate::scheduler::ScheduledSequence;
use crate::scheduler::fair_share::DECODE_TOKEN_COST;
use crate::sequence::Sequence;

impl Planner<'_> {
    /// A tenant's decodes go first, so that its prompts cannot stall them. But if they would take all of the
    /// headroom, they do so only in every other step, or its new requests could not start.
    pub(super) fn next_decode(&self, account: usize) -> Option<usize> {
        let (queue, &index) = (&self.queues[&account], self.queues[&account].decodes.front()?);
        let yields = self.scheduler.steps % 2 == 1
            && !queue.has_work
            && !queue.prefills.is_empty()
            && self.prefill_budget > 0
            && self.plan.room_for(&self.scheduler.sequences[index], DECODE_TOKEN_COST) <= queue.decodes.len();
        (!yields).then_some(index)
    }

    pub(super) fn decode(&mut self, index: usize) {
        while self.scheduler.sequences[index].is_running() {
            if self.scheduler.pages_missing(index) + self.promised_pages.len() <= self.scheduler.pool.available() {
                let pages_before = self.scheduler.sequences[index].pages.len();
                return self.assign(
                    ScheduledSequence { sequence: index, tokens: 1, draft: Vec::new(), pages_before },
                    DECODE_TOKEN_COST,
                );
            }
            if self.give_up_if_tentative() {
                return;
            }
            // No tenant loses its last sequence while another has two. So the oldest gets to its end, since the
            // pool holds a whole context.
            let crowded = self.queues.iter().filter(|(_, queue)| queue.running.len() > 1);
            let largest =
                crowded.max_by_key(|&(&account, queue)| self.pages_per_weight(account, queue.pages).to_bits());
            let youngest = || self.scheduler.sequences.iter().rposition(Sequence::is_running);
            let victim = largest.and_then(|(_, queue)| queue.running.last().copied()).or_else(youngest);
            self.preempt(victim.expect("the caller is running"));
        }
    }
}
