//! Chooses GPUs for models, by showing the placement policy the GPUs' loads and starting the moves that it asks for.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result};
use standfast_control::DeviceName;
use standfast_ipc::monotonic_now;
use standfast_placement::{Demand, Device, DeviceId, Job, Move, Placer};

use super::memory_jobs::MemoryJobs;
use super::server::Server;
use crate::gpu::Gpu;
use crate::instances::memory::InstanceMemory;
use crate::instances::{InstanceState, ModelInstance, sizing};

const PERIOD: Duration = Duration::from_secs(1);

pub struct GpuPlacement {
    placer: Placer,
    next_check: Duration,
    /// The policy's move that is under way.
    moving: Option<(Move, Receiver<Result<()>>)>,
}

impl Default for GpuPlacement {
    fn default() -> Self {
        Self { placer: Placer::new(PERIOD), next_check: Duration::ZERO, moving: None }
    }
}

impl GpuPlacement {
    /// Call it every tick.
    pub fn rebalance(&mut self, server: &mut Server<'_>, jobs: &mut MemoryJobs, may_move: bool, now: Duration) {
        if server.gpus.is_empty() || now < self.next_check {
            return;
        }
        self.next_check = now + PERIOD;
        server.instances.iter_mut().for_each(|instance| instance.measure(now));
        self.observe(server, now);
        if let Some((Move { job, to, .. }, answer)) = &self.moving {
            let Ok(outcome) = answer.try_recv() else { return };
            if let Err(error) = outcome {
                tracing::warn!("cannot move a model: {error:#}");
                self.placer.handle_failed_move(now, *job, *to);
            }
            self.moving = None;
        } else if may_move
            && jobs.are_done()
            && let Some(chosen) = self.placer.poll_move(now)
        {
            let (model_id, to) = (
                server.instances_of(chosen.job).find_map(|instance| instance.executors.model.clone()),
                name_of(chosen.to),
            );
            tracing::info!(model = model_id, reason = ?chosen.reason, "moving from {} to {to}", name_of(chosen.from));
            self.moving = Some((chosen, start_move(server, jobs, chosen.job, to)));
        }
    }

    /// For a model that is added to a server with several GPUs. Its size is not known yet.
    pub fn least_loaded_gpu(&mut self, server: &Server<'_>) -> Option<DeviceName> {
        self.observe(server, monotonic_now());
        self.placer.place(0, 0, None).map(name_of)
    }

    /// Beside the weights of its model's other instances, if some are awake.
    pub fn choose_gpu_to_wake(&mut self, server: &Server<'_>, index: usize) -> Result<DeviceName> {
        self.observe(server, monotonic_now());
        let instance = &server.instances[index];
        let (origin, own, class) = (instance.identity.origin, instance.device, class_of(server, instance.device));
        let awake = server
            .instances_of(origin)
            .find_map(ModelInstance::allocation_id)
            .map(|allocation_id| allocation_id.device);
        let (least, may_choose) = (least_bytes(instance), instance.identity.is_movable() && is_managed(server, own));
        let roomy = || self.placer.place(origin, least, class).map(name_of);
        let best =
            awake.or(may_choose.then(roomy).and_then(|roomy| roomy.or_else(|| most_parkable_gpu(server, class))));
        let mut choices = best.into_iter().chain([own]);
        choices.find(|&name| !server.is_drained(name)).with_context(|| format!("{own} is drained"))
    }

    /// For an instance whose GPU is being drained.
    pub fn choose_other_gpu(&mut self, server: &Server<'_>, instance: &ModelInstance) -> Option<DeviceName> {
        self.observe(server, monotonic_now());
        let (origin, least, class) =
            (instance.identity.origin, least_bytes(instance), class_of(server, instance.device));
        self.placer.place_elsewhere(origin).or_else(|| self.placer.place(origin, least, class)).map(name_of)
    }

