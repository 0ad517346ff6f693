//! One GPU as the keeper runs it.
//!
//! A fatal fault reaches every client of an MPS server, so a GPU has two *domains*. The active executors are in one,
//! where they run side by side, and their standbys in the other. After a fault all of them flip, and the emptied
//! domain gets a new server.

pub mod domain;
pub mod probe;
pub mod warden;

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result};
use standfast_control::{DeviceName, Fault, GpuInfo, GpuStatus, Report, WardenOrder};

use self::domain::{Domain, State, Warden};
use self::probe::Environment;
use crate::child::Event;
use crate::model::Model;
use crate::post::{Member, Post, Stage};

const FAULTS_KEPT: usize = 100;

pub struct Gpu {
    pub name: DeviceName,
    pub info: GpuInfo,
    /// The driver lets a GPU's memory go with the last process that has the GPU open.
    _device_files: Vec<File>,
    domains: Vec<Domain>,
    /// Why a domain is outside MPS.
    pub without_mps: Option<String>,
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

    /// Call it before the posts see the event, while a member that has exited is still among them.
    pub fn handle(&mut self, event: &Event, models: &mut [Model], now: Duration) {
        let (Event::Report { pid, .. } | Event::Exited { pid }) = *event else { return };
        let is_its_warden = |domain: &Domain| domain.warden.as_ref().is_some_and(|warden| warden.child.pid() == pid);
        if let Some(index) = self.domains.iter().position(is_its_warden) {
            match event {
                Event::Report { report, .. } => self.hear_warden(index, report, models, now),
                _ => self.lose_warden(index, models),
            }
            return;
        }
        let Some((model, member)) = find_member(self.name, models, pid) else { return };
        let domain = &mut self.domains[member.domain];
        match event {
            Event::Report { report: Report::Standby, .. } => domain.order(&WardenOrder::Confirm { pid }),
            Event::Report { report: Report::Fault { error, .. }, .. } if domain.is_bare() => {
                let culprit_model = Some(models[model].settings.id().into());
                self.record(Fault { error: error.clone(), culprit_pid: Some(pid), culprit_model });
            }
            Event::Report { report: Report::Fault { error, suspect }, .. } => {
                // Every client is told of a fault. Only the server's log says who caused it.
                member.excuse = Some(error.clone());
                let index = member.domain;
                self.recycle(index, error, *suspect, models);
            }
            Event::Exited { .. } if domain.warden.is_some() => {
                domain.lingering.push((pid, model));
                domain.order(&WardenOrder::End { pid });
            }
            _ => {}
        }
    }

    /// Starts the daemons that are missing, lifts fences, and gathers the active executors in one domain.
    pub fn maintain(&mut self, models: &mut [Model], events: &Sender<Event>) {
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
            let lingers = self.domains.iter().flat_map(|domain| &domain.lingering).any(|&(_, owner)| owner == index);
            if let (Some(memory), Some(takeover), false) = (&model.memory, model.executors.sole_takeover(), lingers) {
                memory.declare_ended_before(takeover);
            }
            // Two busy servers take turns on the GPU, so an executor that has flipped alone moves back.
            let members = &mut model.executors.members;
            let waits_at_home = |member: &Member| {
                member.stage == Stage::Standby && member.domain == home && member.mps_server.is_some()
            };
            if shared_by > 1 && matches!(self.domains[home].state, State::Up) && members.iter().any(waits_at_home) {
                let is_astray = |member: &&mut Member| {
                    member.stage == Stage::Active && member.domain != home && member.excuse.is_none()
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
            domain.state = State::Stopping(None);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.domains.iter().all(|domain| domain.warden.is_none())
    }

    fn hear_warden(&mut self, index: usize, report: &Report, models: &mut [Model], now: Duration) {
        let domain = &mut self.domains[index];
        match *report {
            Report::Serving if matches!(domain.state, State::Starting) => domain.state = State::Up,
            Report::Client { pid, server } => match (find_member(self.name, models, pid), server) {
                (None, _) => {}
                (Some((_, member)), Some(_)) => (member.mps_server, domain.is_proven) = (server, true),
                // Most likely it is dying already.
                (Some((_, member)), None) if domain.is_proven => member.child.kill(),
                (Some(_), None) => self.recycle(index, "an executor did not become a client of MPS", false, models),
            },
            Report::Ended { pid } => {
                domain.lingering.retain(|&(lingering, _)| lingering != pid);
                find_member(self.name, models, pid).into_iter().for_each(|(_, member)| member.child.kill());
            }
            Report::Fault { ref error, suspect } => self.recycle(index, error, suspect, models),
            Report::Failed(ref error) => self.recycle(index, error, false, models),
            Report::Culprits(ref pids) if let State::Stopping(Some(fault)) = &mut domain.state => {
                let living = members_in(self.name, models, index).map(|(model, member)| (member.child.pid(), model));
                let ours = living.chain(domain.lingering.iter().copied()).find(|(pid, _)| pids.contains(pid));
                fault.culprit_pid = ours.map(|(pid, _)| pid).or(pids.first().copied());
                if let Some((_, model)) = ours {
                    fault.culprit_model = Some(models[model].settings.id().into());
                    models[model].executors.count_crash(fault.error.clone(), now);
                }
            }
            _ => {}
        }
    }

    /// Ends a domain's clients at once, so that their standbys take over, and then its server.
    fn recycle(&mut self, index: usize, error: &str, suspect: bool, models: &mut [Model]) {
        let domain = &mut self.domains[index];
        if !matches!(domain.state, State::Starting | State::Up) {
            return;
        }
        domain.state = State::Stopping(Some(Fault { error: error.into(), culprit_pid: None, culprit_model: None }));
        domain.order(&WardenOrder::Stop { after_fault: true });
        for Model { executors, memory, .. } in models.iter_mut().filter(|model| model.device == self.name) {
            // One that has reported the fault has also marked its own pages.
            for member in
                executors.members.iter_mut().filter(|member| member.domain == index && member.excuse.is_none())
            {
                if suspect && member.stage != Stage::Standby && member.stage != Stage::Starting {
                    memory.iter().for_each(|memory| memory.journal.doubt_kv());
                }
                member.excuse = Some(format!("its MPS server failed: {error}"));
                member.child.kill();
            }
        }
    }

    fn lose_warden(&mut self, index: usize, models: &mut [Model]) {
        self.recycle(index, "the MPS daemon's warden died", false, models);
        let domain = &mut self.domains[index];
        // This also kills whatever is left of the daemon and its server.
        domain.warden = None;
        domain.lingering.clear();
        match std::mem::replace(&mut domain.state, State::Down) {
            State::Stopping(Some(fault)) if domain.is_proven => self.record(fault),
            State::Stopping(Some(fault)) => self.give_up_mps(index, &fault.error),
            _ => {}
        }
    }

    fn give_up_mps(&mut self, index: usize, reason: &str) {
        self.domains[index].state = State::Bare;
        if self.without_mps.replace(reason.into()).is_none() {
            tracing::warn!("{}: some executors run outside MPS, and take turns on the GPU: {reason}", self.name);
        }
    }

    fn record(&mut self, fault: Fault) {
        tracing::warn!(
            culprit_pid = fault.culprit_pid,
            culprit_model = fault.culprit_model,
            "{} had a fault: {}",
            self.name,
            fault.error
        );
        self.faults.push_back(fault);
        self.faults.drain(..self.faults.len().saturating_sub(FAULTS_KEPT));
    }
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
