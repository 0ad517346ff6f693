//! The thread that copies bills from the spool into the ledger, so that no stream waits for the disk.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use standfast_store::{Bill, Store};

/// Bills gather this long, and share one transaction.
const GATHERING: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Clerk {
    bell: SyncSender<()>,
    tray: Arc<Tray>,
}

struct Tray {
    store: Mutex<Store>,
    /// How far the spool is in the ledger.
    imported: AtomicU64,
    /// Those that the spool has refused.
    loose: Mutex<Vec<Bill>>,
}

impl Clerk {
    pub fn new(store: Store) -> io::Result<Self> {
        let tray = Arc::new(Tray { store: Mutex::new(store), imported: AtomicU64::new(0), loose: Mutex::default() });
        let ((bell, rings), shared) = (sync_channel(1), Arc::clone(&tray));
        thread::Builder::new().name("clerk".into()).spawn(move || shared.work(&rings))?;
        Ok(Self { bell, tray })
    }

    /// It may have to wait for the disk, once the clerk has been rung.
    pub fn store(&self) -> MutexGuard<'_, Store> {
        lock(&self.tray.store)
    }

    pub fn imported(&self) -> u64 {
        self.tray.imported.load(Relaxed)
    }

    pub fn begin_at(&self, imported: u64) {
        self.tray.imported.store(imported, Relaxed);
    }

    pub fn ring(&self) {
        let _ = self.bell.try_send(());
    }

    pub fn hand_over(&self, bill: Bill) {
        lock(&self.tray.loose).push(bill);
    }

    pub fn has_loose_bills(&self) -> bool {
        !lock(&self.tray.loose).is_empty()
    }

    /// What fails here stays in the spool, for whoever opens the store next.
    pub fn finish(&self) {
        if let Err(error) = self.tray.file() {
            tracing::warn!("some usage is still to be written to the ledger: {error}");
        }
    }
}

impl Tray {
    fn work(&self, rings: &Receiver<()>) {
        let mut is_failing = false;
        let patience = |is_failing| if is_failing { RETRY_PAUSE } else { Duration::MAX };
        while rings.recv_timeout(patience(is_failing)) != Err(RecvTimeoutError::Disconnected) {
            thread::sleep(GATHERING);
            let _ = rings.try_recv();
            match (self.file(), is_failing) {
                (Err(error), false) => {
                    tracing::error!("cannot write to the ledger, so usage waits in the spool: {error}")
                }
                (Ok(()), true) => tracing::info!("the ledger is up to date again"),
                _ => continue,
            }
            is_failing = !is_failing;
        }
    }

    fn file(&self) -> standfast_store::Result<()> {
        let mut store = lock(&self.store);
        self.imported.store(store.import()?, Relaxed);
        let loose = mem::take(&mut *lock(&self.loose));
        store.record(&loose).inspect_err(|_| lock(&self.loose).extend(loose))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
