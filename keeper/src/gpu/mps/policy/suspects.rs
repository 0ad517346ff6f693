//! Finds the request behind faults that reach a whole MPS server.
//!
//! The client that the log names may be a bystander, so no request fails for that alone. A request that was in flight
//! at a fault is a suspect until it has got past that point, and is blamed if it is there at another fault. Meanwhile
//! new executors run outside MPS, so that a third fault has only one possible cause.

use standfast_control::{Task, Verdict};

use super::{Command, Snapshot};

/// What one instance's executor was working on, with the instance's index.
pub type Work = (usize, Vec<Task>);

#[derive(Default)]
pub struct Suspects {
    /// With their instances' indices, in the order in which those are to be tried.
    tasks: Vec<(usize, Task)>,
    /// Faults that have found a suspect at work, since there last was no suspect.
    repeats: u32,
}

impl Suspects {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Drops those that have ended, or have got past their fault.
    pub fn drop_cleared(&mut self, snapshot: &Snapshot<'_>) {
        self.tasks.retain(|&(instance, task)| (snapshot.verdict)(instance, task).is_some());
        self.repeats *= u32::from(!self.is_empty());
    }

    /// Returns whom to blame.
    pub fn note_fault(&mut self, in_flight: &[Work], snapshot: &Snapshot<'_>) -> Vec<Command> {
        self.drop_cleared(snapshot);
        let tasks = || in_flight.iter().flat_map(|(instance, tasks)| tasks.iter().map(|&task| (*instance, task)));
        let request = |(instance, task): (usize, Task)| (instance, task.subject, task.request_number);
        let is_repeat = tasks().any(|new| self.tasks.iter().any(|&old| request(old) == request(new)));
        self.repeats += u32::from(is_repeat);
        for new in tasks() {
            match self.tasks.iter_mut().find(|old| request(**old) == request(new)) {
                Some((_, old)) => old.until = old.until.max(new.1.until),
                None => self.tasks.push(new),
            }
        }
        let blame = |(instance, tasks)| Command::Blame { instance, tasks, is_certain: in_flight.len() == 1 };
        in_flight.iter().filter(|_| is_repeat).cloned().map(blame).collect()
    }

    /// The log names a fault's culprit only once the server has been stopped, when the next fault may have happened.
    pub fn note_culprit(&mut self, (culprit, mut tasks): Work, snapshot: &Snapshot<'_>) -> Option<Command> {
        match self.repeats {
            0 => {
                tasks.retain(|&task| (snapshot.verdict)(culprit, task) == Some(Verdict::Clear));
                return Some(Command::Blame { instance: culprit, tasks, is_certain: false });
            }
            1 => self.tasks.sort_by_key(|&(instance, _)| instance != culprit),
            // The log's culprit was wrong, so the oldest suspect stays first.
            _ => {}
        }
        None
    }

    /// The only instance that may work, where executors cannot be kept apart in any other way.
    pub fn instance_to_try_alone(&self, snapshot: &Snapshot<'_>) -> Option<usize> {
        let mut owners = self.tasks.iter().map(|&(instance, _)| instance).filter(|_| self.repeats > 0);
        owners.find(|&instance| !snapshot.instances[instance].is_in_crash_loop)
    }
}
