use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::{io, thread};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use signal_hook::low_level::signal_name;
use standfast_control::Report;
use standfast_ipc::{Handles, Link};

use crate::gpu::probe::Environment;

/// All that the keeper waits for. A child's reports come before its exit.
pub enum Event {
    Signal,
    Report { pid: u32, report: Report, handles: Handles },
    Exited { pid: u32 },
}

/// This program, run again in another role. Dropping it ends the process, and any that it has started.
pub struct Child {
    process: process::Child,
    link: Arc<Link>,
    is_reaped: bool,
}

pub struct Death {
    pub cause: String,
    /// A crash, rather than a kill from outside.
    pub own_making: bool,
}

impl Child {
    pub fn spawn(role: &str, environment: &Environment, events: &Sender<Event>) -> io::Result<Self> {
        let (link, their_end) = Link::pair()?;
        // This path still works after the binary has been replaced or deleted.
        let mut command = Command::new("/proc/self/exe");
        // A group of its own keeps a terminal's Ctrl-C away, so that the keeper can drain it.
        command
            .arg0("standfast")
            .args(["child", role])
            .envs(environment.iter().cloned())
            .stdin(their_end)
            .process_group(0);
        let child = Self { process: command.spawn()?, link: Arc::new(link), is_reaped: false };

        let (pid, id) = (child.pid(), Pid::from_child(&child.process));
        let (link, events) = (Arc::clone(&child.link), events.clone());
        thread::Builder::new().name("watch".into()).spawn(move || {
            while let Ok(Some((report, handles))) = link.receive() {
                let _ = events.send(Event::Report { pid, report, handles });
            }
            // Leaves the reaping to its owner, so that the pid is not reused while the owner may still signal it.
            let _ = retry_on_intr(|| waitid(WaitId::Pid(id), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
            let _ = events.send(Event::Exited { pid });
        })?;
        Ok(child)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// A child that cannot be told is of no use, so it is ended, and then replaced like any other.
    pub fn send(&mut self, message: &impl Serialize, handles: &[BorrowedFd<'_>]) {
        if let Err(error) = self.link.send(message, handles) {
            tracing::debug!(pid = self.pid(), "cannot reach a child: {error}");
            self.kill();
        }
    }

    pub fn kill(&mut self) {
        // Until it is reaped, its pid cannot name another group.
        if !self.is_reaped {
            let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
    }

    /// Call it after [`Event::Exited`].
    pub fn reap(mut self) -> Death {
        self.is_reaped = true;
        match self.process.wait() {
            Ok(status) => Death::from(status),
            Err(error) => Death { cause: format!("lost: {error}"), own_making: false },
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        let _ = self.process.wait();
    }
}

impl From<ExitStatus> for Death {
    fn from(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) => Self {
                cause: format!("killed by {}", signal_name(signal).map_or(format!("signal {signal}"), String::from)),
                own_making: ![SIGKILL, SIGTERM, SIGINT, SIGHUP].contains(&signal),
            },
            None if status.success() => Self { cause: "asked to stop".into(), own_making: false },
            None => Self { cause: format!("exited with code {}", status.code().unwrap_or(-1)), own_making: true },
        }
    }
}
