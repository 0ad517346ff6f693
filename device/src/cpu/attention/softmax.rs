//! From the products of a tile of queries with a stretch of keys to the weights of their values.
//!
//! Scores are kept as logarithms to base two, and each includes the size of its value. So a weight multiplies the
//! value's levels as it is, and the weights that matter most to the result are the ones that keep most of their bits.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::block::{Block, Level};
use super::product::{Inputs, TILE_ROWS_MAX};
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
/// Far beyond any model's scores, and within what [`ROUNDER`] can round.
const SCORE_MAX: f32 = (1 << 21) as f32;

/// A number for each position of a run.
type RunLanes = [Lanes; 2];

pub struct Query {
    pub visible: Range<usize>,
    /// From a product of levels, times the key's size, to the model's score.
    pub factor: f32,
}

/// One tile's work on one stretch. Runs count from the stretch's first.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Softmax {
    scales: [Scales; STRETCH_RUNS],
    /// Products at first.
    scores: [[RunLanes; TILE_ROWS_MAX]; STRETCH_RUNS],
    maxima: [Lanes; TILE_ROWS_MAX],
    /// What each lane adds to each row's denominator.
    pub totals: [Lanes; TILE_ROWS_MAX],
    /// Of each row's weights and totals.
    pub exponents: [f32; TILE_ROWS_MAX],
}

/// What a block says of each position.
#[derive(Clone, Copy, Default)]
struct Scales {
    key_sizes: RunLanes,
    value_logs: RunLanes,
    value_inverses: RunLanes,
}

impl Softmax {
    /// They serve every tile.
    #[inline(always)]
    pub fn read_scales<S: Simd, L: Level>(&mut self, simd: S, run: usize, block: &Block<'_, L>) {
        let scales = &mut self.scales[run];
        for half in 0..2 {
            let (logs, inverses) = value_scales(simd, &block.value_logs.0.as_chunks().0[half]);
            scales.key_sizes[half] = simd.store(simd.widen_f16(&block.key_sizes.0.as_chunks().0[half]));
            (scales.value_logs[half], scales.value_inverses[half]) = (simd.store(logs), simd.store(inverses));
        }
    }

    /// Where the products go: two vectors for each row.
    #[inline(always)]
    pub fn products(&mut self, run: usize) -> &mut [Lanes] {
        self.scores[run].as_flattened_mut()
    }

    /// Turns the products of some runs into weights. The stretch begins at the position `start`.
    pub fn compute<S: Simd>(
        &mut self,
        simd: S,
        (start, runs): (usize, Range<usize>),
        queries: &[Query],
        soft_cap: Option<f32>,
        weights: &mut [Inputs<S>],
    ) {
        let (first, last) = (&queries[0].visible, &queries[queries.len() - 1].visible);
        simd.enter(
            #[inline(always)]
            || {
                self.maxima = [simd.store(simd.splat(-SCORE_MAX)); TILE_ROWS_MAX];
                for run in runs.clone() {
                    let start = start + run * PAGE_TOKENS;
                    if soft_cap.is_none() && last.start <= start && start + PAGE_TOKENS <= first.end {
                        self.score::<S, false>(simd, run, start, queries, None);
                    } else {
                        self.score::<S, true>(simd, run, start, queries, soft_cap);
                    }
                }
                for (exponent, maxima) in self.exponents.iter_mut().zip(&self.maxima[..queries.len()]) {
                    *exponent = ceiling(simd, maxima) - WEIGHT_BITS as f32;
                }
                for row in 0..queries.len() {
                    self.weigh(simd, runs.clone(), row, weights);
                }
            },
        );
    }

