//! A device whose every token depends on all that its KV pages hold, and the countdown that makes a process crash.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use standfast_device::{
    Batch, Device, DeviceError, InFlightWork, Output, PAGE_TOKENS, PagePart, Pick, SampledToken, Span,
};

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

pub fn cell_of(pages: &[u32], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

/// What it gives as the log-probability of any known token after these.
pub fn score(tokens: &[u32]) -> f32 {
    let mut hasher = DefaultHasher::new();
    tokens.iter().for_each(|token| token.hash(&mut hasher));
    hasher.finish() as u16 as f32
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

    /// For each position, a hash of the sequence up to there as the pages have it, and the token to echo.
    fn compute(&mut self, span: &Span<'_>) -> Vec<(DefaultHasher, u32)> {
        let mut hasher = DefaultHasher::new();
        (0..span.start).for_each(|past| self.kv[cell_of(span.pages, past)].hash(&mut hasher));
        let compute = |(position, &token): (usize, &u32)| {
            if token == POISON {
                resume_unwind(Box::new(Death::Crashed));
            }
            let (cell, is_damaged) = (cell_of(span.pages, position), self.damages_row == Some(self.written.len()));
            self.kv[cell] = if is_damaged { DAMAGE } else { token };
            self.written.push(self.checksum(token, position));
            if self.positions_until_kill == Some(0) {
                KILL_AFTER_WRITES.set(Some(0));
            }
            self.positions_until_kill = self.positions_until_kill.and_then(|positions| positions.checked_sub(1));
            after_write();
            self.kv[cell].hash(&mut hasher);
            (hasher.clone(), self.kv[cell_of(span.pages, (position + 1).saturating_sub(ECHO_DISTANCE))])
        };
        (span.start..).zip(span.tokens).map(compute).collect()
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
        let spans = || batch.spans.iter();
        let cells = spans().flat_map(|span| (span.start..).take(span.tokens.len()).map(|at| cell_of(span.pages, at)));
        hardware.hashes = hardware.writing(cells, |hardware| spans().flat_map(|span| hardware.compute(span)).collect());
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
            (input.uniform.to_bits(), input.adjustments.iter().map(|a| a.bias).sum::<f32>().to_bits())
                .hash(&mut hasher);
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
        let weigh = |page: u32, at: usize| hardware.checksum(hardware.kv[cell_of(&[page], at)], at);
        Ok(parts.iter().map(|part| part.positions.clone().map(|at| weigh(part.page, at)).sum()).collect())
    }

    fn written_checksums(&self) -> &[u64] {
        &self.written_checksums
    }
}
