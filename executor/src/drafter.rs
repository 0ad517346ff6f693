//! Decides for which sequences a draft program runs before a step, and how often.
//!
//! Each run drafts one more token for some sequences, with the noise that the model will have at that position. It goes
//! on while the tokens that a run is likely to gain would take the model longer than the run and its further rows.

use std::time::Duration;

use standfast_device::{Batch, DeviceError, DraftShape, Drafted, Output, Pick, SampledToken};
use standfast_journal::SlotRef;

use crate::scheduler::Plan;
use crate::sequence::Sequence;
use crate::speculation::{Proposals, StepTime, StepTimes, Stream};

/// A sequence is drafted for only if its first draft token is worth this many times its cost.
const MARGIN: f32 = 1.2;
/// A stream that keeps up has at most so many tokens to compute: its last draft token, and the model's own.
const USUAL_ROWS: usize = 2;
/// The share of a step's time that streams may add to it to catch up, and the rows that they get at least.
const CATCH_UP_SHARE: f32 = 0.5;
const CATCH_UP_ROWS_MIN: usize = 16;
/// A reply is taken to go on for as long again as it has, and for so many tokens more.
const FURTHER_TOKENS: usize = 64;
/// After so many steps without a run, the times that have kept the draft program from running are forgotten.
const IDLE_STEPS_MAX: usize = 256;

pub struct Drafter {
    shape: DraftShape,
    /// Until it is measured, a run is taken to need this share of a step's time.
    share: f32,
    weight_rows: f32,
    streams: Vec<Stream>,
    /// For each power of two of sequences in a step, since a row costs more in a fuller one.
    step_times: Vec<StepTimes>,
    run_times: StepTimes,
    idle_steps: usize,
}

/// One of a step's sequences, and the most draft tokens that it can take.
pub struct Request<'a> {
    pub sequence: &'a mut Sequence,
    pub room: usize,
}

