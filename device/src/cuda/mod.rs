//! An NVIDIA GPU as a device. The driver is loaded at run time, so the binary also runs where there is none.

mod args;
#[allow(unsafe_code)]
mod checksum;
#[allow(unsafe_code)]
mod driver;
mod encoding;
#[allow(unsafe_code)]
pub mod faults;
#[allow(unsafe_code)]
mod isolation;
mod kv_range;
#[allow(unsafe_code)]
mod launch;
pub(crate) mod layout;
mod limits;
mod lower;
mod memory;
pub(crate) mod page_layout;
mod query_tiles;
mod step;
#[cfg(test)]
pub(crate) mod test_models;
#[cfg(test)]
mod tests;
mod tiles;
pub mod timing;
mod transfer;

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

pub use kv_range::KvRange;
pub use limits::unsupported;
pub use memory::{Allocator, Description, GpuMemory, Upload, describe_gpus};
pub use transfer::{PeerCopier, Region, Via};

use self::args::{Launch, MatmulArgs};
use self::checksum::Checksums;
use self::driver::{Access, Address, Context, Graph};
use self::launch::Kernels;
use self::layout::Kind;
use self::lower::{Bases, Lowered, lower};
use self::step::{Choice, Extent};
use self::tiles::Tile;
pub use crate::error::{CudaError, Severity};
use crate::{Batch, Capacity, Device, DeviceError, InFlightWork, PagePart, Program, SampledToken};

pub struct Cuda {
    context: Context,
    kernels: Kernels,
    program: Program,
    lowered: Lowered,
    /// For steps of up to this many rows each, rising. A step with a prompt runs long enough to hide its launches.
    graphs: Vec<(usize, Graph)>,
    capacity: Capacity,
    kv: Address,
    checksums: Checksums,
    words: Vec<u32>,
    /// The checksums of the last step.
    written: Vec<u64>,
    /// How long each stage of opening took.
    pub timings: Vec<(&'static str, Duration)>,
    /// Whether the driver contains this process's wild accesses.
    pub isolation: io::Result<()>,
}

/// The GPU memory that each executor takes for itself, besides its context.
pub fn workspace_bytes(program: &Program, capacity: &Capacity) -> usize {
    lower(program, capacity, Bases::default()).workspace_bytes
}

impl Cuda {
    /// Opens the first visible GPU, and does all that its first step would otherwise wait for.
    /// The range for `kv_bytes_max` has no memory yet.
    ///
    /// A driver with fault isolation raises `witness` at a wild access, even if this process does not live to tell.
    pub fn open(
        program: Program,
        capacity: Capacity,
        weights: &GpuMemory,
        kv_bytes_max: usize,
        witness: Option<&'static AtomicU32>,
    ) -> Result<(Self, KvRange), CudaError> {
        let (mut timings, mut last) = (Vec::new(), Instant::now());
        let mut lap = |stage| timings.push((stage, std::mem::replace(&mut last, Instant::now()).elapsed()));
        let gpu = memory::first_gpu()?;
        lap("driver");
        let mut context = gpu.open()?;
        // A process without a witness, such as a migrator in its self-test, has later faults to hear of.
        let isolation = witness.map_or(Err(io::ErrorKind::Unsupported.into()), |_| context.isolate(witness));
        lap("context");
        let weights = context.map_shared(weights.handle.as_fd(), weights.bytes, Access::Read)?;
        let range = KvRange::reserve(&context, kv_bytes_max)?;
        let kv = range.start;
        lap("import");
        let kernels = Kernels::load(&context)?;
        lap("kernels");
        let workspace = context.allocate_zeroed(workspace_bytes(&program, &capacity))?;
        let lowered = lower(&program, &capacity, Bases { weights, kv, workspace });
        for (&place, rope) in lowered.ropes.iter().zip(&program.ropes).filter(|(_, rope)| !rope.frequencies.is_empty())
        {
            context.upload(place, &rope.frequencies)?;
        }
        let checksums = Checksums::new(&context, kernels.checksum, &program, kv)?;
        context.wait()?;
        lap("workspace");

        let mut graphs = Vec::new();
        // Experts get blocks for the most that a graph's rows can choose, and even the idle ones take time.
        let lowest = if lowered.launches.iter().any(|launch| matches!(launch, Launch::Experts { .. })) { 0 } else { 3 };
        for rows in (lowest..=capacity.sequences.next_power_of_two().ilog2().max(3)).map(|power| 1 << power) {
            let extent = lowered.layout.covering(rows);
            let enqueue = || lowered.launches.iter().try_for_each(|launch| kernels.enqueue(&context, launch, &extent));
            let graph = context.capture(enqueue)?;
            // A graph's first launch is its slowest. The zeroed step has no rows, so this one touches no KV page.
            context.replay(&graph)?;
            graphs.push((rows, graph));
        }
        context.wait()?;
        lap("graphs");
        Ok((
            Self {
                context,
                kernels,
                program,
                lowered,
                graphs,
                capacity,
                kv,
                checksums,
                words: Vec::new(),
                written: Vec::new(),
                timings,
                isolation,
            },
            range,
        ))
    }

