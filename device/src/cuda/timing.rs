//! Times parts of a step, and tries other tiles, for the benchmark in `benches/gpu`.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::args::Launch;
use super::driver::{Access, Result};
pub use super::launch::Tuning;
use super::launch::{Code, Kernels};
pub use super::layout::Kind;
pub use super::tiles::{Instruction, Tile, TileConfig};
use super::{Cuda, GpuMemory};
use crate::Batch;

/// Which of a step's launches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    All,
    /// The matmuls whose matrices have this shape.
    Matmuls {
        outputs: usize,
        in_features: usize,
    },
    Attention,
}

impl Part {
    fn has(self, launch: &Launch) -> bool {
        match (self, launch) {
            (Self::Matmuls { outputs, in_features }, Launch::Matmul { args, .. }) => {
                (outputs, in_features) == (args.outputs as usize, args.in_features as usize)
            }
            (Self::All, _) | (Self::Attention, Launch::Attention(_)) => true,
            _ => false,
        }
    }
}

impl Cuda {
    /// The median time of the part's launches, in a graph that is replayed for about `budget`, and their number.
    pub fn time(&mut self, batch: &Batch<'_>, part: Part, budget: Duration) -> Result<(Duration, usize)> {
        let extent = self.upload_step(batch)?;
        let launches: Vec<_> = self.lowered.launches.iter().filter(|launch| part.has(launch)).collect();
        let enqueue = || launches.iter().try_for_each(|launch| self.kernels.enqueue(&self.context, launch, &extent));
        let graph = self.context.capture(enqueue)?;
        let run = |repeats: u32| {
            let start = Instant::now();
            (0..repeats).try_for_each(|_| self.context.replay(&graph))?;
            self.context.wait().map(|()| start.elapsed() / repeats)
        };
        let repeats = (budget.div_duration_f64(run(1)?) / 3.0).ceil().max(1.0) as u32;
        let mut times = [run(repeats)?, run(repeats)?, run(repeats)?];
        times.sort_unstable();
        Ok((times[1], launches.len()))
    }

    /// For the first of the part's matmuls.
    pub fn picked(&self, part: Part, rows: usize) -> Option<TileConfig> {
        self.lowered.launches.iter().find_map(|launch| match launch {
            Launch::Matmul { args, kind } if part.has(launch) => Some(self.kernels.pick(args, *kind, rows as u32)),
            _ => None,
        })
    }

    /// With `None`, the part's matmuls choose for themselves again.
    pub fn force(&mut self, part: Part, pick: Option<TileConfig>) {
        for launch in self.lowered.launches.iter().filter(|launch| part.has(launch)) {
            let Launch::Matmul { args, .. } = launch else { continue };
            self.kernels.forced.remove(&args.weights);
            self.kernels.forced.extend(pick.map(|pick| (args.weights, pick)));
        }
    }

    pub fn tuning(&mut self) -> &mut Tuning {
        &mut self.kernels.tuning
    }

    /// From now on it runs what other GPUs than Hopper run, without graphs.
    pub fn use_portable_kernels(&mut self) -> Result<()> {
        self.graphs.clear();
        Kernels::load_code(&self.context, Code::Portable).map(|kernels| self.kernels = kernels)
    }

    /// Repeats the pattern over all of the memory, which is much quicker than packing a large model.
    pub fn fill(&self, memory: &GpuMemory, range: std::ops::Range<usize>, pattern: &[u16]) -> Result<()> {
        let mapped = self.context.map_shared(memory.handle.as_fd(), memory.bytes, Access::ReadWrite)?;
        let (start, mut filled) = (mapped + range.start as u64, size_of_val(pattern).min(range.len()));
        self.context.upload(start, &pattern[..filled / 2])?;
        while filled < range.len() {
            let more = filled.min(range.len() - filled);
            self.context.copy(start, start + filled as u64, more)?;
            filled += more;
        }
        self.context.wait().and_then(|()| self.context.unmap_shared(mapped, memory.bytes))
    }
}
