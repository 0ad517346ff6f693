//! How matrices lie in the packed weights.
//!
//! A matrix is a run of *groups*, each of two panels (see `tile`). They hold 32 consecutive outputs or, in a gated
//! matrix, the gate and the up rows of 16. Zeros pad the outputs to whole groups, and the input features to an even
//! number. A quantized matrix has the same groups, with a [`QuantLayout`] inside.

use rayon::prelude::*;

use super::quant_layout::QuantLayout;
use super::simd::{LANES, Line};
use crate::{Format, Matrix, QuantRow, Vector};

pub fn packed_bytes(matrix: &Matrix) -> usize {
    groups(matrix) * group_lines(matrix) * size_of::<Line>()
}

/// Writes a 16-bit `matrix` into zeroed memory.
pub fn pack<E: Send>(
    matrix: &Matrix,
    packed_weights: &mut [u8],
    read: impl Fn(usize, &mut [u16]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let read = |output, row: &mut Vec<u16>| read(output, row);
    pack_rows(matrix, packed_weights, &vec![0; matrix.in_features], read, |group, output, row| {
        for (step, &bits) in row.iter().enumerate() {
            let (line, index) = place(matrix.format, output, step);
            group[line].0[index] = bits;
        }
    })
}

/// Writes a quantized `matrix` into zeroed memory.
pub fn pack_quantized<E: Send>(
    matrix: &Matrix,
    packed_weights: &mut [u8],
    read: impl Fn(usize, &mut QuantRow) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let layout = QuantLayout::of(matrix).expect("the matrix is quantized");
    let write = |group: &mut [Line], output, row: &QuantRow| layout.pack_row(group, output, row);
    pack_rows(matrix, packed_weights, &QuantRow::new(matrix.format, matrix.in_features), read, write)
}

fn pack_rows<T: Clone + Sync, E: Send>(
    matrix: &Matrix,
    packed_weights: &mut [u8],
    empty_row: &T,
    read: impl Fn(usize, &mut T) -> Result<(), E> + Sync,
    write: impl Fn(&mut [Line], usize, &T) + Sync,
) -> Result<(), E> {
    let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut packed_weights[matrix.offset..][..packed_bytes(matrix)]);
    lines.par_chunks_mut(group_lines(matrix)).enumerate().try_for_each(|(index, group)| {
        let mut row = empty_row.clone();
        for (panel, lane) in (0..2).flat_map(|panel| (0..LANES).map(move |lane| (panel, lane))) {
            let (output, part) =
                if matrix.is_gated() { (index * LANES + lane, panel) } else { ((2 * index + panel) * LANES + lane, 0) };
            if output < matrix.out_features {
                read(part * matrix.out_features + output, &mut row)?;
                write(group, panel * LANES + lane, &row);
            }
        }
        Ok(())
    })
}

/// Reads one output's weights back, which lets one matrix be both the embedding table and the output head.
pub fn unpack_row(matrix: &Matrix, packed_weights: &[u8], output: usize, row: &mut [f32]) {
    let (group, output) =
        (&lines(matrix, 1, packed_weights)[output / (2 * LANES) * group_lines(matrix)..], output % (2 * LANES));
    if let Some(layout) = QuantLayout::of(matrix) {
        let mut quantized = QuantRow::new(matrix.format, matrix.in_features);
        layout.unpack_row(group, output, &mut quantized);
        return quantized.dequantize(&mut row[..matrix.in_features]);
    }
    for (step, value) in row[..matrix.in_features].iter_mut().enumerate() {
        let (line, index) = place(matrix.format, output, step);
        *value = matrix.format.widen(group[line].0[index]);
    }
}

/// Where a 16-bit group keeps a step of one of its outputs: the line, and the place in it.
fn place(format: Format, output: usize, step: usize) -> (usize, usize) {
    if format == Format::F16 { (step, output) } else { (step / 2 * 2 + output / LANES, output % LANES * 2 + step % 2) }
}

/// Of this many matrices that follow each other.
pub fn lines<'a>(matrix: &Matrix, count: usize, packed_weights: &'a [u8]) -> &'a [Line] {
    bytemuck::cast_slice(&packed_weights[matrix.offset..][..count * packed_bytes(matrix)])
}

pub fn values<'a>(vector: &Vector, packed_weights: &'a [u8]) -> &'a [f32] {
    bytemuck::cast_slice(&packed_weights[vector.offset..][..vector.len * size_of::<f32>()])
}

pub fn padded_values<'a>(vector: &Vector, packed_weights: &'a [u8]) -> &'a [f32] {
    bytemuck::cast_slice(&packed_weights[vector.offset..][..vector.padded_bytes()])
}

pub fn groups(matrix: &Matrix) -> usize {
    matrix.out_features.div_ceil(if matrix.is_gated() { LANES } else { 2 * LANES })
}

pub fn group_lines(matrix: &Matrix) -> usize {
    QuantLayout::of(matrix).map_or(matrix.in_features.next_multiple_of(2), |layout| layout.group_lines())
}
