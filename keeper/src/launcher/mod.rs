//! The process that the user starts. It runs the keeper, replaces one that dies or stalls, and passes signals on, so
//! that a shell, systemd or a container sees one process that stays.
//!
//! The keeper dies with it. The same command then adopts the other processes, or a gateway runs it again; see
//! `handover/relaunch.rs`.

mod keeper_exit;
mod signals;
mod sockets;
mod systemd;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, getpid, kill_process, pidfd_open, wait};
use standfast_ipc::{Handles, Link, UNNAMED, monotonic_now};
use standfast_journal::Heartbeat;

use self::keeper_exit::{AfterExit, KeeperExit, handle_keeper_exit};
use self::sockets::PinnedSockets;
use self::systemd::Systemd;
use crate::handover::launcher_protocol::{Begin, KEEPER_ROLE, SavedCommand, ToKeeper, ToLauncher};
use crate::handover::orphans;
use crate::process::backoff::CrashBackoff;
use crate::process::fd_store::COMMAND;
use crate::process::heartbeat;
use crate::process::watchdog::{Stall, TICK, Watchdog};
use crate::settings::ReadSettings;
use crate::state_dir::{self, StateDir, start_record};

/// A keeper that is not stopped gets this many times `hang_timeout`, since it waits for the store at times.
const TIMEOUT_FACTOR: u32 = 10;
/// One that is starting gets this many. By default, that leaves half of `keeper_grace` for the next.
const STARTING_TIMEOUT_FACTOR: u32 = 25;

enum Event {
    Stop(i32),
    /// A signal to pass on to the keeper.
    Signal(Signal),
    ChildEnded,
    Message(Pid, ToLauncher, Handles),
}

struct Launcher {
    command: SavedCommand,
    own_pidfd: OwnedFd,
    events: Sender<Event>,
    systemd: Systemd,
    keeper: Option<KeeperProcess>,
    /// What the next keeper is told.
    begin: Begin,
    /// How many signals to stop this process has had, and the last of them.
    stop_signals: (u32, i32),
    /// Signals that wait until a keeper has installed its handlers.
    pending: Vec<Signal>,
    crashes: CrashBackoff,
    sockets: PinnedSockets,
}

struct KeeperProcess {
    /// It is this process's child, so the pid is its own until it is reaped.
    pid: Pid,
    link: Arc<Link>,
    heartbeat: Option<Heartbeat>,
    watchdog: Watchdog,
    stall: Option<Stall>,
    serving_since: Option<Duration>,
}

/// For the command that the user runs. `state_dir` is where its flags alone would put that.
pub fn run(read_settings: ReadSettings, state_dir: Option<PathBuf>) -> Result<ExitCode> {
    let command = match read_settings() {
        Ok(settings) => SavedCommand::new(start_record::state_dir(&settings)?, &settings, None)?,
        Err(error) => state_dir.and_then(|path| find_running_command(&path)).ok_or(error)?,
    };
    launch(command, Begin::default())
}

pub fn run_detached() -> Result<ExitCode> {
    launch(SavedCommand::from_stdin()?, Begin { is_detached: true, ..Begin::default() })
}

/// Gets the saved command from this server's orphans, so that a broken configuration file does not prevent their
/// adoption.
fn find_running_command(path: &Path) -> Option<SavedCommand> {
    let hang_timeout = standfast_control::Limits::default().hang_timeout;
    let state_dir = state_dir::is_in_use(path).then(|| StateDir::open(path.into(), hang_timeout, false))?.ok()?;
    let orphans = orphans::find(&state_dir.socket_dir, hang_timeout).ok()?;
    let mut handles = orphans.iter().find_map(|orphan| orphan.own.find(COMMAND).ok()?)?;
    let command = SavedCommand::from_handles(&mut handles).ok()?;
    command.invocation.arguments.iter().skip(1).cloned().eq(env::args_os().skip(1)).then_some(command)
}

