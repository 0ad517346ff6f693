//! The keeper's control socket. A second keeper connects to see whether the first is healthy, and `standfast upgrade`
//! connects to ask for an upgrade. These messages are the same in every version.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use rustix::process::getppid;
use serde::{Deserialize, Serialize};
use standfast_ipc::{Link, SocketDir, SocketListener, UNNAMED};
use standfast_journal::Heartbeat;

use super::launcher_link::LauncherLink;
use super::upgrade;
use crate::process::proc_stat;
use crate::process::watchdog::TICK;
use crate::state_dir::CONTROL_SOCKET;

/// A client is first sent an empty message with the keeper's heartbeat, followed by its launcher's pidfd if a gateway
/// has started that launcher. Each request is then answered with an [`UpgradeStatus`].
#[derive(Serialize, Deserialize)]
pub enum ControlRequest {
    Upgrade { binary: Option<PathBuf> },
    Ask,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum UpgradeStatus {
    /// Starting, or upgrading.
    #[default]
    Changing,
    Settled,
    Failing(String),
}

pub struct ControlSocket {
    pub heartbeat: &'static Heartbeat,
    launcher: Arc<LauncherLink>,
    socket: Mutex<Option<Arc<SocketListener>>>,
    socket_made: Condvar,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// What a new binary must print for this server's command.
    pub check_passed: String,
    /// A binary that has been checked, and that the keeper is to become.
    pub upgrade: Option<OsString>,
    /// Why the last upgrade could not be carried out.
    pub refusal: Option<String>,
    pub upgrade_status: UpgradeStatus,
    /// What is wrong with the configuration, which this keeper has not used.
    pub config_error: Option<String>,
}

impl ControlSocket {
    /// It has no socket until [`Self::repair_socket`].
    pub fn open(heartbeat: &'static Heartbeat, launcher: Arc<LauncherLink>, check_passed: String) -> Result<Arc<Self>> {
        let state = Mutex::new(State { check_passed, ..State::default() });
        let control_socket =
            Arc::new(Self { heartbeat, launcher, socket: Mutex::default(), socket_made: Condvar::new(), state });
        let shared = Arc::clone(&control_socket);
        thread::Builder::new().name("control-socket".into()).spawn(move || {
            loop {
                let control_socket = Arc::clone(&shared);
                let socket = shared.socket_made.wait_while(shared.socket(), |socket| socket.is_none());
                let socket = Option::clone(&socket.unwrap_or_else(PoisonError::into_inner));
                match socket.map(|socket| socket.accept(Duration::MAX)) {
                    Some(Ok(Some(caller))) => _ = thread::Builder::new().spawn(move || control_socket.answer(&caller)),
                    _ => thread::sleep(TICK),
                }
            }
        })?;
        Ok(control_socket)
    }

    /// Makes the socket if it has been deleted, or has not been made yet.
    pub fn repair_socket(&self, socket_dir: &SocketDir) -> io::Result<()> {
        if self.socket().is_none() || !socket_dir.has_socket(CONTROL_SOCKET) {
            let socket = Arc::new(socket_dir.listen(CONTROL_SOCKET)?);
            self.socket().replace(socket).inspect(|earlier| earlier.close());
            self.socket_made.notify_one();
        }
        Ok(())
    }

    fn socket(&self) -> MutexGuard<'_, Option<Arc<SocketListener>>> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn request_upgrade(&self, binary: Option<PathBuf>) -> UpgradeStatus {
        let check_passed = self.state().check_passed.clone();
        // The new keeper would wait for the suspended launcher.
        let is_suspended = getppid().is_some_and(|launcher| proc_stat::is_stopped(launcher.as_raw_pid() as u32));
        let checked = match is_suspended {
            true => Err(anyhow::anyhow!("the server's command is suspended; continue it with `fg` or SIGCONT")),
            false => upgrade::check(binary, &check_passed),
        };
        match checked {
            Ok(binary) => {
                let mut state = self.state();
                (state.upgrade, state.refusal) = (Some(binary), None);
                UpgradeStatus::Changing
            }
            Err(error) => {
                tracing::error!("the upgrade is refused: {error:#}");
                UpgradeStatus::Failing(format!("{error:#}"))
            }
        }
    }

    fn answer(&self, caller: &Link) -> io::Result<()> {
        let launcher = self.launcher.begin.is_detached.then(|| (UNNAMED, self.launcher.pidfd.as_fd()));
        caller.send(&(), &[&[(UNNAMED, self.heartbeat.memory().as_fd())], launcher.as_slice()].concat())?;
        while let Some((call, _)) = caller.receive()? {
            let upgrade_status = match call {
                ControlRequest::Upgrade { binary } => self.request_upgrade(binary),
                ControlRequest::Ask => match &*self.state() {
                    State { refusal: Some(refusal), .. } => UpgradeStatus::Failing(refusal.clone()),
                    State { upgrade: Some(_), .. } => UpgradeStatus::Changing,
                    State { upgrade_status, .. } => upgrade_status.clone(),
                },
            };
            caller.send(&upgrade_status, &[])?;
        }
        Ok(())
    }
}
