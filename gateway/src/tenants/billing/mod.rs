//! Billing and quotas. Only this module writes bills and counts usage against limits.
//!
//! [`Billing::admit`] checks a request against its tenant's limits, [`Billing::reserve`] gives it a [`Reservation`],
//! and [`Billing::settle`] turns that into its bill. The bill goes to the spool, and from there to the ledger.
//!
//! A bill is written before the end of its reply is recorded, and before its slot is closed. A gateway that takes over
//! and finds that end unrecorded bills the request again, and the ledger keeps one bill for each id.

mod budget;
mod database;
mod flusher;
mod leases;
mod low_priority;
mod quota;
mod repeats;
mod reservation;
mod shared_limits;
mod spooler;
mod store_sync;
mod token_counts;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

use standfast_control::{GatewaySettings, Tenant};
use standfast_ipc::monotonic_now;
use standfast_journal::{Journal, Request, SlotRef, UsageCounter, UsageState};
use standfast_store::{Bill, DATABASE_FILE, InFlight, Month, Outcome, Store, Unit, is_repeatable};
use tokio::sync::watch;

use self::database::Database;
use self::flusher::UsageFlusher;
use self::leases::Leases;
use self::quota::Quota;
pub use self::quota::TokenEstimate;
pub use self::reservation::Reservation;
use self::shared_limits::UnreportedUsage;
use self::spooler::Spooler;
pub use self::store_sync::StoreSync;
pub use self::token_counts::TokenCounts;
use super::auth::Authenticator;
use crate::error::ApiError;

pub struct Billing {
    auth: Arc<Authenticator>,
    usage_state: Arc<UsageState>,
    folder: PathBuf,
    flusher: Arc<UsageFlusher>,
    /// Why new requests are refused, as it was last logged.
    fault: Mutex<Option<String>>,
    /// It is held from a request's check to its reservation, and is taken before `state`.
    admitting: Mutex<()>,
    /// Its lock also keeps the store sync and the main thread from using the usage state at once.
    state: Mutex<State>,
    /// Wakes the store sync for a request that waits for a lease.
    lease_wanted: Condvar,
    lease_updates: watch::Sender<()>,
    /// One thread at a time looks for an earlier bill.
    lookups: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    /// Each tenant's open requests. It is rebuilt from the journals at a takeover.
    in_flight: HashMap<String, OpenRequests>,
    /// The same for the other servers of a shared store, with only their tentative tokens.
    in_flight_elsewhere: HashMap<String, InFlight>,
    /// These two exist only with a shared store.
    unreported: Option<UnreportedUsage>,
    leases: Option<Leases>,
}

/// The sums over one tenant's reservations.
#[derive(Clone, Copy, Default)]
struct OpenRequests {
    requests: u32,
    /// Those of them that have low priority.
    low_priority: u32,
    tokens: u64,
    tentative_tokens: u64,
}

impl Billing {
    /// It is opened while the gateway is a standby, so that little is left to read at a takeover.
    pub fn open(
        settings: &GatewaySettings,
        usage_state: UsageState,
        auth: Arc<Authenticator>,
    ) -> standfast_store::Result<Self> {
        let (usage_state, is_shared) = (Arc::new(usage_state), settings.store.is_some());
        let mut database = Database::open(&settings.state_dir, Arc::clone(&usage_state))?;
        if let Ok(store) = database.store() {
            auth.catch_up(store)?;
        }
        let (unreported, leases) = (is_shared.then(UnreportedUsage::new), is_shared.then(Leases::default));
        Ok(Self {
            flusher: UsageFlusher::start(database, Arc::clone(&auth), Arc::clone(&usage_state))?,
            auth,
            usage_state,
            folder: settings.state_dir.clone(),
            fault: Mutex::default(),
            admitting: Mutex::default(),
            state: Mutex::new(State { unreported, leases, ..State::default() }),
            lease_wanted: Condvar::new(),
            lease_updates: watch::Sender::new(()),
            lookups: Arc::default(),
        })
    }

    /// Starts the spool, and returns whether any tenant may have changed since this was opened.
    pub fn take_over(&self) -> standfast_store::Result<bool> {
        let is_first = self.usage_state.spool_header().size.load(Acquire) == 0;
        let spooler = Spooler::start(self.folder.clone(), Arc::clone(&self.usage_state), || self.open_store())?;
        Ok(self.flusher.take_over(spooler, is_first)?)
    }

    pub fn close(&self) {
        self.flusher.spooler().inspect(|spooler| spooler.finish());
        self.flusher.finish();
    }

