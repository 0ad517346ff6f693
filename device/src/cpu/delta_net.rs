//! The gated delta net.
//!
//! One task takes one value head through all of a span's tokens, so a token costs the same operations in the same order
//! in a prompt and alone. The columns of a head's matrix do not depend on each other. So each *strip* of 32 is read
//! once, stays in the first cache for the whole span, and is written once for each save.

use std::cell::RefCell;

use super::disjoint::Disjoint;
use super::page_layout::{PageLayout, head_columns, head_state_lines};
use super::rows::Rows;
use super::simd::{LANES, Lanes, Line, Simd};
use super::thread_pool::ThreadPool;
use super::{layout, math};
use crate::{DeltaNet, Span};

const STRIP_COLUMNS: usize = 2 * LANES;
/// Added to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    /// The convolution's weights, a row for each tap.
    taps: Rows,
    /// Its inputs: those that the state has kept, then a row for each token.
    inputs: Rows,
    /// Each token's query, key and value. The head's result takes the value's place.
    mixed: Rows,
    /// For each token, the share of the state that stays, and the strength of its write.
    gates: Vec<[f32; 2]>,
    /// A row for each dimension of a key.
    strip: Rows,
}

pub struct Layer<'a> {
    pub net: &'a DeltaNet,
    pub packed_weights: &'a [u8],
    pub page_layout: &'a PageLayout,
    pub spans: &'a [Span<'a>],
    pub first_rows: &'a [usize],
    pub qkvz: &'a Rows,
    pub ba: &'a Rows,
}

impl Layer<'_> {
    /// No page of a slot that is saved to may be in any other slot.
    pub fn compute<S: Simd>(&self, simd: S, pool: &mut ThreadPool, pages: &mut [Line], to: &mut Rows) {
        let (heads, stride) = (self.net.value_heads, to.stride());
        let (pages, to) = (Disjoint::new(pages), Disjoint::new(to.values_mut()));
        pool.run(heads * self.spans.len(), |task| {
            // By head first, so that each thread's share has the same part of a long span.
            let (index, span) = (task / self.spans.len(), task % self.spans.len());
            let head =
                Head { layer: self, index, span: &self.spans[span], first_row: self.first_rows[span], pages: &pages };
            SCRATCH.with_borrow_mut(|scratch| {
                head.gather(scratch);
                simd.enter(
                    #[inline(always)]
                    || {
                        head.convolve(simd, scratch);
                        head.recur(simd, scratch);
                        head.finish(simd, scratch, &to, stride);
                    },
                );
            });
        });
    }
}

/// One value head in one span.
struct Head<'a> {
    layer: &'a Layer<'a>,
    index: usize,
    span: &'a Span<'a>,
    first_row: usize,
    pages: &'a Disjoint<'a, Line>,
}

