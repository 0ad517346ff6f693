//! Everything that the keeper runs: the gateways, the model instances and the GPUs. Nothing here waits for an event.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use standfast_control::{DeviceName, GatewayCommand, INSTANCES_MAX, ModelStatus};
use standfast_ipc::Handles;
use standfast_journal::{ShareSlot, ShareTable};

use super::gateways::Gateways;
use crate::gpu::{Gpu, devices};
use crate::instances::memory::InstanceMemory;
use crate::instances::{InstanceState, ModelInstance};
use crate::process::failover::FailoverPair;
use crate::process::restart::RestartReason;
use crate::process::role::{AllocationId, ChildRole};
use crate::process::supervised::{Spawner, SupervisedProcess};
use crate::settings::Settings;
use crate::state_dir::StateDir;

/// The names of the drained GPUs.
pub const DRAINED: &str = "gateway/drained";

pub struct Server<'a> {
    pub settings: Settings,
    pub state_dir: &'a StateDir,
    pub spawner: Spawner,
    pub gateways: Gateways,
    /// These come before the GPUs, so that executors are dropped before their MPS servers.
    pub instances: Vec<ModelInstance>,
    pub gpus: Vec<Gpu>,
    /// The models that an earlier keeper has not loaded. Those that it could not load wait for their retry.
    pub failed_before: Vec<ModelStatus>,
    share_table: ShareTable,
}

impl<'a> Server<'a> {
    /// With the GPUs and the instances that an earlier keeper has left in the fd store, if any.
    pub fn new(settings: Settings, state_dir: &'a StateDir, gateways: Gateways, mut spawner: Spawner) -> Result<Self> {
        let fd_store = &mut spawner.fd_store;
        Ok(Self {
            gpus: devices::inherit(!settings.no_mps, &state_dir.mps_logs()?, fd_store)?,
            instances: ModelInstance::inherit_all(fd_store)?,
            share_table: ShareTable::open(fd_store.handle("all/shares", || Ok(ShareTable::create(INSTANCES_MAX)?))?)?,
            failed_before: Vec::new(),
            settings,
            state_dir,
            gateways,
            spawner,
        })
    }

    /// Call it every tick. It restarts the processes that fail their health check.
    pub fn watch(&mut self, now: Duration) {
        let timeout = self.settings.limits.hang_timeout;
        self.gateways.pair.watch(now, timeout, 1, |tasks| self.gateways.acceptor.blame(tasks));
        self.instances.iter_mut().for_each(|instance| instance.watch(now, timeout));
        self.gpus.iter_mut().for_each(|gpu| gpu.watch(now, timeout));
        // A dead executor's share of the device goes to the others.
        for instance in self.instances.iter().filter(|instance| instance.executors.active().is_none()) {
            self.share_table.set_weight(ShareSlot { index: instance.index, device: instance.device.number() }, 0.0);
        }
    }

    pub fn handle_exit(&mut self, pid: u32, now: Duration) {
        self.gateways.pair.reap(pid, now, |tasks| self.gateways.acceptor.blame(tasks));
        self.instances.iter_mut().for_each(|instance| instance.handle_exit(pid, now));
    }

    /// Starts the gateways and executors that are due. Says whether a gateway was among them.
    pub fn spawn_missing(&mut self, now: Duration) -> bool {
        let is_due = |pair: &FailoverPair| pair.next_spawn().is_some_and(|from| from <= now);
        let has_new_gateway = is_due(&self.gateways.pair);
        while is_due(&self.gateways.pair) {
            let spawned = self.spawner.start(ChildRole::Gateway, &Vec::new());
            let spawned = spawned.and_then(|gateway| self.send_init(&gateway).map(|()| gateway));
            self.gateways.pair.add_spawned(spawned, now);
        }
        for index in 0..self.instances.len() {
            self.instances[index].executors.wants_standby =
                self.gpu(self.instances[index].device).is_none_or(|gpu| gpu.mps.has_room_for_standbys());
            while let Some(allocation_id) = self.instances[index].allocation_id()
                && is_due(&self.instances[index].executors)
                && self.spawn_executor(index, allocation_id, now)
            {}
        }
        has_new_gateway
    }

    /// When the next process is due. One that is due already and could not start waits for an event, not for a time.
    pub fn next_spawn(&self, now: Duration) -> Option<Duration> {
        self.pairs().filter_map(FailoverPair::next_spawn).filter(|&from| from > now).min()
    }

    /// Says whether the device could take one now.
    pub fn spawn_executor(&mut self, index: usize, allocation_id: AllocationId, now: Duration) -> bool {
        let instance = &self.instances[index];
        let place = |gpu: &Gpu| gpu.place(index, &self.instances);
        let Some(placement) = self.gpu(allocation_id.device).map_or(Some(Default::default()), place) else {
            return false;
        };
        let started = instance.start_executor(
            &self.settings,
            self.share_table.memory(),
            (allocation_id, placement),
            &self.spawner,
        );
        self.instances[index].executors.add_spawned(started, now);
        true
    }