    /// Opens a connection to the store, which may block on the disk.
    pub fn open_store(&self) -> standfast_store::Result<Store> {
        Database::connect(&self.folder, &self.usage_state)
    }

    /// Waits until the bills so far are on the disk, or that has stalled.
    pub async fn sync(&self) {
        if let Some(spooler) = self.flusher.spooler() {
            spooler.sync().await;
        }
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.flusher.spooler().map(Spooler::backlog).map_or(0, |backlog| backlog.end.saturating_sub(backlog.start))
    }

    /// Fails if a new request's bill could not be stored. The error and the log name the cause and the path.
    pub fn check_health(&self) -> Result<(), ApiError> {
        let spooler = self.flusher.spooler();
        // The other half of the spool is kept for the requests in flight.
        let is_full = spooler.is_some_and(|spooler| self.backlog_bytes() > spooler.memory.size() / 2);
        let full = || format!("too many bills wait for {}", self.folder.join(DATABASE_FILE).display());
        let fault = spooler.and_then(Spooler::fault).or_else(|| self.flusher.fault()).or_else(|| is_full.then(full));
        let mut logged = lock(&self.fault);
        match &fault {
            _ if fault == *logged => {}
            Some(cause) => tracing::error!("new requests are refused, since usage cannot be recorded: {cause}"),
            None => tracing::info!("usage can be recorded again"),
        }
        *logged = fault;
        logged.clone().map_or(Ok(()), |cause| Err(ApiError::Store(cause)))
    }

    pub fn check(&self, tenant: &Tenant, estimate: TokenEstimate) -> Result<(), ApiError> {
        self.check_repeat(tenant, estimate, 0)
    }

    /// Counts an admitted request against the rate limits. Returns the headers that say what is left.
    pub fn take(&self, tenant: &Tenant, estimate: TokenEstimate) -> Vec<(String, String)> {
        let mut state = self.state();
        let quota = self.quota(&state, tenant);
        quota.take(estimate);
        if tenant.requests_per_minute.is_some() {
            state.add_unreported(&tenant.name, Unit::Requests, 1);
        }
        if tenant.tokens_per_minute.is_some() {
            state.add_unreported(&tenant.name, Unit::Tokens, estimate.tokens as i64);
        }
        quota.headers()
    }

    /// Reserves for a new request, or for one that an earlier gateway has left open.
    pub fn reserve(&self, choices: &[(&Request, SlotRef)], journal: &Journal, model: &str) -> Reservation {
        let (reservation, mut state) = (Reservation::new(choices, journal, model), self.state());
        // An earlier gateway may have died while it counted this one's bill.
        self.usage_state.finish_bill(&reservation.tenant, &reservation.id, reservation.month_tokens());
        state.in_flight.entry(reservation.tenant.clone()).or_default().add(&reservation);
        state.note_use(&reservation.tenant);
        reservation
    }

    /// Bills a reply as far as it has gone out, in case every process is killed before its end.
    pub fn write_partial_bill(&self, reservation: &mut Reservation, journal: &Journal) {
        let sent = journal.usage_counter(reservation.slot_refs[0], UsageCounter::Sent);
        // While the ledger cannot be written, the spool's room is kept for the final bills.
        let spooler = self.flusher.spooler().filter(|spooler| self.backlog_bytes() < spooler.memory.size() / 4);
        if let Some(spooler) = spooler.filter(|_| sent > reservation.partial_bill_tokens && !reservation.is_billed())
            && let Some((bill, _)) = reservation.bill(Outcome::Running, journal, Timestamp::now())
            && spooler.append(&bill).is_ok()
        {
            reservation.partial_bill_tokens = sent;
        }
    }

    /// Writes a request's final bill and releases its reservation. Returns whether there is a bill: a request that has
    /// never left the queue gets none.
    pub fn settle(&self, reservation: Reservation, journal: &Journal) -> bool {
        let (outcome, time) = (reservation.outcome.unwrap_or(Outcome::HungUp), Timestamp::now());
        let (bill, used_tokens) = reservation.bill(outcome, journal, time).unzip();
        let bill = bill.filter(|_| outcome == Outcome::Complete || !reservation.is_low_priority);
        bill.iter().for_each(|bill| self.write(bill));
        // As in the ledger, a repeatable request counts for the run that has come furthest.
        let floor = if is_repeatable(&reservation.id) { reservation.month_tokens() } else { 0 };
        let tokens = bill.as_ref().map_or(0, Bill::tokens).max(floor);
        let mut state = self.state();
        self.usage_state.begin_bill(
            &reservation.tenant,
            &reservation.id,
            Month::of(time).number(),
            reservation.month_tokens(),
        );
        journal.set_usage_counter(reservation.slot_refs[0], UsageCounter::Billed, Some(tokens as u32));
        self.usage_state.finish_bill(&reservation.tenant, &reservation.id, tokens);
        state.release(&reservation);
        drop(state);
        self.correct_rate(&reservation.tenant, reservation.counted_tokens, used_tokens.unwrap_or(0));
        reservation.log_end(outcome, bill.as_ref());
        bill.is_some()
    }

