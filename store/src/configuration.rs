//! What the server was last configured with.
//!
//! Commands check tenants' models against it while no server runs. And a start sees which tenants have left the file in
//! the meantime, so that the next owner of such a name gets nothing of theirs.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension};
use serde_json::json;
use standfast_control::{ModelSettings, Requester, Tenant};

use crate::audit::PendingChange;
use crate::shared::ChangeEntry;
use crate::{Result, Store, tenants};

pub struct Configuration<'a> {
    pub models: &'a [ModelSettings],
    /// `None` without a configuration file. To forget the flag is not to remove its tenants.
    pub tenants: Option<&'a [Tenant]>,
}

/// How a configuration differs from the recorded one.
struct Difference {
    models: String,
    has_file: bool,
    is_recorded: bool,
    arrived: Vec<String>,
    left: Vec<String>,
}

impl Store {
    /// It writes nothing if nothing has changed, and to the audit log only if a tenant has left.
    pub fn note_start(&mut self, requester: &Requester, configuration: &Configuration<'_>) -> Result<()> {
        let difference = self.compare(configuration)?;
        if !difference.left.is_empty() {
            self.change(requester, "start", "the configuration", |revision| difference.apply(revision))
        } else if !difference.is_recorded || !difference.arrived.is_empty() {
            let transaction = self.database.savepoint()?;
            difference.record(&transaction, 0)?;
            Ok(transaction.commit()?)
        } else {
            Ok(())
        }
    }

    pub fn note_reload(&mut self, requester: &Requester, configuration: &Configuration<'_>) -> Result<()> {
        let difference = self.compare(configuration)?;
        self.change(requester, "reload", "the configuration", |revision| difference.apply(revision))
    }

    /// The ids of the models that it serves, or will at its next start. `None` before its first.
    pub(crate) fn known_models(&self) -> Result<Option<BTreeSet<String>>> {
        let Some(mut ids) = configured_models(&self.database)? else { return Ok(None) };
        ids.extend(self.names("SELECT id FROM models")?);
        Ok(Some(ids))
    }

    pub(crate) fn configured_names(&self) -> Result<BTreeSet<String>> {
        self.names("SELECT name FROM configured_tenants WHERE state != 'gone'")
    }

    pub(crate) fn names(&self, sql: &str) -> Result<BTreeSet<String>> {
        Ok(self.database.prepare_cached(sql)?.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
    }

    fn compare(&self, Configuration { models, tenants }: &Configuration<'_>) -> Result<Difference> {
        let models = json!(models.iter().map(ModelSettings::id).collect::<BTreeSet<_>>()).to_string();
        let (has_file, sql) =
            (tenants.is_some(), "SELECT count(*) FROM configuration WHERE (models, has_file) = (?, ?)");
        let is_recorded = self.database.query_row(sql, (&models, has_file), |row| row.get(0))?;
        let (mut arrived, mut left) = (Vec::new(), Vec::new());
        if let Some(tenants) = tenants {
            let now: BTreeSet<_> = tenants.iter().map(|tenant| tenant.name.clone()).collect();
            let mut before = self.configured_names()?;
            arrived.extend(now.difference(&before).cloned());
            // They left before this record was kept. In a shared store they may be in other servers' files.
            before.extend(self.names(
                "SELECT DISTINCT tenant FROM keys WHERE revoked_at IS NULL AND NOT EXISTS (SELECT * FROM membership)
                 AND tenant NOT IN (SELECT name FROM tenants WHERE terms NOT NULL)",
            )?);
            left.extend(before.difference(&now).cloned());
        }
        Ok(Difference { models, has_file, is_recorded, arrived, left })
    }
}

impl Difference {
    /// Gives the audit log's detail.
    fn apply(&self, revision: &PendingChange<'_>) -> Result<Option<String>> {
        self.record(revision.transaction, revision.number)?;
        let mut mark =
            revision.transaction.prepare("INSERT OR REPLACE INTO configured_tenants VALUES (?, 'gone', ?)")?;
        for name in &self.left {
            mark.execute((name, revision.number))?;
        }
        revision.revoke_removed_tenants(&self.left)
    }

    fn record(&self, database: &Connection, revision: i64) -> Result<()> {
        database.execute(
            "INSERT OR REPLACE INTO configuration (rowid, number, models, has_file)
             SELECT 1, coalesce(max(number), 0) + 1, ?, ? FROM configuration",
            (&self.models, self.has_file),
        )?;
        let sql = "INSERT INTO configured_tenants VALUES (?1, 'new', ?2)
                   ON CONFLICT DO UPDATE SET state = 'new', revision = max(revision, ?2)";
        let mut mark = database.prepare(sql)?;
        self.arrived.iter().try_for_each(|name| Ok(mark.execute((name, revision)).map(drop)?))
    }
}

impl PendingChange<'_> {
    /// Tenants that have left the file lose their keys, unless they are stored too. Gives the audit log's detail.
    pub(crate) fn revoke_removed_tenants(&self, left: &[String]) -> Result<Option<String>> {
        let mut disowned = Vec::new();
        for name in left {
            if tenants::find(self.transaction, name)?.is_none() {
                self.disown(name)?;
                disowned.push(name.clone());
            }
        }
        let detail = (!left.is_empty()).then(|| json!({"removed_tenants": left}).to_string());
        let entry = ChangeEntry { detail, disowned, ..ChangeEntry::since(self.transaction, self.number - 1)? };
        entry.queue_in_outbox(self.transaction).map(|()| entry.detail)
    }

    /// Until the next start or reload brings it back.
    pub(crate) fn withdraw_model(&self, id: &str) -> Result<()> {
        let mut ids = configured_models(self.transaction)?.unwrap_or_default();
        ids.remove(id);
        Ok(self.transaction.execute("UPDATE configuration SET models = ?", [json!(ids).to_string()]).map(drop)?)
    }
}

fn configured_models(database: &Connection) -> Result<Option<BTreeSet<String>>> {
    let mut statement = database.prepare_cached("SELECT models FROM configuration")?;
    let ids: Option<String> = statement.query_row([], |row| row.get(0)).optional()?;
    Ok(ids.as_deref().map(serde_json::from_str).transpose()?)
}
