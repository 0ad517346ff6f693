//! Turns the scheduler's plan into a device's batch.

use standfast_device::{Output, Pick, SamplingInput, Span, StateSave, StateSlots};

use crate::scheduler::{Plan, ScheduledSequence, Scheduler};
use crate::sequence::Sequence;

/// The token of each row.
pub fn tokens(scheduler: &Scheduler, plan: &Plan) -> Vec<u32> {
    let mut tokens = Vec::with_capacity(plan.work.iter().map(ScheduledSequence::rows).sum());
    for work in &plan.work {
        let sequence = &scheduler.sequences()[work.sequence];
        tokens.extend_from_slice(&sequence.tokens[sequence.cached..][..work.tokens]);
        tokens.extend_from_slice(&work.draft);
    }
    tokens
}

pub fn spans<'a>(scheduler: &'a Scheduler, plan: &Plan, mut tokens: &'a [u32]) -> Vec<Span<'a>> {
    let span = |work: &ScheduledSequence| {
        let sequence @ Sequence { cached, pages, states, .. } = &scheduler.sequences()[work.sequence];
        let tokens = tokens.split_off(..work.rows()).expect("each row has a token");
        let saves = work.saves(sequence).map(|(after, slot)| StateSave { after, to: states.slot(slot) }).collect();
        Span { tokens, start: *cached, pages, state: StateSlots { from: states.current(), saves } }
    };
    plan.work.iter().map(span).collect()
}

/// Whether some draw has a mask or penalties. Those take long to make, and the forward pass does not need them.
pub fn has_slow_sampling(scheduler: &Scheduler, plan: &Plan) -> bool {
    let is_slow = |work: &ScheduledSequence, sequence: &Sequence| {
        work.tokens == sequence.uncached() && sequence.has_slow_sampling()
    };
    plan.work.iter().any(|work| is_slow(work, &scheduler.sequences()[work.sequence]))
}

/// Outputs for the same rows as those of [`outputs`], which ask for as little as can be.
pub fn placeholders(scheduler: &Scheduler, plan: &Plan) -> Vec<Output> {
    let rows = with_first_rows(plan).flat_map(|(work, first_row)| {
        let sequence = &scheduler.sequences()[work.sequence];
        let drawn = if work.tokens == sequence.uncached() { work.tokens - 1..work.rows() } else { 0..0 };
        (0..sequence.scored(work.tokens).len()).chain(drawn).map(move |row| first_row + row)
    });
    rows.map(|row| Output { row, pick: Pick::Given(0), logprobs: None }).collect()
}

/// One for each scored token, each last token and each draft token. It calls `beat` after each sequence.
pub fn outputs(scheduler: &mut Scheduler, plan: &Plan, beat: impl Fn()) -> Vec<Output> {
    let mut outputs = Vec::with_capacity(plan.work.len());
    for (work, first_row) in with_first_rows(plan) {
        let sequence = scheduler.sequence_mut(work.sequence);
        let logprobs = sequence.request.logprobs;
        let given = |(row, position)| Output { row, pick: Pick::Given(sequence.tokens[position]), logprobs };
        outputs.extend((first_row..).zip(sequence.scored(work.tokens)).map(given));
        if work.tokens == sequence.uncached() {
            let mut masks = sequence.masks(&work.draft).into_iter();
            outputs.extend((0..=work.draft.len()).map(|drafted| Output {
                row: first_row + work.tokens - 1 + drafted,
                pick: Pick::Sample(SamplingInput {
                    allowed: masks.next(),
                    ..sequence.sampling_input(&work.draft[..drafted])
                }),
                logprobs,
            }));
        }
        beat();
    }
    outputs
}

fn with_first_rows(plan: &Plan) -> impl Iterator<Item = (&ScheduledSequence, usize)> {
    plan.work.iter().scan(0, |rows, work| Some((work, std::mem::replace(rows, *rows + work.rows()))))
}
