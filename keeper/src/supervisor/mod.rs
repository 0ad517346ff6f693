//! The keeper's one loop: take an event, replace whoever is missing, publish the status.

mod startup;

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, iter, process, thread};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use standfast_control::{DeviceName, GatewayOrder, GatewaySettings, Process, Recovery, Role, Status};
use standfast_ipc::{SharedMemory, monotonic_now};
use standfast_journal::CoreBoard;

use crate::Settings;
use crate::child::{Child, Event};
use crate::gpu::Gpu;
use crate::model::Model;
use crate::post::Post;

const RECOVERIES_KEPT: usize = 1000;
/// After the drain timeout, the time that the gateway gets to tell its remaining clients.
const FAREWELL: Duration = Duration::from_secs(3);
/// The time that MPS gets to end its clients and itself.
const MPS_SHUTDOWN: Duration = Duration::from_secs(15);

pub struct Supervisor<'a> {
    settings: &'a Settings,
    gateway_settings: GatewaySettings,
    /// Public and admin, until the drain.
    listeners: Vec<TcpListener>,
    gateway: Post,
    pub models: Vec<Model>,
    pub gpus: Vec<Gpu>,
    board: SharedMemory,
    events: (Sender<Event>, Receiver<Event>),
    signals: u32,
    started: bool,
    recoveries: VecDeque<Recovery>,
    recoveries_total: u64,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        settings: &'a Settings,
        gateway_settings: GatewaySettings,
        listeners: [TcpListener; 2],
        (devices, gpus): (Vec<DeviceName>, Vec<Gpu>),
    ) -> Result<Self> {
        let events = mpsc::channel();
        let (mut signals, sender) = (Signals::new([SIGINT, SIGTERM])?, events.0.clone());
        thread::spawn(move || signals.forever().try_for_each(|_| sender.send(Event::Signal)));
        Ok(Self {
            settings,
            gateway_settings,
            listeners: listeners.into(),
            gateway: Post::new(Role::Gateway, false),
            models: settings
                .models
                .iter()
                .zip(devices)
                .map(|(model, device)| Model::new(model.clone(), device))
                .collect(),
            gpus,
            board: CoreBoard::create(settings.models.len())?,
            events,
            signals: 0,
            started: false,
            recoveries: VecDeque::new(),
            recoveries_total: 0,
        })
    }

    /// Returns after a signal and the drain. A second signal cuts the drain short.
    pub fn serve(&mut self) {
        while self.signals == 0 {
            self.turn(None);
        }
        tracing::info!("finishing the replies in flight; interrupt again to stop at once");
        self.listeners.clear();
        self.gateway.stop_hiring();
        self.gateway.children().for_each(|gateway| gateway.send(&GatewayOrder::Drain, &[]));
        let deadline = monotonic_now().saturating_add(self.settings.limits.drain_timeout).saturating_add(FAREWELL);
        while self.signals == 1 && !self.gateway.members.is_empty() && monotonic_now() < deadline {
            self.turn(Some(deadline));
        }
    }

    fn gpu(&self, name: DeviceName) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.name == name)
    }

    /// Handles one event, and returns it for the caller to look at too.
    fn turn(&mut self, deadline: Option<Duration>) -> Option<Event> {
        let pause = self.gpus.iter_mut().filter_map(|gpu| gpu.maintain(&mut self.models, &self.events.0)).min();
        let wake_at =
            [self.fill_posts(), deadline, pause.map(|pause| monotonic_now() + pause)].into_iter().flatten().min();
        self.started |= self.models.iter().all(|model| self.has_started(model));
        self.publish();
        let timeout = wake_at.map_or(Duration::MAX, |time| time.saturating_sub(monotonic_now()));
        let event = self.events.1.recv_timeout(timeout).ok()?;
        self.handle(&event, monotonic_now());
        Some(event)
    }

    fn handle(&mut self, event: &Event, now: Duration) {
        self.signals += u32::from(matches!(event, Event::Signal));
        self.gpus.iter_mut().for_each(|gpu| gpu.handle(event, &mut self.models, now));
        let executors =
            self.models.iter_mut().map(|model| (Role::Executor, Some(model.settings.id()), &mut model.executors));
        for (role, model, post) in iter::once((Role::Gateway, None, &mut self.gateway)).chain(executors) {
            match event {
                Event::Report { pid, report, .. } => post.handle_report(*pid, report),
                Event::Exited { pid } => post.handle_exit(*pid, now),
                Event::Signal => {}
            }
            if let Some((cause, pause)) = post.poll_recovery() {
                let pause_ms = pause.as_micros() as f64 / 1000.0;
                tracing::info!(model, pause_ms, "a new {role} has taken over");
                self.recoveries.push_back(Recovery { role, model: model.map(String::from), cause, pause_ms });
                self.recoveries_total += 1;
            }
        }
        self.recoveries.drain(..self.recoveries.len().saturating_sub(RECOVERIES_KEPT));
    }

    /// Whether waiting longer for the model would be pointless.
    fn has_started(&self, Model { error, executors, device, .. }: &Model) -> bool {
        let is_staffed = executors.is_complete() && self.gpu(*device).is_none_or(|gpu| gpu.has_confirmed(executors));
        is_staffed || error.is_some() || executors.crash_loop().is_some()
    }

    /// Returns when to try again, if some place has to stay empty for now.
    fn fill_posts(&mut self) -> Option<Duration> {
        let now = monotonic_now();
        let is_due = |post: &Post| post.vacancy().is_some_and(|from| from <= now);
        while is_due(&self.gateway) {
            self.gateway.hire(self.start_gateway(), 0, now);
        }
        for index in 0..self.models.len() {
            self.models[index].executors.wants_spare =
                self.gpu(self.models[index].device).is_none_or(Gpu::has_room_for_standbys);
            while let model @ Model { memory: Some(_), executors, .. } = &self.models[index]
                && is_due(executors)
                && let Some((domain, environment)) = self
                    .gpu(model.device)
                    .map_or(Some(Default::default()), |gpu| gpu.place(executors, gpu.home(&self.models)))
            {
                let started = model.start_executor(self.settings, (&self.board, index), environment, &self.events.0);
                self.models[index].executors.hire(started, domain, now);
            }
        }
        // A place that is due and still empty waits for an event, not for a time.
        let posts = self.models.iter().map(|model| &model.executors).chain([&self.gateway]);
        posts.filter_map(Post::vacancy).filter(|&from| from > now).min()
    }

    fn start_gateway(&self) -> io::Result<Child> {
        let mut gateway = Child::spawn("gateway", &Vec::new(), &self.events.0)?;
        let listeners: Vec<_> = self.listeners.iter().map(AsFd::as_fd).collect();
        gateway.send(&GatewayOrder::Start(self.gateway_settings.clone()), &listeners);
        for Model { settings, memory, .. } in &self.models {
            memory.iter().for_each(|memory| memory.introduce(settings.id(), &mut gateway));
        }
        Ok(gateway)
    }

    fn publish(&mut self) {
        let plain = |role, pid| Process { role, pid, model: None, device: None, mps_server: None };
        let mut processes = vec![plain(Role::Keeper, process::id())];
        processes.extend(self.gateway.processes().map(|(role, member)| plain(role, member.child.pid())));
        for Model { settings, executors, device, .. } in &self.models {
            processes.extend(executors.processes().map(|(role, member)| Process {
                model: Some(settings.id().into()),
                device: Some(*device),
                mps_server: member.mps_server,
                ..plain(role, member.child.pid())
            }));
        }
        let order = GatewayOrder::Status(Status {
            started: self.started,
            processes,
            models: self.models.iter().map(|model| model.status(&self.settings.kernels)).collect(),
            gpus: self.gpus.iter().map(Gpu::status).collect(),
            recoveries: self.recoveries.iter().cloned().collect(),
            recoveries_total: self.recoveries_total,
        });
        self.gateway.children().for_each(|gateway| gateway.send(&order, &[]));
    }
}

/// Children are killed as they are dropped. The clients of MPS must be ended through it before that.
impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.gateway.stop_hiring();
        self.gateway.members.clear();
        self.models.iter_mut().for_each(|model| model.executors.stop_hiring());
        self.gpus.iter_mut().for_each(Gpu::close);
        let deadline = monotonic_now() + MPS_SHUTDOWN;
        while !self.gpus.iter().all(Gpu::is_closed) && monotonic_now() < deadline {
            self.turn(Some(deadline));
        }
    }
}
