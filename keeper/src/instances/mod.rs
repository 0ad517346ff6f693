//! A model instance is one copy of a model as it is served: a journal, memory on a device, and a pair of executors.
//!
//! A model has one that tenants share, one for each dedicated tenant, and more while it is being replaced.

pub mod allocation;
pub mod batch_sizing;
pub mod commands;
pub mod kv_resizing;
pub mod memory;
pub mod reconcile;
pub mod relay;
pub mod retry;
pub mod sizing;
mod stored;
pub mod usage_stats;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_control::{BatchLimits, DeviceName, GpuDemand, Limits, ModelSettings, ModelStatus, Role, Task};
use standfast_ipc::monotonic_now;
use standfast_journal::Extent;

use self::allocation::DeviceAllocation;
use self::memory::{InstanceMemory, LoadKey};
use self::retry::{LoadRetry, WakeFailure};
use self::usage_stats::UsageStats;
use crate::process::failover::FailoverPair;
use crate::process::restart::RestartReason;
use crate::process::role::AllocationId;
use crate::settings::Settings;

/// A GPU's step shows no progress until it is over, and may have to wait for other programs' turns.
const GPU_TIMEOUT_FACTOR: u32 = 10;

pub struct ModelInstance {
    pub index: usize,
    pub identity: Identity,
    pub state: InstanceState,
    pub device: DeviceName,
    pub loads: u32,
    pub error: Option<String>,
    /// For an instance that has an error.
    pub retry: LoadRetry,
    pub wake_failure: Option<WakeFailure>,
    /// Its load is an automatic retry, which gives way to any change that somebody asks for.
    pub is_background: bool,
    pub memory: Option<InstanceMemory>,
    /// The active executor and its standby.
    pub executors: FailoverPair,
    pub stats: UsageStats,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub settings: ModelSettings,
    /// The tenant that it is dedicated to, if any.
    pub tenant: Option<String>,
    /// Never `Auto`.
    device: DeviceName,
    /// The operator has moved it there.
    pub is_pinned: bool,
    /// Tells it from every other instance. The status calls it `instance`.
    pub number: u64,
    /// The number of the shared instance whose weights it uses, which may be its own.
    pub origin: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstanceState {
    /// It gets no requests yet.
    Arriving,
    Serving,
    /// It gets no more.
    Leaving,
    /// Its index is free. The others keep their indices, by which their executors and fd store entries are known.
    Vacant,
}

impl Identity {
    pub fn new(settings: ModelSettings, device: DeviceName) -> Self {
        let number = next_unique_number();
        Self { settings, tenant: None, device, is_pinned: false, number, origin: number }
    }

    pub fn load_key(&self) -> LoadKey {
        let context = self.settings.max_model_len.map(usize::from);
        let kv_format = self.settings.kv_format.unwrap_or_default();
        (self.settings.source.clone(), self.settings.quantize, self.device, self.can_park(), context, kv_format)
    }

    pub fn can_park(&self) -> bool {
        self.settings.park_after.is_some() && self.device != DeviceName::Cpu
    }

    /// Whether the placement policy may choose its GPU.
    pub fn is_movable(&self) -> bool {
        !self.is_pinned && matches!(self.settings.device, None | Some(DeviceName::Auto))
    }

    pub fn dedicated(&self, tenant: &str, settings: ModelSettings) -> Self {
        Self { settings, tenant: Some(tenant.into()), number: next_unique_number(), ..self.clone() }
    }
}

/// Returns a number higher than any that this keeper or an earlier one has given out.
pub fn next_unique_number() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_max(monotonic_now().as_micros() as u64, Relaxed);
    LAST.fetch_add(1, Relaxed)
}

impl ModelInstance {
    pub fn new(index: usize, identity: Identity, state: InstanceState) -> Self {
        let mut executors = FailoverPair::new(Role::Executor, Some(identity.settings.id().into()));
        executors.tenant = identity.tenant.clone();
        let stats = UsageStats::default();
        Self {
            index,
            device: identity.device,
            identity,
            state,
            loads: 0,
            error: None,
            retry: LoadRetry::default(),
            wake_failure: None,
            is_background: false,
            memory: None,
            executors,
            stats,
        }
    }

    pub fn vacant(index: usize) -> Self {
        let mut vacant = Self::new(index, Identity::default(), InstanceState::Vacant);
        vacant.executors.stop_spawning();
        vacant
    }

    pub fn set_memory(&mut self, memory: InstanceMemory) {
        self.memory = Some(memory);
        self.use_current_allocation();
    }

    /// `None` while it has no memory on a device.
    pub fn allocation_id(&self) -> Option<AllocationId> {
        Some(self.memory.as_ref()?.allocation.as_ref()?.id)
    }

    pub fn set_device(&mut self, device: DeviceName) {
        (self.device, self.identity.device) = (device, device);
    }

    /// Says whether a migrator has just handed the journal over.
    pub fn follow_move(&mut self) -> bool {
        let Some(InstanceMemory { journal, allocation, next, .. }) = &mut self.memory else { return false };
        let Some(new) = next.take_if(|next| next.id.number == journal.migration_state().allocation_number) else {
            return false;
        };
        *allocation = Some(new);
        self.use_current_allocation();
        true
    }

