//! One GPU as the keeper runs it.
//!
//! A fatal fault reaches every client of an MPS server, so a GPU has two *domains*. The active executors are in one,
//! where they run side by side, and their standbys in the other. After a fault all of them flip, and the emptied
//! domain gets a new server.

mod adoption;
pub mod domain;
mod events;
mod logs;
pub mod monitor;
pub mod private;
pub mod probe;
pub mod warden;

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use standfast_control::{DeviceName, Fault, GpuInfo, GpuLoad, GpuStatus, Protection, WardenOrder};
use standfast_ipc::Handles;

use self::domain::{Domain, State, Warden};
use self::probe::Environment;
use crate::estate::Estate;
use crate::model::Model;
use crate::post::{Member, Post, Stage};
use crate::worker::Family;

/// How often to look whether a killed server has gone.
const POLL_PAUSE: Duration = Duration::from_millis(10);

pub struct Gpu {
    pub name: DeviceName,
    pub info: GpuInfo,
    pub memory_bytes: u64,
    pub load: GpuLoad,
    pub is_drained: bool,
    domains: Vec<Domain>,
    /// Why a domain is outside MPS.
    pub without_mps: Option<String>,
    /// Servers that were killed with their warden, each with a model whose kernels it may still be running.
    dying_servers: Vec<(u32, usize)>,
    pub faults: VecDeque<Fault>,
    is_closing: bool,
}

/// Where an executor runs.
#[derive(Default)]
pub struct Placement {
    pub domain: usize,
    /// Its MPS daemon's.
    pub pipes: Option<PathBuf>,
    pub environment: Environment,
}

