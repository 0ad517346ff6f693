//! What a busy tenant may add to the steps of a quiet one.

use standfast_control::Pooling;
use standfast_device::Capacity;

use super::random_faults::for_each_seed;
use super::*;
use crate::engine::{EmbeddingEngine, Encoder};

const MANY_SLOTS: usize = 48;

/// With steps of 8 cheap rows, as on a CPU.
fn roomy_sim(memory: &Memory) -> Sim<'_> {
    let mut sim = Sim::new(memory, MANY_SLOTS as u16, 256);
    sim.row_costs.cheap_rows = 8;
    sim
}

fn rows_of_steps(sim: &mut Sim<'_>, steps: usize) -> Vec<usize> {
    let before = sim.batches().len();
    (0..steps).for_each(|_| _ = sim.step());
    sim.batches()[before..].iter().map(|spans| spans.iter().sum()).collect()
}

#[test]
pub fn a_quiet_stream_has_a_token_in_every_step_and_none_is_long_whatever_another_tenant_asks() {
    for_each_seed(14, |seed| {
        let (mut rng, memory) = (fastrand::Rng::with_seed(seed), memory_with(MANY_SLOTS, 300));
        let mut sim = roomy_sim(&memory);
        sim.speculates = rng.bool();
        let mut others = Vec::new();
        for slot in 1..rng.usize(2..MANY_SLOTS) {
            let (logprobs, temperature) = (rng.bool().then_some(0), f32::from(rng.u8(..2)));
            let scores_prompt = logprobs.is_some() && rng.bool();
            let noisy = Request {
                logprobs,
                scores_prompt,
                sampling: SamplingParams { temperature, ..SamplingParams::NEUTRAL },
                ..request("noisy", rng.usize(1..40))
            };
            others.push((noisy, vec![1; rng.usize(1..120)]));
            memory.journal.submit(slot, &others[slot - 1].0, &others[slot - 1].1);
        }
        rows_of_steps(&mut sim, rng.usize(..10));
        // It gets no draft tokens of its own, since its tokens are random.
        memory.journal.submit(
            0,
            &Request {
                sampling: SamplingParams { temperature: 1.0, ..SamplingParams::NEUTRAL },
                ..request("quiet", 30)
            },
            &[2],
        );
        for tokens in 1..=30 {
            sim.engine.take_if(|_| rng.u8(..10) == 0);
            let rows = rows_of_steps(&mut sim, 1)[0];
            assert!(rows <= 8 && memory.journal.progress(0).unwrap().generated == tokens, "{rows} rows");
        }
        sim.run_until_idle();
        assert_eq!(sim.reply(1), Some(undisturbed(&others[0].0, &others[0].1)));
    });
}

#[test]
fn the_others_get_their_weights_worth_or_the_cheap_rows() {
    let rows = |tenants: &[(f64, usize)]| {
        let memory = memory_with(MANY_SLOTS, 300);
        let owners = tenants.iter().enumerate().flat_map(|(name, &(weight, count))| vec![(name, weight); count]);
        for (slot, (name, weight)) in owners.enumerate() {
            memory.journal.submit(slot, &Request { weight, ..request(&name.to_string(), 100) }, &[1]);
        }
        let steps = rows_of_steps(&mut roomy_sim(&memory), 40);
        let least = *steps[20..].iter().min().unwrap();
        // A prompt's token counts for half, so a step that starts a request may have one more.
        assert!(steps[20..].iter().all(|&rows| rows <= least + 1), "{steps:?}");
        least
    };
    assert_eq!([rows(&[(1.0, 48)]), rows(&[(1.0, 24); 2]), rows(&[(1.0, 3); 16]), rows(&[(1.0, 1); 48])], [48; 4]);
    assert_eq!([rows(&[(1.0, 1), (1.0, 40)]), rows(&[(100.0, 1), (1.0, 40)]), rows(&[(1.0, 1), (1.0, 5)])], [8, 8, 6]);
    assert_eq!([rows(&[(1.0, 1), (20.0, 40)]), rows(&[(1.0, 1), (100.0, 40)])], [21, 41]);
    assert_eq!(rows(&[(1.0, 10), (1.0, 38)]), 20);
}

