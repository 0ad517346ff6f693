//! Prefill: admits waiting requests, and computes their prompts in chunks of at most `prompt_chunk` tokens a step.

use standfast_device::NO_PAGE;

use super::Planner;
use crate::scheduler::ScheduledSequence;
use crate::scheduler::fair_share::PREFILL_TOKEN_COST;

impl Planner<'_> {
    /// Schedules a chunk of the tenant's next prompt. Says whether the tenant may have more to do.
    pub(super) fn prefill(&mut self, account: usize, rows_max: usize) -> bool {
        let Some(&index) = self.queues[&account].prefills.front().filter(|_| self.prefill_budget > 0) else {
            return false;
        };
        if self.room_for(index, PREFILL_TOKEN_COST) == 0 {
            return false;
        }
        let pages_before = self.scheduler.sequences[index].pages.len();
        let can_run = if pages_before > 0 { self.make_room(index) } else { self.admit(account, index) };
        if can_run {
            // Again, since the prefix cache may have moved it on to where rows take longer.
            let room = self.room_for(index, PREFILL_TOKEN_COST).max(1);
            let uncached = self.scheduler.sequences[index].uncached();
            let mut tokens = uncached.min(self.prefill_budget).min(rows_max).min(room);
            if self.scheduler.sequences[index].is_scoring() {
                // Each of its tokens takes an output, and must leave one for every stream.
                let decodes: usize = self.queues.values().map(|queue| queue.decodes.len()).sum();
                tokens = tokens.min(self.scheduler.running_max.saturating_sub(self.plan.outputs() + decodes).max(1));
                self.plan.further_outputs += tokens - 1;
            }
            self.prefill_budget -= tokens;
            // Prefilling again after a preemption does not count against the tenant's share.
            let is_new = self.scheduler.sequences[index].generated() == 0;
            self.assign(
                ScheduledSequence::new(index, tokens, pages_before),
                if is_new { PREFILL_TOKEN_COST } else { 0.0 },
            );
            if tokens < uncached {
                return false;
            }
        } else {
            self.queue(account).is_blocked = true;
        }
        self.queue(account).prefills.pop_front();
        true
    }

    /// Gives a waiting sequence its pages, if it may start. A tenant below its share of `max_running` is admitted even
    /// at that limit, since the rows of a step are limited separately.
    fn admit(&mut self, account: usize, index: usize) -> bool {
        let (queue, running_max) = (&self.queues[&account], self.scheduler.running_max);
        let share = running_max as f64 * self.scheduler.shares[account].weight / self.total_weight;
        let held = self.pages_per_weight(account, queue.pages);
        let would_hold = self.pages_per_weight(account, queue.pages + self.claim(index));
        let has_room = self.running < running_max || (queue.running.len() as f64) < share;
        let may_pass = queue.running.is_empty() || would_hold <= self.overtake_pages_max;
        // Admitting after a preemption could rewrite a page table that the journal still shows as in use.
        if queue.is_blocked
            || !has_room
            || !may_pass
            || !self.plan.preempted.is_empty()
            || self.give_up_if_tentative()
            || self.scheduler.awaits_sibling(index)
        {
            return false;
        }
        // A victim may have shared the pages of the hit, so that is looked up again.
        let (hit, claim, shortfall) = loop {
            let (hit, scheduler) = (self.scheduler.find_hit(index), &*self.scheduler);
            let claim = scheduler.claim(&scheduler.sequences[index], hit.runs);
            let shared = hit.pages.iter().filter(|&&page| page != NO_PAGE && scheduler.pool.holders(page) > 0).count();
            let running = scheduler.sequences.iter().filter(|other| other.is_running());
            let staying = running.filter(|other| self.is_low_priority || !other.is_low_priority());
            let reserved: usize = staying.map(|other| scheduler.reserve(other)).sum();
            let shortfall = (claim - shared + reserved).saturating_sub(scheduler.pool.available());
            if shortfall == 0 || !self.preempt_low_priority() {
                break (hit, claim, shortfall);
            }
        };
        let Some(victims) = self.victims(index, shortfall, would_hold) else {
            self.overtake_pages_max = self.overtake_pages_max.min(held);
            return false;
        };
        victims.into_iter().for_each(|victim| self.preempt(victim));
        self.scheduler.reuse(index, hit);
        self.queue(account).pages += claim;
        let running = &mut self.queue(account).running;
        running.insert(running.partition_point(|&other| other < index), index);
        self.running += 1;
        true
    }
}
