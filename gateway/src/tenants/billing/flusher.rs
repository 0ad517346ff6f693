//! The thread that copies bills from the spool into the ledger, so that no stream waits for the database.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use standfast_journal::UsageState;
use standfast_store::{Bill, Result};

use super::database::Database;
use super::lock;
use super::spooler::Spooler;
use crate::tenants::auth::Authenticator;

/// The bills of this interval share one transaction.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a gateway that takes over may keep its streams waiting while it reads the store's changes.
const TAKEOVER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct UsageFlusher {
    database: Mutex<Database>,
    auth: Arc<Authenticator>,
    usage_state: Arc<UsageState>,
    /// It is set once this gateway has taken over.
    spooler: OnceLock<Arc<Spooler>>,
    /// Whether it has read the tenants and keys since it took over.
    has_caught_up: AtomicBool,
    /// Bills that could not be written to the spool.
    unspooled: Mutex<Vec<Bill>>,
    fault: Mutex<Option<String>>,
}

impl UsageFlusher {
    pub fn start(database: Database, auth: Arc<Authenticator>, usage_state: Arc<UsageState>) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            database: Mutex::new(database),
            auth,
            usage_state,
            spooler: OnceLock::new(),
            has_caught_up: AtomicBool::new(false),
            unspooled: Mutex::default(),
            fault: Mutex::default(),
        });
        let shared = Arc::clone(&this);
        thread::Builder::new().name("usage-flusher".into()).spawn(move || shared.run())?;
        Ok(this)
    }

    /// Starts flushing, and returns whether any tenant may have changed.
    pub fn take_over(self: &Arc<Self>, spooler: Arc<Spooler>, is_first: bool) -> io::Result<bool> {
        let ((sender, result), shared) = (mpsc::channel(), Arc::clone(self));
        let _ = self.spooler.set(spooler);
        thread::Builder::new().spawn(move || sender.send(shared.catch_up(&mut lock(&shared.database))))?;
        let result = result.recv_timeout(if is_first { Duration::MAX } else { TAKEOVER_TIMEOUT });
        Ok(!matches!(result, Ok(Ok(false))))
    }

    pub fn spooler(&self) -> Option<&Spooler> {
        self.spooler.get().map(Arc::as_ref)
    }

    pub fn keep_unspooled(&self, bill: Bill) {
        lock(&self.unspooled).push(bill);
    }

    /// It waits for an import that is under way.
    pub fn bill_of(&self, id: &str) -> Result<Option<Bill>> {
        let (mut database, Some(spooler)) = (lock(&self.database), self.spooler()) else { return Ok(None) };
        let unspooled = lock(&self.unspooled).iter().filter(|bill| bill.id == id).cloned().collect();
        database.store()?.bill_of(id, &spooler.memory, spooler.backlog().end, unspooled)
    }

    /// The reason why new requests must be refused, if there is one.
    pub fn fault(&self) -> Option<String> {
        let behind = || (!self.has_caught_up.load(Relaxed)).then(|| "the store has not been read yet".into());
        let unspooled = || (!lock(&self.unspooled).is_empty()).then(|| "bills wait in memory".into());
        lock(&self.fault).clone().or_else(behind).or_else(unspooled)
    }

    /// Flushes once more. Bills that fail to be written stay in the spool, for whoever opens the store next.
    pub fn finish(&self) {
        if let Some(Err(error)) = self.spooler().map(|spooler| self.flush(spooler)) {
            tracing::warn!("some usage is still to be written to the ledger: {error}");
        }
    }

    fn run(&self) {
        let mut is_failing = false;
        loop {
            thread::sleep(if is_failing { RETRY_PAUSE } else { FLUSH_INTERVAL });
            let Some(spooler) = self.spooler() else {
                let _ = lock(&self.database).follow();
                continue;
            };
            match (self.flush(spooler), is_failing) {
                (Err(error), false) => {
                    tracing::error!("cannot write to the ledger, so usage waits in the spool: {error}")
                }
                (Ok(()), true) => tracing::info!("the ledger is up to date again"),
                _ => continue,
            }
            is_failing = !is_failing;
        }
    }

    fn catch_up(&self, database: &mut Database) -> Result<bool> {
        database.follow()?;
        let has_changed = self.auth.catch_up(database.store()?)?;
        self.has_caught_up.store(true, Relaxed);
        Ok(has_changed)
    }

    fn flush(&self, spooler: &Spooler) -> Result<()> {
        let mut database = lock(&self.database);
        // The database is checked first, since bills that are written to a lost one would still leave the spool.
        database.repair().inspect_err(|error| *lock(&self.fault) = Some(database.describe(error)))?;
        let flushed = self.import(&mut database, spooler);
        let damage = flushed.as_ref().err().filter(|error| error.is_damage()).map(|error| database.describe(error));
        *lock(&self.fault) = damage.or_else(|| database.check_writable().err());
        flushed
    }

    fn import(&self, database: &mut Database, spooler: &Spooler) -> Result<()> {
        if !self.has_caught_up.load(Relaxed) {
            self.catch_up(database)?;
        }
        let (store, header) = (database.store()?, self.usage_state.spool_header());
        if !spooler.backlog().is_empty() {
            header.imported.fetch_max(store.import_from(&spooler.memory, header.end.load(Acquire))?, Release);
        }
        let unspooled = mem::take(&mut *lock(&self.unspooled));
        if unspooled.is_empty() {
            Ok(())
        } else {
            store.record(&unspooled).inspect_err(|_| lock(&self.unspooled).extend(unspooled))
        }
    }
}
