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

/// `silu(gate) * up`
#[inline(always)]
pub fn gate<S: Simd>(simd: S, gate: S::Vector, up: S::Vector) -> S::Vector {
    let decay = exp(simd, simd.sub(simd.splat(0.0), gate));
    simd.div(simd.mul(gate, up), simd.add(simd.splat(1.0), decay))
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

/// `row` may be longer than `scale`, if the rest is zeros.
#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, row: &[f32], scale: &[f32], epsilon: f32, out: &mut [f32]) {
    let mut squares = simd.splat(0.0);
    for lanes in row.as_chunks::<LANES>().0 {
        squares = simd.mul_add(simd.load(lanes), simd.load(lanes), squares);
    }
    let mean = simd.store(squares).iter().sum::<f32>() / scale.len() as f32;
    let factor = (mean + epsilon).sqrt().recip();
    for ((out, value), scale) in out.iter_mut().zip(row).zip(scale) {
        *out = value * factor * scale;
    }
}

#[inline(always)]
pub fn rms_norm_in_place(row: &mut [f32], scale: &[f32], epsilon: f32) {
    let factor = (mean(row, true) + epsilon).sqrt().recip();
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
    rms_norm_in_place(row, scale, epsilon);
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

/// Rotates dimension `i` of a head with dimension `i + half`. `turns` holds the cosines, then the sines.
#[inline(always)]
pub fn rotate(head: &[f32], turns: &[f32], out: &mut [f32]) {
    let half = head.len() / 2;
    let (first, second) = head.split_at(half);
    let (cosines, sines) = turns[..2 * half].split_at(half);
    let (first_out, second_out) = out[..2 * half].split_at_mut(half);
    for i in 0..half {
        first_out[i] = first[i] * cosines[i] - second[i] * sines[i];
        second_out[i] = second[i] * cosines[i] + first[i] * sines[i];
    }
}
