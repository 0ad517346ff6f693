//! Decides which job is next, which is tried again, and how long an instance waits after one that has failed.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use standfast_control::DeviceName;

use super::attempt::Ending;
use crate::instances::kv_resizing::GrowReason;
use crate::instances::retry::WakeFailure;

/// Migrators for one job. Another follows one that was killed, or that lacked memory which has since been given back.
const ATTEMPTS_MAX: u32 = 4;
/// After a job has failed, its instance asks for nothing for this long.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const GROW_RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct JobQueue(VecDeque<MemoryJob>);

pub struct MemoryJob {
    pub instance_number: u64,
    /// The model's other instances, which follow once this one has moved.
    pub followers: Vec<u64>,
    pub kind: JobKind,
    pub attempts: u32,
    answer: Option<Sender<Result<()>>>,
}

#[derive(Clone, Copy)]
pub enum JobKind {
    Move(DeviceName),
    Wake,
    Grow(GrowReason),
}

impl JobQueue {
    pub fn add(&mut self, instance_number: u64, kind: JobKind) {
        let job = MemoryJob { instance_number, followers: Vec::new(), kind, attempts: 0, answer: None };
        // Requests are waiting for a wake-up.
        if let JobKind::Wake = kind { self.0.push_front(job) } else { self.0.push_back(job) }
    }

    pub fn add_move(&mut self, mut followers: Vec<u64>, to: DeviceName, answer: Sender<Result<()>>) {
        let instance_number = followers.pop().unwrap_or_default();
        self.0.push_back(MemoryJob {
            instance_number,
            followers,
            kind: JobKind::Move(to),
            attempts: 0,
            answer: Some(answer),
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = &MemoryJob> {
        self.0.iter()
    }

    /// The job to attempt now. A retry waits until the executor of the last attempt has let go of that one's memory.
    pub fn poll_job(&mut self, has_stale_executors: impl Fn(u64) -> bool) -> Option<MemoryJob> {
        let job = self.0.pop_front_if(|job| job.attempts == 0 || !has_stale_executors(job.instance_number))?;
        Some(MemoryJob { attempts: job.attempts + 1, ..job })
    }

    /// Returns the job with its outcome, unless it is tried again. No later error undoes a move.
    pub fn handle_ending(
        &mut self,
        job: MemoryJob,
        ending: Ending,
        has_moved: bool,
    ) -> Option<(MemoryJob, Result<()>)> {
        match ending {
            Ending::TryAgain(_) if job.attempts < ATTEMPTS_MAX => {
                self.0.push_front(job);
                None
            }
            Ending::TryAgain(error) | Ending::Failed(error) if !has_moved => Some((job, Err(error))),
            _ => Some((job, Ok(()))),
        }
    }

    /// Goes on to the job's next follower, or else returns where to send its outcome.
    pub fn conclude(&mut self, mut job: MemoryJob, has_succeeded: bool) -> Option<Sender<Result<()>>> {
        let Some(instance_number) = job.followers.pop().filter(|_| has_succeeded) else { return job.answer };
        self.0.push_front(MemoryJob { instance_number, attempts: 0, ..job });
        None
    }
}

impl JobKind {
    /// Returns how long the instance is to ask for no memory.
    ///
    /// Requests wait for a model that lacks room, but not for one whose GPU has failed the self-test. That one stays
    /// failed until it has woken, or has been given another GPU.
    pub fn note_outcome(
        self,
        error: Option<&str>,
        in_self_test: bool,
        wake_failure: &mut Option<WakeFailure>,
        now: Duration,
    ) -> Duration {
        match (self, error) {
            (Self::Wake, Some(error)) if in_self_test || wake_failure.is_some() => {
                let failure = wake_failure.get_or_insert_default();
                failure.error = error.into();
                failure.retry.postpone(now)
            }
            (Self::Grow(_), Some(_)) => GROW_RETRY_PAUSE,
            (_, Some(_)) => RETRY_PAUSE,
            (Self::Grow(_), None) => Duration::ZERO,
            (Self::Wake | Self::Move(_), None) => {
                *wake_failure = None;
                Duration::ZERO
            }
        }
    }
}
