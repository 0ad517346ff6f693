//! An 8B model with a GPU's defaults, on a device that answers at once.

use std::cell::Cell;
use std::time::Duration;

use standfast_device::{
    Activation, Attention, Batch, Buffer, Device, DeviceError, Format, InFlightWork, KvFormat, KvLayer, Matrix, Op,
    PagePart, Program, SampledToken, Target,
};
use standfast_ipc::thread_time;

use super::*;

const SLOTS: usize = 512;
/// 68 GB.
const PAGES: usize = 16_200;
const VOCABULARY: u32 = 128_256;
/// So many times a step is found to be running.
const POLLS: usize = 8;

#[derive(Default)]
struct Record {
    rows: Vec<usize>,
    /// The thread's processor time from the end of each step to the launch of the next.
    gaps: Vec<Duration>,
    idle_since: Duration,
    polls_left: usize,
}

struct InstantDevice(Rc<RefCell<Record>>, fastrand::Rng);

impl Device for InstantDevice {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        // Few enough for the proposer to find matches.
        let choose = |_| Some(SampledToken { token: self.1.u32(..200) * (VOCABULARY / 200), logprobs: Vec::new() });
        let sampled = batch.outputs.iter().map(choose).collect();
        self.0.borrow_mut().idle_since = thread_time();
        Ok(sampled)
    }

    fn launch(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let Record { rows, gaps, idle_since, polls_left } = &mut *self.0.borrow_mut();
        gaps.push(thread_time() - *idle_since);
        rows.push(batch.rows());
        *polls_left = POLLS;
        Ok(())
    }

    fn is_running(&mut self) -> Result<bool, DeviceError> {
        let Record { polls_left, .. } = &mut *self.0.borrow_mut();
        Ok(std::mem::replace(polls_left, polls_left.saturating_sub(1)) > 0)
    }

    fn encode(&mut self, _: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        unreachable!()
    }

    fn in_flight_work(&mut self) -> Option<&mut dyn InFlightWork> {
        Some(self)
    }
}

impl InFlightWork for InstantDevice {
    fn copy_pages(&mut self, _: &[(u32, u32)]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn checksums(&mut self, parts: &[PagePart]) -> Result<Vec<u64>, DeviceError> {
        Ok(parts.iter().map(|part| part.positions.len() as u64).collect())
    }

    fn written_checksums(&self) -> &[u64] {
        &[1; 16_384]
    }

    fn state_checksums(&mut self, slots: &[&[u32]]) -> Result<Vec<u64>, DeviceError> {
        Ok(vec![1; slots.len()])
    }
}

struct Gpu {
    memory: Memory,
    record: Rc<RefCell<Record>>,
    submitted: Cell<u64>,
}

impl Gpu {
    fn new() -> Self {
        Self::with(Paging::PLAIN)
    }

    fn with(paging: Paging) -> Self {
        let dims =
            JournalDims { slots: SLOTS, context: 8192, pages: PAGES, page_tokens: PAGE_TOKENS, paging, vector_len: 0 };
        let memory = Memory { journal: Journal::create(dims).unwrap(), heartbeat: Heartbeat::create(SLOTS).unwrap() };
        Self { memory, record: Rc::default(), submitted: Cell::new(0) }
    }

    fn take_over(&self) -> Engine<'_, fn()> {
        let (format, activation) = (Format::Bf16, Activation::None);
        let matrix = Matrix {
            offset: 0,
            out_features: 1_832_192,
            in_features: 4096,
            format,
            bias: None,
            activation,
            factor: 1.0,
        };
        let attend = |kv_layer| {
            let attention = Attention {
                kv_layer,
                stores_kv: true,
                heads: 32,
                rope: 0,
                head_norm: None,
                scale: 1.0,
                soft_cap: None,
                sinks: None,
                is_gated: false,
            };
            Op::Attend { qkv: Buffer(0), attention, to: Buffer(0) }
        };
        let program = Program {
            ops: (0..32).map(attend).chain([Op::Project { from: Buffer(0), matrix, to: Buffer(0) }]).collect(),
            widths: Vec::new(),
            result: Buffer(0),
            is_causal: true,
            kv_layers: vec![KvLayer { kv_heads: 8, head_dim: 128, window: None, format: KvFormat::Bits16 }; 32],
            ropes: Vec::new(),
            draft: None,
            hidden: None,
        };
        let (max_running, prompt_chunk) = (256.try_into().ok(), 2048.try_into().ok());
        let limits = Limits { max_running, prompt_chunk, ..Limits::default() };
        let config = EngineConfig {
            vocabulary: VOCABULARY as usize,
            end_tokens: Vec::new(),
            limits,
            tuning: Tuning::of(Target::Cuda, &program, &limits),
            idle_pages_max: PAGES,
            speculates: true,
            drafter: None,
            clock: thread_time,
            compiler: Box::new(compile),
            await_mapping: Box::new(drop),
        };
        let device = Box::new(InstantDevice(Rc::clone(&self.record), fastrand::Rng::with_seed(1)));
        self.record.borrow_mut().idle_since = thread_time();
        Engine::take_over(&self.memory.journal, &self.memory.heartbeat, device, config, (|| ()) as fn()).unwrap()
    }

