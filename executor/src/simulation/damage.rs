//! Damage to KV pages that nobody reports.

use standfast_device::{DeviceError, InFlightWork, PagePart, Span};
use standfast_journal::Writer;

use super::*;
use crate::engine::checksums::PageChecker;
use crate::scheduler::ScheduledSequence;

const PROMPT: [u32; 70] = [1; 70];
const ROWS: usize = PROMPT.len() + 19;

fn story() -> Request {
    Request { sampling: SamplingParams { temperature: 1.0, ..SamplingParams::NEUTRAL }, ..request("a", 20) }
}

/// Five tokens into a reply, on a GPU. Its positions are the first 74 cells.
fn streaming(memory: &Memory) -> Sim<'_> {
    let mut sim = Sim { idle_pages_max: 99, ..Sim::new(memory, 4, 200) };
    sim.hardware.borrow_mut().work_outlives_process = true;
    memory.journal.submit(0, &story(), &PROMPT);
    (0..5).for_each(|_| _ = sim.step());
    sim
}

impl Sim<'_> {
    /// Checks the reply, and says how many rows were computed twice.
    #[track_caller]
    fn finish_story(&mut self) -> usize {
        self.run_until_idle();
        assert_eq!(self.reply(0), Some(undisturbed(&story(), &PROMPT)));
        self.batches().concat().iter().sum::<usize>() - ROWS
    }

    fn damage(&self, cell: usize) {
        self.hardware.borrow_mut().kv[cell] = DAMAGE;
    }

    /// The positions that the next step puts into checksums.
    fn positions_summed(&mut self) -> usize {
        self.hardware.borrow_mut().positions_summed = 0;
        self.step();
        self.hardware.borrow().positions_summed
    }
}

#[test]
fn a_successor_finds_damage_to_any_position_and_computes_nothing_again_for_any_other() {
    for cell in 0..4 * PAGE_TOKENS {
        let memory = memory(10);
        let mut sim = streaming(&memory);
        sim.damage(cell);
        sim.engine = None;
        assert_eq!(sim.finish_story(), if cell < 74 { 75 } else { 0 }, "cell {cell}");
    }
}

#[test]
fn damage_by_a_dead_executors_step_is_found_however_late_and_stops_the_work_until_that_has_ended() {
    for has_ended in [false, true] {
        let memory = memory(10);
        let mut sim = streaming(&memory);
        sim.engine = None;
        (0..3).for_each(|_| _ = sim.step());
        sim.damage(40);
        if !has_ended {
            (0..10).for_each(|_| _ = sim.step());
            assert_eq!((memory.journal.progress(0).unwrap().generated, sim.batches().len()), (8, 9));
        }
        sim.end_old_work();
        assert_eq!(sim.finish_story(), 78);
    }
}

#[test]
fn a_dead_executors_wild_write_to_only_the_new_position_of_a_step_is_found() {
    let memory = memory(10);
    let mut sim = streaming(&memory);
    sim.engine = None;
    sim.step();
    sim.hardware.borrow_mut().damages_row = Some(0);
    sim.step();
    assert_eq!(memory.journal.progress(0).unwrap().generated, 6);
    assert_eq!(sim.finish_story(), 76);
}

#[test]
fn a_step_that_reads_no_old_page_is_checked_if_the_dead_executors_work_ended_only_during_it() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 200);
    sim.hardware.borrow_mut().work_outlives_process = true;
    sim.step();
    sim.engine = None;
    journal.submit(0, &story(), &PROMPT);
    sim.hardware.borrow_mut().damages_row = Some(33);
    sim.step_with(|| assert!(journal.declare_ended_before(2)));
    assert_eq!(sim.finish_story(), PROMPT.len());
}

#[test]
fn a_first_executors_steps_read_no_page_for_a_checksum() {
    let memory = memory(10);
    let mut sim = streaming(&memory);
    sim.finish_story();
    memory.journal.submit(0, &story(), &PROMPT);
    sim.run_until_idle();
    assert_eq!((memory.journal.progress(0).unwrap().reused, sim.hardware.borrow().positions_summed), (64, 0));
}

#[test]
fn pages_are_read_only_until_the_dead_executors_work_has_ended_and_after_a_request() {
    let memory = memory(10);
    let mut sim = streaming(&memory);
    assert_eq!(sim.positions_summed(), 0);
    sim.engine = None;
    assert_eq!([(); 2].map(|()| sim.positions_summed()), [76, 77]);
    sim.end_old_work();
    assert_eq!([(); 2].map(|()| sim.positions_summed()), [78, 0]);
    memory.journal.request_kv_check();
    assert_eq!([(); 2].map(|()| sim.positions_summed()), [80, 0]);
    assert_eq!(sim.batches().len(), 12);
    sim.damage(3);
    memory.journal.request_kv_check();
    assert_eq!(sim.finish_story(), 82);
}

#[test]
fn an_idle_page_is_checked_when_it_is_next_used() {
    for (is_damaged, reused) in [(false, 64), (true, 0)] {
        let memory @ Memory { journal, .. } = &memory(10);
        let mut sim = streaming(memory);
        sim.finish_story();
        if is_damaged {
            sim.damage(63);
        }
        sim.engine = None;
        journal.submit(1, &request("b", 1), &[2; 5]);
        assert_eq!(sim.positions_summed(), 5);
        sim.run_until_idle();
        journal.submit(0, &story(), &PROMPT);
        sim.finish_story();
        assert_eq!(journal.progress(0).unwrap().reused, reused);
    }
}

#[test]
fn a_request_for_a_check_that_comes_during_a_step_holds_for_that_step() {
    let memory = memory(10);
    let mut sim = streaming(&memory);
    sim.hardware.borrow_mut().damages_row = Some(0);
    sim.step_with(|| memory.journal.request_kv_check());
    assert_eq!(sim.finish_story(), 75);
}

#[test]
fn a_request_for_a_check_that_comes_during_a_check_repeats_it() {
    /// Its page is damaged just after its first checksums.
    struct Unlucky<'a>(&'a Journal, u64);
    impl InFlightWork for Unlucky<'_> {
        fn copy_pages(&mut self, _: &[(u32, u32)]) -> Result<(), DeviceError> {
            unreachable!()
        }

        fn checksums(&mut self, _: &[PagePart]) -> Result<Vec<u64>, DeviceError> {
            self.0.request_kv_check();
            Ok(vec![std::mem::take(&mut self.1)])
        }

        fn written_checksums(&self) -> &[u64] {
            &[7]
        }

        fn state_checksums(&mut self, _: &[&[u32]]) -> Result<Vec<u64>, DeviceError> {
            unreachable!()
        }
    }
    let Memory { journal, .. } = &memory(5);
    let (mut device, mut writer) = (Unlucky(journal, 7), Writer::take_over(journal));
    let mut checker = PageChecker::new(journal.dims(), &writer);
    journal.request_kv_check();
    let work = [ScheduledSequence::new(0, 1, 1)];
    let spans = [Span { tokens: &[1], start: 0, pages: &[2], ..Span::default() }];
    assert!(!checker.check_step(&mut device, &mut writer, &spans, &work).unwrap());
}