    /// Tells a new gateway all that it needs. An adopted one gets the same, and skips what it knows.
    pub fn send_init(&self, gateway: &SupervisedProcess) -> io::Result<()> {
        self.gateways.send_start(gateway, &self.spawner.fd_store)?;
        self.instances.iter().for_each(|instance| instance.announce_to(gateway, &self.settings.limits));
        self.gateways.drain_end.inspect(|&until| gateway.send(&GatewayCommand::Drain { until }, &[]));
        Ok(())
    }

    /// Call it every tick. Once a leaving instance has finished its replies, this stops its executors and frees it.
    pub fn reap_drained(&mut self) {
        for index in 0..self.instances.len() {
            let ModelInstance { state: InstanceState::Leaving, memory, executors, .. } = &mut self.instances[index]
            else {
                continue;
            };
            if memory.as_ref().is_some_and(|memory| !memory.journal.is_finished()) {
                continue;
            }
            executors.stop_spawning();
            executors
                .members
                .iter_mut()
                .filter(|member| member.stop_reason.is_none())
                .for_each(|member| member.restart(RestartReason::ModelRemoved));
            if executors.members.is_empty() {
                self.instances[index] = ModelInstance::vacant(index);
                self.store_instance(index);
            }
        }
    }

    /// Puts them in the fd store, and sends the gateways their copies.
    pub fn store_fds(&mut self, name: &str, handles: Handles) {
        self.spawner.fd_store.0.insert(name.into(), handles);
        self.gateways.pair.processes().for_each(|gateway| self.spawner.send_fds(gateway, name));
    }

    pub fn store_value(&mut self, key: &str, value: &impl Serialize) -> io::Result<()> {
        self.spawner.fd_store.set_value(key, value)?;
        self.gateways.pair.processes().for_each(|gateway| self.spawner.send_fds(gateway, key));
        Ok(())
    }

    /// Each instance's executors, and then the gateways.
    pub fn pairs(&self) -> impl Iterator<Item = &FailoverPair> {
        self.instances.iter().map(|instance| &instance.executors).chain([&self.gateways.pair])
    }

    pub fn pairs_mut(&mut self) -> impl Iterator<Item = &mut FailoverPair> {
        self.instances.iter_mut().map(|instance| &mut instance.executors).chain([&mut self.gateways.pair])
    }

    /// Whether waiting longer for the model would be pointless.
    pub fn has_started(
        &self,
        instance @ ModelInstance { error, executors, device, state, .. }: &ModelInstance,
    ) -> bool {
        let has_executor = executors.is_complete() && self.gpu(*device).is_none_or(|gpu| gpu.has_confirmed(executors));
        matches!(state, InstanceState::Leaving | InstanceState::Vacant)
            || has_executor
            || instance.is_parked()
            || error.is_some()
            || executors.crash_loop().is_some()
    }

    pub fn gpu(&self, name: DeviceName) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.name == name)
    }

    pub fn serves(&self, id: &str) -> bool {
        self.instances
            .iter()
            .any(|instance| instance.state == InstanceState::Serving && instance.identity.settings.id() == id)
    }

    /// A model's shared instance and its dedicated tenants'. They share the weights, and so move together.
    pub fn instances_of(&self, origin: u64) -> impl Iterator<Item = &ModelInstance> {
        let is_served =
            |instance: &&ModelInstance| instance.state == InstanceState::Serving && instance.memory.is_some();
        self.instances.iter().filter(is_served).filter(move |instance| instance.identity.origin == origin)
    }

    /// Returns the device that `wanted` stands for, which is never `Auto`.
    pub fn open_device(&mut self, wanted: DeviceName) -> Result<DeviceName> {
        let (logs, uses_mps) = (self.state_dir.mps_logs()?, !self.settings.no_mps);
        devices::open(wanted, &mut self.gpus, uses_mps, &logs, &mut self.spawner.fd_store)
    }

    pub fn is_drained(&self, device: DeviceName) -> bool {
        self.gpu(device).is_some_and(|gpu| gpu.is_drained)
    }

    pub fn set_drained(&mut self, device: DeviceName, is_drained: bool) -> Result<()> {
        let gpu = self.gpus.iter_mut().find(|gpu| gpu.name == device);
        gpu.with_context(|| format!("{device} is no GPU of this server"))?.is_drained = is_drained;
        let drained: Vec<_> = self.gpus.iter().filter(|gpu| gpu.is_drained).map(|gpu| gpu.name).collect();
        Ok(self.store_value(DRAINED, &drained)?)
    }

    pub fn find_by_number(&self, instance_number: u64) -> Option<(&ModelInstance, &InstanceMemory)> {
        let instance = self.instances.iter().find(|instance| instance.identity.number == instance_number)?;
        Some((instance, instance.memory.as_ref()?))
    }

    pub fn gpu_error(&self) -> Option<String> {
        devices::gpu_error(&self.spawner.fd_store)
    }
}
