//! Sliding windows and recurrent state, one behaviour each.

use super::model::{ONLY_WINDOWS, STATE, WINDOWS, WINDOWS_AND_STATE, cells_of};
use super::*;

fn caching(memory: &Memory) -> Sim<'_> {
    Sim { idle_pages_max: 99, ..Sim::new(memory, 8, 200) }
}

fn story(max_tokens: usize) -> Request {
    Request { sampling: SamplingParams { temperature: 1.0, ..SamplingParams::NEUTRAL }, ..request("a", max_tokens) }
}

impl Sim<'_> {
    fn rows(&self) -> usize {
        self.batches().concat().iter().sum()
    }

    fn pages(&self) -> [u64; 2] {
        let counters = self.journal.counters();
        [&counters.pages_held, &counters.pages_idle].map(|pages| pages.load(Relaxed))
    }

    #[track_caller]
    fn finish(&mut self, request: &Request, prompt: &[u32]) {
        self.run_until_idle();
        assert_eq!(self.reply(0), Some(undisturbed_with(self.journal.dims().paging, request, prompt)));
    }
}

#[test]
fn a_whole_context_runs_in_the_pool_that_the_keeper_sizes_and_computes_nothing_twice() {
    for paging in [WINDOWS, ONLY_WINDOWS, STATE, WINDOWS_AND_STATE] {
        for (prompt_len, chunk) in [(1, 32), (155, 32), (155, 7), (97, 33), (159, 200)] {
            let pages = paging.pages_max(CONTEXT / PAGE_TOKENS, usize::div_ceil(chunk, PAGE_TOKENS));
            let (memory, request) = (memory_of(paging, SLOTS, pages), story(CONTEXT - prompt_len));
            let mut sim = Sim { idle_pages_max: 99, speculates: true, ..Sim::new(&memory, 8, chunk as u16) };
            memory.journal.submit(0, &request, &Vec::from_iter(0..prompt_len as u32));
            sim.finish(&request, &Vec::from_iter(0..prompt_len as u32));
            assert_eq!(memory.journal.counters().preemptions.load(Relaxed), 0);
        }
    }
}

#[test]
fn a_window_holds_only_its_last_pages() {
    let memory = memory_of(WINDOWS, SLOTS, 99);
    let mut sim = Sim::new(&memory, 8, 200);
    memory.journal.submit(0, &story(159), &[1]);
    let held = [(); 5].map(|()| {
        (0..31).for_each(|_| _ = sim.step());
        sim.pages()[0]
    });
    assert_eq!(held, [3, 6, 3 + 4, 4 + 4, 5 + 4]);
}

#[test]
fn a_hit_needs_the_last_pages_of_a_window_and_no_earlier_ones() {
    // In that pool, the prompt's own later chunks take the first pages of its windows.
    for (pages, shorter) in [(99, 64), (11, 0)] {
        let memory = memory_of(WINDOWS, SLOTS, pages);
        let mut sim = Sim { idle_pages_max: 99, ..Sim::new(&memory, 8, 32) };
        assert_eq!([150, 150, 70].map(|len| sim.reused(&story(1), &vec![1; len])), [0, 128, shorter]);
    }
}

#[test]
fn a_prompt_leaves_snapshots_before_its_last_token_and_at_fixed_positions_without_being_cut() {
    let memory = memory_of(STATE, SLOTS, 99);
    let mut sim = caching(&memory);
    assert_eq!(sim.reused(&story(1), &[1; 159]), 0);
    sim.engine = None;
    assert_eq!([150, 128, 96].map(|len| sim.reused(&story(1), &vec![1; len])), [128, 96, 0]);
    assert_eq!(sim.batches(), [[159], [22], [32], [96]]);
}

#[test]
fn a_prompt_that_parts_from_another_leaves_a_snapshot_there_for_the_next() {
    let memory = memory_of(STATE, SLOTS, 99);
    let mut sim = caching(&memory);
    assert_eq!([2, 3, 4].map(|token| sim.reused(&story(1), &[[1; 40], [token; 40]].concat())), [0, 0, 32]);
}

