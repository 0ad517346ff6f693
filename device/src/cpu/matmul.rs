//! Matmuls of activations with packed matrices. One task computes one group of outputs for every row of a run.

use std::cell::RefCell;
use std::ops::Range;

use super::disjoint::Disjoint;
use super::quant_inputs::QuantInputs;
use super::quant_layout::QuantLayout;
use super::quant_matmul::QuantMatmul;
use super::rows::{Rows, Run};
use super::simd::{LANES, Lanes, Line, Simd};
use super::thread_pool::ThreadPool;
use super::tile::{self, Ahead, Encoding, Inputs, Sums};
use super::{fp8_matmul, layout, math};
use crate::{Activation, Format, Matrix};

/// How far ahead weights are fetched for one or two rows, and for one tile of more. Further than that is slower.
const STREAM_AHEAD_BYTES: usize = 2048;
const TILE_AHEAD_BYTES: usize = 6144;

pub struct Matmul<'a> {
    pub from: &'a Rows,
    /// For each row of the result, its row of `from`, unless those are the same.
    pub sources: Option<&'a [usize]>,
    /// All rows of the result, in order.
    pub runs: &'a [Run],
    /// The first expert's.
    pub matrix: &'a Matrix,
    pub packed_weights: &'a [u8],
    /// Of the destination. It is a whole number of groups.
    pub first_column: usize,
    /// Adds to the destination instead of replacing it.
    pub accumulate: bool,
}

/// Room for activations that are rounded to suit a matrix.
#[derive(Default)]
pub struct Scratch {
    rounded: Rows,
    quantized: QuantInputs,
    gathered: QuantInputs,
}

thread_local! {
    /// Not on the stack, where all of a strip would have to be cleared for the few rows that an expert has.
    static STRIP_SUMS: RefCell<Rows> = RefCell::default();
}

/// One group of one run's matrix.
struct Task<'a> {
    run: &'a Run,
    group: usize,
    lines: &'a [Line],
}

/// Adds the matmuls of a group with these rows to their sums.
type MultiplyStrip<'a> = dyn Fn(&[Line], &Range<usize>, &mut [[Lanes; 2]]) + Sync + 'a;

