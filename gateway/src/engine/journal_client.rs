//! The gateway's side of one journal: it hands out slots, and wakes a request when the executor has moved it on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use standfast_ipc::Notifier;
use standfast_journal::{EndReason, Journal, Progress, Request, SlotRef};
use standfast_store::{Bill, Outcome, is_repeatable};
use tokio::io::Interest;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::queue_eviction::{QueueEntry, make_room};
use crate::async_fd;
use crate::error::ApiError;
use crate::tenants::{Billing, Reservation, TokenCounts};

/// How often running replies get a partial bill. The slots are read then too, since damage to one sends no
/// notification.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a repeatable request that has lost its gateway waits for a further run to join it.
const ORPHAN_GRACE: Duration = Duration::from_secs(15);
/// How many runs of a repeatable request can read its slots at once.
const READERS_MAX: usize = 8;

/// The progress of each of a request's slots.
pub type Progresses = Vec<Option<Progress>>;

/// How many of a model's `open_max` slots requests of low priority may have.
pub fn low_priority_slots(open_max: usize) -> usize {
    open_max / 2
}

pub struct JournalClient {
    model: String,
    billing: Arc<Billing>,
    journal: Journal,
    request_notifier: Notifier,
    token_notifier: Arc<Notifier>,
    /// It is rebuilt from the journal at first use, which is after this gateway has taken over.
    slots: OnceLock<Mutex<SlotTable>>,
    stopped: CancellationToken,
}

/// Each slot is in exactly one of these. A request is listed under its first slot, which also has its token counts.
#[derive(Default)]
struct SlotTable {
    /// The lowest slot is used first, which keeps the journal's memory small.
    free: BTreeSet<usize>,
    open: BTreeMap<usize, OpenRequest>,
    /// Requests that an earlier gateway has left open. Their connections may still arrive.
    orphans: BTreeMap<usize, OpenRequest>,
    /// When the repeatable ones among them are closed.
    orphans_until: Option<Instant>,
    /// Slots that are closed, but that the executor has not released yet.
    closing: Vec<usize>,
}

struct OpenRequest {
    /// Only a repeatable request can have several handles.
    repeatable_id: Option<String>,
    readers: usize,
    /// Its bill is final, and is not for the whole reply.
    is_cut_short: bool,
    slot_refs: Vec<SlotRef>,
    tenant: String,
    weight: f64,
    is_low_priority: bool,
    /// Its client has had a part of the reply from another node.
    is_failed_over: bool,
    /// `None` once it is settled, or if a front bills for it.
    reservation: Option<Reservation>,
    /// Its bill is final, so its progress is no longer published.
    is_finished: bool,
    progress: watch::Sender<Progresses>,
    displaced: CancellationToken,
}

/// One request's slots. Dropping its last handle, for whatever reason, stops the work on the request.
pub struct RequestHandle {
    client: Arc<JournalClient>,
    pub slot_refs: Vec<SlotRef>,
    pub progress: watch::Receiver<Progresses>,
    /// It is cancelled if the request is evicted from a full queue in favour of another tenant.
    pub displaced: CancellationToken,
    /// It can then be evicted even after it has started.
    pub is_low_priority: bool,
}

