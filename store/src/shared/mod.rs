//! A PostgreSQL database that several servers share.
//!
//! A server still works from its own database, which becomes a replica of the tenants and keys, and an outbox for its
//! bills. So only [stored replies](crate::ReplyStore) are on a request's path, and every step can be repeated.

mod address;
mod bills;
mod changes;
mod confirmation;
mod entry;
mod join;
mod leases;
mod limits;
mod postgres;
mod rejoin;
mod servers;
mod tls;

use std::path::Path;
use std::time::{Duration, Instant};

pub use address::Address;
pub(crate) use entry::ChangeEntry;
pub use leases::{Lease, LeaseRequest, LeasedElsewhere};
pub use limits::{BucketUsage, InFlight, Unit};
pub use postgres::TIMEOUT;
use serde_json::Value;

pub(crate) use self::postgres::Postgres;
use crate::{Call, Caller, Error, Month, Result, Store, UsageQuery};

/// Commands wait for 30 seconds.
const USAGE_TIMEOUT: Duration = Duration::from_secs(20);

/// A state directory's database, with a connection to the store. After an error, make another.
pub struct SharedStore {
    store: Store,
    postgres: Postgres,
    /// The last delivery that has been added to a month.
    months_seen: Option<(Month, i64)>,
    levels_seen: Option<Instant>,
    announced: Option<servers::Announced>,
}

struct Membership {
    node: String,
    store: String,
    replayed: i64,
    replayed_call: Option<String>,
    delivered: i64,
}

impl SharedStore {
    /// A state directory that has not joined a store does so now.
    pub fn connect(folder: &Path, address: &Address) -> Result<Self> {
        let (store, postgres) =
            (Store::open(folder)?, Postgres::connect(address).map_err(|error| address.explain(error))?);
        let id: String = match postgres.run("SELECT id FROM standfast.store", &[])?.first() {
            Some(row) => row.get(0),
            None => return Err(Error::Refusing("its table standfast.store is empty".into())),
        };
        let mut this = Self { store, postgres, months_seen: None, levels_seen: None, announced: None };
        if !this.store.is_member()? {
            this.join(&id)?;
        }
        // A mistake in the URL must not hand one store's keys and bills to another.
        if this.membership()?.store != id {
            return Err(Error::Refusing("this state directory has joined another one".into()));
        }
        Ok(this)
    }

    /// Catches up, and notes that later starts can do without the store.
    pub fn sync_at_start(&mut self) -> Result<()> {
        self.catch_up()?;
        Ok(self.store.database.execute_batch("UPDATE membership SET has_caught_up = true")?)
    }

    /// The connection, and this server's name in the store.
    pub(crate) fn into_connection(self) -> Result<(Postgres, String)> {
        let node = self.membership()?.node;
        Ok((self.postgres, node))
    }

    pub fn replica(&self) -> &Store {
        &self.store
    }

    /// For a call that [needs](Call::needs_shared_store) it.
    pub fn answer(&mut self, call: &Call, caller: &Caller<'_>) -> Result<Value> {
        match call {
            Call::Usage(query) => self.usage(query),
            _ => self.change(call, caller),
        }
    }

    /// Delivers bills until none is left, or the time is over. Returns how many are left.
    pub fn deliver_all(&mut self) -> Result<u64> {
        let start = Instant::now();
        while self.deliver()? {
            if start.elapsed() > TIMEOUT {
                return self.store.undelivered();
            }
        }
        Ok(0)
    }

    fn usage(&mut self, query: &UsageQuery) -> Result<Value> {
        let pending = self.store.import_or_count()? + self.deliver_all()? as usize;
        self.postgres.timeout = USAGE_TIMEOUT;
        query.answer("standfast.", pending, |sql, parameters| self.postgres.rows(&sql.replace('?', "$"), parameters))
    }

    fn membership(&self) -> Result<Membership> {
        let sql = "SELECT node, store, replayed, replayed_call, delivered FROM membership";
        let (node, store, replayed, replayed_call, delivered) =
            self.store.database.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
        Ok(Membership { node, store, replayed, replayed_call, delivered })
    }
}

impl Store {
    /// Whether it has joined a shared store.
    pub fn is_member(&self) -> Result<bool> {
        Ok(self.database.query_row("SELECT EXISTS (SELECT * FROM membership)", [], |row| row.get(0))?)
    }

    /// Whether it has ever had all of that store's tenants and keys.
    pub fn has_caught_up(&self) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT * FROM membership WHERE has_caught_up)";
        Ok(self.database.query_row(sql, [], |row| row.get(0))?)
    }
}
