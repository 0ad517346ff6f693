//! Gives a store back the changes that it has lost, through a restore or a failover to a replica that was behind.
//!
//! Where only this server has moved on, its tenant counts, and where only the store has, the store's. Where both have,
//! whatever either has withdrawn stays withdrawn. This server's database stays as it is until the store has taken the
//! outcome, so no older terms are in force even for a moment.

use std::collections::{HashMap, HashSet};

use rusqlite::{Connection, TransactionBehavior};
use standfast_control::Tenant;

use super::changes::{ATTEMPTS_MAX, NumberedChange, PAGE_CHANGES, too_many_conflicts};
use super::entry::ChangeEntry;
use super::{Membership, SharedStore};
use crate::database::format_time;
use crate::{Owner, Result};

/// The store's list of changes, beside this server's audit log.
#[derive(Default)]
struct History {
    length: i64,
    last_call: Option<String>,
    /// With those that other servers have given back.
    calls: HashSet<String>,
    tenants: HashMap<String, RemoteTenant>,
    /// Whether each is revoked.
    keys: HashMap<String, bool>,
    /// The names that have left other servers' files unseen.
    disowned: HashSet<String>,
    /// From the first change that this server has not seen.
    unseen: Vec<ChangeEntry>,
}

/// A tenant as the store has it.
#[derive(Default)]
struct RemoteTenant {
    terms: Option<String>,
    /// In this server's audit log, the number of the last change to it that both have.
    shared_until: i64,
    has_changed: bool,
    was_deleted: bool,
    /// It was added unseen, so one that this server has only shares its name.
    is_other_tenant: bool,
}

impl SharedStore {
    pub(super) fn rejoin(&mut self, membership: &Membership) -> Result<()> {
        let mut history = History::default();
        for _ in 0..ATTEMPTS_MAX {
            loop {
                let page = self.page_after(history.length)?;
                page.iter().try_for_each(|change| history.apply_change(change, &self.store.database))?;
                if page.len() < PAGE_CHANGES {
                    break;
                }
            }
            let entry = history.restoration(&*self.store.database.unchecked_transaction()?, &membership.node)?;
            if !entry.tenants.is_empty() || !entry.keys.is_empty() {
                let Some(change) = self.append(history.length + 1, &entry)? else { continue };
                history.apply_change(&change, &self.store.database)?;
            }
            let transaction = self.store.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            // Another thread may have been quicker.
            let sql = "UPDATE membership SET replayed = ?, replayed_call = ? WHERE replayed = ? AND replayed_call IS ?";
            let Membership { replayed, replayed_call, .. } = membership;
            if transaction.execute(sql, (history.length, &history.last_call, replayed, replayed_call))? > 0 {
                history.unseen.iter().try_for_each(|entry| entry.apply(&transaction))?;
            }
            return Ok(transaction.commit()?);
        }
        Err(too_many_conflicts())
    }
}

impl History {
    fn apply_change(&mut self, change: &NumberedChange, database: &Connection) -> Result<()> {
        let entry: ChangeEntry = serde_json::from_str(&change.entry)?;
        let mut find = database.prepare_cached("SELECT max(number) FROM audit WHERE call = ?")?;
        let seen_as: Option<i64> = find.query_row([&entry.call], |row| row.get(0))?;
        for (name, terms) in &entry.tenants {
            let theirs = self.tenants.entry(name.clone()).or_default();
            if let Some(number) = seen_as.filter(|_| self.unseen.is_empty()) {
                theirs.shared_until = number;
            } else {
                theirs.is_other_tenant |= theirs.terms.is_none() && entry.action == "set tenant" && seen_as.is_none();
                theirs.was_deleted |= terms.is_none() && seen_as.is_none();
                theirs.has_changed = true;
            }
            theirs.terms.clone_from(terms);
        }
        for key in &entry.keys {
            *self.keys.entry(key.id.clone()).or_default() |= key.revoked_at.is_some();
        }
        if seen_as.is_none() {
            self.disowned.extend(entry.disowned.iter().cloned());
        }
        self.calls.extend(entry.restores.iter().chain([&entry.call]).cloned());
        (self.length, self.last_call) = (change.number, Some(entry.call.clone()));
        if seen_as.is_none() || !self.unseen.is_empty() {
            self.unseen.push(entry);
        }
        Ok(())
    }

