//! One GPU, and the MPS servers on it.

pub mod devices;
pub mod monitor;
pub mod mps;
pub mod self_test;

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use standfast_control::{DeviceName, GpuInfo, GpuLoad, GpuStatus, Protection};
use standfast_ipc::{Handles, UNNAMED};

use self::mps::manager::find_leftover_daemon;
use self::mps::manager_handle::MpsManager;
use self::mps::policy::MpsPolicy;
use crate::hardware::probe;
use crate::instances::ModelInstance;
use crate::process::failover::FailoverPair;
use crate::process::failover::member::{Member, Stage};
use crate::process::fd_store::FdStore;
use crate::process::supervised::SupervisedProcess;

/// How often to look whether a killed server has gone.
const POLL_PAUSE: Duration = Duration::from_millis(10);

pub struct Gpu {
    pub name: DeviceName,
    pub info: GpuInfo,
    pub memory_bytes: u64,
    pub load: GpuLoad,
    pub is_drained: bool,
    pub mps: MpsPolicy,
    /// By their domains.
    managers: BTreeMap<usize, MpsManager>,
    mps_logs: PathBuf,
}

impl Gpu {
    pub fn open(name: DeviceName, info: GpuInfo, uses_mps: bool, logs: &Path, fd_store: &mut FdStore) -> Result<Self> {
        probe::check(name, &info)?;
        let usage = LazyCell::new(|| probe::measure(&info));
        let usage = || usage.as_ref().map_err(|error| anyhow!("cannot use {name}: {error:#}"));
        let memory_bytes = fd_store.value(&format!("all/memory of {name}"), || Ok(usage()?.total_bytes))?;
        // The driver lets a GPU's memory go with the last process that has the GPU open.
        fd_store.handles(&format!("all/files of {name}"), || {
            let open = |path: &PathBuf| {
                File::options().read(true).write(true).open(path).with_context(|| format!("cannot open {path:?}"))
            };
            let files: Vec<_> = usage()?.device_files.iter().map(open).collect::<Result<_>>()?;
            Ok(Handles::duplicate(&files.iter().map(|file| (UNNAMED, file.as_fd())).collect::<Vec<_>>())?)
        })?;
        let has_leftover = |domain| find_leftover_daemon(&log_folder(logs, name, domain)).is_some();
        Ok(Self {
            name,
            info: info.clone(),
            memory_bytes,
            load: GpuLoad::default(),
            is_drained: false,
            mps: MpsPolicy::new(name, info.is_exclusive, uses_mps, has_leftover),
            managers: BTreeMap::new(),
            mps_logs: logs.into(),
        })
    }

    pub fn status(&self, instances: &[ModelInstance]) -> GpuStatus {
        let mps = self.uses_mps(instances);
        let members = members_on(self.name, instances).map(|(_, member)| member);
        let mut opened = members.filter(|member| member.stage != Stage::Starting).peekable();
        let is_isolated = opened.peek().is_some() && opened.all(|member| member.process.heartbeat.is_isolated());
        let protection = if is_isolated { Protection::Isolation } else { Protection::Recovery };
        let faults = self.mps.faults.iter().cloned().collect();
        let Self { name: id, memory_bytes, load, is_drained: drained, .. } = *self;
        GpuStatus { id, name: self.info.name.clone(), mps, protection, drained, memory_bytes, load, faults }
    }

    /// Whether the two compute the same bits.
    pub fn is_like(&self, other: &GpuInfo) -> bool {
        (&self.info.name, self.info.capability) == (&other.name, other.capability)
    }

    /// Whether MPS has confirmed each of the pair's members that should be its client.
    pub fn has_confirmed(&self, pair: &FailoverPair) -> bool {
        let mut here = pair.members.iter().filter(|member| member.allocation_id().device == self.name);
        here.all(|member| member.mps_server.is_some() || member.domain().is_none())
    }

    /// The MPS managers that have finished starting, and so have sockets.
    pub fn running_managers(&self) -> impl Iterator<Item = &SupervisedProcess> {
        self.managers.iter().filter(|&(&domain, _)| !self.mps.is_starting(domain)).map(|(_, manager)| &manager.process)
    }

    /// Call it every tick. While an MPS manager is stalled, no dead executor's KV pages can be reused.
    pub fn watch(&mut self, now: Duration, timeout: Duration) {
        for MpsManager { process, .. } in self.managers.values_mut() {
            if process.poll_stall(now, false, timeout, 1).is_some() {
                process.kill();
            }
        }
    }
}

/// The executors on a GPU, each with the index of its instance.
fn members_on(gpu: DeviceName, instances: &[ModelInstance]) -> impl Iterator<Item = (usize, &Member)> {
    let all =
        instances.iter().flat_map(|instance| instance.executors.members.iter().map(|member| (instance.index, member)));
    all.filter(move |(_, member)| member.allocation_id().device == gpu)
}

fn log_folder(mps_logs: &Path, gpu: DeviceName, domain: usize) -> PathBuf {
    mps_logs.join(format!("{gpu}-{domain}"))
}
