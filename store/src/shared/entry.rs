//! A change as it travels between servers: its line of the audit log, and the rows as it leaves them.

use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use standfast_control::Tenant;

use crate::{Owner, Result};

#[derive(Serialize, Deserialize)]
pub struct ChangeEntry {
    pub time: String,
    pub actor: String,
    pub action: String,
    pub subject: String,
    pub detail: Option<String>,
    pub call: String,
    /// Each name, with its terms unless it is deleted.
    pub tenants: Vec<(String, Option<String>)>,
    pub keys: Vec<KeyRow>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<Owner>,
    /// The calls that the store had lost, and whose outcome this gives back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restores: Vec<String>,
    /// The names that have left a configuration file, and lose even keys that the store lacks at the time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disowned: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyRow {
    pub id: String,
    pub tenant: String,
    /// In hexadecimal.
    digest: String,
    label: Option<String>,
    created_at: String,
    expires_at: Option<String>,
    pub revoked_at: Option<String>,
}

impl KeyRow {
    pub fn revoked(&self, time: &str) -> Self {
        Self { revoked_at: Some(time.into()), ..self.clone() }
    }
}

impl ChangeEntry {
    /// The audit log's last line, with the rows that have changed since `revision`.
    pub fn since(database: &Connection, revision: i64) -> Result<Self> {
        let mut tenants = database.prepare("SELECT name, terms FROM tenants WHERE revision > ?")?;
        let tenants = tenants.query_map([revision], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?;
        let keys = Self::keys_since(database, revision)?;
        let line = "SELECT time, actor, action, subject, detail, call FROM audit ORDER BY number DESC LIMIT 1";
        let (time, actor, action, subject, detail, call) = database.query_row(line, [], |row| row.try_into())?;
        Ok(Self {
            time,
            actor,
            action,
            subject,
            detail,
            call,
            tenants,
            keys,
            owners: Owner::changed_since(database, revision)?,
            restores: Vec::new(),
            disowned: Vec::new(),
        })
    }

    pub fn keys_since(database: &Connection, revision: i64) -> Result<Vec<KeyRow>> {
        let mut keys = database.prepare(
            "SELECT id, tenant, hex(digest), label, created_at, expires_at, revoked_at FROM keys WHERE revision > ?",
        )?;
        let key = |row: &rusqlite::Row<'_>| {
            let (id, tenant, digest, label, created_at, expires_at, revoked_at) = row.try_into()?;
            Ok(KeyRow { id, tenant, digest, label, created_at, expires_at, revoked_at })
        };
        Ok(keys.query_map([revision], key)?.collect::<rusqlite::Result<_>>()?)
    }

    /// For a change that is in force here already. It goes to the store when that can be reached.
    pub fn queue_in_outbox(&self, database: &Connection) -> Result<()> {
        if !self.tenants.is_empty() || !self.keys.is_empty() || !self.owners.is_empty() {
            let sql = "INSERT OR REPLACE INTO outbox SELECT ?, (SELECT max(number) FROM audit), ? FROM membership";
            database.execute(sql, (&self.call, serde_json::to_string(self)?))?;
        }
        Ok(())
    }

    /// As a revision of this database, whose numbers are its own.
    pub fn apply(&self, database: &Connection) -> Result<()> {
        let Self { time, actor, action, subject, detail, call, tenants, keys, .. } = self;
        database.prepare_cached("DELETE FROM outbox WHERE call = ?")?.execute([call])?;
        let sql = "INSERT OR REPLACE INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)";
        let revision = database.prepare_cached(sql)?.insert((time, actor, action, subject, detail, call))?;
        for (name, terms) in tenants {
            // Terms that cannot be read would keep every later gateway from starting.
            terms.as_deref().map(serde_json::from_str::<Tenant>).transpose()?;
            crate::tenants::set_terms(database, name, terms.as_deref(), revision)?;
        }
        self.owners.iter().try_for_each(|owner| owner.write(database, revision))?;
        // Nothing undoes a revocation, not even the joining of an old copy.
        let mut write = database.prepare_cached(
            "INSERT INTO keys VALUES (?1, ?2, unhex(?3), ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE SET
             digest = unhex(?3), created_at = ?5, expires_at = ?6, revoked_at = coalesce(revoked_at, ?7), revision = ?8",
        )?;
        for KeyRow { id, tenant, digest, label, created_at, expires_at, revoked_at } in keys {
            write.execute((id, tenant, digest, label, created_at, expires_at, revoked_at, revision))?;
        }
        Ok(())
    }
}
