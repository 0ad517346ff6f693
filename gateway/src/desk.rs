//! The gateway's side of one journal: it hands out slots, and wakes a request when the executor has moved it on.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use standfast_ipc::Bell;
use standfast_journal::{End, Journal, Place, Progress, Request, Tab};
use standfast_store::Outcome;
use tokio::io::Interest;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::books::{Books, Charge};
use crate::crowding::{Occupant, Room, find_room};
use crate::readiness;

/// How often to look without a ring, since damage to a slot rings no bell.
const PATROL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Desk {
    model: String,
    books: Arc<Books>,
    journal: Journal,
    request_bell: Bell,
    token_bell: Arc<Bell>,
    /// Derived from the journal at first use, which is after this gateway has taken over.
    slots: OnceLock<Mutex<Slots>>,
    retired: CancellationToken,
}

/// Each slot is in exactly one of these.
#[derive(Default)]
struct Slots {
    /// The lowest goes first, which keeps the journal's memory small.
    free: BTreeSet<usize>,
    open: BTreeMap<usize, Open>,
    /// Left open by an earlier gateway. Their connections may be still to come.
    unclaimed: BTreeMap<usize, Open>,
    /// Closed, but the executor has not let go yet.
    closing: Vec<usize>,
}

struct Open {
    place: Place,
    tenant: String,
    weight: f64,
    /// `None` once it is settled.
    charge: Option<Charge>,
    progress: watch::Sender<Option<Progress>>,
    displaced: CancellationToken,
}

/// One request's slot. Dropping it, for whatever reason, stops the work on the request.
pub struct Claim {
    desk: Arc<Desk>,
    pub place: Place,
    pub progress: watch::Receiver<Option<Progress>>,
    /// Another tenant has a better claim to its place in the queue.
    pub displaced: CancellationToken,
}

impl Desk {
    pub fn new(model: String, journal: Journal, [request_bell, token_bell]: [Bell; 2], books: Arc<Books>) -> Arc<Self> {
        let (token_bell, slots, retired) = (Arc::new(token_bell), OnceLock::new(), CancellationToken::new());
        Arc::new(Self { model, books, journal, request_bell, token_bell, slots, retired })
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Takes up what an earlier gateway has left, unless that has been done.
    pub fn open(self: &Arc<Self>) {
        drop(self.slots());
    }

    /// Its lane has gone.
    pub fn retire(&self) {
        self.retired.cancel();
    }

    /// `None` if `open_max` requests are in already, and their tenants have as good a claim.
    pub fn submit(self: &Arc<Self>, request: &Request, prompt: &[u32], open_max: usize) -> Option<Claim> {
        let mut slots = self.slots();
        if slots.free.is_empty() || !slots.make_room(request, open_max) {
            return None;
        }
        let place = self.journal.submit(slots.free.pop_first()?, request, prompt);
        self.request_bell.ring();
        Some(self.claim(&mut slots, self.take_up(place, request)))
    }

    /// `None` unless an earlier gateway has left that request open.
    pub fn inherit(self: &Arc<Self>, place: Place) -> Option<Claim> {
        let mut slots = self.slots();
        slots.unclaimed.get(&place.slot).filter(|open| open.place == place)?;
        let open = slots.unclaimed.remove(&place.slot)?;
        open.progress.send_replace(self.progress(place));
        Some(self.claim(&mut slots, open))
    }

    /// Call it once all of the earlier gateway's connections have come.
    pub fn close_unclaimed(self: &Arc<Self>) {
        let mut slots = self.slots();
        while let Some((slot, mut open)) = slots.unclaimed.pop_first() {
            self.settle(&mut open, Outcome::HungUp);
            self.close(&mut slots, slot);
        }
    }

    fn take_up(&self, place: Place, request: &Request) -> Open {
        let is_due = self.journal.tab(place) != Tab::Settled;
        let charge = is_due.then(|| self.books.charge(request, self.journal.prompt_len(place.slot), &self.model));
        let (tenant, weight) = (request.tenant.clone(), request.weight);
        Open { place, tenant, weight, charge, progress: watch::Sender::new(None), displaced: CancellationToken::new() }
    }

    fn claim(self: &Arc<Self>, slots: &mut Slots, open: Open) -> Claim {
        let (place, progress, displaced) = (open.place, open.progress.subscribe(), open.displaced.clone());
        slots.open.insert(place.slot, open);
        Claim { desk: Arc::clone(self), place, progress, displaced }
    }

    fn settle(&self, open: &mut Open, outcome: Outcome) {
        if let Some(charge) = open.charge.take() {
            self.books.settle(charge, outcome, &self.journal, open.place);
        }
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
                () = self.retired.cancelled() => return Ok(()),
            }
            self.token_bell.forget_rings();
            let mut slots = self.slots();
            for Open { place, progress: sender, .. } in slots.open.values() {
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
            let mut slots = Slots { closing, ..Slots::default() };
            for place in unclaimed.into_iter().map(|slot| self.journal.place(slot)) {
                match self.journal.request(place.slot) {
                    Ok(request) => _ = slots.unclaimed.insert(place.slot, self.take_up(place, &request)),
                    // Nobody could be billed for it.
                    Err(_) => self.close(&mut slots, place.slot),
                }
            }
            self.reclaim(&mut slots);
            // The last gateway may have died between a write and its ring.
            self.request_bell.ring();
            let dispatch = Arc::clone(self).dispatch();
            tokio::spawn(async {
                if let Err(error) = dispatch.await {
                    tracing::error!("cannot hear the executor: {error}");
                    standfast_ipc::exit_failing(1)
                }
            });
            Mutex::new(slots)
        };
        self.slots.get_or_init(derive).lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Slots {
    fn make_room(&self, request: &Request, open_max: usize) -> bool {
        if self.open.len() + self.unclaimed.len() < open_max {
            return true;
        }
        let staying = self.open.values().chain(self.unclaimed.values()).filter(|open| !open.displaced.is_cancelled());
        let staying: Vec<_> = staying.collect();
        let occupants = staying.iter().map(|open| Occupant {
            tenant: &open.tenant,
            weight: open.weight,
            order: open.place.ticket.number(),
            has_started: open.progress.borrow().is_some() || self.unclaimed.contains_key(&open.place.slot),
        });
        match find_room(&occupants.collect::<Vec<_>>(), &request.tenant, request.weight) {
            _ if staying.len() < open_max => {}
            Room::None => return false,
            Room::Spare => {}
            Room::InsteadOf(index) => staying[index].displaced.cancel(),
        }
        true
    }
}

impl Claim {
    /// The reply has this many tokens so far, which a hang-up is billed for.
    pub fn note_tokens(&self, tokens: usize) {
        self.desk.journal.advance_tab(self.place, Tab::Running(tokens as u32));
    }

    /// Call it before the reply's end is recorded. Only the first call counts.
    pub fn settle(&self, outcome: Outcome) {
        self.desk.slots().open.get_mut(&self.place.slot).into_iter().for_each(|open| self.desk.settle(open, outcome));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle(Outcome::HungUp);
        let mut slots = self.desk.slots();
        slots.open.remove(&self.place.slot);
        self.desk.close(&mut slots, self.place.slot);
    }
}
