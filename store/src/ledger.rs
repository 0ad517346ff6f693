//! The usage ledger: one row for each request, and sums for each day.

use std::collections::HashMap;
use std::fmt;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::audit::next_page;
use crate::database::format_time;
use crate::{Bill, Outcome, Result, Spool, Store, is_repeatable};

const PAGE_REQUESTS: usize = 5000;
/// An import yields about every 0.1 ms. A request that needs this core would otherwise wait for a whole time slice.
const BILLS_PER_YIELD: usize = 8;
/// After this many bills an import stops yielding, so that the spool does not fill while the cores are busy.
const YIELDING_BILLS_MAX: usize = 800;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsageQuery {
    pub by: Grouping,
    pub tenant: Option<String>,
    pub key: Option<String>,
    pub model: Option<String>,
    /// The first and the last day, in UTC.
    pub since: Option<Date>,
    pub until: Option<Date>,
    /// For the next page of requests.
    pub after: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    Request,
    #[default]
    Tenant,
    Key,
    Model,
    Day,
}

/// A calendar month in UTC, as its first day.
#[derive(Clone, Copy, PartialEq)]
pub struct Month(Date);

impl Store {
    /// How far the spool has been copied into the ledger.
    pub fn imported(&self) -> Result<u64> {
        imported(&self.database)
    }

    /// Copies the rest of the spool's file, and returns the position after it.
    pub fn import(&mut self) -> Result<u64> {
        match Spool::open(&self.folder)? {
            Some(spool) => self.import_from(&spool, u64::MAX),
            None => self.imported(),
        }
    }

    pub fn import_from(&mut self, spool: &Spool, end: u64) -> Result<u64> {
        let next_bill = |position: &mut u64| if *position < end { spool.next_bill(position) } else { Ok(None) };
        let position = self.imported()?;
        if next_bill(&mut position.clone())?.is_none() {
            return Ok(position);
        }
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let (mut position, mut count) = (imported(&transaction)?, 0);
        while let Some(bill) = next_bill(&mut position)? {
            insert(&transaction, &bill)?;
            count += 1;
            if count % BILLS_PER_YIELD == 0 && count < YIELDING_BILLS_MAX {
                std::thread::yield_now();
            }
        }
        transaction.execute("UPDATE spool SET position = ?", [position as i64])?;
        Ok(transaction.commit().map(|()| position)?)
    }

    /// For a server's start: copies the bills that wait in the file into `memory`, and gives their positions. The
    /// replies that the last server left running have failed, and are billed as far as their checkpoints.
    pub fn load_spool(&self, memory: &Spool) -> Result<std::ops::Range<u64>> {
        let start = self.imported()?;
        let mut end = Spool::open(&self.folder)?.map_or(Ok(start), |file| file.copy_bills(memory, start))?;
        let mut running = self.database.prepare("SELECT * FROM requests WHERE outcome = 'running'")?;
        let mut bills = HashMap::new();
        for bill in running.query_and_then([], read_bill)? {
            bill.map(|bill| bills.insert(bill.id.clone(), bill))?;
        }
        self.pending()?.into_iter().for_each(|bill| keep_latest(&mut bills, bill));
        for bill in bills.into_values().filter(|bill| bill.outcome == Outcome::Running) {
            // Without room it stays as it is, with its tokens counted, until the next start.
            let _ = memory.append(&Bill { outcome: Outcome::Failed, ..bill }, start, &mut end);
        }
        Ok(start..end)
    }

    /// Writes bills that the spool could not take.
    pub fn record(&mut self, bills: &[Bill]) -> Result<()> {
        let transaction = self.database.transaction()?;
        bills.iter().try_for_each(|bill| insert(&transaction, bill))?;
        Ok(transaction.commit()?)
    }

    /// The bill that a request will have once `spool` has been imported up to `end`, and then `later`.
    pub fn bill_of(&self, id: &str, spool: &Spool, end: u64, later: Vec<Bill>) -> Result<Option<Bill>> {
        let (mut position, mut bills) = (self.imported()?, Vec::new());
        while position < end
            && let Some(bill) = spool.next_bill(&mut position)?
        {
            bills.extend(Some(bill).filter(|bill| bill.id == id));
        }
        let bills = find(&self.database, id)?.into_iter().chain(bills).chain(later);
        Ok(bills.reduce(|old, bill| if bill.supersedes(&old) { bill } else { old }))
    }

