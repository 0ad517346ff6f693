//! The gateway's side of one journal: it hands out slots, and wakes a request when the executor has moved it on.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use standfast_ipc::Bell;
use standfast_journal::{End, Journal, Place, Progress, Request};
use tokio::io::Interest;
use tokio::sync::watch;

use crate::readiness;

/// How often to look without a ring, since damage to a slot rings no bell.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Desk {
    journal: Journal,
    request_bell: Bell,
    token_bell: Arc<Bell>,
    /// Derived from the journal at first use, which is after this gateway has taken over.
    slots: OnceLock<Mutex<Slots>>,
}

/// Each slot is in exactly one of these.
#[derive(Default)]
struct Slots {
    /// The lowest goes first, which keeps the journal's memory small.
    free: BTreeSet<usize>,
    open: BTreeMap<usize, (Place, watch::Sender<Option<Progress>>)>,
    /// Left open by an earlier gateway. Their connections may be still to come.
    unclaimed: BTreeSet<usize>,
    /// Closed, but the executor has not let go yet.
    closing: Vec<usize>,
}

/// One request's slot. Dropping it, for whatever reason, stops the work on the request.
pub struct Claim {
    desk: Arc<Desk>,
    pub place: Place,
    pub progress: watch::Receiver<Option<Progress>>,
}

impl Desk {
    pub fn new(journal: Journal, request_bell: Bell, token_bell: Bell) -> Arc<Self> {
        Arc::new(Self { journal, request_bell, token_bell: Arc::new(token_bell), slots: OnceLock::new() })
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// `None` if `open_max` requests are in already.
    pub fn submit(self: &Arc<Self>, request: &Request, prompt: &[u32], open_max: usize) -> Option<Claim> {
        let mut slots = self.slots();
        if slots.open.len() + slots.unclaimed.len() >= open_max {
            return None;
        }
        let place = self.journal.submit(slots.free.pop_first()?, request, prompt);
        self.request_bell.ring();
        Some(self.claim(&mut slots, place, None))
    }

    /// `None` unless an earlier gateway has left that request open.
    pub fn inherit(self: &Arc<Self>, place: Place) -> Option<Claim> {
        let mut slots = self.slots();
        let is_there = slots.unclaimed.contains(&place.slot) && self.journal.place(place.slot) == place;
        is_there.then(|| {
            slots.unclaimed.remove(&place.slot);
            self.claim(&mut slots, place, self.progress(place))
        })
    }

    /// Call it once all of the earlier gateway's connections have come.
    pub fn close_unclaimed(self: &Arc<Self>) {
        let mut slots = self.slots();
        while let Some(slot) = slots.unclaimed.pop_first() {
            self.close(&mut slots, slot);
        }
    }

    fn claim(self: &Arc<Self>, slots: &mut Slots, place: Place, progress: Option<Progress>) -> Claim {
        let (sender, progress) = watch::channel(progress);
        slots.open.insert(place.slot, (place, sender));
        Claim { desk: Arc::clone(self), place, progress }
    }

    fn close(&self, slots: &mut Slots, slot: usize) {
        self.journal.close(slot);
        if self.journal.is_live(slot) {
            self.request_bell.ring();
        }
        slots.closing.push(slot);
        self.reclaim(slots);
    }

    /// A slot whose ticket has changed is damaged.
    fn progress(&self, place: Place) -> Option<Progress> {
        let failed = Progress { end: Some(End::Failed), ..Progress::default() };
        if self.journal.place(place.slot) == place { self.journal.progress(place.slot) } else { Some(failed) }
    }

    async fn dispatch(self: Arc<Self>) -> io::Result<()> {
        let bell = readiness::watch(Arc::clone(&self.token_bell), Interest::READABLE)?;
        let mut patrol = tokio::time::interval(PATROL_INTERVAL);
        loop {
            tokio::select! {
                rung = bell.readable() => rung?.clear_ready(),
                _ = patrol.tick() => {}
            }
            self.token_bell.forget_rings();
            let mut slots = self.slots();
            for (place, sender) in slots.open.values() {
                let progress = self.progress(*place);
                sender.send_if_modified(|seen| std::mem::replace(seen, progress) != progress);
            }
            self.reclaim(&mut slots);
        }
    }

    fn reclaim(&self, Slots { free, closing, .. }: &mut Slots) {
        for slot in closing.extract_if(.., |slot| self.journal.is_free(*slot)) {
            if let Err(error) = self.journal.trim(slot) {
                tracing::warn!("cannot release a journal slot's memory: {error}");
            }
            free.insert(slot);
        }
    }

    fn slots(self: &Arc<Self>) -> MutexGuard<'_, Slots> {
        let derive = || {
            let (closing, unclaimed): (_, Vec<_>) =
                (0..self.journal.geometry().slots).partition(|&slot| self.journal.is_closed(slot));
            let mut slots = Slots { closing, unclaimed: BTreeSet::from_iter(unclaimed), ..Slots::default() };
            self.reclaim(&mut slots);
            // The last gateway may have died between a write and its ring.
            self.request_bell.ring();
            let dispatch = Arc::clone(self).dispatch();
            tokio::spawn(async {
                tracing::error!("cannot hear the executor: {:?}", dispatch.await);
                standfast_ipc::exit_failing(1)
            });
            Mutex::new(slots)
        };
        self.slots.get_or_init(derive).lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut slots = self.desk.slots();
        slots.open.remove(&self.place.slot);
        self.desk.close(&mut slots, self.place.slot);
    }
}
