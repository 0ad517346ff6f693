//! Each slot's crash count. The keeper raises it, and the executor acts on it.

use std::sync::atomic::Ordering::Acquire;

use standfast_control::{Blame, Task, Verdict};

use crate::{Journal, Progress};

const CRASHES_SHIFT: u32 = 32;
const WAS_ALONE: u64 = 1 << 48;

impl Journal {
    /// Describes the work of computing a slot's positions up to `end`.
    pub fn task(&self, slot: usize, progress: Progress, end: usize) -> Task {
        let reached = self.reached(slot, progress);
        let until = (end as u64).max(reached + 1);
        Task { subject: slot as u64, request_number: self.request_number(slot).0, reached, until, thread: 0 }
    }

    /// Counts a crash against the tasks that its executor was working on.
    pub fn blame(&self, tasks: &[Task]) {
        self.blame_with(tasks, tasks.len() == 1);
    }

    /// For a crash that work outside this journal may have caused.
    pub fn blame_with(&self, tasks: &[Task], was_alone: bool) {
        for &task in tasks.iter().filter(|task| task.subject < self.dims().slots as u64) {
            let slot = task.subject as usize;
            let Blame { request_number, until, crashes, was_alone } = self.blame_of(slot).after_crash(task, was_alone);
            let word =
                u64::from(until as u32) | u64::from(crashes) << CRASHES_SHIFT | (u64::from(was_alone) * WAS_ALONE);
            // The request number comes last, so that a request never inherits the count of the one before it.
            self.set(&self.slot(slot).blame, word);
            self.set(&self.slot(slot).blamed_request_number, request_number);
        }
    }

    pub fn verdict(&self, slot: usize, progress: Progress) -> Verdict {
        self.blame_of(slot).standing(self.request_number(slot).0, self.reached(slot, progress)).verdict()
    }

    /// Whether any crash has been counted against the slot's request, however far it has come since.
    pub fn was_blamed(&self, slot: usize) -> bool {
        self.blame_of(slot).standing(self.request_number(slot).0, 0).crashes > 0
    }

    fn blame_of(&self, slot: usize) -> Blame {
        let (request_number, word) =
            (self.slot(slot).blamed_request_number.load(Acquire), self.slot(slot).blame.load(Acquire));
        let (until, crashes) = ((word as u32).into(), (word >> CRASHES_SHIFT) as u16);
        Blame { request_number, until, crashes, was_alone: word & WAS_ALONE != 0 }
    }

    /// The positions that have been computed at least once. Losing its pages does not lower this for a request that is
    /// decoding.
    fn reached(&self, slot: usize, progress: Progress) -> u64 {
        match progress.generated {
            0 => progress.cached as u64,
            generated => (self.prompt_len(slot) + generated - 1) as u64,
        }
    }
}
