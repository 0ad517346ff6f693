//! The gateway's side of one journal: it hands out slots, and wakes a request when the executor has moved it on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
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
use crate::crowding::{Occupant, make_room};
use crate::readiness;

/// How often running replies are checkpointed. It is also a look without a ring, since damage to a slot rings no bell.
const PATROL_INTERVAL: Duration = Duration::from_millis(500);

/// One for each of a request's slots.
pub type Progresses = Vec<Option<Progress>>;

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

/// Each slot is in exactly one of these. A request is listed under its first, which also has its tab.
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
    places: Vec<Place>,
    tenant: String,
    weight: f64,
    /// Its client has had a part of the reply from another node.
    is_reissued: bool,
    /// `None` once it is settled, or if a front bills for it.
    charge: Option<Charge>,
    /// Once its reply has come to an end.
    outcome: Option<Outcome>,
    is_settled: bool,
    progress: watch::Sender<Progresses>,
    displaced: CancellationToken,
}

/// One request's slots. Dropping it, for whatever reason, stops the work on the request.
pub struct Claim {
    desk: Arc<Desk>,
    pub places: Vec<Place>,
    pub progress: watch::Receiver<Progresses>,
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

    /// `None` if they do not fit among `open_max` slots, and the tenants that are in have as good a claim.
    pub fn submit(self: &Arc<Self>, choices: &[(Request, Arc<[u32]>)], open_max: usize) -> Option<Claim> {
        let mut slots = self.slots();
        if slots.free.len() < choices.len() || !slots.make_room(&choices[0].0, choices.len(), open_max) {
            return None;
        }
        let free = std::iter::from_fn(|| slots.free.pop_first());
        let submitted = choices
            .iter()
            .zip(free)
            .map(|((request, prompt), slot)| (request, self.journal.submit(slot, request, prompt)));
        let submitted: Vec<_> = submitted.collect();
        self.request_bell.ring();
        Some(self.claim(&mut slots, self.take_up(&submitted)))
    }

    /// `None` unless an earlier gateway has left that request open.
    pub fn inherit(self: &Arc<Self>, places: &[Place]) -> Option<Claim> {
        let (mut slots, first) = (self.slots(), places.first()?.slot);
        slots.unclaimed.get(&first).filter(|open| open.places == places)?;
        let mut open = slots.unclaimed.remove(&first)?;
        self.publish(&mut open);
        Some(self.claim(&mut slots, open))
    }

    /// Call it once all of the earlier gateway's connections have come.
    pub fn close_unclaimed(self: &Arc<Self>) {
        let mut slots = self.slots();
        while let Some((_, mut open)) = slots.unclaimed.pop_first() {
            // A client's hang-up would have come with its connection, so the server has lost this one.
            match open.charge.take() {
                Some(charge) if charge.is_billed() => self.books.release(&charge),
                Some(charge) => _ = self.books.settle(charge, Outcome::Failed, &self.journal),
                None => {}
            }
            self.close(&mut slots, &open.places);
        }
    }

    fn take_up(&self, choices: &[(&Request, Place)]) -> Open {
        let request = choices[0].0;
        Open {
            places: choices.iter().map(|&(_, place)| place).collect(),
            tenant: request.tenant.clone(),
            weight: request.weight,
            is_reissued: request.replied_tokens > 0,
            charge: (!request.is_from_front).then(|| self.books.charge(choices, &self.journal, &self.model)),
            outcome: None,
            is_settled: false,
            progress: watch::Sender::new(vec![None; choices.len()]),
            displaced: CancellationToken::new(),
        }
    }

    fn claim(self: &Arc<Self>, slots: &mut Slots, open: Open) -> Claim {
        let (places, progress, displaced) = (open.places.clone(), open.progress.subscribe(), open.displaced.clone());
        slots.open.insert(places[0].slot, open);
        Claim { desk: Arc::clone(self), places, progress, displaced }
    }

    /// Says whether it has written a bill.
    fn settle(&self, open: &mut Open) -> bool {
        open.is_settled = true;
        let outcome = open.outcome.unwrap_or(Outcome::HungUp);
        open.charge.take().is_some_and(|charge| self.books.settle(charge, outcome, &self.journal))
    }

    fn close(&self, slots: &mut Slots, places: &[Place]) {
        places.iter().for_each(|place| self.journal.close(place.slot));
        if places.iter().any(|place| self.journal.is_live(place.slot)) {
            self.request_bell.ring();
        }
        slots.closing.extend(places.iter().map(|place| place.slot));
        self.reclaim(slots);
    }

    fn publish(&self, open: &mut Open) {
        if open.is_settled {
            return;
        }
        open.progress.send_if_modified(|seen| {
            let update = |(seen, &place)| {
                let mut progress = self.progress(place);
                if let Some((progress, charge)) = progress.as_mut().zip(open.charge.as_mut()) {
                    *progress = self.books.within_budget(charge, &self.journal, place, *progress);
                }
                std::mem::replace(seen, progress) != progress
            };
            seen.iter_mut().zip(&open.places).map(update).filter(|&has_changed| has_changed).count() > 0
        });
    }

