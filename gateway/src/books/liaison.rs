//! The thread that keeps a server in step with a shared store, so that no request waits for that.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use metrics::{describe_gauge, gauge};
use serde_json::Value;
use standfast_control::{Change, GatewaySettings, Origin, Tenant};
use standfast_ipc::exit_failing;
use standfast_store::{Address, Call, Caller, Error, Month, Result, SHARED_PATIENCE, Shared, Store};

use crate::state::Gateway;

const ROUND_PAUSE: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const UP: &str = "standfast_store_up";
const BACKLOG: &str = "standfast_store_backlog_requests";

pub struct Liaison {
    gateway: Arc<Gateway>,
    /// As the keeper has last been told of them.
    dedicated: Option<Vec<Tenant>>,
    /// While the store cannot be used.
    trouble: Option<String>,
}

impl Liaison {
    /// For the active gateway. It does nothing without a shared store.
    pub fn start(gateway: &Arc<Gateway>) -> io::Result<()> {
        if gateway.settings.load().store.is_none() {
            return Ok(());
        }
        describe_gauge!(UP, "Whether the shared store can be used.");
        describe_gauge!(BACKLOG, "Bills that are still to be delivered to the shared store.");
        let mut liaison = Self { gateway: Arc::clone(gateway), dedicated: None, trouble: None };
        thread::Builder::new().name("liaison".into()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| liaison.work()));
            // This gateway would never hear of a revocation again.
            exit_failing(1)
        })?;
        Ok(())
    }

    /// For the admin API, on a connection of its own, so that a long query delays no revocation.
    pub fn answer(settings: &GatewaySettings, call: &Call, caller: &Caller<'_>) -> Result<Value> {
        // One server's changes would only outrun each other.
        static CHANGING: Mutex<()> = Mutex::new(());
        let start = Instant::now();
        let _turn = (!matches!(call, Call::Usage(_))).then(|| CHANGING.lock().unwrap_or_else(PoisonError::into_inner));
        if start.elapsed() > SHARED_PATIENCE {
            return Err(Error::Down("earlier changes have been waiting for it".into()));
        }
        connect(settings)?.answer(call, caller)
    }

    fn work(&mut self) {
        if let Err(error) = self.gateway.books.load_leases() {
            tracing::warn!("cannot read this server's leases of budgets: {error}");
        }
        loop {
            // The settings are read each time, since a reload may have changed the password.
            let connected = self.gateway.books.open_store().and_then(|_| connect(&self.gateway.settings.load_full()));
            let Err(error) = connected.and_then(|shared| self.keep_in_step(shared));
            self.gateway.books.forget_flights_elsewhere();
            self.gateway.books.note_store_down();
            let replica = self.gateway.books.open_store();
            let _ = replica.and_then(|replica| self.heed(&replica));
            self.note(Some(error.to_string()));
            thread::sleep(RETRY_PAUSE);
        }
    }

    fn keep_in_step(&mut self, mut shared: Shared) -> Result<std::convert::Infallible> {
        let mut leased_month = None;
        loop {
            // Another connection is needed once the state directory's database has been written again.
            shared.replica().check_in_place()?;
            shared.catch_up()?;
            self.gateway.directory.catch_up(shared.replica())?;
            let has_more_bills = self.exchange(&mut shared)?;
            self.gateway.books.review_leases(&mut shared, &mut leased_month)?;
            self.heed(shared.replica())?;
            self.note(None);
            if !has_more_bills {
                self.gateway.books.renew_leases_for(&mut shared, ROUND_PAUSE)?;
            }
        }
    }

    /// Bills go out before the flights that lack them, and are read after, so no request is missed between the two.
    fn exchange(&self, shared: &mut Shared) -> Result<bool> {
        let (books, month) = (&self.gateway.books, Month::of(Timestamp::now()));
        let in_flight = books.in_flight_here();
        let has_more_bills = shared.deliver()?;
        books.report_takings(|takings| shared.report(&in_flight, takings))?;
        books.adopt_levels(shared.levels()?);
        let in_flight = shared.in_flight_elsewhere()?;
        books.adopt_elsewhere(in_flight, month, shared.month_elsewhere(month)?);
        Ok(has_more_bills)
    }

    /// Acts on what the replica has, also if a round has got only halfway.
    fn heed(&mut self, replica: &Store) -> Result<()> {
        gauge!(BACKLOG).set(replica.undelivered()? as f64);
        self.gateway.directory.catch_up(replica)?;
        let dedicated = replica.dedicated_tenants()?;
        if self.dedicated.as_ref() != Some(&dedicated) {
            let origin = Origin { actor: "gateway".into(), call: format!("liaison-{:x}", fastrand::u64(..)) };
            drop(self.gateway.petitions.ask(Change::Dedication, &origin));
            self.dedicated = Some(dedicated);
        }
        Ok(())
    }

    fn note(&mut self, trouble: Option<String>) {
        gauge!(UP).set(u8::from(trouble.is_none()));
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(cause) => tracing::error!("cannot use the shared store, so this server goes on alone: {cause}"),
            None => tracing::info!("the shared store is back"),
        }
        self.trouble = trouble;
    }
}

fn connect(settings: &GatewaySettings) -> Result<Shared> {
    let url = settings.store.as_ref().ok_or_else(|| Error::Missing("shared store".into()))?;
    Shared::connect(&settings.state_dir, &Address::parse(url)?)
}