    /// Those of the `bills` whose requests are neither in the ledger nor in the spool's file.
    pub fn unrecorded(&mut self, bills: Vec<Bill>) -> Result<Vec<Bill>> {
        self.import()?;
        let missing = |bill: Bill| find(&self.database, &bill.id).map(|old| old.is_none().then_some(bill)).transpose();
        bills.into_iter().filter_map(missing).collect()
    }

    /// Each tenant's tokens in a month, including those of bills that are still in the spool.
    pub fn month_tokens(&mut self, month: Month) -> Result<HashMap<String, u64>> {
        let _ = self.import();
        let sql = "SELECT tenant, sum(prompt_tokens + completion_tokens) FROM days WHERE day >= ? GROUP BY tenant";
        let mut statement = self.database.prepare(sql)?;
        let sums = statement.query_map([month.first_day()], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)))?;
        let mut sums: HashMap<_, _> = sums.collect::<rusqlite::Result<_>>()?;
        for bill in self.pending()?.into_iter().filter(|bill| Month::of(bill.time) == month) {
            let old = find(&self.database, &bill.id)?;
            if old.as_ref().is_some_and(|old| is_outranked(&bill, old)) {
                continue;
            }
            let old = old.filter(|old| Month::of(old.time) == month);
            let sum = sums.entry(bill.tenant.clone()).or_default();
            *sum = sum.saturating_sub(old.map_or(0, |old| old.tokens())) + bill.tokens();
        }
        Ok(sums)
    }

    /// On a full disk it gives what the ledger has, and the number of bills that are `pending`.
    pub(crate) fn usage(&mut self, query: &UsageQuery) -> Result<Value> {
        let pending = self.import_or_count()?;
        query.answer("", pending, |sql, parameters| self.objects(sql, rusqlite::params_from_iter(parameters)))
    }

    /// Returns how many bills have to stay in the spool.
    pub(crate) fn import_or_count(&mut self) -> Result<usize> {
        Ok(if self.import().is_ok() { 0 } else { self.pending()?.len() })
    }

    /// The last bill of each request that is still in the spool.
    fn pending(&self) -> Result<Vec<Bill>> {
        let Some(spool) = Spool::open(&self.folder)? else { return Ok(Vec::new()) };
        let (mut bills, mut position) = (HashMap::new(), self.imported()?);
        while let Some(bill) = spool.next_bill(&mut position)? {
            keep_latest(&mut bills, bill);
        }
        Ok(bills.into_values().collect())
    }
}

impl UsageQuery {
    /// Its SQL suits both databases. `schema` goes before the tables' names, and `select` gives rows as objects.
    pub(crate) fn answer(
        &self,
        schema: &str,
        pending: usize,
        select: impl Fn(&str, &[Option<&str>]) -> Result<Vec<Value>>,
    ) -> Result<Value> {
        let [since, until] = [self.since, self.until].map(|day| day.map(|day| day.to_string()));
        let (after, by) = (Some(self.after.unwrap_or(0).to_string()), self.by);
        let parameters = [&self.tenant, &self.key, &self.model, &since, &until, &after].map(Option::as_deref);
        let filter = |day| {
            format!(
                "tenant = coalesce(?1, tenant) AND key = coalesce(?2, key) AND model = coalesce(?3, model)
                 AND {day} BETWEEN coalesce(?4, '') AND coalesce(?5, '~')"
            )
        };
        if by == Grouping::Request {
            let filter = filter("substr(time, 1, 10)");
            let page = format!("number > CAST(?6 AS bigint) ORDER BY number LIMIT {PAGE_REQUESTS}");
            let rows = select(&format!("SELECT * FROM {schema}requests WHERE {filter} AND {page}"), &parameters)?;
            return Ok(json!({"next": next_page(&rows, PAGE_REQUESTS), "requests": rows, "pending": pending}));
        }
        let sums = ["requests", "failed", "prompt_tokens", "cached_tokens", "completion_tokens"];
        let sums = sums.map(|column| format!("sum({column}) AS {column}")).join(", ");
        let (owner, filter) = (if by == Grouping::Key { "min(tenant) AS tenant, " } else { "" }, filter("day"));
        // A bill that is superseded after midnight may leave a day with nothing.
        let groups = "GROUP BY 1 HAVING sum(requests) > 0 ORDER BY 1";
        let sql = format!("SELECT {by} AS name, {owner}{sums} FROM {schema}days WHERE {filter} {groups}");
        let named = |mut row: Value| Some((row.as_object_mut()?.shift_remove("name")?.as_str()?.into(), row));
        let groups: Map<_, _> = select(&sql, &parameters[..5])?.into_iter().filter_map(named).collect();
        Ok(json!({format!("{by}s"): groups, "pending": pending}))
    }
}

