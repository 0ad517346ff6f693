//! The prefix cache and speculation.

use super::*;

fn caching<'a>(memory: &'a Memory, idle_pages_max: usize) -> Sim<'a> {
    Sim { idle_pages_max, ..Sim::new(memory, 8, 200) }
}

#[test]
fn a_tenant_reuses_its_own_whole_pages_even_after_a_kill_but_not_after_a_fault() {
    let memory = memory(30);
    let (mut sim, own) = (caching(&memory, 30), request("a", 1));
    assert_eq!(sim.reused(&own, &[1; 100]), 0);
    sim.engine = None;
    assert_eq!(sim.reused(&own, &[1; 100]), 96);
    assert_eq!(sim.reused(&own, &[1; 96]), 64);
    assert_eq!(sim.reused(&own, &[[1; 50], [2; 50]].concat()), 32);
    assert_eq!(sim.batches(), [[100], [4], [32], [68]]);
    assert_eq!(sim.reused(&request("b", 1), &[1; 100]), 0);
    assert_eq!(sim.reused(&Request { cache_salt: "guest".into(), ..own.clone() }, &[1; 100]), 0);
    memory.journal.invalidate_kv();
    sim.step();
    sim.engine = None;
    assert_eq!(sim.reused(&own, &[1; 100]), 0);
}

#[test]
fn the_next_turn_reuses_the_last_reply() {
    let memory = memory(5);
    let mut sim = caching(&memory, 5);
    sim.reused(&request("a", 60), &[1; 10]);
    let conversation = [&[1; 10][..], &sim.reply(0).unwrap().0, &[2; 5]].concat();
    assert_eq!(sim.reused(&request("a", 5), &conversation), 64);
}

#[test]
fn the_least_recently_used_pages_go_first_and_of_those_the_last() {
    for (pages, idle_pages_max, kills) in [(5, 99, false), (5, 99, true), (99, 5, false)] {
        let memory = memory(pages);
        let mut sim = caching(&memory, idle_pages_max);
        let reused = [(1, 65), (2, 65), (1, 65), (3, 33), (1, 65), (4, 33), (5, 33), (2, 65)].map(|(token, len)| {
            sim.engine.take_if(|_| kills);
            sim.reused(&request("a", 1), &vec![token; len])
        });
        assert_eq!(reused, [0, 0, 64, 0, 64, 0, 0, 0]);
        assert!(memory.journal.counters().pages_idle.load(Relaxed) <= 6);
    }
}

#[test]
fn requests_with_one_opening_run_together_in_a_pool_that_holds_it_once() {
    let memory @ Memory { journal, .. } = &memory(4 + 2 * SLOTS);
    let mut sim = caching(memory, 1);
    sim.reused(&request("a", 1), &[1; 129]);
    (0..SLOTS).for_each(|slot| _ = journal.submit(slot, &request("a", 20), &[1; 130]));
    sim.step();
    sim.engine = None;
    sim.step();
    sim.audit_pages();
    assert_eq!(sim.batches()[1..], [[2; SLOTS], [1; SLOTS]]);
    assert_eq!(journal.counters().pages_held.load(Relaxed), 4 + SLOTS as u64);
}

#[test]
fn what_a_preempted_request_finds_of_its_own_pages_is_no_cache_hit() {
    let memory @ Memory { journal, .. } = &memory(6);
    let mut sim = caching(memory, 6);
    [1, 2].into_iter().for_each(|slot| _ = journal.submit(slot, &request("a", 60), &[slot as u32; 40]));
    sim.run_until_idle();
    assert!(journal.counters().preemptions.load(Relaxed) > 0);
    assert!(sim.batches().concat().iter().sum::<usize>() < 2 * 99 + 96, "it has found some");
    assert_eq!(journal.progress(2).unwrap().reused, 0);
}

#[test]
fn draft_tokens_save_steps_where_a_text_repeats_itself_and_cost_no_row_where_it_does_not() {
    for (temperature, streams) in [(0.0, 1), (1.0, 1), (0.0, SLOTS)] {
        let memory @ Memory { journal, .. } = &memory(5 * SLOTS);
        let mut sim = Sim { speculates: true, ..Sim::new(memory, 64, 200) };
        let request = |seed| Request {
            seed,
            sampling: SamplingParams { temperature, frequency_penalty: 0.5, ..SamplingParams::NEUTRAL },
            ..request("a", 150)
        };
        (0..streams).for_each(|slot| _ = journal.submit(slot, &request(slot as u64), &[1, 2, 3, 4, 5]));
        sim.run_until_idle();
        for slot in 0..streams {
            assert_eq!(sim.reply(slot), Some(undisturbed(&request(slot as u64), &[1, 2, 3, 4, 5])));
        }
        let (steps, rows) = (sim.batches().len(), sim.batches().concat().iter().sum::<usize>());
        match (temperature, streams) {
            (0.0, 1) => assert!(steps < 100, "{steps}"),
            (0.0, _) => assert!(rows < streams * 154 * 11 / 10, "a full step has little room for draft tokens: {rows}"),
            _ => assert_eq!((steps, rows), (150, 154)),
        }
    }
}
