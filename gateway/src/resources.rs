//! What each tenant uses of the gateway at the moment, and the bounds that hold without any terms.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use standfast_control::ENCODER_THREADS;
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::pacing::{Activity, Pacer};

/// These three are held twice: in this process, and in the connections' transcripts.
const ARRIVING_BYTES_MAX: usize = 16 << 20;
const TOKENIZING_BYTES_MAX: usize = 16 << 20;
const UNSENT_BYTES_MAX: usize = 16 << 20;
const UNCHECKED_BYTES_MAX: usize = 64 << 20;
/// A tenant may use this many connections for each one that it leaves to the others.
const CONNECTIONS_PER_SPARE: usize = 3;
const CORES_PER_ENCODER: usize = 4;

pub struct Resources {
    activity: Arc<Activity>,
    encoders_each: usize,
    tenants: Mutex<HashMap<String, Arc<TenantResources>>>,
}

pub struct TenantResources {
    pub pacer: Arc<Pacer>,
    /// Always fewer than there are threads.
    pub encoders: Arc<Semaphore>,
    /// Those with a request or a reply under way.
    pub connections: Gauge,
    /// Requests to `/tokenize` and `/detokenize`.
    pub tokenizing: Gauge,
    /// Output that is recorded, and that no socket has taken yet.
    pub unsent_bytes: Gauge,
    /// Heads, and the start of bodies, of requests that are not in a journal.
    arriving_bytes: Gauge,
    /// Whole bodies to `/tokenize` and `/detokenize`, whose work takes more memory than a prompt's.
    tokenizing_bytes: Gauge,
    /// Jobs that wait for their schemas to be checked.
    unchecked_bytes: Gauge,
}

#[derive(Default)]
pub struct Gauge(Arc<AtomicUsize>);

/// A part of a [`Gauge`], until it is dropped.
pub struct Held(Arc<AtomicUsize>, usize);

/// The same in every gateway.
pub fn tenant_id(tenant: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(tenant)
}

impl Resources {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let encoders_each = (cores / CORES_PER_ENCODER).clamp(1, ENCODER_THREADS - 1);
        Self { activity: Arc::new(Activity::new(cores)), encoders_each, tenants: Mutex::default() }
    }

    pub fn of(&self, tenant: &str) -> Arc<TenantResources> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = tenants.get(tenant) {
            return Arc::clone(known);
        }
        // Only when the table would grow, which spreads the cost.
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, known| Arc::strong_count(known) > 1 || !known.pacer.is_rested());
        }
        let fresh = TenantResources {
            pacer: Arc::new(Pacer::new(tenant_id(tenant), Arc::clone(&self.activity))),
            encoders: Arc::new(Semaphore::new(self.encoders_each)),
            connections: Gauge::default(),
            tokenizing: Gauge::default(),
            unsent_bytes: Gauge::default(),
            arriving_bytes: Gauge::default(),
            tokenizing_bytes: Gauge::default(),
            unchecked_bytes: Gauge::default(),
        };
        Arc::clone(tenants.entry(tenant.into()).or_insert(Arc::new(fresh)))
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

    pub fn hold_arriving(&self, bytes: usize) -> Result<Held, ApiError> {
        self.arriving_bytes.hold_within(bytes, ARRIVING_BYTES_MAX, "too many of this tenant's requests are arriving")
    }

    pub fn hold_tokenizing(&self, bytes: usize) -> Result<Held, ApiError> {
        self.tokenizing_bytes.hold_within(bytes, TOKENIZING_BYTES_MAX, "this tenant has too much text to tokenize")
    }

    pub fn hold_unchecked(&self, bytes: usize) -> Result<Held, ApiError> {
        self.unchecked_bytes.hold_within(bytes, UNCHECKED_BYTES_MAX, "too many of this tenant's schemas are waiting")
    }
}

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// One amount alone always fits.
    fn hold_within(&self, amount: usize, limit: usize, refusal: &'static str) -> Result<Held, ApiError> {
        match self.get() {
            held if held == 0 || held.saturating_add(amount) <= limit => Ok(self.hold(amount)),
            _ => Err(ApiError::Overloaded(refusal)),
        }
    }

    pub fn hold(&self, amount: usize) -> Held {
        self.0.fetch_add(amount, Relaxed);
        Held(Arc::clone(&self.0), amount)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