#[test]
fn a_reply_leaves_one_snapshot_from_which_the_next_turn_begins() {
    let memory = memory_of(STATE, SLOTS, 99);
    let mut sim = caching(&memory);
    sim.reused(&story(60), &[1; 10]);
    assert_eq!(sim.pages(), [0, 2 + 2]);
    let conversation = [&[1; 10][..], &sim.reply(0).unwrap().0, &[2; 5]].concat();
    assert_eq!(sim.reused(&story(5), &conversation), 64);
}

#[test]
fn draft_tokens_get_states_only_from_pages_to_spare() {
    let request = Request { sampling: SamplingParams { temperature: 0.0, ..SamplingParams::NEUTRAL }, ..story(150) };
    let longest = [9, 21, 200].map(|pages| {
        let memory = memory_of(STATE, SLOTS, pages);
        let mut sim = Sim { speculates: true, ..Sim::new(&memory, 64, 200) };
        memory.journal.submit(0, &request, &[1, 2, 3, 4, 5]);
        sim.finish(&request, &[1, 2, 3, 4, 5]);
        assert_eq!(memory.journal.counters().preemptions.load(Relaxed), 0);
        sim.batches()[1..].concat().into_iter().max().unwrap()
    });
    assert!(longest[0] == 1 && (2..=3).contains(&longest[1]) && longest[2] > 3, "{longest:?}");
}

#[test]
fn a_successor_leaves_the_slot_that_a_dead_step_writes_or_waits_if_it_has_no_room() {
    for (pages, goes_on) in [(12, true), (11, false)] {
        let memory = memory_of(STATE, SLOTS, pages);
        let mut sim = Sim::new(&memory, 4, 200);
        sim.hardware.borrow_mut().work_outlives_process = true;
        sim.hardware.borrow_mut().positions_until_kill = Some(142);
        memory.journal.submit(0, &story(9), &[1; 140]);
        (0..20).for_each(|_| _ = sim.step());
        assert_eq!(sim.reply(0).is_some(), goes_on);
        sim.finish(&story(9), &[1; 140]);
        assert_eq!(sim.rows(), 140 + 8 + 1);
    }
}

#[test]
fn a_successor_finds_damage_to_what_is_still_needed_and_ignores_any_other() {
    let (paging, prompt) = (WINDOWS_AND_STATE, [1; 130]);
    for page in 0..20 {
        let memory = memory_of(paging, SLOTS, 20);
        let mut sim = Sim::new(&memory, 4, 200);
        sim.hardware.borrow_mut().work_outlives_process = true;
        memory.journal.submit(0, &story(9), &prompt);
        (0..4).for_each(|_| _ = sim.step());
        let is_needed = memory.journal.partial_pages().contains(&page) || {
            let entries = sim.entries(0);
            paging.held(0..10, 4).any(|entry| entries[entry] == page)
        };
        let cell = cells_of(&[page]).next().unwrap();
        sim.hardware.borrow_mut().kv[cell] = DAMAGE;
        sim.engine = None;
        sim.finish(&story(9), &prompt);
        assert_eq!(sim.rows() - 138, if is_needed { 134 } else { 0 }, "page {page}");
    }
}

#[test]
fn a_damaged_snapshot_is_found_when_it_is_next_used() {
    let memory = memory_of(STATE, SLOTS, 20);
    let mut sim = caching(&memory);
    sim.hardware.borrow_mut().work_outlives_process = true;
    sim.reused(&story(1), &[1; 40]);
    sim.engine = None;
    assert_eq!(sim.reused(&story(1), &[1; 40]), 32);
    let (last, _) = memory.journal.full_pages().last().unwrap();
    sim.hardware.borrow_mut().kv[last as usize * PAGE_TOKENS + 5] = DAMAGE;
    sim.engine = None;
    assert_eq!(sim.reused(&story(1), &[1; 40]), 0);
}
