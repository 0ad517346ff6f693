//! What low-priority requests may take of steps and pages, and what they give up.

use super::*;

/// With steps of 4 saturating rows.
fn busy_sim(memory: &Memory, requests: usize, prompt_len: usize) -> Sim<'_> {
    for slot in 1..=requests {
        memory.journal.submit(slot, &low(150 - prompt_len), &vec![slot as u32; prompt_len]);
    }
    Sim::new(memory, 16, 256)
}

fn low(max_tokens: usize) -> Request {
    Request { is_low_priority: true, ..request("a", max_tokens) }
}

fn rows_of_steps(sim: &mut Sim<'_>, steps: usize) -> Vec<usize> {
    let before = sim.batches().len();
    (0..steps).for_each(|_| _ = sim.step());
    sim.batches()[before..].iter().map(|spans| spans.iter().sum()).collect()
}

#[test]
fn a_request_starts_alone_even_at_max_running_and_steps_are_short_beside_it_and_after_it() {
    let memory = memory_with(17, 300);
    let mut sim = busy_sim(&memory, 16, 1);
    assert_eq!(rows_of_steps(&mut sim, 2), [16; 2]);
    memory.journal.submit(0, &request("a", 3), &[2; 7]);
    assert_eq!(rows_of_steps(&mut sim, 133), [&[7, 2, 2][..], &[4; 128], &[16; 2]].concat());
}

#[test]
fn a_step_is_abandoned_for_a_request_of_normal_priority_and_for_no_other() {
    let memory = memory_with(4, 300);
    let (journal, mut sim) = (&memory.journal, busy_sim(&memory, 1, 50));
    sim.step_with(|| _ = journal.submit(2, &low(1), &[5]));
    sim.step_with(|| _ = journal.submit(0, &request("b", 1), &[2; 7]));
    sim.step_with(|| _ = journal.submit(3, &request("b", 1), &[2; 9]));
    sim.step();
    assert_eq!(sim.batches(), [[50], [7], [9]]);
    sim.run_until_idle();
    assert_eq!(sim.reply(1), Some(undisturbed(&low(100), &[1; 50])));
}

#[test]
fn their_pages_go_to_a_request_that_starts_or_grows() {
    let memory = memory_with(3, 7);
    let (journal, mut sim) = (&memory.journal, busy_sim(&memory, 2, 65));
    rows_of_steps(&mut sim, 2);
    assert_eq!(journal.counters().pages_held.load(Relaxed), 6);
    journal.submit(0, &request("a", 100), &[9; 50]);
    for tokens in 1..=100 {
        sim.step();
        sim.audit_pages();
        assert_eq!(journal.progress(0).unwrap().generated, tokens);
    }
    sim.run_until_idle();
    assert_eq!(sim.reply(2), Some(undisturbed(&low(85), &[2; 65])));
}

#[test]
fn their_prompts_push_no_others_out_of_the_prefix_cache() {
    let memory = memory(10);
    let mut sim = Sim::new(&memory, 8, 256);
    sim.idle_pages_max = 99;
    assert_eq!(sim.reused(&request("a", 1), &[1; 65]), 0);
    (2..12).for_each(|token| _ = sim.reused(&low(1), &[token; 100]));
    assert_eq!(sim.reused(&request("a", 1), &[1; 65]), 64);
}
