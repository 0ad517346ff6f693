//! Decides when one GPU's MPS servers start and stop, which executors are their clients, and what follows a fault.
//!
//! It does no I/O and reads no clock. Each call takes a [`Snapshot`] of the GPU's executors, and queues [`Command`]s.

mod adoption;
mod domain;
mod events;
mod membership;
mod snapshot;
mod suspects;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use standfast_control::{DeviceName, Fault, MpsCommand, Task};

use self::domain::{Cause, FaultDomain, State};
pub use self::events::MpsEvent;
pub use self::membership::Placement;
pub use self::snapshot::{Client, Executor, Instance, Snapshot};
use self::suspects::Suspects;
use crate::process::awake_clock::AwakeClock;
use crate::process::failover::member::Termination;
use crate::process::restart::RestartReason;

/// Stands for any client that may have died unseen.
pub const UNKNOWN_CLIENT: u32 = 0;
/// A longer hang timeout extends it.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct MpsPolicy {
    gpu: DeviceName,
    is_exclusive: bool,
    domains: Vec<FaultDomain>,
    /// Why a domain cannot have MPS.
    pub without_mps: Option<String>,
    /// Servers that were killed with their MPS manager, each with an instance whose kernels it may still be running.
    dying_servers: Vec<(u32, usize)>,
    pub faults: VecDeque<Fault>,
    suspects: Suspects,
    is_closing: bool,
    clock: AwakeClock,
    commands: VecDeque<Command>,
}

/// They must be carried out in order. A `pid` is an executor's.
#[derive(Debug, PartialEq)]
pub enum Command {
    /// If that fails, call [`MpsPolicy::give_up_mps`].
    StartManager {
        domain: usize,
    },
    Send {
        domain: usize,
        command: MpsCommand,
    },
    /// Kill whatever is left of a dead manager's daemon and server.
    CleanUp {
        domain: usize,
    },
    RotateLogs {
        domain: usize,
    },
    Restart {
        pid: u32,
        reason: RestartReason,
    },
    Resume {
        pid: u32,
    },
    Kill {
        pid: u32,
    },
    SetServer {
        pid: u32,
        server: u32,
    },
    SetTermination {
        pid: u32,
        termination: Option<Termination>,
    },
    /// Count a fault that can only be its own against the requests that it is working on.
    BlameExecutor {
        pid: u32,
        instance: usize,
    },
    Blame {
        instance: usize,
        tasks: Vec<Task>,
        is_certain: bool,
    },
    CountCrash {
        instance: usize,
        cause: String,
        has_progressed: bool,
    },
    CheckKv {
        instance: usize,
    },
    /// No kernel of an executor from before this takeover is still running.
    LiftFence {
        instance: usize,
        takeover: u64,
    },
}

