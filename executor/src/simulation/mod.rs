//! The real engine, scheduler and journal, under a keeper and a device that the tests control.

mod audit;
mod cache_and_speculation;
mod damage;
mod draft_program;
mod drafting;
mod fairness;
mod full_size;
mod hardware;
mod headroom;
mod low_priority;
mod model;
mod overlap;
mod random_faults;
mod scenarios;
mod windows_and_state;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};

use standfast_control::{Limits, Task};
use standfast_device::PAGE_TOKENS;
use standfast_grammar::{GrammarMatcher, TokenTrie};
use standfast_journal::{
    EndReason, Extent, Heartbeat, Journal, JournalDims, Paging, Progress, Request, SamplingParams,
};

use self::draft_program::DraftProgram;
use self::hardware::{DAMAGE, Death, Hardware, HashingDevice, POISON, STEP_MS, VOCABULARY, after_write, as_process};
use crate::drafter::Drafter;
use crate::engine::{Engine, EngineConfig};
use crate::runtime::interruption;
use crate::scheduler::{DraftCosts, RowCosts, Tuning};

const END_TOKEN: u32 = 0;
const SLOTS: usize = 8;
const CONTEXT: usize = 5 * PAGE_TOKENS;

/// All that is shared.
struct Memory {
    journal: Journal,
    heartbeat: Heartbeat,
}

struct Sim<'a> {
    journal: &'a Journal,
    heartbeat: &'a Heartbeat,
    hardware: Rc<RefCell<Hardware>>,
    limits: Limits,
    /// The prefix cache and speculation are off unless a test asks for them.
    idle_pages_max: usize,
    speculates: bool,
    row_costs: RowCosts,
    engine: Option<Engine<'a, fn()>>,
    deaths: Vec<Death>,
    /// A standby takes over before the keeper has heard of the crash, but no third executor does.
    unblamed: Vec<Vec<Task>>,
}

fn memory(pages: usize) -> Memory {
    memory_with(SLOTS, pages)
}

fn memory_with(slots: usize, pages: usize) -> Memory {
    memory_of(Paging::PLAIN, slots, pages)
}

fn memory_of(paging: Paging, slots: usize, pages: usize) -> Memory {
    let mut journal = Journal::create(JournalDims {
        slots,
        context: CONTEXT,
        pages,
        page_tokens: PAGE_TOKENS,
        paging,
        vector_len: 0,
    })
    .unwrap();
    journal.observe_writes(after_write);
    Memory { journal, heartbeat: Heartbeat::create(slots).unwrap() }
}

impl<'a> Sim<'a> {
    fn new(Memory { journal, heartbeat }: &'a Memory, max_running: u16, prompt_chunk: u16) -> Self {
        let (max_running, prompt_chunk) = (max_running.try_into().ok(), prompt_chunk.try_into().ok());
        let JournalDims { pages, paging, .. } = journal.dims();
        let hardware = Hardware { paging, kv: vec![0; pages * PAGE_TOKENS], polls: 2, ..Hardware::default() };
        let (limits, hardware) =
            (Limits { max_running, prompt_chunk, ..Limits::default() }, Rc::new(RefCell::new(hardware)));
        Self {
            journal,
            heartbeat,
            hardware,
            limits,
            idle_pages_max: 0,
            speculates: false,
            row_costs: RowCosts {
                cheap_rows: 4,
                positions_per_row: f64::INFINITY,
                positions_per_decode: f64::INFINITY,
                ..RowCosts::default()
            },
            engine: None,
            deaths: Vec::new(),
            unblamed: Vec::new(),
        }
    }

    /// One step, by a new executor if the last one has died. Says whether there may be more to do.
    fn step(&mut self) -> bool {
        self.step_with(|| ())
    }

