//! A query's result over some of its positions, before the division that ends the softmax.

use std::f32::consts::LOG2_E;

use crate::cpu::math;
use crate::cpu::page_layout::SQUARE;
use crate::cpu::simd::{LANES, Lanes, Simd};

/// A row of weighted sums of levels, then a vector whose lanes add up to the denominator, and then a vector that begins
/// with the exponent of all those. The exponent is a whole number, so raising it rounds nothing.
pub struct Partial<'a>(pub &'a mut [Lanes]);

impl Partial<'_> {
    /// In `f32` values.
    pub fn width(squares: usize) -> usize {
        squares * SQUARE + 2 * LANES
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.0.fill([0.0; LANES]);
        self.0[self.0.len() - 1][0] = f32::NEG_INFINITY;
    }

    /// Adds to the denominator, and returns the factor for the sums that go with these `totals`.
    #[inline(always)]
    pub fn add_totals<S: Simd>(&mut self, simd: S, totals: S::Vector, exponent: f32) -> f32 {
        let (factor, own) = (self.make_room(exponent), &mut self.0[self.0.len() - 2]);
        *own = simd.store(simd.mul_add(totals, simd.splat(factor), simd.load(own)));
        factor
    }

    #[inline(always)]
    pub fn add<S: Simd>(&mut self, simd: S, other: &[Lanes]) {
        let ([exponent, ..], other) = other.split_last().expect("it has an exponent");
        let factor = simd.splat(self.make_room(*exponent));
        for (own, other) in self.0.iter_mut().zip(other) {
            *own = simd.store(simd.mul_add(simd.load(other), factor, simd.load(own)));
        }
    }

    /// `level_max` is the level of a value's size, and `sink` the score of one more position, whose value is zero.
    #[inline(always)]
    pub fn finish(&self, level_max: f32, sink: Option<f32>, out: &mut [f32]) {
        let [sums @ .., totals, [exponent, ..]] = &*self.0 else { unreachable!("it has totals and an exponent") };
        let total = totals.iter().sum::<f32>() + sink.map_or(0.0, |sink| (sink * LOG2_E - exponent).exp2());
        let factor = (total * level_max).recip();
        for (out, sum) in out.iter_mut().zip(sums.as_flattened()) {
            *out = sum * factor;
        }
    }

    /// Raises its exponent to at least this one, and returns the factor for terms that have this one.
    #[inline(always)]
    fn make_room(&mut self, exponent: f32) -> f32 {
        let ([own, ..], terms) = self.0.split_last_mut().expect("it has an exponent");
        if exponent > *own {
            math::scale(terms.as_flattened_mut(), power_of_two(*own - exponent));
            *own = exponent;
        }
        power_of_two(exponent - *own)
    }
}

/// Of a whole number up to zero. What is no number gives zero.
#[inline(always)]
fn power_of_two(exponent: f32) -> f32 {
    let biased = if exponent > -127.0 { exponent + 127.0 } else { 0.0 };
    f32::from_bits((biased + super::softmax::ROUNDER).to_bits() << 23)
}
