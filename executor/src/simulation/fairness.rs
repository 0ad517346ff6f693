//! Tenants that want more than there is.

use super::random_faults::for_each_seed;
use super::*;

const MANY_SLOTS: usize = 48;

/// Keeps `streams` requests of each tenant open, and gives the reply tokens that each has got.
fn contend(sim: &mut Sim<'_>, tenants: &[(f64, usize)], steps: usize, mut rng: fastrand::Rng) -> Vec<usize> {
    let owners = tenants.iter().enumerate().flat_map(|(tenant, &(_, streams))| vec![tenant; streams]);
    let (owners, mut tokens) = (owners.collect::<Vec<_>>(), vec![0; tenants.len()]);
    for step in 0..steps {
        for (slot, &tenant) in owners.iter().enumerate().filter(|&(slot, _)| !sim.journal.is_live(slot)) {
            tokens[tenant] += sim.reply(slot).map_or(0, |(reply, _)| reply.len());
            let request = Request { weight: tenants[tenant].0, ..request(&tenant.to_string(), rng.usize(20..60)) };
            sim.journal.submit(slot, &request, &vec![1; rng.usize(1..20)]);
        }
        sim.engine.take_if(|_| step % 7 == 0);
        sim.step();
    }
    tokens
}

#[test]
pub fn saturating_tenants_get_tokens_by_weight_whatever_binds_and_however_often_executors_die() {
    for_each_seed(8, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        // The places, the pages, or only the time of a step.
        let (max_running, pages) = [(1, 200), (2, 200), (12, 200), (48, 9), (48, 20), (48, 200)][seed as usize % 6];
        let memory = memory_with(MANY_SLOTS, pages);
        let mut sim = Sim::new(&memory, max_running, 64);
        (sim.idle_pages_max, sim.speculates) = (pages, true);
        let tenants = [(3.0, rng.usize(12..24)), (1.0, rng.usize(12..24))];
        let tokens = contend(&mut sim, &tenants, 12_000 / usize::from(max_running.min(4)), rng);
        let ratio = tokens[0] as f64 / tokens[1] as f64;
        assert!((2.7..3.3).contains(&ratio), "{tokens:?} with {max_running} places and {pages} pages");
    });
}

#[test]
fn a_newcomer_has_its_first_token_in_the_next_step_when_a_flood_holds_every_place_or_page() {
    for (max_running, pages, flood_prompt) in [(4, 200, 5), (48, 12, 5), (48, 30, 100), (48, 200, 100)] {
        for steps_before in 1..30 {
            let memory @ Memory { journal, .. } = &memory_with(MANY_SLOTS, pages);
            let mut sim = Sim::new(memory, max_running, 64);
            sim.idle_pages_max = steps_before % 2 * pages;
            (1..MANY_SLOTS).for_each(|slot| _ = journal.submit(slot, &request("flood", 60), &vec![1; flood_prompt]));
            (0..steps_before).for_each(|_| _ = sim.step());
            journal.submit(0, &request("quiet", 5), &[2; 10]);
            for tokens in 1..=5 {
                sim.step();
                sim.audit_pages();
                assert_eq!(journal.progress(0).map(|progress| progress.generated), Some(tokens));
            }
            sim.run_until_idle();
            assert_eq!(sim.reply(7), Some(undisturbed(&request("flood", 60), &vec![1; flood_prompt])));
        }
    }
}

#[test]
fn a_quiet_past_earns_no_claim_on_the_future() {
    let memory @ Memory { journal, .. } = &memory_with(MANY_SLOTS, 200);
    let mut sim = Sim::new(memory, 8, 64);
    contend(&mut sim, &[(1.0, 20), (1.0, 1)], 2000, fastrand::Rng::with_seed(1));
    let tokens = contend(&mut sim, &[(1.0, 20), (1.0, 20)], 1000, fastrand::Rng::with_seed(2));
    assert!((0.9..1.1).contains(&(tokens[0] as f64 / tokens[1] as f64)), "{tokens:?}");
    assert_eq!(journal.counters().preemptions.load(Relaxed), 0);
}

#[test]
fn a_request_that_needs_the_whole_pool_holds_up_no_small_one_and_is_not_starved_by_them() {
    let memory @ Memory { journal, .. } = &memory_with(MANY_SLOTS, 5);
    let mut sim = Sim::new(memory, 8, 64);
    journal.submit(0, &request("stream", 60), &[1]);
    sim.step();
    journal.submit(1, &request("giant", 1), &[2; 140]);
    let mut small_replies = 0;
    for _ in 0..100 {
        // They overlap, so that the pool is never empty by itself.
        for (slot, tokens) in [(2, 7), (3, 5)].into_iter().filter(|&(slot, _)| !journal.is_live(slot)) {
            small_replies += usize::from(sim.reply(slot).is_some() && sim.reply(0).is_none());
            journal.submit(slot, &request(&slot.to_string(), tokens), &[3]);
        }
        sim.step();
        sim.audit_pages();
    }
    assert!(small_replies >= 5 && sim.reply(1).is_some(), "{small_replies}");
}

#[test]
fn long_prompts_get_no_more_than_their_weight_beside_streams() {
    let memory @ Memory { journal, .. } = &memory_with(MANY_SLOTS, 200);
    let mut sim = Sim::new(memory, 48, 256);
    (1..=12).for_each(|slot| _ = journal.submit(slot, &Request { weight: 10.0, ..request("streams", 150) }, &[1]));
    (13..40).for_each(|slot| _ = journal.submit(slot, &request("prompts", 1), &[2; 150]));
    (0..150).for_each(|_| _ = sim.step());
    let prompt_tokens = sim.batches().concat().iter().sum::<usize>() - 12 * 150;
    assert!((360..360 + 2 * 64).contains(&prompt_tokens), "{prompt_tokens}");
}
