//! Loads the kernels, and launches each with its grid.

use std::collections::HashMap;
use std::ffi::CString;

use bytemuck::Pod;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::args::{AttentionArgs, Launch, MatmulArgs};
use super::driver::{Address, Context, Driver, Function, Grid, Result};
use super::query_tiles::{self, Budget, QUERIES};
use super::step::Extent;
use super::tiles::{self, HEADER_BYTES, Instruction, Pick, Tile};
use crate::PAGE_TOKENS;

pub const HEAD_DIM_MAX: usize = 256;
const HEAD_DIMS: [u32; 5] = [32, 64, 96, 128, 256];

const WARP: u32 = 32;
const ROW_THREADS: u32 = 128;
const STORE_THREADS: u32 = 256;
const SAMPLE_THREADS: u32 = 1024;
/// Hopper's machine code lists this much shared memory for every kernel, which a driver may count against the limit.
const OWN_SHARED_BYTES: u32 = 1024;
/// Before CUDA 12.3 a graph cannot hold launches that overlap.
const OVERLAP_CUDA_VERSION: i32 = 12030;

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static SM_90A: &Aligned<[u8]> = &Aligned(*include_bytes!("compiled/sm_90a.cubin"));
static SM_80: &Aligned<[u8]> = &Aligned(*include_bytes!("compiled/sm_80.cubin"));
static PTX: &str = concat!(include_str!("compiled/sm_80.ptx"), "\0");

#[derive(Clone, Copy, PartialEq)]
pub enum Code {
    Hopper,
    /// For compute capability 8.x.
    Ampere,
    /// The same kernels, for any later GPU. Its driver compiles them once, and keeps the result.
    Portable,
}

/// What a sweep may change besides the tiles. None of it changes a bit. Pairs are for short and for tall query tiles.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Whether a kernel may start while the one before it ends.
    pub overlaps: bool,
    /// On each multiprocessor.
    pub attention_blocks: [u32; 2],
    /// With heads of 128. Others get as many bytes.
    pub attention_stages: [u32; 2],
}

