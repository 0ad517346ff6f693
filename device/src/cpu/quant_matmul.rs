//! Matmuls with quantized matrices.
//!
//! A block's dot product is an exact integer, and a lane adds its blocks strictly in the order of the input features.
//! So here too, a sum has the same bits however many rows there are.

use std::ops::Range;

use bytemuck::Zeroable;

use super::disjoint::Disjoint;
use super::quant_layout::{ActivationBlock, block_lines};
use super::rows::{Rows, Run};
use super::simd::{LANES, Lanes, Line, Simd};
use super::thread_pool::ThreadPool;
use crate::BLOCK;

/// A block's weights are unpacked once for this many rows, whose sums stay in the first cache.
pub const STRIP_ROWS: usize = 64;
/// How far ahead weights are fetched. It runs on into the next group, which is usually the thread's next task.
const AHEAD_BYTES: usize = 8192;
/// More rows need the first cache for themselves, and hide the wait for the second.
const NEAR_ROWS_MAX: usize = 32;
/// With fewer, handing the rounding to other threads takes longer than doing it.
const SHARED_ROWS_MIN: usize = 8;

/// Activations as blocks, one run after another: each of a run's rows' first, then each one's second, and so on.
#[derive(Default)]
pub struct Quantized {
    blocks: Vec<ActivationBlock>,
    rows: usize,
    row_blocks: usize,
}

impl Quantized {
    pub fn fill<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut ThreadPool,
        from: &Rows,
        runs: &[Run],
        in_features: usize,
        weight_bits: usize,
    ) {
        self.row_blocks = in_features.div_ceil(BLOCK);
        self.fill_with(
            simd,
            pool,
            runs,
            from.count() >= SHARED_ROWS_MIN,
            #[inline(always)]
            |row, index| {
                let mut values = from.row(row).as_chunks().0[index];
                if (index + 1) * BLOCK > in_features {
                    values[in_features % BLOCK..].fill(0.0);
                }
                ActivationBlock::of(&values, weight_bits)
            },
        );
    }

    /// Copies each row from its source in `from`, which is one run.
    pub fn gather<S: Simd>(&mut self, simd: S, pool: &mut ThreadPool, from: &Self, runs: &[Run], sources: &[usize]) {
        self.row_blocks = from.row_blocks;
        let rows = from.rows;
        self.fill_with(simd, pool, runs, rows >= SHARED_ROWS_MIN, |row, index| {
            from.blocks[index * rows + sources[row]]
        });
    }

    fn fill_with<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut ThreadPool,
        runs: &[Run],
        is_shared: bool,
        block: impl Fn(usize, usize) -> ActivationBlock + Sync,
    ) {
        let count = self.row_blocks;
        self.rows = runs.last().map_or(0, |run| run.rows.end);
        let len = count * self.rows;
        if self.blocks.len() < len {
            self.blocks.resize(len, ActivationBlock::zeroed());
        }
        // A run's blocks of one index. With many runs, a task has all of one.
        let columns = runs.len() * count;
        let tasks = if is_shared { if runs.len() == 1 { count } else { runs.len() } } else { 1 };
        let blocks = Disjoint::new(&mut self.blocks);
        pool.run(tasks, |task| {
            simd.enter(
                #[inline(always)]
                || {
                    for column in task * columns / tasks..(task + 1) * columns / tasks {
                        let (rows, index) = (runs[column / count].rows.clone(), column % count);
                        // SAFETY: `Matmul::compute` has checked that the runs do not overlap. Neither do the tasks'
                        // columns, and the pool runs each task once.
                        let blocks = unsafe { blocks.part(rows.start * count + index * rows.len(), rows.len()) };
                        for (row, out) in rows.zip(blocks) {
                            *out = block(row, index);
                        }
                    }
                },
            );
        });
    }

    #[inline(always)]
    pub fn of(&self, run: &Run) -> QuantizedRun<'_> {
        let blocks = &self.blocks[run.rows.start * self.row_blocks..run.rows.end * self.row_blocks];
        QuantizedRun { blocks, rows: run.rows.len() }
    }
}

pub struct QuantizedRun<'a> {
    blocks: &'a [ActivationBlock],
    rows: usize,
}

