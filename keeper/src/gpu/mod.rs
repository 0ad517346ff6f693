//! One GPU as the keeper runs it.
//!
//! A fatal fault reaches every client of an MPS server, so a GPU has two *domains*. The active executors are in one,
//! where they run side by side, and their standbys in the other. After a fault all of them flip, and the emptied
//! domain gets a new server.

pub mod domain;
mod events;
mod logs;
pub mod probe;
pub mod warden;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result};
use standfast_control::{DeviceName, Fault, GpuInfo, GpuStatus, WardenOrder};

use self::domain::{Domain, State, Warden};
use self::probe::Environment;
use crate::child::Event;
use crate::model::Model;
use crate::post::{Member, Post, Stage};

/// How often to look whether a killed server has gone.
const POLL_PAUSE: Duration = Duration::from_millis(10);

pub struct Gpu {
    pub name: DeviceName,
    pub info: GpuInfo,
    /// The driver lets a GPU's memory go with the last process that has the GPU open.
    _device_files: Vec<File>,
    domains: Vec<Domain>,
    /// Why a domain is outside MPS.
    pub without_mps: Option<String>,
    /// Servers that were killed with their warden, each with a model whose kernels it may still be running.
    dying_servers: Vec<(u32, usize)>,
    faults: VecDeque<Fault>,
    is_closing: bool,
}

impl Gpu {
    pub fn open(name: DeviceName, info: GpuInfo, uses_mps: bool, logs: &Path) -> Result<Self> {
        probe::check(name, &info)?;
        let open =
            |path| File::options().read(true).write(true).open(&path).with_context(|| format!("cannot open {path:?}"));
        let usage = probe::measure(&info).with_context(|| format!("cannot use {name}"))?;
        let device_files = usage.device_files.into_iter().map(open).collect::<Result<_>>()?;
        // An exclusive compute mode allows one server, or one bare process.
        let domain = |index| Domain::new(uses_mps, logs.join(format!("{name}-{index}")));
        let domains = (0..if info.is_exclusive { 1 } else { 2 }).map(domain).collect();
        let without_mps = (!uses_mps).then(|| "MPS is turned off".into());
        Ok(Self {
            name,
            info,
            _device_files: device_files,
            domains,
            without_mps,
            dying_servers: Vec::new(),
            faults: VecDeque::new(),
            is_closing: false,
        })
    }

    pub fn status(&self) -> GpuStatus {
        let mps = self.domains.iter().any(|domain| !domain.is_bare());
        GpuStatus { id: self.name, name: self.info.name.clone(), mps, faults: self.faults.iter().cloned().collect() }
    }

    /// Whether a model can have a standby beside its executor.
    pub fn has_room_for_standbys(&self) -> bool {
        !self.info.is_exclusive || !self.domains[0].is_bare()
    }

    /// The domain for a post's next member, if that can take one now: home for an executor, the other for a standby.
    pub fn place(&self, post: &Post, home: usize) -> Option<(usize, Environment)> {
        let is_vacant =
            |&index: &usize| self.domains.len() == 1 || post.members.iter().all(|member| member.domain != index);
        // At first it pays to wait for home. Later, streams are waiting, and any domain will do.
        let may_stray = post.has_been_active || !post.members.is_empty();
        let choices = [home].into_iter().chain((0..self.domains.len()).filter(|_| may_stray));
        let index = choices.filter(is_vacant).find(|&index| self.domains[index].takes_clients())?;
        Some((index, self.domains[index].environment(&self.info)))
    }

    /// Where most active executors are, if that is under MPS.
    pub fn home(&self, models: &[Model]) -> usize {
        let members =
            || models.iter().filter(|model| model.device == self.name).flat_map(|model| &model.executors.members);
        let actives =
            |index| members().filter(|member| member.stage == Stage::Active && member.domain == index).count();
        (0..self.domains.len()).rev().max_by_key(|&index| (!self.domains[index].is_bare(), actives(index))).unwrap_or(0)
    }

    /// Whether MPS has confirmed each of the post's members that should be its client.
    pub fn has_confirmed(&self, post: &Post) -> bool {
        post.members.iter().all(|member| member.mps_server.is_some() || self.domains[member.domain].is_bare())
    }

    /// Starts the daemons that are missing, lifts fences, and gathers the active executors in one domain.
    /// Returns how soon to call again, if that is before the next event.
    pub fn maintain(&mut self, models: &mut [Model], events: &Sender<Event>) -> Option<Duration> {
        self.dying_servers.retain(|&(server, _)| is_running(server));
        for index in 0..self.domains.len() {
            let domain = &mut self.domains[index];
            if matches!(domain.state, State::Down)
                && !self.is_closing
                && members_in(self.name, models, index).next().is_none()
            {
                match Warden::start(&self.info, &domain.logs, events) {
                    Ok(warden) => (domain.state, domain.warden) = (State::Starting, Some(warden)),
                    Err(error) => self.give_up_mps(index, &format!("cannot start an MPS daemon: {error}")),
                }
            }
        }
        let (home, shared_by) = (self.home(models), models.iter().filter(|model| model.device == self.name).count());
        for (index, model) in models.iter_mut().enumerate().filter(|(_, model)| model.device == self.name) {
            let mut lingering = self.domains.iter().flat_map(|domain| &domain.lingering).chain(&self.dying_servers);
            let lingers = lingering.any(|&(_, owner)| owner == index);
            if let (Some(memory), Some(takeover), false) = (&model.memory, model.executors.sole_takeover(), lingers) {
                memory.declare_ended_before(takeover);
            }
            // Two busy servers take turns on the GPU, so an executor that has flipped alone, or out of MPS, moves back.
            let members = &mut model.executors.members;
            let waits_at_home = |member: &Member| {
                member.stage == Stage::Standby && member.domain == home && member.mps_server.is_some()
            };
            let is_worth_it = shared_by > 1 || self.domains.iter().any(Domain::is_bare);
            if is_worth_it && matches!(self.domains[home].state, State::Up) && members.iter().any(waits_at_home) {
                let is_astray = |member: &&mut Member| {
                    member.stage == Stage::Active && member.domain != home && member.excuse.is_none()
                };
                members
                    .iter_mut()
                    .filter(is_astray)
                    .for_each(|member| member.retire("handed over to join the other executors"));
            }
        }
        (!self.dying_servers.is_empty()).then_some(POLL_PAUSE)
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
    let on_gpu = models.iter_mut().enumerate().filter(move |(_, model)| model.device == gpu);
    on_gpu.flat_map(|(index, model)| model.executors.members.iter_mut().map(move |member| (index, member)))
}

fn members_in(gpu: DeviceName, models: &mut [Model], domain: usize) -> impl Iterator<Item = (usize, &mut Member)> {
    members_on(gpu, models).filter(move |(_, member)| member.domain == domain)
}

fn find_member(gpu: DeviceName, models: &mut [Model], pid: u32) -> Option<(usize, &mut Member)> {
    members_on(gpu, models).find(|(_, member)| member.child.pid() == pid)
}
