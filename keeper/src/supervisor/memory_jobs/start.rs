//! Begins an attempt at a job, and sends a migrator for the memory that its plan calls for.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use standfast_control::{DeviceName, MigrateCommand, handle};

use super::attempt::{Attempt, Step};
use super::driver::RunningAttempt;
use super::plan::{Allocation, InstanceFacts, Plan, plan};
use super::queue::{JobKind, MemoryJob};
use crate::hardware::probe::{self, MemoryBlock};
use crate::instances::allocation::DeviceAllocation;
use crate::instances::memory::InstanceMemory;
use crate::instances::{ModelInstance, sizing};
use crate::process::child::Child;
use crate::process::role::AllocationId;
use crate::supervisor::placement::GpuPlacement;
use crate::supervisor::server::Server;

/// Other GPUs that a move's copies may pass through.
const VIA_GPUS_MAX: usize = 2;

/// `None` if nothing is left to do.
pub fn begin(
    server: &mut Server<'_>,
    placement: &mut GpuPlacement,
    job: &MemoryJob,
    now: Duration,
) -> Result<Option<RunningAttempt>> {
    if let (JobKind::Wake, Some((&ModelInstance { index, .. }, InstanceMemory { allocation: None, .. }))) =
        (job.kind, server.find_by_number(job.instance_number))
    {
        let device = placement.choose_gpu_to_wake(server, index)?;
        server.instances[index].set_device(device);
    }
    let (instance, memory) = server.find_by_number(job.instance_number).context("the model has been removed")?;
    let (index, self_test_timeout) = (instance.index, server.settings.limits.self_test_timeout);
    let running = |device, step| RunningAttempt {
        attempt: Attempt::new(job.kind, device, step, self_test_timeout, now),
        index,
        allocation_id: AllocationId { number: memory.journal.migration_state().allocation_number, device },
        migrator: None,
        shared_weights: None,
    };
    Ok(match plan(job.kind, job.attempts > 1, describe(server, job, instance, memory)) {
        Plan::Nothing => None,
        Plan::Settle => Some(running(instance.device, Step::Settling)),
        Plan::AwaitOwnExecutors => Some(running(instance.device, Step::MakingRoom(vec![index]))),
        Plan::Reassign(to) => {
            server.instances[index].set_device(to);
            server.try_store_instance(index)?;
            None
        }
        Plan::Allocate(allocation) => {
            let mut running = running(allocation.device, Step::Allocating);
            send_migrator(server, (instance, memory), job.kind, allocation, &mut running)?;
            Some(running)
        }
    })
}

fn describe(server: &Server<'_>, job: &MemoryJob, instance: &ModelInstance, memory: &InstanceMemory) -> InstanceFacts {
    let (chunks, executors_bytes) =
        (memory.allocation.as_ref().map(DeviceAllocation::chunk_sizes), sizing::executors_bytes(&memory.loaded.facts));
    let is_elsewhere = |id: AllocationId| matches!(job.kind, JobKind::Move(to) if to != id.device);
    let followers = job.followers.iter().filter_map(|&instance_number| server.find_by_number(instance_number));
    let followers = followers.filter(|(follower, _)| follower.allocation_id().is_some_and(is_elsewhere));
    InstanceFacts {
        device: instance.device,
        is_shrinking: chunks.as_ref().is_some_and(|chunks| memory.chunks_in_use() < chunks.len()),
        chunks,
        has_executors: !instance.executors.members.is_empty(),
        first_chunk_bytes: memory.chunking.sizes[0],
        executors_bytes,
        gpu_bytes: server.gpu(instance.device).map_or(0, |gpu| gpu.memory_bytes),
        followers_bytes: followers.map(|(_, follower)| follower.kv_bytes() + executors_bytes).sum(),
    }
}

fn send_migrator(
    server: &Server<'_>,
    (instance, memory): (&ModelInstance, &InstanceMemory),
    kind: JobKind,
    Allocation { device, chunks, headroom, timeout }: Allocation,
    running: &mut RunningAttempt,
) -> Result<()> {
    let self_test = !memory.loaded.facts.tested_gpus.contains(device);
    let mut command = MigrateCommand { self_test, weight_bytes: None, chunks, headroom, timeout, kv_transfer: None };
    let (mut handles, mut gpus) = (Vec::new(), vec![device]);
    let weights = match (kind, &memory.allocation) {
        (JobKind::Grow(_), _) => None,
        (_, None) => Some((memory.loaded.weights.as_fd(), memory.loaded.facts.weight_bytes)),
        (_, Some(old)) => {
            running.allocation_id.number = memory.journal.begin_migration();
            command.kv_transfer = Some((running.allocation_id.number, memory.loaded.facts.page_bytes));
            gpus.push(instance.device);
            handles.push((handle::JOURNAL, memory.journal.memory().as_fd()));
            handles.push((handle::REQUEST_NOTIFIER, memory.request_notifier.as_fd()));
            handles.extend(old.chunk_handles());
            Some((old.weights.0.as_fd(), old.weights.1))
        }
    };
    running.shared_weights = weights_on(server, device, instance)
        .map(|(handle, bytes)| handle.try_clone().map(|handle| (handle, *bytes)))
        .transpose()?;
    if let Some((source, bytes)) = weights.filter(|_| running.shared_weights.is_none()) {
        command.weight_bytes = Some(bytes);
        handles.push((handle::WEIGHTS, source));
    }
    handles.extend(self_test.then(|| (handle::PROGRAM, memory.loaded.program.as_fd())));
    let via_gpus = server.gpus.iter().filter(|gpu| !gpus.contains(&gpu.name) && !gpu.is_drained && gpus.len() > 1);
    let visible = gpus.iter().filter_map(|&name| server.gpu(name)).chain(via_gpus.take(VIA_GPUS_MAX));
    let environment = probe::environment_without_mps_of(visible.map(|gpu| &gpu.info));
    let migrator = Child::spawn("migrator", &environment, &server.spawner.events).context("cannot start a migrator")?;
    migrator.send(&command, &handles);
    running.migrator = Some(migrator);
    Ok(())
}

fn weights_on<'a>(server: &'a Server<'_>, device: DeviceName, instance: &ModelInstance) -> Option<&'a MemoryBlock> {
    let siblings = server.instances.iter().filter(|other| other.identity.origin == instance.identity.origin);
    let mut allocations = siblings.filter_map(|other| other.memory.as_ref()?.allocation.as_ref());
    allocations.find(|allocation| allocation.id.device == device).map(|allocation| &allocation.weights)
}
