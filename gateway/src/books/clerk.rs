//! The thread that copies bills from the spool into the ledger, so that no stream waits for the database.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use standfast_journal::Meters;
use standfast_store::{Bill, Result};

use super::database::Database;
use super::lock;
use super::spooler::Spooler;
use crate::directory::Directory;

/// Bills gather this long, and share one transaction.
const GATHERING: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long the streams of a gateway that takes over may wait for the store's news.
const TAKEOVER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Clerk {
    database: Mutex<Database>,
    directory: Arc<Directory>,
    meters: Arc<Meters>,
    /// Once this gateway has taken over.
    spooler: OnceLock<Arc<Spooler>>,
    /// Whether it has read the tenants and keys since then.
    has_caught_up: AtomicBool,
    /// Those that the spool has refused.
    loose: Mutex<Vec<Bill>>,
    fault: Mutex<Option<String>>,
}

impl Clerk {
    pub fn start(database: Database, directory: Arc<Directory>, meters: Arc<Meters>) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            database: Mutex::new(database),
            directory,
            meters,
            spooler: OnceLock::new(),
            has_caught_up: AtomicBool::new(false),
            loose: Mutex::default(),
            fault: Mutex::default(),
        });
        let shared = Arc::clone(&this);
        thread::Builder::new().name("clerk".into()).spawn(move || shared.work())?;
        Ok(this)
    }

    /// Says whether any tenant may have changed.
    pub fn take_over(self: &Arc<Self>, spooler: Arc<Spooler>, is_first: bool) -> io::Result<bool> {
        let ((sender, news), shared) = (mpsc::channel(), Arc::clone(self));
        let _ = self.spooler.set(spooler);
        thread::Builder::new().spawn(move || sender.send(shared.catch_up(&mut lock(&shared.database))))?;
        let news = news.recv_timeout(if is_first { Duration::MAX } else { TAKEOVER_TIMEOUT });
        Ok(!matches!(news, Ok(Ok(false))))
    }

    pub fn spooler(&self) -> Option<&Spooler> {
        self.spooler.get().map(Arc::as_ref)
    }

    pub fn hand_over(&self, bill: Bill) {
        lock(&self.loose).push(bill);
    }

    /// Why no new request may be taken.
    pub fn fault(&self) -> Option<String> {
        let behind = || (!self.has_caught_up.load(Relaxed)).then(|| "the store has not been read yet".into());
        let loose = || (!lock(&self.loose).is_empty()).then(|| "bills wait in memory".into());
        lock(&self.fault).clone().or_else(behind).or_else(loose)
    }

    /// What fails here stays in the spool, for whoever opens the store next.
    pub fn finish(&self) {
        if let Some(Err(error)) = self.spooler().map(|spooler| self.file(spooler)) {
            tracing::warn!("some usage is still to be written to the ledger: {error}");
        }
    }

    fn work(&self) {
        let mut is_failing = false;
        loop {
            thread::sleep(if is_failing { RETRY_PAUSE } else { GATHERING });
            let Some(spooler) = self.spooler() else {
                let _ = lock(&self.database).follow();
                continue;
            };
            match (self.file(spooler), is_failing) {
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
        let has_changed = self.directory.catch_up(database.store()?)?;
        self.has_caught_up.store(true, Relaxed);
        Ok(has_changed)
    }

    fn file(&self, spooler: &Spooler) -> Result<()> {
        let mut database = lock(&self.database);
        // Bills that went into a lost database would leave the spool.
        database.repair().inspect_err(|error| *lock(&self.fault) = Some(database.describe(error)))?;
        let filed = self.import(&mut database, spooler);
        let damage = filed.as_ref().err().filter(|error| error.is_damage()).map(|error| database.describe(error));
        *lock(&self.fault) = damage.or_else(|| database.check_writable().err());
        filed
    }

    fn import(&self, database: &mut Database, spooler: &Spooler) -> Result<()> {
        if !self.has_caught_up.load(Relaxed) {
            self.catch_up(database)?;
        }
        let (store, header) = (database.store()?, self.meters.spool_header());
        if !spooler.backlog().is_empty() {
            header.imported.fetch_max(store.import_from(&spooler.memory, header.end.load(Acquire))?, Release);
        }
        let loose = mem::take(&mut *lock(&self.loose));
        if loose.is_empty() { Ok(()) } else { store.record(&loose).inspect_err(|_| lock(&self.loose).extend(loose)) }
    }
}