    /// The tiles that a matmul can have on this GPU. They all give the same bits.
    pub fn tiles(&self) -> Vec<Tile> {
        self.kernels.tiles().collect()
    }

    /// Makes each matmul whose weights suit it use this tile, whatever its size, so that a small model can test them
    /// all. Says whether there is such a matmul.
    pub fn force_tile(&mut self, index: Option<usize>) -> bool {
        let tile = index.and_then(|index| self.kernels.tiles().nth(index));
        let forced = |(args, kind): (MatmulArgs, Kind)| {
            tile.filter(|tile| tile.kind == kind).map(|tile| (args.weights, tile.into()))
        };
        self.kernels.forced = self.lowered.launches.iter().flat_map(Launch::matmuls).filter_map(forced).collect();
        !self.kernels.forced.is_empty()
    }

    fn upload_step(&mut self, batch: &Batch<'_>) -> Result<Extent, CudaError> {
        assert!(batch.rows() <= self.capacity.rows && batch.outputs.len() <= self.capacity.sequences);
        let extent = self.lowered.layout.encode(batch, self.kernels.attention_blocks(), &mut self.words);
        self.context.upload(self.lowered.step, &self.words).map(|()| extent)
    }

    fn enqueue(&mut self, batch: &Batch<'_>) -> Result<(), CudaError> {
        let extent = self.upload_step(batch)?;
        let may_replay = extent.tiles.iter().all(|&[_, tall]| tall == 0) && self.kernels.forced.is_empty();
        match self.graphs.iter().find(|(rows, _)| may_replay && batch.rows() <= *rows) {
            Some((_, graph)) => self.context.replay(graph),
            None => {
                self.lowered.launches.iter().try_for_each(|launch| self.kernels.enqueue(&self.context, launch, &extent))
            }
        }
    }
}

impl Device for Cuda {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.launch(batch).and_then(|()| self.wait(batch))
    }

    fn launch(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        Ok(self.enqueue(batch)?)
    }

    /// The sampler runs once more, since it leaves the logits as they are.
    fn replace_outputs(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let extent = self.upload_step(batch)?;
        let sampler = self.lowered.launches.last().expect("a decoder's last launch is its sampler");
        Ok(self.kernels.enqueue(&self.context, sampler, &extent)?)
    }

    fn is_running(&mut self) -> Result<bool, DeviceError> {
        Ok(self.context.is_busy()?)
    }

    fn wait(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        let (checksums, vocabulary) = (self.lowered.layout.checksums(batch), self.program.result_width());
        self.written.resize(checksums + batch.outputs.len() * size_of::<Choice>() / size_of::<u64>(), 0);
        self.context.download(self.lowered.results, &mut self.written)?;
        let choices: &[Choice] = bytemuck::cast_slice(&self.written[checksums..]);
        let sampled = choices.iter().zip(&batch.outputs).map(|(choice, output)| choice.decode(output, vocabulary));
        let sampled = sampled.collect();
        self.written.truncate(checksums);
        Ok(sampled)
    }

    fn encode(&mut self, batch: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        self.enqueue(batch)?;
        let width = self.program.result_width();
        let mut rows = vec![0.0; batch.rows() * layout::padded(width)];
        self.context.download(self.lowered.results, &mut rows)?;
        Ok(rows.chunks(layout::padded(width)).map(|row| &row[..width]).collect::<Vec<_>>().concat())
    }

    fn in_flight_work(&mut self) -> Option<&mut dyn InFlightWork> {
        Some(self)
    }
}

impl InFlightWork for Cuda {
    fn copy_pages(&mut self, pairs: &[(u32, u32)]) -> Result<(), DeviceError> {
        let bytes = page_layout::page_bytes(&self.program);
        let address = |page: u32| self.kv + u64::from(page) * bytes as u64;
        pairs.iter().try_for_each(|&(from, to)| self.context.copy(address(from), address(to), bytes))?;
        Ok(self.context.wait()?)
    }

    fn checksums(&mut self, parts: &[PagePart]) -> Result<Vec<u64>, DeviceError> {
        Ok(self.checksums.of(&self.context, parts)?)
    }

    fn state_checksums(&mut self, slots: &[&[u32]]) -> Result<Vec<u64>, DeviceError> {
        Ok(self.checksums.of_slots(&self.context, slots)?)
    }

    fn written_checksums(&self) -> &[u64] {
        &self.written
    }
}
