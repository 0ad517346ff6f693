//! A device whose every token depends on all that its KV pages hold, and the countdown that makes a process crash.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use standfast_device::{
    Batch, Device, DeviceError, InFlightWork, Output, PAGE_TOKENS, PagePart, Pick, SampledToken, Span,
};
use standfast_journal::Paging;

use super::model::{cell_of, cells_of, finish_row, gather, next_state, spread, stored, window};

pub const VOCABULARY: usize = 200;
/// Computing it crashes the executor. It is never drawn.
pub const POISON: u32 = VOCABULARY as u32 - 1;
/// What a wild write leaves in a cell.
pub const DAMAGE: u32 = u32::MAX - 1;
/// At temperature zero, a token is mostly the one that came so many before it.
const ECHO_DISTANCE: usize = 5;

thread_local! {
    /// The writes, to the journal or to KV pages, after which the writer is killed.
    pub static KILL_AFTER_WRITES: Cell<Option<usize>> = const { Cell::new(None) };
    pub static WRITES: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Death {
    Killed,
    Crashed,
}

pub fn after_write() {
    WRITES.set(WRITES.get() + 1);
    let left = KILL_AFTER_WRITES.get();
    KILL_AFTER_WRITES.set(left.and_then(|left| left.checked_sub(1)));
    if left == Some(0) {
        resume_unwind(Box::new(Death::Killed));
    }
}

pub fn as_process<T>(work: impl FnOnce() -> T) -> Result<T, Death> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| *panic.downcast().unwrap_or_else(|panic| resume_unwind(panic)))
}

/// What outlives an executor, besides the journal.
#[derive(Default)]
pub struct Hardware {
    pub paging: Paging,
    pub kv: Vec<u32>,
    /// The span lengths of each batch.
    pub batches: Vec<Vec<usize>>,
    /// Kills the writer once this many more positions have been written.
    pub positions_until_kill: Option<usize>,
    /// Whether, as on a GPU, the work of a dead executor goes on.
    pub work_outlives_process: bool,
    /// A broken recovery: the executor is not told so.
    pub hides_in_flight_work: bool,
    /// The cells that such work may still write.
    pub exposed: Vec<usize>,
    /// Such work goes wild: it damages this row of the next batch, between the row's store and its attention.
    pub damages_row: Option<usize>,
    /// Of the batch that was launched last: what each row has given and stored, and the outputs as the device has them.
    pub hashes: Vec<(DefaultHasher, u32)>,
    pub written: Vec<u64>,
    pub outputs: Vec<Output>,
    /// So many times each batch is found to be running, after the `events`.
    pub polls: usize,
    /// Each time that the executor asks whether the batch is running, one of these happens first.
    pub events: VecDeque<Box<dyn FnOnce()>>,
    /// Times that outputs came after their launch.
    pub late_outputs: usize,
    pub positions_summed: usize,
    /// A broken recovery: checksums are all alike.
    pub hides_damage: bool,
    /// The same, for those of states alone.
    pub hides_damage_to_state: bool,
    /// A broken device: its windows are longer than the paging says.
    pub extra_window: usize,
    /// A broken device: it also updates the state that it has read.
    pub overwrites_state: bool,
    /// A broken device: every save of a span gets its last state.
    pub saves_only_last_state: bool,
}

pub struct HashingDevice {
    hardware: Rc<RefCell<Hardware>>,
    written_checksums: Vec<u64>,
    polls_left: usize,
}

impl HashingDevice {
    pub fn new(hardware: &Rc<RefCell<Hardware>>) -> Self {
        Self { hardware: Rc::clone(hardware), written_checksums: Vec::new(), polls_left: 0 }
    }
}

impl Hardware {
    /// Until `work` has returned, a death leaves `cells` exposed.
    fn writing<T>(&mut self, cells: impl Iterator<Item = usize>, work: impl FnOnce(&mut Self) -> T) -> T {
        let (before, work_outlives_process) = (self.exposed.len(), self.work_outlives_process);
        self.exposed.extend(cells.filter(|_| work_outlives_process));
        let outcome = work(self);
        self.exposed.truncate(before);
        outcome
    }

