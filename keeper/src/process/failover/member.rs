//! One process of a failover pair.

use std::time::Duration;

use crate::process::restart::{Health, RestartReason, StopMethod};
use crate::process::role::{AllocationId, ChildRole};
use crate::process::supervised::SupervisedProcess;

/// After a crash loop, a process that has had no work counts as stable once it has lasted this long.
const STABLE_AFTER: Duration = Duration::from_secs(2);

/// `P` is the handle on the real process. No decision looks at it, so tests use `()`.
pub struct Member<P = SupervisedProcess> {
    pub process: P,
    pub pid: u32,
    role: ChildRole,
    pub stage: Stage,
    pub stage_since: Duration,
    /// It runs the binary from before an upgrade.
    pub is_outdated: bool,
    /// For a gateway: it has heard from this keeper that start-up is over.
    pub is_serving: bool,
    pub mps_server: Option<u32>,
    pub termination: Option<Termination>,
    /// Its requests have already been blamed, for a fault that it has reported.
    pub is_blamed: bool,
    /// Why the keeper has asked for its restart. It is still watched, since it may hang on its way out.
    pub stop_reason: Option<RestartReason>,
    /// The health check that it has failed.
    pub(super) failed_check: Option<RestartReason>,
    /// The error that it has reported before exiting.
    pub(super) error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    Standby,
    Active,
    /// It was active and is dead, but has not finished exiting.
    Succeeded,
}

/// How far MPS has come with ending a client's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Termination {
    Wanted,
    /// At this reading of its GPU's `AwakeClock`.
    Requested(Duration),
    Done,
}

/// What to do to a member's process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberCommand {
    /// Count a crash against the requests that it is working on.
    Blame,
    AskToExit,
    Kill,
}

impl<P> Member<P> {
    pub fn new(process: P, pid: u32, role: ChildRole, now: Duration) -> Self {
        Self {
            process,
            pid,
            role,
            stage: Stage::Starting,
            stage_since: now,
            is_outdated: false,
            is_serving: false,
            mps_server: None,
            termination: None,
            is_blamed: false,
            stop_reason: None,
            failed_check: None,
            error: None,
        }
    }

    /// Its fault domain, if it was started as a client of MPS.
    pub fn domain(&self) -> Option<usize> {
        if let ChildRole::Executor { domain, pipes: Some(_), .. } = self.role { Some(domain) } else { None }
    }

    pub fn allocation_id(&self) -> AllocationId {
        match self.role {
            ChildRole::Executor { allocation_id, .. } => allocation_id,
            _ => AllocationId::default(),
        }
    }

    /// The first reason given is the one that is reported.
    pub(super) fn request_restart(&mut self, reason: RestartReason) -> Option<MemberCommand> {
        let method = reason.stop_method();
        self.stop_reason.get_or_insert(reason);
        self.stop(method)
    }

    /// The blame comes before the kill, so that the successor knows of it from the start.
    pub(super) fn fail_check(&mut self, reason: RestartReason) -> [Option<MemberCommand>; 2] {
        let commands = [reason.is_crash().then_some(MemberCommand::Blame), self.stop(reason.stop_method())];
        self.failed_check = Some(reason);
        commands
    }

    pub(super) fn is_stable(&self, health: &Health, now: Duration) -> bool {
        health.has_progressed || now - self.stage_since >= STABLE_AFTER
    }

    fn stop(&mut self, method: StopMethod) -> Option<MemberCommand> {
        match method {
            StopMethod::Graceful if matches!(self.role, ChildRole::Executor { .. }) => Some(MemberCommand::AskToExit),
            StopMethod::SafeKill if self.domain().is_some() => {
                // Its GPU asks MPS, and then kills it.
                self.termination = Some(Termination::Wanted);
                None
            }
            StopMethod::Graceful | StopMethod::SafeKill | StopMethod::Kill => Some(MemberCommand::Kill),
            StopMethod::Wait => None,
        }
    }
}
