//! Plans the next step while one is running, as if each of that one's draws gave one token and no sequence ended.
//!
//! Such a plan changes nothing until it is adopted. That happens only if every sequence then stands as it assumed, so
//! it is the plan that would be made afresh. It admits and preempts nobody, since that depends on what the running
//! step leaves in the prefix cache, and would take pages that are in use.

use std::mem::replace;

use standfast_journal::SlotRef;

use super::planner::{Planner, RecentQuiet};
use super::{FairShare, Plan, Scheduler};
use crate::sequence::Sequence;

pub struct NextStep {
    assumed: Vec<Standing>,
    plan: Plan,
    /// The sequences that may need pages for it, in the order in which they get them.
    takers: Vec<usize>,
    /// As the plan leaves them.
    shares: FairShare,
    recent_quiet: Option<RecentQuiet>,
}

/// All that can change about a sequence between two plans, and matters to the second.
#[derive(PartialEq)]
struct Standing {
    slot_ref: SlotRef,
    tokens: usize,
    cached: usize,
    pages: usize,
    is_suspect: bool,
    awaits_matcher: bool,
}

impl Scheduler {
    /// Leaves a plan for the next call of [`Self::schedule`], if one can be made before the `running` step has ended.
    pub fn plan_ahead(&mut self, running: &Plan) {
        if self.sequences.iter().any(|sequence| sequence.is_suspect) {
            return;
        }
        let mut lengths = Vec::with_capacity(running.work.len());
        for work in &running.work {
            let Sequence { tokens, cached, .. } = &mut self.sequences[work.sequence];
            lengths.push(tokens.len());
            *cached += work.tokens;
            // The planner counts tokens, and reads them only to admit a sequence.
            tokens.extend((*cached == tokens.len()).then_some(0));
        }
        self.next_step = self.plan_tentatively();
        for (work, length) in running.work.iter().zip(lengths) {
            let Sequence { tokens, cached, .. } = &mut self.sequences[work.sequence];
            tokens.truncate(length);
            *cached -= work.tokens;
        }
    }

    fn plan_tentatively(&mut self) -> Option<NextStep> {
        let (shares, recent_quiet) = (self.shares.clone(), self.recent_quiet);
        self.begin_step();
        let planned = Planner::plan_tentatively(self);
        self.steps -= 1;
        let (shares, recent_quiet) = (replace(&mut self.shares, shares), replace(&mut self.recent_quiet, recent_quiet));
        let ((plan, takers), assumed) = (planned?, self.sequences.iter().map(Standing::of).collect());
        Some(NextStep { assumed, plan, takers, shares, recent_quiet })
    }

    /// The plan that was made ahead, unless something has turned out otherwise.
    pub(super) fn adopt_next_step(&mut self) -> Option<Plan> {
        let NextStep { assumed, plan, takers, shares, recent_quiet } = self.next_step.take()?;
        if !self.sequences.iter().map(Standing::of).eq(assumed)
            || takers.iter().map(|&index| self.pages_missing(index)).sum::<usize>() > self.pool.available()
        {
            return None;
        }
        (self.steps, self.shares, self.recent_quiet) = (self.steps + 1, shares, recent_quiet);
        takers.into_iter().for_each(|index| self.take_missing_pages(index));
        plan.work.iter().for_each(|work| self.sequences[work.sequence].last_step = self.steps);
        #[cfg(test)]
        super::PLANS_ADOPTED.set(super::PLANS_ADOPTED.get() + 1);
        Some(plan)
    }
}

impl Standing {
    fn of(sequence: &Sequence) -> Self {
        Self {
            slot_ref: sequence.slot_ref,
            tokens: sequence.tokens.len(),
            cached: sequence.cached,
            pages: sequence.pages.len(),
            is_suspect: sequence.is_suspect,
            awaits_matcher: sequence.awaits_matcher(),
        }
    }
}
