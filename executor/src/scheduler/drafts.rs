//! Adds draft tokens to a step, for as long as each is likely to give more than its row costs.

use std::collections::BinaryHeap;

use standfast_device::PAGE_TOKENS;
use standfast_journal::STATE_SLOTS_MAX;

use super::fair_share::DECODE_TOKEN_COST;
use super::{Plan, Scheduler};
use crate::sequence::Sequence;
use crate::speculation::Proposals;

/// Bounds what one wrong draft token wastes, and so the longest pause in a stream.
const DRAFT_TOKENS_MAX: usize = 15;
const _: () = assert!(2 + DRAFT_TOKENS_MAX <= STATE_SLOTS_MAX, "each draft token's state has a slot");
/// Draft tokens' states take at most this fraction of the available pages, since they may push out the prefix cache.
const STATE_PAGES_DIVISOR: usize = 4;

/// What a draft token costs besides its row.
#[derive(Clone, Copy, Default)]
pub struct DraftCosts {
    /// Saving the recurrent state after it.
    pub save_rows: f32,
    /// The share of a row's weights that are routed experts.
    pub expert_share: f32,
    /// The chance that a row does not take a given expert.
    pub expert_miss: f32,
}

impl DraftCosts {
    /// The time of a step, if reading one row's weights takes `weight_rows`. More rows bring in more experts.
    fn step_rows(self, rows: usize, drafted: usize, weight_rows: f32) -> f32 {
        let further_experts =
            (self.expert_miss - self.expert_miss.powi((rows + drafted) as i32)) / (1.0 - self.expert_miss);
        let weights = weight_rows * (1.0 + self.expert_share * further_experts);
        (rows + drafted) as f32 + weights + drafted as f32 * self.save_rows
    }
}

impl Scheduler {
    /// Work that has none of a draft program's `proposals` gets drafts from its own text.
    pub fn add_drafts(&mut self, plan: &mut Plan, proposals: Option<&Proposals>) {
        let rows: usize = plan.work.iter().map(|work| work.tokens).sum();
        let (costs, weight_rows) = (self.tuning.draft_costs, self.tuning.weight_rows());
        let cost = |drafted| match proposals {
            Some(proposals) => proposals.step_time.of(rows + drafted),
            None => costs.step_rows(rows, drafted, weight_rows),
        };
        let proposed = |work: usize| proposals.map_or(&[][..], |proposals| &proposals.of_work[work]);
        let (mut drafted, mut gain, mut pages_left) = (0, rows as f32, self.pool.available() / STATE_PAGES_DIVISOR);
        // Each draft token needs an output, and a device has room for so many.
        let mut outputs_left = self.running_max.saturating_sub(plan.outputs());
        let eligible = if outputs_left > 0 { 0..plan.work.len() } else { 0..0 };
        let mut candidates: BinaryHeap<_> =
            eligible.filter_map(|index| self.next_candidate(plan, index, proposed(index), 1.0)).collect();
        while outputs_left > 0
            && let Some(Candidate { chance_bits, work, token }) = candidates.pop()
        {
            let chance = f32::from_bits(chance_bits);
            let state_pages = self.sequences[plan.work[work].sequence].paging.state_pages;
            if chance * cost(drafted) <= gain * (cost(drafted + 1) - cost(drafted)) || state_pages > pages_left {
                return;
            }
            if plan.room_for(&self.sequences[plan.work[work].sequence], DECODE_TOKEN_COST) == 0 {
                continue;
            }
            outputs_left -= 1;
            (drafted, gain, pages_left) = (drafted + 1, gain + chance, pages_left - state_pages);
            self.take_state_slot(plan.work[work].sequence);
            plan.use_room(&self.sequences[plan.work[work].sequence], 1, DECODE_TOKEN_COST);
            plan.work[work].draft.push(token);
            let share = &mut self.shares[self.sequences[plan.work[work].sequence].account];
            share.served += f64::from(chance) * DECODE_TOKEN_COST / share.weight;
            candidates.extend(self.next_candidate(plan, work, proposed(work), chance));
        }
    }

    /// How many draft tokens each of a plan's sequences could have, if all of them had as many.
    pub fn draft_room(&self, plan: &Plan, sequence: &Sequence) -> usize {
        let states = (self.pool.available() / STATE_PAGES_DIVISOR).checked_div(sequence.paging.state_pages);
        let shared = self.running_max.saturating_sub(plan.outputs()).min(states.unwrap_or(usize::MAX));
        draft_limit(sequence).min(shared / plan.work.len()).min(plan.room_for(sequence, DECODE_TOKEN_COST))
    }

    /// In the order of the plan's work.
    pub fn sequences_of(&mut self, plan: &Plan) -> Vec<&mut Sequence> {
        let mut all: Vec<_> = self.sequences.iter_mut().map(Some).collect();
        plan.work.iter().map(|work| all[work.sequence].take().expect("a sequence has one piece of work")).collect()
    }

    /// The next draft token for some work, whose draft so far is right by this `chance`.
    fn next_candidate(&mut self, plan: &Plan, index: usize, proposed: &[(u32, f32)], chance: f32) -> Option<Candidate> {
        let (work, sequence) = (&plan.work[index], &mut self.sequences[plan.work[index].sequence]);
        if work.draft.len() >= draft_limit(sequence) {
            return None;
        }
        let (token, further) =
            if proposed.is_empty() { sequence.propose(&work.draft)? } else { *proposed.get(work.draft.len())? };
        Some(Candidate { chance_bits: (chance * further).to_bits(), work: index, token })
    }
}

fn draft_limit(sequence: &Sequence) -> usize {
    if sequence.uncached() > 1 || sequence.is_suspect || sequence.is_low_priority() {
        return 0;
    }
    // A draft token must fit in the pages that its sequence holds, so that it never causes a preemption.
    (sequence.runs() * PAGE_TOKENS - sequence.tokens.len())
        .min(sequence.request.max_tokens - sequence.generated() - 1)
        .min(DRAFT_TOKENS_MAX)
}

/// The likeliest is the greatest: the bits of a number that is not negative sort as it does.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    chance_bits: u32,
    work: usize,
    token: u32,
}