    /// Stops the executors of an allocation that is neither current nor next. They might wait for the lease for ever.
    pub fn retire_stale_executors(&mut self) {
        let Some(InstanceMemory { next, .. }) = &self.memory else { return };
        let wanted = [self.allocation_id(), next.as_ref().map(|next| next.id)];
        for member in &mut self.executors.members {
            if member.stop_reason.is_none() && !wanted.contains(&Some(member.allocation_id())) {
                member.restart(RestartReason::ModelMoved(self.device));
            }
        }
    }

    pub fn has_stale_executors(&self) -> bool {
        self.executors.current_members().count() < self.executors.members.len()
    }

    pub fn may_be_parked(&self) -> bool {
        let is_idle = |memory: &InstanceMemory| memory.loaded.can_park() && !memory.has_requests();
        self.allocation_id().is_some() && self.memory.as_ref().is_some_and(is_idle)
    }

    /// A request that comes at this moment loses only its KV pages.
    pub fn park(&mut self) {
        let Some(memory) = &mut self.memory else { return };
        memory.journal.abandon_allocation();
        memory.allocation = None;
        self.executors.stop_spawning();
    }

    /// Call it once its earlier executors have exited, and before the allocation is stored.
    pub fn wake(&mut self, allocation: DeviceAllocation) {
        let Some(memory) = &mut self.memory else { return };
        memory.journal.invalidate_kv();
        memory.allocation = Some(allocation);
        self.wake_failure = None;
        let serial = memory.journal.extent().serial + 1;
        memory.journal.set_extent(Extent { serial, pages: memory.pages_in(usize::MAX) });
        self.executors = Self::new(self.index, self.identity.clone(), self.state).executors;
        self.use_current_allocation();
    }

    /// Points everything at the current allocation, and drops what refers to an earlier one.
    fn use_current_allocation(&mut self) {
        let Some(InstanceMemory { loaded, allocation: Some(allocation), .. }) = &mut self.memory else { return };
        if !loaded.can_park()
            && let Ok(weights) = allocation.weights.0.try_clone()
        {
            loaded.weights = weights;
        }
        let allocation_id = allocation.id;
        self.executors.allocation_id = allocation_id;
        self.set_device(allocation_id.device);
    }

    pub fn is_parked(&self) -> bool {
        self.memory.is_some() && self.allocation_id().is_none()
    }

    /// One that can be parked takes requests also while it has no executor, unless it has failed to wake.
    pub fn is_ready(&self) -> bool {
        if self.is_parked() {
            return self.wake_failure.is_none();
        }
        let can_wake = self.memory.as_ref().is_some_and(|memory| memory.loaded.can_park());
        self.executors.is_available() || can_wake && self.executors.crash_loop().is_none()
    }

    pub fn measure(&mut self, now: Duration) {
        self.memory.iter().for_each(|memory| self.stats.measure(now, memory));
    }

    fn batch(&self, limits: &Limits) -> BatchLimits {
        limits.batch(self.memory.as_ref().map_or(0, |memory| memory.loaded.facts.batch.level))
    }

    pub fn watch(&mut self, now: Duration, timeout: Duration) {
        let timeout_factor = if self.device == DeviceName::Cpu { 1 } else { GPU_TIMEOUT_FACTOR };
        self.executors.watch(now, timeout, timeout_factor, blame(&self.memory));
    }

    pub fn handle_exit(&mut self, pid: u32, now: Duration) {
        self.executors.reap(pid, now, blame(&self.memory));
    }

    /// Counts a GPU fault against the tasks. A request fails for it only if no other can have caused it.
    pub fn blame(&self, tasks: &[Task], is_certain: bool) {
        self.memory.iter().for_each(|memory| memory.journal.blame_with(tasks, is_certain && tasks.len() == 1));
    }

    pub fn status(&self, server: &Settings) -> ModelStatus {
        let (max_running, prompt_chunk) = self.batch(&server.limits).shape();
        let ready = self.is_ready();
        let crashing =
            self.executors.crash_loop().filter(|_| !ready).map(|cause| format!("its executors keep failing: {cause}"));
        let unwakeable = self.wake_failure.as_ref().map(|failure| format!("it cannot wake: {}", failure.error));
        let memory = self.memory.as_ref();
        ModelStatus {
            id: self.identity.settings.id().into(),
            tenant: self.identity.tenant.clone(),
            instance_id: self.identity.number,
            device: self.device,
            loads: self.loads,
            ready,
            error: self.error.clone().or(unwakeable).or(crashing),
            kernels: if self.device == DeviceName::Cpu { &server.kernels } else { "cuda" }.into(),
            nodes: Vec::new(),
            max_model_len: memory.map_or(0, |memory| memory.journal.dims().context),
            max_running,
            prompt_chunk,
            weight_bytes: memory.map_or(0, |memory| memory.loaded.facts.weight_bytes),
            kv_bytes: memory.map_or(0, InstanceMemory::kv_bytes_max),
            kv_format: self.identity.settings.kv_format.unwrap_or_default(),
            parked: self.is_parked(),
            pinned: !self.identity.is_movable(),
            demand: memory
                .filter(|_| self.device != DeviceName::Cpu)
                .map(|memory| GpuDemand { kv_bytes: memory.kv_bytes(), ..self.stats.demand }),
        }
    }
}

fn blame(memory: &Option<InstanceMemory>) -> impl Fn(&[Task]) {
    move |tasks| memory.iter().for_each(|memory| memory.journal.blame(tasks))
}
