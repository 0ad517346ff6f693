//! The keeper's event loop. Each turn restarts what has stalled, spawns what is missing, publishes the status, and
//! handles one event.
//!
//! A turn never waits for a change to finish, and never starts another turn. Work that spans many events is either a
//! state machine that the loop advances, such as a memory job, or lives in `changes/`, which calls the loop from above.

pub mod adoption;
pub mod change_queue;
pub mod gateways;
mod kv_pools;
pub mod memory_jobs;
pub mod placement;
mod rolling_upgrade;
pub mod server;
mod shutdown;
mod state_dir_check;
mod status;

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Result, ensure};
use standfast_control::{Change, GatewayCommand, Report, Requester};
use standfast_ipc::monotonic_now;

use self::change_queue::{ChangeQueue, NextChange};
use self::memory_jobs::MemoryJobs;
use self::placement::GpuPlacement;
use self::rolling_upgrade::advance_upgrade;
use self::server::Server;
use self::shutdown::{drain_connections, stop_processes};
use self::state_dir_check::StateDirCheck;
use self::status::{LoopStatus, StatusPublisher};
use crate::gpu::monitor::Monitor;
use crate::handover::control_socket::ControlSocket;
use crate::instances::reconcile;
use crate::process::child::Event;
use crate::process::watchdog::TICK;