    /// Each prompt is unlike any other.
    fn submit(&self, slots: std::ops::Range<usize>, request: &Request, prompt_len: usize) {
        for slot in slots {
            let mut rng = fastrand::Rng::with_seed(self.submitted.replace(self.submitted.get() + 1));
            self.memory.journal.submit(slot, request, &Vec::from_iter((0..prompt_len).map(|_| rng.u32(..VOCABULARY))));
        }
    }

    fn steps(&self, engine: &mut Engine<'_, fn()>, count: usize) -> Record {
        (0..count).for_each(|_| _ = engine.step(drop).unwrap());
        self.record.replace_with(|record| Record { idle_since: record.idle_since, ..Record::default() })
    }
}

#[test]
fn a_chunk_of_prompt_is_one_step_and_many_prompts_fill_whole_steps_beside_their_streams() {
    let gpu = Gpu::new();
    let mut engine = gpu.take_over();
    gpu.submit(0..1, &request("a", 1), 2048);
    assert_eq!(gpu.steps(&mut engine, 2).rows, [2048]);
    gpu.submit(0..64, &request("a", 100), 1000);
    let rows = gpu.steps(&mut engine, 32).rows;
    assert!(rows[..31].iter().all(|&rows| rows >= 2048), "{rows:?}");
    assert!((0..64).all(|slot| gpu.memory.journal.progress(slot).unwrap().generated > 0));
}

#[test]
fn a_quiet_tenants_steps_take_at_most_twice_as_long_beside_prompts_or_long_streams() {
    let gpu = Gpu::new();
    let mut engine = gpu.take_over();
    gpu.submit(1..101, &request("busy", 500), 3000);
    gpu.submit(0..1, &request("quiet", 5), 1);
    assert_eq!(gpu.steps(&mut engine, 5).rows, [256; 5]);
    gpu.steps(&mut engine, 300);
    // Each of the other's rows now reads as many bytes as three more rows take time.
    gpu.submit(0..1, &request("quiet", 5), 1);
    assert_eq!(gpu.steps(&mut engine, 5).rows, [1 + 255 / 4; 5]);
}

/// Prints the figures in docs/reference/performance.md.
#[test]
#[ignore = "soak"]
fn soak_the_hosts_time_between_steps_and_in_a_takeover() {
    let median = |mut gaps: Vec<Duration>| {
        gaps.sort_unstable();
        gaps[gaps.len() / 2]
    };
    for (penalties, repetition_penalty) in [("no penalties", 1.0), ("repetition_penalty", 1.1)] {
        for streams in [1, 64, 256] {
            let gpu = Gpu::new();
            let mut engine = gpu.take_over();
            // Slots that have been used take longer to look at.
            gpu.submit(0..SLOTS, &request("a", 1), 1);
            gpu.steps(&mut engine, 3);
            gpu.submit(
                0..streams,
                &Request {
                    sampling: SamplingParams { repetition_penalty, ..SamplingParams::NEUTRAL },
                    ..request("a", 1000)
                },
                1000,
            );
            let prompts = gpu.steps(&mut engine, streams.div_ceil(2)).gaps;
            let Record { rows, gaps, .. } = gpu.steps(&mut engine, 200);
            assert!(rows.len() == 200 && rows.iter().all(|&rows| rows >= streams));
            let (intake, prompts, decodes) = (prompts[0], median(prompts), median(gaps));
            println!("{streams} streams, {penalties}: intake {intake:?}, prompts {prompts:?}, decodes {decodes:?}");
            if streams == 256 {
                // Or the prompt would have to wait.
                gpu.memory.journal.close(0);
            }
            let arrival = |_| {
                engine.step(|_| gpu.submit(SLOTS - 1..SLOTS, &request("a", 4), 8000)).unwrap();
                let Record { rows, gaps, .. } = gpu.steps(&mut engine, 9);
                assert!(rows[1] >= 2048 && gpu.memory.journal.progress(SLOTS - 1).unwrap().end.is_some());
                (gaps[1], gaps[2..].iter().copied().max().unwrap())
            };
            let (first, later) = (0..21).map(arrival).unzip();
            let (first, later) = (median(first), median(later));
            println!("  with a prompt of 8,000 tokens: first step {first:?}, slowest of the next {later:?}");
        }
    }
    let windows = Paging { window_groups: 5, window_runs: 32, ..Paging::PLAIN };
    for paging in [Paging::PLAIN, windows, Paging { state_pages: 48, ..Paging::PLAIN }] {
        let gpu = Gpu::with(paging);
        let mut engine = gpu.take_over();
        for _ in 0..2 {
            gpu.submit(0..256, &request("a", 1), 1000);
            gpu.steps(&mut engine, 130);
        }
        gpu.submit(0..64, &request("a", 1000), 1000);
        gpu.steps(&mut engine, 40);
        let decodes = median(gpu.steps(&mut engine, 32).gaps);
        let take_over = |_| {
            let mut engine = gpu.take_over();
            let step = gpu.steps(&mut engine, 1);
            gpu.memory.journal.declare_ended_before(engine.takeover());
            assert!((1..128).contains(&step.rows[0]));
            step.gaps[0]
        };
        let pause = median((0..11).map(take_over).collect());
        let counters = gpu.memory.journal.counters();
        let [streams, idle] = [&counters.running, &counters.pages_idle].map(|count| count.load(Relaxed));
        println!("{paging:?}, {streams} streams, {idle} idle pages: decodes {decodes:?}, a takeover {pause:?}");
    }
}