fn launch(command: SavedCommand, begin: Begin) -> Result<ExitCode> {
    let (events, inbox) = mpsc::channel();
    signals::forward(events.clone())?;
    // A dead keeper's children are then reaped here, even in a container whose first process would not.
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let mut launcher = Launcher {
        command,
        own_pidfd: pidfd_open(getpid(), PidfdFlags::empty())?,
        events,
        systemd: Systemd::from_environment(),
        keeper: None,
        begin,
        stop_signals: (0, 0),
        pending: Vec::new(),
        crashes: CrashBackoff::default(),
        sockets: PinnedSockets::default(),
    };
    launcher.start_keeper().context("cannot start the keeper")?;
    let mut next_tick = Duration::ZERO;
    loop {
        if let Ok(event) = inbox.recv_timeout(next_tick.saturating_sub(monotonic_now())) {
            launcher.handle(event)?;
        }
        let now = monotonic_now();
        if now >= next_tick {
            next_tick = now + TICK;
            launcher.watch(now);
        }
        if let Some(code) = launcher.reap().and_then(|status| launcher.handle_exit(status, now)) {
            return Ok(code);
        }
        if launcher.keeper.is_some() {
            continue;
        }
        if launcher.begin.stops > 1 || launcher.begin.stops > 0 && launcher.crashes.is_loop() {
            return Ok(launcher.stop_without_keeper());
        }
        if now >= launcher.crashes.next_attempt()
            && let Err(error) = launcher.start_keeper()
        {
            tracing::error!("cannot start a new keeper: {error}");
            launcher.crashes.add(error.to_string(), false, now);
        }
    }
}

impl KeeperProcess {
    fn has_started(&self) -> bool {
        self.heartbeat.as_ref().is_some_and(Heartbeat::has_progressed)
    }
}

