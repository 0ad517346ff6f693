//! Measures a failover pair's real processes, and carries out its commands.

use std::io;
use std::time::Duration;

use standfast_control::Task;

use super::member::{Member, MemberCommand, Termination};
use super::{FailoverPair, WatchRule};
use crate::process::restart::{Health, RestartReason};
use crate::process::supervised::SupervisedProcess;

impl FailoverPair {
    pub fn add_spawned(&mut self, spawned: io::Result<SupervisedProcess>, now: Duration) {
        self.add(spawned, false, now);
    }

    /// `is_outdated` if it is adopted, and runs the binary from before an upgrade.
    pub fn add(&mut self, process: io::Result<SupervisedProcess>, is_outdated: bool, now: Duration) {
        if let Err(error) = &process {
            tracing::error!("cannot start a new {}: {error}", self.role);
        }
        let member = process.map_err(|error| error.to_string()).map(|process| {
            let (pid, role) = (process.pid(), process.role.clone());
            let mut member = Member::new(process, pid, role, now);
            member.is_outdated = is_outdated;
            member
        });
        self.handle_spawn(member, now);
    }

    /// Call it for every process that has exited. `blame` is given the tasks of a member that has crashed.
    pub fn reap(&mut self, pid: u32, now: Duration, blame: impl Fn(&[Task])) {
        let Some(process) = self.processes().find(|process| process.pid() == pid) else { return };
        let (exit, has_progressed) = (process.reap(), process.heartbeat.has_progressed());
        let Some(exited) = self.handle_exit(pid, exit, has_progressed, now) else { return };
        if exited.must_blame {
            blame(&exited.process.tasks());
        }
        if let Some(role) = exited.logged_as {
            tracing::warn!(pid, "the {role} ended: {}", self.last_exit_cause);
        }
    }

    /// Call it every tick. It restarts members that fail their health check, and gives `blame` the tasks of one that
    /// hangs.
    pub fn watch(&mut self, now: Duration, timeout: Duration, timeout_factor: u32, blame: impl Fn(&[Task])) {
        let rules: Vec<_> = self.members.iter().map(|member| self.watch_rule(member)).collect();
        let measure = |(Member { process, .. }, rule): (&mut Member, Option<WatchRule>)| Health {
            stall: rule.and_then(|rule| {
                process.poll_stall(now, rule.must_beat, timeout, timeout_factor * rule.timeout_factor)
            }),
            is_unreachable: process.is_unreachable(),
            has_progressed: process.heartbeat.has_progressed(),
        };
        let health: Vec<_> = self.members.iter_mut().zip(rules).map(measure).collect();
        for command in self.handle_tick(&health, timeout.saturating_mul(timeout_factor), now) {
            self.execute(command, &blame);
        }
    }

    /// Takes the next step of an upgrade, if there is one to take.
    pub fn replace_outdated(&mut self) {
        if let Some(command) = self.poll_upgrade() {
            self.execute(command, |_| {});
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = &SupervisedProcess> {
        self.members.iter().map(|member| &member.process)
    }

    fn execute(&self, (pid, command): (u32, MemberCommand), blame: impl Fn(&[Task])) {
        self.members.iter().filter(|member| member.pid == pid).for_each(|member| member.execute(command, &blame));
    }
}

impl Member {
    /// Ends the process in the way that the reason calls for. Its pair then replaces it.
    pub fn restart(&mut self, reason: RestartReason) {
        if let Some(command) = self.request_restart(reason) {
            self.execute(command, |_| {});
        }
    }

    /// Whether a signal is ending it during a step, without MPS having ended its work first.
    pub fn is_killed_at_work(&self) -> bool {
        self.termination != Some(Termination::Done)
            && !self.process.tasks().is_empty()
            && self.process.is_dying_of_signal()
    }

    fn execute(&self, command: MemberCommand, blame: impl Fn(&[Task])) {
        match command {
            MemberCommand::Blame => blame(&self.process.tasks()),
            MemberCommand::AskToExit => self.process.send(&(), &[]),
            MemberCommand::Kill => self.process.kill(),
        }
    }
}
