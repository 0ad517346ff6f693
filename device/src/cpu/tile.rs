//! The inner loop of the matmuls with 16-bit weights.
//!
//! A *panel* holds sixteen outputs, one in each lane, and a *group* two panels, interleaved so that memory is read as one
//! stream. A lane adds its products strictly in the order of the input features, so a sum has the same bits however
//! many rows share the tile.

use std::ops::Range;

use super::simd::{LANES, Lanes, Line, Simd};

pub const TILE_ROWS_MAX: usize = 12;

/// The running sums of a tile: for each row, one vector for each of two panels.
#[repr(align(64))]
pub struct Sums(pub [[Lanes; 2]; TILE_ROWS_MAX]);

impl Sums {
    pub const ZERO: Self = Self([[[0.0; LANES]; 2]; TILE_ROWS_MAX]);
}

/// The left side of a tile: `count` rows, `stride` values apart.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub count: usize,
}

/// Memory to fetch while a tile computes: `step` bytes further on for each line that it reads.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub address: *const u8,
    pub step: usize,
}

/// How a group's lines are laid out and multiplied.
pub type Encoding = u8;
/// A line for each input feature, with both panels' F16 values.
pub const F16: Encoding = 0;
/// For each two input features, a line for each panel, with each lane's two BF16 values side by side.
pub const BF16: Encoding = 1;
/// As [`BF16`], and each input holds a pair of BF16 values too.
pub const BF16_PAIRS: Encoding = 2;

/// One of some even tiles' rows: eight as four and four keep the multipliers busier than as six and two.
#[inline(always)]
pub fn rows(index: usize, tiles: usize, rows: usize) -> Range<usize> {
    index * rows / tiles..(index + 1) * rows / tiles
}

/// Adds `inputs × group` to `sums`. There may be up to `S::ROWS_SINGLE` rows.
#[inline(always)]
pub fn multiply<S: Simd, const E: Encoding>(
    simd: S,
    inputs: Inputs<'_>,
    group: &[Line],
    sums: &mut Sums,
    ahead: &mut Ahead,
) {
    macro_rules! by_row_count {
        ($($rows:literal)*) => {
            match inputs.count {
                $($rows if $rows <= S::ROWS_PAIRED => tile::<S, E, $rows, 2>(simd, inputs, group, sums, 0, ahead),
                $rows if $rows <= S::ROWS_SINGLE => {
                    tile::<S, E, $rows, 1>(simd, inputs, group, sums, 0, ahead);
                    tile::<S, E, $rows, 1>(simd, inputs, group, sums, 1, ahead);
                })*
                rows => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    by_row_count!(1 2 3 4 5 6 7 8 9 10 11 12)
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
fn tile<S: Simd, const E: Encoding, const ROWS: usize, const PANELS: usize>(
    simd: S,
    inputs: Inputs<'_>,
    group: &[Line],
    sums: &mut Sums,
    first_panel: usize,
    ahead: &mut Ahead,
) {
    simd.enter(
        #[inline(always)]
        move || {
            let count = if E == BF16_PAIRS { group.len() / 2 } else { group.len() };
            let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
            let mut totals = [[simd.splat(0.0); PANELS]; ROWS];
            for row in 0..ROWS {
                rows[row] = &inputs.values[row * inputs.stride..][..count];
                for panel in 0..PANELS {
                    totals[row][panel] = simd.load(&sums.0[row][first_panel + panel]);
                }
            }

            let Ahead { mut address, step } = *ahead;
            // One step of F16 in each turn: with two, the compiler loads all inputs first, and pushes sums out of registers.
            for (turn, lines) in group.chunks_exact(if E == F16 { 1 } else { 2 }).enumerate() {
                for _ in 0..lines.len().min(PANELS) {
                    simd.prefetch(address);
                    address = address.wrapping_add(if E == F16 { step * PANELS / 2 } else { step });
                }
                let halves = if E == BF16 { 2 } else { 1 };
                for half in 0..halves {
                    let mut weights = [simd.splat(0.0); PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = match E {
                            F16 => simd.widen_f16(&lines[0].0.as_chunks().0[first_panel + panel]),
                            BF16 => simd.widen_bf16(&lines[first_panel + panel], half),
                            _ => continue,
                        };
                    }
                    for row in 0..ROWS {
                        // SAFETY: a row has `count` values, which is `halves` for each turn.
                        let input = unsafe { *rows[row].get_unchecked(turn * halves + half) };
                        for panel in 0..PANELS {
                            let total = &mut totals[row][panel];
                            *total = match E {
                                BF16_PAIRS => simd.dot_bf16(&lines[first_panel + panel], input, *total),
                                _ => simd.mul_add(simd.splat(input), weights[panel], *total),
                            };
                        }
                    }
                }
            }
            ahead.address = address;

            for row in 0..ROWS {
                for panel in 0..PANELS {
                    sums.0[row][first_panel + panel] = simd.store(totals[row][panel]);
                }
            }
        },
    );
}
