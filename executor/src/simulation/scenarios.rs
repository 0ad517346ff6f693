//! One behaviour each.

use super::hardware::POISON;
use super::random_faults::for_each_seed;
use super::*;

#[test]
fn a_prompt_runs_in_small_chunks_beside_another_tenants_stream() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 40);
    journal.submit(0, &request("a", 5), &[1; 50]);
    sim.step();
    sim.step();
    journal.submit(1, &request("b", 2), &[2; 25]);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [&[40][..], &[10], &[1, 3], &[1, 3], &[1, 3], &[1, 3], &[13], &[1]]);
}

#[test]
fn masks_and_penalties_are_made_after_the_launch_and_plain_draws_before_it() {
    let plain = request("a", 6);
    let penalized =
        Request { sampling: SamplingParams { frequency_penalty: 1.0, ..SamplingParams::NEUTRAL }, ..plain.clone() };
    let constrained = Request { grammar: Some(GRAMMAR.into()), ..plain.clone() };
    // The first chunk of the prompt draws nothing.
    for (request, late_outputs) in [(plain, 0), (penalized, 6), (constrained, 6)] {
        let memory = memory(10);
        let mut sim = Sim::new(&memory, 4, 40);
        memory.journal.submit(0, &request, &[1; 50]);
        sim.run_until_idle();
        assert_eq!((sim.batches().len(), sim.hardware.borrow().late_outputs), (7, late_outputs));
    }
}

#[test]
fn a_successor_repeats_only_the_interrupted_step() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 40);
    journal.submit(0, &request("a", 3), &[1; 70]);
    sim.hardware.borrow_mut().positions_until_kill = Some(70);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [[40], [30], [1], [1], [1]]);
    assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 3), &[1; 70])));
}

#[test]
fn a_successor_goes_on_beside_a_dead_executors_work_or_waits_if_it_has_no_room() {
    for (pages, goes_on) in [(6, true), (5, false)] {
        let memory @ Memory { journal, .. } = &memory(pages);
        let mut sim = Sim::new(memory, 4, 200);
        *sim.hardware.borrow_mut() = Hardware {
            kv: vec![0; 6 * PAGE_TOKENS],
            work_outlives_process: true,
            positions_until_kill: Some(141),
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
fn a_successor_waits_for_the_end_of_work_that_has_gone_wild() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 200);
    journal.submit(0, &request("a", 9), &[1; 40]);
    (0..3).for_each(|_| _ = sim.step());
    sim.engine = None;
    // The killed executor's kernel runs on for a while before it strays.
    (0..2).for_each(|_| _ = sim.step());
    journal.wild_access_witness().store(1, Relaxed);
    sim.hardware.borrow_mut().exposed.extend(0..10 * PAGE_TOKENS);
    (0..20).for_each(|_| _ = sim.step());
    assert_eq!(journal.progress(0).unwrap().generated, 5);
    sim.run_until_idle();
    assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 9), &[1; 40])));
    assert_eq!(journal.wild_access_witness().load(Relaxed), 0);
}

#[test]
fn a_closed_request_is_not_computed_again_whether_running_or_queued() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 1, 40);
    (0..2).for_each(|slot| _ = journal.submit(slot, &request("a", 50), &[1; 5]));
    sim.step();
    (0..2).for_each(|slot| journal.close(slot));
    sim.run_until_idle();
    assert_eq!(sim.batches(), [[5]]);
    assert!(journal.is_free(0) && journal.is_free(1));
}

#[test]
fn an_unsound_request_fails_alone() {
    let memory @ Memory { journal, .. } = &memory(10);
    journal.submit(0, &request("a", 5), &[]);
    journal.submit(1, &request("a", 5), &[VOCABULARY as u32]);
    journal.submit(2, &request("a", CONTEXT), &[1]);
    journal.submit(3, &Request { logit_bias: vec![(u32::MAX, 1.0)], ..request("a", 5) }, &[1]);
    journal.submit(4, &request("a", 5), &[1]);
    let mut sim = Sim::new(memory, 4, 40);
    sim.run_until_idle();
    let ends: Vec<_> = (0..5).map(|slot| sim.reply(slot).unwrap().1).collect();
    assert_eq!(ends, [EndReason::Failed, EndReason::Failed, EndReason::Failed, EndReason::Failed, EndReason::Length]);
}

