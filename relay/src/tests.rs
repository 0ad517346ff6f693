//! The real dispatcher and journals, between simulated nodes.

use std::cell::RefCell;
use std::time::Duration;

use standfast_control::{Fingerprint, Limits, ModelFacts, NodeToken, Offer, RelayCommand};
use standfast_journal::{
    Assignment, EndReason, Journal, JournalDims, Paging, Progress, Request, ResultBatch, Rows, SlotRef, Writer,
};

use crate::dispatcher::{AttemptId, Dispatcher, Event, LOSSES_MAX, Outcome, Transport};
use crate::routing::{Discovery, Node};

const VOCABULARY: usize = 1000;
const NUMERICS: [&str; 4] = ["a", "a", "b", "b"];

/// A node's work on one assignment. It goes on when the front has hung up, as it would behind a partition.
struct Work {
    attempt_id: AttemptId,
    journal: Journal,
    slot_ref: SlotRef,
    rows: Rows,
    sent: usize,
}

#[derive(Default)]
struct Nodes {
    vector_len: usize,
    works: RefCell<Vec<Work>>,
}

impl Transport for &Nodes {
    type Handle = ();

    fn send(&self, node: &Node, assignment: Assignment, attempt_id: AttemptId) {
        assert_eq!(assignment.numerics, NUMERICS[usize::from(node.address.port())]);
        let (journal, slot_ref) =
            compute(self.vector_len, &assignment.numerics, &assignment.request, &assignment.tokens);
        let rows = journal.rows(0, &assignment.request, VOCABULARY);
        self.works.borrow_mut().push(Work { attempt_id, journal, slot_ref, rows, sent: 0 });
    }
}

impl Work {
    /// With up to `more` further results.
    fn result_batch(&mut self, more: usize) -> ResultBatch {
        let whole = self.journal.progress(self.slot_ref.slot).unwrap();
        let generated = (self.rows.first + self.sent).saturating_sub(self.rows.origin) + more;
        let progress = if generated < whole.generated { Progress { generated, end: None, ..whole } } else { whole };
        let result_batch = self.journal.result_batch(0, self.rows, progress, self.sent).unwrap();
        self.sent += result_batch.rows.len();
        result_batch
    }
}

fn submitted(vector_len: usize, request: &Request, tokens: &[u32]) -> (Journal, SlotRef) {
    let journal = Journal::create(JournalDims {
        slots: 1,
        context: 1024,
        pages: 1,
        page_tokens: 32,
        paging: Paging::PLAIN,
        vector_len,
    })
    .unwrap();
    let slot_ref = journal.submit(0, request, tokens);
    (journal, slot_ref)
}

/// Each result depends on the numerics, on all the tokens before it, and on where the reply has begun.
fn compute(vector_len: usize, numerics: &str, request: &Request, tokens: &[u32]) -> (Journal, SlotRef) {
    let (journal, slot_ref) = submitted(vector_len, request, tokens);
    let (mut writer, rows) = (Writer::take_over(&journal), journal.rows(0, request, VOCABULARY));
    let mix =
        |tokens: &[u32]| tokens.iter().fold(u32::from(numerics.as_bytes()[0]), |sum, token| (sum * 31 + token) % 997);
    let (reply_start, mut tokens) = ((tokens.len() - request.replied_tokens) as u32, tokens.to_vec());
    for row in rows.first..rows.end {
        let token = match request.inputs.get(row) {
            Some(&len) => mix(&Vec::from_iter(tokens.drain(..len))),
            None => mix(&[&tokens[..row], &[reply_start]].concat()),
        };
        tokens.extend((vector_len == 0 && row >= rows.origin).then_some(token));
        writer.append_row(slot_ref, rows, row, &(token, vec![token.into(); rows.words]));
    }
    let end = Some(if vector_len > 0 { EndReason::Stop } else { EndReason::Length });
    writer.stage(slot_ref, Progress { generated: rows.end - rows.origin, end, ..Progress::default() });
    writer.commit().unwrap();
    (journal, slot_ref)
}

fn results(journal: &Journal, request: &Request) -> Vec<(u32, Vec<u64>)> {
    let (rows, progress, mut all) = (journal.rows(0, request, VOCABULARY), journal.progress(0).unwrap(), Vec::new());
    loop {
        let result_batch = journal.result_batch(0, rows, progress, all.len()).unwrap();
        all.extend(result_batch.rows);
        if result_batch.end.is_some() {
            return all;
        }
    }
}

fn command() -> RelayCommand {
    let facts = ModelFacts {
        weight_bytes: 0,
        vocabulary: VOCABULARY,
        vector_len: 0,
        context_max: 1024,
        page_tokens: 32,
        page_bytes: 0,
        paging: Paging::PLAIN,
        batch: Default::default(),
        tested_gpus: Default::default(),
        has_chat_template: false,
        fingerprint: Fingerprint::default(),
    };
    RelayCommand { model: "m".into(), facts, nodes: Vec::new(), token: NodeToken([0; 32]), limits: Limits::default() }
}

