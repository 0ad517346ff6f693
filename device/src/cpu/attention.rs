//! Grouped-query attention over KV pages.
//!
//! A query's scores are all computed, then exponentiated, then applied to the values in order of position. Positions
//! that it may not see weigh exactly zero, so the other queries of its tile leave no trace in its result.

use std::cell::RefCell;
use std::ops::Range;

use super::disjoint::Disjoint;
use super::page_layout::{PageLayout, VALUE_GROUP_LINES, block_lines, key_lines};
use super::rows::Rows;
use super::simd::{LANES, Line, Simd};
use super::thread_pool::ThreadPool;
use super::tile::{self, Ahead, Inputs, Sums, TILE_ROWS_MAX};
use super::{layout, math};
use crate::{Attention, KvLayer, PAGE_TOKENS, Rope, Span, Vector};

thread_local! {
    /// A tile's queries and their scores.
    static SCRATCH: RefCell<(Rows, Rows)> = RefCell::default();
}

/// Gives each row the cosines and the sines of its position.
pub fn fill_turns(turns: &mut Rows, spans: &[Span<'_>], rope: &Rope) {
    turns.shape(spans.iter().map(|span| span.tokens.len()).sum(), 2 * rope.frequencies.len());
    for (row, position) in spans.iter().flat_map(|span| span.start..span.start + span.tokens.len()).enumerate() {
        let (cosines, sines) = turns.row_mut(row).split_at_mut(rope.frequencies.len());
        for (i, frequency) in rope.frequencies.iter().enumerate() {
            let (sine, cosine) = (position as f32 * frequency).sin_cos();
            (sines[i], cosines[i]) = (sine * rope.factor, cosine * rope.factor);
        }
    }
}

/// Queries of one span that share a KV head. They are numbered by token, then by head.
pub struct QueryTile {
    span: usize,
    queries: Range<usize>,
}

pub struct Layer<'a> {
    pub attention: &'a Attention,
    pub shape: KvLayer,
    pub is_causal: bool,
    pub packed_weights: &'a [u8],
    pub page_layout: &'a PageLayout,
    pub spans: &'a [Span<'a>],
    pub first_rows: &'a [usize],
    /// From [`fill_turns`], for a rope of this many pairs.
    pub turns: (&'a Rows, usize),
    pub qkv: &'a Rows,
}

