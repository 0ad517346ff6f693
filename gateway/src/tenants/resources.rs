//! What each tenant uses of the gateway at the moment, and the bounds on that, which hold for every tenant.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;

use std::sync::{Arc, Mutex, PoisonError};

use standfast_control::BLOCKING_THREADS;
use tokio::sync::Semaphore;

use super::pacing::{Activity, Pacer};
use crate::counter::{CounterGuard, SharedCounter};
use crate::error::ApiError;

/// The bytes under these three limits are held twice: in this process, and in the connections' logs.
const ARRIVING_BYTES_MAX: usize = 16 << 20;
const TOKENIZING_BYTES_MAX: usize = 16 << 20;
const UNSENT_BYTES_MAX: usize = 16 << 20;
const UNCHECKED_BYTES_MAX: usize = 64 << 20;
const KEPT_BYTES_MAX: usize = 128 << 20;
/// A tenant may use this many connections for each one that it leaves to the others.
const CONNECTIONS_PER_SPARE: usize = 3;
const CORES_PER_BLOCKING_THREAD: usize = 4;

pub struct ResourceTable {
    activity: Arc<Activity>,
    blocking_threads_each: usize,
    /// By [`tenant_id`].
    tenants: Mutex<HashMap<u64, Arc<TenantResources>>>,
}

pub struct TenantResources {
    pub pacer: Arc<Pacer>,
    /// Its share of the blocking pool, which is always less than the whole pool.
    pub blocking_threads: Arc<Semaphore>,
    /// Its connections that have a request or a reply under way.
    pub connections: SharedCounter,
    /// Requests to `/tokenize` and `/detokenize`.
    pub tokenizing: SharedCounter,
    /// Output that is recorded, and that no socket has taken yet.
    pub unsent_bytes: SharedCounter,
    /// The most that its uploads under way can add to its files.
    pub uploading_bytes: SharedCounter,
    /// The heads, and the start of the bodies, of requests that are not in a journal yet.
    arriving_bytes: SharedCounter,
    /// Whole bodies to `/tokenize` and `/detokenize`, whose work takes more memory than a prompt's.
    tokenizing_bytes: SharedCounter,
    /// Requests that wait for their schemas to be checked.
    unchecked_bytes: SharedCounter,
    /// Bodies that stay in memory after their admission, for a stored response or an idempotency key.
    kept_bytes: SharedCounter,
}

/// A hash of the tenant's name that is the same in every gateway.
pub fn tenant_id(tenant: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(tenant)
}

impl ResourceTable {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let blocking_threads_each = (cores / CORES_PER_BLOCKING_THREAD).clamp(1, BLOCKING_THREADS - 1);
        Self { activity: Arc::new(Activity::new(cores)), blocking_threads_each, tenants: Mutex::default() }
    }

    pub fn of(&self, tenant: &str) -> Arc<TenantResources> {
        self.of_id(tenant_id(tenant))
    }

    pub fn of_id(&self, id: u64) -> Arc<TenantResources> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = tenants.get(&id) {
            return Arc::clone(known);
        }
        // Unused entries are dropped only when the table would grow, which spreads the cost.
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, known| {
                Arc::strong_count(known) > 1 || known.connections.get() > 0 || !known.pacer.is_idle()
            });
        }
        let fresh = TenantResources {
            pacer: Arc::new(Pacer::new(id, Arc::clone(&self.activity))),
            blocking_threads: Arc::new(Semaphore::new(self.blocking_threads_each)),
            connections: SharedCounter::default(),
            tokenizing: SharedCounter::default(),
            unsent_bytes: SharedCounter::default(),
            uploading_bytes: SharedCounter::default(),
            arriving_bytes: SharedCounter::default(),
            tokenizing_bytes: SharedCounter::default(),
            unchecked_bytes: SharedCounter::default(),
            kept_bytes: SharedCounter::default(),
        };
        Arc::clone(tenants.entry(id).or_insert(Arc::new(fresh)))
    }
}

impl TenantResources {
    /// `spare` is how many of the server's connections have no request under way, this one included.
    pub fn check_connections(&self, spare: usize) -> Result<(), ApiError> {
        match self.connections.get() {
            used if used < (CONNECTIONS_PER_SPARE * spare).max(1) => Ok(()),
            _ => Err(ApiError::Overloaded("this tenant uses too many connections")),
        }
    }

    pub fn check_unsent(&self) -> Result<(), ApiError> {
        match self.unsent_bytes.get() {
            ..UNSENT_BYTES_MAX => Ok(()),
            _ => Err(ApiError::Overloaded("this tenant has left too much of its replies unread")),
        }
    }

    pub fn hold_arriving(&self, bytes: usize) -> Result<CounterGuard, ApiError> {
        hold_within(&self.arriving_bytes, bytes, ARRIVING_BYTES_MAX, "too many of this tenant's requests are arriving")
    }

    pub fn hold_tokenizing(&self, bytes: usize) -> Result<CounterGuard, ApiError> {
        hold_within(&self.tokenizing_bytes, bytes, TOKENIZING_BYTES_MAX, "this tenant has too much text to tokenize")
    }

    pub fn hold_kept(&self, bytes: usize) -> Result<CounterGuard, ApiError> {
        hold_within(&self.kept_bytes, bytes, KEPT_BYTES_MAX, "this tenant's open requests have too much input")
    }

    pub fn hold_unchecked(&self, bytes: usize) -> Result<CounterGuard, ApiError> {
        hold_within(&self.unchecked_bytes, bytes, UNCHECKED_BYTES_MAX, "too many of this tenant's schemas are waiting")
    }
}

/// One amount alone always fits, however large.
fn hold_within(
    counter: &SharedCounter,
    amount: usize,
    limit: usize,
    message: &'static str,
) -> Result<CounterGuard, ApiError> {
    match counter.get() {
        held if held == 0 || held.saturating_add(amount) <= limit => Ok(counter.hold(amount)),
        _ => Err(ApiError::Overloaded(message)),
    }
}