    #[inline(always)]
    fn score<S: Simd, const MASKS: bool>(
        &mut self,
        simd: S,
        run: usize,
        start: usize,
        queries: &[Query],
        soft_cap: Option<f32>,
    ) {
        let Scales { key_sizes, value_logs, .. } = self.scales[run];
        for ((query, scores), maxima) in queries.iter().zip(&mut self.scores[run]).zip(&mut self.maxima) {
            let to_base_two = simd.splat(if soft_cap.is_some() { LOG2_E } else { query.factor * LOG2_E });
            let mut max = simd.load(maxima);
            for (half, lanes) in scores.iter_mut().enumerate() {
                let mut score = simd.mul(simd.load(lanes), simd.load(&key_sizes[half]));
                if let Some(cap) = soft_cap {
                    let mut capped = [simd.store(score)];
                    math::soft_cap(simd, &mut capped, query.factor, cap);
                    score = simd.load(&capped[0]);
                }
                score = simd.mul_add(score, to_base_two, simd.load(&value_logs[half]));
                if MASKS {
                    score = mask(simd, score, start + half * LANES, &query.visible);
                }
                (*lanes, max) = (simd.store(score), simd.max(score, max));
            }
            *maxima = simd.store(max);
        }
    }

    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, runs: Range<usize>, row: usize, weights: &mut [Inputs<S>]) {
        let (mut totals, exponent) = (simd.splat(0.0), self.exponents[row]);
        for ((scores, scales), weights) in self.scores[runs.clone()].iter().zip(&self.scales[runs]).zip(weights) {
            let halves =
                [exp2(simd, simd.load(&scores[row][0]), exponent), exp2(simd, simd.load(&scores[row][1]), exponent)];
            for (weight, inverses) in halves.iter().zip(&scales.value_inverses) {
                totals = simd.mul_add(*weight, simd.load(inverses), totals);
            }
            weights[row] = simd.pair_up(&simd.store(halves[0]), &simd.store(halves[1]));
        }
        self.totals[row] = simd.store(totals);
    }
}

/// Makes minus infinity of the scores that are not visible or are no numbers. The first lane is the position `start`.
#[inline(always)]
fn mask<S: Simd>(simd: S, scores: S::Vector, start: usize, visible: &Range<usize>) -> S::Vector {
    /// Any sixteen in a row are limits that let through only the lanes from, or only those before, some lane.
    static LIMITS: [[f32; LANES]; 3] = [[f32::NEG_INFINITY; LANES], [f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]];
    let (first, end) = (visible.start.saturating_sub(start).min(LANES), visible.end.saturating_sub(start).min(LANES));
    let mut scores = simd.max(scores, simd.splat(f32::NEG_INFINITY));
    for offset in [LANES - first, 2 * LANES - end] {
        scores = simd.min(scores, simd.load(LIMITS.as_flattened()[offset..].first_chunk().expect("they are there")));
    }
    scores
}

/// The logarithms of values' sizes, and the inverses of those sizes. They are finite whatever the bits, because a
/// position that a query may not see is multiplied by zero.
#[inline(always)]
pub fn value_scales<S: Simd>(simd: S, logs: &[u16; LANES]) -> (S::Vector, S::Vector) {
    const LOG_MAX: f32 = 30.0;
    let logs = simd.min(simd.max(simd.widen_f16(logs), simd.splat(-LOG_MAX)), simd.splat(LOG_MAX));
    (logs, exp2(simd, simd.sub(simd.splat(0.0), logs), 0.0))
}

/// A whole number that is no less than any score, and at most one more than the greatest.
#[inline(always)]
fn ceiling<S: Simd>(simd: S, scores: &Lanes) -> f32 {
    let raised = simd.add(simd.min(simd.load(scores), simd.splat(SCORE_MAX)), simd.splat(0.5));
    // As integers, which the compiler may compare in any order.
    let mut greatest = 0;
    for rounded in simd.store(simd.add(raised, simd.splat(ROUNDER))) {
        greatest = greatest.max(rounded.to_bits());
    }
    f32::from_bits(greatest) - ROUNDER
}

/// Two to the power of `x - whole`, good to one part in 13,000, which is as fine as a weight is rounded. It is exactly
/// zero from -127 down, and for what is no number.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::Vector, whole: f32) -> S::Vector {
    let (x, rounder) = (simd.max(x, simd.splat(whole - 127.0)), simd.splat(ROUNDER + 127.0 - whole));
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
        let power = |x: f32| exp2(Portable::<false>, [x; LANES], 0.0)[0];
        for x in (-100_000..30_000).map(|step| step as f32 / 1000.0) {
            assert!((power(x) / x.exp2() - 1.0).abs() < 1.0 / 13_000.0, "{x}");
        }
        assert_eq!([-127.0, f32::NEG_INFINITY, f32::NAN].map(power), [0.0; 3]);
    }
}
