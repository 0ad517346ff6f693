//! Compares the journal's page tables and state slots with the device's memory.

use std::collections::HashMap;

use super::model::{cell_of, cells_of, next_state, spread, stored};
use super::*;

impl Sim<'_> {
    /// Only what no step writes is held twice, and each page holds what its request's progress says. A living executor
    /// counts the same.
    pub fn audit_pages(&self) {
        let (JournalDims { slots, paging, .. }, mut held) = (self.journal.dims(), HashMap::new());
        for slot in 0..slots {
            let Progress { cached, pages, states, .. } = self.journal.progress(slot).unwrap_or_default();
            let (entries, full_runs) = (self.entries(slot), cached / PAGE_TOKENS);
            let state_slot = |index: usize| {
                &entries[CONTEXT / PAGE_TOKENS * paging.groups() + index * paging.state_pages..][..paging.state_pages]
            };
            let current = states.current().map_or(&[][..], state_slot);
            let table = paging.held(0..pages, full_runs).map(|at| (entries[at], at / paging.groups() < full_runs));
            let spares = states.spares().flat_map(state_slot).map(|&page| (page, false));
            let snapshot = current.iter().map(|&page| (page, cached.is_multiple_of(PAGE_TOKENS)));
            for (page, is_full) in table.chain(spares).chain(snapshot) {
                let is_safe = held.insert(page, is_full).is_none_or(|was_full| was_full && is_full);
                assert!(is_safe, "a page of slot {slot} is held twice, and may be written");
            }
            if self.engine.is_some() {
                self.audit_contents(&self.journal.tokens(slot, 0..cached).unwrap(), &entries, current);
            }
        }
        let counted = self.journal.counters().pages_held.load(Relaxed);
        assert!(
            held.len() as u64 == counted || self.engine.is_none(),
            "{counted} pages are counted, not {}",
            held.len()
        );
    }

    /// Its page table, and then its state slots.
    pub fn entries(&self, slot: usize) -> Vec<u32> {
        let [.., table, _] = self.journal.slot_extents(slot);
        let bytes = self.journal.memory().read(table).unwrap();
        bytes.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry) as u32).collect()
    }

    fn audit_contents(&self, tokens: &[u32], table: &[u32], state_slot: &[u32]) {
        let (paging, kv) = (self.journal.dims().paging, &self.hardware.borrow().kv);
        // Damage that nobody has reported may stay until a step reads it.
        let holds = |cell: usize, value| kv[cell] == value || kv[cell] == DAMAGE;
        for group in 0..paging.groups() {
            let first = if group < paging.full_groups { 0 } else { paging.window_start(tokens.len() / PAGE_TOKENS) };
            let is_right = |at| holds(cell_of(paging, table, group, at), stored(group, tokens[at]));
            assert!((first * PAGE_TOKENS..tokens.len()).all(is_right), "a page holds something else");
        }
        let state = tokens.iter().copied().fold(0, next_state);
        assert_eq!(state_slot.len(), if tokens.is_empty() { 0 } else { paging.state_pages });
        assert!(cells_of(state_slot).zip(spread(state)).all(|(cell, value)| holds(cell, value)), "a state is wrong");
    }
}