    fn checksum(&self, cell: u32, position: usize) -> u64 {
        if self.hides_damage { 0 } else { u64::from(cell) * (2 * (position % PAGE_TOKENS) as u64 + 1) }
    }

    fn state_checksum(&self, cells: impl Iterator<Item = u32>) -> u64 {
        let cells = cells.take(self.paging.state_pages * PAGE_TOKENS);
        if self.hides_damage || self.hides_damage_to_state { 0 } else { cells.fold(0, next_state).into() }
    }

    /// The cells that a span writes.
    fn targets(paging: Paging, span: &Span<'_>) -> Vec<usize> {
        let row = |at| (0..paging.groups()).map(move |group| cell_of(paging, span.pages, group, at));
        let states = span.state.saves.iter().flat_map(|save| cells_of(save.to));
        (span.start..).take(span.tokens.len()).flat_map(row).chain(states).collect()
    }

    /// For each position, a hash of the sequence up to there as the pages have it, and the token to echo. The checksums
    /// of its saves go to `saved`.
    fn compute(&mut self, span: &Span<'_>, saved: &mut Vec<u64>) -> Vec<(DefaultHasher, u32)> {
        let (paging, mut hasher) = (self.paging, DefaultHasher::new());
        let cell = |group, position| cell_of(paging, span.pages, group, position);
        for past in 0..span.start {
            (0..paging.full_groups).for_each(|group| self.kv[cell(group, past)].hash(&mut hasher));
        }
        let mut states = vec![gather(cells_of(span.state.from).map(|cell| self.kv[cell]))];
        let compute = |(position, &token): (usize, &u32)| {
            self.store(token, position, cell);
            (0..paging.full_groups).for_each(|group| self.kv[cell(group, position)].hash(&mut hasher));
            let state = next_state(states[states.len() - 1], token);
            states.push(state);
            let (shape, read) = ((paging, window(paging) + self.extra_window), |group, at| self.kv[cell(group, at)]);
            let echo = read(0, (position + 1).saturating_sub(ECHO_DISTANCE));
            (finish_row(shape, hasher.clone(), (position, state), read), echo)
        };
        let rows = (span.start..).zip(span.tokens).map(compute).collect();
        for save in &span.state.saves {
            let state = states[if self.saves_only_last_state { span.tokens.len() } else { save.after }];
            saved.push(self.state_checksum(spread(state)));
            self.save(state, save.to);
        }
        if self.overwrites_state {
            self.save(states[span.tokens.len()], span.state.from);
        }
        rows
    }

    fn store(&mut self, token: u32, position: usize, cell: impl Fn(usize, usize) -> usize) {
        if token == POISON {
            resume_unwind(Box::new(Death::Crashed));
        }
        let groups = self.paging.groups();
        let is_damaged = self.damages_row == Some(self.written.len() / groups);
        for group in 0..groups {
            let value = stored(group, token);
            self.kv[cell(group, position)] = if is_damaged && group == position % groups { DAMAGE } else { value };
            self.written.push(self.checksum(value, position));
        }
        if self.positions_until_kill == Some(0) {
            KILL_AFTER_WRITES.set(Some(0));
        }
        self.positions_until_kill = self.positions_until_kill.and_then(|positions| positions.checked_sub(1));
        after_write();
    }

    fn save(&mut self, state: u32, slot: &[u32]) {
        for (cell, value) in cells_of(slot).zip(spread(state)) {
            self.kv[cell] = value;
            if cell % PAGE_TOKENS == PAGE_TOKENS / 2 {
                after_write();
            }
        }
    }
}

