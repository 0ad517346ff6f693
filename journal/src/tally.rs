//! What a request has cost so far: its tab, for the gateway, and its tenant's counter, for the scheduler.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::records::{pack_token, seal, unpack_token};
use crate::{Journal, Place, Writer};

/// No token has this position, so no token's word can pass for a tab.
const TAB_POSITION: usize = usize::MAX;
const SETTLED: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tab {
    Queued,
    /// The reply has this many tokens so far.
    Running(u32),
    Settled,
}

impl Journal {
    pub fn tab(&self, Place { slot, ticket }: Place) -> Tab {
        match unpack_token(ticket, TAB_POSITION, self.slot(slot).tab.load(Acquire)) {
            None => Tab::Queued,
            Some(SETTLED) => Tab::Settled,
            Some(tokens) => Tab::Running(tokens),
        }
    }

    /// A tab only goes forward, although a gateway's successor reads some tokens again.
    pub fn advance_tab(&self, place: Place, tab: Tab) {
        if tab > self.tab(place) {
            let word = if let Tab::Running(tokens) = tab { tokens } else { SETTLED };
            self.set(&self.slot(place.slot).tab, pack_token(place.ticket, TAB_POSITION, word));
        }
    }

    pub fn served(&self, Place { slot, ticket }: Place) -> Option<f64> {
        let [bits, sealed] = self.slot(slot).served.each_ref().map(|word| word.load(Relaxed));
        Some(f64::from_bits(bits)).filter(|served| sealed == seal([ticket.0, bits]) && served.is_finite())
    }
}

impl Writer<'_> {
    /// It is no part of a commit: a step that is repeated may count twice.
    pub fn note_served(&mut self, Place { slot, ticket }: Place, served: f64) {
        let [bits, sealed] = &self.journal.slot(slot).served;
        self.journal.set(bits, served.to_bits());
        self.journal.set(sealed, seal([ticket.0, served.to_bits()]));
    }
}
