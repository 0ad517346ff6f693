//! What a server keeps on disk: tenants, keys, added models, the audit log and the usage ledger. Several servers
//! can also keep theirs in step, through a [`Shared`] one.
//!
//! Several processes may have it open. It knows nothing of HTTP, journals or prompts.

mod audit;
mod calls;
mod configuration;
mod keys;
mod ledger;
mod models;
mod repair;
mod schema;
mod secret;
mod shared;
mod spool;
mod tenants;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use calls::{Call, Caller};
pub use configuration::Configuration;
pub use keys::Key;
pub use ledger::{Bill, Grouping, Month, Outcome, UsageQuery};
use rusqlite::{Connection, OpenFlags};
pub use secret::KeyDigest;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub use shared::{
    Address, InFlight, Lease, LeaseRequest, LeasedElsewhere, Level, PATIENCE as SHARED_PATIENCE, Shared, Unit,
};
pub use spool::{SPOOL_FILE, Spool};
pub use tenants::News;

pub const DATABASE_FILE: &str = "standfast.db";
/// It is there once there has been a tenant, whether stored or configured.
pub const TENANTS_MARKER: &str = "had-tenants";
/// For another process's transaction.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Store {
    database: Connection,
    folder: PathBuf,
    inodes: repair::Inodes,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{field}`: {problem}")]
    Invalid { field: String, problem: String },
    #[error("there is no {0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("it has version {found} of the schema, and this standfast knows only up to {known}")]
    TooNew { found: u32, known: usize },
    /// The shared store cannot be reached, which may pass.
    #[error("PostgreSQL is unavailable: {0}")]
    Down(String),
    /// It can be, but not with this password, certificate, database or state directory.
    #[error("{0}")]
    Refusing(String),
    #[error("{0}")]
    Database(#[from] rusqlite::Error),
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("a stored record is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

impl Store {
    /// Makes what is missing, and brings an older schema up to date. No other thread may be opening it.
    pub fn prepare(folder: &Path) -> Result<Self> {
        create_private(&folder.join(DATABASE_FILE)).or_else(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => Ok(()),
            _ => Err(error),
        })?;
        let mut store = Self::open(folder)?;
        schema::migrate(&mut store.database)?;
        Spool::create(folder)?;
        Ok(store)
    }

    /// It must have been prepared.
    pub fn open(folder: &Path) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        // A relative path could pass for a URI.
        let database = Connection::open_with_flags(std::path::absolute(folder.join(DATABASE_FILE))?, flags)?;
        database.busy_timeout(PATIENCE)?;
        database.pragma_update(None, "synchronous", "FULL")?;
        Ok(Self { database, folder: folder.into(), inodes: repair::inodes(folder) })
    }

    /// A consistent copy, while the server runs. The file must not exist.
    pub fn back_up(&mut self, file: &Path) -> Result<()> {
        self.import()?;
        self.copy_to(file)
    }

    fn copy_to(&self, file: &Path) -> Result<()> {
        let file = std::path::absolute(file)?;
        create_private(&file)?;
        let path = file.as_os_str().as_encoded_bytes();
        let copied = self.database.execute("VACUUM INTO CAST(? AS TEXT)", [path]);
        copied.inspect_err(|_| _ = fs::remove_file(&file))?;
        Ok(File::open(&file)?.sync_all()?)
    }

    /// Each row as an object, under its columns' names.
    fn objects(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<Value>> {
        let mut statement = self.database.prepare(sql)?;
        let names: Vec<_> = statement.column_names().map(String::from).collect();
        let object = |row: &rusqlite::Row<'_>| {
            let cell = |(column, name): (usize, &String)| {
                let number = row.get::<_, i64>(column).map(Value::from);
                Ok((name.clone(), number.or_else(|_| row.get::<_, Option<String>>(column).map(Value::from))?))
            };
            names.iter().enumerate().map(cell).collect::<rusqlite::Result<_>>().map(Value::Object)
        };
        Ok(statement.query_map(parameters, object)?.collect::<rusqlite::Result<_>>()?)
    }
}

impl Error {
    pub fn invalid(field: &str, problem: impl ToString) -> Self {
        Self::Invalid { field: field.into(), problem: problem.to_string() }
    }
}

/// `null` counts as absent.
pub fn parse_fields<T: DeserializeOwned>(mut fields: Map<String, Value>) -> Result<T> {
    fields.retain(|_, value| !value.is_null());
    let parsed = serde_path_to_error::deserialize(Value::Object(fields));
    parsed.map_err(|error| Error::invalid(&error.path().to_string(), error.inner()))
}

fn create_private(path: &Path) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(path).map(drop)
}

/// In UTC, to the millisecond, so that times sort as text.
fn spell(time: jiff::Timestamp) -> String {
    format!("{time:.3}")
}
