//! One KV head's keys and values for the positions of one page, as integer *levels* with a scale for each position.
//!
//! A block has a line of the keys' sizes and a line of the logarithms of the values' sizes, both in F16. Then comes a
//! *square* of keys for every 32 dimensions, and then as many of values. A head is padded with zeros.

use bytemuck::Pod;
use half::f16;

use super::softmax::{self, STRETCH_TOKENS, WEIGHT_BITS};
use crate::cpu::math;
use crate::cpu::page_layout::{SIZE_LINES, SQUARE};
use crate::cpu::simd::{LANES, Line, Pairs, Simd};

/// 32 inputs by 32 outputs, as `[input % 16][output][input / 16]`. For keys the inputs are dimensions and the outputs
/// are positions, and for values it is the other way round.
pub type Square<L> = [[[L; 2]; SQUARE]; LANES];

/// The integer of a [`crate::KvFormat`].
pub trait Level: Pod {
    const KEY_MAX: f32;
    const VALUE_MAX: f32;

    fn from_lowest_bits(bits: u32) -> Self;
    fn load<S: Simd>(simd: S, pairs: &Pairs<Self>) -> S::LoadedPairs;
    /// What is done to keys and queries alike before they are rounded. It changes no product of the two.
    fn transform(head: &mut [f32]);
    /// What the highest level stands for.
    fn key_size<S: Simd>(simd: S, key: &[f32]) -> f32;
}

impl Level for i16 {
    const KEY_MAX: f32 = i16::MAX as f32;
    /// As precise as F16, and small enough for a stretch's weighted sum to fit in `i32`.
    const VALUE_MAX: f32 = ((1 << (31 - WEIGHT_BITS)) / STRETCH_TOKENS - 1) as f32;

    #[inline(always)]
    fn from_lowest_bits(bits: u32) -> Self {
        bits as Self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, pairs: &Pairs<Self>) -> S::LoadedPairs {
        simd.load_pairs_i16(pairs)
    }

    #[inline(always)]
    fn transform(_: &mut [f32]) {}

    /// Queries are scaled in the same way. The levels of each then have a length of less than the root of 2^31, so
    /// their product fits in `i32`.
    #[inline(always)]
    fn key_size<S: Simd>(simd: S, key: &[f32]) -> f32 {
        largest(key).max(math::sum_of_squares(simd, key).sqrt() * 0.7075)
    }
}

impl Level for i8 {
    const KEY_MAX: f32 = i8::MAX as f32;
    const VALUE_MAX: f32 = i8::MAX as f32;

    #[inline(always)]
    fn from_lowest_bits(bits: u32) -> Self {
        bits as Self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, pairs: &Pairs<Self>) -> S::LoadedPairs {
        simd.load_pairs_i8(pairs)
    }

    /// Hadamard's.
    #[inline(always)]
    fn transform(head: &mut [f32]) {
        for part in head.as_chunks_mut::<SQUARE>().0 {
            for _ in 0..SQUARE.ilog2() {
                let before = *part;
                for (lane, after) in part.as_chunks_mut().0.iter_mut().enumerate() {
                    *after = [before[lane] + before[LANES + lane], before[lane] - before[LANES + lane]];
                }
            }
            math::scale(part, (SQUARE as f32).sqrt().recip());
        }
    }

    #[inline(always)]
    fn key_size<S: Simd>(_: S, key: &[f32]) -> f32 {
        largest(key)
    }
}

/// A block, to be read.
#[derive(Clone, Copy)]
pub struct Block<'a, L> {
    pub key_sizes: &'a Line,
    pub value_logs: &'a Line,
    pub squares: &'a [Square<L>],
    /// From here to the block that is fetched while this one is read. Pages lie apart, where the processor's own
    /// prefetcher cannot follow.
    pub ahead_bytes: isize,
}

impl<'a, L: Level> Block<'a, L> {
    #[inline(always)]
    pub fn new(lines: &'a [Line], ahead_bytes: isize) -> Self {
        let squares = bytemuck::cast_slice(&lines[SIZE_LINES..]);
        Self { key_sizes: &lines[0], value_logs: &lines[1], squares, ahead_bytes }
    }
}

/// `offset` is the position within the page.
#[inline(always)]
pub fn store_key<S: Simd, L: Level>(simd: S, key: &mut [f32], block: &mut [Line], offset: usize) {
    L::transform(key);
    let size = L::key_size(simd, key).max(f16::MIN_POSITIVE.to_f32_const());
    let stored = f16::from_f32((size * (1.0 + f16::EPSILON.to_f32_const())).min(f16::MAX.to_f32_const()));
    block[0].0[offset] = stored.to_bits();
    let factor = L::KEY_MAX / stored.to_f32().max(size);
    let squares: &mut [Square<L>] = bytemuck::cast_slice_mut(&mut block[SIZE_LINES..]);
    for (square, part) in squares.iter_mut().zip(key.as_chunks().0) {
        let levels = round(simd, part, factor, L::KEY_MAX);
        for (step, pairs) in square.iter_mut().enumerate() {
            pairs[offset] = [levels[step], levels[LANES + step]];
        }
    }
}

#[inline(always)]
pub fn store_value<S: Simd, L: Level>(simd: S, value: &[f32], block: &mut [Line], offset: usize) {
    /// More than the logarithm loses in F16.
    const MARGIN: f32 = 0.01;
    let logs = simd.narrow_f16(simd.splat(largest(value).log2() + MARGIN));
    block[1].0[offset] = logs[0];
    let factor = L::VALUE_MAX * simd.store(softmax::value_scales(simd, &logs).1)[0];
    let squares: &mut [Square<L>] = bytemuck::cast_slice_mut(&mut block[SIZE_LINES..]);
    for (square, part) in squares[value.len() / SQUARE..].iter_mut().zip(value.as_chunks().0) {
        for (pair, level) in square[offset % LANES].iter_mut().zip(round(simd, part, factor, L::VALUE_MAX)) {
            pair[offset / LANES] = level;
        }
    }
}

#[inline(always)]
fn round<S: Simd, L: Level>(simd: S, part: &[f32; SQUARE], factor: f32, max: f32) -> [L; SQUARE] {
    let mut levels = [L::zeroed(); SQUARE];
    for (levels, lanes) in levels.as_chunks_mut::<LANES>().0.iter_mut().zip(part.as_chunks().0) {
        let scaled = simd.mul(simd.load(lanes), simd.splat(factor));
        let bounded = simd.min(simd.max(scaled, simd.splat(-max)), simd.splat(max));
        for (level, rounded) in levels.iter_mut().zip(simd.store(simd.add(bounded, simd.splat(softmax::ROUNDER)))) {
            *level = L::from_lowest_bits(rounded.to_bits());
        }
    }
    levels
}

#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}
