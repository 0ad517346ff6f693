//! A batch, in the words that `step.cuh` declares, and the kernels' answer to it.

use bytemuck::{Pod, Zeroable};

use super::layout::Shape;
use super::query_tiles::{self, Budget, QueryTile};
use crate::{Batch, Capacity, Output, PAGE_TOKENS, Pick, SampledToken, SamplingInput, SamplingParams};

pub const NONE: u32 = u32::MAX;
const TOP_LOGPROBS_MAX: usize = 20;

const HEADER_WORDS: usize = 8;
const ROW_WORDS: usize = 4;
const TILE_WORDS: usize = size_of::<QueryTile>() / size_of::<u32>();
const OUTPUT_WORDS: usize = size_of::<OutputRecord>() / size_of::<u32>();
const ADJUSTMENT_WORDS: usize = 3;

/// How much there is to launch. Blocks beyond a step's own extent find nothing to do.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    /// Before and after the rows without an output are dropped.
    pub rows: [u32; 2],
    /// Short tiles of queries, and tall ones.
    pub tiles: [u32; 2],
}

impl Extent {
    /// Covers any step with up to `rows` rows and no tall tile.
    pub fn covering(rows: usize) -> Self {
        Self { rows: [rows as u32; 2], tiles: [u32::MAX, 0] }
    }
}

pub fn words_max(capacity: &Capacity, shape: &Shape, vocabulary: usize) -> usize {
    let tiles = query_tiles::count_max(capacity, shape);
    let of_sequence = capacity.context.div_ceil(PAGE_TOKENS)
        + OUTPUT_WORDS
        + capacity.adjustments * ADJUSTMENT_WORDS
        + vocabulary.div_ceil(32);
    HEADER_WORDS + capacity.rows * ROW_WORDS + tiles * TILE_WORDS + capacity.sequences * of_sequence
}

pub fn encode(batch: &Batch<'_>, shape: &Shape, vocabulary: usize, budget: Budget, words: &mut Vec<u32>) -> Extent {
    words.clear();
    words.resize(HEADER_WORDS, 0);
    let mut rows = Vec::new();
    for span in &batch.spans {
        let end = span.start + span.tokens.len();
        let pages_at = append(words, &span.pages[..end.div_ceil(PAGE_TOKENS)]);
        let row =
            |(position, &token)| [token, position, pages_at, if shape.is_causal { position + 1 } else { end as u32 }];
        rows.extend((span.start as u32..).zip(span.tokens).map(row));
    }
    let tiles = query_tiles::plan(batch, shape, budget);
    let outputs: Vec<_> = batch.outputs.iter().map(|output| encode_output(output, vocabulary, words)).collect();
    let extent = Extent {
        rows: [rows.len() as u32, outputs.len() as u32],
        tiles: tiles.each_ref().map(|tiles| tiles.len() as u32),
    };
    let tiles_at = tiles.map(|tiles| append(words, bytemuck::cast_slice(&tiles)));
    let places = [rows.as_flattened(), bytemuck::cast_slice(&outputs)].map(|table| append(words, table));
    words[..HEADER_WORDS].copy_from_slice([extent.rows, extent.tiles, tiles_at, places].as_flattened());
    extent
}

/// `Output` in `step.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OutputRecord {
    row: u32,
    given: u32,
    logprobs: u32,
    allowed_at: u32,
    adjustments_at: u32,
    adjustment_count: u32,
    uniform: u32,
    params: SamplingParams,
}

fn encode_output(output: &Output, vocabulary: usize, words: &mut Vec<u32>) -> OutputRecord {
    let (given, input) = match &output.pick {
        Pick::Sample(input) => (NONE, input),
        Pick::Given(token) => (*token, &SamplingInput::GREEDY),
    };
    let allowed_at = input.allowed.as_ref().map_or(NONE, |allowed| {
        let at = append(words, allowed);
        words.resize(at as usize + vocabulary.div_ceil(32), 0);
        at
    });
    let adjustments = input.adjustments.iter().map(|a| [a.token, a.penalty.to_bits(), a.bias.to_bits()]);
    let mut adjustments: Vec<_> = adjustments.collect();
    adjustments.sort_by_key(|&[token, ..]| token);
    OutputRecord {
        row: output.row as u32,
        given,
        logprobs: output.logprobs.map_or(NONE, |count| alternatives(count, vocabulary) as u32),
        allowed_at,
        adjustments_at: append(words, adjustments.as_flattened()),
        adjustment_count: adjustments.len() as u32,
        uniform: (input.uniform * 2f64.powi(32)) as u32,
        params: input.params,
    }
}

fn append(words: &mut Vec<u32>, more: &[u32]) -> u32 {
    words.extend_from_slice(more);
    (words.len() - more.len()) as u32
}

fn alternatives(asked: usize, vocabulary: usize) -> usize {
    asked.min(vocabulary).min(TOP_LOGPROBS_MAX)
}

/// Tokens and the bits of their log-probabilities: the chosen one, then the likeliest ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Choice([[u32; 2]; 1 + TOP_LOGPROBS_MAX]);

impl Choice {
    pub fn decode(&self, output: &Output, vocabulary: usize) -> Option<SampledToken> {
        let count = output.logprobs.map_or(0, |count| 1 + alternatives(count, vocabulary));
        let logprobs = self.0[..count].iter().map(|&[token, bits]| (token, f32::from_bits(bits))).collect();
        Some(SampledToken { token: self.0[0][0], logprobs }).filter(|sampled| (sampled.token as usize) < vocabulary)
    }
}
