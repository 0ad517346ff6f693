//! Seeded traffic and faults, with an audit after every step.
//!
//! `SIM_SEEDS=N` runs N times as many seeds, and `SIM_SEED=N` only that one.

use std::cell::Cell;
use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use standfast_device::DraftShape;

use super::draft_program::{HEAD, MODEL, MODEL_WITH_STATE};
use super::hardware::{KILL_AFTER_WRITES, POISON, WRITES};
use super::model::{ONLY_WINDOWS, STATE, WINDOWS, WINDOWS_AND_STATE, score};
use super::*;
use crate::scheduler::PLANS_ADOPTED;

thread_local! {
    /// A soak has this many times the seeds.
    static SEED_FACTOR: Cell<u64> = const { Cell::new(1) };
}

/// A request, and all that may come of it.
struct Case {
    request: Request,
    prompt: Vec<u32>,
    expected: (Vec<u32>, EndReason),
}

/// Ways to break recovery, which the audits must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    TrustsPagesAfterAFault,
    IgnoresInFlightWork,
    IgnoresChecksums,
    IgnoresStateChecksums,
    FreesWindowsEarly,
    OverwritesState,
    SavesOnlyLastState,
}

impl Sabotage {
    fn apply(self, hardware: &mut Hardware) {
        match self {
            Self::TrustsPagesAfterAFault => {}
            Self::IgnoresInFlightWork => hardware.hides_in_flight_work = true,
            Self::IgnoresChecksums => hardware.hides_damage = true,
            Self::IgnoresStateChecksums => hardware.hides_damage_to_state = true,
            Self::FreesWindowsEarly => hardware.extra_window = 1,
            Self::OverwritesState => hardware.overwrites_state = true,
            Self::SavesOnlyLastState => hardware.saves_only_last_state = true,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct FaultPlan {
    paging: Paging,
    draft: Option<DraftShape>,
    steps: usize,
    /// Kills, faults and poison, at random.
    is_random: bool,
    kill_after_writes: Option<usize>,
    sabotage: Option<Sabotage>,
    /// The device leaves no time to prepare the next step.
    is_serial: bool,
}

#[derive(Default)]
struct Totals {
    answers: usize,
    failures: usize,
    deaths: usize,
    preemptions: u64,
    cache_hits: usize,
    accepted_draft_tokens: u64,
    draft_runs: usize,
    writes: usize,
    batches: Vec<Vec<usize>>,
}

fn cases(paging: Paging, seed: u64, reply_max: usize, has_poison: bool) -> Vec<Case> {
    let mut rng = Rng::with_seed(seed);
    let opening: Vec<u32> = (0..70).map(|_| rng.u32(..POISON)).collect();
    let case = |index| {
        let mut prompt: Vec<u32> = (0..rng.usize(1..70)).map(|_| rng.u32(..POISON)).collect();
        let shared = rng.usize(..100).min(prompt.len());
        prompt[..shared].copy_from_slice(&opening[..shared]);
        if has_poison && index == 0 {
            let position = rng.usize(..prompt.len());
            prompt[position] = POISON;
        }
        let (tenant, weight) = [("a", 1.0), ("b", 1.0), ("c", 3.0)][rng.usize(..3)];
        let base = request(tenant, rng.usize(1..=reply_max.min(CONTEXT - prompt.len())));
        let (seed, ignore_eos, logprobs) = (rng.u64(..), rng.bool(), rng.bool().then_some(0));
        let temperature = f32::from(rng.bool());
        let request = Request {
            seed,
            weight,
            ignore_eos,
            logprobs,
            sampling: SamplingParams { temperature, frequency_penalty: 0.5, ..SamplingParams::NEUTRAL },
            ..base
        };
        // All have the same id, so one may wait for another's pages.
        let grammar = (index == 1).then(|| GRAMMAR.into());
        let (scores_prompt, repeats_prompt) = (logprobs.is_some() && index % 3 == 2, index % 2 == 1);
        let request =
            Request { ignore_eos: ignore_eos && grammar.is_none(), grammar, scores_prompt, repeats_prompt, ..request };
        Case { expected: undisturbed_with(paging, &request, &prompt), request, prompt }
    };
    (0..12).map(case).collect()
}

fn play(seed: u64, cases: &[Case], faults: FaultPlan) -> Totals {
    let (mut rng, mut totals) = (Rng::with_seed(!seed), Totals::default());
    let (paging, fifths, max_running, chunk) = (faults.paging, rng.usize(5..12), rng.u16(1..=8), rng.u16(1..100));
    let pages_least = paging.pages_max(CONTEXT / PAGE_TOKENS, usize::from(chunk).div_ceil(PAGE_TOKENS));
    // Snapshots and draft tokens' states need pages to spare.
    let fifths = if paging.state_pages > 0 { fifths * fifths / 5 } else { fifths };
    let memory = memory_of(paging, SLOTS, pages_least * fifths / 5);
    let (journal, mut sim) = (&memory.journal, Sim::new(&memory, max_running, chunk));
    (sim.idle_pages_max, sim.speculates) = ([0, 1, 3, 99, 99][rng.usize(..5)], rng.u8(..4) > 0);
    // With long steps, more requests end in time to leave pages in the cache.
    sim.row_costs.cheap_rows = [4, 100, 100][seed as usize / 2 % 3];
    sim.hardware.borrow_mut().work_outlives_process = seed % 2 == 1;
    sim.hardware.borrow_mut().draft = faults.draft.map(|shape| {
        let mut draft = DraftProgram::new(shape);
        cases.iter().for_each(|case| draft.learn(case.request.seed, &case.prompt, &case.expected.0));
        draft
    });
    faults.sabotage.into_iter().for_each(|sabotage| sabotage.apply(&mut sim.hardware.borrow_mut()));
    // Each open request, and the tokens that its client has seen.
    let mut open: [Option<(&Case, usize)>; SLOTS] = [None; SLOTS];
    KILL_AFTER_WRITES.set(faults.kill_after_writes);
    WRITES.set(0);
    for step in 0..faults.steps {
        let slot = rng.usize(..SLOTS);
        let (mut arrival, polls) = (None, if faults.is_serial { 0 } else { [3, 2, 3, 1, 0][step % 5] });
        sim.hardware.borrow_mut().polls = polls;
        if journal.is_free(slot) {
            arrival = Some(&cases[rng.usize(..cases.len())]);
        } else if open[slot].is_none() || sim.reply(slot).is_some() || rng.u8(..60) == 0 {
            // A slot that a dead gateway has filled but not recorded, an answer, or a hang-up.
            let end = open[slot].take().and_then(|_| sim.reply(slot)).map(|(_, end)| end);
            totals.answers += usize::from(end.is_some());
            totals.cache_hits += usize::from(end.is_some() && journal.progress(slot).unwrap().reused > 0);
            totals.failures += usize::from(end == Some(EndReason::Failed));
            let _ = as_process(|| journal.close(slot));
        }
        let mut submit = || {
            if let Some(case) = arrival.take() {
                open[slot] = as_process(|| journal.submit(slot, &case.request, &case.prompt)).ok().map(|_| (case, 0));
            }
        };
        // The others arrive during the step, or after one that had no work.
        if step.is_multiple_of(2) {
            submit();
        }
        match rng.u8(..12) {
            0 if rng.bool() => sim.end_old_work(),
            1 if faults.is_random => sim.engine = None,
            2 if faults.is_random => KILL_AFTER_WRITES.set(Some(rng.usize(..60))),
            // Also in calm faults, so that kills fall into these recoveries.
            3 if rng.u8(..8) == 0 => {
                sim.hardware.borrow_mut().kv.fill(u32::MAX);
                sim.engine = None;
                if faults.sabotage != Some(Sabotage::TrustsPagesAfterAFault) {
                    journal.invalidate_kv();
                }
            }
            4 if rng.u8(..4) == 0 => sim.resize_pool(rng.usize(pages_least..=journal.dims().pages)),
            // A GPU's step goes wild just before its executor is killed, or some time after, and nobody tells.
            5 if seed % 2 == 1 && rng.u8(..4) == 0 => {
                let Hardware { kv, exposed, .. } = &mut *sim.hardware.borrow_mut();
                let cell = rng.usize(..kv.len());
                kv[cell] = DAMAGE;
                sim.engine.take_if(|_| exposed.is_empty());
            }
            6 if !sim.hardware.borrow().exposed.is_empty() && rng.u8(..4) == 0 => {
                sim.hardware.borrow_mut().damages_row = Some(rng.usize(..4));
            }
            _ if step % 16 == 15 => sim.engine = None,
            _ => {}
        }
        sim.step_with(&mut submit);
        submit();
        sim.audit_pages();
        audit_tokens(journal, &mut open);
    }
    (totals.writes, totals.deaths) = (WRITES.get(), sim.deaths.len());
    KILL_AFTER_WRITES.set(None);
    sim.run_until_idle();
    audit_tokens(journal, &mut open);
    (0..SLOTS).for_each(|slot| journal.close(slot));
    assert!((0..SLOTS).all(|slot| journal.is_free(slot)), "a slot has leaked");
    let (counters, draft_runs) =
        (journal.counters(), sim.hardware.borrow().draft.as_ref().map(|draft| draft.runs.len()));
    Totals {
        draft_runs: draft_runs.unwrap_or(0),
        preemptions: counters.preemptions.load(Relaxed),
        accepted_draft_tokens: counters.accepted_draft_tokens.load(Relaxed),
        batches: sim.batches(),
        ..totals
    }
}

/// A client never sees a wrong token, a token taken back, or a wrong end.
fn audit_tokens(journal: &Journal, open: &mut [Option<(&Case, usize)>]) {
    for (slot, (case, seen)) in open.iter_mut().enumerate().filter_map(|(slot, open)| Some((slot, open.as_mut()?))) {
        let (progress, start) = (journal.progress(slot).unwrap_or_default(), case.prompt.len());
        let (tokens, (expected, end)) =
            (journal.tokens(slot, start..start + progress.generated).unwrap(), &case.expected);
        assert!(expected.starts_with(&tokens) && tokens.len() >= *seen, "slot {slot} has a wrong token");
        assert!(
            progress.end.is_none() || (&tokens, progress.end) == (expected, Some(*end)),
            "slot {slot} ends wrongly"
        );
        for index in (*seen..tokens.len()).filter(|_| case.request.logprobs.is_some()) {
            assert_eq!(
                journal.logprobs(slot, journal.prompt_len(slot) + index, 0).unwrap(),
                [(tokens[index], -(tokens[index] as f32))]
            );
        }
        assert!(
            case.request.grammar.is_none()
                || (1..).zip(&tokens).all(|(at, &token)| token % 2 == at % 2 || token == END_TOKEN)
        );
        for position in (1..start).filter(|_| case.request.scores_prompt && *seen == 0 && !tokens.is_empty()) {
            let expected = (case.prompt[position], score(journal.dims().paging, &case.prompt[..position]));
            assert_eq!(journal.logprobs(slot, position, 0).unwrap(), [expected]);
        }
        *seen = tokens.len();
    }
}

/// A failure names its seed. Returns `false` if only one was asked for, which proves nothing in general.
pub fn for_each_seed(count: u64, mut test: impl FnMut(u64)) -> bool {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect("it must be a number"));
    let count = count * setting("SIM_SEEDS").unwrap_or(SEED_FACTOR.get());
    let seeds = setting("SIM_SEED").map_or(0..count, |seed| seed..seed + 1);
    for seed in seeds {
        assert!(catch_unwind(AssertUnwindSafe(|| test(seed))).is_ok(), "replay this with SIM_SEED={seed}");
    }
    setting("SIM_SEED").is_none()
}

#[test]
#[ignore = "a soak"]
fn soak_three_times_the_seeds() {
    SEED_FACTOR.set(3);
    a_kill_after_any_one_write_changes_nothing();
    a_kill_after_any_one_write_changes_nothing_with_windows();
    a_kill_after_any_one_write_changes_nothing_with_state();
    preparing_steps_ahead_changes_no_batch();
    replies_are_unchanged_by_neighbours_preemption_hang_ups_kills_faults_and_poison();
    so_are_replies_with_windows_and_with_state();
    fairness::saturating_tenants_get_tokens_by_weight_whatever_binds_and_however_often_executors_die();
    headroom::a_quiet_stream_has_a_token_in_every_step_and_none_is_long_whatever_another_tenant_asks();
    scenarios::a_damaged_slot_fails_alone_or_is_computed_again_but_never_gives_a_wrong_token();
}

#[test]
fn a_kill_after_any_one_write_changes_nothing() {
    kill_after_each_write(Paging::PLAIN, MODEL, 0..2);
}

#[test]
fn a_kill_after_any_one_write_changes_nothing_with_windows() {
    kill_after_each_write(WINDOWS, MODEL_WITH_STATE, 0..1);
}

#[test]
fn a_kill_after_any_one_write_changes_nothing_with_state() {
    kill_after_each_write(STATE, HEAD, 1..2);
}

/// The first story from `seed` on, for the same kind of device, that has preemptions, cache hits, accepted drafts, runs
/// of the draft program and plans made ahead. So a few are enough. Returns its seed, its cases and its writes.
fn eventful_story(seed: u64, calm: FaultPlan) -> (u64, Vec<Case>, usize) {
    let try_seed = |seed: u64| {
        PLANS_ADOPTED.set(0);
        let cases = cases(calm.paging, seed, 30, false);
        let Totals { writes, preemptions, cache_hits, accepted_draft_tokens, draft_runs, .. } =
            play(seed, &cases, calm);
        let events =
            [preemptions as usize, cache_hits, accepted_draft_tokens as usize, draft_runs, PLANS_ADOPTED.get()];
        (!events.contains(&0)).then_some((seed, cases, writes))
    };
    (seed * 20_001..).step_by(2).take(10_000).find_map(try_seed).expect("some story has them all")
}

/// Odd `seeds` are those of a GPU.
fn kill_after_each_write(paging: Paging, draft: DraftShape, seeds: std::ops::Range<u64>) {
    let calm = FaultPlan { paging, draft: Some(draft), steps: 60, ..FaultPlan::default() };
    let (count, mut kills) = (seeds.end - seeds.start, 0);
    let has_run_all = for_each_seed(count, |seed| {
        let (seed, cases, writes) = eventful_story(seeds.start + seed, calm);
        (0..writes).for_each(|write| _ = play(seed, &cases, FaultPlan { kill_after_writes: Some(write), ..calm }));
        kills += writes;
    });
    println!("{kills} kills");
    assert!(!has_run_all || kills > 5000 * count as usize / 6, "{kills} kills prove too little");
}

/// Half of the seeds have one.
fn draft_of(seed: u64) -> Option<DraftShape> {
    [MODEL, HEAD, MODEL_WITH_STATE].get(seed.wrapping_mul(0x9e37_79b9) as usize / 256 % 6).copied()
}

#[test]
fn preparing_steps_ahead_changes_no_batch() {
    PLANS_ADOPTED.set(0);
    let has_run_all = for_each_seed(34, |seed| {
        let paging = [Paging::PLAIN, WINDOWS, STATE][seed as usize / 6 % 3];
        let (cases, calm) = (
            cases(paging, seed, CONTEXT, false),
            FaultPlan { paging, draft: draft_of(seed), steps: 300, ..FaultPlan::default() },
        );
        let [serial, ahead] =
            [true, false].map(|is_serial| play(seed, &cases, FaultPlan { is_serial, ..calm }).batches);
        assert!(serial == ahead, "the batches differ");
    });
    assert!(!has_run_all || PLANS_ADOPTED.get() > 340, "{} plans prove too little", PLANS_ADOPTED.get());
}

fn random_faults(paging: Paging, seed: u64, sabotage: Option<Sabotage>) -> Totals {
    let faults =
        FaultPlan { paging, draft: draft_of(seed), steps: 600, is_random: true, sabotage, ..FaultPlan::default() };
    play(seed, &cases(paging, seed, CONTEXT, true), faults)
}

#[test]
fn replies_are_unchanged_by_neighbours_preemption_hang_ups_kills_faults_and_poison() {
    survive_random_faults(Paging::PLAIN, 100, 33);
}

#[test]
fn so_are_replies_with_windows_and_with_state() {
    for paging in [WINDOWS, ONLY_WINDOWS, STATE, WINDOWS_AND_STATE] {
        survive_random_faults(paging, 16, 1);
    }
}

#[test]
fn so_are_replies_of_low_priority_and_replies_with_limits_on_their_tokens() {
    for_each_seed(60, |seed| {
        let paging = [Paging::PLAIN, WINDOWS, STATE][seed as usize / 6 % 3];
        let mut cases = cases(paging, seed, CONTEXT, true);
        for (index, Case { request, prompt, expected }) in cases.iter_mut().enumerate() {
            (request.is_low_priority, request.min_tokens) = (index % 4 != 3, index);
            request.allowed_mask.extend((index % 5 == 4).then_some(0b111));
            *expected = undisturbed_with(paging, request, prompt);
            assert!(expected.0.iter().take(index).all(|&token| token != END_TOKEN));
            assert!(request.allowed_mask.is_empty() || expected.0.iter().all(|&token| token < 3));
        }
        play(seed, &cases, FaultPlan { paging, steps: 600, is_random: true, ..FaultPlan::default() });
    });
}

/// Each kind of event must happen more than `least` times.
fn survive_random_faults(paging: Paging, seeds: u64, least: usize) {
    let mut sums = [0; 7];
    let has_run_all = for_each_seed(seeds, |seed| {
        let Totals { answers, failures, deaths, preemptions, cache_hits, accepted_draft_tokens, draft_runs, .. } =
            random_faults(paging, seed, None);
        let counts =
            [answers, failures, deaths, preemptions as usize, cache_hits, accepted_draft_tokens as usize, draft_runs];
        sums.iter_mut().zip(counts).for_each(|(sum, more)| *sum += more);
    });
    println!("{sums:?} answers, failures, deaths, preemptions, cache hits, accepted drafts and draft runs");
    assert!(
        !has_run_all || sums[0] > least * 5 && sums.iter().all(|&sum| sum > least),
        "{sums:?} prove too little of {paging:?}"
    );
}

#[test]
fn a_broken_recovery_is_caught() {
    use Sabotage::*;
    let sabotages: [(_, &[_]); 3] = [
        (Paging::PLAIN, &[TrustsPagesAfterAFault, IgnoresInFlightWork, IgnoresChecksums]),
        (WINDOWS, &[IgnoresInFlightWork, IgnoresChecksums, FreesWindowsEarly]),
        (STATE, &[IgnoresStateChecksums, OverwritesState, SavesOnlyLastState]),
    ];
    for (paging, sabotages) in sabotages {
        for &sabotage in sabotages {
            let is_caught = |seed| {
                let outcome = catch_unwind(|| random_faults(paging, seed, Some(sabotage)));
                outcome.inspect_err(|_| KILL_AFTER_WRITES.set(None)).is_err()
            };
            assert!((0..40).any(is_caught), "{sabotage:?} goes unnoticed with {paging:?}");
        }
    }
}