pub struct Kernels {
    embed: Function,
    add_position: Function,
    layer_norm: Function,
    matmuls: Vec<(Tile, Function)>,
    store_kv: Function,
    /// For each of [`HEAD_DIMS`], with short tiles and with tall ones.
    attends: Vec<[Function; 2]>,
    keep: Function,
    sample: Function,
    pub checksum: Function,
    multiprocessors: u32,
    shared_bytes_max: u32,
    pub tuning: Tuning,
    /// For tests and sweeps, by the address of a matmul's weights.
    pub forced: HashMap<Address, Pick>,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        let attribute = |attribute| context.gpu.attribute(attribute);
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let code = match (major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) {
            (9, 0) => Code::Hopper,
            (8, _) => Code::Ampere,
            _ => Code::Portable,
        };
        Self::load_code(context, code)
    }

    pub fn load_code(context: &Context, code: Code) -> Result<Self> {
        let attribute = |attribute| context.gpu.attribute(attribute).map(|value| value as u32);
        let shared_bytes_max = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? - OWN_SHARED_BYTES;
        let module = context.load(match code {
            Code::Hopper => &SM_90A.0,
            Code::Ampere => &SM_80.0,
            Code::Portable => PTX.as_bytes(),
        })?;
        let find = |name| context.function(&module, name);
        let find_staged = |name: String| {
            let kernel = context.function(&module, &CString::new(name).expect("a kernel's name has no NUL"))?;
            context.allow_shared_memory(kernel, shared_bytes_max).map(|()| kernel)
        };
        let fits = |tile: &Tile| {
            (tile.instruction == Instruction::Mma || code == Code::Hopper)
                && tile.shared_bytes_min() <= shared_bytes_max
        };
        let matmul = |tile| Ok((tile, find_staged(format!("matmul_{tile}"))?));
        let attend =
            |dim| Ok([find_staged(format!("attend_short_{dim}"))?, find_staged(format!("attend_tall_{dim}"))?]);
        Ok(Self {
            embed: find(c"embed")?,
            add_position: find(c"add_position")?,
            layer_norm: find(c"layer_norm")?,
            matmuls: tiles::compiled().filter(fits).map(matmul).collect::<Result<_>>()?,
            store_kv: find(c"store_kv")?,
            attends: HEAD_DIMS.into_iter().map(attend).collect::<Result<_>>()?,
            keep: find(c"keep")?,
            sample: find(c"sample")?,
            checksum: find(c"checksum")?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_max,
            tuning: Tuning {
                overlaps: code == Code::Hopper && Driver::load()?.version >= OVERLAP_CUDA_VERSION,
                attention_blocks: [4, 2],
                attention_stages: [5, 4],
            },
            forced: HashMap::new(),
        })
    }

    pub fn tiles(&self) -> impl Iterator<Item = Tile> {
        self.matmuls.iter().map(|&(tile, _)| tile)
    }

    pub fn attention_budget(&self, partials: usize) -> Budget {
        Budget { blocks: self.tuning.attention_blocks.map(|blocks| blocks * self.multiprocessors), partials }
    }

    pub fn pick(&self, args: &MatmulArgs, bits: u32, rows: u32) -> Pick {
        let tiles = self.tiles().filter(|tile| tile.bits == bits);
        let fastest = || tiles::pick(tiles, rows, args.groups, self.multiprocessors, self.shared_bytes_max);
        self.forced.get(&args.weights).copied().unwrap_or_else(fastest)
    }

    pub fn enqueue(&self, context: &Context, launch: &Launch, extent @ Extent { rows, .. }: Extent) -> Result<()> {
        let plain = |blocks, threads| Grid { blocks, threads, shared_bytes: 0 };
        let by_octets = |rows, width: u32| plain([rows, width.div_ceil(8 * ROW_THREADS)], ROW_THREADS);
        match *launch {
            Launch::Embed(args) => self.launch(context, self.embed, by_octets(rows[0], args.in_features), args),
            Launch::AddPosition(args) => {
                self.launch(context, self.add_position, by_octets(rows[0], args.in_features), args)
            }
            Launch::LayerNorm(args) => self.launch(context, self.layer_norm, plain([rows[0], 1], WARP), args),
            Launch::Matmul { args, bits } => {
                let rows = rows[args.phase as usize];
                let pick = self.pick(&args, bits, rows);
                let (_, kernel) = self.matmuls.iter().find(|(tile, _)| *tile == pick.tile).expect("it was picked here");
                let args = MatmulArgs { ahead_bytes: pick.ahead_bytes, ..args };
                self.launch(context, *kernel, pick.grid(rows, args.groups), args)
            }
            Launch::Attention(args) => self.attend(context, args, extent),
            Launch::Keep(args) => self.launch(context, self.keep, by_octets(rows[1], args.stride), args),
            Launch::Sample(args) => self.launch(context, self.sample, plain([rows[1], 1], SAMPLE_THREADS), args),
        }
    }

    fn attend(&self, context: &Context, args: AttentionArgs, Extent { rows, tiles }: Extent) -> Result<()> {
        let blocks = [rows[0], (args.heads + 2 * args.kv_heads).div_ceil(2 * STORE_THREADS / WARP)];
        self.launch(context, self.store_kv, Grid { blocks, threads: STORE_THREADS, shared_bytes: 0 }, args)?;
        let size = HEAD_DIMS.iter().position(|&dim| dim == args.padded_dim).expect("heads are padded to one of these");
        let (slices, width) = query_tiles::slices(args.kv_heads as usize, args.padded_dim as usize);
        [1, 0].into_iter().try_for_each(|kind| {
            let (blocks, stages) = (self.tuning.attention_blocks[kind], self.tuning.attention_stages[kind]);
            let turns = tiles[kind].saturating_mul(slices as u32);
            let blocks = if kind == 0 { turns.min(blocks * self.multiprocessors) } else { turns };
            let fixed_bytes = HEADER_BYTES + (QUERIES[kind] * (width + 8) * size_of::<f32>()) as u32;
            let stage_bytes = PAGE_TOKENS as u32 * args.padded_dim * 2;
            let stages = (stages * 128 / args.padded_dim).min((self.shared_bytes_max - fixed_bytes) / stage_bytes);
            let threads = WARP * (QUERIES[kind] / QUERIES[0]) as u32;
            let grid = Grid { blocks: [blocks, 1], threads, shared_bytes: fixed_bytes + stages.max(3) * stage_bytes };
            self.launch(context, self.attends[size][kind], grid, args)
        })
    }

    /// A grid may be empty: a chunk in the middle of a prompt has no output.
    fn launch<T: Pod>(&self, context: &Context, kernel: Function, grid: Grid, args: T) -> Result<()> {
        if grid.blocks[0] == 0 {
            return Ok(());
        }
        // SAFETY: each kernel gets the struct that mirrors its parameter. The software driver's tests run them all.
        unsafe { context.launch(kernel, grid, self.tuning.overlaps, args) }
    }
}
