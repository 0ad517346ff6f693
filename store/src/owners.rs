//! Tells apart the tenants that have had one name.

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::Result;

/// Who something that is stored belongs to. It is the same on all servers of a shared store, and through changes to the
/// tenant's terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub tenant: String,
    /// When the name last changed its owner, in milliseconds since 1970. Zero if it never has.
    pub since_ms: i64,
}

impl Owner {
    pub(crate) fn changed_since(database: &Connection, revision: i64) -> Result<Vec<Self>> {
        let mut statement = database.prepare_cached("SELECT tenant, since_ms FROM owners WHERE revision > ?")?;
        let owners = statement.query_map([revision], |row| Ok(Self { tenant: row.get(0)?, since_ms: row.get(1)? }))?;
        Ok(owners.collect::<rusqlite::Result<_>>()?)
    }

    pub(crate) fn write(&self, database: &Connection, revision: i64) -> Result<()> {
        let mut statement = database.prepare_cached("INSERT OR REPLACE INTO owners VALUES (?, ?, ?)")?;
        Ok(statement.execute((&self.tenant, self.since_ms, revision)).map(drop)?)
    }
}
