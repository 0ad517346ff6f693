//! How matrices lie in GPU memory.
//!
//! A matrix is a run of *groups* of 32 weight rows: 32 outputs or, in a gated matrix, the gate and the up rows of 16.
//! For each *slab* of 64 input features a group has four *panels* of eight rows, as shared memory wants them.
//!
//! In BF16 a panel's rows follow each other, swizzled as in `activations.cuh`. Levels are in two's complement or in
//! E2M1, in the order of the lanes that unpack them, and the panel's scales follow them. `weights.cuh` reads both.
//! `encoding.rs` packs the other formats.

use rayon::prelude::*;

use super::encoding::{self, EncodingArgs};
use crate::{ALIGNMENT_BYTES, BLOCK, Format, Matrix, QuantRow};

pub const GROUP: usize = 32;
pub const SLAB: usize = 64;
const PANEL: usize = 8;
const GATED_OUTPUTS: usize = GROUP / 2;

/// How a kernel reads weights. Each value is the `KIND` of `weights.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Bf16 = 16,
    Int8 = 8,
    Int4 = 4,
    E2m1 = 32 + 4,
    /// By a description of their format.
    Encoded = 64 + 8,
}

impl Kind {
    /// `None` if no kernel can. The loader then converts the weights.
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::Bf16 => Some(Self::Bf16),
            Format::Q8_0 => Some(Self::Int8),
            Format::Q4_0 => Some(Self::Int4),
            Format::Mxfp4 => Some(Self::E2m1),
            _ => encoding::is_supported(format).then_some(Self::Encoded),
        }
    }

    /// The most that a weight has.
    pub fn bits(self) -> usize {
        self as usize % 32
    }

    /// The room in a stage for one group's slab.
    pub fn slab_bytes(self) -> usize {
        if self == Self::Encoded {
            encoding::SLAB_BYTES_MAX
        } else {
            GROUP / PANEL * panel_values(self.bits()) * size_of::<u16>()
        }
    }
}

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(SLAB)
}

/// They cover the padding too, so that a matmul leaves zeros there.
pub fn groups(matrix: &Matrix) -> usize {
    padded(matrix.out_features) / if matrix.is_gated() { GATED_OUTPUTS } else { GROUP }
}

pub fn weight_kind(matrix: &Matrix) -> Kind {
    Kind::of(matrix.format).expect("the loader converts a format that has no CUDA kernel")
}

/// Only for [`Kind::Encoded`].
pub fn encoding(matrix: &Matrix) -> Option<EncodingArgs> {
    EncodingArgs::new(matrix.format, matrix.in_features).filter(|_| weight_kind(matrix) == Kind::Encoded)
}

pub fn packed_bytes(matrix: &Matrix) -> usize {
    (groups(matrix) * group_values(matrix) * size_of::<u16>()).next_multiple_of(ALIGNMENT_BYTES)
}

/// In units of 16 bits, like the next two.
fn group_values(matrix: &Matrix) -> usize {
    let whole_slabs = padded(matrix.in_features) / SLAB * weight_kind(matrix).slab_bytes();
    encoding(matrix).map_or(whole_slabs, |encoding| encoding.group_bytes as usize) / size_of::<u16>()
}

fn panel_values(bits: usize) -> usize {
    scales_at(bits) + if bits < 16 { PANEL * SLAB / BLOCK } else { 0 }
}

fn scales_at(bits: usize) -> usize {
    PANEL * SLAB * bits / 16
}

pub fn pack<E: Send>(matrix: &Matrix, read: impl Fn(usize, &mut [u16]) -> Result<(), E> + Sync) -> Result<Vec<u16>, E> {
    assert_eq!(matrix.format, Format::Bf16, "the kernels read any 16-bit weight as BF16");
    let mut packed = vec![0; packed_bytes(matrix) / size_of::<u16>()];
    packed.par_chunks_exact_mut(group_values(matrix)).enumerate().try_for_each(|(group, slabs)| {
        let mut weights = vec![0; padded(matrix.in_features)];
        for (row, source) in sources(matrix, group) {
            read(source, &mut weights[..matrix.in_features])?;
            for (octet, weights) in weights.chunks_exact(8).enumerate() {
                let at = row % PANEL * SLAB + ((octet % 8) ^ (row % PANEL)) * 8;
                panel(slabs, 16, row, octet / 8)[at..][..8].copy_from_slice(weights);
            }
        }
        Ok(())
    })?;
    Ok(packed)
}

pub fn pack_quantized<E: Send>(
    matrix: &Matrix,
    read: impl Fn(usize, &mut QuantRow) -> Result<(), E> + Sync,
) -> Result<Vec<u16>, E> {
    let (mut packed, bits) = (vec![0; packed_bytes(matrix) / size_of::<u16>()], weight_kind(matrix).bits());
    let encoding = encoding(matrix);
    packed.par_chunks_exact_mut(group_values(matrix)).enumerate().try_for_each(|(group, slabs)| {
        let mut blocks = QuantRow::new(matrix.format, matrix.in_features);
        for (row, source) in sources(matrix, group) {
            read(source, &mut blocks)?;
            if let Some(encoding) = &encoding {
                encoding.put_row(bytemuck::cast_slice_mut(slabs), row, &blocks);
                continue;
            }
            for index in 0..blocks.scales.len() {
                put_block(panel(slabs, bits, row, index / 2), matrix, row % PANEL, index, &blocks);
            }
        }
        Ok(())
    })?;
    Ok(packed)
}

/// Each row of a group that is no padding, with its number among the rows that are read.
fn sources(matrix: &Matrix, group: usize) -> impl Iterator<Item = (usize, usize)> {
    let outputs = if matrix.is_gated() { GATED_OUTPUTS } else { GROUP };
    (0..GROUP).filter_map(move |row| {
        let (output, part) = (group * outputs + row % outputs, row / outputs);
        (output < matrix.out_features).then_some((row, part * matrix.out_features + output))
    })
}

fn panel(slabs: &mut [u16], bits: usize, row: usize, slab: usize) -> &mut [u16] {
    &mut slabs[(slab * GROUP + row) / PANEL * panel_values(bits)..][..panel_values(bits)]
}

/// Lane 4g + t has steps 2t and 2t + 1 of every eight of row g. Such a pair lies at the same place in the two halves of
/// a 32-bit word, so that one shift and one mask take out both. The four scales that a lane needs lie side by side.
fn put_block(panel: &mut [u16], matrix: &Matrix, row: usize, index: usize, weights: &QuantRow) {
    let (bits, format, block) = (weight_kind(matrix).bits(), matrix.format, index % 2);
    panel[scales_at(bits) + row / 2 * 4 + block * 2 + row % 2] = half::f16::from_f32(weights.scales[index]).to_bits();
    for (step, &code) in (block * BLOCK..).zip(&weights.codes[index * BLOCK..][..BLOCK]) {
        let (lane, pair) = (4 * row + step / 2 % 4, step / 8);
        let (word, shift) = (pair * bits / 16, pair * bits % 16);
        let code = if format == Format::Mxfp4 { code } else { code ^ 1 << (bits - 1) };
        panel[lane * bits + word * 2 + step % 2] |= (u16::from(code) & ((1 << bits) - 1)) << shift;
    }
}
