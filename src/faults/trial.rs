//! One fault, in the arrangement that a server has: the offender and a victim in one MPS server, a standby in another.

use std::time::Duration;
use std::{fmt, thread};

use anyhow::Result;
use serde::Serialize;
use standfast_control::GpuInfo;
use standfast_device::cuda::faults::FaultKind;
use standfast_ipc::monotonic_now;
use standfast_keeper::PrivateMps;
use standfast_loadtest::process::{self, Signal};

use super::subject::{Outcome, Subject, SubjectCommand};

/// By then a stalled kernel has begun, and is far from its end.
const MID_KERNEL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub enum Fault {
    Raised(FaultKind),
    KillInMidKernel,
    ServerDeath,
}

impl Fault {
    pub fn all() -> impl Iterator<Item = Self> {
        FaultKind::all().map(Self::Raised).chain([Self::KillInMidKernel, Self::ServerDeath])
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(fault_kind) => fault_kind.fmt(formatter),
            Self::KillInMidKernel => formatter.write_str("SIGKILL in mid-kernel"),
            Self::ServerDeath => formatter.write_str("MPS server death"),
        }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub fault: String,
    /// Whether the driver had agreed to isolate the offender.
    pub opted_in: bool,
    pub offender_error: Option<String>,
    pub victim_error: Option<String>,
    /// `None` if they cannot be read here.
    pub xids: Option<Vec<u64>>,
    /// Those who can no longer use the GPU.
    pub died: Vec<&'static str>,
    pub offender_noticed_ms: Option<f64>,
    pub victim_noticed_ms: Option<f64>,
    pub victim_longest_step_ms: f64,
    pub dealt_with_by: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// The driver contained it, and the victim went on.
    Isolation,
    /// A client died, and the standby could have taken over.
    Recovery,
    /// Nobody died.
    NotNeeded,
    Neither,
}

pub fn run(fault: Fault, gpu: &GpuInfo, opts_in: bool, watch: Duration) -> Result<Finding> {
    let (mut standby, mut victim, mut offender) = (None, None, None);
    // After the clients' places, so that on an error MPS ends their work before they are killed.
    let (home, refuge) = (PrivateMps::start(gpu)?, PrivateMps::start(gpu)?);
    let standby: &Subject = standby.insert(Subject::start(&SubjectCommand::StandBy, &refuge.environment)?);
    refuge.server_of(standby.pid())?;
    let fault_kind = match fault {
        Fault::Raised(fault_kind) => Some(fault_kind),
        Fault::KillInMidKernel => Some(FaultKind::Stall),
        Fault::ServerDeath => None,
    };
    if let Some(fault_kind) = fault_kind {
        home.server_of(
            offender.insert(Subject::start(&SubjectCommand::Offend { fault_kind, opts_in }, &home.environment)?).pid(),
        )?;
    }
    let victim: &Subject = victim.insert(Subject::start(&SubjectCommand::Work, &home.environment)?);
    let server = home.server_of(victim.pid())?;

    let injected = inject(fault, offender.as_mut(), server)?;
    if let Some(offender) = offender.as_mut() {
        // As the keeper does with an executor that has ended. After a fatal fault there is nothing left to end.
        let _ = home.end(offender.pid());
        offender.kill();
    }
    victim.is_over_within(watch)?;
    let [harm, takeover] = [victim, standby].map(|subject| {
        subject.go();
        subject.outcome()
    });
    let opted_in = offender.as_ref().is_some_and(|offender| offender.is_isolated);
    Ok(judge(fault, opted_in, injected, harm, &takeover))
}

fn inject(fault: Fault, offender: Option<&mut Subject>, server: u32) -> Result<Outcome> {
    let began_now = || Outcome { began: monotonic_now(), ..Outcome::default() };
    let Some(offender) = offender else {
        let injected = began_now();
        return process::signal(server, Signal::KILL).map(|()| injected);
    };
    let sent = monotonic_now();
    offender.go();
    if let Fault::KillInMidKernel = fault {
        thread::sleep(MID_KERNEL);
        let injected = began_now();
        offender.kill();
        return Ok(injected);
    }
    let injected = offender.outcome();
    // One that died or hangs could not say when it began.
    Ok(Outcome { began: injected.began.max(sent), ..injected })
}

fn judge(fault: Fault, opted_in: bool, injected: Outcome, harm: Outcome, takeover: &Outcome) -> Finding {
    let deaths = [
        ("offender", injected.error.is_some() || matches!(fault, Fault::KillInMidKernel)),
        ("victim", harm.error.is_some()),
        ("standby", takeover.error.is_some()),
    ];
    let died: Vec<_> = deaths.into_iter().filter_map(|(who, died)| died.then_some(who)).collect();
    let went_unnoticed = injected.error.is_none()
        && matches!(fault, Fault::Raised(fault_kind) if !matches!(fault_kind, FaultKind::Stall));
    let dealt_with_by = if went_unnoticed || injected.is_corrupt || harm.is_corrupt || takeover.error.is_some() {
        Remedy::Neither
    } else if died.is_empty() {
        Remedy::NotNeeded
    } else if injected.is_contained && harm.error.is_none() {
        Remedy::Isolation
    } else {
        Remedy::Recovery
    };
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
    let noticed = |by: &Outcome| by.error.as_ref().map(|_| milliseconds(by.ended.saturating_sub(injected.began)));
    Finding {
        fault: fault.to_string(),
        opted_in,
        xids: None,
        died,
        offender_noticed_ms: noticed(&injected),
        victim_noticed_ms: noticed(&harm),
        victim_longest_step_ms: milliseconds(harm.longest_step),
        dealt_with_by,
        offender_error: injected.error,
        victim_error: harm.error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn isolation_gets_the_credit_only_if_nobody_else_was_harmed() {
        let fine = Outcome::default;
        let dead = || Outcome { error: Some(String::new()), ..fine() };
        let contained = || Outcome { is_contained: true, ..dead() };
        let corrupt = || Outcome { is_corrupt: true, ..dead() };
        for (injected, harm, takeover, expected) in [
            (contained(), fine(), fine(), Remedy::Isolation),
            (contained(), dead(), fine(), Remedy::Recovery),
            (dead(), fine(), fine(), Remedy::Recovery),
            (fine(), fine(), fine(), Remedy::Neither),
            (contained(), fine(), dead(), Remedy::Neither),
            (dead(), corrupt(), fine(), Remedy::Neither),
            (corrupt(), fine(), fine(), Remedy::Neither),
        ] {
            assert_eq!(judge(Fault::Raised(FaultKind::Trap), true, injected, harm, &takeover).dealt_with_by, expected);
        }
        assert_eq!(
            judge(Fault::Raised(FaultKind::Stall), true, fine(), fine(), &fine()).dealt_with_by,
            Remedy::NotNeeded
        );
    }
}