    /// The same. If it has work, `meanwhile` happens once that is planned.
    fn step_with(&mut self, meanwhile: impl FnOnce()) -> bool {
        {
            let Hardware { kv, exposed, .. } = &mut *self.hardware.borrow_mut();
            exposed.iter().for_each(|&cell| kv[cell] = u32::MAX);
        }
        let stepped = as_process(|| {
            let engine = self.engine.get_or_insert_with(|| {
                let config = EngineConfig {
                    vocabulary: VOCABULARY,
                    end_tokens: vec![END_TOKEN],
                    limits: self.limits,
                    tuning: Tuning {
                        saturating_rows: 4,
                        shared_chunk_divisor: 4,
                        row_costs: self.row_costs,
                        draft_costs: DraftCosts::default(),
                        snapshot_interval: 3,
                    },
                    idle_pages_max: self.idle_pages_max,
                    speculates: self.speculates,
                    drafter: self.hardware.borrow().draft.as_ref().map(|draft| Drafter::new(draft.shape, 0.1, 8.0)),
                    clock: draft_program::now,
                    compiler: Box::new(compile),
                    await_mapping: Box::new(drop),
                };
                let device = Box::new(HashingDevice::new(&self.hardware));
                Engine::take_over(self.journal, self.heartbeat, device, config, (|| ()) as fn()).unwrap()
            });
            let wait_for_slice = |_| {
                meanwhile();
                interruption::check(self.journal);
            };
            engine.step(wait_for_slice).unwrap()
        });
        self.hardware.borrow_mut().damages_row = None;
        if let Err(death) = stepped {
            self.engine = None;
            self.deaths.push(death);
            self.unblamed.extend((death == Death::Crashed).then(|| self.heartbeat.tasks()));
            (0..self.journal.dims().slots).for_each(|entry| self.heartbeat.finish(entry));
        }
        if stepped.is_ok() || self.unblamed.len() > 1 {
            self.unblamed.drain(..).for_each(|tasks| _ = as_process(|| self.journal.blame(&tasks)));
        }
        stepped.unwrap_or(true)
    }

    /// As the keeper does, some time after a death.
    fn end_old_work(&mut self) {
        if let Some(engine) = &self.engine {
            self.hardware.borrow_mut().exposed.clear();
            self.journal.declare_ended_before(engine.takeover());
        }
    }

    /// As the keeper does: only once the last change has been applied, which lets go of the memory beyond it.
    fn resize_pool(&mut self, pages: usize) {
        let Extent { serial, pages: backed } = self.journal.extent();
        if self.journal.is_within_extent() {
            self.hardware.borrow_mut().kv[backed as usize * PAGE_TOKENS..].fill(u32::MAX);
            self.journal.set_extent(Extent { serial: serial + 1, pages: pages as u32 });
        }
    }

    fn run_until_idle(&mut self) {
        let mut is_idle = || {
            let was_busy = self.step();
            self.end_old_work();
            !was_busy && !self.step()
        };
        assert!((0..100_000).any(|_| is_idle()), "the executor never finishes");
        assert_eq!(self.journal.counters().pages_held.load(Relaxed), 0, "pages have leaked");
    }

    fn reply(&self, slot: usize) -> Option<(Vec<u32>, EndReason)> {
        let (progress, start) = (self.journal.progress(slot)?, self.journal.prompt_len(slot));
        Some((self.journal.tokens(slot, start..start + progress.generated).unwrap(), progress.end?))
    }

    fn batches(&self) -> Vec<Vec<usize>> {
        self.hardware.borrow().batches.clone()
    }

    /// Answers one request, and says how much of its prompt was cached.
    fn reused(&mut self, request: &Request, prompt: &[u32]) -> usize {
        self.journal.submit(0, request, prompt);
        self.run_until_idle();
        assert_eq!(self.reply(0), Some(undisturbed_with(self.journal.dims().paging, request, prompt)));
        self.journal.progress(0).unwrap().reused
    }
}

/// An odd token, then an even one, and so on. Each is spelled as its number and a space.
const GRAMMAR: &str = "start: (/[0-9]*[13579] / /[0-9]*[02468] /)*";

fn compile(_: &str, _: &str, reply: &[u32]) -> Receiver<Option<GrammarMatcher>> {
    thread_local!(static FRESH: GrammarMatcher = {
        let mut matcher = TokenTrie::new((0..POISON).map(|token| format!("{token} ").into()).collect(), &[END_TOKEN]).matcher(GRAMMAR);
        // So that its copies need not build their lexers again.
        matcher.masks(&[1, 2]);
        matcher
    });
    let (mut matcher, (answer, answered)) = (FRESH.with(GrammarMatcher::duplicate), channel());
    reply.iter().for_each(|&token| matcher.follow(token));
    answer.send(Some(matcher)).unwrap();
    answered
}

fn undisturbed(request: &Request, prompt: &[u32]) -> (Vec<u32>, EndReason) {
    undisturbed_with(Paging::PLAIN, request, prompt)
}

fn undisturbed_with(paging: Paging, request: &Request, prompt: &[u32]) -> (Vec<u32>, EndReason) {
    let memory = memory_of(paging, SLOTS, paging.pages_max(CONTEXT / PAGE_TOKENS, CONTEXT));
    memory.journal.submit(0, request, prompt);
    let mut sim = Sim::new(&memory, 1, 1000);
    sim.run_until_idle();
    sim.reply(0).unwrap()
}

fn request(tenant: &str, max_tokens: usize) -> Request {
    Request { tenant: tenant.into(), max_tokens, ignore_eos: true, ..Request::default() }
}