impl Matmul<'_> {
    pub fn compute<S: Simd>(&self, simd: S, pool: &mut ThreadPool, scratch: &mut Scratch, to: &mut Rows) {
        assert!(self.first_column.is_multiple_of(2 * LANES) && self.matrix.in_features <= self.from.stride());
        assert!(self.first_column + self.matrix.out_features <= to.stride());
        let end = self.runs.iter().try_fold(0, |end, run| (run.rows.start == end).then_some(run.rows.end));
        assert!(end == Some(to.count()) && to.count() == self.sources.map_or(self.from.count(), <[_]>::len));
        let rounded = &mut scratch.rounded;
        match self.matrix.format {
            Format::F16 => {
                let from = self.gather(pool, rounded);
                self.all_groups::<S, { tile::F16 }>(simd, pool, from, to);
            }
            Format::Bf16 if S::DOTS_BF16 => {
                self.round_to_pairs(simd, pool, to.count(), rounded);
                self.all_groups::<S, { tile::BF16_PAIRS }>(simd, pool, rounded, to);
            }
            Format::Bf16 => {
                let from = self.gather(pool, rounded);
                self.all_groups::<S, { tile::BF16 }>(simd, pool, from, to);
            }
            Format::Fp8 => {
                let from = self.gather(pool, rounded);
                self.all_fp8_groups(simd, pool, from, to);
            }
            _ => self.all_integer_groups(simd, pool, scratch, to),
        }
    }

    fn gather<'a>(&'a self, pool: &mut ThreadPool, room: &'a mut Rows) -> &'a Rows {
        let Some(sources) = self.sources else { return self.from };
        room.shape_staggered(sources.len(), self.from.stride());
        pool.each_row(room, |row, out| out[..self.from.stride()].copy_from_slice(self.from.row(sources[row])));
        room
    }

    /// Rounds each two neighbours to BF16, ties to even, and keeps them in the bits of one `f32`.
    fn round_to_pairs<S: Simd>(&self, simd: S, pool: &mut ThreadPool, rows: usize, to: &mut Rows) {
        to.shape_staggered(rows, self.from.stride() / 2);
        pool.each_row(to, |row, out| {
            let row = self.from.row(self.sources.map_or(row, |sources| sources[row]));
            simd.enter(
                #[inline(always)]
                || {
                    for (out, &[first, second]) in out.iter_mut().zip(row.as_chunks().0) {
                        *out = f32::from_bits(round_to_bf16(first) | round_to_bf16(second) << 16);
                    }
                },
            );
        });
    }

    /// In the order in which their weights lie in memory.
    fn each_task(&self, pool: &mut ThreadPool, work: impl Fn(Task<'_>) + Sync) {
        let (groups, group_lines) = (layout::groups(self.matrix), layout::group_lines(self.matrix));
        let experts = self.runs.last().map_or(0, |run| run.expert + 1);
        let lines = layout::lines(self.matrix, experts, self.packed_weights);
        pool.run(self.runs.len() * groups, |task| {
            let (run, group) = (&self.runs[task / groups], task % groups);
            work(Task { run, group, lines: &lines[(run.expert * groups + group) * group_lines..][..group_lines] });
        });
    }

    fn all_integer_groups<S: Simd>(
        &self,
        simd: S,
        pool: &mut ThreadPool,
        Scratch { quantized, gathered, .. }: &mut Scratch,
        to: &mut Rows,
    ) {
        let matmul = QuantMatmul::new(simd, QuantLayout::of(self.matrix).expect("the matrix is quantized"));
        let inputs = if let Some(sources) = self.sources {
            let all = [Run { expert: 0, rows: 0..self.from.count() }];
            quantized.fill(simd, pool, self.from, &all, self.matrix.in_features, matmul.rounding);
            gathered.gather(simd, pool, quantized, self.runs, sources);
            &*gathered
        } else {
            quantized.fill(simd, pool, self.from, self.runs, self.matrix.in_features, matmul.rounding);
            &*quantized
        };
        self.each_strip(simd, pool, to, &|group, strip, sums| matmul.multiply(group, inputs.of(strip), sums));
    }

    fn all_fp8_groups<S: Simd>(&self, simd: S, pool: &mut ThreadPool, from: &Rows, to: &mut Rows) {
        let (layout, stride) = (QuantLayout::of(self.matrix).expect("the matrix is quantized"), from.stride());
        self.each_strip(simd, pool, to, &|group, strip, sums| {
            let inputs = Inputs { values: &from.values()[strip.start * stride..], stride, count: strip.len() };
            fp8_matmul::multiply(simd, &layout, self.matrix.in_features, group, inputs, sums);
        });
    }

    fn each_strip<S: Simd>(&self, simd: S, pool: &mut ThreadPool, to: &mut Rows, multiply: &MultiplyStrip<'_>) {
        let (stride, to) = (to.stride(), Disjoint::new(to.values_mut()));
        self.each_task(pool, |task| {
            STRIP_SUMS.with_borrow_mut(|sums| {
                for strip in task.run.strips() {
                    sums.shape(strip.len(), 2 * LANES);
                    sums.values_mut().fill(0.0);
                    let sums = sums.values_mut().as_chunks_mut().0.as_chunks_mut().0;
                    multiply(task.lines, &strip, sums);
                    simd.enter(
                        #[inline(always)]
                        || self.finish(simd, &task, strip.start, sums, (&to, stride)),
                    );
                }
            });
        });
    }

    fn all_groups<S: Simd, const E: Encoding>(&self, simd: S, pool: &mut ThreadPool, from: &Rows, to: &mut Rows) {
        let (stride, to) = (to.stride(), Disjoint::new(to.values_mut()));
        self.each_task(pool, |task| {
            simd.enter(
                #[inline(always)]
                || {
                    let (start, rows, panels) = (task.run.rows.start, task.run.rows.len(), task.lines);
                    let tiles = rows.div_ceil(S::ROWS_SINGLE);
                    let distance = match (rows, tiles) {
                        (..=2, _) => STREAM_AHEAD_BYTES,
                        (_, 1) => TILE_AHEAD_BYTES,
                        // There is time to fetch the next group, which is usually the thread's next task.
                        _ => size_of_val(panels),
                    };
                    let address = panels.as_ptr().wrapping_byte_add(distance).cast();
                    // The tiles share the work of fetching.
                    let mut ahead = Ahead { address, step: size_of::<Line>().div_ceil(tiles) };
                    for index in 0..tiles {
                        let rows = tile::rows(index, tiles, rows);
                        let (first, end) = (start + rows.start, start + rows.end);
                        let values = &from.values()[first * from.stride()..];
                        let inputs = Inputs { values, stride: from.stride(), count: end - first };
                        let mut sums = Sums::ZERO;
                        tile::multiply::<S, E>(simd, inputs, panels, &mut sums, &mut ahead);
                        self.finish(simd, &task, first, &sums.0[..end - first], (&to, stride));
                    }
                },
            );
        });
    }

    /// Writes the results of some of the task's rows.
    #[inline(always)]
    fn finish<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        first_row: usize,
        sums: &[[Lanes; 2]],
        (to, stride): (&Disjoint<'_, f32>, usize),
    ) {
        let Matrix { bias, activation, factor, out_features, .. } = *self.matrix;
        let (width, second_panel) = if self.matrix.is_gated() { (LANES, out_features) } else { (2 * LANES, LANES) };
        let mut biases = [simd.splat(0.0); 2];
        if let Some(bias) = bias {
            let values = layout::padded_values(&bias.nth(task.run.expert), self.packed_weights);
            for (bias, first) in biases.iter_mut().zip([0, second_panel]) {
                *bias = simd.load(&values[task.group * width + first..].as_chunks().0[0]);
            }
        }
        for (row, sums) in (first_row..).zip(sums) {
            let results = [simd.add(simd.load(&sums[0]), biases[0]), simd.add(simd.load(&sums[1]), biases[1])];
            // SAFETY: the runs do not overlap, and these columns of this run's rows belong to this task, which the pool
            // gives to one thread. They stay inside the row, because the stride is a whole number of groups.
            let out = unsafe { to.part(row * stride + self.first_column + task.group * width, width) };
            for (out, result) in out.as_chunks_mut().0.iter_mut().zip(activate(simd, activation, results)) {
                let result = simd.mul(result, simd.splat(factor));
                *out = simd.store(if self.accumulate { simd.add(simd.load(out), result) } else { result });
            }
        }
    }
}

/// A gated activation has only a first result.
#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, [first, second]: [S::Vector; 2]) -> [S::Vector; 2] {
    let one = simd.splat(1.0);
    match activation {
        Activation::None => [first, second],
        Activation::Gelu => [math::gelu(simd, first), math::gelu(simd, second)],
        Activation::GeluTanh => [math::gelu_tanh(simd, first), math::gelu_tanh(simd, second)],
        Activation::Sigmoid => [math::times_sigmoid(simd, one, first), math::times_sigmoid(simd, one, second)],
        Activation::Silu => [math::times_sigmoid(simd, first, first), math::times_sigmoid(simd, second, second)],
        Activation::SwiGlu => [math::times_sigmoid(simd, simd.mul(first, second), first), second],
        Activation::GeGlu => [simd.mul(math::gelu_tanh(simd, first), second), second],
        Activation::ClampedSwiGlu { alpha, limit } => {
            let gate = simd.min(simd.splat(limit), first);
            let up = simd.add(simd.min(simd.splat(limit), simd.max(simd.splat(-limit), second)), one);
            [math::times_sigmoid(simd, simd.mul(gate, up), simd.mul(gate, simd.splat(alpha))), second]
        }
    }
}

#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}
