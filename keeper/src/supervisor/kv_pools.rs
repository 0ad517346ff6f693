//! Keeps each instance's memory on a GPU in step with its journal and its load: it follows moves, shrinks and grows KV
//! pools, and parks and wakes instances. What needs new memory becomes a memory job.

use std::io;
use std::time::Duration;

use standfast_control::DeviceName;
use standfast_journal::Extent;

use super::memory_jobs::{JobKind, MemoryJobs};
use super::server::Server;
use crate::instances::allocation::DeviceAllocation;
use crate::instances::kv_resizing::{PoolAction, PoolOwner, PoolState, Reclaim, make_room};
use crate::instances::memory::InstanceMemory;
use crate::instances::{ModelInstance, sizing};
use crate::process::fd_store::instance_key;

impl Server<'_> {
    /// Call it before anything else looks at an event, which may be a consequence of the handover.
    pub fn follow_moves(&mut self) {
        for index in 0..self.instances.len() {
            if self.instances[index].follow_move() {
                self.store_instance(index);
            }
            self.instances[index].retire_stale_executors();
        }
    }

    /// Call it every tick.
    pub fn resize_and_park(&mut self, jobs: &mut MemoryJobs, now: Duration) {
        for index in 0..self.instances.len() {
            let ModelInstance {
                memory: Some(memory), device: DeviceName::Cuda(_), identity, stats, wake_failure, ..
            } = &mut self.instances[index]
            else {
                continue;
            };
            let usage = memory.usage(self.settings.limits.batch(memory.loaded.facts.batch.level).running() as u64);
            let (number, has_requests) = (identity.number, memory.loaded.can_park() && memory.has_requests());
            stats.update(now, memory, &usage, has_requests);
            let pool = PoolState {
                usage,
                allocated_chunks: memory.allocation.as_ref().map(|allocation| allocation.chunk_sizes().len()),
                // One that has failed to wake is sent no requests, and must try again all the same.
                has_requests: has_requests || wake_failure.is_some(),
                is_due_to_park: now - stats.busy_at >= identity.settings.park_after.unwrap_or(Duration::MAX),
                is_within_extent: memory.journal.is_within_extent(),
                spare_for: now - stats.full_at,
                may_ask: now >= stats.may_ask_at,
            };
            match memory.chunking.next_action(&pool).filter(|_| !jobs.has_job_for(number)) {
                Some(PoolAction::Wake) => jobs.add(number, JobKind::Wake),
                Some(PoolAction::Grow(reason)) => jobs.add(number, JobKind::Grow(reason)),
                Some(PoolAction::Reclaim(reclaim)) => self.reclaim_from(index, reclaim),
                Some(PoolAction::ReleaseChunks) => _ = self.release_chunks(index),
                None => {}
            }
        }
    }

    /// Has the instances on a GPU give up `lacking` bytes, and `also` among them. Returns those that do.
    pub fn ask_for_room(
        &mut self,
        device: DeviceName,
        lacking: u64,
        also: Option<usize>,
        is_urgent: bool,
    ) -> Option<Vec<usize>> {
        let owner = |instance: &ModelInstance| {
            let memory =
                instance.memory.as_ref().filter(|_| instance.device == device || also == Some(instance.index))?;
            // A model's instances share its weights, which are free only once the last of them is parked.
            let park_order = |other: &ModelInstance| (!other.may_be_parked(), other.stats.busy_at, other.index);
            let shares_weights = |other: &&ModelInstance| {
                other.identity.origin == instance.identity.origin && other.allocation_id().is_some()
            };
            let is_last =
                self.instances.iter().filter(shares_weights).all(|other| park_order(other) <= park_order(instance));
            let weight_bytes = memory.allocation.as_ref()?.weights.1 * u64::from(is_last);
            let other_bytes = weight_bytes + sizing::executors_bytes(&memory.loaded.facts);
            let is_idle = instance.may_be_parked() && instance.device == device;
            let usage = memory.usage(self.settings.limits.batch(memory.loaded.facts.batch.level).running() as u64);
            Some((instance.index, PoolOwner { usage, idle: is_idle.then_some((instance.stats.busy_at, other_bytes)) }))
        };
        let (indices, owners): (Vec<_>, Vec<_>) = self.instances.iter().filter_map(owner).unzip();
        let reclaims = indices.into_iter().zip(make_room(lacking, &owners, is_urgent)?);
        let reclaim_from =
            |(index, reclaim): (_, Option<_>)| reclaim.map(|reclaim| self.reclaim_from(index, reclaim)).map(|()| index);
        Some(reclaims.filter_map(reclaim_from).collect())
    }

    /// Says whether all that the instance has given up is out of the keeper's and the executors' hands.
    pub fn release_chunks(&mut self, index: usize) -> bool {
        let ModelInstance { memory: Some(memory), executors, .. } = &mut self.instances[index] else { return true };
        let (count, pages) = (memory.chunks_in_use(), memory.journal.extent().pages);
        let Some(allocation) = &mut memory.allocation else { return executors.members.is_empty() };
        if count < allocation.chunk_sizes().len() {
            if !memory.journal.is_within_extent() {
                return false;
            }
            allocation.keep_chunks(count);
            self.set_extent(index, pages);
        }
        true
    }

    fn reclaim_from(&mut self, index: usize, reclaim: Reclaim) {
        let instance = &mut self.instances[index];
        tracing::info!(model = instance.executors.model, "reclaiming GPU memory on {}: {reclaim:?}", instance.device);
        match (reclaim, &instance.memory) {
            (Reclaim::KeepChunks(count), Some(memory)) => {
                let pages = memory.pages_in(count);
                self.set_extent(index, pages);
            }
            _ => {
                instance.park();
                self.store_instance(index);
            }
        }
    }

    /// The journal comes last, so that whoever reads it has been sent the chunks.
    pub fn set_extent(&mut self, index: usize, pages: u32) {
        self.store_instance(index);
        let ModelInstance {
            memory: Some(InstanceMemory { journal, allocation: Some(allocation), request_notifier, .. }),
            executors,
            ..
        } = &self.instances[index]
        else {
            return;
        };
        let serial = journal.extent().serial + 1;
        for member in executors.current_members() {
            member.process.send(&allocation.kv_command(serial), &allocation.chunk_handles());
        }
        journal.set_extent(Extent { serial, pages });
        request_notifier.notify();
    }

    pub fn wake(&mut self, index: usize, allocation: DeviceAllocation) {
        self.instances[index].wake(allocation);
        self.store_instance(index);
    }

    /// For a new keeper. The last one may have sent the next serial number, with these chunks, and then died.
    pub fn resume_instance(&mut self, index: usize) {
        match &self.instances[index] {
            ModelInstance { device: DeviceName::Cuda(_), memory: Some(memory), .. } => {
                self.set_extent(index, memory.journal.extent().pages);
            }
            _ => self.store_instance(index),
        }
    }

    /// Gives the instance's stored handles, as they are now, to all who keep them.
    pub fn store_instance(&mut self, index: usize) {
        if let Err(error) = self.try_store_instance(index) {
            tracing::error!("a model's memory may not outlive this keeper: {error}");
        }
    }

    pub fn try_store_instance(&mut self, index: usize) -> io::Result<()> {
        self.instances[index].store(&mut self.spawner.fd_store)?;
        for process in self.gateways.pair.processes().chain(self.instances[index].executors.processes()) {
            self.spawner.send_fds(process, &instance_key(index));
        }
        Ok(())
    }
}
