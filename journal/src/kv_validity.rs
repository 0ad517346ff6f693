//! Which KV pages an executor may rely on.
//!
//! A GPU can go on with a dead executor's last step. The pages which that step may write are in *quarantine* until the
//! keeper knows that it has ended. That step may also go wild, so what the pages hold is compared with their
//! *checksums*. Once they are known to be damaged, the whole KV cache is *invalidated*, and every sequence prefills
//! again.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Journal, Writer};

impl Journal {
    /// For the keeper: no executor from before this takeover has any work left on the device.
    pub fn declare_ended_before(&self, takeover: u64) -> bool {
        self.header().ended_before.fetch_max(takeover, Release) < takeover
    }

    /// For the keeper, after a fault: the executor compares each page with its checksum before it next relies on it.
    /// A successor does so unasked.
    pub fn request_kv_check(&self) {
        self.header().kv_checks_requested.fetch_add(1, Release);
    }

    /// Says that the pages' contents are lost. It raises a counter, so that several processes may call it.
    pub fn invalidate_kv(&self) {
        self.header().kv_invalidations.fetch_add(1, Release);
    }

    /// For the GPU's driver to raise. It invalidates the KV cache, even if the offender dies before it can tell anyone.
    pub fn wild_access_witness(&self) -> &AtomicU32 {
        &self.header().wild_access
    }
}

impl Writer<'_> {
    pub fn predecessors_have_ended(&self) -> bool {
        self.takeover <= self.journal.header().ended_before.load(Acquire).max(1)
    }

    /// Adds the pages that the last step may be writing, and returns all that are in quarantine. Call it before the
    /// first commit, which may take pages out of their tables.
    pub fn quarantine_exposed_pages(&mut self) -> Vec<u32> {
        let (journal, records) = (self.journal, self.journal.page_records());
        for slot in 0..journal.dims().slots {
            let progress = journal.progress(slot).unwrap_or_default();
            let unfilled = journal.pages_of(slot, progress, progress.cached / journal.dims().page_tokens..usize::MAX);
            let spares = progress.states.spares().flat_map(|state| journal.state_entries(slot, state));
            let exposed = unfilled.chain(spares.map(|(_, entry)| entry.load(Relaxed) as u32));
            for record in exposed.filter_map(|page| records.get(page as usize)) {
                journal.set(&record.quarantined_by, self.takeover);
            }
        }
        let ended_before = journal.header().ended_before.load(Acquire);
        (0..)
            .zip(records)
            .filter(|(_, record)| record.quarantined_by.load(Relaxed) > ended_before)
            .map(|(page, _)| page)
            .collect()
    }

    /// Runs `write`, which writes to pages that are in no table yet. Should this process die meanwhile, its
    /// successor finds them in quarantine.
    pub fn while_writing<E>(&mut self, pages: &[u32], write: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        pages.iter().for_each(|&page| self.unpublish(page));
        let mark = |takeover| {
            let records = pages.iter().map(|&page| &self.journal.page_records()[page as usize]);
            records.for_each(|record| self.journal.set(&record.quarantined_by, takeover));
        };
        mark(self.takeover + 1);
        write().map(|()| mark(0))
    }

    pub fn kv_checks_requested(&self) -> u64 {
        self.journal.header().kv_checks_requested.load(Acquire)
    }

    /// The checksum of a page's first `positions`. It is known wherever a commit has left a sequence, and for a full
    /// page.
    pub fn checksum(&self, page: u32, positions: usize) -> u64 {
        positions.checked_sub(1).map_or(0, |last| self.journal.checksum_cells(page)[last].load(Relaxed))
    }

    /// Adds the `checksum` of positions beyond the committed ones, where nobody reads yet, to that of those before.
    pub fn extend_checksum(&mut self, page: u32, positions: Range<usize>, checksum: u64) {
        let sum = self.checksum(page, positions.start).wrapping_add(checksum);
        self.journal.set(&self.journal.checksum_cells(page)[positions.end - 1], sum);
    }

    /// A page differs from its checksum. Whatever wrote to it may still be running.
    pub fn note_damage(&mut self) {
        self.journal.header().wild_access.store(1, Release);
        self.journal.written();
    }

    /// A kernel may go on after its wild access, and after its process's death. It may write to any page.
    pub fn may_be_overwritten(&self) -> bool {
        self.journal.header().wild_access.load(Acquire) != 0 && !self.predecessors_have_ended()
    }

    /// The count to pass to [`Self::ack_invalidations`], if the KV cache has been invalidated since that was last
    /// called.
    pub fn pending_invalidations(&self) -> Option<u64> {
        let header = self.journal.header();
        // In this order, so that a death between the two loses nothing.
        if header.wild_access.load(Acquire) != 0 {
            self.journal.invalidate_kv();
            if self.predecessors_have_ended() {
                header.wild_access.store(0, Release);
            }
        }
        Some(header.kv_invalidations.load(Acquire))
            .filter(|&invalidations| invalidations != header.kv_invalidations_acked.load(Relaxed))
    }

    /// Call it once a commit has emptied every page table. It empties the prefix cache.
    pub fn ack_invalidations(&mut self, invalidations: u64) {
        (0..self.journal.dims().pages as u32).for_each(|page| self.unpublish(page));
        self.journal.set(&self.journal.header().kv_invalidations_acked, invalidations);
    }
}
