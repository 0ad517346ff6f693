//! The inner loop of attention: a tile of queries times keys, or of weights times values.

use std::ops::Range;

use super::block::{Block, Level};
use crate::cpu::simd::{LANES, Lanes, Line, PairDots, Simd};

pub const TILE_ROWS_MAX: usize = 12;

/// What each row of a tile multiplies one square by.
pub type Inputs<S> = [[<S as PairDots>::InputPair; LANES]; TILE_ROWS_MAX];

/// The sum, over some squares of each of some blocks, of each square times its inputs.
pub struct Product<'a, S: Simd, L> {
    /// Up to `S::ROWS_SINGLE`.
    pub rows: usize,
    pub inputs: &'a [Inputs<S>],
    pub blocks: &'a [Block<'a, L>],
    pub squares: Range<usize>,
    /// With these, each row's result is multiplied by its own, and added to what is there.
    pub factors: Option<&'a [f32; TILE_ROWS_MAX]>,
}

impl<S: Simd, L: Level> Product<'_, S, L> {
    /// A row's result is two vectors, and the next row's begins `stride` vectors later.
    #[inline(always)]
    pub fn compute(&self, simd: S, to: &mut [Lanes], stride: usize) {
        macro_rules! by_row_count {
            ($($rows:literal)*) => {
                match self.rows {
                    $($rows if const { $rows <= S::ROWS_PAIRED } => self.tile::<$rows, 2>(simd, 0, to, stride),
                    $rows if const { $rows > S::ROWS_PAIRED && $rows <= S::ROWS_SINGLE } => {
                        self.tile::<$rows, 1>(simd, 0, to, stride);
                        self.tile::<$rows, 1>(simd, 1, to, stride);
                    })*
                    rows => unreachable!("a tile of {rows} rows"),
                }
            };
        }
        by_row_count!(1 2 3 4 5 6 7 8 9 10 11 12)
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
    fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        first_panel: usize,
        to: &mut [Lanes],
        stride: usize,
    ) {
        simd.enter(
            #[inline(always)]
            move || {
                let mut sums = [[simd.no_pair_sums(); PANELS]; ROWS];
                let mut inputs = self.inputs.iter();
                for block in self.blocks {
                    for square in &block.squares[self.squares.clone()] {
                        let inputs = inputs.next().expect("each square has inputs");
                        for (step, levels) in square.iter().enumerate() {
                            let panels = &levels.as_chunks().0[first_panel..][..PANELS];
                            let mut pairs = [L::load(simd, &panels[0]); PANELS];
                            for panel in 0..PANELS {
                                pairs[panel] = L::load(simd, &panels[panel]);
                                if panel == 0 || size_of_val(&panels[panel]) == size_of::<Line>() {
                                    let ahead = panels[panel].as_ptr().cast::<u8>().wrapping_offset(block.ahead_bytes);
                                    // Other tiles follow a full one, and need the first cache for this stretch.
                                    if ROWS == S::ROWS_SINGLE {
                                        simd.prefetch(ahead)
                                    } else {
                                        simd.prefetch_near(ahead)
                                    }
                                }
                            }
                            for row in 0..ROWS {
                                for panel in 0..PANELS {
                                    sums[row][panel] =
                                        simd.dot_pairs(pairs[panel], inputs[row][step], sums[row][panel]);
                                }
                            }
                        }
                    }
                }

                // No branch in these loops: the compiler then unrolls them, and the sums stay in registers.
                let mut results = [[simd.splat(0.0); PANELS]; ROWS];
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        results[row][panel] = simd.load(&simd.store_pair_sums(sums[row][panel]));
                    }
                }
                let to = &mut to[first_panel..][..(ROWS - 1) * stride + PANELS];
                if let Some(factors) = self.factors {
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            // SAFETY: `to` ends with the last row's last panel.
                            let before = simd.load(unsafe { to.get_unchecked(row * stride + panel) });
                            results[row][panel] = simd.mul_add(results[row][panel], simd.splat(factors[row]), before);
                        }
                    }
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        // SAFETY: `to` ends with the last row's last panel.
                        *unsafe { to.get_unchecked_mut(row * stride + panel) } = simd.store(results[row][panel]);
                    }
                }
            },
        );
    }
}
