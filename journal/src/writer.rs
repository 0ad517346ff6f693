use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::records::{self, Commit};
use crate::{Journal, Progress};

/// The executor's side of the journal. Nothing that it writes is visible until [`Writer::commit`].
pub struct Writer<'a> {
    pub(crate) journal: &'a Journal,
    /// Its number among the journal's writers, from 1.
    pub takeover: u64,
    committed: Commit,
    staged: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("another executor has taken over the journal")]
pub struct Fenced;

impl<'a> Writer<'a> {
    /// Raises the epoch, so that no earlier writer can commit, and discards what the last one had only staged.
    pub fn take_over(journal: &'a Journal) -> Self {
        let raised = |word| {
            let commit = Commit::from_word(word);
            Commit { epoch: commit.epoch.wrapping_add(1), ..commit }
        };
        let committed = raised(journal.header().commit.update(AcqRel, Acquire, |word| raised(word).to_word()));
        for copy in (0..journal.geometry().slots).flat_map(|slot| &journal.slot(slot).progress) {
            if copy.step.load(Relaxed) > committed.step {
                copy.step.store(0, Relaxed);
            }
        }
        Self { journal, takeover: journal.header().takeovers.fetch_add(1, Relaxed) + 1, committed, staged: false }
    }

    /// Writes a token beyond the committed ones, where nobody reads yet.
    pub fn append_token(&mut self, slot: usize, position: usize, token: u32, logprobs: &[(u32, f32)]) {
        self.journal.token_cells(slot)[position].store(token, Relaxed);
        let cells = self.journal.logprob_cells(slot, position.saturating_sub(self.journal.prompt_len(slot)));
        for (cell, &logprob) in cells.iter().zip(logprobs) {
            cell.store(records::pack_logprob(logprob), Relaxed);
        }
    }

    /// Writes the entries of a page table from `known` on, and records whose those pages now are.
    pub fn append_pages(&mut self, slot: usize, known: usize, pages: &[u32], tenant: &str, tokens: &[u32]) {
        for index in known..pages.len() {
            let record = &self.journal.page_records()[pages[index] as usize];
            record.tenant_hash.store(hash(tenant), Relaxed);
            record.prefix_hash.store(self.prefix_hash(index, pages, tokens), Relaxed);
            self.journal.page_table(slot)[index].store(pages[index], Relaxed);
        }
    }

    /// The slot's first `count` pages, if their records agree that they hold this tenant's `tokens`.
    pub fn recover_pages(&self, slot: usize, count: usize, tenant: &str, tokens: &[u32]) -> Option<Vec<u32>> {
        if count > tokens.len().div_ceil(self.journal.geometry().page_tokens) {
            return None;
        }
        let pages: Vec<u32> = self.journal.page_table(slot)[..count].iter().map(|page| page.load(Relaxed)).collect();
        let agrees = |index: usize| {
            self.journal.page_records().get(pages[index] as usize).is_some_and(|record| {
                record.tenant_hash.load(Relaxed) == hash(tenant)
                    && record.prefix_hash.load(Relaxed) == self.prefix_hash(index, &pages, tokens)
            })
        };
        (0..count).all(agrees).then_some(pages)
    }

    /// Sets what the slot's progress will be after the next commit.
    pub fn stage(&mut self, slot: usize, progress: Progress) {
        let record = self.journal.slot(slot);
        let spare = &record.progress[1 - record.current(self.committed.step)];
        spare.store(self.committed.step + 1, self.journal.ticket(slot), progress);
        self.staged = true;
    }

    /// Makes all that was staged visible, by one atomic operation. Says whether there was anything.
    pub fn commit(&mut self) -> Result<bool, Fenced> {
        if !self.staged {
            return Ok(false);
        }
        let next = Commit { step: self.committed.step + 1, ..self.committed };
        let word = &self.journal.header().commit;
        word.compare_exchange(self.committed.to_word(), next.to_word(), AcqRel, Acquire).map_err(|_| Fenced)?;
        (self.committed, self.staged) = (next, false);
        Ok(true)
    }

    /// Chains from the record of the page before, so that each token is hashed once.
    fn prefix_hash(&self, index: usize, pages: &[u32], tokens: &[u32]) -> u64 {
        let Some(before) = index.checked_sub(1) else { return 0 };
        let page_tokens = self.journal.geometry().page_tokens;
        let earlier = self.journal.page_records()[pages[before] as usize].prefix_hash.load(Relaxed);
        hash((earlier, &tokens[before * page_tokens..][..page_tokens]))
    }
}

/// The same in every process of one build. Should another build differ, its takeover only computes the pages again.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