/// Runs the draft program on a batch and its hidden states, and says how long that took.
pub type Run<'a> = &'a mut dyn FnMut(&Batch<'_>, &[f32]) -> Result<(Drafted, Duration), DeviceError>;

/// A sequence's part in the next run.
struct Turn {
    work: usize,
    stream: usize,
    rows: usize,
    /// Otherwise it is still catching up.
    draws: bool,
    /// That its draft so far is right.
    chance: f32,
}

impl Drafter {
    pub fn new(shape: DraftShape, share: f32, weight_rows: f32) -> Self {
        Self {
            shape,
            share,
            weight_rows,
            streams: (0..shape.streams).map(|index| Stream::new(shape, index, None)).collect(),
            step_times: vec![StepTimes::default(); shape.streams.ilog2() as usize + 1],
            run_times: StepTimes::default(),
            idle_steps: 0,
        }
    }

    /// Drafting pays only where a step mostly waits for the weights: with few sequences, and no prompt.
    pub fn suits(&self, plan: &Plan) -> bool {
        (1..=self.shape.streams).contains(&plan.work.len()) && plan.work.iter().all(|work| work.tokens == 1)
    }

    pub fn record_step(&mut self, plan: &Plan, elapsed: Duration) {
        if self.suits(plan) {
            let times = &mut self.step_times[plan.work.len().ilog2() as usize];
            let rows = plan.work.iter().map(|work| work.rows()).sum();
            times.record(rows, elapsed.as_secs_f32(), times.fit(self.weight_rows));
        }
    }

    /// That of a hidden state, if it has a use for those of this step.
    pub fn wanted_width(&self, plan: &Plan) -> Option<usize> {
        (self.shape.hidden_width > 0 && plan.work.len() <= self.shape.streams).then_some(self.shape.hidden_width)
    }

    /// Those from which the sequence's next tokens have been drawn. It must have been assigned a stream.
    pub fn note_hidden_states(&mut self, sequence: &Sequence, values: &[f32]) {
        let stream = self.stream_of(sequence.slot_ref).expect("it has been assigned one");
        self.streams[stream].note_hidden_states(sequence.tokens.len(), values);
    }

    /// Gives each of a step's sequences a stream. A stream never passes on what it holds.
    pub fn assign_streams(&mut self, owners: &[SlotRef]) {
        for &owner in owners {
            if self.stream_of(owner).is_none() {
                let is_free = |stream: &Stream| stream.owner.is_none_or(|other| !owners.contains(&other));
                let index = self.streams.iter().position(is_free).expect("there are streams for all");
                self.streams[index] = Stream::new(self.shape, index, Some(owner));
            }
        }
    }

    fn stream_of(&self, owner: SlotRef) -> Option<usize> {
        self.streams.iter().position(|stream| stream.owner == Some(owner))
    }

    /// For a step that it [suits](Self::suits). It waits until one like it has been measured, so the first token after
    /// a takeover costs no more than without a draft program.
    pub fn propose(
        &mut self,
        mut requests: Vec<Request<'_>>,
        vocabulary: usize,
        run: Run<'_>,
    ) -> Result<Option<Proposals>, DeviceError> {
        let count = requests.len();
        let Some(mut step_time) = self.step_times[count.ilog2() as usize].fit(self.weight_rows) else {
            return Ok(None);
        };
        self.idle_steps += 1;
        if self.idle_steps > IDLE_STEPS_MAX {
            self.run_times = StepTimes::default();
        }
        let run_time = self.run_times.fit(self.weight_rows).unwrap_or(step_time.times(self.share));
        let mut turns = self.first_turns(&mut requests, step_time, run_time);
        let (mut of_work, mut rows, mut tokens) = (vec![Vec::new(); count], count, count as f32);
        loop {
            // In seconds of the step as it stands.
            let worth = |turn: &Turn| {
                turn.chance * self.streams[turn.stream].acceptance.rate * step_time.of(rows) / tokens
                    - step_time.per_row
            };
            turns.retain(|turn| worth(turn) > 0.0);
            if turns.is_empty() || turns.iter().map(worth).sum::<f32>() <= run_time.of(turns.len()) {
                break;
            }
            step_time.fixed += run_time.of(turns.len());
            let drafted = self.run_turns(&turns, &mut requests, run_time, run)?;
            turns.retain(|turn| turn.draws);
            let (width, mut outputs) = (self.shape.hidden_width, drafted.sampled.into_iter().enumerate());
            turns.retain_mut(|turn| {
                let (index, sampled) = outputs.next().expect("a device answers each output");
                let is_known = |sampled: &SampledToken| (sampled.token as usize) < vocabulary;
                let Some(SampledToken { token, logprobs }) = sampled.filter(is_known) else { return false };
                let (stream, probability) = (&mut self.streams[turn.stream], logprobs[0].1.exp());
                stream.extend_draft(token, probability, &drafted.hidden_states[index * width..][..width]);
                let chance = stream.acceptance.chance(probability);
                of_work[turn.work].push((token, chance));
                (turn.rows, turn.chance) = (1, turn.chance * chance);
                (rows, tokens) = (rows + 1, tokens + turn.chance);
                of_work[turn.work].len() < requests[turn.work].room.min(self.shape.depth)
            });
        }
        Ok((rows > count).then_some(Proposals { of_work, step_time }))
    }

    /// For the sequences whose drafts should pay, also for the catching up that their streams need.
    fn first_turns(&mut self, requests: &mut [Request<'_>], step_time: StepTime, run_time: StepTime) -> Vec<Turn> {
        self.assign_streams(&Vec::from_iter(requests.iter().map(|request| request.sequence.slot_ref)));
        let (count, mut turns) = (requests.len(), Vec::new());
        let token_time = step_time.of(count) / count as f32;
        let draft_time = step_time.per_row + run_time.of(count) / count as f32;
        let mut spare_rows = ((CATCH_UP_SHARE * step_time.of(count) / run_time.per_row) as usize)
            .max(CATCH_UP_ROWS_MIN)
            .min(self.shape.rows - count * USUAL_ROWS);
        for (work, Request { sequence, room }) in requests.iter_mut().enumerate() {
            let stream = self.stream_of(sequence.slot_ref).expect("it has been assigned one");
            let Some(lag) = self.streams[stream].follow(&sequence.tokens).filter(|_| *room > 0) else { continue };
            let (rate, behind) = (self.streams[stream].acceptance.rate, lag.saturating_sub(USUAL_ROWS));
            let tokens_left =
                (sequence.request.max_tokens - sequence.generated()).min(sequence.generated() + FURTHER_TOKENS);
            let catching_up = behind as f32 * run_time.per_row * (1.0 + rate) / tokens_left as f32;
            // The sequence's own text proposes for nothing.
            let is_outdone = sequence.propose(&[]).is_some_and(|(_, chance)| chance >= rate);
            if !is_outdone && rate * token_time > MARGIN * draft_time + catching_up {
                let rows = lag.min(USUAL_ROWS + spare_rows);
                spare_rows -= rows.saturating_sub(USUAL_ROWS);
                turns.push(Turn { work, stream, rows, draws: rows == lag, chance: 1.0 });
            }
        }
        turns
    }

    fn run_turns(
        &mut self,
        turns: &[Turn],
        requests: &mut [Request<'_>],
        expected: StepTime,
        run: Run<'_>,
    ) -> Result<Drafted, DeviceError> {
        let (mut tokens, mut hidden_states, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for turn in turns {
            let (stream, sequence) = (&self.streams[turn.stream], &mut *requests[turn.work].sequence);
            stream.feed(&sequence.tokens, turn.rows, &mut tokens, &mut hidden_states);
            if turn.draws {
                // Without a grammar's mask, which would cost as much again as the model's.
                let mut input = sequence.sampling_input(&stream.draft());
                input.adjustments.retain(|adjustment| (adjustment.token as usize) < self.shape.vocabulary);
                outputs.push(Output { row: tokens.len() - 1, pick: Pick::Sample(input), logprobs: Some(0) });
            }
        }
        let mut rest = &tokens[..];
        let span = |turn: &Turn| self.streams[turn.stream].span(rest.split_off(..turn.rows).expect("it has fed them"));
        let (drafted, elapsed) = run(&Batch { spans: turns.iter().map(span).collect(), outputs }, &hidden_states)?;
        turns.iter().for_each(|turn| self.streams[turn.stream].advance(turn.rows));
        self.run_times.record(tokens.len(), elapsed.as_secs_f32(), Some(expected));
        self.idle_steps = 0;
        Ok(drafted)
    }
}
