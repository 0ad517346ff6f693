//! What servers tell each other of tenants' limits, besides the bills.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::SharedStore;
use super::postgres::TIMEOUT;
use crate::Result;

/// A server that has not reported for this long has no requests in flight.
const REPORT_AGE_MAX: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct InFlight {
    pub requests: u32,
    /// What they have reserved of the budget. Servers report only what is held for `max_tokens`.
    pub tokens: u64,
}

/// How far a bucket is from full, or in a report, how much further it has come.
#[derive(Serialize, Deserialize)]
pub struct BucketUsage {
    pub tenant: String,
    pub unit: Unit,
    pub per_minute: u64,
    pub until_full_s: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Requests,
    Tokens,
}

#[derive(Deserialize)]
struct InFlightCounts {
    tenants: HashMap<String, InFlight>,
}

impl SharedStore {
    /// All of this server's requests in flight, by tenant, and what it has taken from buckets since its last report.
    pub fn report(&self, in_flight: &HashMap<String, InFlight>, consumed: &[BucketUsage]) -> Result<()> {
        let (in_flight, consumed) = (serde_json::to_string(in_flight)?, serde_json::to_string(consumed)?);
        let node = self.membership()?.node;
        let parameters = [&node, &in_flight, &consumed].map(|text| Some(text.as_str()));
        self.postgres.run("SELECT FROM standfast.report($1, $2::json, $3::json)", &parameters).map(drop)
    }

    /// The sums over the other servers.
    pub fn in_flight_elsewhere(&self) -> Result<HashMap<String, InFlight>> {
        let servers: Vec<InFlightCounts> = self.postgres.rows(
            "SELECT tenants FROM standfast.flights WHERE node <> $1 AND touched > now() - $2::interval",
            &[Some(&self.membership()?.node), Some(&interval(REPORT_AGE_MAX))],
        )?;
        let mut sums = HashMap::<_, InFlight>::new();
        for (tenant, in_flight) in servers.into_iter().flat_map(|server| server.tenants) {
            let sum = sums.entry(tenant).or_default();
            *sum = *sum + in_flight;
        }
        Ok(sums)
    }

    /// Those that have changed since the last call, and at the first call all that are not full.
    pub fn levels(&mut self) -> Result<Vec<BucketUsage>> {
        // A report is dated when it begins, and seen when it has ended.
        let span = self.levels_seen.replace(Instant::now()).map(|last| interval(last.elapsed() + TIMEOUT));
        let condition = if span.is_some() { "touched > now() - $1::interval" } else { "standfast.until_full_s(b) > 0" };
        let columns = "tenant, unit, per_minute, standfast.until_full_s(b) AS until_full_s";
        self.postgres.rows(&format!("SELECT {columns} FROM standfast.buckets b WHERE {condition}"), &[span.as_deref()])
    }
}

impl std::ops::Add for InFlight {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            tokens: self.tokens.saturating_add(other.tokens),
        }
    }
}

fn interval(span: Duration) -> String {
    format!("{} milliseconds", span.as_millis())
}
