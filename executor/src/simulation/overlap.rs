//! What the executor does while a step runs.

use super::*;
use crate::scheduler::PLANS_ADOPTED;

/// The device's hooks outlive any borrow.
fn lasting_memory() -> &'static Memory {
    Box::leak(Box::new(memory(10)))
}

impl Sim<'_> {
    /// The next step runs for so long that the executor has nothing left to do, and then `event` happens.
    fn during_next_step(&self, event: impl FnOnce() + 'static) {
        let events = &mut self.hardware.borrow_mut().events;
        (0..3).for_each(|_| events.push_back(Box::new(|| ())));
        events.push_back(Box::new(event));
    }

    /// For each of the next steps, whether it was planned under the one before.
    fn are_planned_ahead<const STEPS: usize>(&mut self) -> [bool; STEPS] {
        [(); STEPS].map(|()| {
            PLANS_ADOPTED.set(0);
            self.step();
            PLANS_ADOPTED.get() == 1
        })
    }
}

#[test]
fn a_request_that_arrives_during_a_step_is_read_under_it_and_runs_in_the_next() {
    let memory @ Memory { journal, .. } = lasting_memory();
    let mut sim = Sim::new(memory, 4, 400);
    journal.submit(0, &request("a", 2), &[1; 5]);
    sim.during_next_step(|| _ = journal.submit(1, &request("a", 2), &[2; 70]));
    // Only an executor that has its copy by the end of the step can answer.
    sim.during_next_step(|| {
        let [_, _, tokens, ..] = journal.slot_extents(1);
        journal.memory().write(tokens.start, &[0; 8]).unwrap();
    });
    sim.run_until_idle();
    assert_eq!(sim.batches(), [&[5][..], &[1, 70], &[1]]);
    assert_eq!(sim.reply(1), Some(undisturbed(&request("a", 2), &[2; 70])));
}

#[test]
fn a_request_that_arrives_after_a_step_has_ended_still_runs_in_the_next() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 400);
    journal.submit(0, &request("a", 2), &[1; 5]);
    sim.step();
    journal.submit(1, &request("a", 1), &[2; 70]);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [&[5][..], &[1, 70]]);
}

#[test]
fn steps_are_planned_ahead_except_for_an_admission_or_after_an_end() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 40);
    // Its second chunk, and the decode that needs a third page, are among them.
    journal.submit(0, &request("a", 20), &[1; 62]);
    assert_eq!(sim.are_planned_ahead(), [false, true, true, true, true, true]);
    journal.submit(1, &request("a", 2), &[2; 5]);
    assert_eq!(sim.are_planned_ahead(), [false, true, false, true]);
    sim.run_until_idle();
    assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 20), &[1; 62])));
}

#[test]
fn a_crash_under_a_step_counts_against_neither_a_request_that_was_read_nor_one_that_was_planned() {
    let memory @ Memory { journal, .. } = lasting_memory();
    let mut sim = Sim::new(memory, 4, 40);
    let running = journal.submit(0, &request("a", 5), &[1; 5]);
    sim.during_next_step(|| _ = journal.submit(1, &request("a", 2), &[2; 5]));
    sim.during_next_step(|| std::panic::resume_unwind(Box::new(Death::Crashed)));
    sim.step();
    let blamed: Vec<_> = sim.unblamed.concat().iter().map(|task| task.request_number).collect();
    assert_eq!(blamed, [running.request_number.get()]);
}

#[test]
fn nothing_is_read_under_the_step_of_a_suspect_which_a_second_crash_would_end() {
    let memory @ Memory { journal, .. } = lasting_memory();
    let mut sim = Sim::new(memory, 4, 40);
    journal.submit(0, &request("a", 5), &[1; 5]);
    journal.blame(&[journal.task(0, Default::default(), 5)]);
    sim.hardware.borrow_mut().events.push_back(Box::new(|| ()));
    for is_left in [true, false] {
        sim.step();
        assert_eq!(sim.hardware.borrow().events.len(), usize::from(is_left));
    }
}
