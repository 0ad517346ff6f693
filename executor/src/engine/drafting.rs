//! Runs a draft program for the drafter, and tells it what the model's steps took and gave.

use std::time::Duration;

use standfast_device::{Batch, DeviceError, SampledToken};

use super::Engine;
use crate::drafter::Request;
use crate::scheduler::Plan;
use crate::speculation::Proposals;

const HAS_DRAFT_PROGRAM: &str = "an engine has a drafter only if its device has a draft program";

impl<F: Fn()> Engine<'_, F> {
    /// It calls `wait_for_slice` before it uses the device.
    pub(super) fn run_draft_program(
        &mut self,
        plan: &Plan,
        wait_for_slice: &mut dyn FnMut(),
    ) -> Result<Option<Proposals>, DeviceError> {
        if !self.config.drafter.as_ref().is_some_and(|drafter| drafter.suits(plan)) {
            return Ok(None);
        }
        self.begin_tasks(plan);
        let Self { journal, scheduler, device, config, bookkeeping, .. } = self;
        let room = |index: usize| {
            let sequence = &scheduler.sequences()[index];
            // Were the draft program what it crashes, it would do so again after every token.
            if journal.was_blamed(sequence.slot_ref.slot) { 0 } else { scheduler.draft_room(plan, sequence) }
        };
        let rooms: Vec<_> = plan.work.iter().map(|work| room(work.sequence)).collect();
        let sequences = scheduler.sequences_of(plan);
        let requests = sequences.into_iter().zip(rooms).map(|(sequence, room)| Request { sequence, room }).collect();

        let (device, clock) = (device.drafting().expect(HAS_DRAFT_PROGRAM), config.clock);
        let mut run = |batch: &Batch<'_>, hidden_states: &[f32]| {
            wait_for_slice();
            let start = clock();
            let drafted = bookkeeping.exclude(|| device.run_draft(batch, hidden_states))?;
            Ok((drafted, clock() - start))
        };
        let drafter = config.drafter.as_mut().expect("it suits the plan");
        match drafter.propose(requests, config.vocabulary, &mut run) {
            // The model's own step may need no more memory.
            Err(DeviceError::KvMemory(_)) => Ok(None),
            outcome => outcome,
        }
    }

    /// Call it before the results of a step that began at `start` are applied.
    pub(super) fn inform_drafter(
        &mut self,
        plan: &Plan,
        sampled: Option<&[Option<SampledToken>]>,
        start: Duration,
    ) -> Result<(), DeviceError> {
        let (Some(drafter), Some(sampled)) = (&mut self.config.drafter, sampled) else { return Ok(()) };
        drafter.record_step(plan, (self.config.clock)() - start);
        let Some(width) = drafter.wanted_width(plan) else { return Ok(()) };
        let device = self.device.drafting().expect(HAS_DRAFT_PROGRAM);
        let hidden_states = self.bookkeeping.exclude(|| device.hidden_states(sampled.len()))?;

        let sequences = self.scheduler.sequences();
        drafter.assign_streams(&Vec::from_iter(plan.work.iter().map(|work| sequences[work.sequence].slot_ref)));
        let mut output = 0;
        for work in &plan.work {
            let sequence = &sequences[work.sequence];
            output += sequence.scored(work.tokens).len();
            if work.tokens == sequence.uncached() {
                let drawn = sampled[output..].iter().map(|sampled| sampled.as_ref().map(|sampled| sampled.token));
                let accepted = work.draft.iter().zip(drawn).take_while(|&(&token, drawn)| drawn == Some(token)).count();
                drafter.note_hidden_states(sequence, &hidden_states[output * width..][..(1 + accepted) * width]);
                output += 1 + work.draft.len();
            }
        }
        Ok(())
    }
}
