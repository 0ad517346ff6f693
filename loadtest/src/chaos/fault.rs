use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use standfast_control::Role;

use crate::process::{self, Signal};
use crate::{Server, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    KillExecutor,
    KillGateway,
    /// An executor's or the gateway's
    KillStandby,
    /// And run its command again
    KillKeeper,
    StopExecutor,
    StopGateway,
    /// And run its command again
    StopKeeper,
    /// To the same binary
    Upgrade,
}

impl Fault {
    /// In words, and as a letter for the terminal.
    pub fn names(self) -> (&'static str, char) {
        match self {
            Self::KillExecutor => ("kill executor", 'E'),
            Self::KillGateway => ("kill gateway", 'G'),
            Self::KillStandby => ("kill standby", 'S'),
            Self::KillKeeper => ("kill keeper", 'K'),
            Self::StopExecutor => ("stop executor", 'e'),
            Self::StopGateway => ("stop gateway", 'g'),
            Self::StopKeeper => ("stop keeper", 'k'),
            Self::Upgrade => ("upgrade", 'U'),
        }
    }

    /// Waits until there is a process to strike. `choice` picks among standbys.
    pub fn victim(self, server: &Server, choice: usize) -> Result<u32> {
        match self {
            Self::KillExecutor | Self::StopExecutor => server.pid(Role::Executor),
            Self::KillGateway | Self::StopGateway => server.pid(Role::Gateway),
            Self::KillStandby => wait_for("a standby", || {
                let mut standbys = server.status().ok()?.processes;
                standbys.retain(|process| process.role == Role::Standby && process::is_alive(process.pid));
                Some(standbys[choice.checked_rem(standbys.len())?].pid)
            }),
            // Connections are held by the keeper and the gateway, so they cannot outlive both at once.
            Self::KillKeeper | Self::StopKeeper | Self::Upgrade => {
                server.pid(Role::Gateway).map(|_| server.keeper_pid())
            }
        }
    }

    /// Returns when it struck, once the victim has gone.
    pub fn strike(self, server: &mut Server, victim: u32) -> Result<Instant> {
        let struck = Instant::now();
        match self {
            Self::Upgrade => return server.upgrade(None).map(|()| struck),
            Self::StopExecutor | Self::StopGateway | Self::StopKeeper => process::signal(victim, Signal::STOP)?,
            _ => process::signal(victim, Signal::KILL)?,
        }
        if self == Self::StopKeeper {
            wait_for("the keeper to stop", || process::is_stopped(victim).then_some(()))?;
        }
        if matches!(self, Self::KillKeeper | Self::StopKeeper) {
            server.run_again()?;
        }
        wait_for("a victim's end", || (!process::is_alive(victim)).then_some(struck))
    }
}

/// Makes an executor's recovery wrong, as if its KV pages had died with it and its successor did not know.
pub fn lose_kv_pages(server: &Server) -> Result<()> {
    let kv = server.shared_memory("kv").context("recovery can be broken only on the CPU")?;
    Ok(kv.write(0, &vec![0; 2 << 20])?)
}
