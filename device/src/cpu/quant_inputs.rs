//! A quantized matmul's activations: each 32 input features are rounded to eight bits, with one scale.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::disjoint::Disjoint;
use super::quant_codes::QUADS;
use super::rows::{Rows, Run, STRIP_ROWS};
use super::simd::{LANES, Simd};
use super::thread_pool::ThreadPool;
use crate::BLOCK;

/// With fewer, handing the rounding to other threads takes longer than doing it.
const SHARED_ROWS_MIN: usize = 8;

/// One row's activations in one block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// Four values from -127 to 127 in each.
    pub quads: [i32; QUADS],
    /// What each part's dot product starts from, which undoes the weights' bias.
    starts: [i32; 2],
    pub scale: f32,
    /// Of the rounded values, negated. It multiplies the weights' minimum.
    pub negated_sum: f32,
}

/// What the weights ask of their inputs.
#[derive(Clone, Copy)]
pub struct Rounding {
    /// How much greater than its level each weight is in the dot product.
    pub bias: i32,
    /// Whether a block has two parts, each with its own weight scale.
    pub has_halves: bool,
}

impl InputBlock {
    #[inline(always)]
    pub fn start(&self, quads: &Range<usize>) -> i32 {
        self.starts[usize::from(quads.start > 0)]
    }

    /// Values that are no numbers give a scale that is none.
    #[inline(always)]
    fn of<S: Simd>(simd: S, values: &[f32; BLOCK], Rounding { bias, has_halves }: Rounding) -> Self {
        /// Adding it rounds a small number, and leaves it in the lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let factor = if scale.is_normal() { 1.0 / scale } else { 0.0 };
        let (mut bytes, mut sums) = ([[0; LANES]; 2], [0; 2]);
        for ((bytes, sum), half) in bytes.iter_mut().zip(&mut sums).zip(values.as_chunks().0) {
            let rounded = simd.add(simd.mul(simd.load(half), simd.splat(factor)), simd.splat(ROUNDER));
            (*bytes, *sum) = simd.low_bytes(rounded);
        }
        let sum = sums[0] + sums[1];
        let starts = [-bias * if has_halves { sums[0] } else { sum }, -bias * sums[1]];
        Self { quads: bytemuck::cast(bytes), starts, scale, negated_sum: -scale * sum as f32 }
    }
}

/// Activations as blocks, one strip after another: each of a strip's rows' first, then each one's second, and so on.
#[derive(Default)]
pub struct QuantInputs {
    blocks: Vec<InputBlock>,
    strips: Vec<Range<usize>>,
    row_blocks: usize,
}

impl QuantInputs {
    pub fn fill<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut ThreadPool,
        from: &Rows,
        runs: &[Run],
        in_features: usize,
        rounding: Rounding,
    ) {
        self.row_blocks = in_features.div_ceil(BLOCK);
        self.fill_with(
            simd,
            pool,
            runs,
            from.count() >= SHARED_ROWS_MIN,
            #[inline(always)]
            |row, index| {
                let values = &from.row(row).as_chunks().0[index];
                let values =
                    if (index + 1) * BLOCK > in_features { &padded(&values[..in_features % BLOCK]) } else { values };
                InputBlock::of(simd, values, rounding)
            },
        );
    }

    /// Copies each row from its source in `from`, which is one run.
    pub fn gather<S: Simd>(&mut self, simd: S, pool: &mut ThreadPool, from: &Self, runs: &[Run], sources: &[usize]) {
        self.row_blocks = from.row_blocks;
        self.fill_with(simd, pool, runs, from.rows() >= SHARED_ROWS_MIN, |row, index| {
            let strip = &from.strips[sources[row] / STRIP_ROWS];
            from.of(strip)[index * strip.len() + sources[row] % STRIP_ROWS]
        });
    }

    fn rows(&self) -> usize {
        self.strips.last().map_or(0, |strip| strip.end)
    }

    fn fill_with<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut ThreadPool,
        runs: &[Run],
        is_shared: bool,
        block: impl Fn(usize, usize) -> InputBlock + Sync,
    ) {
        self.strips.clear();
        self.strips.extend(runs.iter().flat_map(Run::strips));
        let (count, strips) = (self.row_blocks, &self.strips);
        if self.blocks.len() < count * self.rows() {
            self.blocks.resize(count * self.rows(), InputBlock::zeroed());
        }
        // A task has some of a strip's blocks, of each row. A row's are neighbours in what it reads.
        const TASK_BLOCKS: usize = 16;
        let strip_tasks = count.div_ceil(TASK_BLOCKS);
        let blocks = Disjoint::new(&mut self.blocks);
        let work = |task: usize| {
            let (rows, first) = (strips[task / strip_tasks].clone(), task % strip_tasks * TASK_BLOCKS);
            let (indices, height) = (first..count.min(first + TASK_BLOCKS), rows.len());
            // SAFETY: `Matmul::compute` has checked that the runs do not overlap. Neither do their strips, nor the
            // tasks' blocks in a strip, and each task runs once.
            let blocks = unsafe { blocks.part(rows.start * count + first * height, indices.len() * height) };
            simd.enter(
                #[inline(always)]
                || {
                    for (place, row) in rows.enumerate() {
                        for index in indices.clone() {
                            blocks[(index - first) * height + place] = block(row, index);
                        }
                    }
                },
            );
        };
        let tasks = strips.len() * strip_tasks;
        if is_shared { pool.run(tasks, work) } else { (0..tasks).for_each(work) }
    }

    /// The blocks of one of the runs' strips.
    pub fn of(&self, strip: &Range<usize>) -> &[InputBlock] {
        &self.blocks[strip.start * self.row_blocks..strip.end * self.row_blocks]
    }
}

#[cold]
#[inline(never)]
fn padded(values: &[f32]) -> [f32; BLOCK] {
    std::array::from_fn(|step| values.get(step).copied().unwrap_or(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::Portable;

    #[test]
    fn activations_that_are_no_numbers_stay_none() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let values = std::array::from_fn(|step| if step == 5 { bad } else { 1.0 });
            assert!(
                !InputBlock::of(Portable::<false>, &values, Rounding { bias: 8, has_halves: false }).scale.is_finite()
            );
        }
    }
}
