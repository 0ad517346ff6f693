//! A draft program that knows the right tokens by their noise, and checks that its pages hold the text before them.

use std::cell::Cell;
use std::collections::HashMap;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::time::Duration;

use standfast_device::{Batch, DraftShape, Drafted, Noise, PAGE_TOKENS, Pick, SampledToken, Span};

use super::hardware::{Death, POISON, VOCABULARY, after_write};
use super::model::{cells_of, next_state};

thread_local! {
    /// Only the devices' work takes time.
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub fn now() -> Duration {
    NOW.get()
}

pub fn pass_time(ms: f64) {
    NOW.set(NOW.get() + Duration::from_secs_f64(ms / 1000.0));
}

/// Small, so that streams run out and start afresh.
pub const MODEL: DraftShape = DraftShape {
    streams: 4,
    context: 2 * PAGE_TOKENS,
    depth: 4,
    rows: 24,
    page_groups: 1,
    state_pages: 0,
    vocabulary: VOCABULARY,
    hidden_width: 0,
};
pub const MODEL_WITH_STATE: DraftShape = DraftShape { state_pages: 1, ..MODEL };
/// A hidden state is its row's token. The head's own are negative.
pub const HEAD: DraftShape = DraftShape { hidden_width: 1, ..MODEL };

pub struct DraftProgram {
    pub shape: DraftShape,
    /// Of its guesses.
    pub wrong_percent: u64,
    pub run_ms: f64,
    pub crashes: bool,
    /// The rows of each run.
    pub runs: Vec<usize>,
    /// By the key of a draw's noise: a prompt with its reply, and the draw's position.
    draws: HashMap<u64, (Rc<[u32]>, usize)>,
    /// A token or a state, and a hidden state.
    cells: Vec<(u32, f32)>,
}

impl DraftProgram {
    pub fn new(shape: DraftShape) -> Self {
        let cells = vec![(0, 0.0); shape.streams * shape.stream_pages() * PAGE_TOKENS];
        Self { shape, wrong_percent: 20, run_ms: 1.0, crashes: false, runs: Vec::new(), draws: HashMap::new(), cells }
    }

    pub fn learn(&mut self, seed: u64, prompt: &[u32], reply: &[u32]) {
        let text: Rc<[u32]> = [prompt, reply].concat().into();
        self.draws.extend((prompt.len()..text.len()).map(|at| (Noise::new(seed, at).key, (Rc::clone(&text), at))));
    }

    /// Its pages die with their process.
    pub fn lose_pages(&mut self) {
        self.cells.fill((POISON, f32::NAN));
    }

    pub fn run(&mut self, batch: &Batch<'_>, mut hidden_states: &[f32]) -> Drafted {
        assert!(batch.rows() <= self.shape.rows && hidden_states.len() == batch.rows() * self.shape.hidden_width);
        if self.crashes {
            resume_unwind(Box::new(Death::Crashed));
        }
        self.runs.push(batch.rows());
        pass_time(self.run_ms * (1.0 + batch.rows() as f64 / 8.0));
        let (mut drafted, mut rows) = (Drafted { sampled: Vec::new(), hidden_states: Vec::new() }, 0);
        for span in &batch.spans {
            let context = self.store(span, &mut hidden_states);
            rows += span.tokens.len();
            if let Some(output) = batch.outputs.iter().find(|output| output.row + 1 == rows) {
                let Pick::Sample(input) = &output.pick else { panic!("a draft token is drawn") };
                let token = self.guess(input.noise, &context);
                drafted.sampled.push(Some(SampledToken { token, logprobs: vec![(token, -0.5)] }));
                let hidden_state = -(context[context.len() - 1].0 as f32);
                drafted.hidden_states.extend((self.shape.hidden_width > 0).then_some(hidden_state));
            }
        }
        after_write();
        drafted
    }

    /// Returns all of the span's positions.
    fn store(&mut self, span: &Span<'_>, hidden_states: &mut &[f32]) -> Vec<(u32, f32)> {
        let cells: Vec<_> = cells_of(span.pages).take(span.start + span.tokens.len()).collect();
        assert_eq!(cells.len(), span.start + span.tokens.len(), "it has outgrown its pages");
        for (&cell, &token) in cells[span.start..].iter().zip(span.tokens) {
            self.cells[cell] = (token, hidden_states.split_off_first().copied().unwrap_or(0.0));
        }
        let context: Vec<_> = cells.into_iter().map(|cell| self.cells[cell]).collect();
        let state_after = |len: usize| context[..len].iter().map(|&(token, _)| token).fold(0, next_state);
        if self.shape.state_pages > 0 {
            let from = cells_of(span.state.from).next().map(|cell| self.cells[cell].0);
            assert_eq!(from, (span.start > 0).then(|| state_after(span.start)), "it reads a wrong state");
            for save in &span.state.saves {
                assert_ne!(save.to, span.state.from);
                self.cells[save.to[0] as usize * PAGE_TOKENS].0 = state_after(span.start + save.after);
            }
        }
        context
    }

    fn guess(&self, noise: Noise, context: &[(u32, f32)]) -> u32 {
        let is_head = self.shape.hidden_width > 0;
        assert!(!is_head || context.windows(2).all(|pair| pair[1].1.abs() == pair[0].0 as f32), "a wrong hidden state");
        let Some((text, position)) = self.draws.get(&noise.key) else { return 1 };
        // The last ones may be this step's draft.
        for (index, &(token, hidden_state)) in context.iter().enumerate().rev().skip(self.shape.depth - 1) {
            let at = if index == 0 && !is_head { 0 } else { position - context.len() + index };
            assert!(token == text[at] && (!is_head || hidden_state == text[at - 1] as f32), "it sees a wrong text");
        }
        (text[*position] + u32::from(noise.key % 100 < self.wrong_percent)) % POISON
    }
}
