//! A batch, in the words that `step.cuh` declares, and the kernels' answer to it.

use bytemuck::{Pod, Zeroable};

use super::page_layout;
use super::query_tiles::{self, QueryTile, Shape};
use crate::{
    Attention, Batch, Capacity, Op, Output, PAGE_TOKENS, PageGroups, Pick, Program, SampledToken, SamplingInput,
    SamplingParams,
};

pub const NONE: u32 = u32::MAX;
const TOP_LOGPROBS_MAX: usize = 20;

const HEADER_WORDS: usize = 10;
const SHAPE_WORDS: usize = 4;
const ROW_WORDS: usize = 4;
const TILE_WORDS: usize = size_of::<QueryTile>() / size_of::<u32>();
const OUTPUT_WORDS: usize = size_of::<OutputRecord>() / size_of::<u32>();
const ADJUSTMENT_WORDS: usize = 3;
const STATE_SPAN_WORDS: usize = 4;
const STATE_ROW_WORDS: usize = 3;
const SAVE_WORDS: usize = 2;

const _: () = assert!(size_of::<SamplingParams>() == 28, "step.cuh declares the same fields");

/// How much there is to launch. Blocks beyond a step's own extent find nothing to do.
pub struct Extent {
    /// Before and after the rows without an output are dropped.
    pub rows: [u32; 2],
    pub spans: u32,
    /// For each shape of attention: short tiles of queries, and tall ones.
    pub tiles: Vec<[u32; 2]>,
}

/// What the steps of one program have in common.
pub struct StepLayout {
    pub shapes: Vec<Shape>,
    pub words_max: usize,
    /// Each page group's.
    windows: Vec<Option<usize>>,
    is_causal: bool,
    state_pages: usize,
    vocabulary: usize,
}

