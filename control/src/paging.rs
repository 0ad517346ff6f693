//! Which KV pages a sequence needs.
//!
//! A *run* is the positions that one page holds. For each run, a page table has an entry for each group of layers:
//! first the groups that attend to everything, then those with a sliding window.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paging {
    pub full_groups: usize,
    pub window_groups: usize,
    /// The longest window reaches into so many runs before a query's own.
    pub window_runs: usize,
    /// In one slot of recurrent state. Zero if the model has none.
    pub state_pages: usize,
}

impl Paging {
    /// One page for each run, and nothing else.
    pub const PLAIN: Self = Self { full_groups: 1, window_groups: 0, window_runs: 0, state_pages: 0 };

    /// From each group's window, in positions.
    pub fn new(windows: &[Option<usize>], page_tokens: usize, state_pages: usize) -> Self {
        let full_groups = windows.iter().take_while(|window| window.is_none()).count();
        let reach = |window: &Option<usize>| window.expect("full groups come first").saturating_sub(1);
        let window_runs = windows[full_groups..].iter().map(reach).max().unwrap_or(0).div_ceil(page_tokens);
        Self { full_groups, window_groups: windows.len() - full_groups, window_runs, state_pages }
    }

    pub fn groups(self) -> usize {
        self.full_groups + self.window_groups
    }

    /// The first run that the windows need, once a sequence has filled `full_runs`.
    pub fn window_start(self, full_runs: usize) -> usize {
        full_runs.saturating_sub(self.window_runs)
    }

    /// Those of a table's `entries` that such a sequence still holds. The others mean nothing.
    pub fn held(self, entries: Range<usize>, full_runs: usize) -> impl Iterator<Item = usize> {
        let whole_from = self.window_start(full_runs) * self.groups();
        entries.filter(move |&entry| {
            self.window_groups == 0 || entry >= whole_from || entry % self.groups() < self.full_groups
        })
    }

    /// The most pages that a sequence of so many `runs` needs at once, if a step computes at most `chunk_runs`. A step
    /// reads one slot of state, and writes another.
    pub fn pages_max(self, runs: usize, chunk_runs: usize) -> usize {
        let window_runs = runs.min(self.window_runs + 1 + chunk_runs);
        self.full_groups * runs + self.window_groups * window_runs + 2 * self.state_pages
    }
}

impl Default for Paging {
    fn default() -> Self {
        Self::PLAIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_holds_every_position_that_its_next_query_sees_and_at_most_one_more_run() {
        for window in 1..14 {
            let paging = Paging::new(&[None, Some(1), Some(window)], 4, 0);
            for position in 0..40_usize {
                let held: Vec<_> = paging.held(0..33, position / 4).collect();
                let first_held = held.iter().find(|&entry| entry % 3 == 2).unwrap() / 3;
                let first_seen = (position + 1).saturating_sub(window) / 4;
                assert!(first_held == first_seen || first_held + 1 == first_seen);
                assert_eq!(held.len(), 11 + 2 * (11 - first_held));
            }
        }
    }
}
