//! The matmul's tiles, and which of them is fastest for a step. They all give the same bits.

use std::fmt;

use self::Instruction::{Mma, Wgmma};
use super::driver::Grid;
use super::layout::{GROUP, Kind, SLAB};

/// What a kernel keeps in shared memory before its stages, as in `pipeline.cuh`.
pub const HEADER_BYTES: u32 = 1024;
const STAGES_MAX: u32 = 32;
/// As in the kernels' names.
const KIND_NAMES: [(Kind, &str); 5] =
    [(Kind::Bf16, "16"), (Kind::Int8, "8"), (Kind::Int4, "4"), (Kind::E2m1, "E2M1"), (Kind::Encoded, "ENCODED")];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    Mma,
    /// Only Hopper has it.
    Wgmma,
}

/// As `matmul.cuh` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub instruction: Instruction,
    /// Of the weights that it multiplies.
    pub kind: Kind,
    pub rows: u32,
    pub outputs: u32,
    warps: [u32; 2],
    slabs: u32,
}

/// Those that `scripts/compile-kernels` has compiled for Hopper. Other GPUs have the ones with `mma`.
pub fn compiled() -> impl Iterator<Item = Tile> {
    include_str!("compiled/tiles.txt").lines().map(|name| {
        let parts: Vec<_> = name.split(['_', 'x']).collect();
        let (kind, _) = KIND_NAMES.into_iter().find(|&(_, named)| named == parts[1]).expect("every name has a kind");
        let numbers: Vec<_> = parts[2..].iter().filter_map(|part| part.parse().ok()).collect();
        let [rows, outputs, row_warps, output_warps, slabs] = numbers[..] else { panic!("{name} is no tile") };
        let instruction = if parts[0] == "WGMMA" { Wgmma } else { Mma };
        Tile { instruction, kind, rows, outputs, warps: [row_warps, output_warps], slabs }
    })
}

/// A tile, and the shared memory for its stages.
#[derive(Clone, Copy, Debug)]
pub struct TileConfig {
    pub tile: Tile,
    /// It gets three stages even if they need more.
    pub shared_bytes: u32,
    /// Of each group's weights after those stages, how much is fetched into L2 while the kernel before ends.
    pub ahead_bytes: u32,
}

impl From<Tile> for TileConfig {
    fn from(tile: Tile) -> Self {
        Self { tile, shared_bytes: 0, ahead_bytes: 0 }
    }
}

impl TileConfig {
    pub fn grid(self, rows: u32, groups: u32) -> Grid {
        let tile = self.tile;
        let stages = (self.shared_bytes.saturating_sub(HEADER_BYTES) / tile.stage_bytes()).min(STAGES_MAX);
        let copy_warps = u32::from(tile.instruction == Wgmma || tile.rows < 128);
        Grid {
            blocks: tile.blocks(rows, groups),
            threads: 32 * (tile.warps[0] * tile.warps[1] + copy_warps),
            shared_bytes: tile.shared_bytes_min().max(HEADER_BYTES + stages * tile.stage_bytes()),
        }
    }
}

impl Tile {
    fn blocks(self, rows: u32, groups: u32) -> [u32; 2] {
        [rows.div_ceil(self.rows), groups.div_ceil(self.outputs / GROUP as u32)]
    }

    fn stage_bytes(self) -> u32 {
        let weights = self.outputs / GROUP as u32 * self.kind.slab_bytes() as u32;
        self.slabs * (self.rows * 2 * SLAB as u32 + weights)
    }

    /// For three stages, and for the sums that take their place at the end.
    pub fn shared_bytes_min(self) -> u32 {
        HEADER_BYTES + (3 * self.stage_bytes()).max(self.rows * (self.outputs + 8) * 4)
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { instruction, kind, rows, outputs, warps: [row_warps, output_warps], slabs } = *self;
        let instruction = if instruction == Mma { "MMA" } else { "WGMMA" };
        let (_, kind) = KIND_NAMES.into_iter().find(|&(named, _)| named == kind).expect("every kind has a name");
        write!(formatter, "{instruction}_{kind}_{rows}x{outputs}_{row_warps}x{output_warps}_{slabs}")
    }
}

/// A multiprocessor is taken to need, for one slab, a cycle for every 32 sums with `wgmma` or 20 with `mma`, one for
/// every 64 bytes, and three to unpack two rows of levels. So a tile is as large as it can be while
/// its blocks still fill the GPU.
pub fn pick(
    tiles: impl Iterator<Item = Tile>,
    rows: u32,
    groups: u32,
    multiprocessors: u32,
    shared_max: u32,
) -> TileConfig {
    let cost = |tile: &Tile| {
        let waves = tile.blocks(rows, groups).iter().product::<u32>().div_ceil(multiprocessors);
        let sums = tile.rows * tile.outputs / if tile.instruction == Wgmma { 32 } else { 20 };
        let unpacking = if tile.kind != Kind::Bf16 { tile.outputs * tile.warps[0] * 3 / 2 } else { 0 };
        waves * (sums + unpacking + (tile.rows * 16 + tile.outputs * tile.kind.bits() as u32) / 8)
    };
    let tile = tiles.min_by_key(cost).expect("every format has a tile that fits any GPU");
    // A short tile leaves half of the shared memory to the next kernel, which can then start early.
    TileConfig { tile, shared_bytes: if tile.rows <= 32 { shared_max / 2 - 2048 } else { shared_max }, ahead_bytes: 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_grow_with_the_step_and_fit_every_gpu() {
        // An H100, an A100 and an L4.
        for (has_wgmma, multiprocessors, kib) in [(true, 132, 226), (false, 108, 162), (false, 58, 98)] {
            for (kind, groups) in KIND_NAMES.into_iter().flat_map(|(kind, _)| [(kind, 128), (kind, 896)]) {
                let fits = |tile: &Tile| (has_wgmma || tile.instruction == Mma) && tile.shared_bytes_min() <= kib << 10;
                let heights = [1, 16, 64, 256, 2048].map(|rows| {
                    let tiles = compiled().filter(|tile| tile.kind == kind && fits(tile));
                    let pick = pick(tiles, rows, groups, multiprocessors, kib << 10);
                    assert!(pick.grid(rows, groups).shared_bytes <= kib << 10);
                    pick.tile.rows
                });
                assert!(heights.is_sorted() && heights[0] <= 16 && heights[4] == 128, "{heights:?}");
            }
        }
    }
}