impl JournalClient {
    pub fn new(
        model: String,
        journal: Journal,
        [request_notifier, token_notifier]: [Notifier; 2],
        billing: Arc<Billing>,
    ) -> Arc<Self> {
        let (token_notifier, slots, stopped) = (Arc::new(token_notifier), OnceLock::new(), CancellationToken::new());
        Arc::new(Self { model, billing, journal, request_notifier, token_notifier, slots, stopped })
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Rebuilds the slot table from what an earlier gateway has left, unless that has been done.
    pub fn open(self: &Arc<Self>) {
        drop(self.slots());
    }

    /// Stops its task, once its model instance has been removed.
    pub fn stop(&self) {
        self.stopped.cancel();
    }

    /// Writes a request to the journal. Returns `None` if its choices do not fit among `open_max` slots, and no other
    /// tenant's request can be evicted for them.
    pub fn submit(self: &Arc<Self>, choices: &[(Request, Arc<[u32]>)], open_max: usize) -> Option<RequestHandle> {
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
        self.request_notifier.notify();
        Some(self.new_handle(&mut slots, self.track(&submitted)))
    }

    /// Takes over a request that an earlier gateway has left open, if there is one in these slots.
    pub fn inherit(self: &Arc<Self>, slot_refs: &[SlotRef]) -> Option<RequestHandle> {
        let (mut slots, first) = (self.slots(), slot_refs.first()?.slot);
        let shared = slots.open.get(&first).filter(|open| open.repeatable_id.is_some());
        shared.or(slots.orphans.get(&first)).filter(|open| open.slot_refs == slot_refs)?;
        self.add_reader(&mut slots, first)
    }

    /// Whether a repeatable request is open.
    pub fn has_run(self: &Arc<Self>, id: &str) -> bool {
        self.slots().find_run(id).is_some()
    }

    /// A further handle for a repeatable request that is open.
    pub fn join(self: &Arc<Self>, id: &str) -> Result<RequestHandle, ApiError> {
        let mut slots = self.slots();
        let first = slots.find_run(id).filter(|open| open.readers < READERS_MAX).map(|open| open.slot_refs[0].slot);
        let handle = first.and_then(|first| self.add_reader(&mut slots, first));
        handle.ok_or(ApiError::Overloaded("earlier attempts at this request are still open"))
    }

    /// Closes the requests that nobody has inherited, the repeatable ones after a while. Call it once all of the
    /// earlier gateway's connections have arrived.
    pub fn close_orphans(self: &Arc<Self>) {
        let (mut slots, now) = (self.slots(), Instant::now());
        let is_late = now >= *slots.orphans_until.get_or_insert(now + ORPHAN_GRACE);
        let due = Vec::from_iter(slots.orphans.extract_if(.., |_, open| is_late || open.repeatable_id.is_none()));
        for (_, mut open) in due {
            if let Some(reservation) = open.reservation.take() {
                self.billing.settle_orphan(reservation, &self.journal);
            }
            self.close(&mut slots, &open.slot_refs);
        }
    }

    fn add_reader(self: &Arc<Self>, slots: &mut SlotTable, first: usize) -> Option<RequestHandle> {
        if slots.open.get(&first).is_some_and(|open| open.is_cut_short) {
            return None;
        }
        let mut open = slots.open.remove(&first).or_else(|| slots.orphans.remove(&first))?;
        open.reservation.iter_mut().for_each(Reservation::reopen);
        self.publish(&mut open);
        Some(self.new_handle(slots, open))
    }

    fn track(&self, choices: &[(&Request, SlotRef)]) -> OpenRequest {
        let request = choices[0].0;
        OpenRequest {
            repeatable_id: is_repeatable(&request.id).then(|| request.id.clone()),
            readers: 0,
            is_cut_short: false,
            slot_refs: choices.iter().map(|&(_, slot_ref)| slot_ref).collect(),
            tenant: request.tenant.clone(),
            weight: request.weight,
            is_low_priority: request.is_low_priority,
            is_failed_over: request.replied_tokens > 0,
            reservation: (!request.is_from_front).then(|| self.billing.reserve(choices, &self.journal, &self.model)),

            is_finished: false,
            progress: watch::Sender::new(vec![None; choices.len()]),
            displaced: CancellationToken::new(),
        }
    }

    fn new_handle(self: &Arc<Self>, slots: &mut SlotTable, mut open: OpenRequest) -> RequestHandle {
        open.readers += 1;
        let (slot_refs, progress, displaced) =
            (open.slot_refs.clone(), open.progress.subscribe(), open.displaced.clone());
        let is_low_priority = open.is_low_priority;
        slots.open.insert(slot_refs[0].slot, open);
        RequestHandle { client: Arc::clone(self), slot_refs, progress, displaced, is_low_priority }
    }

    /// Hands the request's reservation to billing, and returns whether that has written a bill.
    fn finish(&self, open: &mut OpenRequest) -> bool {
        open.is_finished = true;
        open.is_cut_short |= open.reservation.as_ref().is_some_and(|reservation| !reservation.is_complete());
        open.reservation.take().is_some_and(|reservation| self.billing.settle(reservation, &self.journal))
    }

    fn close(&self, slots: &mut SlotTable, slot_refs: &[SlotRef]) {
        slot_refs.iter().for_each(|slot_ref| self.journal.close(slot_ref.slot));
        if slot_refs.iter().any(|slot_ref| self.journal.is_live(slot_ref.slot)) {
            self.request_notifier.notify();
        }
        slots.closing.extend(slot_refs.iter().map(|slot_ref| slot_ref.slot));
        self.reclaim(slots);
    }

    fn publish(&self, open: &mut OpenRequest) {
        if open.is_finished {
            return;
        }
        open.progress.send_if_modified(|seen| {
            let update = |(seen, &slot_ref)| {
                let mut progress = self.progress(slot_ref);
                if let Some((progress, reservation)) = progress.as_mut().zip(open.reservation.as_mut()) {
                    *progress = self.billing.within_budget(reservation, &self.journal, slot_ref, *progress);
                }
                std::mem::replace(seen, progress) != progress
            };
            seen.iter_mut().zip(&open.slot_refs).map(update).filter(|&has_changed| has_changed).count() > 0
        });
    }

    /// A slot whose request number has changed is damaged, and counts as failed.
    fn progress(&self, slot_ref: SlotRef) -> Option<Progress> {
        let failed = Progress { end: Some(EndReason::Failed), ..Progress::default() };
        if self.journal.slot_ref(slot_ref.slot) == slot_ref {
            self.journal.progress(slot_ref.slot)
        } else {
            Some(failed)
        }
    }

    async fn dispatch(self: Arc<Self>) -> io::Result<()> {
        let notifier = async_fd::watch(Arc::clone(&self.token_notifier), Interest::READABLE)?;
        let (mut poll, mut leases) = (tokio::time::interval(POLL_INTERVAL), self.billing.lease_updates());
        loop {
            tokio::select! {
                notified = notifier.readable() => notified?.clear_ready(),
                _ = poll.tick() => {
                    self.write_partial_bills();
                    if self.slots().orphans_until.is_some() {
                        self.close_orphans();
                    }
                }
                _ = leases.changed() => {}
                () = self.stopped.cancelled() => return Ok(()),
            }
            self.token_notifier.clear();
            let mut slots = self.slots();
            slots.open.values_mut().for_each(|open| self.publish(open));
            self.reclaim(&mut slots);
        }
    }

    fn write_partial_bills(self: &Arc<Self>) {
        let mut slots = self.slots();
        let reservations = slots.open.values_mut().filter_map(|open| open.reservation.as_mut());
        reservations.for_each(|reservation| self.billing.write_partial_bill(reservation, &self.journal));
    }

    fn reclaim(&self, SlotTable { free, closing, .. }: &mut SlotTable) {
        for slot in closing.extract_if(.., |slot| self.journal.is_free(*slot)) {
            if let Err(error) = self.journal.trim(slot) {
                tracing::warn!("cannot release a journal slot's memory: {error}");
            }
            free.insert(slot);
        }
    }

    fn slots(self: &Arc<Self>) -> MutexGuard<'_, SlotTable> {
        let rebuild = || {
            let (closing, orphans): (_, Vec<_>) =
                (0..self.journal.dims().slots).partition(|&slot| self.journal.is_closed(slot));
            let mut slots = SlotTable { closing, ..SlotTable::default() };
            let mut requests = HashMap::<_, Vec<_>>::new();
            for slot_ref in orphans.into_iter().map(|slot| self.journal.slot_ref(slot)) {
                match self.journal.request(slot_ref.slot) {
                    Ok(request) => requests.entry(request.id.clone()).or_default().push((request, slot_ref)),
                    // The request cannot be read, so nobody could be billed for it.
                    Err(_) => self.close(&mut slots, &[slot_ref]),
                }
            }
            for choices in requests.values_mut() {
                choices.sort_by_key(|(_, slot_ref)| slot_ref.request_number);
                let open = self.track(&Vec::from_iter(choices.iter().map(|(request, slot_ref)| (request, *slot_ref))));
                slots.orphans.insert(open.slot_refs[0].slot, open);
            }
            self.reclaim(&mut slots);
            // The last gateway may have died between writing to the journal and notifying the executor.
            self.request_notifier.notify();
            let dispatch = Arc::clone(self).dispatch();
            tokio::spawn(async {
                if let Err(error) = dispatch.await {
                    tracing::error!("cannot wait for the executor: {error}");
                    standfast_ipc::exit_failing(1)
                }
            });
            Mutex::new(slots)
        };
        self.slots.get_or_init(rebuild).lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SlotTable {
    fn find_run(&self, id: &str) -> Option<&OpenRequest> {
        self.open.values().chain(self.orphans.values()).find(|open| open.repeatable_id.as_deref() == Some(id))
    }

    fn make_room(&self, request: &Request, wanted: usize, open_max: usize) -> bool {
        let of_priority =
            |is_low| self.open.values().chain(self.orphans.values()).filter(move |open| open.is_low_priority == is_low);
        let [normal, low] =
            [false, true].map(|is_low| of_priority(is_low).map(|open| open.slot_refs.len()).sum::<usize>());
        if request.is_low_priority {
            return normal + low + wanted <= open_max && (low == 0 || low + wanted <= low_priority_slots(open_max));
        } else if normal + low + wanted <= open_max {
            return true;
        }
        // The oldest of low priority stay, as far as the others leave room.
        let mut staying = Vec::from_iter(of_priority(true).filter(|open| !open.displaced.is_cancelled()));
        staying.sort_by_key(|open| open.slot_refs[0].request_number);
        let mut taken = normal + wanted;
        for open in staying {
            taken += open.slot_refs.len();
            if taken > open_max {
                open.displaced.cancel();
            }
        }
        if normal + wanted <= open_max {
            return true;
        }
        let all = || of_priority(false);
        let staying = all().filter(|open| !open.displaced.is_cancelled());
        let order = |open: &OpenRequest| open.slot_refs[0].request_number.get();
        let entries = staying.flat_map(|open| {
            let has_started = open.is_failed_over
                || open.progress.borrow().iter().any(Option::is_some)
                || self.orphans.contains_key(&open.slot_refs[0].slot);
            let entry = QueueEntry { tenant: &open.tenant, weight: open.weight, order: order(open), has_started };
            std::iter::repeat_n(entry, open.slot_refs.len())
        });
        let Some(displaced) = make_room(entries.collect(), &request.tenant, request.weight, wanted, open_max) else {
            return false;
        };
        all().filter(|open| displaced.contains(&order(open))).for_each(|open| open.displaced.cancel());
        true
    }
}

impl RequestHandle {
    /// Call it for a new request without `max_tokens`.
    pub fn reserve_as_it_grows(&self) {
        let JournalClient { billing, journal, .. } = &*self.client;
        self.with_open(|open| {
            open.reservation.as_mut().map(|reservation| billing.reserve_as_it_grows(reservation, journal))
        });
    }

    pub fn token_counts(&self) -> TokenCounts<'_> {
        TokenCounts::of(&self.client.journal, self.slot_refs[0])
    }

    /// All that the executor has generated. `progress` shows less while a reply waits for its tenant's budget.
    pub fn produced(&self) -> Progresses {
        self.slot_refs.iter().map(|&slot_ref| self.client.progress(slot_ref)).collect()
    }

    pub fn halt(&self, choice: usize) {
        self.client.journal.halt(self.slot_refs[choice].slot);
    }

    /// While others read the same slots, only the reply's completion counts.
    pub fn set_outcome(&self, outcome: Outcome) {
        self.with_open(|open| {
            let counts = open.readers == 1 || outcome == Outcome::Complete;
            open.reservation.as_mut().filter(|_| counts).map(|reservation| reservation.set_outcome(outcome))
        });
    }

    pub fn set_cached_tokens(&self, tokens: usize) {
        self.with_open(|open| {
            open.reservation.as_mut().map(|reservation| reservation.cached_tokens = Some(tokens as u32))
        });
    }

    /// Only `tokens` have really been sent. A repeatable request keeps its count, which may be another reader's.
    pub fn take_back_sent(&self, tokens: Option<u32>) {
        if self.with_open(|open| open.repeatable_id.is_none()) == Some(true) {
            self.token_counts().reset_sent(tokens);
        }
    }

    /// What [`Self::bill`] would write for the whole reply.
    pub fn complete_bill(&self) -> Option<Bill> {
        self.with_open(|open| open.reservation.as_ref()?.complete_bill(&self.client.journal)).flatten()
    }

    /// Returns once the bill is on the disk, or the disk has stalled.
    pub async fn bill(&self) {
        let finish = |open: &mut OpenRequest| {
            let is_final = open.readers == 1 || open.reservation.as_ref().is_some_and(Reservation::is_complete);
            // Another reader's bill may still be on its way to the disk.
            is_final && self.client.finish(open) || open.repeatable_id.is_some()
        };
        if self.with_open(finish) == Some(true) {
            self.client.billing.sync().await;
        }
    }

    fn with_open<T>(&self, work: impl FnOnce(&mut OpenRequest) -> T) -> Option<T> {
        self.client.slots().open.get_mut(&self.slot_refs[0].slot).map(work)
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.set_outcome(Outcome::Failed);
        }
        let mut slots = self.client.slots();
        if let Some(open) = slots.open.get_mut(&self.slot_refs[0].slot).filter(|open| open.readers > 1) {
            open.readers -= 1;
            return;
        }
        if let Some(mut open) = slots.open.remove(&self.slot_refs[0].slot) {
            self.client.finish(&mut open);
        }
        self.client.close(&mut slots, &self.slot_refs);
    }
}
