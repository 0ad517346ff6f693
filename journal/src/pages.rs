//! Page tables, and the records that say what each KV page holds.
//!
//! A page has a [`PrefixHash`] from the commit that fills it until just before it is written again. Meanwhile nobody
//! writes it, and any number of requests may read it.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use sha2::{Digest, Sha256};

use crate::records::PageRecord;
use crate::{Journal, Progress, Request, SlotRef, Writer};

/// Names a tenant's tokens, up to the end of a page. It is a cryptographic hash, because a tenant that could forge
/// another's would read that one's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrefixHash([u64; 2]);

impl PrefixHash {
    const NONE: Self = Self([0; 2]);

    /// Before a request's first token.
    pub fn empty(Request { tenant, cache_salt, .. }: &Request) -> Self {
        let hasher = Sha256::new_with_prefix(b"scope").chain_update(tenant.len().to_le_bytes());
        Self::of(hasher.chain_update(tenant).chain_update(cache_salt))
    }

    pub fn then(self, page: &[u32]) -> Self {
        let hasher = Sha256::new_with_prefix(b"page").chain_update(bytemuck::bytes_of(&self.0));
        Self::of(hasher.chain_update(bytemuck::cast_slice(page)))
    }

    /// Names one group's page of the run that ends here.
    pub fn of_group(self, group: usize) -> Self {
        Self([self.0[0], self.0[1] ^ group as u64])
    }

    /// Names one page of the recurrent state after these tokens.
    pub fn of_state(self, part: usize) -> Self {
        Self([self.0[0], self.0[1] ^ !(part as u64)])
    }

    fn of(hasher: Sha256) -> Self {
        Self(bytemuck::pod_read_unaligned(&hasher.finalize()[..size_of::<Self>()]))
    }
}

impl PageRecord {
    /// One that is damaged, or half written, is nobody's.
    pub(crate) fn prefix(&self) -> Option<PrefixHash> {
        Some(PrefixHash(self.prefix.each_ref().map(|word| word.load(Acquire))))
            .filter(|&prefix| prefix != PrefixHash::NONE)
    }
}

impl Journal {
    /// The pages that a request holds for these runs, as far as its table goes.
    pub(crate) fn pages_of(&self, slot: usize, progress: Progress, runs: Range<usize>) -> impl Iterator<Item = u32> {
        let (dims, table) = (self.dims(), self.page_table(slot));
        let entry = |run: usize| run.saturating_mul(dims.paging.groups()).min(progress.pages).min(dims.table_entries());
        let held = dims.paging.held(entry(runs.start)..entry(runs.end), progress.cached / dims.page_tokens);
        held.map(|index| table[index].load(Relaxed) as u32)
    }
}

impl Writer<'_> {
    /// Writes the entries of a page table from `known` on. The pages after the `full_runs` are about to be written.
    pub fn append_pages(&mut self, slot_ref: SlotRef, pages: &[u32], known: usize, full_runs: usize) {
        let (table, paging) = (self.journal.page_table(slot_ref.slot), self.journal.dims().paging);
        for index in paging.held(known..pages.len(), full_runs) {
            if index >= full_runs * paging.groups() {
                self.unpublish(pages[index]);
            }
            self.enter(slot_ref, index, &table[index], pages[index]);
        }
    }

    pub(crate) fn enter(&self, slot_ref: SlotRef, index: usize, entry: &AtomicU64, page: u32) {
        let record = &self.journal.page_records()[page as usize];
        self.journal.set(&record.request_number, slot_ref.request_number.0);
        self.journal.set(&record.index, index as u64);
        self.journal.set(entry, page.into());
    }

    /// The pages that it holds of a table's first `count` entries, if their records agree. `full` has the prefix of each
    /// full run.
    pub fn recover_pages(&self, slot_ref: SlotRef, count: usize, full: &[PrefixHash]) -> Option<Vec<u32>> {
        let (dims, groups) = (self.journal.dims(), self.journal.dims().paging.groups());
        let table = self.journal.page_table(slot_ref.slot)[..dims.table_entries()].get(..count)?;
        let recover = |index: usize| {
            let expected = full.get(index / groups).map(|prefix| prefix.of_group(index % groups));
            self.recover_page(slot_ref, index, table[index].load(Relaxed) as u32, expected)
        };
        dims.paging.held(0..count, full.len()).map(recover).collect()
    }

    /// `expected` is the prefix that it may have.
    pub(crate) fn recover_page(
        &self,
        slot_ref: SlotRef,
        index: usize,
        page: u32,
        expected: Option<PrefixHash>,
    ) -> Option<u32> {
        let record = self.journal.page_records().get(page as usize)?;
        let agrees = match record.prefix() {
            Some(prefix) => expected == Some(prefix),
            None => {
                (record.request_number.load(Relaxed), record.index.load(Relaxed))
                    == (slot_ref.request_number.0, index as u64)
            }
        };
        agrees.then_some(page)
    }

    /// Call it after the commit that has filled the page.
    pub fn publish(&mut self, page: u32, prefix: PrefixHash) {
        let record = &self.journal.page_records()[page as usize];
        if prefix != PrefixHash::NONE {
            let end = &self.journal.header().published_end;
            if end.load(Relaxed) <= page.into() {
                self.journal.set(end, u64::from(page) + 1);
            }
            self.journal.set(&record.version, record.version.load(Relaxed).wrapping_add(1));
        }
        record.prefix.iter().zip(prefix.0).for_each(|(cell, word)| self.journal.set(cell, word));
    }

    pub(crate) fn unpublish(&mut self, page: u32) {
        if self.journal.page_records()[page as usize].prefix().is_some() {
            self.publish(page, PrefixHash::NONE);
        }
    }

    /// The least recently used come first, and of one request's pages the last.
    pub fn published(&self) -> Vec<(u32, PrefixHash)> {
        let entry = |(page, record): (u32, &PageRecord)| {
            Some(((record.request_number.load(Relaxed), Reverse(record.index.load(Relaxed))), (page, record.prefix()?)))
        };
        let records =
            self.journal.page_records().iter().take(self.journal.header().published_end.load(Relaxed) as usize);
        let mut entries: Vec<_> = (0..).zip(records).filter_map(entry).collect();
        entries.sort_unstable_by_key(|&(age, _)| age);
        entries.into_iter().map(|(_, entry)| entry).collect()
    }
}
