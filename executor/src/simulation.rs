//! The real engine, scheduler and journal over a device whose every token depends on all that its KV pages hold.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use standfast_control::Limits;
use standfast_device::{Batch, Chosen, Device, DeviceError, Lingering, PAGE_TOKENS, Pick, Span};
use standfast_journal::{End, Geometry, Journal, Request};

use crate::engine::{Engine, Rules};

const VOCABULARY: usize = 200;
const END_TOKEN: u32 = 0;
const SLOTS: usize = 8;
const CONTEXT: usize = 5 * PAGE_TOKENS;

/// What outlives an executor, besides the journal.
#[derive(Default)]
struct Hardware {
    kv: Vec<u32>,
    /// The span lengths of each batch.
    batches: Vec<Vec<usize>>,
    /// Dies once it has written this many more positions.
    writes_until_crash: Option<usize>,
    /// Whether, as on a GPU, the work of a dead executor goes on.
    lingers: bool,
    /// The cells that such work may still write.
    exposed: Vec<usize>,
}

struct Crash;

struct HashingDevice(Rc<RefCell<Hardware>>);

fn cell_of(span: &Span<'_>, position: usize) -> usize {
    span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Device for HashingDevice {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<Chosen>>, DeviceError> {
        let hardware = &mut *self.0.borrow_mut();
        hardware.batches.push(batch.spans.iter().map(|span| span.tokens.len()).collect());
        let mut hashes = Vec::new();
        for span in &batch.spans {
            let cell = |position| cell_of(span, position);
            for (position, &token) in (span.start..).zip(span.tokens) {
                hardware.kv[cell(position)] = token;
                if hardware.writes_until_crash.take_if(|writes| *writes == 0).is_some() {
                    let cells = batch
                        .spans
                        .iter()
                        .flat_map(|span| (span.start..).take(span.tokens.len()).map(|at| cell_of(span, at)));
                    hardware.exposed.extend(cells.filter(|_| hardware.lingers));
                    resume_unwind(Box::new(Crash));
                }
                hardware.writes_until_crash = hardware.writes_until_crash.map(|writes| writes - 1);
                let mut hasher = DefaultHasher::new();
                (0..=position).for_each(|past| hardware.kv[cell(past)].hash(&mut hasher));
                hashes.push(hasher);
            }
        }
        let choose = |output: &standfast_device::Output| {
            let (Pick::Draw(draw), mut hasher) = (&output.pick, hashes[output.row].clone()) else { unreachable!() };
            (draw.uniform.to_bits(), draw.adjustments.iter().map(|a| a.bias).sum::<f32>().to_bits()).hash(&mut hasher);
            Some(Chosen { token: (hasher.finish() % VOCABULARY as u64) as u32, logprobs: Vec::new() })
        };
        Ok(batch.outputs.iter().map(choose).collect())
    }

    fn lingering(&mut self) -> Option<&mut dyn Lingering> {
        let lingers = self.0.borrow().lingers;
        lingers.then_some(self)
    }
}

impl Lingering for HashingDevice {
    fn copy_pages(&mut self, pairs: &[(u32, u32)]) -> Result<(), DeviceError> {
        for (from, to) in pairs.iter().map(|&(from, to)| (from as usize * PAGE_TOKENS, to as usize * PAGE_TOKENS)) {
            self.0.borrow_mut().kv.copy_within(from..from + PAGE_TOKENS, to);
        }
        Ok(())
    }
}

struct Sim<'a> {
    journal: &'a Journal,
    hardware: Rc<RefCell<Hardware>>,
    limits: Limits,
    engine: Option<Engine<'a, fn()>>,
}

fn journal(pages: usize) -> Journal {
    Journal::create(Geometry { slots: SLOTS, context: CONTEXT, pages, page_tokens: PAGE_TOKENS }).unwrap()
}

