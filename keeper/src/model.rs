//! One model as the keeper holds it: the memory that outlives its executors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::Sender;
use std::time::SystemTime;

use anyhow::Result;
use standfast_control::{DeviceName, ExecuteOrder, GatewayOrder, GpuInfo, Hardware, ModelFacts, ModelStatus, Role};
use standfast_ipc::{Bell, HUGE_PAGE_BYTES, Handles, SharedMemory};
use standfast_journal::{Geometry, Journal};

use crate::child::{Child, Event};
use crate::gpu::probe::{self, Environment};
use crate::post::Post;
use crate::{ModelSettings, Settings};

pub struct Model {
    pub settings: ModelSettings,
    /// Never `Auto`.
    pub device: DeviceName,
    pub loads: u32,
    pub error: Option<String>,
    pub memory: Option<Memory>,
    /// The active executor and its standby.
    pub executors: Post,
}

/// What a loader leaves behind.
pub struct Loaded {
    pub facts: ModelFacts,
    weights: OwnedFd,
    program: SharedMemory,
    text: SharedMemory,
}

pub struct Memory {
    pub loaded: Loaded,
    pub journal: Journal,
    /// With its real size, which is rounded up from the pages'.
    kv: (OwnedFd, u64),
    request_bell: Bell,
    token_bell: Bell,
    created_unix_s: u64,
}

impl Model {
    pub fn new(settings: ModelSettings, device: DeviceName) -> Self {
        Self { settings, device, loads: 0, error: None, memory: None, executors: Post::new(Role::Executor, true) }
    }

    pub fn status(&self, cpu_kernels: &str) -> ModelStatus {
        let ready = self.executors.is_covered();
        let crashing =
            self.executors.crash_loop().filter(|_| !ready).map(|cause| format!("its executors keep failing: {cause}"));
        let memory = self.memory.as_ref();
        ModelStatus {
            id: self.settings.id().into(),
            device: self.device,
            loads: self.loads,
            ready,
            error: self.error.clone().or(crashing),
            kernels: if self.device == DeviceName::Cpu { cpu_kernels } else { "cuda" }.into(),
            max_model_len: memory.map_or(0, |memory| memory.journal.geometry().context),
            weight_bytes: memory.map_or(0, |memory| memory.loaded.facts.weight_bytes),
            kv_bytes: memory.map_or(0, Memory::kv_bytes),
        }
    }

    /// Every executor starts as a standby. The journal's lease decides which one works.
    pub fn start_executor(
        &self,
        server: &Settings,
        (board, seat): (&SharedMemory, usize),
        mut environment: Environment,
        events: &Sender<Event>,
    ) -> io::Result<Child> {
        let Memory { loaded, journal, kv, request_bell, token_bell, .. } =
            self.memory.as_ref().expect("only a loaded model is staffed");
        let hardware = match self.device {
            DeviceName::Cuda(_) => Hardware::Gpu { weight_bytes: loaded.facts.weight_bytes, kv_bytes: kv.1 },
            _ => Hardware::Cpu { kernels: server.kernels.clone(), threads: server.threads },
        };
        // The driver reads these when it becomes a client of MPS.
        environment.extend(
            self.settings.gpu_share.map(|share| ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", share.to_string().into())),
        );
        let limit = self.settings.gpu_memory_limit.map(|limit| format!("0={}M", limit.0 >> 20).into());
        environment.extend(limit.map(|limit| ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limit)));

        let mut child = Child::spawn("executor", &environment, events)?;
        let memories = [journal.memory().as_fd(), loaded.program.as_fd(), loaded.weights.as_fd(), kv.0.as_fd()];
        let signals = [request_bell.as_fd(), token_bell.as_fd(), board.as_fd()];
        child.send(&ExecuteOrder { hardware, seat, limits: server.limits }, &[&memories[..], &signals].concat());
        Ok(child)
    }
}

impl Loaded {
    pub fn new(facts: ModelFacts, mut handles: Handles) -> io::Result<Self> {
        Ok(Self { facts, weights: handles.take()?, program: handles.take()?, text: handles.take()? })
    }
}

impl Memory {
    pub fn create(loaded: Loaded, geometry: Geometry, gpu: Option<&GpuInfo>) -> Result<Self> {
        let bytes = (geometry.pages as u64 * loaded.facts.page_bytes).next_multiple_of(HUGE_PAGE_BYTES as u64);
        Ok(Self {
            loaded,
            journal: Journal::create(geometry)?,
            kv: match gpu {
                Some(gpu) => probe::allocate(gpu, bytes)?,
                None => (SharedMemory::create("kv", bytes as usize)?.into(), bytes),
            },
            request_bell: Bell::new()?,
            token_bell: Bell::new()?,
            created_unix_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        })
    }

    pub fn kv_bytes(&self) -> u64 {
        self.journal.geometry().pages as u64 * self.loaded.facts.page_bytes
    }

    /// The executor may be waiting for just this.
    pub fn declare_ended_before(&self, takeover: u64) {
        if self.journal.declare_ended_before(takeover) {
            self.request_bell.ring();
        }
    }

    pub fn introduce(&self, model: &str, gateway: &mut Child) {
        let (vocabulary, created_unix_s) = (self.loaded.facts.vocabulary, self.created_unix_s);
        let order = GatewayOrder::Serve { model: model.into(), vocabulary, created_unix_s };
        let (text, journal) = (self.loaded.text.as_fd(), self.journal.memory().as_fd());
        gateway.send(&order, &[text, journal, self.request_bell.as_fd(), self.token_bell.as_fd()]);
    }
}
