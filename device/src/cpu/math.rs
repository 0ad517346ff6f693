//! Small vector kernels. Each sum keeps sixteen partial sums by position and joins them in lane order, so a run of
//! trailing zeros does not change it.

use super::simd::{LANES, Lanes, Simd};

/// Exactly zero from -88 down, and finite everywhere.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    // ln 2 in two parts, of which the first is short enough to multiply exactly.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let x = simd.min(simd.max(x, simd.splat(-88.0)), simd.splat(88.0));
    let rounded = simd.mul_add(x, simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
    let doublings = simd.sub(rounded, simd.splat(ROUNDER));
    let rest = simd.mul_add(doublings, simd.splat(-LN_2_HIGH), x);
    let rest = simd.mul_add(doublings, simd.splat(-LN_2_LOW), rest);
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.shift_into_exponent(rounded))
}

/// `factor * sigmoid(x)`
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, factor: S::Vector, x: S::Vector) -> S::Vector {
    simd.div(factor, simd.add(simd.splat(1.0), exp(simd, simd.sub(simd.splat(0.0), x))))
}

/// Multiplies each value by the sigmoid of its gate, or by its SiLU.
#[inline(always)]
pub fn gate<S: Simd, const SILU: bool>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let (value, gate) = (load_padded(simd, values), load_padded(simd, gates));
        let gated = simd.store(times_sigmoid(simd, if SILU { simd.mul(value, gate) } else { value }, gate));
        match values.first_chunk_mut() {
            Some(whole) => *whole = gated,
            None => values.copy_from_slice(&gated[..values.len()]),
        }
    }
}

/// Up to sixteen values, and zeros after them.
#[inline(always)]
fn load_padded<S: Simd>(simd: S, values: &[f32]) -> S::Vector {
    if let Some(whole) = values.first_chunk() {
        return simd.load(whole);
    }
    let mut lanes = [0.0; LANES];
    lanes[..values.len()].copy_from_slice(values);
    simd.load(&lanes)
}

/// Since `(1 + tanh(x)) / 2` is `sigmoid(2x)`.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let factor = simd.mul_add(simd.mul(x, x), simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE));
    times_sigmoid(simd, x, simd.mul(x, factor))
}

/// Replaces each value by `cap * tanh(value * scale / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, values: &mut [Lanes], scale: f32, cap: f32) {
    for lanes in values {
        let x = simd.load(lanes);
        let raised = times_sigmoid(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 * scale / cap)));
        // `exp` makes a number of anything, which would hide logits that are none.
        *lanes = simd.store(simd.mul_add(x, simd.splat(0.0), simd.sub(raised, simd.splat(cap))));
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// With the error function of Abramowitz and Stegun's formula 7.1.26, which is good to seven digits.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(x, simd.sub(zero, x));
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one));
    let mut series = simd.splat(1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = simd.mul_add(series, t, simd.splat(coefficient));
    }
    let tails = simd.mul(simd.mul(series, t), exp(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5))));
    simd.mul_add(simd.mul(size, simd.splat(-0.5)), tails, simd.max(zero, x))
}

#[inline(always)]
pub fn max<S: Simd>(simd: S, values: &[Lanes]) -> f32 {
    let mut max = simd.splat(f32::NEG_INFINITY);
    for lanes in values {
        max = simd.max(simd.load(lanes), max);
    }
    simd.store(max).into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// Replaces each value by `exp((value - max) * scale)`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, values: &mut [Lanes], max: f32, scale: f32) -> f32 {
    let mut sum = simd.splat(0.0);
    for lanes in values {
        let weights = exp(simd, simd.mul(simd.sub(simd.load(lanes), simd.splat(max)), simd.splat(scale)));
        *lanes = simd.store(weights);
        sum = simd.add(sum, weights);
    }
    simd.store(sum).iter().sum()
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (mut squares, (whole, rest)) = (simd.splat(0.0), values.as_chunks());
    for lanes in whole {
        squares = simd.mul_add(simd.load(lanes), simd.load(lanes), squares);
    }
    if !rest.is_empty() {
        let rest = load_padded(simd, rest);
        squares = simd.mul_add(rest, rest, squares);
    }
    simd.store(squares).iter().sum()
}

#[inline(always)]
pub fn rms_norm<S: Simd, const ADDS: bool>(simd: S, row: &[f32], scale: &[f32], epsilon: f32, out: &mut [f32]) {
    let factor = (sum_of_squares(simd, row) / row.len() as f32 + epsilon).sqrt().recip();
    for ((out, value), scale) in out.iter_mut().zip(row).zip(scale) {
        *out = if ADDS { *out + value * factor * scale } else { value * factor * scale };
    }
}

#[inline(always)]
pub fn rms_norm_in_place(row: &mut [f32], scale: Option<&[f32]>, epsilon: f32) {
    let factor = (mean(row, true) + epsilon).sqrt().recip();
    let Some(scale) = scale else { return self::scale(row, factor) };
    for (value, scale) in row.iter_mut().zip(scale) {
        *value = *value * factor * scale;
    }
}

#[inline(always)]
pub fn layer_norm(row: &mut [f32], scale: &[f32], shift: &[f32], epsilon: f32) {
    let centre = mean(row, false);
    for value in row.iter_mut() {
        *value -= centre;
    }
    rms_norm_in_place(row, Some(scale), epsilon);
    for (value, shift) in row.iter_mut().zip(shift) {
        *value += shift;
    }
}

/// For a row without padding.
#[inline(always)]
fn mean(row: &[f32], of_squares: bool) -> f32 {
    let (mut sums, (whole, rest)) = ([0.0; LANES], row.as_chunks::<LANES>());
    for lanes in whole {
        for (sum, &value) in sums.iter_mut().zip(lanes) {
            *sum += if of_squares { value * value } else { value };
        }
    }
    let rest = rest.iter().map(|&value| if of_squares { value * value } else { value });
    sums.into_iter().chain(rest).sum::<f32>() / row.len() as f32
}

/// `turns` holds `n` cosines, then as many sines. Rotates dimension `i` of a head with dimension `n + i`.
#[inline(always)]
pub fn rotate(head: &mut [f32], turns: &[f32]) {
    let ((cosines, sines), (first, second)) = (turns.split_at(turns.len() / 2), head.split_at_mut(turns.len() / 2));
    for (((first, second), cosine), sine) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
        (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::Portable;

    #[test]
    fn a_soft_cap_does_not_hide_what_is_no_number() {
        let mut values = [[f32::NAN; LANES], [f32::INFINITY; LANES], [-1e30; LANES]];
        soft_cap(Portable::<false>, &mut values, 1.0, 30.0);
        assert!(values[0][0].is_nan() && values[1][0].is_nan() && values[2][0] == -30.0);
    }
}