pub struct Supervisor<'a> {
    pub server: Server<'a>,
    pub memory_jobs: MemoryJobs,
    pub placement: GpuPlacement,
    pub changes: ChangeQueue,
    pub control_socket: Arc<ControlSocket>,
    /// The first starts a drain, and the second ends it.
    pub stop_signals: u32,
    /// The gateways and every model have started, or have failed to.
    pub started: bool,
    monitor: Monitor,
    status: StatusPublisher,
    state_dir_check: StateDirCheck,
    events: Receiver<Event>,
    next_tick: Duration,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        server: Server<'a>,
        control_socket: Arc<ControlSocket>,
        events: Receiver<Event>,
        stop_signals: u32,
    ) -> Self {
        Self {
            server,
            memory_jobs: MemoryJobs::default(),
            placement: GpuPlacement::default(),
            changes: ChangeQueue::default(),
            control_socket,
            stop_signals,
            started: false,
            monitor: Monitor::default(),
            status: StatusPublisher::default(),
            state_dir_check: StateDirCheck::default(),
            events,
            next_tick: Duration::ZERO,
        }
    }

    /// Runs the loop until there is a change to make. Returns `None` once the server has been told to stop and has
    /// drained.
    pub fn next_change(&mut self) -> Option<NextChange> {
        while self.stop_signals == 0 {
            self.turn();
            if self.stop_signals > 0 {
                break;
            }
            advance_upgrade(self);
            if let Some(change) = self.changes.pop().or_else(|| self.poll_retry()) {
                return Some(change);
            }
        }
        drain_connections(self)
    }

    /// Runs the loop until `poll` has a result, and fails if the server is told to stop first.
    ///
    /// `poll` is called before the first turn, and after each turn with the event that it has handled.
    pub fn run_until<T>(&mut self, mut poll: impl FnMut(&mut Self, Option<Event>) -> Result<Option<T>>) -> Result<T> {
        let mut event = None;
        loop {
            if let Some(result) = poll(self, event)? {
                return Ok(result);
            }
            ensure!(self.stop_signals == 0, "the server is shutting down");
            event = self.turn();
        }
    }

    /// Whether somebody is waiting for a change or an upgrade.
    pub fn is_change_waiting(&self) -> bool {
        !self.changes.is_empty() || self.control_socket.state().upgrade.is_some()
    }

    /// The status goes first, so that the caller finds its change there.
    pub fn answer(&mut self, call: String, refusal: Option<String>) {
        self.publish();
        self.server.gateways.broadcast(&GatewayCommand::Answer { call: call.clone(), error: refusal.clone() });
        self.changes.record_answer(call, refusal);
    }

    /// Waits for an event for one tick at most, and returns it after handling it.
    fn turn(&mut self) -> Option<Event> {
        let now = monotonic_now();
        self.server.follow_moves();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.tick(now);
        }
        let server = &mut self.server;
        self.memory_jobs.run(server, &mut self.placement, None, now);
        let (gpus, hang_timeout) = (server.gpus.iter_mut(), server.settings.limits.hang_timeout);
        let gpu_pause =
            gpus.filter_map(|gpu| gpu.maintain(&mut server.instances, &server.spawner, hang_timeout, now)).min();
        let spawn_time = monotonic_now();
        if server.spawn_missing(spawn_time) {
            self.status.invalidate();
        }
        let wake_times = [server.next_spawn(spawn_time), gpu_pause.map(|pause| now + pause)];
        let wake_at = wake_times.into_iter().flatten().fold(self.next_tick, Ord::min);
        self.started |= server.instances.iter().all(|instance| server.has_started(instance))
            && (server.gateways.pair.is_complete() || server.gateways.pair.crash_loop().is_some());
        self.control_socket.heartbeat.beat();
        if self.started {
            self.control_socket.heartbeat.mark_progress();
        }
        self.publish();
        let event = self.events.recv_timeout(wake_at.saturating_sub(monotonic_now())).ok()?;
        self.handle(&event, monotonic_now());
        Some(event)
    }

    fn tick(&mut self, now: Duration) {
        let server = &mut self.server;
        server.watch(now);
        server.reap_drained();
        self.state_dir_check.run(server, &self.control_socket, now);
        self.monitor.maintain(&server.gpus, &server.spawner.events, now);
        server.resize_and_park(&mut self.memory_jobs, now);
        self.placement.rebalance(server, &mut self.memory_jobs, self.started && self.stop_signals == 0, now);
    }

    fn handle(&mut self, event: &Event, now: Duration) {
        let server = &mut self.server;
        server.follow_moves();
        self.monitor.handle(event, &mut server.gpus, now);
        server.gpus.iter_mut().for_each(|gpu| gpu.handle(event, &mut server.instances, &server.spawner, now));
        match *event {
            Event::Stop(signals) => self.stop_signals = self.stop_signals.max(signals),
            Event::Reload => {
                let requester = Requester { actor: "SIGHUP".into(), call: format!("signal-{:x}", fastrand::u64(..)) };
                self.changes.push(Change::Reload, requester);
            }
            // Only a gateway may ask for a change.
            Event::Report { pid, report: Report::Ask(ref change, ref requester), .. }
                if server.gateways.contains(pid) =>
            {
                self.changes.push(*change.clone(), requester.clone());
            }
            Event::Report { pid, report: Report::Drained, .. } => {
                // Without a drain, an earlier keeper has dismissed this gateway, and it is replaced.
                server.gateways.has_drained |= server.gateways.drain_end.is_some() && server.gateways.contains(pid);
            }
            Event::Report { pid, ref report, .. } => {
                server.pairs_mut().for_each(|pair| pair.handle_report(pid, report, now))
            }
            Event::Exited { pid } => server.handle_exit(pid, now),
        }
        self.status.collect_recoveries(server);
        self.memory_jobs.run(server, &mut self.placement, Some(event), now);
    }

    /// A retry gives way to anything that somebody is waiting for.
    fn poll_retry(&mut self) -> Option<NextChange> {
        let index = reconcile::poll_retry(&mut self.server.instances, monotonic_now())?;
        (!self.is_change_waiting()).then_some(NextChange::RetryLoad(index))
    }

    fn publish(&mut self) {
        let (migration, state_dir_error) =
            (self.memory_jobs.migration(&self.server), self.state_dir_check.error.clone());
        let loop_status = LoopStatus { started: self.started, migration, state_dir_error };
        self.status.publish(&mut self.server, &self.control_socket, loop_status);
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        stop_processes(self);
    }
}