fn keep_latest(bills: &mut HashMap<String, Bill>, bill: Bill) {
    if !bills.get(&bill.id).is_some_and(|old| is_outranked(&bill, old)) {
        bills.insert(bill.id.clone(), bill);
    }
}

/// Whether an earlier run of a repeatable request has come as far.
fn is_outranked(bill: &Bill, old: &Bill) -> bool {
    is_repeatable(&bill.id) && !bill.supersedes(old)
}

fn imported(database: &Connection) -> Result<u64> {
    Ok(database.prepare_cached("SELECT position FROM spool")?.query_row([], |row| row.get::<_, i64>(0))? as u64)
}

/// A bill that supersedes another gets a new number, so that whoever reads on from the old one finds it.
fn insert(database: &Connection, bill: &Bill) -> Result<()> {
    let Bill { id, time, tenant, key, model, outcome, prompt_tokens, cached_tokens, completion_tokens } = bill;
    let sql = "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING";
    let row = (
        id,
        format_time(*time),
        tenant,
        key,
        model,
        outcome.to_string(),
        prompt_tokens,
        cached_tokens,
        completion_tokens,
    );
    let add = || database.prepare_cached(sql)?.execute(row.clone());
    if add()? == 0 && find(database, id)?.is_some_and(|old| bill.supersedes(&old)) {
        let subtract = "
            UPDATE days SET
                requests = days.requests - 1,
                failed = failed - (old.outcome = 'failed'),
                prompt_tokens = days.prompt_tokens - old.prompt_tokens,
                cached_tokens = days.cached_tokens - old.cached_tokens,
                completion_tokens = days.completion_tokens - old.completion_tokens
            FROM requests AS old
            WHERE old.id = ? AND day = substr(old.time, 1, 10)
                AND days.tenant = old.tenant AND days.key = old.key AND days.model = old.model";
        for sql in [subtract, "DELETE FROM requests WHERE id = ?"] {
            database.prepare_cached(sql)?.execute([id])?;
        }
        add()?;
    }
    Ok(())
}

fn find(database: &Connection, id: &str) -> Result<Option<Bill>> {
    let mut statement = database.prepare_cached("SELECT * FROM requests WHERE id = ?")?;
    statement.query_row([id], |row| Ok(read_bill(row))).optional()?.transpose()
}

fn read_bill(row: &Row<'_>) -> Result<Bill> {
    Ok(Bill {
        id: row.get("id")?,
        time: serde_json::from_value(Value::String(row.get("time")?))?,
        tenant: row.get("tenant")?,
        key: row.get("key")?,
        model: row.get("model")?,
        outcome: serde_json::from_value(Value::String(row.get("outcome")?))?,
        prompt_tokens: row.get("prompt_tokens")?,
        cached_tokens: row.get("cached_tokens")?,
        completion_tokens: row.get("completion_tokens")?,
    })
}

impl Month {
    pub fn of(time: Timestamp) -> Self {
        Self(TimeZone::UTC.to_datetime(time).date().first_of_month())
    }

    /// Counted from 1970.
    pub fn number(self) -> u16 {
        ((i32::from(self.0.year()) - 1970) * 12 + i32::from(self.0.month())) as u16
    }

    pub(crate) fn first_day(self) -> String {
        self.0.to_string()
    }

    pub fn end(self) -> Timestamp {
        TimeZone::UTC.to_timestamp(self.0.saturating_add(1.month()).into()).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