impl Layer<'_> {
    /// The spans must write to different pages.
    pub fn compute<S: Simd>(
        &self,
        simd: S,
        pool: &mut ThreadPool,
        tiles: &mut Vec<QueryTile>,
        pages: &mut [Line],
        to: &mut Rows,
    ) {
        let blocks = Disjoint::new(pages);
        pool.run(if self.attention.stores_kv { self.shape.kv_heads * self.spans.len() } else { 0 }, |task| {
            let (kv_head, span) = (task / self.spans.len(), task % self.spans.len());
            SCRATCH.with_borrow_mut(|(head, _)| {
                simd.enter(
                    #[inline(always)]
                    || self.store(simd, span, kv_head, head, &blocks),
                );
            });
        });

        self.cut_into_tiles::<S>(pool.threads(), tiles);
        let stride = to.stride();
        let to = Disjoint::new(to.values_mut());
        pool.run(self.shape.kv_heads * tiles.len(), |task| {
            let (kv_head, tile) = (task / tiles.len(), &tiles[task % tiles.len()]);
            SCRATCH.with_borrow_mut(|(queries, scores)| {
                let reader = Reader { layer: self, tile, kv_head, pages };
                simd.enter(
                    #[inline(always)]
                    || {
                        reader.score(simd, queries, scores);
                        let totals = reader.weigh(simd, scores);
                        reader.mix(simd, scores, &totals, &to, stride);
                    },
                );
            });
        });
    }

    /// Tiles are smaller than they could be only where some threads would have none.
    fn cut_into_tiles<S: Simd>(&self, threads: usize, tiles: &mut Vec<QueryTile>) {
        let size = (self.qkv.count() * self.attention.heads).div_ceil(threads).min(S::ROWS_SINGLE);
        tiles.clear();
        for (index, span) in self.spans.iter().enumerate() {
            let count = span.tokens.len() * self.attention.heads / self.shape.kv_heads;
            let tile = |first| QueryTile { span: index, queries: first..count.min(first + size) };
            tiles.extend((0..count).step_by(size).map(tile));
        }
    }

    /// A query or a key from `column` of `qkv`, normalized and rotated.
    #[inline(always)]
    fn prepare(&self, row: usize, column: usize, norm: Option<(Vector, f32)>, out: &mut [f32]) {
        let (head, (turns, pairs)) = (&mut out[..self.shape.head_dim], self.turns);
        head.copy_from_slice(&self.qkv.row(row)[column..][..self.shape.head_dim]);
        if let Some((scale, epsilon)) = norm {
            math::rms_norm_in_place(head, Some(layout::values(&scale, self.packed_weights)), epsilon);
        }
        math::rotate(head, &turns.row(row)[..2 * pairs]);
    }

    /// The first line of a KV head's block for one run of a span's positions.
    #[inline(always)]
    fn block_start(&self, span: &Span<'_>, run: usize, kv_head: usize) -> usize {
        self.page_layout.blocks_start(span.pages, run, self.attention.kv_layer) + kv_head * block_lines(&self.shape)
    }

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, span: usize, kv_head: usize, head: &mut Rows, blocks: &Disjoint<'_, Line>) {
        let (Attention { heads, head_norm, .. }, KvLayer { kv_heads, head_dim, .. }) = (*self.attention, self.shape);
        let (first_row, span) = (self.first_rows[span], &self.spans[span]);
        head.shape(1, head_dim);
        let head = head.row_mut(0);
        head.fill(0.0);
        for (row, position) in (first_row..).zip(span.start..span.start + span.tokens.len()) {
            let start = self.block_start(span, position / PAGE_TOKENS, kv_head);
            // SAFETY: a block belongs to one page and one KV head. This task alone has this span and this head, and
            // `Cpu::claim_pages` has checked that no two spans write to the same page.
            let block = unsafe { blocks.part(start, block_lines(&self.shape)) };
            let (keys, values) = block.split_at_mut(key_lines(&self.shape));
            let (qkv, offset) = (self.qkv.row(row), position % PAGE_TOKENS);

            self.prepare(row, (heads + kv_head) * head_dim, head_norm.map(|norm| (norm.key_scale, norm.epsilon)), head);
            for (chunk, lanes) in head.as_chunks().0.iter().enumerate() {
                for (dimension, bits) in (chunk * LANES..head_dim).zip(to_finite_f16(simd, lanes)) {
                    keys[dimension].0[offset] = bits;
                }
            }

            head[..head_dim].copy_from_slice(&qkv[(heads + kv_heads + kv_head) * head_dim..][..head_dim]);
            if let Some(norm) = head_norm.filter(|norm| norm.normalizes_values) {
                math::rms_norm_in_place(&mut head[..head_dim], None, norm.epsilon);
            }
            for (panel, lanes) in head.as_chunks().0.iter().enumerate() {
                values[panel / 2 * VALUE_GROUP_LINES + offset].0.as_chunks_mut().0[panel % 2] =
                    to_finite_f16(simd, lanes);
            }
        }
    }
}

/// A value that a query may not see is multiplied by zero, which is harmless only if it is finite.
#[inline(always)]
fn to_finite_f16<S: Simd>(simd: S, lanes: &[f32; LANES]) -> [u16; LANES] {
    let largest = half::f16::MAX.to_f32_const();
    simd.narrow_f16(simd.min(simd.max(simd.load(lanes), simd.splat(-largest)), simd.splat(largest)))
}

/// One tile of queries and the pages that they read.
struct Reader<'a> {
    layer: &'a Layer<'a>,
    tile: &'a QueryTile,
    kv_head: usize,
    pages: &'a [Line],
}

/// Where a query lies in the batch, and which positions it sees.
struct Query {
    row: usize,
    head: usize,
    visible: Range<usize>,
}

