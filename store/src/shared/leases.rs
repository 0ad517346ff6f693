//! Leases of monthly budgets. A server bills a tenant only up to its *ceiling*, a total for the month, and the store
//! keeps the sum of all ceilings within the budget. A server's own copy of a ceiling is never above the store's.

use serde::{Deserialize, Serialize};

use super::SharedStore;
use crate::{Month, Result, Store};

#[derive(Clone, Copy)]
pub struct Lease {
    /// The lease is void if the budget is lowered below this.
    pub budget: u64,
    pub ceiling: u64,
}

/// The other servers' sums for one tenant.
#[derive(Default, Deserialize)]
pub struct LeasedElsewhere {
    pub tenant: String,
    pub servers: u64,
    /// Billed or reserved.
    pub used: u64,
    /// The same, with what waits for room.
    pub needed: u64,
    pub ceiling: u64,
    /// One of them needs more than it has.
    pub is_wanted: bool,
    /// Of this server's own lease.
    pub version: u64,
}

#[derive(Serialize)]
pub struct LeaseRequest {
    pub tenant: String,
    pub budget: u64,
    pub used: u64,
    pub needed: u64,
    pub ceiling: u64,
    pub version: u64,
}

impl SharedStore {
    pub fn leased_elsewhere(&self, month: Month, tenants: &[&String]) -> Result<Vec<LeasedElsewhere>> {
        self.postgres.rows(
            "SELECT wanted AS tenant, servers, is_wanted, greatest(others.used, 0) AS used, greatest(others.needed, 0) AS needed,
                 greatest(others.ceiling, 0) AS ceiling, coalesce(own.version, 0) AS version
             FROM json_array_elements_text($3::json) AS wanted
             CROSS JOIN standfast.leased_elsewhere($1, $2, wanted) AS others
             LEFT JOIN standfast.leases AS own ON own.tenant = wanted AND own.month = $2 AND own.node = $1",
            &[Some(&self.membership()?.node), Some(&month.first_day()), Some(&serde_json::to_string(tenants)?)],
        )
    }

    /// Gives the tenants' new ceilings. It leaves out those whose `version` is out of date.
    pub fn lease(&self, month: Month, requests: &[LeaseRequest]) -> Result<Vec<(String, u64)>> {
        let rows = self.postgres.run(
            "SELECT tenant, ceiling FROM standfast.lease($1, $2, $3::json)",
            &[Some(&self.membership()?.node), Some(&month.first_day()), Some(&serde_json::to_string(requests)?)],
        )?;
        Ok(rows.iter().map(|row| (row.get(0), row.get::<_, i64>(1) as u64)).collect())
    }

    /// The tenants of which the store has a lease for this server. It drops those of earlier months.
    pub fn leased_tenants(&self, month: Month) -> Result<Vec<String>> {
        self.tenants(
            month,
            "WITH past AS (DELETE FROM standfast.leases WHERE node = $1 AND month < $2)
             SELECT tenant FROM standfast.leases WHERE node = $1 AND month = $2",
        )
    }

    /// Those of them for which another server waits for room.
    pub fn wanted_leases(&self, month: Month) -> Result<Vec<String>> {
        self.tenants(
            month,
            "SELECT DISTINCT tenant FROM standfast.leases AS other JOIN standfast.leases AS own USING (tenant, month)
             WHERE own.node = $1 AND other.node <> $1 AND month = $2
                 AND other.needed > other.ceiling AND other.touched > now() - interval '5 seconds'",
        )
    }

    /// For a server that has stopped, and has delivered all its bills.
    pub fn return_leases(&self) -> Result<()> {
        self.store.database.execute("DELETE FROM leases", [])?;
        self.postgres.run("DELETE FROM standfast.leases WHERE node = $1", &[Some(&self.membership()?.node)]).map(drop)
    }

    fn tenants(&self, month: Month, sql: &str) -> Result<Vec<String>> {
        let rows = self.postgres.run(sql, &[Some(&self.membership()?.node), Some(&month.first_day())])?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }
}

impl Store {
    pub fn leases(&self, month: Month) -> Result<Vec<(String, Lease)>> {
        let sql = "SELECT tenant, budget, ceiling FROM leases JOIN membership USING (node) WHERE month = ?";
        let mut statement = self.database.prepare(sql)?;
        let leases = statement.query_map([month.first_day()], |row| {
            let (tenant, budget, ceiling): (_, i64, i64) = row.try_into()?;
            Ok((tenant, Lease { budget: budget as u64, ceiling: ceiling as u64 }))
        })?;
        Ok(leases.collect::<rusqlite::Result<_>>()?)
    }

    /// For a successor, and for a start while the shared store is down.
    pub fn save_leases(&self, month: Month, leases: &[(String, Lease)]) -> Result<()> {
        let transaction = self.database.unchecked_transaction()?;
        for (tenant, Lease { budget, ceiling }) in leases {
            // One that has not changed costs no write, and so no sync.
            let sql = "INSERT OR REPLACE INTO leases
                       SELECT ?, node, ?, ?, ? FROM membership EXCEPT SELECT * FROM leases WHERE tenant = ?1";
            transaction.prepare_cached(sql)?.execute((tenant, month.first_day(), *budget as i64, *ceiling as i64))?;
        }
        Ok(transaction.commit()?)
    }
}
