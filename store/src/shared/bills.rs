//! The ledger. A server's own is its outbox, and the store keeps one bill for each id.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::postgres::replace_nul;
use super::{Membership, SharedStore};
use crate::{Month, Result, Store, is_repeatable};

const PAGE_BILLS: usize = 2000;

/// What `days` has beyond the sums of `requests`.
pub(super) const OLDER_DAYS: &str = "
    SELECT day, tenant, key, model, sum(requests) AS requests, sum(failed) AS failed, sum(prompt_tokens) AS prompt_tokens,
        sum(cached_tokens) AS cached_tokens, sum(completion_tokens) AS completion_tokens
    FROM (
        SELECT * FROM days UNION ALL
        SELECT substr(time, 1, 10), tenant, key, model, -1, -(outcome = 'failed'),
            -prompt_tokens, -cached_tokens, -completion_tokens
        FROM requests
    ) GROUP BY 1, 2, 3, 4 HAVING sum(requests) > 0";

#[derive(Deserialize)]
struct Billed {
    tenant: String,
    tokens: i64,
    delivery: i64,
}

impl SharedStore {
    /// Hands over a page of this server's bills, and says whether there may be more.
    pub fn deliver(&mut self) -> Result<bool> {
        // On a full disk they stay in the spool, and are reported as pending.
        let _ = self.store.import();
        let Membership { node, delivered: noted, .. } = self.membership()?;
        let confirmed = self.postgres.run("SELECT delivered FROM standfast.members WHERE node = $1", &[Some(&node)])?;
        let confirmed: Option<i64> = confirmed.first().map(|row| row.get(0));
        // Either side may have been restored from a backup.
        let start = noted.min(confirmed.unwrap_or(0));
        let sql = "SELECT * FROM requests WHERE number > ? ORDER BY number LIMIT ?";
        let bills = self.store.objects(sql, (start, PAGE_BILLS as i64))?;
        let older_days = match confirmed {
            Some(_) if bills.is_empty() => return Ok(false),
            Some(_) => "[]".into(),
            None => {
                self.store.database.query_row("SELECT older_days FROM membership", [], |row| row.get::<_, String>(0))?
            }
        };
        let (last, has_more) =
            (bills.last().and_then(|bill| bill["number"].as_i64()).unwrap_or(start), bills.len() == PAGE_BILLS);
        let (repeatable, bills) = bills.into_iter().partition(|bill| bill["id"].as_str().is_some_and(is_repeatable));
        self.postgres.run(
            "SELECT FROM standfast.deliver_all($1, $2::bigint, $3::json, $4::json, $5::json)",
            &[
                Some(&node),
                Some(&last.to_string()),
                Some(&to_json(bills)),
                Some(&older_days),
                Some(&to_json(repeatable)),
            ],
        )?;
        self.store.database.execute("UPDATE membership SET delivered = ? WHERE delivered = ?", (last, noted))?;
        Ok(has_more)
    }

    /// What the other servers have billed in this month, for each tenant that it has changed for.
    pub fn month_elsewhere(&mut self, month: Month) -> Result<HashMap<String, u64>> {
        let seen = self.months_seen.filter(|&(earlier, _)| earlier == month).map_or(0, |(_, delivery)| delivery);
        let billed: Vec<Billed> = self.postgres.rows(
            "SELECT tenant, greatest(sum(prompt_tokens + completion_tokens), 0) AS tokens, max(delivery) AS delivery
             FROM standfast.days WHERE node <> $1 AND day >= $2 AND tenant IN
                 (SELECT tenant FROM standfast.days WHERE node <> $1 AND day >= $2 AND delivery > $3::bigint)
             GROUP BY tenant",
            &[Some(&self.membership()?.node), Some(&month.first_day()), Some(&seen.to_string())],
        )?;
        // So that a restart in an outage does not forget them.
        let transaction = self.store.database.transaction()?;
        for Billed { tenant, tokens, .. } in &billed {
            let mut write = transaction.prepare_cached("INSERT OR REPLACE INTO elsewhere VALUES (?, ?, ?)")?;
            write.execute((tenant, month.first_day(), tokens))?;
        }
        transaction.commit()?;
        self.months_seen = Some((month, billed.iter().map(|billed| billed.delivery).fold(seen, i64::max)));
        Ok(billed.into_iter().map(|billed| (billed.tenant, billed.tokens as u64)).collect())
    }
}

impl Store {
    /// The requests in this ledger that the shared store has not confirmed.
    pub fn undelivered(&self) -> Result<u64> {
        let sql = "SELECT count(*) FROM requests WHERE number > (SELECT delivered FROM membership)";
        Ok(self.database.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))? as u64)
    }

    /// As it was last read from the shared store.
    pub fn month_elsewhere(&self, month: Month) -> Result<HashMap<String, u64>> {
        let mut statement =
            self.database.prepare("SELECT tenant, tokens FROM elsewhere, membership WHERE month = ?")?;
        let sums = statement.query_map([month.first_day()], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)))?;
        Ok(sums.collect::<rusqlite::Result<_>>()?)
    }
}

pub(super) fn to_json(mut rows: Vec<Value>) -> String {
    for row in &mut rows {
        row["model"] = json!(row["model"].as_str().map(replace_nul));
    }
    Value::Array(rows).to_string()
}