    fn observe(&mut self, server: &Server<'_>, now: Duration) {
        let mut jobs = BTreeMap::<_, Job>::new();
        for instance in server
            .instances
            .iter()
            .filter(|instance| instance.device != DeviceName::Cpu && instance.allocation_id().is_some())
        {
            let (id, weight_bytes) = (
                instance.identity.origin,
                instance.memory.as_ref().map_or(0, |memory| memory.loaded.facts.weight_bytes),
            );
            let job = jobs.entry(id).or_insert(Job {
                id,
                device: instance.device.number(),
                memory_bytes: weight_bytes,
                demand: Demand::default(),
                is_waiting: false,
                is_movable: is_managed(server, instance.device),
            });
            job.memory_bytes += least_bytes(instance) - weight_bytes + instance.stats.needed_bytes;
            job.demand = job.demand
                + Demand { compute: instance.stats.demand.compute, bandwidth: instance.stats.demand.bandwidth };
            job.is_waiting |= instance.stats.is_waiting;
            job.is_movable &= instance.identity.is_movable()
                && instance.state == InstanceState::Serving
                && instance.executors.is_complete();
        }
        let devices: Vec<_> = server.gpus.iter().map(|gpu| describe(server, gpu)).collect();
        self.placer.observe(now, &devices, &jobs.into_values().collect::<Vec<_>>());
    }
}

/// Queues the move of all of a model's instances. The outcome arrives on the channel.
pub fn start_move(server: &Server<'_>, jobs: &mut MemoryJobs, origin: u64, to: DeviceName) -> Receiver<Result<()>> {
    let (sender, answer) = mpsc::channel();
    let numbers = server.instances_of(origin).map(|instance| instance.identity.number).collect();
    jobs.add_move(numbers, to, sender);
    answer
}

/// The one on which most memory can be had by parking.
fn most_parkable_gpu(server: &Server<'_>, class: Option<u64>) -> Option<DeviceName> {
    let idle_bytes = |device| {
        let parkable = server.instances.iter().filter(|instance| instance.device == device && instance.may_be_parked());
        parkable.map(least_bytes).sum::<u64>()
    };
    let names = server.gpus.iter().filter(|gpu| !gpu.is_drained).map(|gpu| gpu.name);
    let fit = names.filter(|&name| is_managed(server, name) && class_of(server, name) == class && idle_bytes(name) > 0);
    fit.max_by_key(|&name| idle_bytes(name))
}

/// What NVML shows beyond our own instances is other programs'.
fn describe(server: &Server<'_>, gpu: &Gpu) -> Device {
    let here =
        || server.instances.iter().filter(|instance| instance.device == gpu.name && instance.allocation_id().is_some());
    let own_load: f64 = here().map(|instance| instance.stats.demand.compute.max(instance.stats.demand.bandwidth)).sum();
    let own_bytes: u64 = here().map(|instance| least_bytes(instance) + instance.stats.demand.kv_bytes).sum();
    let foreign_bytes = gpu.load.memory_used_bytes.unwrap_or(0).saturating_sub(own_bytes);
    Device {
        id: gpu.name.number(),
        class: class_of(server, gpu.name).unwrap_or_default(),
        memory_bytes: gpu.memory_bytes.saturating_sub(foreign_bytes),
        foreign_load: (gpu.load.utilization.unwrap_or(0.0) - own_load).max(0.0),
        is_draining: gpu.is_drained || !is_managed(server, gpu.name),
    }
}

/// GPUs of one class compute the same bits.
fn class_of(server: &Server<'_>, device: DeviceName) -> Option<u64> {
    let gpu = server.gpu(device)?;
    server.gpus.iter().position(|other| other.is_like(&gpu.info)).map(|position| position as u64)
}

/// The policy uses only the devices that the server was given, and that a migrator can open.
fn is_managed(server: &Server<'_>, device: DeviceName) -> bool {
    server.settings.devices.contains(&device) && server.gpu(device).is_some_and(|gpu| !gpu.info.is_exclusive)
}

/// What an instance takes of a GPU with the smallest pool that it can have.
pub fn least_bytes(instance: &ModelInstance) -> u64 {
    let of = |memory: &InstanceMemory| {
        memory.loaded.facts.weight_bytes + sizing::executors_bytes(&memory.loaded.facts) + memory.chunking.sizes[0]
    };
    instance.memory.as_ref().map_or(0, of)
}

fn name_of(device: DeviceId) -> DeviceName {
    DeviceName::Cuda(device as usize - 1)
}
