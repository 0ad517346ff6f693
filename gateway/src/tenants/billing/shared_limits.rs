//! Rate limits that several servers share through a store. The store sync calls these, and none waits for the store
//! with the lock held.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use standfast_ipc::monotonic_now;
use standfast_journal::TokenBucket;
use standfast_store::{BucketUsage, InFlight, Month, Result, Unit};

use super::{Billing, OpenRequests, State};

/// Each tenant's usage that has not been reported to the shared store's buckets. What is put back counts as negative.
pub type UnreportedUsage = HashMap<(String, Unit), i64>;

impl Billing {
    /// This server's requests, to report to the others. They learn the rest of what is reserved from the leases.
    pub(super) fn in_flight_here(&self) -> HashMap<String, InFlight> {
        let report = |open: &OpenRequests| InFlight { requests: open.normal_requests(), tokens: open.tentative_tokens };
        self.state().in_flight.iter().map(|(tenant, open)| (tenant.clone(), report(open))).collect()
    }

    /// If `send` fails, the usage is kept for the next report, and so may count twice.
    pub(super) fn report_usage(&self, send: impl FnOnce(&[BucketUsage]) -> Result<()>) -> Result<()> {
        let mut state = self.state();
        let unreported = state.unreported.as_mut().map(mem::take).unwrap_or_default();
        let level = |((tenant, unit), &amount): (&(String, Unit), &i64)| {
            let terms = self.auth.tenant(tenant)?;
            let limit = if *unit == Unit::Requests { terms.requests_per_minute } else { terms.tokens_per_minute };
            let per_minute = limit?.get();
            // After an outage most of the usage has long been refilled, so no more is reported than is still owed.
            let owed = self.bucket(tenant, *unit, per_minute).until_full().as_secs_f64();
            let until_full_s = (amount as f64 * 60.0 / per_minute as f64).min(owed);
            Some(BucketUsage { tenant: tenant.clone(), unit: *unit, per_minute, until_full_s })
        };
        let levels: Vec<_> = unreported.iter().filter_map(level).collect();
        drop(state);
        send(&levels).inspect_err(|_| {
            let mut state = self.state();
            unreported.into_iter().for_each(|((tenant, unit), amount)| state.add_unreported(&tenant, unit, amount));
        })
    }

    pub(super) fn apply_levels(&self, levels: Vec<BucketUsage>) {
        for BucketUsage { tenant, unit, per_minute, until_full_s } in levels {
            let state = self.state();
            let bucket = self.bucket(&tenant, unit, per_minute);
            let unreported = state.unreported.as_ref().and_then(|unreported| unreported.get(&(tenant, unit)));
            let until_full_s =
                until_full_s + unreported.map_or(0.0, |&amount| amount as f64 * 60.0 / per_minute as f64);
            bucket.set_until_full(Duration::try_from_secs_f64(until_full_s).unwrap_or_default());
        }
    }

    pub(super) fn apply_usage_elsewhere(
        &self,
        in_flight: HashMap<String, InFlight>,
        month: Month,
        billed: HashMap<String, u64>,
    ) {
        for (tenant, tokens) in billed {
            let _state = self.state();
            self.usage_state.of(&tenant).set_month_elsewhere(month.number(), tokens);
        }
        self.state().in_flight_elsewhere = in_flight;
    }

    /// Call it when the store is down, since nothing would then report the end of those requests.
    pub(super) fn forget_in_flight_elsewhere(&self) {
        self.state().in_flight_elsewhere.clear();
    }

    fn bucket(&self, tenant: &str, unit: Unit, per_minute: u64) -> TokenBucket<'_> {
        match unit {
            Unit::Requests => self.usage_state.of(tenant).requests(per_minute, monotonic_now()),
            Unit::Tokens => self.usage_state.of(tenant).tokens(per_minute, monotonic_now()),
        }
    }
}

impl State {
    pub(super) fn add_unreported(&mut self, tenant: &str, unit: Unit, amount: i64) {
        if let Some(unreported) = &mut self.unreported {
            *unreported.entry((tenant.into(), unit)).or_default() += amount;
        }
    }
}