impl StepLayout {
    pub fn new(program: &Program, capacity: &Capacity) -> Self {
        let mut shapes = Vec::new();
        for op in &program.ops {
            let Op::Attend { attention, .. } = op else { continue };
            let shape = Shape::new(attention.heads, program.kv_layers[attention.kv_layer], program.is_causal, capacity);
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        let (windows, state_pages) = (PageGroups::new(&program.kv_layers).windows, page_layout::state_pages(program));
        let vocabulary = program.result_width();
        let of_shape = |shape: &Shape| SHAPE_WORDS + query_tiles::count_max(capacity, shape) * TILE_WORDS;
        let of_row = windows.len() * ROW_WORDS + STATE_ROW_WORDS + SAVE_WORDS + state_pages;
        let of_sequence = windows.len() * capacity.context.div_ceil(PAGE_TOKENS)
            + (STATE_SPAN_WORDS + state_pages)
            + (OUTPUT_WORDS + capacity.adjustments * ADJUSTMENT_WORDS + vocabulary.div_ceil(32));
        let fixed = HEADER_WORDS + SAVE_WORDS + shapes.iter().map(of_shape).sum::<usize>();
        let words_max = fixed + capacity.rows * of_row + capacity.sequences * of_sequence;
        Self { shapes, words_max, windows, is_causal: program.is_causal, state_pages, vocabulary }
    }

    pub fn page_groups(&self) -> usize {
        self.windows.len()
    }

    pub fn shape_of(&self, program: &Program, attention: &Attention) -> usize {
        let is_it =
            |shape: &Shape| (shape.heads, shape.layer) == (attention.heads, program.kv_layers[attention.kv_layer]);
        self.shapes.iter().position(is_it).expect("it is one of the program's")
    }

    /// Covers any step with up to `rows` rows and no tall tile.
    pub fn covering(&self, rows: usize) -> Extent {
        Extent { rows: [rows as u32; 2], spans: rows as u32, tiles: vec![[u32::MAX, 0]; self.shapes.len()] }
    }

    /// How many the step leaves.
    pub fn checksums(&self, batch: &Batch<'_>) -> usize {
        batch.rows() * self.page_groups() + batch.spans.iter().map(|span| span.state.saves.len()).sum::<usize>()
    }

    /// So many of attention's `blocks`, short and tall, fill the GPU.
    pub fn encode(&self, batch: &Batch<'_>, blocks: [u32; 2], words: &mut Vec<u32>) -> Extent {
        words.clear();
        words.resize(HEADER_WORDS + self.shapes.len() * SHAPE_WORDS, 0);
        let rows = [batch.rows() as u32, batch.outputs.len() as u32];
        let outputs: Vec<_> =
            batch.outputs.iter().map(|output| encode_output(output, self.vocabulary, words)).collect();
        let places = [self.encode_rows(batch, words), append(words, bytemuck::cast_slice(&outputs))];
        let state = if self.state_pages > 0 { self.encode_state(batch, words) } else { [0; 4] };
        let mut header =
            [&rows[..], &places, &[self.page_groups() as u32, self.checksums(batch) as u32], &state].concat();
        let mut extent = Extent { rows, spans: batch.spans.len() as u32, tiles: Vec::new() };
        for shape in &self.shapes {
            let tiles = query_tiles::plan(batch, shape, blocks);
            let counts = tiles.each_ref().map(|tiles| tiles.len() as u32);
            header.extend(counts.into_iter().chain(tiles.map(|tiles| append(words, bytemuck::cast_slice(&tiles)))));
            extent.tiles.push(counts);
        }
        words[..header.len()].copy_from_slice(&header);
        assert!(words.len() <= self.words_max);
        extent
    }

    /// Each page group gets a page table of its own, which begins at its window.
    fn encode_rows(&self, batch: &Batch<'_>, words: &mut Vec<u32>) -> u32 {
        let (groups, mut rows, mut tables) = (self.page_groups(), Vec::new(), Vec::new());
        for span in &batch.spans {
            let end = span.start + span.tokens.len();
            tables.clear();
            for (group, &window) in self.windows.iter().enumerate() {
                let first = query_tiles::first_page(span.start + 1, window);
                tables.push((words.len() as u32).wrapping_sub(first as u32));
                let pages = &span.pages[first * groups..end.div_ceil(PAGE_TOKENS) * groups];
                words.extend(pages.iter().skip(group).step_by(groups));
            }
            for (position, &token) in (span.start as u32..).zip(span.tokens) {
                let visible = if self.is_causal { position + 1 } else { end as u32 };
                rows.extend(tables.iter().map(|&pages_at| [token, position, pages_at, visible]));
            }
        }
        append(words, rows.as_flattened())
    }

    /// Gives the header's fields for it.
    fn encode_state(&self, batch: &Batch<'_>, words: &mut Vec<u32>) -> [u32; 4] {
        let (mut spans, mut rows, mut saves) = (Vec::new(), Vec::new(), Vec::new());
        for span in batch.spans.iter().filter(|span| !span.tokens.is_empty()) {
            let (first_row, from) = (rows.len(), span.state.from);
            let from_at = if from.is_empty() { NONE } else { append(words, &from[..self.state_pages]) };
            spans.push([first_row as u32, span.tokens.len() as u32, from_at, saves.len() as u32]);
            rows.resize(first_row + span.tokens.len(), [first_row as u32, from_at, NONE]);
            for save in &span.state.saves {
                let row = first_row + save.after - 1;
                rows[row][2] = saves.len() as u32;
                saves.push([row as u32, append(words, &save.to[..self.state_pages])]);
            }
        }
        saves.push([NONE; SAVE_WORDS]);
        let [spans_at, rows_at, saves_at] =
            [spans.as_flattened(), rows.as_flattened(), saves.as_flattened()].map(|table| append(words, table));
        [spans.len() as u32, spans_at, rows_at, saves_at]
    }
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
    noise_key: [u32; 2],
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
        noise_key: bytemuck::cast(input.noise.key),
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