#[test]
fn rows_with_logprobs_or_a_long_context_count_for_more() {
    for (logprobs, prompt_len, expected) in [(None, 1, 8), (Some(0), 1, 6), (None, 100, 4)] {
        let memory = memory_with(MANY_SLOTS, 300);
        let mut sim = roomy_sim(&memory);
        sim.row_costs = RowCosts { positions_per_row: 100.0, positions_per_decode: 100.0, ..sim.row_costs };
        let noisy = Request { logprobs, ..request("noisy", 50) };
        (1..10).for_each(|slot| _ = memory.journal.submit(slot, &noisy, &vec![1; prompt_len]));
        rows_of_steps(&mut sim, 15);
        memory.journal.submit(0, &request("quiet", 20), &[2]);
        assert_eq!(rows_of_steps(&mut sim, 20), [expected; 20]);
    }
}

#[test]
fn steps_stay_short_between_a_quiet_tenants_requests_and_then_fill_again() {
    let memory = memory_with(MANY_SLOTS, 300);
    let mut sim = roomy_sim(&memory);
    (1..=40).for_each(|slot| _ = memory.journal.submit(slot, &request("noisy", 150), &[1]));
    assert_eq!(rows_of_steps(&mut sim, 3), [40; 3]);
    memory.journal.submit(0, &request("quiet", 2), &[2]);
    assert_eq!(rows_of_steps(&mut sim, 135), [&[8; 2][..], &[7; 128], &[40; 5]].concat());
}

#[test]
fn a_tenant_that_is_held_back_can_still_start_a_request() {
    let memory = memory_with(MANY_SLOTS, 300);
    let mut sim = roomy_sim(&memory);
    (1..=20).for_each(|slot| _ = memory.journal.submit(slot, &request("busy", 150), &[1]));
    sim.step();
    memory.journal.submit(0, &request("quiet", 100), &[2]);
    memory.journal.submit(21, &request("busy", 1), &[3; 21]);
    assert_eq!(rows_of_steps(&mut sim, 6), [8; 6]);
    assert!(sim.reply(21).is_some());
}

#[test]
fn an_encoders_steps_are_short_beside_a_quiet_tenant_and_full_otherwise() {
    let dims = JournalDims {
        slots: 3,
        context: CONTEXT,
        pages: 64,
        page_tokens: PAGE_TOKENS,
        paging: Paging::PLAIN,
        vector_len: 1,
    };
    let (journal, heartbeat) = (Journal::create(dims).unwrap(), Heartbeat::create(3).unwrap());
    let hardware = Rc::new(RefCell::new(Hardware::default()));
    let encoder = Encoder {
        device: Box::new(HashingDevice::new(&hardware)),
        capacity: Capacity { rows: 200, sequences: 32, context: CONTEXT, adjustments: 0 },
        vocabulary: VOCABULARY,
        row_width: 1,
        pooling: Pooling { first_row_only: true, normalizes: false },
        cheap_rows: 8,
    };
    let mut engine = EmbeddingEngine::take_over(&journal, &heartbeat, encoder, || ());
    let mut inputs_of_steps = |slot: usize, inputs: usize, steps| {
        let request = Request { inputs: vec![10; inputs], ..request(&slot.to_string(), 0) };
        journal.submit(slot, &request, &vec![1; 10 * inputs]);
        (0..steps).for_each(|_| assert!(engine.step(drop).unwrap()));
        Vec::from_iter(hardware.take().batches.iter().map(Vec::len))
    };
    assert_eq!(inputs_of_steps(0, 2000, 2), [20; 2]);
    assert_eq!(inputs_of_steps(1, 1, 131), [&[2][..], &[1; 128], &[20; 2]].concat());
    assert_eq!(inputs_of_steps(2, 2000, 2), [20; 2]);
}
