use standfast_sampling::{LogitAdjustment, Noise, SamplingParams};

use crate::Program;

/// One forward pass. Its rows are the tokens of its spans, in order.
#[derive(Debug, Default)]
pub struct Batch<'a> {
    pub spans: Vec<Span<'a>>,
    /// In rising order of row, at most one for each.
    pub outputs: Vec<Output>,
}

impl Batch<'_> {
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }
}

/// The most that any batch will hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub rows: usize,
    /// Spans, and also outputs.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// In one draw.
    pub adjustments: usize,
}

impl Capacity {
    pub fn new(
        program: &Program,
        (sequences, prompt_chunk): (usize, usize),
        context: usize,
        biases_max: usize,
    ) -> Self {
        if !program.is_causal {
            // An encoder cannot cut a sequence into spans.
            return Self { rows: prompt_chunk.max(context), sequences, context, adjustments: 0 };
        }
        // A draw adjusts each token of its sequence once, and then up to `biases_max` more.
        let adjustments = context.min(program.result_width()) + biases_max;
        Self { rows: sequences + prompt_chunk, sequences, context, adjustments }
    }
}

/// Consecutive tokens of one sequence, whose earlier positions are in its KV pages already.
#[derive(Debug, Default)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token.
    pub start: usize,
    /// The sequence's page table: for each run of positions, its page in each of the [`crate::PageGroups`]. No two spans
    /// write to the same page. One that lies wholly before the first token's window is not read, and may be
    /// [`crate::NO_PAGE`].
    pub pages: &'a [u32],
    /// Empty unless the program has recurrent state.
    pub state: StateSlots<'a>,
}

/// Where a span's recurrent state comes from and goes to. A slot is [`crate::Target::state_pages`] pages of the KV pool.
#[derive(Debug, Default)]
pub struct StateSlots<'a> {
    /// The state before the first token, which is only read. Empty at position 0, where the state is zero.
    pub from: &'a [u32],
    /// In rising order, and at most one for each token. No span of the batch reads these slots.
    pub saves: Vec<StateSave<'a>>,
}

#[derive(Debug)]
pub struct StateSave<'a> {
    /// The state after this many of the span's tokens, at least one, is written to `to`.
    pub after: usize,
    pub to: &'a [u32],
}

/// Asks for the token that follows a row.
#[derive(Clone, Debug)]
pub struct Output {
    pub row: usize,
    pub pick: Pick,
    /// Asks for the token's log-probability, and for this many of the likeliest tokens with theirs.
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Pick {
    Sample(SamplingInput),
    /// The next token is known, and only its log-probability is wanted.
    Given(u32),
}

/// How to sample. The steps apply in the order of the fields.
#[derive(Clone, Debug)]
pub struct SamplingInput {
    pub adjustments: Vec<LogitAdjustment>,
    /// One bit for each token, lowest first; a clear bit forbids it.
    pub allowed: Option<Vec<u32>>,
    /// A device ignores the penalties here, since `adjustments` has them.
    pub params: SamplingParams,
    pub noise: Noise,
}

impl SamplingInput {
    pub const GREEDY: Self =
        Self { adjustments: Vec::new(), allowed: None, params: SamplingParams::GREEDY, noise: Noise { key: 0 } };
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    /// If asked for: the chosen token, then the likeliest ones. They are the model's own, before any adjustment.
    pub logprobs: Vec<(u32, f32)>,
}
