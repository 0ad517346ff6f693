//! The gateway's side of one journal: it hands out slots, and wakes a request when the executor has moved it on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use standfast_ipc::Bell;
use standfast_journal::{Journal, Progress, Request};
use tokio::sync::watch;

pub struct Desk {
    journal: Journal,
    request_bell: Bell,
    slots: Mutex<Slots>,
}

/// Each slot is in exactly one of these.
#[derive(Default)]
struct Slots {
    /// The lowest goes first, which keeps the journal's memory small.
    free: BTreeSet<usize>,
    open: BTreeMap<usize, watch::Sender<Option<Progress>>>,
    /// Closed, but the executor has not let go yet.
    closing: Vec<usize>,
}

/// One request's slot. Dropping it, for whatever reason, stops the work on the request.
pub struct Claim {
    desk: Arc<Desk>,
    pub slot: usize,
    pub progress: watch::Receiver<Option<Progress>>,
}

impl Desk {
    pub fn open(journal: Journal, request_bell: Bell, token_bell: Bell) -> io::Result<Arc<Self>> {
        // What an earlier gateway left open has lost its client.
        let closing: Vec<_> = (0..journal.geometry().slots).collect();
        closing.iter().for_each(|&slot| journal.close(slot));
        request_bell.ring();
        let desk = Arc::new(Self { journal, request_bell, slots: Mutex::new(Slots { closing, ..Slots::default() }) });
        desk.dispatch();

        let listener = Arc::clone(&desk);
        thread::Builder::new().name("bell".into()).spawn(move || {
            while token_bell.wait().is_ok() {
                listener.dispatch();
            }
        })?;
        Ok(desk)
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// `None` if `open_max` requests are in already.
    pub fn submit(self: &Arc<Self>, request: &Request, prompt: &[u32], open_max: usize) -> Option<Claim> {
        let (sender, progress) = watch::channel(None);
        // Under the lock, so that `dispatch` never takes the slot's last request for this one.
        let mut slots = self.slots();
        if slots.open.len() >= open_max {
            return None;
        }
        let slot = slots.free.pop_first()?;
        self.journal.submit(slot, request, prompt);
        slots.open.insert(slot, sender);
        drop(slots);
        self.request_bell.ring();
        Some(Claim { desk: Arc::clone(self), slot, progress })
    }

    fn dispatch(&self) {
        let mut slots = self.slots();
        for (&slot, sender) in &slots.open {
            let progress = self.journal.progress(slot);
            sender.send_if_modified(|seen| std::mem::replace(seen, progress) != progress);
        }
        self.reclaim(&mut slots);
    }

    fn reclaim(&self, Slots { free, closing, .. }: &mut Slots) {
        for slot in closing.extract_if(.., |slot| self.journal.is_free(*slot)) {
            if let Err(error) = self.journal.trim(slot) {
                tracing::warn!("cannot release a journal slot's memory: {error}");
            }
            free.insert(slot);
        }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut slots = self.desk.slots();
        self.desk.journal.close(self.slot);
        if self.desk.journal.is_live(self.slot) {
            self.desk.request_bell.ring();
        }
        slots.open.remove(&self.slot);
        slots.closing.push(self.slot);
        self.desk.reclaim(&mut slots);
    }
}