impl MpsPolicy {
    /// `has_leftover` says whether a daemon of an earlier server still runs in a domain.
    pub fn new(gpu: DeviceName, is_exclusive: bool, uses_mps: bool, has_leftover: impl Fn(usize) -> bool) -> Self {
        let domain = |index| FaultDomain::new(uses_mps, uses_mps && has_leftover(index));
        Self {
            gpu,
            is_exclusive,
            // An exclusive compute mode allows one MPS server, or one process outside MPS.
            domains: (0..if is_exclusive { 1 } else { 2 }).map(domain).collect(),
            without_mps: (!uses_mps).then(|| "MPS is turned off".into()),
            dying_servers: Vec::new(),
            faults: VecDeque::new(),
            suspects: Suspects::default(),
            is_closing: false,
            clock: AwakeClock::default(),
            commands: VecDeque::new(),
        }
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// Call it on every turn of the keeper's loop.
    pub fn maintain(&mut self, snapshot: &Snapshot<'_>, hang_timeout: Duration, now: Duration) {
        self.suspects.drop_cleared(snapshot);
        self.start_and_stop_daemons(snapshot);
        self.terminate_clients(snapshot, TERMINATION_TIMEOUT.max(hang_timeout), now);
        self.lift_fences(snapshot);
        self.move_executors(snapshot);
    }

    /// A server's end brings no event, so the caller has to look for it.
    pub fn has_dying_servers(&self) -> bool {
        !self.dying_servers.is_empty()
    }

    pub fn drop_dying_servers(&mut self, has_ended: impl Fn(u32) -> bool) {
        self.dying_servers.retain(|&(server, _)| !has_ended(server));
    }

    pub fn domain_count(&self) -> usize {
        self.domains.len()
    }

    pub fn is_starting(&self, domain: usize) -> bool {
        matches!(self.domains[domain].state, State::Starting)
    }

    /// Ends the clients and the daemons.
    pub fn close(&mut self) {
        self.is_closing = true;
        for index in 0..self.domains.len() {
            if self.domains[index].is_running() {
                self.stop_domain(index);
            }
        }
    }

    pub fn give_up_mps(&mut self, index: usize, reason: &str) {
        self.domains[index].state = State::WithoutMps;
        self.domains[index].dead_clients.clear();
        if self.without_mps.is_none() {
            self.without_mps = Some(reason.into());
            tracing::warn!("{}: some executors run outside MPS, and take turns on the GPU: {reason}", self.gpu);
        }
    }

    fn start_and_stop_daemons(&mut self, snapshot: &Snapshot<'_>) {
        let is_needed = self.needs_mps(snapshot);
        for index in 0..self.domains.len() {
            let domain = &mut self.domains[index];
            if self.is_closing || snapshot.executors_in(index).next().is_some() {
                continue;
            }
            match domain.state {
                State::Down if std::mem::take(&mut domain.has_leftover) || is_needed => {
                    domain.state = State::Starting;
                    self.commands.push_back(Command::StartManager { domain: index });
                }
                // In an exclusive compute mode, a loader may be its client.
                State::Up if !is_needed && !self.is_exclusive && domain.dead_clients.is_empty() => {
                    self.stop_domain(index);
                }
                _ => {}
            }
        }
    }

    /// Ends its clients through MPS, and then its server and its daemon.
    fn stop_domain(&mut self, index: usize) {
        self.send(index, MpsCommand::Stop { after_fault: false });
        self.domains[index].state = State::Stopping { fault: None, cause: Cause::Other };
    }

    /// A client is killed when its MPS manager has answered, or has taken too long.
    fn terminate_clients(&mut self, snapshot: &Snapshot<'_>, timeout: Duration, now: Duration) {
        let awake = self.clock.read(now);
        for &Executor { pid, domain, termination, .. } in &snapshot.executors {
            match (termination, domain) {
                (Some(Termination::Wanted), Some(index)) => {
                    // A stopped client could not take part in its termination.
                    self.commands.push_back(Command::Resume { pid });
                    self.send(index, MpsCommand::End { pid });
                    let termination = Some(Termination::Requested(awake));
                    self.commands.push_back(Command::SetTermination { pid, termination });
                }
                (Some(Termination::Requested(since)), _) if awake.saturating_sub(since) > timeout => {
                    self.commands.extend([Command::SetTermination { pid, termination: None }, Command::Kill { pid }]);
                }
                _ => {}
            }
        }
    }

    fn lift_fences(&mut self, snapshot: &Snapshot<'_>) {
        for (index, instance) in snapshot.instances.iter().enumerate().filter(|(_, instance)| instance.is_assigned) {
            let dead = self.domains.iter().flat_map(|domain| &domain.dead_clients).map(|client| client.instance);
            let may_still_run =
                dead.chain(self.dying_servers.iter().map(|&(_, owner)| owner)).any(|owner| owner == index);
            if let Some(takeover) = instance.sole_takeover.filter(|_| !may_still_run) {
                self.commands.push_back(Command::LiftFence { instance: index, takeover });
            }
        }
    }

    /// A standby can write the pages too, while the executor works on in the other domain.
    fn request_kv_checks(&mut self, snapshot: &Snapshot<'_>) {
        let is_here =
            |&index: &usize| snapshot.instances[index].is_assigned || snapshot.executors_of(index).next().is_some();
        self.commands
            .extend((0..snapshot.instances.len()).filter(is_here).map(|instance| Command::CheckKv { instance }));
    }

    fn send(&mut self, domain: usize, command: MpsCommand) {
        if self.domains[domain].has_manager() {
            self.commands.push_back(Command::Send { domain, command });
        }
    }
}
