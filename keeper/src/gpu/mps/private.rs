//! An MPS daemon for a command that tries things out, run by an MPS manager as a server's would be.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use standfast_control::{DeviceName, GpuInfo, Limits, MpsCommand, Report};
use standfast_ipc::SocketDir;

use super::manager_handle::MpsManager;
use crate::process::child::{Environment, Event};
use crate::process::fd_store::FdStore;
use crate::process::sandbox::Sandbox;
use crate::process::supervised::Spawner;

const TIMEOUT: Duration = Duration::from_mins(1);

/// Dropping it ends its clients' work, its server and its daemon.
pub struct PrivateMps {
    /// For its clients.
    pub environment: Environment,
    manager: MpsManager,
    inbox: mpsc::Receiver<Event>,
    _logs: tempfile::TempDir,
}

impl PrivateMps {
    pub fn start(gpu: &GpuInfo) -> Result<Self> {
        let ((events, inbox), logs) = (mpsc::channel(), tempfile::tempdir()?);
        // No later keeper could find this MPS manager.
        let limits = Limits { keeper_grace: Duration::ZERO, ..Limits::default() };
        let socket_dir = Arc::new(SocketDir::open(logs.path())?);
        let spawner = Spawner { fd_store: FdStore::default(), events, socket_dir, limits, sandbox: Sandbox::default() };
        let manager = MpsManager::start((DeviceName::Auto, gpu), 0, logs.path(), &spawner)?;
        let mps = Self { environment: manager.environment(gpu), manager, inbox, _logs: logs };
        // The inbox ends with the MPS manager only if nothing else can send to it.
        drop(spawner);
        mps.receive().map(|_| mps)
    }

    /// Fails if the process runs outside MPS, as one does silently when it cannot reach the daemon.
    pub fn server_of(&self, pid: u32) -> Result<u32> {
        self.manager.process.send(&MpsCommand::Confirm { pid }, &[]);
        match self.receive()? {
            Report::Client { server: Some(server), .. } => Ok(server),
            _ => bail!("the daemon runs, but gets no client; check that its programs have the driver's version"),
        }
    }

    /// Returns once none of this client's work is running.
    pub fn end(&self, pid: u32) -> Result<()> {
        self.manager.process.send(&MpsCommand::End { pid }, &[]);
        self.receive().map(drop)
    }

    fn receive(&self) -> Result<Report> {
        match self.inbox.recv_timeout(TIMEOUT)? {
            Event::Report { report: Report::Failed(error) | Report::Fault { error, .. }, .. } => bail!(error),
            Event::Report { report, .. } => Ok(report),
            _ => bail!("the MPS daemon ended"),
        }
    }
}

impl Drop for PrivateMps {
    fn drop(&mut self) {
        self.manager.process.send(&MpsCommand::Stop { after_fault: false }, &[]);
        while let Ok(Event::Report { .. }) = self.inbox.recv_timeout(TIMEOUT) {}
    }
}
