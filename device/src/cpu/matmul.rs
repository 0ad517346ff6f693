//! Matmuls of activations with packed matrices. One task computes one group of outputs for every row.

use super::disjoint::Disjoint;
use super::quant_matmul::{Quantized, STRIP_ROWS};
use super::rows::Rows;
use super::simd::{LANES, Lanes, Line, Simd};
use super::thread_pool::ThreadPool;
use super::tile::{self, Ahead, Encoding, Inputs, Sums};
use super::{layout, math};
use crate::quant::CpuKernel;
use crate::{Activation, Matrix, Vector};

/// How far ahead weights are fetched for one or two rows, and for one tile of more. Further than that is slower.
const STREAM_AHEAD_BYTES: usize = 2048;
const TILE_AHEAD_BYTES: usize = 6144;

pub struct Matmul<'a> {
    pub from: &'a Rows,
    pub matrix: &'a Matrix,
    pub packed_weights: &'a [u8],
    /// Adds to the destination instead of replacing it.
    pub accumulate: bool,
}

/// Room for activations that are rounded to suit a matrix.
#[derive(Default)]
pub struct Scratch {
    rounded: Rows,
    quantized: Quantized,
}

#[repr(align(64))]
struct StripSums([[[f32; LANES]; 2]; STRIP_ROWS]);

impl Matmul<'_> {
    pub fn compute<S: Simd>(&self, simd: S, pool: &mut ThreadPool, scratch: &mut Scratch, to: &mut Rows) {
        let Scratch { rounded, quantized } = scratch;
        match self.matrix.format.descriptor().cpu {
            CpuKernel::F16 => self.all_groups::<S, { tile::F16 }>(simd, pool, self.from, to),
            CpuKernel::Bf16 if S::DOTS_BF16 => {
                round_to_pairs(simd, pool, self.from, rounded);
                self.all_groups::<S, { tile::BF16_PAIRS }>(simd, pool, rounded, to);
            }
            CpuKernel::Bf16 => self.all_groups::<S, { tile::BF16 }>(simd, pool, self.from, to),
            CpuKernel::Int8 => self.all_quantized_groups::<S, 8>(simd, pool, quantized, to),
            CpuKernel::E2m1 => todo!(),
            CpuKernel::Int4 => self.all_quantized_groups::<S, 4>(simd, pool, quantized, to),
        }
    }

    fn all_quantized_groups<S: Simd, const BITS: usize>(
        &self,
        simd: S,
        pool: &mut ThreadPool,
        inputs: &mut Quantized,
        to: &mut Rows,
    ) {
        let (rows, stride) = (self.from.count(), to.stride());
        assert!(rows == to.count() && self.matrix.out_features <= stride);
        inputs.fill(simd, pool, self.from, self.matrix.in_features, BITS);
        let (lines, group_lines) = (layout::lines(self.matrix, self.packed_weights), layout::group_lines(self.matrix));
        let width = if self.matrix.is_gated() { LANES } else { 2 * LANES };
        let to = Disjoint::new(to.values_mut());
        pool.run(layout::groups(self.matrix), |group| {
            simd.enter(
                #[inline(always)]
                || {
                    let lines = &lines[group * group_lines..][..group_lines];
                    if rows == 1 {
                        // SAFETY: as in `all_groups`.
                        let out = unsafe { to.part(group * width, width) };
                        return self.finish(
                            simd,
                            group,
                            &inputs.multiply_one::<S, BITS>(simd, lines),
                            out.as_chunks_mut().0,
                        );
                    }
                    for first in (0..rows).step_by(STRIP_ROWS) {
                        let (strip, mut sums) =
                            (first..rows.min(first + STRIP_ROWS), StripSums([[[0.0; LANES]; 2]; STRIP_ROWS]));
                        let sums = &mut sums.0[..strip.len()];
                        inputs.multiply::<S, BITS>(simd, strip.clone(), lines, sums);
                        for (row, sums) in strip.zip(sums) {
                            // SAFETY: as in `all_groups`.
                            let out = unsafe { to.part(row * stride + group * width, width) };
                            self.finish(simd, group, sums, out.as_chunks_mut().0);
                        }
                    }
                },
            );
        });
    }

    fn all_groups<S: Simd, const E: Encoding>(&self, simd: S, pool: &mut ThreadPool, from: &Rows, to: &mut Rows) {
        let (rows, stride) = (from.count(), to.stride());
        assert!(
            rows == to.count() && self.matrix.out_features <= stride && self.matrix.in_features <= self.from.stride()
        );
        let (lines, group_lines) = (layout::lines(self.matrix, self.packed_weights), layout::group_lines(self.matrix));
        let width = if self.matrix.is_gated() { LANES } else { 2 * LANES };
        let tiles = rows.div_ceil(S::ROWS_SINGLE);
        let to = Disjoint::new(to.values_mut());
        pool.run(layout::groups(self.matrix), |group| {
            simd.enter(
                #[inline(always)]
                || {
                    let panels = &lines[group * group_lines..][..group_lines];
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
                        // Even tiles: eight rows as four and four keep the multipliers busier than six and two.
                        let (first, end) = (index * rows / tiles, (index + 1) * rows / tiles);
                        let values = &from.values()[first * from.stride()..];
                        let inputs = Inputs { values, stride: from.stride(), count: end - first };
                        let mut sums = Sums::ZERO;
                        tile::multiply::<S, E>(simd, inputs, panels, &mut sums, &mut ahead);
                        for (row, sums) in (first..end).zip(&sums.0) {
                            // SAFETY: these columns belong to this group, which the pool gives to one thread.
                            // They stay inside the row, because the stride is a whole number of groups.
                            let out = unsafe { to.part(row * stride + group * width, width) };
                            self.finish(simd, group, sums, out.as_chunks_mut().0);
                        }
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, group: usize, sums: &[[f32; LANES]; 2], out: &mut [[f32; LANES]]) {
        let mut results = [simd.load(&sums[0]), simd.load(&sums[1])];
        if let Some(Vector { offset, .. }) = self.matrix.bias {
            let bias: &[Lanes] =
                bytemuck::cast_slice(&self.packed_weights[offset + group * size_of_val(sums)..][..size_of_val(sums)]);
            results = [simd.add(results[0], simd.load(&bias[0])), simd.add(results[1], simd.load(&bias[1]))];
        }
        match self.matrix.activation {
            Activation::None => {}
            Activation::SwiGlu => results[0] = math::gate(simd, results[0], results[1]),
            Activation::Gelu => results = [math::gelu(simd, results[0]), math::gelu(simd, results[1])],
            _ => todo!(),
        }
        for (out, result) in out.iter_mut().zip(results) {
            *out = simd.store(if self.accumulate { simd.add(simd.load(out), result) } else { result });
        }
    }
}

/// Rounds each two neighbours to BF16, ties to even, and keeps them in the bits of one `f32`.
fn round_to_pairs<S: Simd>(simd: S, pool: &mut ThreadPool, from: &Rows, to: &mut Rows) {
    // An odd number of line pairs. Rows that lie a power of two apart would push each other out of the first cache.
    to.shape(from.count(), (from.stride() / 2).next_multiple_of(2 * LANES) | (2 * LANES));
    pool.each_row(to, |row, out| {
        simd.enter(
            #[inline(always)]
            || {
                for (out, &[first, second]) in out.iter_mut().zip(from.row(row).as_chunks().0) {
                    *out = f32::from_bits(round_to_bf16(first) | round_to_bf16(second) << 16);
                }
            },
        );
    });
}

#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
}
