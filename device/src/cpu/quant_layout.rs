//! Quantized matrices and activations: each 32 input features are small integers with one scale.
//!
//! A group of outputs (see `layout`) is a run of such blocks. Each has a line with both panels' F16 scales, then the
//! first panel's lines, then the second's. A line has four bytes for each lane. Integers are stored with [`bias`]
//! added, and with four bits, the second half of a block lies in the high halves of the first's bytes.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::simd::{LANES, Line};
use crate::{BLOCK, Format, QuantRow};

/// The runs of four steps in a block.
pub const QUADS: usize = BLOCK / 4;

/// One row's activations in one block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationBlock {
    /// Four values from -127 to 127 in each.
    pub quads: [i32; QUADS],
    pub scale: f32,
    /// What undoes the weights' bias in a dot product.
    pub correction: i32,
}

/// A panel's part has as many lines as a weight has bits.
pub const fn block_lines(bits: usize) -> usize {
    1 + 2 * bits
}

impl ActivationBlock {
    /// Values that are no numbers give a scale that is none.
    #[inline(always)]
    pub fn of(values: &[f32; BLOCK], weight_bits: usize) -> Self {
        /// Adding it rounds a small number, and leaves it in the lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let factor = if scale.is_normal() { 1.0 / scale } else { 0.0 };
        let (mut bytes, mut sum) = ([0i8; BLOCK], 0);
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = (value * factor + ROUNDER).to_bits() as i8;
            sum += i32::from(*byte);
        }
        Self { quads: bytemuck::cast(bytes), scale, correction: -(1 << (weight_bits - 1)) * sum }
    }
}

/// One output's weights in a group that is still zero there. `output` counts from the group's first.
pub fn pack_row(group: &mut [Line], output: usize, row: &QuantRow) {
    let bits = row.format.quantized_bits().expect("the matrix is quantized");
    let places: [_; QUADS] = std::array::from_fn(|quad| place(bits, output, 4 * quad));
    for ((lines, &scale), codes) in group.chunks_mut(block_lines(bits)).zip(&row.scales).zip(row.codes.chunks(BLOCK)) {
        lines[0].0[output] = f16::from_f32(scale).to_bits();
        let words: &mut [u32] = bytemuck::cast_slice_mut(lines);
        for (&codes, &(byte, shift)) in codes.as_chunks().0.iter().zip(&places) {
            words[byte / 4] |= u32::from_ne_bytes(codes) << shift;
        }
    }
}

pub fn unpack_row(group: &[Line], format: Format, output: usize, weights: &mut [f32]) {
    let bits = format.quantized_bits().expect("the matrix is quantized");
    for (lines, weights) in group.chunks(block_lines(bits)).zip(weights.chunks_mut(BLOCK)) {
        let (scale, bytes): (_, &[u8]) = (f16::from_bits(lines[0].0[output]).to_f32(), bytemuck::cast_slice(lines));
        for (step, weight) in weights.iter_mut().enumerate() {
            let (byte, shift) = place(bits, output, step);
            *weight = scale * format.encoding().unwrap().levels.of(bytes[byte] >> shift & u8::MAX >> (8 - bits));
        }
    }
}

/// The byte in a block's lines, and the bit at which a weight begins there.
fn place(bits: usize, output: usize, step: usize) -> (usize, usize) {
    let (panel, lane, quad) = (output / LANES, output % LANES, step / 4);
    ((1 + panel * bits + quad % bits) * size_of::<Line>() + 4 * lane + step % 4, quad / bits * bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_that_are_no_numbers_stay_none() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(
                !ActivationBlock::of(&std::array::from_fn(|step| if step == 5 { bad } else { 1.0 }), 8)
                    .scale
                    .is_finite()
            );
        }
    }
}