impl Device for HashingDevice {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.launch(batch).and_then(|()| self.wait(batch))
    }

    fn launch(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let hardware = &mut *self.hardware.borrow_mut();
        hardware.batches.push(batch.spans.iter().map(|span| span.tokens.len()).collect());
        hardware.written.clear();
        self.polls_left = hardware.polls;
        let (paging, mut saved) = (hardware.paging, Vec::new());
        let cells = batch.spans.iter().flat_map(|span| Hardware::targets(paging, span));
        hardware.hashes = hardware.writing(cells, |hardware| {
            batch.spans.iter().flat_map(|span| hardware.compute(span, &mut saved)).collect()
        });
        hardware.written.extend(saved);
        hardware.outputs.clone_from(&batch.outputs);
        Ok(())
    }

    fn replace_outputs(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let Hardware { outputs, late_outputs, .. } = &mut *self.hardware.borrow_mut();
        assert!(outputs.iter().map(|output| output.row).eq(batch.outputs.iter().map(|output| output.row)));
        outputs.clone_from(&batch.outputs);
        *late_outputs += 1;
        Ok(())
    }

    fn is_running(&mut self) -> Result<bool, DeviceError> {
        // It is no write, but a kill can fall here too.
        after_write();
        let event = self.hardware.borrow_mut().events.pop_front();
        match event {
            Some(event) => event(),
            None if self.polls_left == 0 => return Ok(false),
            None => self.polls_left -= 1,
        }
        Ok(true)
    }

    fn wait(&mut self, _: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        let Hardware { hashes, written, outputs, .. } = &*self.hardware.borrow();
        self.written_checksums.clone_from(written);
        let choose = |output: &Output| {
            let (mut hasher, echo) = hashes[output.row].clone();
            let input = match &output.pick {
                Pick::Sample(input) => input,
                &Pick::Given(token) => {
                    return Some(SampledToken { token, logprobs: vec![(token, hasher.finish() as u16 as f32)] });
                }
            };
            (input.noise.key, input.adjustments.iter().map(|a| a.bias).sum::<f32>().to_bits()).hash(&mut hasher);
            let echoes = input.params.temperature == 0.0 && hasher.finish() >> 60 > 0;
            let token = if echoes { echo % POISON } else { (hasher.finish() % u64::from(POISON)) as u32 };
            let is_allowed = |token: &u32| {
                let word = |mask: &Vec<u32>| mask.get(*token as usize / 32).copied().unwrap_or(0);
                input.allowed.as_ref().is_none_or(|mask| word(mask) >> (token % 32) & 1 == 1)
            };
            let token = (token..POISON).chain(0..token).find(is_allowed)?;
            Some(SampledToken { token, logprobs: output.logprobs.iter().map(|_| (token, -(token as f32))).collect() })
        };
        Ok(outputs.iter().map(choose).collect())
    }

    /// For vectors of one value.
    fn encode(&mut self, batch: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        self.hardware.borrow_mut().batches.push(batch.spans.iter().map(|span| span.tokens.len()).collect());
        Ok(vec![1.0; batch.rows()])
    }

    fn in_flight_work(&mut self) -> Option<&mut dyn InFlightWork> {
        let is_known = self.hardware.borrow().work_outlives_process && !self.hardware.borrow().hides_in_flight_work;
        is_known.then_some(self)
    }
}

impl InFlightWork for HashingDevice {
    fn copy_pages(&mut self, pairs: &[(u32, u32)]) -> Result<(), DeviceError> {
        let cells = |page: u32| page as usize * PAGE_TOKENS..(page as usize + 1) * PAGE_TOKENS;
        self.hardware.borrow_mut().writing(pairs.iter().flat_map(|&(_, to)| cells(to)), |hardware| {
            for &(from, to) in pairs {
                hardware.kv.copy_within(cells(from), cells(to).start);
                after_write();
            }
        });
        Ok(())
    }

    fn checksums(&mut self, parts: &[PagePart]) -> Result<Vec<u64>, DeviceError> {
        let hardware = &mut *self.hardware.borrow_mut();
        assert!(!parts.is_empty(), "a launch is wasted");
        hardware.positions_summed += parts.iter().map(|part| part.positions.len()).sum::<usize>();
        let weigh = |page: u32, at: usize| hardware.checksum(hardware.kv[page as usize * PAGE_TOKENS + at], at);
        Ok(parts.iter().map(|part| part.positions.clone().map(|at| weigh(part.page, at)).sum()).collect())
    }

    fn written_checksums(&self) -> &[u64] {
        &self.written_checksums
    }

    fn state_checksums(&mut self, slots: &[&[u32]]) -> Result<Vec<u64>, DeviceError> {
        let hardware = self.hardware.borrow();
        assert!(!slots.is_empty(), "a launch is wasted");
        Ok(slots.iter().map(|slot| hardware.state_checksum(cells_of(slot).map(|cell| hardware.kv[cell]))).collect())
    }
}
