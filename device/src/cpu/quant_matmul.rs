//! Matmuls with matrices whose levels are integers.
//!
//! A block's dot product is exact. A lane adds a slab's blocks strictly in the order of the input features, and then
//! their minimums. So here too, a sum has the same bits however many rows there are.
//!
//! The kernels know only how codes become bytes, and whether scales are for blocks or for their halves.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]

use std::array::{from_mut, from_ref};
use std::cell::Cell;
use std::ops::Range;

use super::quant_codes::{self, QUADS};
use super::quant_inputs::{InputBlock, Rounding};
use super::quant_layout::{QuantLayout, SLAB_BLOCKS, SlabScales};
use super::simd::{Lanes, Line, Simd};
use crate::{BLOCK, Levels, Offset};

/// How far ahead weights are fetched. It runs on into the next group, which is usually the thread's next task.
const AHEAD_BYTES: usize = 8192;

thread_local! {
    /// It is kept, because clearing it for each group would be a noticeable part of a decode.
    static SCALES: Cell<Option<Box<SlabScales>>> = const { Cell::new(None) };
}

pub struct QuantMatmul<S> {
    simd: S,
    layout: QuantLayout,
    pub rounding: Rounding,
    /// The bytes that codes stand for, four times over.
    table: Line,
    kernel: Kernel<S>,
}

/// Adds one slab's products to each row's sums.
type Kernel<S> = fn(S, &Operands<'_>, &mut [[Lanes; 2]]);

struct Operands<'a> {
    codes: &'a [Line],
    scales: &'a SlabScales,
    inputs: &'a [InputBlock],
    table: &'a Line,
}

impl<S: Simd> QuantMatmul<S> {
    pub fn new(simd: S, layout: QuantLayout) -> Self {
        let (encoding, has_halves) = (layout.encoding, layout.encoding.finest_block() < BLOCK);
        let byte_bias = if S::SIGNED_BYTES { 0 } else { 128 };
        let (bias, table) = match encoding.levels {
            Levels::Linear { zero } if encoding.bits == 8 => (i32::from(zero) - 128 + i32::from(byte_bias), None),
            Levels::Linear { zero } => (zero.into(), None),
            Levels::Table(levels) => (byte_bias.into(), Some(levels.map(|level| level.cast_unsigned() ^ byte_bias))),
            Levels::E4m3 => unreachable!("its levels are no integers"),
        };
        let kernel: Kernel<S> = match (encoding.bits, table.is_some(), has_halves) {
            (4, false, false) => multiply_slab::<S, 4, false, false, 4>,
            (5, false, false) => multiply_slab::<S, 5, false, false, 4>,
            (6, false, true) => multiply_slab::<S, 6, false, true, 2>,
            (8, false, false) => multiply_slab::<S, 8, false, false, 4>,
            (4, true, false) => multiply_slab::<S, 4, true, false, 4>,
            (4, true, true) => multiply_slab::<S, 4, true, true, 2>,
            _ => unreachable!("no kernel multiplies {encoding:?}"),
        };
        let rounding = Rounding { bias, has_halves };
        Self { simd, layout, rounding, table: bytemuck::cast([table.unwrap_or_default(); 4]), kernel }
    }

    /// Adds the matmuls of a strip's rows with one group of outputs to `sums`.
    pub fn multiply(&self, group: &[Line], inputs: &[InputBlock], sums: &mut [[Lanes; 2]]) {
        let Self { simd, layout, table, kernel, .. } = self;
        let (simd, rows) = (*simd, sums.len());
        let mut scales = SCALES.take().unwrap_or_else(|| Box::new(SlabScales::ZERO));
        simd.enter(
            #[inline(always)]
            || {
                for index in 0..layout.slab_count {
                    let slab = layout.slab(group, index);
                    let inputs = &inputs[index * SLAB_BLOCKS * rows..][..slab.shape.blocks * rows];
                    fetch(simd, slab.header);
                    scales.read(simd, &layout.encoding, &slab);
                    kernel(simd, &Operands { codes: slab.codes, scales: &scales, inputs, table }, sums);
                    if layout.encoding.offset != Offset::None {
                        subtract_minimums(simd, &scales.minimums[..slab.shape.blocks], inputs, sums);
                    }
                }
            },
        );
        SCALES.set(Some(scales));
    }
}

/// `ROWS` at a time make eight independent dot products, which keep the multipliers busy and still fit in registers.
fn multiply_slab<S: Simd, const BITS: usize, const TABLE: bool, const HALVES: bool, const ROWS: usize>(
    simd: S,
    operands: &Operands<'_>,
    sums: &mut [[Lanes; 2]],
) {
    // One row's sums stay in registers.
    if let [sums] = sums {
        return simd.enter(
            #[inline(always)]
            || {
                let mut totals = [*sums];
                for (block, input) in operands.inputs.iter().enumerate() {
                    let weights = open::<S, BITS, TABLE, HALVES>(simd, operands, block);
                    add::<S, BITS, TABLE, HALVES, 1>(simd, &weights, from_ref(input), &mut totals);
                }
                *sums = totals[0];
            },
        );
    }
    simd.enter(
        #[inline(always)]
        || {
            let (rows, (tile_sums, rest_sums)) = (sums.len(), sums.as_chunks_mut::<ROWS>());
            for block in 0..operands.codes.len() / (2 * BITS) {
                let weights = open::<S, BITS, TABLE, HALVES>(simd, operands, block);
                let (tiles, rest) = operands.inputs[block * rows..][..rows].as_chunks::<ROWS>();
                for (inputs, sums) in tiles.iter().zip(&mut *tile_sums) {
                    add::<S, BITS, TABLE, HALVES, ROWS>(simd, &weights, inputs, sums);
                }
                for (input, sums) in rest.iter().zip(&mut *rest_sums) {
                    add::<S, BITS, TABLE, HALVES, 1>(simd, &weights, from_ref(input), from_mut(sums));
                }
            }
        },
    );
}

