//! The SQLite database in a state directory. The other modules add the methods for their own tables to [`Store`].

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use serde_json::Value;

use crate::{Result, Spool, schema};

pub const DATABASE_FILE: &str = "standfast.db";
/// It is there once there has been a tenant, whether stored or configured.
pub const TENANTS_MARKER: &str = "had-tenants";
/// How long to wait for another process's transaction.
pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The database, its write-ahead log, and the log's index.
pub(crate) const SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];

pub(crate) type Inodes = [Option<u64>; SUFFIXES.len()];

pub struct Store {
    pub(crate) database: Connection,
    pub(crate) folder: PathBuf,
    pub(crate) inodes: Inodes,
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
        database.busy_timeout(BUSY_TIMEOUT)?;
        database.pragma_update(None, "synchronous", "FULL")?;
        Ok(Self { database, folder: folder.into(), inodes: inodes(folder) })
    }

    pub(crate) fn copy_to(&self, file: &Path) -> Result<()> {
        let file = std::path::absolute(file)?;
        create_private(&file)?;
        let path = file.as_os_str().as_encoded_bytes();
        let copied = self.database.execute("VACUUM INTO CAST(? AS TEXT)", [path]);
        copied.inspect_err(|_| _ = fs::remove_file(&file))?;
        Ok(File::open(&file)?.sync_all()?)
    }

    /// Each row as an object, under its columns' names.
    pub(crate) fn objects(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<Value>> {
        objects(&self.database, sql, parameters)
    }
}

pub(crate) fn objects(database: &Connection, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<Value>> {
    let mut statement = database.prepare_cached(sql)?;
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

pub(crate) fn create_private(path: &Path) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(path).map(drop)
}

/// In UTC, to the millisecond, so that times sort as text.
pub(crate) fn format_time(time: jiff::Timestamp) -> String {
    format!("{time:.3}")
}

pub(crate) fn inodes(folder: &Path) -> Inodes {
    SUFFIXES.map(|suffix| inode(&folder.join(format!("{DATABASE_FILE}{suffix}"))))
}

pub(crate) fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|file| file.ino())
}
