//! Low-priority sequences are planned after all others, into what those leave of a step and of the KV pages.

use super::Planner;
use crate::scheduler::headroom::Headroom;
use crate::scheduler::{Plan, Scheduler};
use crate::sequence::Sequence;

impl Planner<'_> {
    /// They get nothing while another request waits for its first token or for pages.
    pub(super) fn add_low_priority(self, takes_part: impl Fn(usize, &Sequence) -> bool) -> Self {
        let sequences = &self.scheduler.sequences;
        let is_decoding =
            |sequence: &Sequence| sequence.is_running() && sequence.uncached() == 1 && sequence.generated() > 0;
        if !sequences.iter().any(Sequence::is_low_priority)
            || !sequences.iter().all(|sequence| sequence.is_low_priority() || is_decoding(sequence))
        {
            return self;
        }
        let Self { scheduler, mut plan, is_tentative, takers, has_given_up, .. } = self;
        let room = scheduler.low_priority_room(&plan);
        let headroom = std::mem::replace(&mut plan.headroom, room);
        let mut planner = Self { plan, is_tentative, takers, has_given_up, ..Self::new(scheduler, true, takes_part) };
        planner.fill();
        planner.plan.headroom = headroom;
        planner
    }

    /// Takes the pages of the newest low-priority sequence that has any, for one of normal priority.
    pub(super) fn preempt_low_priority(&mut self) -> bool {
        let holds_pages = |sequence: &Sequence| sequence.is_low_priority() && sequence.is_running();
        let victim = self.scheduler.sequences.iter().rposition(holds_pages).filter(|_| !self.is_low_priority);
        victim.into_iter().for_each(|victim| self.scheduler.preempt(victim));
        self.plan.preempted.extend(victim);
        victim.is_some()
    }
}

impl Scheduler {
    /// Beside streams, they get rows that cost next to no time. For a while after those, steps stay short: on a GPU
    /// the next request must wait for one, and on the CPU it would waste one.
    fn low_priority_room(&self, plan: &Plan) -> Option<Headroom> {
        let rows = match self.sequences.iter().all(Sequence::is_low_priority) {
            false => (self.tuning.saturating_rows / 2).saturating_sub(plan.work.len()),
            true if self.steps <= self.short_until_step => self.tuning.saturating_rows,
            true => return None,
        };
        Some(Headroom::of_rows(rows, self.tuning.row_costs))
    }

    /// Whether a plan has nothing but low-priority work.
    pub fn may_abandon(&self, plan: &Plan) -> bool {
        plan.work.iter().all(|work| self.sequences[work.sequence].is_low_priority())
    }

    /// Call it in place of [`Self::finish_work`], for a step whose results are dropped.
    pub fn abandon(&mut self, plan: &Plan) {
        self.next_step = None;
        for work in &plan.work {
            self.sequences[work.sequence].states.drop_spares(|pages| self.pool.release(pages));
        }
    }
}
