//! What the servers of one store know of each other's models and configuration files.

use std::collections::BTreeSet;

use rusqlite::OptionalExtension;
use serde_json::json;
use standfast_control::Requester;

use super::SharedStore;
use super::postgres::replace_nul;
use crate::Result;

/// Of the names in `$1`, those whose last server was succeeded by one of the same models, with a file that lacks them.
/// Servers of other models may have other files, and say nothing of these tenants.
const DROPPED: &str = "
    SELECT name FROM json_array_elements_text($1::json) AS name, LATERAL (
        SELECT models, touched FROM standfast.configured_tenants JOIN standfast.servers USING (node)
        WHERE tenant = name ORDER BY touched DESC LIMIT 1
    ) AS last
    WHERE EXISTS (
        SELECT FROM standfast.servers AS later WHERE later.has_file AND later.models && last.models
        AND (later.joined > last.touched OR later.touched > last.touched + interval '5 seconds')
    )";

/// The number of this server's configuration, and its models.
pub type Announced = (i64, BTreeSet<String>);

impl SharedStore {
    /// Says that this server is there, and what it serves if that has changed.
    pub(super) fn announce(&mut self) -> Result<()> {
        let mut statement = self.store.database.prepare_cached("SELECT number, has_file FROM configuration")?;
        let row: Option<(i64, bool)> = statement.query_row([], |row| row.try_into()).optional()?;
        let Some((number, has_file)) = row else { return Ok(()) };
        let (node, current) = (self.membership()?.node, (number, self.store.known_models()?.unwrap_or_default()));
        // It is not worth a wait for the disk or a replica.
        let touch = "UPDATE standfast.servers SET touched = now() WHERE node = $1
                     RETURNING set_config('synchronous_commit', 'off', true)";
        if self.announced.as_ref() == Some(&current) && !self.postgres.run(touch, &[Some(&node)])?.is_empty() {
            return Ok(());
        }
        let models = json!(current.1.iter().map(|id| replace_nul(id)).collect::<Vec<_>>()).to_string();
        // A name that is still `new` would hide its earlier owner.
        let names = json!(self.store.names("SELECT name FROM configured_tenants WHERE state = 'present'")?).to_string();
        let sql = "SELECT standfast.announce($1, $2::json, $3::boolean, $4::json)";
        self.postgres.run(sql, &[Some(&node), Some(&models), Some(&has_file.to_string()), Some(&names)])?;
        self.announced = Some(current);
        Ok(())
    }

    /// A server that has been away for less than a day counts.
    pub(super) fn models_elsewhere(&self) -> Result<BTreeSet<String>> {
        let sql = "SELECT DISTINCT unnest(models) FROM standfast.servers
                   WHERE node != $1 AND touched > now() - interval '1 day'";
        Ok(self.postgres.run(sql, &[Some(&self.membership()?.node)])?.iter().map(|row| row.get(0)).collect())
    }

    /// A name that is new in this server's file loses the keys of an earlier owner. That one may have left the files
    /// unseen, as servers with new state directories replaced those that had it. Says whether any has.
    pub(super) fn check_new_names(&mut self) -> Result<bool> {
        const NEW: &str = "SELECT name FROM configured_tenants WHERE state = 'new'";
        let names = self.store.names(NEW)?;
        if names.is_empty() {
            return Ok(false);
        }
        let unstored =
            self.store.names(&format!("{NEW} AND name NOT IN (SELECT name FROM tenants WHERE terms NOT NULL)"))?;
        let dropped = self.postgres.run(DROPPED, &[Some(&json!(unstored).to_string())])?;
        let mut dropped: Vec<String> = dropped.iter().map(|row| row.get(0)).collect();
        let settle = |database: &rusqlite::Connection| {
            database.execute("UPDATE configuration SET number = number + 1", [])?;
            let sql = "UPDATE configured_tenants SET state = 'present'
                       WHERE state = 'new' AND name IN (SELECT value FROM json_each(?)) RETURNING name";
            let mut statement = database.prepare(sql)?;
            statement
                .query_map([json!(names).to_string()], |row| row.get(0))?
                .collect::<rusqlite::Result<BTreeSet<String>>>()
        };
        if dropped.is_empty() {
            let transaction = self.store.database.savepoint()?;
            settle(&transaction)?;
            transaction.commit()?;
            return Ok(false);
        }
        let call = self.store.database.query_row("SELECT lower(hex(randomblob(16)))", [], |row| row.get(0))?;
        self.store.change(
            &Requester { actor: "server".into(), call },
            "reuse name",
            "the configuration",
            |revision| {
                // Another thread may have been quicker, and have issued a key to the new owner since.
                let settled = settle(revision.transaction)?;
                dropped.retain(|name| settled.contains(name));
                revision.revoke_removed_tenants(&dropped)
            },
        )?;
        Ok(true)
    }
}
