//! The keeper's one loop: take an event, replace whoever is missing, publish the status.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, iter, process, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use standfast_control::{
    ExecuteOrder, GatewayOrder, GatewaySettings, LoadOrder, Process, Recovery, Report, Role, Status,
};
use standfast_ipc::{SharedMemory, monotonic_now};
use standfast_journal::CoreBoard;

use crate::child::{Child, Event};
use crate::model::{Loaded, Memory, Model};
use crate::post::Post;
use crate::sizing::{self, Budget};
use crate::{Settings, memory};

const RECOVERIES_KEPT: usize = 1000;
/// After the drain timeout, the time that the gateway gets to tell its remaining clients.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Supervisor<'a> {
    settings: &'a Settings,
    gateway_settings: GatewaySettings,
    /// Public and admin, until the drain.
    listeners: Vec<TcpListener>,
    gateway: Post,
    models: Vec<Model>,
    board: SharedMemory,
    events: (Sender<Event>, Receiver<Event>),
    signals: u32,
    started: bool,
    recoveries: VecDeque<Recovery>,
    recoveries_total: u64,
}

impl<'a> Supervisor<'a> {
    pub fn new(settings: &'a Settings, gateway_settings: GatewaySettings, listeners: [TcpListener; 2]) -> Result<Self> {
        let events = mpsc::channel();
        let (mut signals, sender) = (Signals::new([SIGINT, SIGTERM])?, events.0.clone());
        thread::spawn(move || signals.forever().try_for_each(|_| sender.send(Event::Signal)));
        Ok(Self {
            settings,
            gateway_settings,
            listeners: listeners.into(),
            gateway: Post::new(Role::Gateway, 1),
            models: settings.models.iter().cloned().map(Model::new).collect(),
            board: CoreBoard::create(settings.models.len())?,
            events,
            signals: 0,
            started: false,
            recoveries: VecDeque::new(),
            recoveries_total: 0,
        })
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }

    /// Loads the models and waits until they are served. `false` if a signal came first.
    pub fn start(&mut self) -> Result<bool> {
        let mut loaded = Vec::new();
        for index in 0..self.models.len() {
            match self.load(index) {
                _ if self.signals > 0 => return Ok(false),
                Ok(model) => loaded.push((index, model)),
                Err(error) => self.give_up(index, &error)?,
            }
        }
        self.give_memory(loaded)?;
        while self.signals == 0 {
            if let Some(Event::Report { report: Report::Serving, .. }) = self.turn(None) {
                ensure!(self.models.iter().any(|model| model.executors.is_covered()), "no executor could start");
                return Ok(true);
            }
            ensure!(!self.gateway.is_backing_off(), "the gateway could not start");
        }
        Ok(false)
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
        while self.signals == 1 && !self.gateway.is_empty() && monotonic_now() < deadline {
            self.turn(Some(deadline));
        }
    }

    fn load(&mut self, index: usize) -> Result<Loaded> {
        let source = self.models[index].settings.source.clone();
        tracing::info!("loading {source}");
        let mut loader = Child::spawn(&["loader"], &self.events.0).context("cannot start a loader")?;
        loader.send(&LoadOrder { source, memory_available_bytes: memory::available_bytes()? }, &[]);
        let mut outcome = None;
        while self.signals == 0 {
            match self.turn(None) {
                Some(Event::Report { pid, report, handles }) if pid == loader.pid() => match report {
                    Report::Loaded(facts) => {
                        self.models[index].loads += 1;
                        outcome = Some(Ok(Loaded::new(facts, handles)?));
                    }
                    Report::Failed(message) => outcome = Some(Err(anyhow!(message))),
                    _ => {}
                },
                Some(Event::Exited { pid }) if pid == loader.pid() => {
                    let cause = loader.reap().cause;
                    return outcome.unwrap_or_else(|| Err(anyhow!("its loader died: {cause}")));
                }
                _ => {}
            }
        }
        bail!("interrupted")
    }

