use jiff::Timestamp;
use rusqlite::Connection;
use serde_json::{Value, json};
use standfast_control::Requester;

use crate::database::format_time;
use crate::{Result, Store};

const PAGE_ENTRIES: usize = 1000;

/// A change that is under way.
pub(crate) struct PendingChange<'a> {
    pub transaction: &'a Connection,
    pub number: i64,
    pub time: String,
    /// A gateway has made this very change, and died before it could answer.
    pub is_repeated: bool,
}

impl Store {
    /// A change and its entry are stored together or not at all. `apply` gives the entry's detail.
    pub(crate) fn change(
        &mut self,
        requester: &Requester,
        action: &str,
        subject: &str,
        apply: impl FnOnce(&PendingChange<'_>) -> Result<Option<String>>,
    ) -> Result<()> {
        // A savepoint, so that it can be tried as a dry run inside a transaction. Its first statement takes the lock.
        let transaction = self.database.savepoint()?;
        let is_repeated = transaction.execute("DELETE FROM audit WHERE call = ?", [&requester.call])? > 0;
        let time = format_time(Timestamp::now());
        transaction.execute(
            "INSERT INTO audit (time, actor, action, subject, call) VALUES (?, ?, ?, ?, ?)",
            (&time, &requester.actor, action, subject, &requester.call),
        )?;
        let number = transaction.last_insert_rowid();
        let detail = apply(&PendingChange { transaction: &transaction, number, time, is_repeated })?;
        transaction.execute("UPDATE audit SET detail = ? WHERE number = ?", (detail, number))?;
        Ok(transaction.commit()?)
    }

    /// Adds an audit entry for a change that was made outside the store.
    pub fn note(&mut self, requester: &Requester, action: &str, subject: &str, detail: Option<String>) -> Result<()> {
        self.change(requester, action, subject, |_| Ok(detail))
    }

    pub(crate) fn audit(&self, after: i64) -> Result<Value> {
        let entries = self.objects(
            "SELECT number, time, actor, action, subject, detail FROM audit WHERE number > ? ORDER BY number LIMIT ?",
            (after, PAGE_ENTRIES as i64),
        )?;
        Ok(json!({"next": next_page(&entries, PAGE_ENTRIES), "entries": entries}))
    }
}

/// The number of the last change.
pub(crate) fn revision(database: &Connection) -> Result<i64> {
    Ok(database.query_row("SELECT coalesce(max(number), 0) FROM audit", [], |row| row.get(0))?)
}

/// What to pass as `after` for the rest, unless this is the last page.
pub(crate) fn next_page(rows: &[Value], page_rows: usize) -> Option<Value> {
    rows.last().filter(|_| rows.len() == page_rows).map(|row| row["number"].clone())
}
