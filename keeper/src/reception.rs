//! The keeper's own door. A second keeper calls there to see whether the first is healthy, and `standfast upgrade` to
//! ask for an upgrade. These messages are the same in every version.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use standfast_ipc::{Hall, Link, monotonic_now};
use standfast_journal::Pulse;

use crate::child::Peer;
use crate::upgrade;
use crate::watchdog::{TICK, Watchdog};

pub const DOOR: &str = "keeper";

/// A caller is first sent an empty message with the keeper's pulse. Each call is then answered with a [`Standing`].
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
    /// It beats once start-up is over.
    pub pulse: &'static Pulse,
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
}

impl Reception {
    pub fn open(hall: &Hall, check_passed: String) -> Result<Arc<Self>> {
        let (reception, door) = (
            Arc::new(Self {
                pulse: Pulse::create(0)?.into_own()?,
                state: Mutex::new(State { check_passed, ..State::default() }),
            }),
            hall.listen(DOOR)?,
        );
        let shared = Arc::clone(&reception);
        thread::Builder::new().name("reception".into()).spawn(move || {
            loop {
                let reception = Arc::clone(&shared);
                match door.accept(Duration::MAX) {
                    Ok(Some(caller)) => _ = thread::Builder::new().spawn(move || reception.answer(&caller)),
                    _ => thread::sleep(TICK),
                }
            }
        })?;
        Ok(reception)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn request_upgrade(&self, binary: Option<PathBuf>) -> Standing {
        let check_passed = self.state().check_passed.clone();
        match upgrade::check(binary, &check_passed) {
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
        caller.send(&(), &[self.pulse.memory().as_fd()])?;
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

/// For a keeper that finds the state directory locked.
pub fn challenge(hall: &Hall, hang_timeout: Duration) -> io::Result<Incumbent> {
    let Some(keeper) = Peer::at_door(hall, DOOR)? else {
        return Ok(Incumbent::Absent);
    };
    let (mut watchdog, mut pulse) = (Watchdog::new(monotonic_now()), None::<(Pulse, u64)>);
    loop {
        if keeper.link.wait(TICK)? {
            let Some(((), mut handles)) = keeper.link.receive()? else { return Ok(Incumbent::Absent) };
            let shown = Pulse::open(handles.take()?)?;
            let beats = shown.beats();
            pulse = Some((shown, beats));
        }
        let beats = pulse.as_ref().map(|(pulse, first)| (pulse.beats(), *first));
        if beats.is_some_and(|(beats, first)| beats == 0 || beats != first) {
            return Ok(Incumbent::Healthy);
        }
        if watchdog.look(keeper.pid, monotonic_now(), beats.map(|(beats, _)| beats), hang_timeout, 1).is_some() {
            tracing::warn!(keeper.pid, "the keeper that is running has stalled, and is ended");
            keeper.end();
            return Ok(Incumbent::Fenced);
        }
    }
}