#[test]
fn a_request_that_crashes_executors_is_found_and_fails_alone() {
    let memory @ Memory { journal, .. } = &memory(10);
    let mut sim = Sim::new(memory, 4, 40);
    sim.row_costs.cheap_rows = 8;
    journal.submit(0, &request("a", 3), &[1; 5]);
    sim.step();
    journal.submit(1, &request("b", 3), &[2, POISON]);
    journal.submit(2, &request("c", 2), &[3; 4]);
    sim.run_until_idle();
    assert_eq!(sim.batches(), [&[5][..], &[1, 2, 4], &[1, 2, 4], &[1], &[2], &[2], &[4], &[1, 1]]);
    assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 3), &[1; 5])));
    assert_eq!(sim.reply(1), Some((Vec::new(), EndReason::Failed)));
    assert_eq!(sim.reply(2), Some(undisturbed(&request("c", 2), &[3; 4])));
}

#[test]
fn kills_from_outside_and_crashes_between_progress_count_against_nobody() {
    for is_crash in [false, true] {
        let memory @ Memory { journal, .. } = &memory(10);
        let mut sim = Sim::new(memory, 4, 10);
        journal.submit(0, &request("a", 9), &[1; 50]);
        while sim.reply(0).is_none() {
            for _ in 0..if is_crash { 1 } else { 5 } {
                sim.hardware.borrow_mut().positions_until_kill = Some(0);
                sim.step();
            }
            if is_crash {
                journal.blame(&[journal.task(0, journal.progress(0).unwrap(), 0)]);
            }
            sim.step();
        }
        assert_eq!(sim.reply(0), Some(undisturbed(&request("a", 9), &[1; 50])));
    }
}

#[test]
pub fn a_damaged_slot_fails_alone_or_is_computed_again_but_never_gives_a_wrong_token() {
    let (request, mut outcomes) = (Request { logprobs: Some(0), ..request("a", 12) }, [0; 2]);
    let prompts = [1, 1, 3].map(|token| [token; 40]);
    let expected = prompts.map(|prompt| undisturbed(&request, &prompt));
    let has_run_all = for_each_seed(1000, |seed| {
        let (mut rng, memory @ Memory { journal, .. }) = (fastrand::Rng::with_seed(seed), &memory(6));
        let mut sim = Sim::new(memory, 4, 50);
        sim.idle_pages_max = rng.usize(..3);
        let places = [0, 1, 2].map(|slot| journal.submit(slot, &request, &prompts[slot]));
        (0..rng.usize(..20)).for_each(|_| _ = sim.step());

        let extent = journal.slot_extents(1)[rng.usize(..6).saturating_sub(1)].clone();
        let start = extent.start + rng.usize(..extent.len().min(400));
        let mut bytes = journal.memory().read(start..extent.end.min(start + rng.usize(1..64))).unwrap();
        match rng.u8(..3) {
            0 => bytes[0] ^= 1 << rng.u8(..8),
            1 => bytes.fill(0),
            _ => rng.fill(&mut bytes),
        }
        journal.memory().write(start, &bytes).unwrap();
        sim.engine.take_if(|_| rng.bool());
        sim.run_until_idle();

        assert!([0, 2].iter().all(|&slot| sim.reply(slot).as_ref() == Some(&expected[slot])));
        // As the gateway reads it.
        let end = if journal.slot_ref(1) == places[1] {
            journal.progress(1).unwrap().end.unwrap()
        } else {
            EndReason::Failed
        };
        let read =
            |index: usize| journal.tokens(1, 40 + index..41 + index).ok().zip(journal.logprobs(1, 40 + index, 0).ok());
        let read: Vec<_> = (0..12).map_while(read).collect();
        assert!(
            read.iter()
                .zip(&expected[1].0)
                .all(|(read, &token)| *read == (vec![token], vec![(token, -(token as f32))]))
        );
        outcomes[usize::from(end == EndReason::Length && read.len() == 12)] += 1;
    });
    assert!(!has_run_all || outcomes.iter().all(|&count| count > 100), "{outcomes:?} prove too little");
}
