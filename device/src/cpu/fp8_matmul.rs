//! Matmuls with FP8 matrices. Their levels fit no byte as integers, so each block is widened to F16 for `tile`.

use bytemuck::Zeroable;

use super::quant_layout::{QuantLayout, SLAB, SlabScales};
use super::simd::{LANES, Lanes, Line, Simd};
use super::tile::{self, Ahead, Inputs, Sums};
use crate::BLOCK;
use crate::quant::{E4M3_OVER_F16, e4m3_as_f16};

/// Input features that share a scale.
const SCALE_BLOCK: usize = 128;
const AHEAD_BYTES: usize = 8192;

/// Adds the matmuls of a strip's rows with one group of outputs to `sums`.
pub fn multiply<S: Simd>(
    simd: S,
    layout: &QuantLayout,
    in_features: usize,
    group: &[Line],
    inputs: Inputs<'_>,
    sums: &mut [[Lanes; 2]],
) {
    assert_eq!(layout.encoding.block, SCALE_BLOCK);
    let (mut scales, mut widened) = (SlabScales::ZERO, [Line::zeroed(); SCALE_BLOCK]);
    let tiles = inputs.count.div_ceil(S::ROWS_SINGLE);
    simd.enter(
        #[inline(always)]
        || {
            for index in 0..layout.slab_count {
                let slab = layout.slab(group, index);
                scales.read(simd, &layout.encoding, &slab);
                for (block, lines) in slab.codes.chunks(SCALE_BLOCK / 2).enumerate() {
                    let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut widened);
                    for (half, &code) in halves.iter_mut().zip(bytemuck::cast_slice(lines)) {
                        *half = e4m3_as_f16(code);
                    }
                    let feature = index * SLAB + block * SCALE_BLOCK;
                    let widened = &widened[..SCALE_BLOCK.min(in_features - feature)];
                    let address = lines.as_ptr().wrapping_byte_add(AHEAD_BYTES).cast();
                    let mut ahead = Ahead { address, step: (2 * LANES).div_ceil(tiles) };
                    for number in 0..tiles {
                        let (rows, mut dots) = (tile::rows(number, tiles, inputs.count), Sums::ZERO);
                        let values = &inputs.values[rows.start * inputs.stride + feature..];
                        let inputs = Inputs { values, count: rows.len(), ..inputs };
                        tile::multiply::<S, { tile::F16 }>(simd, inputs, widened, &mut dots, &mut ahead);
                        add_scaled(simd, &dots.0, &scales.scales[block * SCALE_BLOCK / BLOCK], &mut sums[rows]);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn add_scaled<S: Simd>(simd: S, dots: &[[Lanes; 2]], scales: &[Lanes; 2], sums: &mut [[Lanes; 2]]) {
    for (sums, dots) in sums.iter_mut().zip(dots) {
        for ((sum, dot), scale) in sums.iter_mut().zip(dots).zip(scales) {
            let scale = simd.mul(simd.load(scale), simd.splat(E4M3_OVER_F16));
            *sum = simd.store(simd.mul_add(simd.load(dot), scale, simd.load(sum)));
        }
    }
}
