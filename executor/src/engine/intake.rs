//! Finds the journal's requests that the scheduler does not have, and makes sequences of them. It writes nothing, so
//! it can do both while a step runs.

use std::collections::BTreeMap;

use standfast_journal::{Journal, Progress, RequestNumber};

use super::EngineConfig;
use super::restore::read_sequence;
use crate::sequence::Sequence;

pub struct Intake<'a> {
    journal: &'a Journal,
    /// For each slot, whether its request has been found and has not ended.
    is_known: Vec<bool>,
    /// The slots that have been found since the last [`Self::take`], each with its sequence if that was read ahead.
    found: BTreeMap<usize, Option<Sequence>>,
    /// Those of them that it has not tried to read.
    unread: Vec<usize>,
    /// The requests up to this one have been found.
    found_through: Option<RequestNumber>,
}

impl<'a> Intake<'a> {
    pub fn new(journal: &'a Journal) -> Self {
        let is_known = vec![false; journal.dims().slots];
        Self { journal, is_known, found: BTreeMap::new(), unread: Vec::new(), found_through: None }
    }

    /// Whether [`Self::read_ahead`] has something to do.
    pub fn has_work(&self) -> bool {
        !self.unread.is_empty() || self.is_behind()
    }

    /// Copies and hashes at most one request, so that the caller can stop when its step ends. One that is not simply
    /// new and sound is left for the caller of [`Self::take`] to deal with.
    pub fn read_ahead(&mut self, config: &EngineConfig) {
        self.find();
        let journal = self.journal;
        if let Some(slot) = self.unread.pop()
            && journal.progress(slot).is_none()
            && !journal.is_closed(slot)
            && let Ok(mut sequence) = read_sequence(journal, config, journal.slot_ref(slot), Progress::default())
        {
            sequence.hash_pages();
            self.found.insert(slot, Some(sequence));
        }
    }

    /// The slots of all new requests, up to this moment, and the sequences that were read ahead.
    pub fn take(&mut self) -> BTreeMap<usize, Option<Sequence>> {
        self.find();
        // Damage can bring a slot back to life without a new request, so all are looked at once for each step.
        self.found_through = None;
        self.unread.clear();
        std::mem::take(&mut self.found)
    }

    /// Call it when a request ends.
    pub fn forget(&mut self, slot: usize) {
        self.is_known[slot] = false;
    }

    fn is_behind(&self) -> bool {
        self.found_through != Some(self.journal.last_request_number())
    }

    fn find(&mut self) {
        if !self.is_behind() {
            return;
        }
        // Requests are submitted one at a time, so once the last is in its slot, no earlier one can still appear.
        let (journal, last, slots) = (self.journal, self.journal.last_request_number(), 0..self.is_known.len());
        self.found_through = slots.clone().any(|slot| journal.slot_ref(slot).request_number == last).then_some(last);
        for slot in slots {
            if !self.is_known[slot] && journal.is_live(slot) {
                self.is_known[slot] = true;
                self.found.insert(slot, None);
                self.unread.push(slot);
            }
        }
    }
}
