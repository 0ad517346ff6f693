//! What a gateway reads to keep its cache of tenants and keys current.

use jiff::Timestamp;
use standfast_control::Tenant;

use crate::{Key, Owner, Result, Store};

/// The tenants and keys that have changed since some revision.
pub struct TenantUpdates {
    pub revision: i64,
    /// `None` for one that is deleted.
    pub tenants: Vec<(String, Option<Tenant>)>,
    /// The revision that last changed each of those, or at which a name came to or left the configuration file. Oldest first.
    pub revisions: Vec<(String, i64)>,
    pub keys: Vec<Key>,
    pub owners: Vec<Owner>,
    /// When a shared store last had nothing that this database lacks.
    pub confirmed_at: Option<Timestamp>,
}

impl Store {
    pub fn updates_since(&self, since: i64) -> Result<TenantUpdates> {
        // First, so that the rows are at least as new.
        let confirmed_at = self.confirmed_at();
        let snapshot = self.database.unchecked_transaction()?;
        let revision = crate::audit::revision(&snapshot)?;
        let mut revisions = snapshot.prepare_cached(
            "SELECT name, revision FROM tenants WHERE revision > ?1
             UNION ALL SELECT name, revision FROM configured_tenants WHERE revision > ?1 ORDER BY revision",
        )?;
        let revisions = revisions.query_map([since], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?;
        Ok(TenantUpdates {
            revision,
            revisions,
            confirmed_at,
            tenants: self.tenants_where("revision > ?", [since])?,
            keys: self.keys_since(since)?,
            owners: Owner::changed_since(&snapshot, since)?,
        })
    }
}
