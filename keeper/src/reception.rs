//! The keeper's own door. A second keeper calls there to see whether the first is healthy, and `standfast upgrade` to
//! ask for an upgrade. These messages are the same in every version.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use rustix::process::{Signal, getppid, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use standfast_ipc::{Door, Hall, Link, monotonic_now};
use standfast_journal::Pulse;

use crate::child::Peer;
use crate::launcher::link::LauncherLink;
use crate::watchdog::{self, TICK, Watchdog};
use crate::{heartbeat, upgrade};

pub const DOOR: &str = "keeper";

/// A caller is first sent an empty message with the keeper's pulse, and its launcher's pidfd if a gateway has started
/// that. Each call is then answered with a [`Standing`].
#[derive(Serialize, Deserialize)]
pub enum Call {
    Upgrade { binary: Option<PathBuf> },
    Ask,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// Starting, or upgrading.
    #[default]
    Changing,
    Settled,
    Failing(String),
}

pub struct Reception {
    pub pulse: &'static Pulse,
    launcher: Arc<LauncherLink>,
    door: Mutex<Option<Arc<Door>>>,
    has_door: Condvar,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// What a new binary must print for this server's command.
    pub check_passed: String,
    /// A binary that has been checked, and that the keeper is to become.
    pub upgrade: Option<OsString>,
    /// Why it could not.
    pub refusal: Option<String>,
    pub standing: Standing,
    /// What is wrong with the configuration, which this keeper has not used.
    pub config_error: Option<String>,
}

impl Reception {
    /// It has no door until [`Self::repair_door`].
    pub fn open(pulse: &'static Pulse, launcher: Arc<LauncherLink>, check_passed: String) -> Result<Arc<Self>> {
        let state = Mutex::new(State { check_passed, ..State::default() });
        let reception = Arc::new(Self { pulse, launcher, door: Mutex::default(), has_door: Condvar::new(), state });
        let shared = Arc::clone(&reception);
        thread::Builder::new().name("reception".into()).spawn(move || {
            loop {
                let reception = Arc::clone(&shared);
                let door = shared.has_door.wait_while(shared.door(), |door| door.is_none());
                let door = Option::clone(&door.unwrap_or_else(PoisonError::into_inner));
                match door.map(|door| door.accept(Duration::MAX)) {
                    Some(Ok(Some(caller))) => _ = thread::Builder::new().spawn(move || reception.answer(&caller)),
                    _ => thread::sleep(TICK),
                }
            }
        })?;
        Ok(reception)
    }

    /// If it has been deleted, or has not been made yet.
    pub fn repair_door(&self, hall: &Hall) -> io::Result<()> {
        if self.door().is_none() || !hall.has_door(DOOR) {
            let door = Arc::new(hall.listen(DOOR)?);
            self.door().replace(door).inspect(|earlier| earlier.close());
            self.has_door.notify_one();
        }
        Ok(())
    }

    fn door(&self) -> MutexGuard<'_, Option<Arc<Door>>> {
        self.door.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn request_upgrade(&self, binary: Option<PathBuf>) -> Standing {
        let check_passed = self.state().check_passed.clone();
        // The new program would wait for it.
        let is_suspended = getppid().is_some_and(|launcher| watchdog::is_stopped(launcher.as_raw_pid() as u32));
        let checked = match is_suspended {
            true => Err(anyhow::anyhow!("the server's command is suspended; continue it with `fg` or SIGCONT")),
            false => upgrade::check(binary, &check_passed),
        };
        match checked {
            Ok(binary) => {
                let mut state = self.state();
                (state.upgrade, state.refusal) = (Some(binary), None);
                Standing::Changing
            }
            Err(error) => {
                tracing::error!("there is no upgrade: {error:#}");
                Standing::Failing(format!("{error:#}"))
            }
        }
    }

    fn answer(&self, caller: &Link) -> io::Result<()> {
        let launcher = self.launcher.begin.is_detached.then(|| self.launcher.pidfd.as_fd());
        caller.send(&(), &[&[self.pulse.memory().as_fd()], launcher.as_slice()].concat())?;
        while let Some((call, _)) = caller.receive()? {
            let standing = match call {
                Call::Upgrade { binary } => self.request_upgrade(binary),
                Call::Ask => match &*self.state() {
                    State { refusal: Some(refusal), .. } => Standing::Failing(refusal.clone()),
                    State { upgrade: Some(_), .. } => Standing::Changing,
                    State { standing, .. } => standing.clone(),
                },
            };
            caller.send(&standing, &[])?;
        }
        Ok(())
    }
}

pub enum Incumbent {
    Healthy,
    /// It had stalled, and has been ended.
    Fenced,
    /// It is ending, or has only just taken the lock.
    Absent,
}

/// For a keeper that finds the state directory locked. A command that the user runs takes the place of one that a
/// gateway has started, and others give way.
pub fn challenge(hall: &Hall, hang_timeout: Duration, gives_way: bool) -> io::Result<Incumbent> {
    let Some(keeper) = Peer::at_door(hall, DOOR)? else {
        return Ok(Incumbent::Absent);
    };
    let (mut watchdog, mut pulse) = (Watchdog::new(monotonic_now()), None::<(Pulse, u64)>);
    loop {
        heartbeat::beat();
        if keeper.link.wait(TICK)? {
            let Some(((), mut handles)) = keeper.link.receive()? else { return Ok(Incumbent::Absent) };
            let shown = Pulse::open(handles.take()?)?;
            if !gives_way && let Ok(launcher) = handles.take::<OwnedFd>() {
                let _ = pidfd_send_signal(launcher, Signal::KILL);
                keeper.end();
                return Ok(Incumbent::Absent);
            }
            let beats = shown.beats();
            pulse = Some((shown, beats));
        }
        // One that is starting, or whose wait is excused, is left to its launcher.
        let is_healthy =
            |(pulse, first): &(Pulse, u64)| !pulse.has_achieved() || heartbeat::due_beats(pulse) != Some(*first);
        if pulse.as_ref().is_some_and(is_healthy) {
            return Ok(Incumbent::Healthy);
        }
        if watchdog
            .look(keeper.pid, monotonic_now(), pulse.as_ref().map(|&(_, first)| first), hang_timeout, 1)
            .is_some()
        {
            tracing::warn!(keeper.pid, "the keeper that is running has stalled, and is ended");
            keeper.end();
            return Ok(Incumbent::Fenced);
        }
    }
}
