//! From the products of one query with a stretch of keys to the weights of their values.
//!
//! Scores are kept as logarithms to base two, and each includes the size of its value. So a weight multiplies the
//! value's levels as it is, and the weights that matter most to the result are the ones that keep most of their bits.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::block::{Block, Level};
use super::product::Inputs;
use crate::PAGE_TOKENS;
use crate::cpu::math;
use crate::cpu::simd::{LANES, Lanes, Simd};

/// The positions whose weights share an exponent.
pub const STRETCH_TOKENS: usize = STRETCH_RUNS * PAGE_TOKENS;
pub const STRETCH_RUNS: usize = 4;
/// The greatest weight of a stretch is at most two to this power, and at least half that.
pub const WEIGHT_BITS: usize = 13;
/// Adding it rounds a small number, and leaves it in the lowest bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// A number for each position of a run.
pub type RunLanes = [Lanes; 2];

/// What the blocks of a stretch say of each position.
#[derive(Default)]
#[repr(align(64))]
pub struct Scales([RunScales; STRETCH_RUNS]);

#[derive(Default)]
struct RunScales {
    key_sizes: RunLanes,
    value_logs: RunLanes,
    value_inverses: RunLanes,
}

impl Scales {
    #[inline(always)]
    pub fn read<S: Simd, L: Level>(&mut self, simd: S, run: usize, block: &Block<'_, L>) {
        let scales = &mut self.0[run];
        for half in 0..2 {
            let (logs, inverses) = value_scales(simd, &block.value_logs.0.as_chunks().0[half]);
            scales.key_sizes[half] = simd.store(simd.widen_f16(&block.key_sizes.0.as_chunks().0[half]));
            (scales.value_logs[half], scales.value_inverses[half]) = (simd.store(logs), simd.store(inverses));
        }
    }

    /// Turns the products of these runs into scores, and returns the exponent of their weights. `factor` leads from a
    /// product times its key's size to the model's score, and `visible` counts from the first of the runs.
    #[inline(always)]
    pub fn score<S: Simd>(
        &self,
        simd: S,
        (runs, products): (Range<usize>, &mut [RunLanes]),
        (factor, soft_cap): (f32, Option<f32>),
        visible: Range<usize>,
    ) -> f32 {
        let to_base_two = simd.splat(if soft_cap.is_some() { LOG2_E } else { factor * LOG2_E });
        for (products, scales) in products.iter_mut().zip(&self.0[runs]) {
            for (half, lanes) in products.iter_mut().enumerate() {
                let mut score = simd.mul(simd.load(lanes), simd.load(&scales.key_sizes[half]));
                if let Some(cap) = soft_cap {
                    let mut capped = [simd.store(score)];
                    math::soft_cap(simd, &mut capped, factor, cap);
                    score = simd.load(&capped[0]);
                }
                *lanes = simd.store(simd.mul_add(score, to_base_two, simd.load(&scales.value_logs[half])));
            }
        }
        let scores = products.as_flattened_mut();
        if visible.len() < scores.len() * LANES {
            scores.as_flattened_mut()[..visible.start].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[visible.end..].fill(f32::NEG_INFINITY);
        }
        ceiling(simd, scores) - WEIGHT_BITS as f32
    }

    /// Gives one row of a tile its weights, and returns what each lane adds to the softmax's denominator.
    #[inline(always)]
    pub fn weigh<S: Simd>(
        &self,
        simd: S,
        (runs, scores): (Range<usize>, &[RunLanes]),
        exponent: f32,
        (weights, row): (&mut [Inputs<S>], usize),
    ) -> S::Vector {
        let mut totals = simd.splat(0.0);
        for ((scores, scales), weights) in scores.iter().zip(&self.0[runs]).zip(weights) {
            let mut halves = [[0.0; LANES]; 2];
            for half in 0..2 {
                let weight = exp2(simd, simd.sub(simd.load(&scores[half]), simd.splat(exponent)));
                totals = simd.mul_add(weight, simd.load(&scales.value_inverses[half]), totals);
                halves[half] = simd.store(weight);
            }
            weights[row] = simd.pair_up(&halves[0], &halves[1]);
        }
        totals
    }
}

/// The logarithms of values' sizes, and the inverses of those sizes. They are finite whatever the bits, because a
/// position that a query may not see is multiplied by zero.
#[inline(always)]
pub fn value_scales<S: Simd>(simd: S, logs: &[u16; LANES]) -> (S::Vector, S::Vector) {
    const LOG_MAX: f32 = 30.0;
    let logs = simd.min(simd.max(simd.widen_f16(logs), simd.splat(-LOG_MAX)), simd.splat(LOG_MAX));
    (logs, exp2(simd, simd.sub(simd.splat(0.0), logs)))
}

/// A whole number that is no less than any score, and at most one more than the greatest.
#[inline(always)]
fn ceiling<S: Simd>(simd: S, scores: &[Lanes]) -> f32 {
    /// Far beyond any model's scores, and within what `ROUNDER` can round.
    const SCORE_MAX: f32 = (1 << 21) as f32;
    let mut max = simd.splat(-SCORE_MAX);
    for lanes in scores {
        max = simd.max(simd.load(lanes), max);
    }
    let raised = simd.add(simd.min(max, simd.splat(SCORE_MAX)), simd.splat(0.5));
    // As integers, which the compiler may compare in any order.
    let mut greatest = 0;
    for rounded in simd.store(simd.add(raised, simd.splat(ROUNDER))) {
        greatest = greatest.max(rounded.to_bits());
    }
    f32::from_bits(greatest) - ROUNDER
}

/// Good to one part in 13,000, which is as fine as a weight is rounded. It is exactly zero from -127 down, and for what
/// is no number.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (x, rounder) = (simd.max(x, simd.splat(-127.0)), simd.splat(ROUNDER + 127.0));
    let rounded = simd.add(x, rounder);
    let rest = simd.sub(x, simd.sub(rounded, rounder));
    let mut series = simd.splat(0.055_171_67);
    for coefficient in [0.242_611_12, 0.693_261, 0.999_928_1] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.shift_into_exponent(rounded))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::Portable;

    #[test]
    fn powers_of_two_are_close_and_end_in_zero() {
        let power = |x: f32| exp2(Portable::<false>, [x; LANES])[0];
        for x in (-100_000..30_000).map(|step| step as f32 / 1000.0) {
            assert!((power(x) / x.exp2() - 1.0).abs() < 1.0 / 13_000.0, "{x}");
        }
        assert_eq!([-127.0, f32::NEG_INFINITY, f32::NAN].map(power), [0.0; 3]);
    }
}