impl Reader<'_> {
    #[inline(always)]
    fn query(&self, number: usize) -> Query {
        let Layer { attention, shape, is_causal, spans, first_rows, .. } = self.layer;
        let (sharing, span) = (attention.heads / shape.kv_heads, &spans[self.tile.span]);
        let end = span.start + if *is_causal { number / sharing + 1 } else { span.tokens.len() };
        Query {
            row: first_rows[self.tile.span] + number / sharing,
            head: self.kv_head * sharing + number % sharing,
            visible: end.saturating_sub(shape.window.unwrap_or(end))..end,
        }
    }

    /// The positions that any of its queries sees, from the start of a page. A row of scores begins there too.
    #[inline(always)]
    fn visible(&self) -> Range<usize> {
        let first = self.query(self.tile.queries.start).visible.start;
        first - first % PAGE_TOKENS..self.query(self.tile.queries.end - 1).visible.end
    }

    /// The keys and the values of the sequence's page at `index`.
    #[inline(always)]
    fn block(&self, index: usize) -> (&[Line], &[Line]) {
        let Layer { shape, spans, .. } = self.layer;
        let start = self.layer.block_start(&spans[self.tile.span], index, self.kv_head);
        self.pages[start..][..block_lines(shape)].split_at(key_lines(shape))
    }

    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, queries: &mut Rows, scores: &mut Rows) {
        let (head_dim, count) = (self.layer.shape.head_dim, self.tile.queries.len());
        queries.shape(count, head_dim);
        for (index, number) in self.tile.queries.clone().enumerate() {
            let Query { row, head, .. } = self.query(number);
            let norm = self.layer.attention.head_norm.map(|norm| (norm.query_scale, norm.epsilon));
            self.layer.prepare(row, head * head_dim, norm, queries.row_mut(index));
        }
        let inputs = Inputs { values: queries.values(), stride: queries.stride(), count };
        let (first, page_count) = (self.visible().start / PAGE_TOKENS, self.visible().len().div_ceil(PAGE_TOKENS));
        scores.shape(count, page_count * PAGE_TOKENS);
        for page in 0..page_count {
            let next = if page + 1 < page_count { self.block(first + page + 1).0 } else { self.block(first).1 };
            let mut sums = Sums::ZERO;
            tile::multiply::<S, { tile::F16 }>(simd, inputs, self.block(first + page).0, &mut sums, &mut fetch(next));
            for (index, sums) in sums.0[..count].iter().enumerate() {
                scores.row_mut(index)[page * PAGE_TOKENS..][..PAGE_TOKENS].copy_from_slice(sums.as_flattened());
            }
        }
    }

    /// Turns scores into weights, and returns each query's total.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, scores: &mut Rows) -> [f32; TILE_ROWS_MAX] {
        let Attention { scale, soft_cap, sinks, .. } = *self.layer.attention;
        let (mut totals, first) = ([0.0; TILE_ROWS_MAX], self.visible().start);
        for (index, number) in self.tile.queries.clone().enumerate() {
            let (scores, Query { head, visible, .. }, mut scale) = (scores.row_mut(index), self.query(number), scale);
            if let Some(cap) = soft_cap {
                math::soft_cap(simd, scores.as_chunks_mut().0, scale, cap);
                scale = 1.0;
            }
            scores[..visible.start - first].fill(f32::NEG_INFINITY);
            scores[visible.end - first..].fill(f32::NEG_INFINITY);
            let scores = scores.as_chunks_mut().0;
            let sink = sinks.map(|sinks| layout::values(&sinks, self.layer.packed_weights)[head] / scale);
            let max = math::max(simd, scores).max(sink.unwrap_or(f32::NEG_INFINITY));
            totals[index] =
                math::exponentiate(simd, scores, max, scale) + sink.map_or(0.0, |sink| ((sink - max) * scale).exp());
        }
        totals
    }

    #[inline(always)]
    fn mix<S: Simd>(&self, simd: S, weights: &Rows, totals: &[f32], to: &Disjoint<'_, f32>, stride: usize) {
        let (head_dim, visible) = (self.layer.shape.head_dim, self.visible().len());
        let first_page = self.visible().start / PAGE_TOKENS;
        let (page_count, groups) = (visible.div_ceil(PAGE_TOKENS), head_dim.div_ceil(2 * LANES));
        let Attention { heads, stores_kv, is_gated, .. } = *self.layer.attention;
        let first_gate = (heads + if stores_kv { 2 * self.layer.shape.kv_heads } else { 0 }) * head_dim;
        for group in 0..groups {
            let mut sums = Sums::ZERO;
            for page in 0..page_count {
                let next = match page + 1 < page_count {
                    true => &self.block(first_page + page + 1).1[group * VALUE_GROUP_LINES..],
                    false => &self.block(first_page).1[(group + 1) * VALUE_GROUP_LINES..],
                };
                let lines = (visible - page * PAGE_TOKENS).min(PAGE_TOKENS);
                let panels = &self.block(first_page + page).1[group * VALUE_GROUP_LINES..][..lines];
                let values = &weights.values()[page * PAGE_TOKENS..];
                let inputs = Inputs { values, stride: weights.stride(), count: weights.count() };
                tile::multiply::<S, { tile::F16 }>(simd, inputs, panels, &mut sums, &mut fetch(next));
            }
            let first = group * 2 * LANES;
            for ((number, sums), total) in self.tile.queries.clone().zip(&sums.0).zip(totals) {
                let Query { row, head, .. } = self.query(number);
                let column = head * head_dim + first;
                // SAFETY: this is a part of one head in one row. Each such query is in one tile of one KV head, and
                // the pool gives that task to one thread.
                let out = unsafe { to.part(row * stride + column, (head_dim - first).min(2 * LANES)) };
                for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
                    *out = sum / total;
                }
                if is_gated {
                    math::gate::<S, false>(simd, out, &self.layer.qkv.row(row)[first_gate + column..][..out.len()]);
                }
            }
        }
    }
}

/// Pages lie apart, where the processor's own prefetcher cannot follow.
#[inline(always)]
fn fetch(lines: &[Line]) -> Ahead {
    Ahead { address: lines.as_ptr().cast(), step: size_of::<Line>() }
}
