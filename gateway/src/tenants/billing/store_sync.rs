//! The thread that keeps this server in sync with a shared store, so that no request waits for the store.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use metrics::{describe_gauge, gauge};
use serde_json::Value;
use standfast_control::{Change, GatewaySettings, Requester, Tenant};
use standfast_ipc::exit_failing;
use standfast_store::{Address, Call, Caller, Error, Month, Result, SHARED_STORE_TIMEOUT, SharedStore, Store};

use super::Billing;
use crate::control::Control;

const ROUND_PAUSE: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const UP: &str = "standfast_store_up";
const BACKLOG: &str = "standfast_store_backlog_requests";

pub struct StoreSync {
    control: Arc<Control>,
    billing: Arc<Billing>,
    /// The dedicated tenants, as of the last time that the keeper was told of a change.
    dedicated: Option<Vec<Tenant>>,
    /// Why the store cannot be used, while that is so.
    error_text: Option<String>,
}

impl StoreSync {
    /// Only the active gateway calls it. It does nothing without a shared store.
    pub fn start(control: &Arc<Control>, billing: &Arc<Billing>) -> io::Result<()> {
        if control.settings.load().store.is_none() {
            return Ok(());
        }
        describe_gauge!(UP, "Whether the shared store can be used.");
        describe_gauge!(BACKLOG, "Bills that are still to be delivered to the shared store.");
        let mut sync =
            Self { control: Arc::clone(control), billing: Arc::clone(billing), dedicated: None, error_text: None };
        thread::Builder::new().name("store-sync".into()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| sync.run()));
            // Without this thread, the gateway would never learn of a revoked key.
            exit_failing(1)
        })?;
        Ok(())
    }

    /// Answers a call of the admin API on a connection of its own, so that a long query delays no revocation.
    pub fn answer(settings: &GatewaySettings, call: &Call, caller: &Caller<'_>) -> Result<Value> {
        // This server makes one change at a time, since concurrent ones would only conflict in the store.
        static CHANGING: Mutex<()> = Mutex::new(());
        let start = Instant::now();
        let _turn = (!matches!(call, Call::Usage(_))).then(|| CHANGING.lock().unwrap_or_else(PoisonError::into_inner));
        if start.elapsed() > SHARED_STORE_TIMEOUT {
            return Err(Error::Down("earlier changes have been waiting for it".into()));
        }
        connect(settings)?.answer(call, caller)
    }

    fn run(&mut self) {
        if let Err(error) = self.billing.load_leases() {
            tracing::warn!("cannot read this server's leases of budgets: {error}");
        }
        loop {
            // The settings are read each time, since a reload may have changed the password.
            let connected = self.billing.open_store().and_then(|_| connect(&self.control.settings.load_full()));
            let Err(error) = connected.and_then(|shared| self.sync_forever(shared));
            self.billing.forget_in_flight_elsewhere();
            self.billing.note_store_down();
            let replica = self.billing.open_store();
            let _ = replica.and_then(|replica| self.apply_replica(&replica));
            self.report_health(Some(error.to_string()));
            thread::sleep(RETRY_PAUSE);
        }
    }

    fn sync_forever(&mut self, mut shared: SharedStore) -> Result<std::convert::Infallible> {
        let mut leased_month = None;
        loop {
            // Another connection is needed once the state directory's database has been written again.
            shared.replica().check_in_place()?;
            shared.catch_up()?;
            self.billing.auth.catch_up(shared.replica())?;
            let has_more_bills = self.exchange(&mut shared)?;
            self.billing.review_leases(&mut shared, &mut leased_month)?;
            self.apply_replica(shared.replica())?;
            self.report_health(None);
            if !has_more_bills {
                self.billing.renew_leases_for(&mut shared, ROUND_PAUSE)?;
            }
        }
    }

    /// Exchanges usage with the other servers. Bills are sent before the report of open requests that no longer lists
    /// them, and are read after the others' reports, so no request is missed between the two.
    fn exchange(&self, shared: &mut SharedStore) -> Result<bool> {
        let (billing, month) = (&self.billing, Month::of(Timestamp::now()));
        let in_flight = billing.in_flight_here();
        let has_more_bills = shared.deliver()?;
        billing.report_usage(|unreported| shared.report(&in_flight, unreported))?;
        billing.apply_levels(shared.levels()?);
        let in_flight = shared.in_flight_elsewhere()?;
        billing.apply_usage_elsewhere(in_flight, month, shared.month_elsewhere(month)?);
        Ok(has_more_bills)
    }

    /// Acts on what the local replica has, even if a round has got only halfway.
    fn apply_replica(&mut self, replica: &Store) -> Result<()> {
        gauge!(BACKLOG).set(replica.undelivered()? as f64);
        self.billing.auth.catch_up(replica)?;
        let dedicated = replica.dedicated_tenants()?;
        if self.dedicated.as_ref() != Some(&dedicated) {
            let requester = Requester { actor: "gateway".into(), call: format!("store-sync-{:x}", fastrand::u64(..)) };
            drop(self.control.keeper.ask(Change::DedicatedTenantsChanged, &requester));
            self.dedicated = Some(dedicated);
        }
        Ok(())
    }

    fn report_health(&mut self, error_text: Option<String>) {
        gauge!(UP).set(u8::from(error_text.is_none()));
        match &error_text {
            _ if error_text == self.error_text => {}
            Some(cause) => tracing::error!("cannot use the shared store, so this server goes on alone: {cause}"),
            None => tracing::info!("the shared store is back"),
        }
        self.error_text = error_text;
    }
}

fn connect(settings: &GatewaySettings) -> Result<SharedStore> {
    let url = settings.store.as_ref().ok_or_else(|| Error::Missing("shared store".into()))?;
    SharedStore::connect(&settings.state_dir, &Address::parse(url)?)
}
