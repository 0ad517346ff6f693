//! Grouped-query attention over KV pages.
//!
//! A query's scores are all computed, then exponentiated, then applied to the values in order of position. Positions
//! that it may not see weigh exactly zero, so the other queries of its tile leave no trace in its result.

use std::cell::RefCell;
use std::ops::Range;

use super::disjoint::Disjoint;
use super::kv::Attention;
use super::rows::Rows;
use super::simd::{LANES, Line, Simd};
use super::thread_pool::ThreadPool;
use super::tile::{self, Ahead, Inputs, Sums, TILE_ROWS_MAX};
use super::{kv, math};
use crate::{PAGE_TOKENS, Span};

thread_local! {
    /// A tile's queries and their scores.
    static SCRATCH: RefCell<(Rows, Rows)> = RefCell::default();
}

/// What all layers of one step have in common.
#[derive(Default)]
pub struct Plan {
    /// For each row, the cosines and sines of its position.
    turns: Rows,
    first_rows: Vec<usize>,
    tiles: Vec<QueryTile>,
}

/// Queries of one span that share a KV head. They are numbered by token, then by head.
struct QueryTile {
    span: usize,
    queries: Range<usize>,
}

impl Plan {
    pub fn prepare<S: Simd>(&mut self, spans: &[Span<'_>], shape: &Attention, frequencies: &[f32]) {
        self.turns.shape(spans.iter().map(|span| span.tokens.len()).sum(), shape.head_dim);
        self.first_rows.clear();
        self.tiles.clear();
        let mut row = 0;
        for (index, span) in spans.iter().enumerate() {
            self.first_rows.push(row);
            for position in span.start..span.start + span.tokens.len() {
                let (cosines, sines) = self.turns.row_mut(row).split_at_mut(frequencies.len());
                for (i, frequency) in frequencies.iter().enumerate() {
                    (sines[i], cosines[i]) = (position as f32 * frequency).sin_cos();
                }
                row += 1;
            }
            let count = span.tokens.len() * shape.heads / shape.kv_heads;
            let tile = |first| QueryTile { span: index, queries: first..count.min(first + S::ROWS_SINGLE) };
            self.tiles.extend((0..count).step_by(S::ROWS_SINGLE).map(tile));
        }
    }
}

pub struct Layer<'a> {
    pub index: usize,
    pub shape: &'a Attention,
    pub spans: &'a [Span<'a>],
    pub plan: &'a Plan,
    pub qkv: &'a Rows,
    pub window: Option<usize>,
}

impl Layer<'_> {
    /// The spans must write to different pages.
    pub fn compute<S: Simd>(&self, simd: S, pool: &mut ThreadPool, pages: &mut [Line], to: &mut Rows) {
        let blocks = Disjoint::new(pages);
        pool.run(self.shape.kv_heads * self.spans.len(), |task| {
            let (kv_head, span) = (task / self.spans.len(), task % self.spans.len());
            SCRATCH.with_borrow_mut(|(head, _)| {
                simd.enter(
                    #[inline(always)]
                    || self.store(simd, span, kv_head, head, &blocks),
                );
            });
        });

        let (tiles, stride) = (&self.plan.tiles, to.stride());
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

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, span: usize, kv_head: usize, head: &mut Rows, blocks: &Disjoint<'_, Line>) {
        let Attention { heads, kv_heads, head_dim, .. } = *self.shape;
        let (first_row, span) = (self.plan.first_rows[span], &self.spans[span]);
        head.shape(1, head_dim);
        let head = head.row_mut(0);
        head.fill(0.0);
        for (row, position) in (first_row..).zip(span.start..span.start + span.tokens.len()) {
            let start = kv::block_start(self.shape, span.pages[position / PAGE_TOKENS], self.index, kv_head);
            // SAFETY: a block belongs to one page and one KV head. This task alone has this span and this head, and
            // `Cpu::run` has checked that no two spans write to the same page.
            let block = unsafe { blocks.part(start, kv::block_lines(self.shape)) };
            let (keys, values) = block.split_at_mut(kv::key_lines(self.shape));
            let (qkv, offset) = (self.qkv.row(row), position % PAGE_TOKENS);

            math::rotate(&qkv[(heads + kv_head) * head_dim..][..head_dim], self.plan.turns.row(row), head);
            for (chunk, lanes) in head.as_chunks().0.iter().enumerate() {
                for (dimension, bits) in (chunk * LANES..head_dim).zip(to_finite_f16(simd, lanes)) {
                    keys[dimension].0[offset] = bits;
                }
            }

            head[..head_dim].copy_from_slice(&qkv[(heads + kv_heads + kv_head) * head_dim..][..head_dim]);
            for (panel, lanes) in head.as_chunks().0.iter().enumerate() {
                values[panel / 2 * kv::VALUE_GROUP_LINES + offset].0.as_chunks_mut().0[panel % 2] =
                    to_finite_f16(simd, lanes);
            }
        }
    }
}

