//! Tells an attempt of its real migrator and instance, and carries out its commands.

use std::time::Duration;

use anyhow::{Context, Result};
use standfast_control::Report;
use standfast_journal::MigrationStage;

use super::attempt::{Attempt, AttemptEvent, Command, Ending, NewExecutor};
use super::queue::{JobKind, MemoryJob};
use crate::hardware::probe::{MemoryBlock, memory_blocks};
use crate::instances::allocation::DeviceAllocation;
use crate::process::child::{Child, Event};
use crate::process::role::AllocationId;
use crate::supervisor::server::Server;

const REMOVED: &str = "the model has been removed";

pub struct RunningAttempt {
    pub attempt: Attempt,
    /// Its instance's.
    pub index: usize,
    /// Of the memory that it makes.
    pub allocation_id: AllocationId,
    pub migrator: Option<Child>,
    /// The weights of another instance of the same model, if that is on the GPU already.
    pub shared_weights: Option<MemoryBlock>,
}

impl RunningAttempt {
    pub fn advance(
        &mut self,
        server: &mut Server<'_>,
        job: &MemoryJob,
        event: Option<&Event>,
        now: Duration,
    ) -> Result<Option<Ending>> {
        let mut next = self.observe(server, job, event)?;
        while let Some(command) = self.attempt.handle(next, now)? {
            next = match command {
                Command::AskForRoom { lacking, is_urgent } => {
                    let donors = server.ask_for_room(self.attempt.device, lacking, Some(self.index), is_urgent);
                    AttemptEvent::AskedForRoom { lacking, donors }
                }
                Command::Release(donors) => {
                    let released = donors.iter().filter(|&&index| server.release_chunks(index)).count();
                    AttemptEvent::Released { is_complete: released == donors.len() }
                }
                Command::Install(sizes) => {
                    let Some(Event::Report { handles, .. }) = event else {
                        unreachable!("only a report brings memory")
                    };
                    let made = self.shared_weights.take().into_iter().chain(memory_blocks(&sizes, handles)?);
                    self.install(server, job.kind, made)?;
                    AttemptEvent::Installed
                }
                Command::SpawnExecutor => {
                    AttemptEvent::Spawned { has_spawned: server.spawn_executor(self.index, self.allocation_id, now) }
                }
                Command::MarkExecutorReady => {
                    let journal = &server.instances[self.index].memory.as_ref().context(REMOVED)?.journal;
                    journal.advance_migration(
                        self.allocation_id.number,
                        MigrationStage::Filling,
                        MigrationStage::ExecutorReady,
                    );
                    break;
                }
                Command::End(ending) => return Ok(Some(ending)),
            };
        }
        if !self.attempt.needs_migrator() {
            (self.migrator, self.shared_weights) = (None, None);
        }
        Ok(None)
    }

    /// Ends the migrator, and cancels a move that it has not finished. Says whether the instance has moved.
    pub fn end(self, server: &mut Server<'_>, job: &MemoryJob) -> bool {
        let (JobKind::Move(to), Some((_, memory))) = (job.kind, server.find_by_number(job.instance_number)) else {
            return false;
        };
        memory.journal.end_migration();
        drop(self.migrator);
        server.follow_moves();
        if server.instances[self.index].memory.as_mut().and_then(|memory| memory.next.take()).is_some() {
            server.store_instance(self.index);
        }
        server.instances[self.index].device == to
    }

    fn observe<'a>(&self, server: &Server<'_>, job: &MemoryJob, event: Option<&'a Event>) -> Result<AttemptEvent<'a>> {
        let (instance, memory) = server.find_by_number(job.instance_number).context(REMOVED)?;
        let pair = &instance.executors;
        Ok(match (event, &self.migrator) {
            (Some(Event::Exited { pid }), Some(migrator)) if *pid == migrator.pid() => {
                AttemptEvent::MigratorDied(migrator.reap().map(|exit| exit.cause).unwrap_or_default())
            }
            (Some(Event::Report { pid, report, .. }), Some(migrator)) if *pid == migrator.pid() => {
                if let Report::Moved { pause, pages } = report {
                    let pause_ms = pause.as_secs_f64() * 1e3;
                    tracing::info!(
                        model = pair.model,
                        pages,
                        pause_ms,
                        "copied the last KV pages to {}",
                        self.attempt.device
                    );
                }
                AttemptEvent::Report(report)
            }
            _ => {
                let find =
                    |next: &DeviceAllocation| pair.members.iter().find(|member| member.allocation_id() == next.id);
                let new_executor = match memory.next.as_ref().map(find) {
                    None => NewExecutor::Unwanted,
                    Some(None) => NewExecutor::Absent { last_exit_cause: pair.last_exit_cause.clone() },
                    Some(Some(member)) => NewExecutor::Present(member.stage),
                };
                AttemptEvent::Poll {
                    is_settled: !instance.has_stale_executors() && server.has_started(instance),
                    new_executor,
                }
            }
        })
    }

    /// `made` begins with the weights.
    fn install(
        &self,
        server: &mut Server<'_>,
        kind: JobKind,
        mut made: impl Iterator<Item = MemoryBlock>,
    ) -> Result<()> {
        let Self { index, allocation_id, .. } = *self;
        let weights = made.next().context("a migrator has made no memory")?;
        let memory = server.instances[index].memory.as_mut().context(REMOVED)?;
        memory.loaded.facts.tested_gpus.insert(allocation_id.device);
        match (kind, &mut memory.allocation) {
            (JobKind::Move(_), _) => {
                memory.next = Some(DeviceAllocation::new(allocation_id, weights, made));
                server.try_store_instance(index)?;
            }
            (_, None) => server.wake(index, DeviceAllocation::new(allocation_id, weights, made)),
            (_, Some(allocation)) => {
                made.for_each(|chunk| allocation.add_chunk(chunk));
                let pages = memory.pages_in(usize::MAX);
                server.set_extent(index, pages);
            }
        }
        Ok(())
    }
}