impl Head<'_> {
    /// Fills `taps`, `inputs` and `gates`, and saves the convolution's part of the state.
    fn gather(&self, Scratch { taps, inputs, gates, .. }: &mut Scratch) {
        let Layer { net, packed_weights, qkvz, ba, .. } = *self.layer;
        let ([query, key, value, width], tokens, kept) = (head_columns(net), self.span.tokens.len(), net.taps - 1);
        let (keys, key_head) = (net.key_heads * net.key_dim, self.index / (net.value_heads / net.key_heads));
        let parts = [
            (query..key, key_head * net.key_dim, net.key_dim),
            (key..value, keys + key_head * net.key_dim, net.key_dim),
            (value..width, 2 * keys + self.index * net.value_dim, net.value_dim),
        ];
        taps.shape(net.taps, width);
        inputs.shape(kept + tokens, width);
        for (columns, channel, len) in parts {
            let weights = &layout::values(&net.convolution, packed_weights)[channel * net.taps..][..len * net.taps];
            for tap in 0..net.taps {
                let (row, padding) = taps.row_mut(tap)[columns.clone()].split_at_mut(len);
                row.iter_mut().zip(weights.chunks_exact(net.taps)).for_each(|(out, weights)| *out = weights[tap]);
                padding.fill(0.0);
            }
            for token in 0..tokens {
                let (row, padding) = inputs.row_mut(kept + token)[columns.clone()].split_at_mut(len);
                row.copy_from_slice(&qkvz.row(self.first_row + token)[channel..][..len]);
                padding.fill(0.0);
            }
        }
        self.load(0, &mut inputs.values_mut()[..kept * width]);
        for save in &self.span.state.saves {
            self.save(save.to, 0, &inputs.values()[save.after * width..][..kept * width]);
        }

        let [decay, bias] =
            [net.decay, net.decay_bias].map(|vector| layout::values(&vector, packed_weights)[self.index]);
        gates.clear();
        gates.extend((self.first_row..self.first_row + tokens).map(|row| {
            let (b, a) = (ba.row(row)[self.index], ba.row(row)[net.value_heads + self.index] + bias);
            let softplus = a.max(0.0) + (-a.abs()).exp().ln_1p();
            [(decay * softplus).exp(), (1.0 + (-b).exp()).recip()]
        }));
    }

    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, Scratch { taps, inputs, mixed, .. }: &mut Scratch) {
        let (net, [query, key, value, width]) = (self.layer.net, head_columns(self.layer.net));
        mixed.shape(self.span.tokens.len(), width);
        let (weights, inputs, chunks) = (taps.values().as_chunks().0, inputs.values().as_chunks().0, width / LANES);
        for token in 0..mixed.count() {
            let row = mixed.row_mut(token);
            for (chunk, out) in row.as_chunks_mut().0.iter_mut().enumerate() {
                let mut sum = simd.splat(0.0);
                for tap in 0..net.taps {
                    let input = simd.load(&inputs[(token + tap) * chunks + chunk]);
                    sum = simd.mul_add(simd.load(&weights[tap * chunks + chunk]), input, sum);
                }
                *out = simd.store(math::times_sigmoid(simd, sum, sum));
            }
            for (columns, length) in [(query..key, (net.key_dim as f32).sqrt().recip()), (key..value, 1.0)] {
                let factor = length / (math::sum_of_squares(simd, &row[columns.clone()]) + LENGTH_EPSILON).sqrt();
                for value in &mut row[columns] {
                    *value *= factor;
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
    fn recur<S: Simd>(&self, simd: S, Scratch { mixed, gates, strip, .. }: &mut Scratch) {
        let (net, [_, key, value, width]) = (self.layer.net, head_columns(self.layer.net));
        strip.shape(net.key_dim, STRIP_COLUMNS);
        for column in (value..width).step_by(STRIP_COLUMNS) {
            let offset = (net.taps - 1) * width + (column - value) * net.key_dim;
            self.load(offset, strip.values_mut());
            let mut saves = self.span.state.saves.iter().peekable();
            // What the state holds for the coming token's key.
            let mut held = [simd.splat(0.0); 2];
            for (state, &key) in panels(strip.values_mut()).iter().zip(&mixed.row(0)[key..]) {
                for panel in 0..2 {
                    held[panel] = simd.mul_add(simd.splat(key), simd.load(&state[panel]), held[panel]);
                }
            }
            for (token, &[kept, strength]) in gates.iter().enumerate() {
                let mut written = held;
                for (written, wanted) in written.iter_mut().zip(&panels(&mut mixed.row_mut(token)[column..])[0]) {
                    let missing = simd.mul_add(simd.splat(-kept), *written, simd.load(wanted));
                    *written = simd.mul(missing, simd.splat(strength));
                }
                let (row, next) = (mixed.row(token), mixed.row((token + 1).min(gates.len() - 1)));
                let read;
                [read, held] = step(simd, panels(strip.values_mut()), kept, written, [row, &row[key..], &next[key..]]);
                panels(&mut mixed.row_mut(token)[column..])[0] = [simd.store(read[0]), simd.store(read[1])];
                if let Some(save) = saves.next_if(|save| save.after == token + 1) {
                    self.save(save.to, offset, strip.values());
                }
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, Scratch { mixed, .. }: &mut Scratch, to: &Disjoint<'_, f32>, stride: usize) {
        let Layer { net, packed_weights, qkvz, .. } = *self.layer;
        let (value, column) = (head_columns(net)[2], self.index * net.value_dim);
        let first_gate = 2 * net.key_heads * net.key_dim + net.value_heads * net.value_dim + column;
        let scale = layout::values(&net.scale, packed_weights);
        for (token, row) in (self.first_row..self.first_row + mixed.count()).enumerate() {
            // SAFETY: this is one head in one row, and the pool gives this head of this span to one thread.
            let out = unsafe { to.part(row * stride + column, net.value_dim) };
            math::rms_norm::<S, false>(simd, &mixed.row(token)[value..][..net.value_dim], scale, net.epsilon, out);
            math::gate::<S, true>(simd, out, &qkvz.row(row)[first_gate..][..net.value_dim]);
        }
    }

    /// Where `len` values lie in a slot, from `offset` values into this head's state.
    fn pieces(&self, slot: &[u32], offset: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
        let Layer { net, page_layout, .. } = *self.layer;
        let first = page_layout.states[net.layer] + self.index * head_state_lines(net) + offset / LANES;
        page_layout.pieces(slot, first, len / LANES)
    }

    fn load(&self, offset: usize, values: &mut [f32]) {
        if self.span.state.from.is_empty() {
            return values.fill(0.0);
        }
        let mut done = 0;
        for (first, count) in self.pieces(self.span.state.from, offset, values.len()) {
            // SAFETY: `Cpu::claim_pages` has checked that the batch writes no page of a slot that it reads.
            let lines = unsafe { self.pages.shared_part(first, count) };
            values[done..][..count * LANES].copy_from_slice(bytemuck::cast_slice(lines));
            done += count * LANES;
        }
    }

    fn save(&self, slot: &[u32], offset: usize, values: &[f32]) {
        let mut done = 0;
        for (first, count) in self.pieces(slot, offset, values.len()) {
            // SAFETY: `Cpu::claim_pages` has checked that these pages belong to this save alone. The lines are this
            // head's, and the pool gives this head of this span to one thread.
            let lines = unsafe { self.pages.part(first, count) };
            bytemuck::cast_slice_mut(lines).copy_from_slice(&values[done..][..count * LANES]);
            done += count * LANES;
        }
    }
}

#[inline(always)]
fn panels(values: &mut [f32]) -> &mut [[Lanes; 2]] {
    values.as_chunks_mut().0.as_chunks_mut().0
}

/// Decays a strip and writes to it under `key`. In the same pass, reads it with `query` and with the next token's key.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
fn step<S: Simd>(
    simd: S,
    strip: &mut [[Lanes; 2]],
    kept: f32,
    written: [S::Vector; 2],
    [query, key, next_key]: [&[f32]; 3],
) -> [[S::Vector; 2]; 2] {
    let (mut read, mut held) = ([simd.splat(0.0); 2], [simd.splat(0.0); 2]);
    for (((state, &query), &key), &next_key) in strip.iter_mut().zip(query).zip(key).zip(next_key) {
        for panel in 0..2 {
            let decayed = simd.mul(simd.load(&state[panel]), simd.splat(kept));
            let new = simd.mul_add(simd.splat(key), written[panel], decayed);
            state[panel] = simd.store(new);
            read[panel] = simd.mul_add(simd.splat(query), new, read[panel]);
            held[panel] = simd.mul_add(simd.splat(next_key), new, held[panel]);
        }
    }
    [read, held]
}