/// One block of both panels.
struct Weights<S: Simd> {
    /// By panel and by quad.
    bytes: [[S::Bytes; QUADS]; 2],
    /// By half and by panel.
    scales: [[S::Vector; 2]; 2],
}

#[inline(always)]
fn open<S: Simd, const BITS: usize, const TABLE: bool, const HALVES: bool>(
    simd: S,
    &Operands { codes, scales, table, .. }: &Operands<'_>,
    block: usize,
) -> Weights<S> {
    let [first, second] = &codes.as_chunks::<BITS>().0.as_chunks().0[block];
    let bytes = [unpack::<S, BITS, TABLE>(simd, first, table), unpack::<S, BITS, TABLE>(simd, second, table)];
    let [first, second] = if HALVES { [2 * block, 2 * block + 1] } else { [block; 2] };
    let (first, second) = (&scales.scales[first], &scales.scales[second]);
    let scales = [[simd.load(&first[0]), simd.load(&first[1])], [simd.load(&second[0]), simd.load(&second[1])]];
    Weights { bytes, scales }
}

#[inline(always)]
fn unpack<S: Simd, const BITS: usize, const TABLE: bool>(
    simd: S,
    panel: &[Line; BITS],
    table: &Line,
) -> [S::Bytes; QUADS] {
    fetch(simd, panel);
    let mut quads = quant_codes::unpack(simd, panel);
    for quad in &mut quads {
        if TABLE {
            *quad = simd.look_up(table, *quad);
        } else if const { BITS == 8 && S::SIGNED_BYTES } {
            *quad = simd.xor(*quad, simd.splat_byte(0x80));
        }
    }
    quads
}

/// As many lines as are read, from further on.
#[inline(always)]
fn fetch<S: Simd>(simd: S, lines: &[Line]) {
    for line in lines {
        simd.prefetch_near(std::ptr::from_ref(line).wrapping_byte_add(AHEAD_BYTES).cast());
    }
}

#[inline(always)]
fn add<S: Simd, const BITS: usize, const TABLE: bool, const HALVES: bool, const ROWS: usize>(
    simd: S,
    Weights { bytes, scales }: &Weights<S>,
    inputs: &[InputBlock; ROWS],
    sums: &mut [[Lanes; 2]; ROWS],
) {
    let first = dot::<S, BITS, TABLE, ROWS>(simd, bytes, 0..if HALVES { QUADS / 2 } else { QUADS }, inputs);
    let second = if HALVES { dot::<S, BITS, TABLE, ROWS>(simd, bytes, QUADS / 2..QUADS, inputs) } else { first };
    for row in 0..ROWS {
        for panel in 0..2 {
            let mut product = simd.mul(first[row][panel], scales[0][panel]);
            if HALVES {
                product = simd.mul_add(second[row][panel], scales[1][panel], product);
            }
            let sum = &mut sums[row][panel];
            *sum = simd.store(simd.mul_add(product, simd.splat(inputs[row].scale), simd.load(sum)));
        }
    }
}

/// A table's levels have eight bits.
#[inline(always)]
fn dot<S: Simd, const BITS: usize, const TABLE: bool, const ROWS: usize>(
    simd: S,
    bytes: &[[S::Bytes; QUADS]; 2],
    quads: Range<usize>,
    inputs: &[InputBlock; ROWS],
) -> [[S::Vector; 2]; ROWS] {
    if TABLE {
        simd.dot_quads::<8, ROWS>(bytes, quads, inputs)
    } else {
        simd.dot_quads::<BITS, ROWS>(bytes, quads, inputs)
    }
}

#[inline(always)]
fn subtract_minimums<S: Simd>(simd: S, minimums: &[[Lanes; 2]], inputs: &[InputBlock], sums: &mut [[Lanes; 2]]) {
    let rows = sums.len();
    let (fours, rest) = sums.as_chunks_mut::<4>();
    for (index, sums) in fours.iter_mut().enumerate() {
        subtract_from_rows(simd, minimums, &inputs[4 * index..], rows, sums);
    }
    for (row, sums) in (4 * fours.len()..).zip(rest) {
        subtract_from_rows(simd, minimums, &inputs[row..], rows, from_mut(sums));
    }
}

/// A row's blocks are `stride` apart.
#[inline(always)]
fn subtract_from_rows<S: Simd, const ROWS: usize>(
    simd: S,
    minimums: &[[Lanes; 2]],
    inputs: &[InputBlock],
    stride: usize,
    sums: &mut [[Lanes; 2]; ROWS],
) {
    let mut totals = *sums;
    for (block, minimums) in minimums.iter().enumerate() {
        let inputs = &inputs[block * stride..][..ROWS];
        for row in 0..ROWS {
            for panel in 0..2 {
                let (minimum, total) = (simd.load(&minimums[panel]), &mut totals[row][panel]);
                *total = simd.store(simd.mul_add(minimum, simd.splat(inputs[row].negated_sum), simd.load(total)));
            }
        }
    }
    *sums = totals;
}
