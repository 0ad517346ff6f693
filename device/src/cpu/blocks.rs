//! Quantized matrices and activations: each 32 steps of depth are small integers with one scale.
//!
//! A group of outputs (see `layout`) is a run of such blocks. Each has a line with both panels' F16 scales, then the
//! first panel's lines, then the second's. A line has four bytes for each lane. Weights are stored with [`bias`]
//! added, and with four bits, the second half of a block lies in the high halves of the first's bytes.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::simd::{LANES, Line};

pub const BLOCK: usize = 32;
/// The runs of four steps in a block.
pub const QUADS: usize = BLOCK / 4;

/// One row's activations in one block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    /// Four values from -127 to 127 in each.
    pub quads: [i32; QUADS],
    pub scale: f32,
    /// What undoes the weights' bias in a dot product.
    pub correction: i32,
}

pub const fn bias(bits: usize) -> i32 {
    1 << (bits - 1)
}

/// A panel's part has as many lines as a weight has bits.
pub const fn block_lines(bits: usize) -> usize {
    1 + 2 * bits
}

impl Block {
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
        Self { quads: bytemuck::cast(bytes), scale, correction: -bias(weight_bits) * sum }
    }
}

/// One output's weights in a group that is still zero there. `output` counts from the group's first.
pub fn pack_row(group: &mut [Line], bits: usize, output: usize, weights: &[f32]) {
    for (lines, weights) in group.chunks_mut(block_lines(bits)).zip(weights.chunks(BLOCK)) {
        let scale = f16::from_f32(choose_scale(weights, bits));
        lines[0].0[output] = scale.to_bits();
        let (bytes, factor): (&mut [u8], _) = (bytemuck::cast_slice_mut(lines), inverse(scale.to_f32()));
        for (step, weight) in weights.iter().enumerate() {
            let (byte, shift) = place(bits, output, step);
            bytes[byte] |= ((level(weight * factor, bits) as i32 + bias(bits)) as u8) << shift;
        }
    }
}

pub fn unpack_row(group: &[Line], bits: usize, output: usize, weights: &mut [f32]) {
    for (lines, weights) in group.chunks(block_lines(bits)).zip(weights.chunks_mut(BLOCK)) {
        let (scale, bytes): (_, &[u8]) = (f16::from_bits(lines[0].0[output]).to_f32(), bytemuck::cast_slice(lines));
        for (step, weight) in weights.iter_mut().enumerate() {
            let (byte, shift) = place(bits, output, step);
            *weight = scale * ((i32::from(bytes[byte]) >> shift) % (1 << bits) - bias(bits)) as f32;
        }
    }
}

/// The byte in a block's lines, and the bit at which a weight begins there.
fn place(bits: usize, output: usize, step: usize) -> (usize, usize) {
    let (panel, lane, quad) = (output / LANES, output % LANES, step / 4);
    ((1 + panel * bits + quad % bits) * size_of::<Line>() + 4 * lane + step % 4, quad / bits * bits)
}

/// With four bits the weight of greatest size gets the lowest level, which has no opposite. The scale that follows
/// from that is then fitted to all of the block's levels.
fn choose_scale(weights: &[f32], bits: usize) -> f32 {
    let greatest = weights.iter().copied().max_by_key(|weight| weight.abs().to_bits()).unwrap_or(0.0);
    if bits == 8 || !greatest.is_normal() {
        return greatest.abs() / 127.0;
    }
    let factor = -bias(bits) as f32 / greatest;
    let (mut products, mut squares) = (0.0, 0.0);
    for weight in weights {
        // Large weights matter most.
        let (level, importance) = (level(weight * factor, bits), (weight * factor).powi(2));
        (products, squares) = (products + importance * level * weight, squares + importance * level * level);
    }
    products / squares
}

fn level(scaled: f32, bits: usize) -> f32 {
    scaled.round_ties_even().clamp(-bias(bits) as f32, (bias(bits) - 1) as f32)
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_come_back_within_a_level_whatever_their_size_and_their_neighbours() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (bits, tolerance) in [(8, 0.005), (4, 0.16)] {
            let sizes = (0..2 * LANES).map(|output| [0.0, 0.01, 1.0, 300.0][output % 4]);
            let rows: Vec<(f32, Vec<_>)> =
                sizes.map(|size| (size, (0..70).map(|_| (2.0 * rng.f32() - 1.0) * size).collect())).collect();
            let mut group = vec![Line::zeroed(); 3 * block_lines(bits)];
            rows.iter().enumerate().for_each(|(output, (_, row))| pack_row(&mut group, bits, output, row));
            for (output, (size, row)) in rows.iter().enumerate() {
                let mut read = [f32::NAN; 70];
                unpack_row(&group, bits, output, &mut read);
                assert!(row.iter().zip(read).all(|(weight, read)| (weight - read).abs() <= tolerance * size));
            }
        }
    }

    #[test]
    fn what_is_no_number_stays_none() {
        for (bad, bits) in [(f32::NAN, 8), (f32::INFINITY, 8), (f32::NAN, 4), (f32::NEG_INFINITY, 4)] {
            let values = std::array::from_fn(|step| if step == 5 { bad } else { 1.0 });
            assert!(!Block::of(&values, bits).scale.is_finite() && !choose_scale(&values, bits).is_finite());
        }
    }
}