impl Launcher {
    fn start_keeper(&mut self) -> io::Result<()> {
        self.sockets.restore(&self.command.state_dir());
        let (link, their_end) = Link::pair()?;
        let pid = Pid::from_child(&self.command.command(KEEPER_ROLE).stdin(their_end).spawn()?);
        let (link, events) = (Arc::new(link), self.events.clone());
        let (reader, watchdog) = (Arc::clone(&link), Watchdog::new(monotonic_now()));
        self.keeper = Some(KeeperProcess { pid, link, heartbeat: None, watchdog, stall: None, serving_since: None });
        let receive = move || {
            while let Ok(Some((message, handles))) = reader.receive() {
                let _ = events.send(Event::Message(pid, message, handles));
            }
        };
        thread::Builder::new().spawn(receive).map(drop).inspect_err(|_| _ = kill_process(pid, Signal::KILL))
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Stop(signal) => {
                self.stop_signals = (self.stop_signals.0 + 1, signal);
                self.stop(self.stop_signals.0);
            }
            Event::Signal(signal) if !self.pending.contains(&signal) => self.pending.push(signal),
            Event::Signal(_) | Event::ChildEnded => {}
            Event::Message(_, ToLauncher::Stopping(stops), _) => self.stop(stops),
            Event::Message(pid, ToLauncher::Hello, mut handles) => {
                if let Some(keeper) = self.keeper.as_mut().filter(|keeper| keeper.pid == pid) {
                    keeper.heartbeat = Some(Heartbeat::open(handles.take(UNNAMED)?)?);
                    let command = self.command.handles()?;
                    let handles = [&[(UNNAMED, self.own_pidfd.as_fd())], &command.borrow()[..]].concat();
                    // If it has died, its successor asks again.
                    let _ = keeper.link.send(&ToKeeper::Begin(self.begin), &handles);
                }
            }
            Event::Message(pid, ToLauncher::Serving, mut handles) => {
                self.command = SavedCommand::from_handles(&mut handles)?;
                self.sockets.follow(&self.command.state_dir());
                if !std::mem::replace(&mut self.begin.has_served, true) {
                    self.systemd.announce_ready();
                }
                if let Some(keeper) = self.keeper.as_mut().filter(|keeper| keeper.pid == pid) {
                    keeper.serving_since.get_or_insert_with(monotonic_now);
                    self.begin.has_stalled = false;
                }
            }
        }
        if let Some(keeper) = self.keeper.as_ref().filter(|keeper| keeper.heartbeat.is_some() && keeper.stall.is_none())
        {
            self.pending.retain(|&signal| kill_process(keeper.pid, signal).is_err());
        }
        Ok(())
    }

    /// A signal that every process gets must count once, so this process's count and the keeper's are not added.
    fn stop(&mut self, stops: u32) {
        self.begin.stops = self.begin.stops.max(stops);
        let Some(keeper) = &self.keeper else { return };
        let _ = keeper.link.send(&ToKeeper::Stop(self.begin.stops), &[]);
        // Start-up may be waiting for the driver, or for an earlier server's drain.
        if self.begin.stops > 1 && !keeper.has_started() {
            let _ = kill_process(keeper.pid, Signal::KILL);
        }
    }

    fn watch(&mut self, now: Duration) {
        self.systemd.answer_watchdog(now);
        self.sockets.follow(&self.command.state_dir());
        let Some(keeper) = self.keeper.as_mut().filter(|keeper| keeper.stall.is_none()) else { return };
        let (pid, beats) =
            (keeper.pid.as_raw_pid() as u32, keeper.heartbeat.as_ref().map_or(Some(0), heartbeat::due_beats));
        let timeout_factor = if keeper.has_started() { TIMEOUT_FACTOR } else { STARTING_TIMEOUT_FACTOR };
        // One that goes on with a drain saves no command.
        keeper.serving_since = keeper.serving_since.or(keeper.has_started().then_some(now));
        keeper.stall = keeper.watchdog.check(pid, now, beats, self.command.invocation.hang_timeout, timeout_factor);
        if keeper.stall.is_some() {
            let _ = kill_process(keeper.pid, Signal::KILL);
        }
    }

    /// Reaps every child that has ended. Returns the keeper's status, if it is one of them.
    fn reap(&self) -> Option<ExitStatus> {
        let ended = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?);
        let keepers = ended.filter(|(pid, _)| self.keeper.as_ref().is_some_and(|keeper| keeper.pid == *pid));
        keepers.map(|(_, status)| ExitStatus::from_raw(status.as_raw())).reduce(|first, _| first)
    }

    /// Returns a code to exit with, unless another keeper is to follow.
    fn handle_exit(&mut self, status: ExitStatus, now: Duration) -> Option<ExitCode> {
        let KeeperProcess { pid, heartbeat, stall, serving_since, .. } = self.keeper.take()?;
        let exit = KeeperExit { status, has_said_hello: heartbeat.is_some(), stall, serving_since };
        match handle_keeper_exit(exit, &mut self.begin, &mut self.crashes, now) {
            AfterExit::Exit(code) => Some(code.into()),
            AfterExit::GiveUp { code, cause } => {
                tracing::error!("the keeper could not start: {cause}");
                Some(code.into())
            }
            AfterExit::StopAtOnce => None,
            AfterExit::Restart { cause } => {
                let delay_ms = self.crashes.delay().as_millis() as u64;
                tracing::warn!(pid = pid.as_raw_pid(), delay_ms, "the keeper ended: {cause}");
                None
            }
        }
    }

    /// Ends the other processes, since a gateway that was left would start the server again.
    fn stop_without_keeper(&self) -> ExitCode {
        self.sockets.restore(&self.command.state_dir());
        let (invocation, is_urgent) = (&self.command.invocation, self.begin.stops > 1);
        let drain_timeout = if is_urgent { None } else { Some(invocation.drain_timeout) };
        let ended = StateDir::open(self.command.state_dir(), invocation.hang_timeout, true).and_then(|state_dir| {
            orphans::end(
                &state_dir.socket_dir,
                orphans::find(&state_dir.socket_dir, invocation.hang_timeout)?,
                drain_timeout,
            );
            Ok(())
        });
        if let Err(error) = &ended {
            tracing::error!("cannot end the server's other processes: {error:#}");
        }
        if is_urgent && !self.begin.has_served {
            standfast_ipc::flush_log();
            let _ = signal_hook::low_level::emulate_default_handler(self.stop_signals.1);
        }
        if is_urgent && ended.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
