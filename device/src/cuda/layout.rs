//! How matrices and KV pages lie in GPU memory.
//!
//! A matrix is a run of *groups* of 32 weight rows: 32 outputs or, in a gated matrix, the gate and the up rows of 16.
//! For each 32 steps of depth a group has four mma fragments, in the order in which a warp's lanes load them. The
//! depth is shuffled within those steps so that a lane's activations lie side by side too.

use rayon::prelude::*;

use crate::{Attention, Matrix, PAGE_TOKENS};

pub const GROUP: usize = 32;
const PANEL: usize = GROUP / 2;

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(GROUP)
}

pub fn groups(matrix: &Matrix) -> usize {
    matrix.outputs.div_ceil(if matrix.gated { PANEL } else { GROUP })
}

pub fn packed_bytes(matrix: &Matrix) -> usize {
    groups(matrix) * GROUP * padded(matrix.depth) * size_of::<u16>()
}

/// The 16-bit values of one layer in one page.
pub fn layer_values(shape: &Attention) -> usize {
    shape.kv_heads * 2 * PAGE_TOKENS * padded(shape.head_dim)
}

pub fn page_bytes(shape: &Attention) -> usize {
    shape.layers * layer_values(shape) * size_of::<u16>()
}

pub fn pack<E: Send>(
    matrix: &Matrix,
    values: &mut [u16],
    read: impl Fn(usize, &mut [u16]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    values.par_chunks_mut(GROUP * padded(matrix.depth)).enumerate().try_for_each(|(group, values)| {
        let mut weights = vec![0; matrix.depth];
        for row in 0..GROUP {
            let (output, part) =
                if matrix.gated { (group * PANEL + row % PANEL, row / PANEL) } else { (group * GROUP + row, 0) };
            if output < matrix.outputs {
                read(part * matrix.outputs + output, &mut weights)?;
                weights.iter().enumerate().for_each(|(step, &bits)| values[place(row, step)] = bits);
            }
        }
        Ok(())
    })
}

/// Where a group keeps a step of one of its rows. The `embed` kernel reads it back the same way.
fn place(row: usize, step: usize) -> usize {
    let fragment = step / GROUP * 4 + row / PANEL * 2 + step / 4 % 2;
    let lane = row % 8 * 4 + step / 8 % 4;
    (fragment * 32 + lane) * 8 + step / 2 % 2 * 4 + row / 8 % 2 * 2 + step % 2
}
