//! Decode: one token a step for each running sequence whose prefill is done.

use super::Planner;
use crate::scheduler::ScheduledSequence;
use crate::scheduler::fair_share::DECODE_TOKEN_COST;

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
        if self.make_room(index) {
            let pages_before = self.scheduler.sequences[index].pages.len();
            self.assign(ScheduledSequence::new(index, 1, pages_before), DECODE_TOKEN_COST);
        }
    }
}
