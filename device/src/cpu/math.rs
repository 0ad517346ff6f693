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