    /// Settles a request of an earlier gateway whose connection has not arrived. A client's hang-up would have come
    /// with its connection, so the server has lost this one. If the earlier gateway has billed it, that bill stands.
    pub fn settle_orphan(&self, mut reservation: Reservation, journal: &Journal) {
        if reservation.is_billed() {
            self.state().release(&reservation);
        } else {
            reservation.set_outcome(Outcome::Failed);
            self.settle(reservation, journal);
        }
    }

    fn write(&self, bill: &Bill) {
        if let Some(Err(error)) = self.flusher.spooler().map(|spooler| spooler.append(bill)) {
            tracing::error!(bill.id, "cannot spool a bill, so it waits in memory: {error}");
            self.flusher.keep_unspooled(bill.clone());
        }
    }

    /// Replaces a request's estimate in the limit for a minute with what it has really used.
    fn correct_rate(&self, tenant: &str, counted_tokens: u64, used_tokens: u64) {
        let Some(limit) = self.auth.tenant(tenant).and_then(|tenant| tenant.tokens_per_minute) else { return };
        let mut state = self.state();
        state.add_unreported(tenant, Unit::Tokens, used_tokens as i64 - counted_tokens as i64);
        let bucket = self.usage_state.of(tenant).tokens(limit.get(), monotonic_now());
        match used_tokens.checked_sub(counted_tokens) {
            Some(more) => bucket.take(more),
            None => bucket.put_back(counted_tokens - used_tokens),
        }
    }

    fn quota<'a>(&'a self, state: &State, tenant: &'a Tenant) -> Quota<'a> {
        let here = state.in_flight.get(&tenant.name).copied().unwrap_or_default();
        let elsewhere = state.in_flight_elsewhere.get(&tenant.name).map_or(0, |in_flight| in_flight.requests);
        // What other servers have reserved is within their leases.
        let in_flight = InFlight { requests: here.normal_requests().saturating_add(elsewhere), tokens: here.tokens };
        Quota {
            tenant,
            tenant_usage: self.usage_state.of(&tenant.name),
            in_flight,
            now: monotonic_now(),
            date: Timestamp::now(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    /// Changes what a reply without `max_tokens` has reserved.
    fn reserve(&mut self, reservation: &mut Reservation, tokens: u64) {
        if let Some(open) = self.in_flight.get_mut(&reservation.tenant) {
            open.remove(reservation);
            (reservation.reserved_tokens, reservation.grows) = (tokens, true);
            open.add(reservation);
        }
        self.note_use(&reservation.tenant);
    }

    fn release(&mut self, reservation: &Reservation) {
        match self.in_flight.get_mut(&reservation.tenant) {
            Some(open) if open.requests > 1 => open.remove(reservation),
            _ => _ = self.in_flight.remove(&reservation.tenant),
        }
        self.note_use(&reservation.tenant);
    }

    /// Whether a request with `max_tokens`, on any server, may still give some of the budget back.
    fn has_tentative_tokens(&self, tenant: &str) -> bool {
        self.in_flight.get(tenant).is_some_and(|open| open.tentative_tokens > 0)
            || self.in_flight_elsewhere.get(tenant).is_some_and(|in_flight| in_flight.tokens > 0)
    }

    fn note_use(&mut self, tenant: &str) {
        self.leases.iter_mut().for_each(|leases| leases.note_change(tenant));
    }
}

impl OpenRequests {
    fn normal_requests(&self) -> u32 {
        self.requests - self.low_priority
    }

    fn add(&mut self, reservation: &Reservation) {
        self.requests += 1;
        self.low_priority += u32::from(reservation.is_low_priority);
        self.tokens += reservation.held_tokens();
        self.tentative_tokens += reservation.tentative_tokens();
    }

    fn remove(&mut self, reservation: &Reservation) {
        self.requests -= 1;
        self.low_priority -= u32::from(reservation.is_low_priority);
        self.tokens -= reservation.held_tokens();
        self.tentative_tokens -= reservation.tentative_tokens();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
