//! Speculation with a draft model or a prediction head.

use super::draft_program::{HEAD, MODEL, MODEL_WITH_STATE, now};
use super::*;

const PROMPT: [u32; 5] = [1, 2, 3, 4, 5];
const TOKENS: usize = 150;

/// A sampled text does not repeat itself, so all of its drafts are the draft program's.
fn story(seed: usize, tokens: usize) -> Request {
    Request { seed: seed as u64, ..request("a", tokens) }
}

fn drafting<'a>(memory: &'a Memory, mut draft: DraftProgram, streams: usize, prompt: &[u32]) -> Sim<'a> {
    for slot in 0..streams {
        let request = story(slot, TOKENS.min(CONTEXT - prompt.len()));
        draft.learn(request.seed, prompt, &undisturbed(&request, prompt).0);
        memory.journal.submit(slot, &request, prompt);
    }
    let sim = Sim { speculates: true, ..Sim::new(memory, 64, 200) };
    sim.hardware.borrow_mut().draft = Some(draft);
    sim
}

fn runs(sim: &Sim<'_>) -> Vec<usize> {
    sim.hardware.borrow().draft.as_ref().unwrap().runs.clone()
}

/// How many times as fast the replies come as without drafts, and the draft program's runs.
fn speed_up(draft: DraftProgram, streams: usize) -> (f64, usize) {
    let memory = memory(5 * SLOTS);
    let mut sim = drafting(&memory, draft, streams, &PROMPT);
    let start = now();
    sim.run_until_idle();
    let elapsed_ms = (now() - start).as_secs_f64() * 1000.0;
    (0..streams).for_each(|slot| assert_eq!(sim.reply(slot), Some(undisturbed(&story(slot, TOKENS), &PROMPT))));
    ((TOKENS * (STEP_MS + streams)) as f64 / elapsed_ms, runs(&sim).len())
}

#[test]
fn each_kind_of_draft_program_speeds_up_the_same_sampled_text() {
    for (shape, streams) in [MODEL, MODEL_WITH_STATE, HEAD].into_iter().flat_map(|shape| [(shape, 1), (shape, 3)]) {
        let (ratio, _) = speed_up(DraftProgram::new(shape), streams);
        // Without page ends and fresh starts, they would be 2.4 and 1.9.
        assert!(ratio > if streams == 1 { 1.9 } else { 1.5 }, "{ratio} for {streams} streams and {shape:?}");
    }
}

#[test]
fn one_that_is_wrong_or_slow_is_soon_left_out() {
    for (wrong_percent, run_ms) in [(100, 1.0), (20, 20.0)] {
        let mut draft = DraftProgram::new(MODEL);
        (draft.wrong_percent, draft.run_ms) = (wrong_percent, run_ms);
        let (ratio, runs) = speed_up(draft, 1);
        assert!(ratio > 0.93 && (1..TOKENS / 2).contains(&runs), "{ratio} in {runs} runs");
    }
}

#[test]
fn a_fuller_step_has_no_runs() {
    assert_eq!(speed_up(DraftProgram::new(MODEL), MODEL.streams + 1).1, 0);
}

#[test]
fn a_successor_gives_a_token_first_and_then_catches_up_in_short_runs() {
    let memory @ Memory { journal, .. } = &memory(5);
    let mut sim = drafting(memory, DraftProgram::new(MODEL), 1, &Vec::from_iter(1..70));
    (0..6).for_each(|_| _ = sim.step());
    sim.engine = None;
    let (before, generated) = (runs(&sim).len(), journal.progress(0).unwrap().generated);
    sim.step();
    assert_eq!((runs(&sim).len(), journal.progress(0).unwrap().generated), (before, generated + 1));
    sim.step();
    assert_eq!((runs(&sim).len(), journal.progress(0).unwrap().generated), (before + 1, generated + 2));
    let accepted = journal.counters().accepted_draft_tokens.load(Relaxed);
    sim.run_until_idle();
    assert!(journal.counters().accepted_draft_tokens.load(Relaxed) > accepted + 30);
}

#[test]
fn a_request_that_crashes_the_draft_program_goes_on_without_it() {
    let (memory, mut draft) = (memory(5), DraftProgram::new(MODEL));
    draft.crashes = true;
    let mut sim = drafting(&memory, draft, 1, &PROMPT);
    sim.run_until_idle();
    assert_eq!((sim.reply(0), sim.deaths.len()), (Some(undisturbed(&story(0, TOKENS), &PROMPT)), 1));
}