    /// The change after which the store and this server agree.
    fn restoration(&self, database: &Connection, node: &str) -> Result<ChangeEntry> {
        let mut log = database.prepare("SELECT number, action, subject, call FROM audit")?;
        let log = log.query_map([], |row| <(i64, String, String, String)>::try_from(row))?;
        let (mut lost, mut deleted_here) = (HashMap::new(), HashSet::new());
        for line in log {
            let (number, action, subject, call) = line?;
            if self.calls.contains(&call) {
                continue;
            }
            let is_theirs =
                |theirs: &RemoteTenant| theirs.shared_until < number && !theirs.was_deleted && !theirs.is_other_tenant;
            if action == "delete tenant" && self.tenants.get(&subject).is_some_and(is_theirs) {
                deleted_here.insert(subject);
            }
            lost.insert(number, call);
        }

        let mut tenants = Vec::new();
        let mut rows = database.prepare("SELECT name, terms, revision FROM tenants")?;
        for row in rows.query_map([], |row| <(String, Option<String>, i64)>::try_from(row))? {
            let (name, ours, revision) = row?;
            let theirs = self.tenants.get(&name);
            let terms = match theirs {
                None | Some(RemoteTenant { has_changed: false, .. }) => ours,
                Some(RemoteTenant { was_deleted: true, .. }) => continue,
                Some(_) if !lost.contains_key(&revision) => continue,
                Some(RemoteTenant { is_other_tenant: true, .. }) if ours.is_none() => continue,
                Some(theirs) => {
                    ours.zip(theirs.terms.as_ref()).map(|(ours, theirs)| stricter(&ours, theirs)).transpose()?
                }
            };
            if theirs.is_none_or(|theirs| theirs.terms != terms) {
                tenants.push((name, terms));
            }
        }

        // A key does not pass from one owner of a name to the next.
        let (time, mut keys) = (format_time(jiff::Timestamp::now()), ChangeEntry::keys_since(database, 0)?);
        let ours: HashSet<_> = keys.iter().map(|key| key.id.clone()).collect();
        keys.retain(|key| self.keys.get(&key.id).is_none_or(|&is_revoked| !is_revoked && key.revoked_at.is_some()));
        for key in &mut keys {
            if self.tenants.get(&key.tenant).is_some_and(|theirs| theirs.was_deleted || theirs.is_other_tenant)
                || self.disowned.contains(&key.tenant) && crate::tenants::find(database, &key.tenant)?.is_none()
            {
                key.revoked_at.get_or_insert_with(|| time.clone());
            }
        }
        for key in self.unseen.iter().flat_map(|entry| &entry.keys) {
            if deleted_here.contains(&key.tenant) && !ours.contains(&key.id) && !self.keys[&key.id] {
                keys.push(key.revoked(&time));
            }
        }

        let mut owners = Owner::changed_since(database, lost.keys().min().map_or(i64::MAX, |first| first - 1))?;
        owners.retain(|owner| self.unseen.iter().flat_map(|entry| &entry.owners).all(|new| new.tenant != owner.tenant));

        let call = database.query_row("SELECT lower(hex(randomblob(16)))", [], |row| row.get(0))?;
        let (actor, action, restores) = ("server".into(), "rejoin".into(), lost.into_values().collect());
        Ok(ChangeEntry {
            time,
            actor,
            action,
            subject: node.into(),
            detail: None,
            call,
            tenants,
            keys,
            owners,
            restores,
            disowned: Vec::new(),
        })
    }
}

/// The store's terms, allowing nothing that ours forbid.
fn stricter(ours: &str, theirs: &str) -> Result<String> {
    fn lower<T: Ord>(ours: Option<T>, theirs: Option<T>) -> Option<T> {
        ours.into_iter().chain(theirs).min()
    }
    let (ours, theirs): (Tenant, Tenant) = (serde_json::from_str(ours)?, serde_json::from_str(theirs)?);
    let models = match theirs.models.clone() {
        Some(models) => Some(models.into_iter().filter(|model| ours.may_use(model)).collect()),
        None => ours.models,
    };
    Ok(serde_json::to_string(&Tenant {
        suspended: ours.suspended || theirs.suspended,
        store: ours.store && theirs.store,
        models,
        requests_per_minute: lower(ours.requests_per_minute, theirs.requests_per_minute),
        tokens_per_minute: lower(ours.tokens_per_minute, theirs.tokens_per_minute),
        max_concurrent: lower(ours.max_concurrent, theirs.max_concurrent),
        tokens_per_month: lower(ours.tokens_per_month, theirs.tokens_per_month),
        ..theirs
    })?)
}