/// What a page's last user left in it is multiplied by zero, which is harmless only if it is finite.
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
    column: usize,
    visible: Range<usize>,
}

impl Reader<'_> {
    #[inline(always)]
    fn query(&self, number: usize) -> Query {
        let shape = self.layer.shape;
        let (sharing, span) = (shape.heads / shape.kv_heads, &self.layer.spans[self.tile.span]);
        let end = span.start + if shape.is_causal { number / sharing + 1 } else { span.tokens.len() };
        Query {
            row: self.layer.plan.first_rows[self.tile.span] + number / sharing,
            column: (self.kv_head * sharing + number % sharing) * shape.head_dim,
            visible: end.saturating_sub(self.layer.window.unwrap_or(end))..end,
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
        let start = kv::block_start(shape, spans[self.tile.span].pages[index], self.layer.index, self.kv_head);
        self.pages[start..][..kv::block_lines(shape)].split_at(kv::key_lines(shape))
    }

    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, queries: &mut Rows, scores: &mut Rows) {
        let (head_dim, count) = (self.layer.shape.head_dim, self.tile.queries.len());
        queries.shape(count, head_dim);
        for (index, number) in self.tile.queries.clone().enumerate() {
            let Query { row, column, .. } = self.query(number);
            let head = &self.layer.qkv.row(row)[column..][..head_dim];
            math::rotate(head, self.layer.plan.turns.row(row), queries.row_mut(index));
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
        let scale = (self.layer.shape.head_dim as f32).sqrt().recip();
        let (mut totals, first) = ([0.0; TILE_ROWS_MAX], self.visible().start);
        for (index, number) in self.tile.queries.clone().enumerate() {
            let (scores, visible) = (scores.row_mut(index), self.query(number).visible);
            scores[..visible.start - first].fill(f32::NEG_INFINITY);
            scores[visible.end - first..].fill(f32::NEG_INFINITY);
            let scores = scores.as_chunks_mut().0;
            let max = math::max(simd, scores);
            totals[index] = math::exponentiate(simd, scores, max, scale);
        }
        totals
    }

    #[inline(always)]
    fn mix<S: Simd>(&self, simd: S, weights: &Rows, totals: &[f32], to: &Disjoint<'_, f32>, stride: usize) {
        let (head_dim, visible) = (self.layer.shape.head_dim, self.visible().len());
        let first_page = self.visible().start / PAGE_TOKENS;
        let (page_count, groups) = (visible.div_ceil(PAGE_TOKENS), head_dim.div_ceil(2 * LANES));
        for group in 0..groups {
            let mut sums = Sums::ZERO;
            for page in 0..page_count {
                let next = match page + 1 < page_count {
                    true => &self.block(first_page + page + 1).1[group * kv::VALUE_GROUP_LINES..],
                    false => &self.block(first_page).1[(group + 1) * kv::VALUE_GROUP_LINES..],
                };
                let lines = (visible - page * PAGE_TOKENS).min(PAGE_TOKENS);
                let panels = &self.block(first_page + page).1[group * kv::VALUE_GROUP_LINES..][..lines];
                let values = &weights.values()[page * PAGE_TOKENS..];
                let inputs = Inputs { values, stride: weights.stride(), count: weights.count() };
                tile::multiply::<S, { tile::F16 }>(simd, inputs, panels, &mut sums, &mut fetch(next));
            }
            let first = group * 2 * LANES;
            for ((number, sums), total) in self.tile.queries.clone().zip(&sums.0).zip(totals) {
                let Query { row, column, .. } = self.query(number);
                // SAFETY: this is a part of one head in one row. Each such query is in one tile of one KV head, and
                // the pool gives that task to one thread.
                let out = unsafe { to.part(row * stride + column + first, (head_dim - first).min(2 * LANES)) };
                for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
                    *out = sum / total;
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
