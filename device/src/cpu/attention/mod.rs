//! Grouped-query attention over KV pages.
//!
//! Positions are cut, counting from zero, into *stretches* of 128 and *segments* of four stretches. A query's stretches
//! are added to their segment's partial result in order, and then its segments to each other in order. Positions that
//! it may not see weigh exactly zero. So neither the other queries nor the division among threads leaves a trace.

mod block;
mod partial;
mod plan;
mod product;
mod reader;
mod softmax;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;

use self::block::Level;
use self::partial::Partial;
use self::plan::{Plan, Strip, Task};
use self::reader::Reader;
use super::disjoint::Disjoint;
use super::page_layout::{PageLayout, block_lines, head_squares};
use super::rows::Rows;
use super::simd::{LANES, Lanes, Line, Simd};
use super::thread_pool::ThreadPool;
use super::{layout, math};
use crate::{Attention, KvFormat, KvLayer, PAGE_TOKENS, Rope, Span, Vector};

/// How many tiles of queries read a stretch while it is in a near cache.
const STRIP_TILES: usize = 4;

thread_local! {
    /// With a strip's partial results over one segment, and over all so far.
    static SCRATCH: RefCell<(reader::Scratch, [Rows; 2])> = RefCell::default();
}

#[derive(Default)]
pub struct Scratch {
    plan: Plan,
    partials: Rows,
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
        scratch: &mut Scratch,
        pages: &mut [Line],
        to: &mut Rows,
    ) {
        match self.shape.format {
            KvFormat::Bits16 => {
                self.store::<S, i16>(simd, pool, pages);
                self.attend::<S, i16>(simd, pool, scratch, pages, to);
            }
            KvFormat::Q8_0 => {
                self.store::<S, i8>(simd, pool, pages);
                self.attend::<S, i8>(simd, pool, scratch, pages, to);
            }
        }
    }

    fn store<S: Simd, L: Level>(&self, simd: S, pool: &mut ThreadPool, pages: &mut [Line]) {
        let blocks = Disjoint::new(pages);
        pool.run(if self.attention.stores_kv { self.shape.kv_heads * self.spans.len() } else { 0 }, |task| {
            let (kv_head, span) = (task / self.spans.len(), task % self.spans.len());
            SCRATCH.with_borrow_mut(|(scratch, _)| {
                simd.enter(
                    #[inline(always)]
                    || self.store_span::<S, L>(simd, span, kv_head, &mut scratch.head, &blocks),
                );
            });
        });
    }

    #[inline(always)]
    fn store_span<S: Simd, L: Level>(
        &self,
        simd: S,
        span: usize,
        kv_head: usize,
        head: &mut Rows,
        blocks: &Disjoint<'_, Line>,
    ) {
        let (Attention { heads, head_norm, .. }, KvLayer { kv_heads, head_dim, .. }) = (*self.attention, self.shape);
        let Span { start, tokens, .. } = self.spans[span];
        for (row, position) in (self.first_rows[span]..).zip(start..start + tokens.len()) {
            let start = self.block_start(span, position / PAGE_TOKENS, kv_head);
            // SAFETY: a block belongs to one page and one KV head. This task alone has this span and this head, and
            // `Cpu::claim_pages` has checked that no two spans write to the same page.
            let block = unsafe { blocks.part(start, block_lines(&self.shape)) };

            let key = self.prepare(row, heads + kv_head, head_norm.map(|norm| (norm.key_scale, norm.epsilon)), head);
            block::store_key::<S, L>(simd, key, block, position % PAGE_TOKENS);

            let value = self.copy_head(row, heads + kv_heads + kv_head, head);
            if let Some(norm) = head_norm.filter(|norm| norm.normalizes_values) {
                math::rms_norm_in_place(&mut value[..head_dim], None, norm.epsilon);
            }
            block::store_value::<S, L>(simd, value, block, position % PAGE_TOKENS);
        }
    }

    fn attend<S: Simd, L: Level>(
        &self,
        simd: S,
        pool: &mut ThreadPool,
        scratch: &mut Scratch,
        pages: &[Line],
        to: &mut Rows,
    ) {
        let (Scratch { plan, partials }, kv_heads, vectors) = (scratch, self.shape.kv_heads, self.partial_vectors());
        plan.make(self, STRIP_TILES * S::ROWS_SINGLE, pool.threads());
        let to = Results {
            layer: self,
            stride: to.stride(),
            values: Disjoint::new(to.values_mut()),
            level_max: L::VALUE_MAX,
        };
        let partials = self.shape_partials(partials, kv_heads * plan.partials);

        let shared = Disjoint::new(partials);
        pool.run(kv_heads * plan.tasks.len(), |task| {
            let (kv_head, task) = (task / plan.tasks.len(), &plan.tasks[task % plan.tasks.len()]);
            SCRATCH.with_borrow_mut(|(scratch, [segment, whole])| match task {
                Task::Whole(strip) => {
                    let mut reader = Reader::<S, L>::new(simd, self, (strip, kv_head), pages, scratch);
                    let (segment, whole) =
                        (self.shape_partials(segment, strip.queries.len()), self.no_partials(whole, strip));
                    for number in strip.segments() {
                        reader.read_segment(number, segment);
                        self.join(simd, whole, segment);
                    }
                    to.write(simd, strip, kv_head, whole);
                }
                Task::Segment { strip, segment, first_partial } => {
                    let first = kv_head * plan.partials + first_partial;
                    // SAFETY: the plan gives each segment's task its own partial results, and the pool gives that task to
                    // one thread for each KV head.
                    let own = unsafe { shared.part(first * vectors, strip.queries.len() * vectors) };
                    Reader::<S, L>::new(simd, self, (strip, kv_head), pages, scratch).read_segment(*segment, own);
                }
            });
        });

        pool.run(kv_heads * plan.joins.len(), |task| {
            let (kv_head, (strip, first_partial)) = (task / plan.joins.len(), &plan.joins[task % plan.joins.len()]);
            SCRATCH.with_borrow_mut(|(_, [_, whole])| {
                let whole = self.no_partials(whole, strip);
                let segments = partials[(kv_head * plan.partials + first_partial) * vectors..].chunks(whole.len());
                segments.take(strip.segments().len()).for_each(|segment| self.join(simd, whole, segment));
                to.write(simd, strip, kv_head, whole);
            });
        });
    }

    /// Adds each query's next segment to its earlier ones.
    fn join<S: Simd>(&self, simd: S, whole: &mut [Lanes], segment: &[Lanes]) {
        let vectors = self.partial_vectors();
        simd.enter(
            #[inline(always)]
            || {
                for (whole, segment) in whole.chunks_exact_mut(vectors).zip(segment.chunks_exact(vectors)) {
                    Partial(whole).add(simd, segment);
                }
            },
        );
    }

    #[inline(always)]
    fn partial_vectors(&self) -> usize {
        Partial::width(head_squares(&self.shape)) / LANES
    }

    fn shape_partials<'r>(&self, rows: &'r mut Rows, count: usize) -> &'r mut [Lanes] {
        rows.shape(count, self.partial_vectors() * LANES);
        rows.values_mut().as_chunks_mut().0
    }

    /// A strip's partial results over no positions.
    fn no_partials<'r>(&self, rows: &'r mut Rows, strip: &Strip) -> &'r mut [Lanes] {
        let partials = self.shape_partials(rows, strip.queries.len());
        partials.chunks_exact_mut(self.partial_vectors()).for_each(|partial| Partial(partial).clear());
        partials
    }

    /// The row and the head of one of a span's queries.
    #[inline(always)]
    fn place(&self, span: usize, kv_head: usize, number: usize) -> (usize, usize) {
        let sharing = self.attention.heads / self.shape.kv_heads;
        (self.first_rows[span] + number / sharing, kv_head * sharing + number % sharing)
    }

    /// The positions that one of a span's queries sees.
    #[inline(always)]
    fn visible(&self, span: usize, number: usize) -> Range<usize> {
        let (sharing, span) = (self.attention.heads / self.shape.kv_heads, &self.spans[span]);
        let end = span.start + if self.is_causal { number / sharing + 1 } else { span.tokens.len() };
        end.saturating_sub(self.shape.window.unwrap_or(end))..end
    }

    /// One of the heads in a row of `qkv`, padded with zeros.
    #[inline(always)]
    fn copy_head<'r>(&self, row: usize, index: usize, to: &'r mut Rows) -> &'r mut [f32] {
        let head_dim = self.shape.head_dim;
        to.shape(1, head_dim);
        let head = to.row_mut(0);
        head[..head_dim].copy_from_slice(&self.qkv.row(row)[index * head_dim..][..head_dim]);
        head[head_dim..].fill(0.0);
        head
    }

    /// The same for a query or a key, normalized and rotated.
    #[inline(always)]
    fn prepare<'r>(&self, row: usize, index: usize, norm: Option<(Vector, f32)>, to: &'r mut Rows) -> &'r mut [f32] {
        let (padded, (turns, pairs)) = (self.copy_head(row, index, to), self.turns);
        let head = &mut padded[..self.shape.head_dim];
        if let Some((scale, epsilon)) = norm {
            math::rms_norm_in_place(head, Some(layout::values(&scale, self.packed_weights)), epsilon);
        }
        math::rotate(head, &turns.row(row)[..2 * pairs]);
        padded
    }

    /// The first line of a KV head's block for one run of a span's positions.
    #[inline(always)]
    fn block_start(&self, span: usize, run: usize, kv_head: usize) -> usize {
        let first = self.page_layout.blocks_start(self.spans[span].pages, run, self.attention.kv_layer);
        first + kv_head * block_lines(&self.shape)
    }
}