    /// A slot whose ticket has changed is damaged.
    fn progress(&self, place: Place) -> Option<Progress> {
        let failed = Progress { end: Some(End::Failed), ..Progress::default() };
        if self.journal.place(place.slot) == place { self.journal.progress(place.slot) } else { Some(failed) }
    }

    async fn dispatch(self: Arc<Self>) -> io::Result<()> {
        let bell = readiness::watch(Arc::clone(&self.token_bell), Interest::READABLE)?;
        let (mut patrol, mut leases) = (tokio::time::interval(PATROL_INTERVAL), self.books.lease_news());
        loop {
            tokio::select! {
                rung = bell.readable() => rung?.clear_ready(),
                _ = patrol.tick() => self.checkpoint(),
                _ = leases.changed() => {}
                () = self.retired.cancelled() => return Ok(()),
            }
            self.token_bell.forget_rings();
            let mut slots = self.slots();
            slots.open.values_mut().for_each(|open| self.publish(open));
            self.reclaim(&mut slots);
        }
    }

    fn checkpoint(self: &Arc<Self>) {
        let mut slots = self.slots();
        let charges = slots.open.values_mut().filter_map(|open| open.charge.as_mut());
        charges.for_each(|charge| self.books.checkpoint(charge, &self.journal));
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
            let mut requests = HashMap::<_, Vec<_>>::new();
            for place in unclaimed.into_iter().map(|slot| self.journal.place(slot)) {
                match self.journal.request(place.slot) {
                    Ok(request) => requests.entry(request.id.clone()).or_default().push((request, place)),
                    // Nobody could be billed for it.
                    Err(_) => self.close(&mut slots, &[place]),
                }
            }
            for choices in requests.values_mut() {
                choices.sort_by_key(|(_, place)| place.ticket);
                let open = self.take_up(&Vec::from_iter(choices.iter().map(|(request, place)| (request, *place))));
                slots.unclaimed.insert(open.places[0].slot, open);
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
    fn make_room(&self, request: &Request, wanted: usize, open_max: usize) -> bool {
        let all = || self.open.values().chain(self.unclaimed.values());
        if all().map(|open| open.places.len()).sum::<usize>() + wanted <= open_max {
            return true;
        }
        let staying = all().filter(|open| !open.displaced.is_cancelled());
        let order = |open: &Open| open.places[0].ticket.number();
        let occupants = staying.flat_map(|open| {
            let has_started = open.is_reissued
                || open.progress.borrow().iter().any(Option::is_some)
                || self.unclaimed.contains_key(&open.places[0].slot);
            let occupant = Occupant { tenant: &open.tenant, weight: open.weight, order: order(open), has_started };
            std::iter::repeat_n(occupant, open.places.len())
        });
        let Some(displaced) = make_room(occupants.collect(), &request.tenant, request.weight, wanted, open_max) else {
            return false;
        };
        all().filter(|open| displaced.contains(&order(open))).for_each(|open| open.displaced.cancel());
        true
    }
}

impl Claim {
    /// For a new request without `max_tokens`.
    pub fn reserve_as_it_grows(&self) {
        let Desk { books, journal, .. } = &*self.desk;
        self.with_open(|open| open.charge.as_mut().map(|charge| books.reserve_as_it_grows(charge, journal)));
    }

    /// The reply has this many tokens so far, which a hang-up is billed for.
    pub fn note_tokens(&self, tokens: usize) {
        self.desk.journal.advance_tab(self.places[0], Tab::Read, tokens as u32);
    }

    /// This many have gone out, which a failure is billed for.
    pub fn note_sent(&self, tokens: u32) {
        self.desk.journal.advance_tab(self.places[0], Tab::Sent, tokens);
    }

    pub fn note_all_sent(&self) {
        self.reset_sent(self.desk.journal.tab(self.places[0], Tab::Read));
    }

    pub fn reset_sent(&self, tokens: Option<u32>) {
        self.desk.journal.set_tab(self.places[0], Tab::Sent, tokens);
    }

    /// What the executor has made. A reply that waits for its budget shows less in `progress`.
    pub fn made(&self) -> Progresses {
        self.places.iter().map(|&place| self.desk.progress(place)).collect()
    }

    pub fn halt(&self, choice: usize) {
        self.desk.journal.halt(self.places[choice].slot);
    }

    /// Only a failure replaces an earlier outcome.
    pub fn conclude(&self, outcome: Outcome) {
        self.with_open(|open| open.outcome = open.outcome.filter(|_| outcome != Outcome::Failed).or(Some(outcome)));
    }

    /// Returns once the bill is on the disk, or the disk has stalled.
    pub async fn bill(&self) {
        if self.with_open(|open| self.desk.settle(open)) == Some(true) {
            self.desk.books.sync().await;
        }
    }

    fn with_open<T>(&self, work: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.desk.slots().open.get_mut(&self.places[0].slot).map(work)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.conclude(Outcome::Failed);
        }
        let mut slots = self.desk.slots();
        if let Some(mut open) = slots.open.remove(&self.places[0].slot) {
            self.desk.settle(&mut open);
        }
        self.desk.close(&mut slots, &self.places);
    }
}
