//! Loads the kernels, and launches each with its grid.

use std::collections::HashMap;
use std::ffi::CString;

use bytemuck::Pod;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::args::{AttentionArgs, DeltaArgs, ExpertsArgs, Launch, MatmulArgs};
use super::driver::{Address, Context, Driver, Function, Grid, Result};
use super::layout::Kind;
use super::page_layout::{KEY_DIMS, STRIP, padded_keys};
use super::query_tiles::{self, QUERIES};
use super::step::Extent;
use super::tiles::{self, HEADER_BYTES, Instruction, Tile, TileConfig};
use crate::PAGE_TOKENS;

const HEAD_DIMS: [u32; 6] = [32, 64, 96, 128, 256, 512];

const WARP: u32 = 32;
const ROW_THREADS: u32 = 128;
const STORE_THREADS: u32 = 256;
const SAMPLE_THREADS: u32 = 1024;
const DELTA_WARPS: u32 = 4;
/// Three stages of eight.
const RECUR_STAGED_TOKENS: u32 = 24;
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
    map_rows: Function,
    /// For heads of up to 128, and for any.
    store_kv: [Function; 2],
    /// For each of [`HEAD_DIMS`], with short tiles and with tall ones.
    attends: Vec<[Function; 2]>,
    route: Function,
    sort_rows: Function,
    add_experts: Function,
    /// For each of [`KEY_DIMS`], the convolution and the recurrence.
    delta_nets: Vec<[Function; 2]>,
    gate_heads: Function,
    copy_rows: Function,
    sample: Function,
    pub checksum: Function,
    multiprocessors: u32,
    shared_bytes_max: u32,
    pub tuning: Tuning,
    /// For tests and sweeps, by the address of a matmul's weights.
    pub forced: HashMap<Address, TileConfig>,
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
        let find_named =
            |name: String| context.function(&module, &CString::new(name).expect("a kernel's name has no NUL"));
        let find_staged = |name: String| {
            let kernel = find_named(name)?;
            context.allow_shared_memory(kernel, shared_bytes_max).map(|()| kernel)
        };
        let fits = |tile: &Tile| {
            (tile.instruction == Instruction::Mma || code == Code::Hopper)
                && tile.shared_bytes_min() <= shared_bytes_max
        };
        let matmul = |tile| Ok((tile, find_staged(format!("matmul_{tile}"))?));
        let attend =
            |dim| Ok([find_staged(format!("attend_short_{dim}"))?, find_staged(format!("attend_tall_{dim}"))?]);
        let delta_net = |dim| Ok([find_named(format!("convolve_{dim}"))?, find_staged(format!("recur_{dim}"))?]);
        Ok(Self {
            embed: find(c"embed")?,
            add_position: find(c"add_position")?,
            layer_norm: find(c"layer_norm")?,
            matmuls: tiles::compiled().filter(fits).map(matmul).collect::<Result<_>>()?,
            map_rows: find(c"map_rows")?,
            store_kv: [find(c"store_kv_128")?, find(c"store_kv_512")?],
            attends: HEAD_DIMS.into_iter().map(attend).collect::<Result<_>>()?,
            route: find(c"route")?,
            sort_rows: find(c"sort_rows")?,
            add_experts: find(c"add_experts")?,
            delta_nets: KEY_DIMS.into_iter().map(delta_net).collect::<Result<_>>()?,
            gate_heads: find(c"gate_heads")?,
            copy_rows: find(c"copy_rows")?,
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

    pub fn attention_blocks(&self) -> [u32; 2] {
        self.tuning.attention_blocks.map(|blocks| blocks * self.multiprocessors)
    }

    pub fn pick(&self, args: &MatmulArgs, kind: Kind, rows: u32) -> TileConfig {
        let tiles = self.tiles().filter(|tile| tile.kind == kind);
        let fastest = || tiles::pick(tiles, rows, args.groups, self.multiprocessors, self.shared_bytes_max);
        self.forced.get(&args.weights).copied().unwrap_or_else(fastest)
    }

    pub fn enqueue(&self, context: &Context, launch: &Launch, extent: &Extent) -> Result<()> {
        let rows = extent.rows;
        match *launch {
            Launch::Embed(args) => self.launch(context, self.embed, by_octets(rows[0], args.in_features), args),
            Launch::AddPosition(args) => {
                self.launch(context, self.add_position, by_octets(rows[0], args.in_features), args)
            }
            Launch::LayerNorm(args) => self.launch(context, self.layer_norm, plain([rows[0], 1], WARP), args),
            Launch::Map(args) => {
                self.launch(context, self.map_rows, by_octets(rows[args.phase as usize], args.width), args)
            }
            Launch::Matmul { args, kind } => {
                let rows = rows[args.phase as usize];
                let pick = self.pick(&args, kind, rows);
                self.matmul(context, pick, pick.grid(rows, args.groups), args)
            }
            Launch::Attention(args) => self.attend(context, args, extent),
            Launch::Experts { args, ref matmuls } => self.experts(context, args, matmuls, rows[args.phase as usize]),
            Launch::DeltaNet(args) => self.delta_net(context, args, extent),
            Launch::Copy(args) => {
                self.launch(context, self.copy_rows, by_octets(rows[args.to_phase as usize], args.stride), args)
            }
            Launch::Sample(args) => self.launch(context, self.sample, plain([rows[1], 1], SAMPLE_THREADS), args),
        }
    }

    fn attend(&self, context: &Context, args: AttentionArgs, extent: &Extent) -> Result<()> {
        let blocks = [extent.rows[0], (args.heads + args.stored_heads).div_ceil(2 * STORE_THREADS / WARP)];
        self.launch(context, self.store_kv[usize::from(args.padded_dim > 128)], plain(blocks, STORE_THREADS), args)?;
        let tiles = extent.tiles[args.shape as usize];
        let size = HEAD_DIMS.iter().position(|&dim| dim == args.padded_dim).expect("heads are padded to one of these");
        let (slices, width) = query_tiles::slices(args.kv_heads as usize, args.padded_dim as usize);
        [1, 0].into_iter().try_for_each(|kind| {
            let (blocks, stages) = (self.tuning.attention_blocks[kind], self.tuning.attention_stages[kind]);
            let turns = tiles[kind].saturating_mul(slices as u32);
            let blocks = if kind == 0 { turns.min(blocks * self.multiprocessors) } else { turns };
            let fixed_bytes = HEADER_BYTES + (QUERIES[kind] * (width + 8) * size_of::<f32>()) as u32;
            let stage_bytes = PAGE_TOKENS as u32 * args.padded_dim * 2;
            // Two are enough, and every GPU has room for them.
            let stages =
                (stages * 128 / args.padded_dim).max(3).min((self.shared_bytes_max - fixed_bytes) / stage_bytes);
            let threads = WARP * (QUERIES[kind] / QUERIES[0]) as u32;
            let grid = Grid { blocks: [blocks, 1], threads, shared_bytes: fixed_bytes + stages * stage_bytes };
            self.launch(context, self.attends[size][kind], grid, args)
        })
    }

    fn matmul(&self, context: &Context, pick: TileConfig, grid: Grid, args: MatmulArgs) -> Result<()> {
        let (_, kernel) = self.matmuls.iter().find(|(tile, _)| *tile == pick.tile).expect("it was picked here");
        self.launch(context, *kernel, grid, MatmulArgs { ahead_bytes: pick.ahead_bytes, ..args })
    }

    /// The host does not know the routes, so the grids are for the worst ones, and the tiles for nearly even ones.
    fn experts(
        &self,
        context: &Context,
        args: ExpertsArgs,
        matmuls: &[(MatmulArgs, Kind); 2],
        rows: u32,
    ) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let routes = rows * args.chosen;
        let used = args.count.min(routes);
        let rows_each = rows.min((3 * routes).div_ceil(2 * used));
        let picks =
            matmuls.map(|(args, kind)| self.pick(&MatmulArgs { groups: args.groups * used, ..args }, kind, rows_each));
        let tile_rows = picks.map(|pick| pick.tile.rows);
        let share_counts =
            tile_rows.map(|height| if rows <= height { used } else { routes.min(used + routes / height) });
        let args = ExpertsArgs { tile_rows, share_counts, ..args };
        self.launch(context, self.route, plain([rows, 1], WARP), args)?;
        self.launch(context, self.sort_rows, plain([rows, args.chosen], ROW_THREADS), args)?;
        for ((&(args, _), pick), shares) in matmuls.iter().zip(picks).zip(share_counts) {
            self.matmul(context, pick, pick.grid(shares * pick.tile.rows, args.groups), args)?;
        }
        self.launch(context, self.add_experts, by_octets(rows, args.to_width), args)
    }

    fn delta_net(&self, context: &Context, args: DeltaArgs, extent: &Extent) -> Result<()> {
        let (rows, keys, threads) = (extent.rows[0], padded_keys(args.key_dim as usize), DELTA_WARPS * WARP);
        let [convolve, recur] = self.delta_nets[KEY_DIMS.partition_point(|&dim| dim < keys)];
        let strips = args.value_heads * args.value_dim.div_ceil(STRIP as u32);
        self.launch(
            context,
            convolve,
            plain([rows, 2 * args.key_heads + strips.div_ceil(DELTA_WARPS)], threads),
            args,
        )?;
        let shared_bytes = HEADER_BYTES + RECUR_STAGED_TOKENS * ((2 * keys + STRIP + 4) * size_of::<f32>()) as u32;
        self.launch(context, recur, Grid { blocks: [extent.spans, strips], threads, shared_bytes }, args)?;
        self.launch(context, self.gate_heads, plain([rows, args.value_heads], WARP), args)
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

fn plain(blocks: [u32; 2], threads: u32) -> Grid {
    Grid { blocks, threads, shared_bytes: 0 }
}

fn by_octets(rows: u32, width: u32) -> Grid {
    plain([rows, width.div_ceil(8 * ROW_THREADS)], ROW_THREADS)
}
