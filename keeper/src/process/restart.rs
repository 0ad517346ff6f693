//! Every reason for which the keeper ends an executor or a gateway, so that its standby or a successor takes over.
//!
//! To add a reason, add a variant and its arms below. If it shows in the process itself, add what you measure to
//! [`Health`] and return the reason from [`check`], which runs for every process on every tick. Otherwise call
//! `Member::restart` from wherever you learn of it. The rest of the recovery is the same for every reason.

use std::fmt;

use standfast_control::DeviceName;

use super::watchdog::Stall;

#[derive(Clone, Debug, PartialEq)]
pub enum RestartReason {
    /// The watchdog has found it hung or stopped.
    Stalled(Stall),
    /// A message to it has been lost. Only a client of MPS outlives that.
    Unreachable,
    /// It runs the binary from before an upgrade.
    Upgrade,
    ModelRemoved,
    ModelMoved(DeviceName),
    /// A running process cannot join MPS, leave it, or change its fault domain. The text says which is needed.
    MpsMembership(&'static str),
    /// It has reported this fault, which MPS reports to every client of a server.
    SharedGpuFault(String),
    MpsServerFailed(String),
    MpsDaemonLost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopMethod {
    /// An executor finishes its step and exits. A gateway has no better moment than any other, and is killed.
    Graceful,
    /// A kill, but for an MPS client only after MPS has ended its work on the GPU, which protects the other clients.
    SafeKill,
    Kill,
    /// It is exiting by itself.
    Wait,
}

/// What the keeper measures of a process on each tick.
#[derive(Clone, Copy, Default)]
pub struct Health {
    pub stall: Option<Stall>,
    pub is_unreachable: bool,
    /// It has completed some work since it started.
    pub has_progressed: bool,
}

/// Decides whether a process must be restarted.
pub fn check(health: &Health) -> Option<RestartReason> {
    health.stall.map(RestartReason::Stalled).or(health.is_unreachable.then_some(RestartReason::Unreachable))
}

impl RestartReason {
    pub fn stop_method(&self) -> StopMethod {
        match self {
            Self::Upgrade | Self::ModelRemoved | Self::ModelMoved(_) | Self::MpsMembership(_) => StopMethod::Graceful,
            Self::Stalled(_) | Self::Unreachable => StopMethod::SafeKill,
            Self::MpsServerFailed(_) | Self::MpsDaemonLost => StopMethod::Kill,
            Self::SharedGpuFault(_) => StopMethod::Wait,
        }
    }

    /// A crash counts towards a crash loop, and against the requests that the process was working on.
    pub fn is_crash(&self) -> bool {
        match self {
            Self::Stalled(stall) => !stall.is_stopped,
            Self::Unreachable
            | Self::Upgrade
            | Self::ModelRemoved
            | Self::ModelMoved(_)
            | Self::MpsMembership(_)
            | Self::SharedGpuFault(_)
            | Self::MpsServerFailed(_)
            | Self::MpsDaemonLost => false,
        }
    }
}

/// The cause in the log, and in the status's `recoveries`.
impl fmt::Display for RestartReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stalled(stall) => formatter.write_str(stall.cause()),
            Self::Unreachable => formatter.write_str("could not be reached"),
            Self::Upgrade => formatter.write_str("upgraded"),
            Self::ModelRemoved => formatter.write_str("removed"),
            Self::ModelMoved(device) => write!(formatter, "its model is now on {device}"),
            Self::MpsMembership(change) => formatter.write_str(change),
            Self::SharedGpuFault(error) => formatter.write_str(error),
            Self::MpsServerFailed(error) => write!(formatter, "its MPS server failed: {error}"),
            Self::MpsDaemonLost => formatter.write_str("its MPS daemon ended while there was no keeper"),
        }
    }
}