impl Gpu {
    pub fn open(name: DeviceName, info: GpuInfo, uses_mps: bool, logs: &Path, estate: &mut Estate) -> Result<Self> {
        probe::check(name, &info)?;
        let usage = LazyCell::new(|| probe::measure(&info));
        let usage = || usage.as_ref().map_err(|error| anyhow!("cannot use {name}: {error:#}"));
        let memory_bytes = estate.value(&format!("all/memory of {name}"), || Ok(usage()?.total_bytes))?;
        // The driver lets a GPU's memory go with the last process that has the GPU open.
        estate.handles(&format!("all/files of {name}"), || {
            let open = |path: &PathBuf| {
                File::options().read(true).write(true).open(path).with_context(|| format!("cannot open {path:?}"))
            };
            let files: Vec<_> = usage()?.device_files.iter().map(open).collect::<Result<_>>()?;
            Ok(Handles::duplicate(&files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?)
        })?;
        // An exclusive compute mode allows one server, or one bare process.
        let domain = |index| Domain::new(uses_mps, logs.join(format!("{name}-{index}")));
        let domains = (0..if info.is_exclusive { 1 } else { 2 }).map(domain).collect();
        let without_mps = (!uses_mps).then(|| "MPS is turned off".into());
        Ok(Self {
            name,
            info: info.clone(),
            memory_bytes,
            load: GpuLoad::default(),
            is_drained: false,
            domains,
            without_mps,
            dying_servers: Vec::new(),
            faults: VecDeque::new(),
            is_closing: false,
        })
    }

    pub fn status(&self, models: &[Model]) -> GpuStatus {
        let mps = self.domains.iter().any(|domain| !domain.is_bare());
        let mut opened = self.members(models).filter(|member| member.stage != Stage::Starting).peekable();
        let is_isolated = opened.peek().is_some() && opened.all(|member| member.worker.pulse.is_isolated());
        let protection = if is_isolated { Protection::Isolation } else { Protection::Recovery };
        let faults = self.faults.iter().cloned().collect();
        let Self { name: id, memory_bytes, load, is_drained: drained, .. } = *self;
        GpuStatus { id, name: self.info.name.clone(), mps, protection, drained, memory_bytes, load, faults }
    }

    /// Whether the two compute the same bits.
    pub fn is_like(&self, other: &GpuInfo) -> bool {
        (&self.info.name, self.info.capability) == (&other.name, other.capability)
    }

    fn members<'a>(&self, models: &'a [Model]) -> impl Iterator<Item = &'a Member> {
        models.iter().flat_map(|model| self.members_of(&model.executors))
    }

    fn members_of<'a>(&self, post: &'a Post) -> impl Iterator<Item = &'a Member> {
        post.members.iter().filter(|member| member.address().device == self.name)
    }

    /// Whether a model can have a standby beside its executor.
    pub fn has_room_for_standbys(&self) -> bool {
        !self.info.is_exclusive || !self.domains[0].is_bare()
    }

    /// The domain for a post's next member, if that can take one now: home for an executor, the other for a standby.
    pub fn place(&self, post: &Post, home: usize) -> Option<Placement> {
        let is_vacant =
            |&index: &usize| self.domains.len() == 1 || self.members_of(post).all(|member| member.domain() != index);
        // At first it pays to wait for home. Later, streams are waiting, and any domain will do.
        let may_stray = post.has_been_active || !post.members.is_empty();
        let choices = [home].into_iter().chain((0..self.domains.len()).filter(|_| may_stray));
        let index = choices.filter(is_vacant).find(|&index| self.domains[index].takes_clients())?;
        let pipes = self.domains[index].warden.as_ref().map(|warden| warden.pipes.clone());
        Some(Placement { domain: index, pipes, environment: self.domains[index].environment(&self.info) })
    }

    /// Where most active executors are, if that is under MPS. In a tie, one that has just flipped moves no other.
    pub fn home(&self, models: &[Model]) -> usize {
        let claim = |&index: &usize| {
            let actives =
                || self.members(models).filter(|member| member.stage == Stage::Active && member.domain() == index);
            let seniority = actives().map(|member| Reverse(member.stage_since)).max();
            (!self.domains[index].is_bare(), actives().count(), seniority)
        };
        (0..self.domains.len()).rev().max_by_key(claim).unwrap_or(0)
    }

    /// Whether MPS has confirmed each of the post's members that should be its client.
    pub fn has_confirmed(&self, post: &Post) -> bool {
        self.members_of(post).all(|member| member.mps_server.is_some() || self.domains[member.domain()].is_bare())
    }

    /// Those that have made their doors.
    pub fn running_wardens(&self) -> impl Iterator<Item = &crate::worker::Worker> {
        let started = self.domains.iter().filter(|domain| !matches!(domain.state, State::Starting));
        started.flat_map(|domain| &domain.warden).map(|warden| &warden.worker)
    }

    /// Call it every tick. A warden that is stopped would keep fences up for ever.
    pub fn watch(&mut self, now: Duration, timeout: Duration) {
        for Warden { worker, .. } in self.domains.iter_mut().flat_map(|domain| &mut domain.warden) {
            if worker.poll_stall(now, false, timeout, 1).is_some() {
                worker.kill();
            }
        }
    }

    /// Returns how soon to call again, if that is before the next event.
    pub fn maintain(&mut self, models: &mut [Model], family: &Family) -> Option<Duration> {
        self.start_daemons(models, family);
        self.lift_fences(models);
        self.gather_executors(models);
        (!self.dying_servers.is_empty()).then_some(POLL_PAUSE)
    }

    fn start_daemons(&mut self, models: &mut [Model], family: &Family) {
        for index in 0..self.domains.len() {
            let domain = &mut self.domains[index];
            if matches!(domain.state, State::Down)
                && !self.is_closing
                && members_in(self.name, models, index).next().is_none()
            {
                match Warden::start((self.name, &self.info), index, &domain.logs, family) {
                    Ok(warden) => (domain.state, domain.warden) = (State::Starting, Some(warden)),
                    Err(error) => self.give_up_mps(index, &format!("cannot start an MPS daemon: {error}")),
                }
            }
        }
    }

    fn lift_fences(&mut self, models: &[Model]) {
        self.dying_servers.retain(|&(server, _)| is_running(server));
        for model in models.iter().filter(|model| model.device == self.name) {
            let clients = self.domains.iter().flat_map(|domain| &domain.lingering).map(|client| client.model);
            let lingers =
                clients.chain(self.dying_servers.iter().map(|&(_, owner)| owner)).any(|owner| owner == model.index);
            if let (Some(memory), Some(takeover), false) = (&model.memory, model.executors.sole_takeover(), lingers) {
                memory.declare_ended_before(takeover);
            }
        }
    }

    /// Two busy servers take turns on the GPU, so an executor that has flipped alone, or out of MPS, moves back.
    fn gather_executors(&self, models: &mut [Model]) {
        let (home, shared_by) = (self.home(models), models.iter().filter(|model| model.device == self.name).count());
        for model in models.iter_mut().filter(|model| model.device == self.name) {
            let is_here = |member: &&mut Member| member.address().device == self.name;
            let mut members: Vec<_> = model.executors.members.iter_mut().filter(is_here).collect();
            let waits_at_home = |member: &&mut Member| {
                member.stage == Stage::Standby && member.domain() == home && member.mps_server.is_some()
            };
            let is_worth_it = shared_by > 1 || self.domains.iter().any(Domain::is_bare);
            if is_worth_it && matches!(self.domains[home].state, State::Up) && members.iter().any(waits_at_home) {
                let is_astray = |member: &&mut &mut Member| {
                    member.stage == Stage::Active && member.domain() != home && member.excuse.is_none()
                };
                members
                    .iter_mut()
                    .filter(is_astray)
                    .for_each(|member| member.retire("handed over to join the other executors"));
            }
        }
    }

    /// Ends the clients and the daemons. It is over when [`Self::is_closed`].
    pub fn close(&mut self) {
        self.is_closing = true;
        for domain in self.domains.iter_mut().filter(|domain| matches!(domain.state, State::Starting | State::Up)) {
            domain.order(&WardenOrder::Stop { after_fault: false });
            domain.state = State::Stopping { fault: None, is_suspect: false };
        }
    }

    pub fn is_closed(&self) -> bool {
        self.domains.iter().all(|domain| domain.warden.is_none())
    }
}

/// A zombie has closed its files, and with them its GPU context.
fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Each with the index of its model.
fn members_on(gpu: DeviceName, models: &mut [Model]) -> impl Iterator<Item = (usize, &mut Member)> {
    let all = models.iter_mut().enumerate();
    let all = all.flat_map(|(index, model)| model.executors.members.iter_mut().map(move |member| (index, member)));
    all.filter(move |(_, member)| member.address().device == gpu)
}

fn members_in(gpu: DeviceName, models: &mut [Model], domain: usize) -> impl Iterator<Item = (usize, &mut Member)> {
    members_on(gpu, models).filter(move |(_, member)| member.domain() == domain)
}

fn find_member(gpu: DeviceName, models: &mut [Model], pid: u32) -> Option<(usize, &mut Member)> {
    members_on(gpu, models).find(|(_, member)| member.worker.pid() == pid)
}
