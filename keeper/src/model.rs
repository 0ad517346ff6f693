//! One model as the keeper holds it: the memory that outlives its executors.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::Sender;
use std::time::SystemTime;

use anyhow::Result;
use standfast_control::{ExecuteOrder, GatewayOrder, ModelFacts, ModelStatus, Role};
use standfast_ipc::{Bell, HUGE_PAGE_BYTES, Handles, SharedMemory};
use standfast_journal::{Geometry, Journal};

use crate::ModelSettings;
use crate::child::{Child, Event};
use crate::post::Post;

pub struct Model {
    pub settings: ModelSettings,
    pub loads: u32,
    pub error: Option<String>,
    pub memory: Option<Memory>,
    /// The active executor and its standby.
    pub executors: Post,
}

/// What a loader leaves behind.
pub struct Loaded {
    pub facts: ModelFacts,
    weights: SharedMemory,
    program: SharedMemory,
    text: SharedMemory,
}

pub struct Memory {
    pub loaded: Loaded,
    pub journal: Journal,
    kv: SharedMemory,
    request_bell: Bell,
    token_bell: Bell,
    created_unix_s: u64,
}

impl Model {
    pub fn new(settings: ModelSettings) -> Self {
        Self { settings, loads: 0, error: None, memory: None, executors: Post::new(Role::Executor, 2) }
    }

    pub fn status(&self, kernels: &str) -> ModelStatus {
        let ready = self.executors.is_covered();
        let crashing = (!ready && self.executors.is_backing_off()).then(|| "its executors keep crashing".into());
        let memory = self.memory.as_ref();
        ModelStatus {
            id: self.settings.id().into(),
            loads: self.loads,
            ready,
            error: self.error.clone().or(crashing),
            kernels: kernels.into(),
            max_model_len: memory.map_or(0, |memory| memory.journal.geometry().context),
            weight_bytes: memory.map_or(0, |memory| memory.loaded.facts.weight_bytes),
            kv_bytes: memory.map_or(0, Memory::kv_bytes),
        }
    }
}

impl Loaded {
    pub fn new(facts: ModelFacts, mut handles: Handles) -> io::Result<Self> {
        Ok(Self { facts, weights: handles.take()?, program: handles.take()?, text: handles.take()? })
    }
}

impl Memory {
    pub fn create(loaded: Loaded, geometry: Geometry) -> Result<Self> {
        let kv_bytes = (geometry.pages * loaded.facts.page_bytes as usize).next_multiple_of(HUGE_PAGE_BYTES);
        Ok(Self {
            loaded,
            journal: Journal::create(geometry)?,
            kv: SharedMemory::create("kv", kv_bytes)?,
            request_bell: Bell::new()?,
            token_bell: Bell::new()?,
            created_unix_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        })
    }

    pub fn kv_bytes(&self) -> u64 {
        self.journal.geometry().pages as u64 * self.loaded.facts.page_bytes
    }

    /// Every executor starts as a standby. The journal's lease decides which one works.
    pub fn start_executor(
        &self,
        order: &ExecuteOrder,
        board: &SharedMemory,
        events: &Sender<Event>,
    ) -> io::Result<Child> {
        let mut child = Child::spawn(&["executor"], events)?;
        let Loaded { weights, program, .. } = &self.loaded;
        let [weights, program, kv, journal] = [weights, program, &self.kv, self.journal.memory()].map(AsFd::as_fd);
        let (request_bell, token_bell) = (self.request_bell.as_fd(), self.token_bell.as_fd());
        child.send(order, &[weights, program, kv, journal, request_bell, token_bell, board.as_fd()]);
        Ok(child)
    }

    pub fn introduce(&self, model: &str, gateway: &mut Child) {
        let (vocabulary, created_unix_s) = (self.loaded.facts.vocabulary, self.created_unix_s);
        let order = GatewayOrder::Serve { model: model.into(), vocabulary, created_unix_s };
        let (text, journal) = (self.loaded.text.as_fd(), self.journal.memory().as_fd());
        gateway.send(&order, &[text, journal, self.request_bell.as_fd(), self.token_bell.as_fd()]);
    }
}
