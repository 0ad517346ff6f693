//! What is kept of replies: idempotency keys and stored responses.
//!
//! They are in the shared store if there is one. Otherwise they have a database of their own, so that no backup has
//! tenants' text, and no bill waits behind it. Each statement suits both, and each step can be repeated.

mod keys;
mod responses;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags, params_from_iter};
use serde::de::DeserializeOwned;

pub use self::keys::{IdempotencyKey, KeyState};
pub use self::responses::{NewResponse, Part, StoredResponse};
use crate::database::{BUSY_TIMEOUT, create_private, inode, objects};
use crate::shared::Postgres;
use crate::{Address, Error, Owner, Result, SharedStore, schema};

pub const REPLIES_FILE: &str = "replies.db";
/// Never change one that has been released: add another.
const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql")];
/// The disk's last bytes are left to the ledger.
const FREE_BYTES_MIN: u64 = 64 << 20;
/// One sweep deletes at most this many rows of a table.
const SWEPT_ROWS_MAX: usize = 5000;
/// The statements' first two parameters.
const OWNED: &str = "tenant = ?1 AND since_ms = CAST(?2 AS bigint)";

/// After an error, make another.
pub struct ReplyStore {
    database: Database,
    /// This server's name among those that run background responses.
    node: String,
}

enum Database {
    Local { connection: Connection, path: PathBuf, inode: Option<u64> },
    Shared(Box<Postgres>),
}

/// In milliseconds since 1970.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub now_ms: i64,
    /// For what is stored now.
    pub expires_ms: i64,
}

impl ReplyStore {
    /// Makes the file if it is missing.
    pub fn open(folder: &Path) -> Result<Self> {
        // A relative path could pass for a URI.
        let path = std::path::absolute(folder.join(REPLIES_FILE))?;
        match create_private(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut connection = Connection::open_with_flags(&path, flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // Temporary files would be further copies of the text.
        connection.execute_batch(
            "PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA synchronous = FULL",
        )?;
        schema::apply(&mut connection, MIGRATIONS)?;
        let this = Self { database: Database::Local { connection, inode: inode(&path), path }, node: String::new() };
        // The last process may have died in the middle of a deletion.
        this.erase().map(|()| this)
    }

    pub fn connect(folder: &Path, address: &Address) -> Result<Self> {
        let (postgres, node) = SharedStore::connect(folder, address)?.into_connection()?;
        Ok(Self { database: Database::Shared(Box::new(postgres)), node })
    }

    /// False once its file has been deleted or replaced.
    pub fn is_in_place(&self) -> bool {
        match &self.database {
            Database::Local { path, inode: own, .. } => inode(path) == *own,
            Database::Shared(_) => true,
        }
    }

    /// Deletes what has expired, and what belonged to the predecessors of the `new_owners`.
    pub fn sweep(&self, now_ms: i64, new_owners: &[Owner]) -> Result<()> {
        let (now_ms, mut deleted) = (now_ms.to_string(), 0);
        for (table, key) in [("idempotency_keys", "digest"), ("responses", "id")] {
            let delete = |condition: &str| {
                let rows = format!("SELECT {key} FROM standfast.{table} WHERE {condition}");
                format!("DELETE FROM standfast.{table} WHERE {key} IN ({rows}) RETURNING 1 AS deleted")
            };
            let expired = delete(&format!("expires_ms <= CAST(?1 AS bigint) LIMIT {SWEPT_ROWS_MAX}"));
            deleted += self.count(&expired, &[Some(&now_ms)])?;
            for owner in new_owners {
                let former = delete("tenant = ?1 AND since_ms < CAST(?2 AS bigint)");
                deleted += self.count(&former, &[Some(&owner.tenant), Some(&owner.since_ms.to_string())])?;
            }
        }
        if deleted > 0 { self.erase() } else { Ok(()) }
    }

    /// Empties the write-ahead log, whose older pages still have what has been deleted.
    fn erase(&self) -> Result<()> {
        match &self.database {
            Database::Local { connection, .. } => {
                Ok(connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
            }
            Database::Shared(_) => Ok(()),
        }
    }

    fn check_disk(&self) -> Result<()> {
        let Database::Local { path, .. } = &self.database else { return Ok(()) };
        match rustix::fs::statvfs(path).map_err(io::Error::from)? {
            disk if disk.f_bavail.saturating_mul(disk.f_frsize) >= FREE_BYTES_MIN => Ok(()),
            _ => Err(Error::Io(io::Error::other("its disk is nearly full"))),
        }
    }

    /// A query, or a statement with `RETURNING`, that begins with the parameters of [`OWNED`].
    fn owned<T: DeserializeOwned>(&self, sql: &str, owner: &Owner, rest: &[Option<&str>]) -> Result<Vec<T>> {
        self.rows(sql, &[&[Some(&*owner.tenant), Some(&*owner.since_ms.to_string())], rest].concat())
    }

    fn count(&self, sql: &str, parameters: &[Option<&str>]) -> Result<usize> {
        Ok(self.rows::<serde::de::IgnoredAny>(sql, parameters)?.len())
    }

    fn rows<T: DeserializeOwned>(&self, sql: &str, parameters: &[Option<&str>]) -> Result<Vec<T>> {
        match &self.database {
            Database::Local { connection, .. } => {
                let rows = objects(connection, &sql.replace("standfast.", ""), params_from_iter(parameters))?;
                rows.into_iter().map(|row| Ok(serde_json::from_value(row)?)).collect()
            }
            Database::Shared(postgres) => postgres.rows(&sql.replace('?', "$"), parameters),
        }
    }
}
