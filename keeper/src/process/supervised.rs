//! The children that outlive their keeper: gateways, executors and MPS managers.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::Serialize;
use standfast_control::{BLOCKING_THREADS, Limits, Task, handle};
use standfast_ipc::{
    CrashRecord, KeeperMessage, NamedFd, SOCKET_DIR_HANDLE, SOCKET_HANDLE, STDERR_HANDLE, SharedMemory, SocketDir,
    UNNAMED, monotonic_now,
};
use standfast_journal::Heartbeat;

use super::child::{Child, Environment, Event, ExitCause, Peer};
use super::fd_store::{FdStore, OWN_HEARTBEAT, OWN_ROLE};
use super::proc_stat;
use super::role::ChildRole;
use super::sandbox::Sandbox;
use super::watchdog::{Stall, Watchdog};

/// Starts and adopts supervised processes, and gives each its part of the fd store to hold.
pub struct Spawner {
    pub fd_store: FdStore,
    pub events: Sender<Event>,
    pub socket_dir: Arc<SocketDir>,
    pub limits: Limits,
    pub sandbox: Sandbox,
}

pub struct SupervisedProcess {
    child: Child,
    pub role: ChildRole,
    pub heartbeat: Heartbeat,
    watchdog: Watchdog,
    socket_dir: Arc<SocketDir>,
}

impl Spawner {
    pub fn start(&self, role: ChildRole, environment: &Environment) -> io::Result<SupervisedProcess> {
        let (role_name, task_slots) = match role {
            ChildRole::Gateway => ("gateway", 1 + BLOCKING_THREADS),
            ChildRole::Executor { .. } if self.sandbox.is_front => ("relay", 0),
            ChildRole::Executor { .. } => ("executor", self.limits.running_max()),
            ChildRole::MpsManager { .. } => ("mps-manager", 0),
        };
        let socket_dir = self.socket_dir.handle()?;
        let (heartbeat, sealed_role) = (Heartbeat::create(task_slots)?, SharedMemory::from_json("stored", &role)?);
        let child = match role {
            ChildRole::Executor { .. } if !self.sandbox.is_front => {
                self.sandbox.spawn(role_name, environment, &self.events)?
            }
            _ => Child::spawn(role_name, environment, &self.events)?,
        };
        let child = child.under_mps(role.mps_pipes());
        // A full disk must not keep a process from being replaced.
        if let Err(error) = self.socket_dir.label(&child.pid().to_string(), &serde_json::to_string(&role)?) {
            tracing::warn!("cannot record a child's role, so the next keeper cannot verify it: {error}");
        }
        child.send(
            &KeeperMessage::<()>::Begin { grace: self.limits.keeper_grace },
            &[(SOCKET_DIR_HANDLE, socket_dir.as_fd()), (handle::HEARTBEAT, heartbeat.memory().as_fd())],
        );
        let process = self.supervise(child, role, heartbeat);
        process.send_stored(OWN_ROLE, &[(UNNAMED, sealed_role.as_fd())]);
        process.send_stored(OWN_HEARTBEAT, &[(UNNAMED, process.heartbeat.memory().as_fd())]);
        self.send_fds(&process, "");
        Ok(process)
    }

    /// `own` has the orphan's role and heartbeat.
    pub fn adopt(&self, peer: Peer, own: &FdStore) -> io::Result<SupervisedProcess> {
        let lacks = || io::Error::other("an orphan lacks its role or its heartbeat");
        let role: ChildRole = own.find_value(OWN_ROLE)?.ok_or_else(lacks)?;
        let heartbeat = Heartbeat::open(own.find(OWN_HEARTBEAT)?.ok_or_else(lacks)?.take(UNNAMED)?)?;
        let child = Child::watch(peer, &self.events)?.under_mps(role.mps_pipes());
        child.send(&KeeperMessage::<()>::Adopt, &[(STDERR_HANDLE, io::stderr().as_fd())]);
        let process = self.supervise(child, role, heartbeat);
        self.send_fds(&process, "");
        Ok(process)
    }

    /// Sends a process the entries that it holds whose keys begin with `prefix`.
    pub fn send_fds(&self, process: &SupervisedProcess, prefix: &str) {
        let is_its = |name: &str| process.role.holds(name);
        for (name, handles) in self.fd_store.0.iter().filter(|(name, _)| name.starts_with(prefix) && is_its(name)) {
            process.send_stored(name, &handles.borrow());
        }
    }

    fn supervise(&self, child: Child, role: ChildRole, heartbeat: Heartbeat) -> SupervisedProcess {
        let (watchdog, socket_dir) = (Watchdog::new(monotonic_now()), Arc::clone(&self.socket_dir));
        SupervisedProcess { child, role, heartbeat, watchdog, socket_dir }
    }
}

impl SupervisedProcess {
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    pub fn send(&self, command: &impl Serialize, handles: &[NamedFd<'_>]) {
        self.child.send(&KeeperMessage::Command(command), handles);
    }

    pub fn kill(&self) {
        self.child.kill();
    }

    pub fn resume(&self) {
        self.child.resume();
    }

    /// Also true of one that has exited without an error. This shows long before [`Event::Exited`].
    pub fn is_dying_of_signal(&self) -> bool {
        let is_signal = |record: CrashRecord| ExitStatus::from_raw(record.status).signal().is_some();
        proc_stat::is_exiting(self.pid()) && self.heartbeat.crash_record().is_none_or(is_signal)
    }

    /// Whether it has missed a message, although it is not exiting.
    pub fn is_unreachable(&self) -> bool {
        self.child.is_unreachable() && !proc_stat::is_exiting(self.pid())
    }

    /// Gives it a new socket if its own has been deleted. It cannot make one from inside a sandbox.
    pub fn repair_socket(&self) -> io::Result<()> {
        let name = self.pid().to_string();
        if !self.socket_dir.has_socket(&name) {
            self.socket_dir.label(&name, &serde_json::to_string(&self.role)?)?;
            self.child
                .send(&KeeperMessage::<()>::NewSocket, &[(SOCKET_HANDLE, self.socket_dir.socket_at(&name)?.as_fd())]);
        }
        Ok(())
    }

    /// Call it every tick. See [`Watchdog::check`].
    pub fn poll_stall(
        &mut self,
        now: Duration,
        must_beat: bool,
        timeout: Duration,
        timeout_factor: u32,
    ) -> Option<Stall> {
        self.watchdog.check(self.child.pid(), now, must_beat.then(|| self.heartbeat.beats()), timeout, timeout_factor)
    }

    /// What it was working on when it crashed or hung. In a gateway, only the thread that did so counts.
    pub fn tasks(&self) -> Vec<Task> {
        let failed_thread = self.heartbeat.crash_record().map_or(self.pid(), |record| record.thread);
        self.heartbeat.tasks().into_iter().filter(|task| [0, failed_thread].contains(&task.thread)).collect()
    }

    /// Call it after [`Event::Exited`].
    pub fn reap(&self) -> ExitCause {
        let recorded = || self.heartbeat.crash_record().map(|record| ExitStatus::from_raw(record.status).into());
        self.child
            .reap()
            .or_else(recorded)
            .unwrap_or(ExitCause { cause: "ended from outside".into(), is_own_fault: false })
    }

    fn send_stored(&self, name: &str, handles: &[NamedFd<'_>]) {
        self.child.send(&KeeperMessage::<()>::Keep(name.into()), handles);
    }
}

impl Drop for SupervisedProcess {
    fn drop(&mut self) {
        // While this waits, the next keeper must still be able to find it.
        self.child.leave_mps();
        self.socket_dir.remove(&self.pid().to_string());
    }
}
