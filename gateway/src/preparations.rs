//! The requests that have been read but are not yet in a journal.
//!
//! One that is encoded for a lane can run only there. So a lane that is leaving is shut only after all requests that
//! began before it left.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Preparations(Mutex<State>);

#[derive(Default)]
struct State {
    next: u64,
    open: BTreeSet<u64>,
    /// For each lane that is leaving, the first request that cannot have chosen it.
    leaving: HashMap<u64, u64>,
}

/// Drop it once the request is admitted or refused.
pub struct Preparation<'a>(&'a Preparations, u64);

impl Preparations {
    /// Call it before the request's lane is chosen.
    pub fn begin(&self) -> Preparation<'_> {
        let mut state = self.state();
        let number = state.next;
        state.next += 1;
        state.open.insert(number);
        Preparation(self, number)
    }

    /// Those of the `leaving` lanes that no request can still come to.
    pub fn unneeded(&self, leaving: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut state = self.state();
        state.leaving = leaving.map(|lane| (lane, *state.leaving.get(&lane).unwrap_or(&state.next))).collect();
        let oldest = state.open.first().copied().unwrap_or(u64::MAX);
        state.leaving.iter().filter(|&(_, &first_later)| oldest >= first_later).map(|(&lane, _)| lane).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Preparation<'_> {
    fn drop(&mut self) {
        self.0.state().open.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_waits_for_the_requests_from_before_it_left_and_for_no_later_one() {
        let preparations = Preparations::default();
        let unneeded = |leaving: &[u64]| preparations.unneeded(leaving.iter().copied());
        let early = preparations.begin();
        assert!(unneeded(&[7]).is_empty());
        let late = preparations.begin();
        assert!(unneeded(&[7, 8]).is_empty());
        drop(early);
        assert_eq!(unneeded(&[7, 8]), [7]);
        drop(late);
        assert_eq!(unneeded(&[8]), [8]);
    }
}
