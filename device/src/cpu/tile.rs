//! The one inner loop behind every product, in matrices and in attention.
//!
//! A *panel* holds sixteen outputs, one in each lane, as one [`Line`] for every two steps of depth. A lane adds its
//! products strictly in order of depth, so a sum has the same bits however many rows share the tile.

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

/// How a line is laid out and multiplied.
pub type Encoding = u8;
/// Sixteen F16 values for one step of depth, then sixteen for the next.
pub const F16: Encoding = 0;
/// Each lane's two BF16 values side by side.
pub const BF16: Encoding = 1;
/// As [`BF16`], and each input holds a pair of BF16 values too.
pub const BF16_PAIRS: Encoding = 2;

/// Adds `inputs × panels` to `sums`. There may be up to `S::ROWS_SINGLE` rows.
#[inline(always)]
pub fn multiply<S: Simd, const E: Encoding>(
    simd: S,
    inputs: Inputs<'_>,
    panels: [&[Line]; 2],
    sums: &mut Sums,
    ahead: &mut Ahead,
) {
    macro_rules! by_row_count {
        ($($rows:literal)*) => {
            match inputs.count {
                $($rows if $rows <= S::ROWS_PAIRED => tile::<S, E, $rows, 2>(simd, inputs, panels, sums, 0, ahead),
                $rows if $rows <= S::ROWS_SINGLE => {
                    tile::<S, E, $rows, 1>(simd, inputs, [panels[0]], sums, 0, ahead);
                    tile::<S, E, $rows, 1>(simd, inputs, [panels[1]], sums, 1, ahead);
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
    mut panels: [&[Line]; PANELS],
    sums: &mut Sums,
    first_panel: usize,
    ahead: &mut Ahead,
) {
    simd.enter(
        #[inline(always)]
        move || {
            // Cutting every slice to the same length here removes the bounds checks from the loop.
            let lines = panels[0].len();
            let mut singles: [&[f32]; ROWS] = [&[]; ROWS];
            let mut doubles: [&[[f32; 2]]; ROWS] = [&[]; ROWS];
            let mut totals = [[simd.splat(0.0); PANELS]; ROWS];
            for row in 0..ROWS {
                let values = &inputs.values[row * inputs.stride..];
                match E {
                    BF16_PAIRS => singles[row] = &values[..lines],
                    _ => doubles[row] = &values.as_chunks().0[..lines],
                }
                for panel in 0..PANELS {
                    totals[row][panel] = simd.load(&sums.0[row][first_panel + panel]);
                }
            }
            for panel in 0..PANELS {
                panels[panel] = &panels[panel][..lines];
            }

            let Ahead { mut address, step } = *ahead;
            for line in 0..lines {
                for _ in 0..PANELS {
                    simd.prefetch(address);
                    address = address.wrapping_add(step);
                }
                if E == BF16_PAIRS {
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            let total = &mut totals[row][panel];
                            *total = simd.dot_bf16(&panels[panel][line], singles[row][line], *total);
                        }
                    }
                    continue;
                }
                for half in 0..2 {
                    let mut weights = [simd.splat(0.0); PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = widen::<S, E>(simd, &panels[panel][line], half);
                    }
                    for row in 0..ROWS {
                        let input = simd.splat(doubles[row][line][half]);
                        for panel in 0..PANELS {
                            totals[row][panel] = simd.mul_add(input, weights[panel], totals[row][panel]);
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

#[inline(always)]
fn widen<S: Simd, const E: Encoding>(simd: S, line: &Line, half: usize) -> S::Vector {
    match E {
        F16 => simd.widen_f16(&line.0.as_chunks().0[half]),
        _ => simd.widen_bf16(line, half),
    }
}
