//! Tenants and keys. The store has one numbered list of changes, which each server replays into its own database.
//!
//! A change gets a dry run here, on the state after change n, and is proposed as number n + 1. If another server has taken
//! that number, this one catches up and tries again. So every rule is checked against the latest state.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, TransactionBehavior};
use serde::Deserialize;
use serde_json::{Value, json};
use standfast_control::Tenant;

use super::entry::ChangeEntry;
use super::{SharedStore, join};
use crate::{Call, Caller, Error, Owner, Result};

pub(super) const PAGE_CHANGES: usize = 1000;
pub(super) const ATTEMPTS_MAX: usize = 100;

#[derive(Deserialize)]
pub(super) struct NumberedChange {
    pub number: i64,
    pub entry: String,
}

impl SharedStore {
    /// It is in the store, and in this server's database, when this returns.
    pub(super) fn change(&mut self, call: &Call, caller: &Caller<'_>) -> Result<Value> {
        let models = self.models_elsewhere()?;
        for _ in 0..ATTEMPTS_MAX {
            self.exchange_changes()?;
            self.store.database.execute_batch("BEGIN IMMEDIATE")?;
            let dry_run = self.dry_run(call, caller, &models);
            // Some errors have ended it already.
            if !self.store.database.is_autocommit() {
                self.store.database.execute_batch("ROLLBACK")?;
            }
            let (answer, number, entry) = dry_run?;
            if self.propose(number, &entry)? {
                return Ok(answer);
            }
        }
        Err(too_many_conflicts())
    }

    /// Afterwards this server has every change that the store had at the call, and the store knows what it serves.
    pub fn catch_up(&mut self) -> Result<()> {
        let start = Timestamp::now();
        self.exchange_changes()?;
        self.store.confirm(start)?;
        self.announce()
    }

    /// Replays the others' changes, and then proposes those in the outbox.
    fn exchange_changes(&mut self) -> Result<()> {
        self.check_history()?;
        for _ in 0..ATTEMPTS_MAX {
            while self.replay_page()? {}
            match self.next_in_outbox()? {
                Some((number, entry)) => _ = self.propose(number, &entry)?,
                None if self.check_new_names()? => {}
                None => return Ok(()),
            }
        }
        Err(too_many_conflicts())
    }

    fn dry_run(
        &mut self,
        call: &Call,
        caller: &Caller<'_>,
        models: &BTreeSet<String>,
    ) -> Result<(Value, i64, ChangeEntry)> {
        let (number, revision) = (self.membership()?.replayed + 1, crate::audit::revision(&self.store.database)?);
        let answer = self.store.answer_among(call.clone(), caller, models)?;
        Ok((answer, number, ChangeEntry::since(&self.store.database, revision)?))
    }

    /// Says whether the number was still free.
    fn propose(&mut self, number: i64, entry: &ChangeEntry) -> Result<bool> {
        let Some(change) = self.append(number, entry)? else { return Ok(false) };
        self.replay(&[change]).map(|()| true)
    }

    /// To the store alone. `None` if the number is taken.
    pub(super) fn append(&self, number: i64, entry: &ChangeEntry) -> Result<Option<NumberedChange>> {
        let sql = "INSERT INTO standfast.changes VALUES ($1::bigint, $2, $3) ON CONFLICT DO NOTHING RETURNING number";
        let text = serde_json::to_string(entry)?;
        let added = self.postgres.run(sql, &[Some(&number.to_string()), Some(&entry.call), Some(&text)])?;
        Ok((!added.is_empty()).then_some(NumberedChange { number, entry: text }))
    }

    /// Says whether there may be more.
    fn replay_page(&mut self) -> Result<bool> {
        let page = self.page_after(self.membership()?.replayed)?;
        if !page.is_empty() {
            self.replay(&page)?;
        }
        Ok(page.len() == PAGE_CHANGES)
    }

