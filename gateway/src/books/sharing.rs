//! The limits, where other servers count against them too. The liaison calls these, and none waits with the lock held.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use standfast_ipc::monotonic_now;
use standfast_journal::Bucket;
use standfast_store::{InFlight, Level, Month, Result, Unit};

use super::{Books, OpenRequests, State};

/// By tenant, what the shared store's buckets have not heard of. What is put back counts as negative.
pub type Takings = HashMap<(String, Unit), i64>;

impl Books {
    /// For the other servers, which learn the rest of what is reserved from the leases.
    pub(super) fn in_flight_here(&self) -> HashMap<String, InFlight> {
        let report = |open: &OpenRequests| InFlight { requests: open.requests, tokens: open.tentative_tokens };
        self.state().in_flight.iter().map(|(tenant, open)| (tenant.clone(), report(open))).collect()
    }

    /// If `send` fails they are kept, and so may count twice.
    pub(super) fn report_takings(&self, send: impl FnOnce(&[Level]) -> Result<()>) -> Result<()> {
        let mut state = self.state();
        let takings = state.takings.as_mut().map(mem::take).unwrap_or_default();
        let level = |((tenant, unit), &amount): (&(String, Unit), &i64)| {
            let terms = self.directory.tenant(tenant)?;
            let limit = if *unit == Unit::Requests { terms.requests_per_minute } else { terms.tokens_per_minute };
            let per_minute = limit?.get();
            // After an outage, most of it has been refilled long since.
            let owed = self.bucket(tenant, *unit, per_minute).until_full().as_secs_f64();
            let until_full_s = (amount as f64 * 60.0 / per_minute as f64).min(owed);
            Some(Level { tenant: tenant.clone(), unit: *unit, per_minute, until_full_s })
        };
        let levels: Vec<_> = takings.iter().filter_map(level).collect();
        drop(state);
        send(&levels).inspect_err(|_| {
            let mut state = self.state();
            takings.into_iter().for_each(|((tenant, unit), amount)| state.note_taking(&tenant, unit, amount));
        })
    }

    pub(super) fn adopt_levels(&self, levels: Vec<Level>) {
        for Level { tenant, unit, per_minute, until_full_s } in levels {
            let state = self.state();
            let bucket = self.bucket(&tenant, unit, per_minute);
            let unreported = state.takings.as_ref().and_then(|takings| takings.get(&(tenant, unit)));
            let until_full_s =
                until_full_s + unreported.map_or(0.0, |&amount| amount as f64 * 60.0 / per_minute as f64);
            bucket.set_until_full(Duration::try_from_secs_f64(until_full_s).unwrap_or_default());
        }
    }

    pub(super) fn adopt_elsewhere(
        &self,
        in_flight: HashMap<String, InFlight>,
        month: Month,
        billed: HashMap<String, u64>,
    ) {
        for (tenant, tokens) in billed {
            let _state = self.state();
            self.meters.of(&tenant).set_month_elsewhere(month.number(), tokens);
        }
        self.state().in_flight_elsewhere = in_flight;
    }

    /// Nothing would tell of their end.
    pub(super) fn forget_flights_elsewhere(&self) {
        self.state().in_flight_elsewhere.clear();
    }

    fn bucket(&self, tenant: &str, unit: Unit, per_minute: u64) -> Bucket<'_> {
        match unit {
            Unit::Requests => self.meters.of(tenant).requests(per_minute, monotonic_now()),
            Unit::Tokens => self.meters.of(tenant).tokens(per_minute, monotonic_now()),
        }
    }
}

impl State {
    pub(super) fn note_taking(&mut self, tenant: &str, unit: Unit, amount: i64) {
        if let Some(takings) = &mut self.takings {
            *takings.entry((tenant.into(), unit)).or_default() += amount;
        }
    }
}
