//! Whatever needs new memory on a GPU while the server runs: a move, a wake-up, or a larger KV pool.
//!
//! Each is done by a *migrator*, one at a time, so that no two count on the same free memory. The loop never waits for
//! one.
//!
//! `queue.rs`, `plan.rs` and `attempt.rs` make the decisions, without I/O or a clock. `start.rs` and `driver.rs` connect
//! them to the real instances and migrators.

mod attempt;
mod driver;
mod plan;
mod queue;
mod start;
#[cfg(test)]
mod tests;

use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use standfast_control::{DeviceName, Migration};
use standfast_journal::MigrationStage;

pub use self::attempt::too_full;
use self::attempt::{Ending, Step};
use self::driver::RunningAttempt;
pub use self::queue::JobKind;
use self::queue::{JobQueue, MemoryJob};
use super::placement::GpuPlacement;
use super::server::Server;
use crate::instances::ModelInstance;
use crate::process::child::{Child, Event};

#[derive(Default)]
pub struct MemoryJobs {
    queue: JobQueue,
    current: Option<(MemoryJob, RunningAttempt)>,
}

impl MemoryJobs {
    pub fn add(&mut self, instance_number: u64, kind: JobKind) {
        self.queue.add(instance_number, kind);
    }

    /// Starts to move a model's instances, one after another.
    pub fn add_move(&mut self, instance_numbers: Vec<u64>, to: DeviceName, answer: Sender<Result<()>>) {
        self.queue.add_move(instance_numbers, to, answer);
    }

    pub fn has_job_for(&self, instance_number: u64) -> bool {
        let current = self.current.iter().map(|(job, _)| job);
        self.queue.iter().chain(current).any(|job| job.instance_number == instance_number)
    }

    pub fn are_done(&self) -> bool {
        self.queue.iter().next().is_none() && self.current.is_none()
    }

    /// Call it every turn, and with every event.
    pub fn run(&mut self, server: &mut Server<'_>, placement: &mut GpuPlacement, event: Option<&Event>, now: Duration) {
        if let Some((job, mut running)) = self.current.take() {
            let Some(ending) =
                running.advance(server, &job, event, now).unwrap_or_else(|error| Some(Ending::Failed(error)))
            else {
                return self.current = Some((job, running));
            };
            let in_self_test = running.attempt.self_test.is_running();
            let has_moved = running.end(server, &job);
            if let Some((job, outcome)) = self.queue.handle_ending(job, ending, has_moved) {
                self.conclude(server, job, outcome, in_self_test, now);
            }
        }
        while self.current.is_none()
            && let Some(job) = self.queue.poll_job(|number| has_stale_executors(server, number))
        {
            match start::begin(server, placement, &job, now) {
                Ok(Some(running)) => self.current = Some((job, running)),
                outcome => self.conclude(server, job, outcome.map(drop), false, now),
            }
        }
    }

    pub fn migration(&self, server: &Server<'_>) -> Option<Migration> {
        let (MemoryJob { kind: JobKind::Move(to), .. }, running) = self.current.as_ref()? else {
            return None;
        };
        let ModelInstance { memory, executors, .. } = &server.instances[running.index];
        let stage = match (&running.attempt.step, memory.as_ref()?.journal.migration_state().stage) {
            (Step::MakingRoom(_), _) => "making room",
            (Step::Allocating, _) => "copying weights",
            (Step::HandingOver { .. }, MigrationStage::Filling) => "starting an executor",
            (Step::HandingOver { .. }, MigrationStage::PauseRequested) => "ending a step",
            (Step::HandingOver { .. }, MigrationStage::Paused) => "copying the tail",
            (Step::HandingOver { .. }, _) => "copying pages",
            (Step::Settling, _) => "taking over",
        };
        let executor = executors.members.iter().find(|member| member.allocation_id().device == *to);
        Some(Migration {
            model: executors.model.clone()?,
            tenant: executors.tenant.clone(),
            to: *to,
            stage: stage.into(),
            mover_pid: running.migrator.as_ref().map(Child::pid),
            executor_pid: executor.map(|member| member.process.pid()),
        })
    }

    fn conclude(
        &mut self,
        server: &mut Server<'_>,
        job: MemoryJob,
        outcome: Result<()>,
        in_self_test: bool,
        now: Duration,
    ) {
        if let Some(instance) =
            server.instances.iter_mut().find(|instance| instance.identity.number == job.instance_number)
        {
            let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
            let pause = job.kind.note_outcome(error.as_deref(), in_self_test, &mut instance.wake_failure, now);
            instance.stats.may_ask_at = now + pause;
            let model = &instance.executors.model;
            match (job.kind, error) {
                (JobKind::Grow(_), Some(error)) => tracing::debug!(model, "its KV pool cannot grow: {error}"),
                (JobKind::Wake, Some(error)) if instance.wake_failure.is_some() => {
                    tracing::error!(model, "it cannot wake: {error}; the next attempt is in {pause:?}");
                }
                (JobKind::Wake, Some(error)) => tracing::warn!(model, "cannot wake the parked model yet: {error}"),
                _ => {}
            }
        }
        if let Some(answer) = self.queue.conclude(job, outcome.is_ok()) {
            let _ = answer.send(outcome);
        }
    }
}

fn has_stale_executors(server: &Server<'_>, instance_number: u64) -> bool {
    server.find_by_number(instance_number).is_some_and(|(instance, _)| instance.has_stale_executors())
}
