//! How matrices lie in the weight image.
//!
//! A matrix is a run of *groups*, each of two panels (see `tile`). They hold 32 consecutive outputs or, in a gated
//! matrix, the gate and the up rows of 16. Zeros pad the outputs to whole groups, and the depth to an even number.

use half::{bf16, f16};
use rayon::prelude::*;

use super::simd::{LANES, Line};
use crate::{Format, Matrix};

pub fn packed_bytes(matrix: &Matrix) -> usize {
    groups(matrix) * 2 * panel_lines(matrix) * size_of::<Line>()
}

/// Writes `matrix` into a zeroed image.
pub fn pack<E: Send>(
    matrix: &Matrix,
    image: &mut [u8],
    read: impl Fn(usize, &mut [u16]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut image[matrix.offset..][..packed_bytes(matrix)]);
    lines.par_chunks_mut(panel_lines(matrix)).enumerate().try_for_each(|(index, panel)| {
        let (first, part) = if matrix.gated { (index / 2 * LANES, index % 2) } else { (index * LANES, 0) };
        let mut row = vec![0; matrix.depth];
        for (lane, output) in (first..matrix.outputs).take(LANES).enumerate() {
            read(part * matrix.outputs + output, &mut row)?;
            for (step, &bits) in row.iter().enumerate() {
                panel[step / 2].0[place(matrix.format, lane, step)] = bits;
            }
        }
        Ok(())
    })
}

/// Reads one output's weights back, which lets one matrix be both the embedding table and the output head.
pub fn unpack_row(matrix: &Matrix, image: &[u8], output: usize, row: &mut [f32]) {
    let panel = &lines(matrix, image)[output / LANES * panel_lines(matrix)..];
    for (step, value) in row[..matrix.depth].iter_mut().enumerate() {
        let bits = panel[step / 2].0[place(matrix.format, output % LANES, step)];
        *value = match matrix.format {
            Format::Bf16 => bf16::from_bits(bits).to_f32(),
            Format::F16 => f16::from_bits(bits).to_f32(),
        };
    }
}

/// Where in its line a lane keeps a step of depth.
#[inline(always)]
pub fn place(format: Format, lane: usize, step: usize) -> usize {
    match format {
        Format::Bf16 => 2 * lane + step % 2,
        Format::F16 => step % 2 * LANES + lane,
    }
}

pub fn lines<'a>(matrix: &Matrix, image: &'a [u8]) -> &'a [Line] {
    bytemuck::cast_slice(&image[matrix.offset..][..packed_bytes(matrix)])
}

pub fn groups(matrix: &Matrix) -> usize {
    matrix.outputs.div_ceil(if matrix.gated { LANES } else { 2 * LANES })
}

pub fn panel_lines(matrix: &Matrix) -> usize {
    matrix.depth.div_ceil(2)
}