/// With `E2M1`, four bits are looked up, and then multiplied as eight.
impl QuantizedRun<'_> {
    /// The matmuls of the only row with one group of outputs. Its sums stay in registers.
    #[inline(always)]
    pub fn multiply_one<S: Simd, const BITS: usize, const E2M1: bool>(&self, simd: S, group: &[Line]) -> [Lanes; 2] {
        let mut sums = [[[0.0; LANES]; 2]];
        for (lines, block) in group.chunks_exact(block_lines(BITS)).zip(self.blocks) {
            let (scales, weights) = open::<S, BITS, E2M1>(simd, lines, S::ONE_ROW_AHEAD_BYTES, false);
            add::<S, BITS, E2M1, 1>(simd, &weights, scales, std::array::from_ref(block), &mut sums);
        }
        sums[0]
    }

    /// Adds the matmuls of some `rows` with one group of outputs to `sums`.
    #[inline(always)]
    pub fn multiply<S: Simd, const BITS: usize, const E2M1: bool>(
        &self,
        simd: S,
        rows: Range<usize>,
        group: &[Line],
        sums: &mut [[Lanes; 2]],
    ) {
        for (lines, blocks) in group.chunks_exact(block_lines(BITS)).zip(self.blocks.chunks_exact(self.rows)) {
            let (scales, weights) = open::<S, BITS, E2M1>(simd, lines, AHEAD_BYTES, self.rows <= NEAR_ROWS_MAX);
            let ((fours, rest), (four_sums, rest_sums)) =
                (blocks[rows.clone()].as_chunks::<4>(), sums.as_chunks_mut::<4>());
            for (blocks, sums) in fours.iter().zip(four_sums) {
                add::<S, BITS, E2M1, 4>(simd, &weights, scales, blocks, sums);
            }
            for (block, sums) in rest.iter().zip(rest_sums) {
                add::<S, BITS, E2M1, 1>(
                    simd,
                    &weights,
                    scales,
                    std::array::from_ref(block),
                    std::array::from_mut(sums),
                );
            }
        }
    }
}

/// A block's scales and weights. It fetches as many lines from further on, a panel's worth at a time.
#[inline(always)]
fn open<S: Simd, const BITS: usize, const E2M1: bool>(
    simd: S,
    lines: &[Line],
    ahead_bytes: usize,
    is_near: bool,
) -> ([S::Vector; 2], [S::Unpacked; 2]) {
    let (halves, panels) = (lines[0].0.as_chunks::<LANES>().0, lines[1..].as_chunks::<BITS>().0);
    let scales = [simd.widen_f16(&halves[0]), simd.widen_f16(&halves[1])];
    let ahead = lines.as_ptr().wrapping_byte_add(ahead_bytes);
    fetch(simd, ahead, 0..BITS, is_near);
    let first = simd.unpack(&panels[0]);
    fetch(simd, ahead, BITS..block_lines(BITS), is_near);
    let second = simd.unpack(&panels[1]);
    (scales, if E2M1 { [simd.look_up_e2m1(first), simd.look_up_e2m1(second)] } else { [first, second] })
}

#[inline(always)]
fn fetch<S: Simd>(simd: S, first: *const Line, lines: Range<usize>, is_near: bool) {
    for line in lines {
        let address = first.wrapping_add(line).cast();
        if is_near { simd.prefetch_near(address) } else { simd.prefetch(address) }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
fn add<S: Simd, const BITS: usize, const E2M1: bool, const ROWS: usize>(
    simd: S,
    weights: &[S::Unpacked; 2],
    scales: [S::Vector; 2],
    blocks: &[ActivationBlock; ROWS],
    sums: &mut [[Lanes; 2]; ROWS],
) {
    let dots =
        if E2M1 { simd.dot_blocks::<8, ROWS>(weights, blocks) } else { simd.dot_blocks::<BITS, ROWS>(weights, blocks) };
    for row in 0..ROWS {
        for panel in 0..2 {
            let (scale, sum) = (simd.mul(scales[panel], simd.splat(blocks[row].scale)), &mut sums[row][panel]);
            *sum = simd.store(simd.mul_add(dots[row][panel], scale, simd.load(sum)));
        }
    }
}