impl<'a> Sim<'a> {
    fn new(journal: &'a Journal, max_running: u16, prompt_chunk: u16) -> Self {
        let (max_running, prompt_chunk) = (max_running.try_into().unwrap(), prompt_chunk.try_into().unwrap());
        let hardware = Hardware { kv: vec![0; journal.geometry().pages * PAGE_TOKENS], ..Hardware::default() };
        let limits = Limits { max_running, prompt_chunk, ..Limits::default() };
        Self { journal, hardware: Rc::new(RefCell::new(hardware)), limits, engine: None }
    }

    /// One step, by a new executor if the last one has died.
    fn step(&mut self) -> bool {
        {
            let Hardware { kv, exposed, .. } = &mut *self.hardware.borrow_mut();
            exposed.iter().for_each(|&cell| kv[cell] = u32::MAX);
        }
        let engine = self.engine.get_or_insert_with(|| {
            let rules = Rules { vocabulary: VOCABULARY, end_tokens: vec![END_TOKEN], limits: self.limits };
            let device = Box::new(HashingDevice(Rc::clone(&self.hardware)));
            Engine::take_over(self.journal, device, rules, (|| ()) as fn()).unwrap()
        });
        catch_unwind(AssertUnwindSafe(|| engine.step().unwrap())).unwrap_or_else(|panic| {
            assert!(panic.is::<Crash>());
            self.engine = None;
            true
        })
    }

    /// As the keeper does, some time after a death.
    fn end_old_work(&mut self) {
        if let Some(engine) = &self.engine {
            self.hardware.borrow_mut().exposed.clear();
            self.journal.declare_ended_before(engine.takeover());
        }
    }

    /// A wild write, and the death that it brings.
    fn fault(&mut self) {
        self.hardware.borrow_mut().kv.fill(u32::MAX);
        self.journal.doubt_kv();
        self.engine = None;
    }

    fn run_until_idle(&mut self) {
        let mut is_idle = || {
            let was_busy = self.step();
            self.end_old_work();
            !was_busy && !self.step()
        };
        assert!((0..100_000).any(|_| is_idle()), "the executor never finishes");
        assert_eq!(self.journal.counters().pages_held.load(Relaxed), 0);
    }

    fn reply(&self, slot: usize) -> Option<(Vec<u32>, End)> {
        let (progress, start) = (self.journal.progress(slot)?, self.journal.prompt_len(slot));
        Some((self.journal.tokens(slot, start..start + progress.generated).unwrap(), progress.end?))
    }

    fn batches(&self) -> Vec<Vec<usize>> {
        self.hardware.borrow().batches.clone()
    }
}

fn undisturbed(request: &Request, prompt: &[u32]) -> (Vec<u32>, End) {
    let journal = journal(5);
    journal.submit(0, request, prompt);
    let mut sim = Sim::new(&journal, 1, 1000);
    sim.run_until_idle();
    sim.reply(0).unwrap()
}

fn request(tenant: &str, max_tokens: usize) -> Request {
    Request { tenant: tenant.into(), max_tokens, ignore_eos: true, ..Request::default() }
}

#[test]
fn a_prompt_runs_in_small_chunks_beside_another_tenants_stream() {
    let journal = journal(10);
    let mut sim = Sim::new(&journal, 4, 40);
    journal.submit(0, &request("a", 5), &[1; 50]);
    sim.step();
    sim.step();
    journal.submit(1, &request("b", 2), &[2; 25]);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [&[40][..], &[10], &[1, 10], &[1, 10], &[1, 5], &[1, 1]]);
}

#[test]
fn a_successor_repeats_only_the_interrupted_step() {
    let journal = journal(10);
    let mut sim = Sim::new(&journal, 4, 40);
    journal.submit(0, &request("a", 3), &[1; 70]);
    sim.hardware.borrow_mut().writes_until_crash = Some(70);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [[40], [30], [1], [1], [1]]);
    assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 3), &[1; 70])));
}

