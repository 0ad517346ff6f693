//! The threads that use the store of idempotency keys and responses, so that no stream waits for it.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use standfast_store::{Address, Error, Expiry, Owner, REPLIES_FILE, ReplyStore, Result as StoreResult};
use tokio::sync::oneshot;

use super::auth::Authenticator;
use super::{Billing, TenantSemaphore};
use crate::control::Control;
use crate::error::ApiError;

/// Each has a connection to a shared store. A local one has one thread, since it has one writer anyway.
const SHARED_THREADS: usize = 3;
/// A tenant never has all of those.
const JOBS_PER_TENANT: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(10);
/// An error within this time may only mean that the store has closed an idle connection.
const RECONNECT_WITHIN: Duration = Duration::from_secs(1);
/// One sweep deletes what the former owners of this many names have left.
const SWEPT_OWNERS_MAX: usize = 100;

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Replies {
    control: Arc<Control>,
    auth: Arc<Authenticator>,
    billing: Arc<Billing>,
    /// The threads start at the first job, so a standby has none.
    jobs: OnceLock<mpsc::Sender<Job>>,
    turns: TenantSemaphore,
}

struct Worker {
    control: Arc<Control>,
    billing: Arc<Billing>,
    store: Option<ReplyStore>,
    is_failing: bool,
}

impl Replies {
    pub fn new(control: Arc<Control>, auth: Arc<Authenticator>, billing: Arc<Billing>) -> Self {
        Self { control, auth, billing, jobs: OnceLock::new(), turns: TenantSemaphore::new(JOBS_PER_TENANT) }
    }

    /// `work` may be done twice.
    pub async fn run<T: Send + 'static>(
        &self,
        owner: &Owner,
        work: impl Fn(&ReplyStore, &Owner, Expiry) -> StoreResult<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (owner, turns) = (owner.clone(), self.turns.of(&owner.tenant));
        let turn = tokio::time::timeout(TIMEOUT, turns.acquire_owned()).await.map_err(|_| too_slow())?;
        if self.auth.is_former(&owner) {
            return Err(ApiError::Unauthorized);
        }
        self.submit(move |worker| {
            let _turn = turn;
            worker.run(|store, expiry| work(store, &owner, expiry))
        })
        .await
    }

    /// The background responses that this server is to run.
    pub async fn own_jobs(&self) -> Result<Vec<(Owner, String)>, ApiError> {
        self.submit(|worker| if worker.is_unused() { Ok(Vec::new()) } else { worker.run(|store, _| store.own_jobs()) })
            .await
    }

    /// Deletes what has expired, and what belonged to tenants that were removed after `since_ms`. Returns the time
    /// for the next call.
    pub async fn sweep(&self, since_ms: i64) -> Result<i64, ApiError> {
        let auth = Arc::clone(&self.auth);
        self.submit(move |worker| {
            if worker.is_unused() {
                return Ok(since_ms);
            }
            let mut owners = auth.owners_after(since_ms);
            owners.sort_by_key(|owner| owner.since_ms);
            owners.truncate(SWEPT_OWNERS_MAX);
            worker.run(|store, expiry| store.sweep(expiry.now_ms, &owners))?;
            Ok(owners.last().map_or(since_ms, |owner| owner.since_ms))
        })
        .await
    }

    async fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Worker) -> StoreResult<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        if self.billing.is_store_down() {
            return Err(ApiError::Store("PostgreSQL is unavailable".into()));
        }
        let (sender, answer) = oneshot::channel();
        let job = move |worker: &mut Worker| {
            if !sender.is_closed() {
                let _ = sender.send(work(worker));
            }
        };
        self.jobs()?.send(Box::new(job)).map_err(|_| ApiError::Failed)?;
        Ok(tokio::time::timeout(TIMEOUT, answer).await.map_err(|_| too_slow())?.map_err(|_| ApiError::Failed)??)
    }

    fn jobs(&self) -> StoreResult<&mpsc::Sender<Job>> {
        if let Some(jobs) = self.jobs.get() {
            return Ok(jobs);
        }
        let (sender, receiver) = mpsc::channel();
        let receiver = Arc::new(Mutex::new(receiver));
        let threads = if self.control.settings.load().store.is_some() { SHARED_THREADS } else { 1 };
        (0..threads).try_for_each(|_| self.start_worker(Arc::clone(&receiver)))?;
        Ok(self.jobs.get_or_init(|| sender))
    }

    fn start_worker(&self, jobs: Arc<Mutex<mpsc::Receiver<Job>>>) -> io::Result<()> {
        let (control, billing) = (Arc::clone(&self.control), Arc::clone(&self.billing));
        let serve = move || {
            let mut worker = Worker { control, billing, store: None, is_failing: false };
            let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).recv();
            while let Ok(job) = next() {
                // A panic fails only its own request.
                let _ = catch_unwind(AssertUnwindSafe(|| job(&mut worker)));
            }
        };
        thread::Builder::new().name("replies".into()).spawn(serve).map(drop)
    }
}

impl Worker {
    fn run<T>(&mut self, work: impl Fn(&ReplyStore, Expiry) -> StoreResult<T>) -> StoreResult<T> {
        let (was_connected, start) = (self.store.is_some(), Instant::now());
        let mut outcome = self.attempt(&work);
        if was_connected && matches!(outcome, Err(Error::Down(_))) && start.elapsed() < RECONNECT_WITHIN {
            outcome = self.attempt(&work);
        }
        let was_failing = std::mem::replace(&mut self.is_failing, self.store.is_none());
        if let Some(error) = outcome.as_ref().err().filter(|_| self.is_failing && !was_failing) {
            tracing::warn!("cannot use stored responses and idempotency keys: {error}");
        }
        outcome
    }

    /// It keeps the connection unless that may be at fault.
    fn attempt<T>(&mut self, work: &impl Fn(&ReplyStore, Expiry) -> StoreResult<T>) -> StoreResult<T> {
        let store = self.store.take().filter(ReplyStore::is_in_place).map_or_else(|| self.open(), Ok)?;
        let now_ms = Timestamp::now().as_millisecond();
        let retention_ms = self.control.limits().retention.as_millis().try_into().unwrap_or(i64::MAX);
        let outcome = work(&store, Expiry { now_ms, expires_ms: now_ms.saturating_add(retention_ms) });
        if matches!(outcome, Ok(_) | Err(Error::Invalid { .. } | Error::Missing(_))) {
            self.store = Some(store);
        }
        outcome
    }

    fn open(&self) -> StoreResult<ReplyStore> {
        let settings = self.control.settings.load_full();
        match &settings.store {
            // It reads this server's name from the state directory's database, which must be the server's own.
            Some(url) => {
                self.billing.open_store().and_then(|_| ReplyStore::connect(&settings.state_dir, &Address::parse(url)?))
            }
            None => ReplyStore::open(&settings.state_dir),
        }
    }

    /// A server that has never stored anything gets no file.
    fn is_unused(&self) -> bool {
        let settings = self.control.settings.load();
        settings.store.is_none() && !settings.state_dir.join(REPLIES_FILE).exists()
    }
}

fn too_slow() -> ApiError {
    ApiError::Store(format!("it has not answered within {TIMEOUT:?}"))
}
