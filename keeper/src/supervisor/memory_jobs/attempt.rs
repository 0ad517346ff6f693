//! Takes one attempt at a job from step to step, as its migrator reports and its executors start.

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use standfast_control::{DeviceName, Report};

use super::queue::JobKind;
use crate::gpu::self_test::SelfTestTimer;
use crate::instances::kv_resizing::GrowReason;
use crate::process::failover::member::Stage;

const TIME_MAX: Duration = Duration::from_mins(5);

pub struct Attempt {
    kind: JobKind,
    pub device: DeviceName,
    pub step: Step,
    pub self_test: SelfTestTimer,
    deadline: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Allocating,
    /// These instances are giving memory up.
    MakingRoom(Vec<usize>),
    HandingOver {
        has_executor: bool,
    },
    /// Until the old executors have gone, and the new one has its standby.
    Settling,
}

pub enum AttemptEvent<'a> {
    /// From its migrator.
    Report(&'a Report),
    MigratorDied(String),
    /// On any other turn of the loop.
    Poll {
        is_settled: bool,
        new_executor: NewExecutor,
    },

    // The results of commands.
    AskedForRoom {
        lacking: u64,
        donors: Option<Vec<usize>>,
    },
    Released {
        is_complete: bool,
    },
    Installed,
    Spawned {
        has_spawned: bool,
    },
}

/// The executor on a move's destination.
pub enum NewExecutor {
    /// The instance has no memory that awaits a handover.
    Unwanted,
    Absent {
        last_exit_cause: String,
    },
    Present(Stage),
}

#[derive(Debug)]
pub enum Command {
    AskForRoom {
        lacking: u64,
        is_urgent: bool,
    },
    /// Free what these instances have given up.
    Release(Vec<usize>),
    /// Put the migrator's memory, of these sizes, to use.
    Install(Vec<u64>),
    SpawnExecutor,
    /// Let the migrator pause the old executor.
    MarkExecutorReady,
    End(Ending),
}

#[derive(Debug)]
pub enum Ending {
    Done,
    TryAgain(Error),
    Failed(Error),
}

impl Attempt {
    pub fn new(kind: JobKind, device: DeviceName, step: Step, self_test_timeout: Duration, now: Duration) -> Self {
        Self { kind, device, step, self_test: SelfTestTimer::new(self_test_timeout), deadline: now + TIME_MAX }
    }

    pub fn needs_migrator(&self) -> bool {
        matches!(self.step, Step::Allocating | Step::HandingOver { .. })
    }

    /// An error ends the attempt as [`Ending::Failed`].
    pub fn handle(&mut self, event: AttemptEvent<'_>, now: Duration) -> Result<Option<Command>> {
        ensure!(now < self.deadline, "it has taken more than {} minutes", TIME_MAX.as_secs() / 60);
        self.self_test.check(now)?;
        Ok(match event {
            AttemptEvent::Report(report) => self.handle_report(report)?,
            AttemptEvent::MigratorDied(cause) => try_again(format!("its migrator died: {cause}")),
            AttemptEvent::Poll { is_settled, new_executor } => self.poll(is_settled, new_executor),
            AttemptEvent::AskedForRoom { lacking, donors } => {
                self.step = Step::MakingRoom(donors.ok_or_else(|| anyhow!(too_full(self.device, lacking)))?);
                None
            }
            AttemptEvent::Released { is_complete: true } => try_again("there is too little memory".into()),
            AttemptEvent::Released { is_complete: false } => None,
            AttemptEvent::Installed => {
                self.step = match self.kind {
                    JobKind::Move(_) => Step::HandingOver { has_executor: false },
                    // Or the next job would count on the memory that its executors are about to take.
                    JobKind::Wake => Step::Settling,
                    JobKind::Grow(_) => return Ok(Some(Command::End(Ending::Done))),
                };
                None
            }
            AttemptEvent::Spawned { has_spawned } => {
                self.step = Step::HandingOver { has_executor: has_spawned };
                None
            }
        })
    }

    fn handle_report(&mut self, report: &Report) -> Result<Option<Command>> {
        if self.self_test.handle_report(report) {
            return Ok(None);
        }
        Ok(match (report, self.kind) {
            // A prefix cache takes only what is free.
            (&Report::NeedsMemory(lacking), JobKind::Grow(GrowReason::PrefixCache(_))) => {
                bail!(too_full(self.device, lacking))
            }
            (&Report::NeedsMemory(lacking), kind) => {
                Some(Command::AskForRoom { lacking, is_urgent: matches!(kind, JobKind::Wake) })
            }
            (Report::Allocated(sizes), _) if self.step == Step::Allocating => Some(Command::Install(sizes.clone())),
            (Report::Moved { .. }, _) => {
                self.step = Step::Settling;
                None
            }
            (Report::Failed(error), _) => bail!("{error}"),
            (other, _) => bail!("unexpected {other:?}"),
        })
    }

    fn poll(&self, is_settled: bool, new_executor: NewExecutor) -> Option<Command> {
        match (&self.step, new_executor) {
            (Step::MakingRoom(donors), _) => Some(Command::Release(donors.clone())),
            (Step::Settling, _) => is_settled.then_some(Command::End(Ending::Done)),
            (Step::HandingOver { has_executor: true }, NewExecutor::Absent { last_exit_cause }) => {
                try_again(format!("its new executor ended: {last_exit_cause}"))
            }
            (Step::HandingOver { .. }, NewExecutor::Absent { .. }) => Some(Command::SpawnExecutor),
            (Step::HandingOver { .. }, NewExecutor::Present(Stage::Standby)) => Some(Command::MarkExecutorReady),
            _ => None,
        }
    }
}

fn try_again(cause: String) -> Option<Command> {
    Some(Command::End(Ending::TryAgain(anyhow!(cause))))
}

pub fn too_full(device: DeviceName, lacking: u64) -> String {
    format!("{device} is too full: it lacks {} of memory", ByteSize(lacking))
}