#[test]
fn a_successor_goes_on_beside_a_dead_executors_work_or_waits_if_it_has_no_room() {
    for (pages, goes_on) in [(6, true), (5, false)] {
        let journal = journal(pages);
        let mut sim = Sim::new(&journal, 4, 200);
        *sim.hardware.borrow_mut() = Hardware {
            kv: vec![0; 6 * PAGE_TOKENS],
            lingers: true,
            writes_until_crash: Some(141),
            ..Hardware::default()
        };
        journal.submit(0, &request("a", 9), &[1; 140]);
        (0..20).for_each(|_| _ = sim.step());
        assert_eq!(sim.reply(0).is_some(), goes_on);
        sim.run_until_idle();
        assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 9), &[1; 140])));
        assert_eq!(sim.batches().concat().iter().sum::<usize>(), 140 + 8 + 1);
    }
}

#[test]
fn a_closed_request_is_not_computed_again_whether_running_or_queued() {
    let journal = journal(10);
    let mut sim = Sim::new(&journal, 1, 40);
    (0..2).for_each(|slot| journal.submit(slot, &request("a", 50), &[1; 5]));
    sim.step();
    (0..2).for_each(|slot| journal.close(slot));
    sim.run_until_idle();
    assert_eq!(sim.batches(), [[5]]);
    assert!(journal.is_free(0) && journal.is_free(1));
}

#[test]
fn an_unsound_request_fails_alone() {
    let journal = journal(10);
    journal.submit(0, &request("a", 5), &[]);
    journal.submit(1, &request("a", 5), &[VOCABULARY as u32]);
    journal.submit(2, &request("a", CONTEXT), &[1]);
    journal.submit(3, &Request { logit_bias: vec![(u32::MAX, 1.0)], ..request("a", 5) }, &[1]);
    journal.submit(4, &request("a", 5), &[1]);
    let mut sim = Sim::new(&journal, 4, 40);
    sim.run_until_idle();
    let ends: Vec<_> = (0..5).map(|slot| sim.reply(slot).unwrap().1).collect();
    assert_eq!(ends, [End::Failed, End::Failed, End::Failed, End::Failed, End::Length]);
}

#[test]
fn replies_are_unchanged_by_neighbours_preemption_hang_ups_crashes_and_faults() {
    let (mut answered, mut preemptions) = (0, 0);
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let journal = journal(rng.usize(5..12));
        let mut sim = Sim::new(&journal, rng.u16(1..=8), rng.u16(1..100));
        sim.hardware.borrow_mut().lingers = seed % 2 == 1;
        let mut expected = vec![None; SLOTS];
        for _ in 0..600 {
            let slot = rng.usize(..SLOTS);
            if journal.is_free(slot) {
                let prompt: Vec<u32> = (0..rng.usize(1..70)).map(|_| rng.u32(..VOCABULARY as u32)).collect();
                let base = request(["a", "b"][rng.usize(..2)], rng.usize(1..=CONTEXT - prompt.len()));
                let request = Request { seed: rng.u64(..), ignore_eos: rng.bool(), frequency_penalty: 0.5, ..base };
                journal.submit(slot, &request, &prompt);
                expected[slot] = Some(undisturbed(&request, &prompt));
            } else if !journal.is_closed(slot) && (sim.reply(slot).is_some() || rng.u8(..60) == 0) {
                let (reply, expected) = (sim.reply(slot), expected[slot].take());
                assert!(reply.is_none() || reply == expected, "seed {seed}");
                answered += usize::from(reply.is_some());
                journal.close(slot);
            }
            match rng.u8(..12) {
                0 => sim.engine = None,
                1 => sim.hardware.borrow_mut().writes_until_crash = Some(rng.usize(..20)),
                2 if rng.bool() => sim.end_old_work(),
                3 if rng.u8(..8) == 0 => sim.fault(),
                _ => {}
            }
            sim.step();
            let held: usize = (0..SLOTS).filter_map(|slot| journal.progress(slot)).map(|progress| progress.pages).sum();
            assert_eq!(held as u64, journal.counters().pages_held.load(Relaxed), "seed {seed}");
        }
        sim.run_until_idle();
        for (slot, expected) in expected.into_iter().enumerate() {
            assert!(expected.is_none() || sim.reply(slot) == expected, "seed {seed}");
        }
        preemptions += journal.counters().preemptions.load(Relaxed);
    }
    assert!(answered > 500 && preemptions > 100, "{answered} answers and {preemptions} preemptions prove too little");
}