    pub(super) fn page_after(&self, number: i64) -> Result<Vec<NumberedChange>> {
        let sql = format!(
            "SELECT number, entry FROM standfast.changes WHERE number > $1::bigint ORDER BY 1 LIMIT {PAGE_CHANGES}"
        );
        let page: Vec<NumberedChange> = self.postgres.rows(&sql, &[Some(&number.to_string())])?;
        if page.last().is_some_and(|last| last.number != number + page.len() as i64) {
            return Err(Error::Refusing("rows have been deleted from its table standfast.changes".into()));
        }
        Ok(page)
    }

    fn replay(&mut self, changes: &[NumberedChange]) -> Result<()> {
        let transaction = self.store.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for NumberedChange { number, entry } in changes {
            let entry: ChangeEntry = serde_json::from_str(entry)?;
            // Another thread may have been quicker.
            let sql = "UPDATE membership SET replayed = ?1, replayed_call = ?2 WHERE replayed = ?1 - 1";
            if transaction.prepare_cached(sql)?.execute((number, &entry.call))? > 0 {
                entry.apply(&transaction)?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// With the number to propose it under. Of the tenants that the store has turned out to have, it keeps only a suspension.
    fn next_in_outbox(&self) -> Result<Option<(i64, ChangeEntry)>> {
        let snapshot = self.store.database.unchecked_transaction()?;
        let sql = "SELECT replayed + 1, revision, entry FROM outbox, membership ORDER BY revision LIMIT 1";
        let next: Option<(i64, i64, String)> = snapshot.query_row(sql, [], |row| row.try_into()).optional()?;
        let Some((number, revision, entry)) = next else { return Ok(None) };
        let mut entry: ChangeEntry = serde_json::from_str(&entry)?;
        if entry.action == join::ACTION {
            join::revoke_conflicting_keys(&mut entry, &snapshot, revision)?;
            // A tenant that both sides have keeps what the store's servers have stored for it.
            let theirs = Owner::changed_since(&snapshot, revision)?.into_iter().map(|owner| owner.tenant);
            let theirs = BTreeSet::from_iter(theirs);
            entry.owners.retain(|owner| !theirs.contains(&owner.tenant));
        }
        let mut replaced = Vec::new();
        let mut find =
            snapshot.prepare("SELECT terms FROM tenants WHERE name = ? AND revision > ? AND terms NOT NULL")?;
        for (name, ours) in std::mem::take(&mut entry.tenants) {
            match find.query_row((&name, revision), |row| row.get::<_, Option<String>>(0)).optional()? {
                None => entry.tenants.push((name, ours)),
                Some(theirs) if theirs == ours => {}
                Some(theirs) => {
                    let (Some(ours), Some(theirs)) = (ours, theirs) else { continue };
                    let (ours, theirs): (Tenant, Tenant) =
                        (serde_json::from_str(&ours)?, serde_json::from_str(&theirs)?);
                    if ours.suspended && !theirs.suspended {
                        entry.tenants.push((name, Some(serde_json::to_string(&Tenant { suspended: true, ..theirs })?)));
                    }
                    replaced.push(ours);
                }
            }
        }
        if !replaced.is_empty() {
            entry.detail = Some(json!({"replaced_terms": replaced}).to_string());
        }
        Ok(Some((number, entry)))
    }

    /// A store that has been restored, or has failed over to a replica that was behind, lacks our last change.
    fn check_history(&mut self) -> Result<()> {
        self.postgres.version()?;
        let membership = self.membership()?;
        let sql = "SELECT pg_is_in_recovery(), (SELECT call FROM standfast.changes WHERE number = $1::bigint)";
        let rows = self.postgres.run(sql, &[Some(&membership.replayed.to_string())])?;
        match rows.first().map(|row| (row.get(0), row.get::<_, Option<String>>(1))) {
            Some((false, call)) if call == membership.replayed_call => Ok(()),
            Some((false, _)) => self.rejoin(&membership),
            // It may be cut off itself, and so cannot vouch that nothing has been revoked.
            _ => Err(Error::Down("it is a replica, and not the primary".into())),
        }
    }
}

pub(super) fn too_many_conflicts() -> Error {
    Error::Down("other servers keep changing it first".into())
}