    /// After all weights are in, so that the KV pools divide what is really left. Chosen sizes go first.
    fn give_memory(&mut self, mut loaded: Vec<(usize, Loaded)>) -> Result<()> {
        loaded.sort_by_key(|(index, _)| self.models[*index].settings.kv_memory.is_none());
        let mut budget = Budget { bytes: memory::available_bytes()?, models: loaded.len() };
        for (index, loaded) in loaded {
            let model = &mut self.models[index];
            let geometry = sizing::geometry(&model.settings, &loaded.facts, &self.settings.limits, budget);
            match geometry.and_then(|geometry| Memory::create(loaded, geometry)) {
                Ok(memory) => {
                    budget.bytes -= memory.kv_bytes();
                    self.gateway.children().for_each(|gateway| memory.introduce(model.settings.id(), gateway));
                    model.memory = Some(memory);
                }
                Err(error) => self.give_up(index, &error)?,
            }
            budget.models -= 1;
        }
        Ok(())
    }

    /// The other models go on. It is an error only for the last one.
    fn give_up(&mut self, index: usize, error: &anyhow::Error) -> Result<()> {
        let message = format!("cannot serve {}: {error:#}", self.models[index].settings.source);
        self.models[index].error = Some(message.clone());
        ensure!(self.models.iter().any(|model| model.error.is_none()), message);
        tracing::error!("{message}");
        Ok(())
    }

    /// Handles one event, and returns it for the caller to look at too.
    fn turn(&mut self, deadline: Option<Duration>) -> Option<Event> {
        let wake_at = self.fill_posts().into_iter().chain(deadline).min();
        self.publish();
        let timeout = wake_at.map_or(Duration::MAX, |time| time.saturating_sub(monotonic_now()));
        let event = self.events.1.recv_timeout(timeout).ok()?;
        self.signals += u32::from(matches!(event, Event::Signal));

        let executors =
            self.models.iter_mut().map(|model| (Role::Executor, Some(model.settings.id()), &mut model.executors));
        for (role, model, post) in iter::once((Role::Gateway, None, &mut self.gateway)).chain(executors) {
            match &event {
                Event::Report { pid, report, .. } => post.handle_report(*pid, report),
                Event::Exited { pid } => post.handle_exit(*pid, monotonic_now()),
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
        self.started |= self.models.iter().all(|model| model.error.is_some() || model.executors.has_started());
        Some(event)
    }

    /// Returns when to try again, if some place has to stay empty for now.
    fn fill_posts(&mut self) -> Option<Duration> {
        let (now, events) = (monotonic_now(), &self.events.0);
        let gateway =
            self.gateway.fill(now, || start_gateway(&self.gateway_settings, &self.listeners, &self.models, events));
        let Settings { kernels, threads, limits, .. } = self.settings;
        let executors = self.models.iter_mut().enumerate().filter_map(|(seat, model)| {
            let memory = model.memory.as_ref()?;
            let order = ExecuteOrder { kernels: kernels.clone(), threads: *threads, seat, limits: *limits };
            model.executors.fill(now, || memory.start_executor(&order, &self.board, events))
        });
        executors.chain(gateway).min()
    }

    fn publish(&mut self) {
        let mut processes = vec![Process { role: Role::Keeper, pid: process::id(), model: None, device: None }];
        processes.extend(self.gateway.processes().map(|(role, pid)| Process { role, pid, model: None, device: None }));
        for Model { settings, executors, .. } in &self.models {
            let process =
                |(role, pid)| Process { role, pid, model: Some(settings.id().into()), device: Some("cpu".into()) };
            processes.extend(executors.processes().map(process));
        }
        let order = GatewayOrder::Status(Status {
            started: self.started,
            processes,
            models: self.models.iter().map(|model| model.status(&self.settings.kernels)).collect(),
            recoveries: self.recoveries.iter().cloned().collect(),
            recoveries_total: self.recoveries_total,
        });
        self.gateway.children().for_each(|gateway| gateway.send(&order, &[]));
    }
}

fn start_gateway(
    settings: &GatewaySettings,
    listeners: &[TcpListener],
    models: &[Model],
    events: &Sender<Event>,
) -> io::Result<Child> {
    let mut gateway = Child::spawn(&["gateway"], events)?;
    gateway.send(&GatewayOrder::Start(settings.clone()), &listeners.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    for Model { settings, memory, .. } in models {
        memory.iter().for_each(|memory| memory.introduce(settings.id(), &mut gateway));
    }
    Ok(gateway)
}
