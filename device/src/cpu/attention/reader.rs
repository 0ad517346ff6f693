//! A strip of queries on its way through the pages of one KV head.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;

use super::Layer;
use super::block::{Block, Level};
use super::partial::Partial;
use super::plan::{SEGMENT_TOKENS, Strip};
use super::product::{Inputs, Product, TILE_ROWS_MAX};
use super::softmax::{Query, STRETCH_RUNS, STRETCH_TOKENS, Softmax};
use crate::PAGE_TOKENS;
use crate::cpu::math;
use crate::cpu::page_layout::{block_lines, head_squares};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Lanes, Line, Simd};

/// A thread's own memory.
#[derive(Default)]
pub struct Scratch {
    pub head: Rows,
    queries: Vec<Query>,
    /// A tile's weights for each run of a stretch, and then each tile's queries.
    inputs: Vec<Line>,
    softmax: Softmax,
}

pub struct Reader<'a, S, L> {
    simd: S,
    layer: &'a Layer<'a>,
    strip: &'a Strip,
    kv_head: usize,
    pages: &'a [Line],
    scratch: &'a mut Scratch,
    level: PhantomData<L>,
}

impl<'a, S: Simd, L: Level> Reader<'a, S, L> {
    pub fn new(
        simd: S,
        layer: &'a Layer<'a>,
        (strip, kv_head): (&'a Strip, usize),
        pages: &'a [Line],
        scratch: &'a mut Scratch,
    ) -> Self {
        let mut reader = Self { simd, layer, strip, kv_head, pages, scratch, level: PhantomData };
        simd.enter(
            #[inline(always)]
            || reader.round_queries(),
        );
        reader
    }

    /// Gives each query its partial result over one segment.
    pub fn read_segment(&mut self, segment: usize, partials: &mut [Lanes]) {
        self.simd.enter(
            #[inline(always)]
            || {
                for partial in partials.chunks_exact_mut(self.layer.partial_vectors()) {
                    Partial(partial).clear();
                }
                let positions = overlap(&self.strip.visible, segment * SEGMENT_TOKENS, SEGMENT_TOKENS);
                for stretch in positions.start / STRETCH_TOKENS..positions.end.div_ceil(STRETCH_TOKENS) {
                    self.read_stretch((segment * SEGMENT_TOKENS / STRETCH_TOKENS + stretch) * STRETCH_TOKENS, partials);
                }
            },
        );
    }

    #[inline(always)]
    fn round_queries(&mut self) {
        let Self { simd, layer, strip, kv_head, .. } = *self;
        let squares = head_squares(&layer.shape);
        let Scratch { head, queries, inputs, .. } = &mut *self.scratch;
        let count = STRETCH_RUNS + strip.queries.len().div_ceil(S::ROWS_SINGLE) * squares;
        inputs.resize(inputs.len().max(count * size_of::<Inputs<S>>() / size_of::<Line>()), Line::zeroed());
        let inputs = &mut as_inputs::<S>(inputs)[STRETCH_RUNS..];
        let norm = layer.attention.head_norm.map(|norm| (norm.query_scale, norm.epsilon));
        queries.clear();
        for (index, number) in strip.queries.clone().enumerate() {
            let (row, query_head) = layer.place(strip.span, kv_head, number);
            let query = layer.prepare(row, query_head, norm, head);
            L::transform(query);
            // A query that is no number has no size. It gets no weights, and so a result that is no number.
            let size = i16::key_size(simd, query) + f32::MIN_POSITIVE.sqrt();
            math::scale(query, i16::KEY_MAX / size);
            let tile = &mut inputs[index / S::ROWS_SINGLE * squares..];
            for (inputs, [first, second]) in tile.iter_mut().zip(query.as_chunks().0.as_chunks().0) {
                inputs[index % S::ROWS_SINGLE] = simd.pair_up(first, second);
            }
            let factor = layer.attention.scale * size / (i16::KEY_MAX * L::KEY_MAX);
            queries.push(Query { visible: layer.visible(strip.span, number), factor });
        }
    }

    /// Each tile in turn, so that the stretch's keys and values come from memory only once.
    #[inline(always)]
    fn read_stretch(&mut self, start: usize, partials: &mut [Lanes]) {
        let (simd, squares, stride) = (self.simd, head_squares(&self.layer.shape), self.layer.partial_vectors());
        let runs = runs_of(overlap(&self.strip.visible, start, STRETCH_TOKENS));
        let mut blocks = [self.block(start / PAGE_TOKENS + runs.start); STRETCH_RUNS];
        for run in runs {
            blocks[run] = self.block(start / PAGE_TOKENS + run);
            self.scratch.softmax.read_scales(simd, run, &blocks[run]);
        }

        let Scratch { queries, inputs, softmax, .. } = &mut *self.scratch;
        let (weights, inputs) = as_inputs::<S>(inputs).split_at_mut(STRETCH_RUNS);
        for (tile, queries) in queries.chunks(S::ROWS_SINGLE).enumerate() {
            let (rows, inputs) = (queries.len(), &inputs[tile * squares..]);
            let positions = overlap(&(queries[0].visible.start..queries[rows - 1].visible.end), start, STRETCH_TOKENS);
            if positions.is_empty() {
                continue;
            }
            let runs = runs_of(positions);
            for run in runs.clone() {
                let product =
                    Product::<S, L> { rows, inputs, blocks: &blocks[run..=run], squares: 0..squares, factors: None };
                product.compute(simd, softmax.products(run), 2);
            }
            softmax.compute(simd, (start, runs.clone()), queries, self.layer.attention.soft_cap, weights);

            let (partials, mut factors) = (&mut partials[tile * S::ROWS_SINGLE * stride..], [0.0; TILE_ROWS_MAX]);
            for (row, factor) in factors[..rows].iter_mut().enumerate() {
                let mut partial = Partial(&mut partials[row * stride..][..stride]);
                *factor = partial.add_totals(simd, simd.load(&softmax.totals[row]), softmax.exponents[row]);
            }
            let blocks = &blocks[runs];
            for square in 0..squares {
                let (squares, factors) = (squares + square..squares + square + 1, Some(&factors));
                let product = Product::<S, L> { rows, inputs: weights, blocks, squares, factors };
                product.compute(simd, &mut partials[2 * square..], stride);
            }
        }
    }

    /// It fetches ahead the same run of the next stretch.
    #[inline(always)]
    fn block(&self, run: usize) -> Block<'a, L> {
        let ahead = if (run + STRETCH_RUNS) * PAGE_TOKENS < self.strip.visible.end { run + STRETCH_RUNS } else { run };
        let start = self.layer.block_start(self.strip.span, run, self.kv_head);
        let ahead = &self.pages[self.layer.block_start(self.strip.span, ahead, self.kv_head)..];
        self.simd.prefetch(ahead.as_ptr().cast());
        self.simd.prefetch(ahead[1..].as_ptr().cast());
        let lines = &self.pages[start..][..block_lines(&self.layer.shape)];
        Block::new(lines, ahead.as_ptr() as isize - lines.as_ptr() as isize)
    }
}

#[inline(always)]
fn as_inputs<S: Simd>(lines: &mut [Line]) -> &mut [Inputs<S>] {
    let each = size_of::<Inputs<S>>() / size_of::<Line>();
    let whole = lines.len() / each * each;
    bytemuck::cast_slice_mut(&mut lines[..whole])
}

/// Those of `positions` that are among the `len` from `start`, counted from there.
#[inline(always)]
fn overlap(positions: &Range<usize>, start: usize, len: usize) -> Range<usize> {
    positions.start.saturating_sub(start).min(len)..positions.end.saturating_sub(start).min(len)
}

#[inline(always)]
fn runs_of(positions: Range<usize>) -> Range<usize> {
    positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
}
