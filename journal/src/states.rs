//! Each request's slots of recurrent state.
//!
//! A step reads the *current* one, and writes others. Its commit makes one of those current, so it can be repeated.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Journal, PrefixHash, Progress, SlotRef, Writer};

impl Journal {
    /// A state slot's entries, each with its index. The slots follow the longest page table.
    pub(crate) fn state_entries(&self, slot: usize, state: usize) -> impl Iterator<Item = (usize, &AtomicU64)> {
        let count = self.dims().paging.state_pages;
        let first = self.dims().table_entries() + state * count;
        (first..).zip(&self.page_table(slot)[first..][..count])
    }
}

impl Writer<'_> {
    /// Gives pages to a state slot that the last commit shows as empty. Unless they are a snapshot from the prefix
    /// cache, they are about to be written.
    pub fn append_state(&mut self, slot_ref: SlotRef, state: usize, pages: &[u32], is_snapshot: bool) {
        let journal = self.journal;
        for ((index, entry), &page) in journal.state_entries(slot_ref.slot, state).zip(pages) {
            if !is_snapshot {
                self.unpublish(page);
            }
            self.enter(slot_ref, index, entry, page);
        }
    }

    /// The pages of the current state, if their records agree. `full` has the prefix of each full run.
    pub fn recover_state(&self, slot_ref: SlotRef, progress: Progress, full: &[PrefixHash]) -> Option<Vec<u32>> {
        let dims = self.journal.dims();
        let prefix = full.last().filter(|_| progress.cached.is_multiple_of(dims.page_tokens));
        let recover = |(part, (index, entry)): (usize, (usize, &AtomicU64))| {
            let expected = prefix.map(|prefix| prefix.of_state(part));
            self.recover_page(slot_ref, index, entry.load(Relaxed) as u32, expected)
        };
        self.journal.state_entries(slot_ref.slot, progress.states.current()?).enumerate().map(recover).collect()
    }
}
