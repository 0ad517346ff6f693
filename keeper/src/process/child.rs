//! A child process, its link, and the events that the keeper gets from it.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{io, thread};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use signal_hook::low_level::signal_name;
use standfast_control::Report;
use standfast_ipc::{Handles, Link, NamedFd, SocketDir, is_readable_within, listener_pid};

use super::heartbeat;
use super::mps_control::{MpsControl, PIPES};

/// Variables to set for a child.
pub type Environment = Vec<(&'static str, OsString)>;

/// Everything that the keeper's loop waits for. A child's reports come before its exit.
pub enum Event {
    /// There have been this many signals to stop.
    Stop(u32),
    Reload,
    Report {
        pid: u32,
        report: Report,
        handles: Handles,
    },
    Exited {
        pid: u32,
    },
}

/// This program in another role, started by this keeper or an earlier one. Dropping it ends the process.
pub struct Child {
    peer: Arc<Peer>,
    /// The folder of the MPS daemon that must end its work before it is killed.
    mps_pipes: Option<PathBuf>,
    is_unreachable: Cell<bool>,
}

/// A process at the other end of a link. Its pidfd can never come to mean another process.
pub struct Peer {
    pub pid: u32,
    pub link: Link,
    pidfd: OwnedFd,
}

pub struct ExitCause {
    pub cause: String,
    /// A crash, rather than a kill from outside.
    pub is_own_fault: bool,
}

/// The folder of the MPS daemon that a child with this environment finds. The last value of a variable counts.
pub fn mps_pipes_in(environment: &Environment) -> Option<&Path> {
    let (_, pipes) = environment.iter().rfind(|(name, _)| *name == PIPES)?;
    Some(Path::new(pipes)).filter(|pipes| pipes.exists())
}

/// For [`Child::start`]. It holds the child's end of the link afterwards, so do not keep it.
pub fn command(role: &str) -> Command {
    // This path still works after the binary has been replaced or deleted.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("standfast").args(["child", role]);
    // The URL has a password. The gateway is sent it, and no other child needs it.
    command.env_remove("STANDFAST_STORE");
    command
}

impl Child {
    pub fn spawn(role: &str, environment: &Environment, events: &Sender<Event>) -> io::Result<Self> {
        Self::start(command(role).envs(environment.iter().cloned()), events)
    }

    pub fn start(command: &mut Command, events: &Sender<Event>) -> io::Result<Self> {
        let (link, their_end) = Link::pair()?;
        // A group of its own keeps a terminal's Ctrl-C away, so that the keeper can drain it.
        let mut process = command.stdin(their_end).stdout(Stdio::null()).process_group(0).spawn()?;
        let peer = Peer::open(process.id(), link).inspect_err(|_| _ = process.kill().and_then(|()| process.wait()))?;
        Self::watch(peer, events)
    }

    pub fn watch(peer: Peer, events: &Sender<Event>) -> io::Result<Self> {
        let child = Self { peer: Arc::new(peer), mps_pipes: None, is_unreachable: Cell::new(false) };
        let (peer, events, pid) = (Arc::clone(&child.peer), events.clone(), child.pid());
        thread::Builder::new().name("child-watcher".into()).spawn(move || {
            while let Ok(Some((report, handles))) = peer.link.receive() {
                let _ = events.send(Event::Report { pid, report, handles });
            }
            peer.has_ended_within(Duration::MAX);
            let _ = events.send(Event::Exited { pid });
        })?;
        Ok(child)
    }

    pub fn pid(&self) -> u32 {
        self.peer.pid
    }

    /// Makes it a client of the MPS daemon in this folder, if there is one.
    pub fn under_mps(mut self, pipes: Option<&Path>) -> Self {
        self.mps_pipes = pipes.map(PathBuf::from);
        self
    }

    /// A child that cannot be sent a message is killed, and then replaced like any other. A client of MPS is only
    /// marked as unreachable, since MPS must end its work first, and it gets no later message either.
    pub fn send(&self, message: &impl Serialize, handles: &[NamedFd<'_>]) {
        if !self.is_unreachable.get()
            && let Err(error) = self.peer.link.send(message, handles)
        {
            tracing::debug!(pid = self.pid(), "cannot reach a child: {error}");
            if self.mps_pipes.is_some() { self.is_unreachable.set(true) } else { self.kill() }
        }
    }

    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable.get()
    }

    pub fn kill(&self) {
        self.peer.kill();
    }

    pub fn resume(&self) {
        self.peer.resume();
    }

    /// Waits until MPS has ended its work, if it is a client.
    pub fn leave_mps(&mut self) {
        if let Some(pipes) = self.mps_pipes.take() {
            self.peer.leave_mps(&pipes);
        }
    }

    /// Call it after [`Event::Exited`].
    pub fn reap(&self) -> Option<ExitCause> {
        self.peer.reap().map(ExitCause::from)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.leave_mps();
        self.peer.end();
    }
}

impl Peer {
    /// The process that listens at a socket. `None` if it has ended.
    pub fn at_socket(socket_dir: &SocketDir, name: &str) -> io::Result<Option<Self>> {
        let Some(link) = socket_dir.connect(name)? else { return Ok(None) };
        let pid = listener_pid(link.as_fd())?.ok_or_else(|| io::Error::other("it is in another pid namespace"))?;
        match Self::open(pid, link) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Ok(None),
            // If the link is still open, its process has been alive all along, so the pidfd is for the right one.
            peer => peer.and_then(|peer| Ok((!peer.link.is_broken()?).then_some(peer))),
        }
    }

    fn open(pid: u32, link: Link) -> io::Result<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        Ok(Self { pid, link, pidfd })
    }

    pub fn has_ended_within(&self, timeout: Duration) -> bool {
        is_readable_within(self.pidfd.as_fd(), timeout).unwrap_or(false)
    }

    /// Kills it, and waits until it has gone.
    pub fn end(&self) {
        if self.kill() {
            heartbeat::during_long_wait(|| self.has_ended_within(Duration::MAX));
        }
        self.reap();
    }

    /// Call it before a client of this daemon is killed. It waits until MPS has ended the client's work.
    pub fn leave_mps(&self, pipes: &Path) {
        if !self.has_ended_within(Duration::ZERO) {
            self.resume();
            MpsControl(pipes).end_before_kill(self.pid);
        }
    }

    fn resume(&self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::CONT);
    }

    fn kill(&self) -> bool {
        pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok()
    }

    /// `None` unless this process is its parent.
    fn reap(&self) -> Option<ExitStatus> {
        let wait = || waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        let status = retry_on_intr(wait).ok()??;
        status.terminating_signal().or(status.exit_status().map(|code| code << 8)).map(ExitStatus::from_raw)
    }
}

impl From<ExitStatus> for ExitCause {
    fn from(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) => Self {
                cause: format!("killed by {}", signal_name(signal).map_or(format!("signal {signal}"), String::from)),
                is_own_fault: ![SIGKILL, SIGTERM, SIGINT, SIGHUP].contains(&signal),
            },
            None if status.success() => Self { cause: "asked to stop".into(), is_own_fault: false },
            None => Self { cause: format!("exited with code {}", status.code().unwrap_or(-1)), is_own_fault: true },
        }
    }
}
