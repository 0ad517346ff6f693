//! The memory of one instance, which outlives its executors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::Result;
use standfast_control::{DeviceName, KvPrecision, ModelFacts, Quantization, handle};
use standfast_ipc::{Handles, NamedFd, Notifier, SharedMemory};
use standfast_journal::{Extent, Journal, JournalDims};

use super::allocation::DeviceAllocation;
use super::kv_resizing::{Chunking, Usage};
use crate::hardware::probe;
use crate::process::child::Environment;
use crate::process::fd_store::RECORD;
use crate::process::role::AllocationId;

/// Everything that decides what a loader makes. The last fields are whether the weights stay on the host, parked,
/// `max_model_len` and `kv_format`.
pub type LoadKey = (String, Option<Quantization>, DeviceName, bool, Option<usize>, KvPrecision);

/// What a loader leaves behind.
pub struct LoadedModel {
    pub load_key: LoadKey,
    pub facts: ModelFacts,
    /// The version of the files that it was made from, if any. Only a fetcher can interpret it.
    pub version: Option<String>,
    /// Those of the present allocation, or for an instance that can be parked the copy on the host.
    pub weights: OwnedFd,
    pub program: SharedMemory,
    pub tokenizer: SharedMemory,
}

pub struct InstanceMemory {
    pub loaded: LoadedModel,
    pub journal: Journal,
    pub chunking: Chunking,
    /// `None` while it is parked.
    pub allocation: Option<DeviceAllocation>,
    /// The destination of a move that is under way.
    pub next: Option<DeviceAllocation>,
    pub request_notifier: Notifier,
    pub token_notifier: Notifier,
    pub created_unix_s: u64,
}

impl LoadedModel {
    /// Its key in the fd store until its instance has a journal and KV pages. Then it is stored with the instance.
    pub fn store_key(index: usize) -> String {
        format!("gateway/loaded {index:03}")
    }

    pub fn to_handles(&self) -> io::Result<Handles> {
        let facts = SharedMemory::from_json("stored", &(&self.load_key, self.facts, &self.version))?;
        Handles::duplicate(&[&[(RECORD, facts.as_fd())], &self.handles()[..]].concat())
    }

    pub fn handles(&self) -> [NamedFd<'_>; 3] {
        [
            (handle::WEIGHTS, self.weights.as_fd()),
            (handle::PROGRAM, self.program.as_fd()),
            (handle::TOKENIZER, self.tokenizer.as_fd()),
        ]
    }

    pub fn from_handles(mut handles: Handles) -> io::Result<Self> {
        let (load_key, facts, version) = handles.take::<SharedMemory>(RECORD)?.read_json()?;
        Self::new(load_key, facts, version, &mut handles)
    }

    pub fn new(
        load_key: LoadKey,
        facts: ModelFacts,
        version: Option<String>,
        handles: &mut Handles,
    ) -> io::Result<Self> {
        Ok(Self {
            load_key,
            facts,
            version,
            weights: handles.take(handle::WEIGHTS)?,
            program: handles.take(handle::PROGRAM)?,
            tokenizer: handles.take(handle::TOKENIZER)?,
        })
    }

    pub fn can_park(&self) -> bool {
        self.load_key.3
    }
}

impl InstanceMemory {
    pub fn create(
        loaded: LoadedModel,
        (dims, chunking): (JournalDims, Chunking),
        device: DeviceName,
        gpu: Option<&Environment>,
    ) -> Result<Self> {
        let chunks = match gpu {
            _ if loaded.can_park() => None,
            Some(gpu) => Some(probe::allocate(gpu, &chunking.sizes[..chunking.share])?),
            None => Some(vec![(SharedMemory::create("kv", chunking.sizes[0] as usize)?.into(), chunking.sizes[0])]),
        };
        let weights = (loaded.weights.try_clone()?, loaded.facts.weight_bytes);
        let memory = Self {
            loaded,
            journal: Journal::create(dims)?,
            chunking,
            allocation: chunks.map(|chunks| DeviceAllocation::new(AllocationId { number: 0, device }, weights, chunks)),
            next: None,
            request_notifier: Notifier::new()?,
            token_notifier: Notifier::new()?,
            created_unix_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        };
        memory.journal.set_extent(Extent { serial: 0, pages: memory.pages_in(usize::MAX) });
        Ok(memory)
    }

    /// The journal, and the notifiers of its two sides.
    pub fn journal_handles(&self) -> [NamedFd<'_>; 3] {
        [
            (handle::JOURNAL, self.journal.memory().as_fd()),
            (handle::REQUEST_NOTIFIER, self.request_notifier.as_fd()),
            (handle::TOKEN_NOTIFIER, self.token_notifier.as_fd()),
        ]
    }

    /// The most that its pool may come to take.
    pub fn kv_bytes_max(&self) -> u64 {
        self.journal.dims().pages as u64 * self.loaded.facts.page_bytes
    }

    pub fn kv_bytes(&self) -> u64 {
        self.allocation.as_ref().map_or(0, DeviceAllocation::kv_bytes)
    }

    /// How many pages the first `count` chunks of its allocation hold.
    pub fn pages_in(&self, count: usize) -> u32 {
        let bytes: u64 = self.allocation.iter().flat_map(DeviceAllocation::chunk_sizes).take(count).sum();
        // A front's pages take no memory.
        bytes.min(self.kv_bytes_max()).checked_div(self.loaded.facts.page_bytes).unwrap_or(1) as u32
    }

    /// How many chunks the journal's extent takes in. Any further ones are on their way out.
    pub fn chunks_in_use(&self) -> usize {
        (1..self.chunking.sizes.len())
            .find(|&count| self.pages_in(count) >= self.journal.extent().pages)
            .unwrap_or(usize::MAX)
    }

    pub fn usage(&self, running_max: u64) -> Usage {
        let (counters, page_bytes) = (self.journal.counters(), self.loaded.facts.page_bytes);
        // An executor that has gone wrong may have written anything.
        let bytes = |pages: u64| pages.min(self.journal.dims().pages as u64) * page_bytes;
        Usage {
            chunks: self.allocation.iter().flat_map(DeviceAllocation::chunk_sizes).take(self.chunks_in_use()).collect(),
            held_bytes: bytes(counters.pages_held.load(Relaxed)),
            cached_bytes: bytes(counters.pages_idle.load(Relaxed)),
            is_blocking: counters.waiting.load(Relaxed) > 0 && counters.running.load(Relaxed) < running_max,
        }
    }

    pub fn has_requests(&self) -> bool {
        (0..self.journal.dims().slots).any(|slot| !self.journal.is_free(slot))
    }

    /// On the CPU, where memory is taken only as pages are first used.
    pub fn untouched_kv_bytes(&self) -> u64 {
        let handles = self.allocation.iter().flat_map(DeviceAllocation::chunk_handles);
        let touched: u64 =
            handles.flat_map(|(_, chunk)| rustix::fs::fstat(chunk)).map(|file| file.st_blocks as u64 * 512).sum();
        self.kv_bytes_max().saturating_sub(touched)
    }

    /// Tells the executor that its predecessors have stopped writing. It may be waiting for that.
    pub fn declare_ended_before(&self, takeover: u64) {
        if self.journal.declare_ended_before(takeover) {
            self.request_notifier.notify();
        }
    }
}