/// The first `count` nodes answer, and the dispatcher acts.
fn turn(dispatcher: &mut Dispatcher<'_, &Nodes>, count: u16, now: &mut Duration) {
    let node = |number| Node { address: ([127, 0, 0, 1], number).into(), name: "http://workers:1".into() };
    dispatcher.handle(Event::Discovered(Discovery::Members((0..count).map(node).collect(), Some(Vec::new()))), *now);
    for (number, numerics) in (0..count).zip(NUMERICS) {
        let offer = Offer { numerics: numerics.into(), running_max: 8, ..Offer::default() };
        dispatcher.handle(Event::Discovered(Discovery::Probe(node(number), *now, Ok(offer))), *now);
    }
    *now += Duration::from_secs(5);
    dispatcher.step(*now, || ()).unwrap();
}

#[test]
fn through_losses_late_result_batches_and_takeovers_a_reply_is_that_of_one_numerics() {
    let (command, mut failovers) = (command(), 0);
    let plain = Request { max_tokens: 40, ..Request::default() };
    // Its prompt's scores take several result batches.
    let scored = Request { logprobs: Some(20), scores_prompt: true, ..plain.clone() };
    let cases = [(0, plain), (0, scored), (5, Request { inputs: vec![30; 30], max_tokens: 0, ..Request::default() })];
    for (seed, (vector_len, request)) in (0..60).zip(cases.iter().cycle()) {
        let (mut rng, mut now, prompt) = (fastrand::Rng::with_seed(seed), Duration::ZERO, Vec::from_iter(0..900));
        let (journal, _) = submitted(*vector_len, request, &prompt);
        let nodes = Nodes { vector_len: *vector_len, ..Nodes::default() };
        let mut dispatcher = Dispatcher::take_over(&journal, &command, &nodes);
        while journal.is_live(0) {
            let mut works = nodes.works.borrow_mut();
            let (count, is_late) = (works.len(), rng.u8(..4) == 0);
            if let Some(work) = works.get_mut(if is_late { rng.usize(..=count) } else { count.wrapping_sub(1) }) {
                let outcome = match rng.u8(..12) {
                    0 => Outcome::Lost("it has died".into()),
                    1 => Outcome::Declined,
                    _ => Outcome::ResultBatch(work.result_batch(rng.usize(..4))),
                };
                dispatcher.handle(Event::Outcome(work.attempt_id, outcome), now);
            }
            if rng.u8(..15) == 0 {
                works.clear();
                dispatcher = Dispatcher::take_over(&journal, &command, &nodes);
            }
            drop(works);
            turn(&mut dispatcher, 4, &mut now);
        }
        let undisturbed = ["a", "b"].map(|id| results(&compute(*vector_len, id, request, &prompt).0, request));
        assert!(undisturbed.contains(&results(&journal, request)), "seed {seed}");
        failovers += journal.counters().failovers.load(std::sync::atomic::Ordering::Relaxed);
    }
    assert!(failovers > 60);
}

#[test]
fn an_invalid_result_is_never_committed_and_a_request_that_keeps_losing_nodes_fails() {
    let (command, nodes, mut now) = (command(), Nodes::default(), Duration::ZERO);
    let (journal, _) = submitted(0, &Request { max_tokens: 3, ..Request::default() }, &[1]);
    let mut dispatcher = Dispatcher::take_over(&journal, &command, &nodes);
    let result_batch = |sent, rows: &[(u32, &[u64])], end| ResultBatch {
        sent,
        rows: rows.iter().map(|&(token, words)| (token, words.into())).collect(),
        reused: Some(0),
        end,
        is_declined: false,
    };
    let good: (u32, &[u64]) = (1, &[]);
    let nonsense: [_; LOSSES_MAX as usize] = [
        result_batch(1, &[good], None),
        result_batch(0, &[good, (VOCABULARY as u32, &[])], None),
        result_batch(0, &[(1, &[7])], None),
        result_batch(0, &[good; 3], None),
        result_batch(0, &[good; 4], Some(EndReason::Stop)),
        result_batch(0, &[good], Some(EndReason::Length)),
        result_batch(0, &[], Some(EndReason::Stop)),
        result_batch(0, &[good], Some(EndReason::Closed)),
    ];
    for result_batch in nonsense {
        turn(&mut dispatcher, 1, &mut now);
        assert_eq!(journal.progress(0), None);
        let attempt_id = nodes.works.borrow_mut().pop().unwrap().attempt_id;
        dispatcher.handle(Event::Outcome(attempt_id, Outcome::ResultBatch(result_batch)), now);
    }
    turn(&mut dispatcher, 1, &mut now);
    assert_eq!(journal.progress(0), Some(Progress { end: Some(EndReason::Failed), ..Progress::default() }));
}