/// The layer's output, which the threads fill together.
struct Results<'a> {
    layer: &'a Layer<'a>,
    values: Disjoint<'a, f32>,
    stride: usize,
    level_max: f32,
}

impl Results<'_> {
    fn write<S: Simd>(&self, simd: S, strip: &Strip, kv_head: usize, partials: &mut [Lanes]) {
        let (layer, KvLayer { kv_heads, head_dim, .. }) = (self.layer, self.layer.shape);
        let Attention { heads, stores_kv, sinks, is_gated, .. } = *layer.attention;
        let first_gate = heads + if stores_kv { 2 * kv_heads } else { 0 };
        let sinks = sinks.map(|sinks| layout::values(&sinks, layer.packed_weights));
        simd.enter(
            #[inline(always)]
            || {
                for (number, partial) in strip.queries.clone().zip(partials.chunks_exact_mut(layer.partial_vectors())) {
                    let (row, head) = layer.place(strip.span, kv_head, number);
                    // SAFETY: this is one head in one row. Each such query is in one strip of one KV head, which one
                    // task writes.
                    let out = unsafe { self.values.part(row * self.stride + head * head_dim, head_dim) };
                    Partial(partial).finish(self.level_max, sinks.map(|sinks| sinks[head]), out);
                    if is_gated {
                        math::gate::<S, false>(
                            simd,
                            out,
                            &layer.qkv.row(row)[(first_gate + head) * head_dim..][..head_dim],
                        );
                    }
                }
            },
        );
    }
}
