//! Who a key belongs to, and on what terms: the configuration file's tenants, and a copy of the store's.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use arc_swap::ArcSwap;
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use jiff::Timestamp;
use standfast_control::{Access, CONSOLE_TENANT, DEFAULT_TENANT, GatewaySettings, Tenant};
use standfast_store::{Key, KeyDigest, Store};

use crate::error::ApiError;

/// In the ledger, for a request without a key.
const NO_KEY: &str = "(none)";

pub struct Directory {
    configured: ArcSwap<Configured>,
    /// Changed in place, so that adding a tenant takes no longer when there are many.
    stored: RwLock<Roll>,
    /// Of the store, as far as it is copied. Its lock keeps older news from following newer.
    revision: Mutex<i64>,
    /// When a shared store last had nothing that the copy lacks, in milliseconds since 1970.
    confirmed_ms: AtomicI64,
}

struct Configured {
    roll: Roll,
    access: Access,
    admin: KeyDigest,
    instance: u64,
    /// With a shared store: for how long the copy is trusted without a word from that.
    store_grace: Option<Duration>,
}

#[derive(Default)]
struct Roll {
    /// `None` for one that is deleted.
    tenants: HashMap<String, Option<Arc<Tenant>>>,
    /// They differ between two tenants that have had one name.
    editions: HashMap<String, i64>,
    keys: HashMap<KeyDigest, Key>,
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub key_id: String,
    /// Keeps its cached prompts from the name's other owners: earlier ones, and other fronts' on the same worker.
    pub cache_scope: CacheScope,
}

#[derive(Clone, Copy)]
pub struct CacheScope {
    instance: u64,
    edition: i64,
}

impl Directory {
    pub fn new(settings: &GatewaySettings) -> Self {
        let configured = ArcSwap::from_pointee(Configured::new(settings));
        Self { configured, stored: RwLock::default(), revision: Mutex::new(0), confirmed_ms: AtomicI64::new(0) }
    }

    pub fn configure(&self, settings: &GatewaySettings) {
        self.configured.store(Arc::new(Configured::new(settings)));
    }

    /// Says whether any tenant has changed.
    pub fn catch_up(&self, store: &Store) -> standfast_store::Result<bool> {
        let mut revision = self.revision.lock().unwrap_or_else(PoisonError::into_inner);
        let news = store.news(*revision)?;
        let (mut roll, has_changed) =
            (self.stored.write().unwrap_or_else(PoisonError::into_inner), !news.tenants.is_empty());
        roll.tenants.extend(news.tenants.into_iter().map(|(name, tenant)| (name, tenant.map(Arc::new))));
        roll.editions.extend(news.editions);
        for key in news.keys {
            if key.is_revoked {
                roll.keys.remove(&key.digest)
            } else {
                roll.keys.insert(key.digest, key)
            };
        }
        *revision = news.revision;
        self.confirmed_ms.store(news.confirmed_at.map_or(0, Timestamp::as_millisecond), Release);
        Ok(has_changed)
    }

    pub fn tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        find_tenant(&self.configured.load(), &self.stored(), name)
    }

    pub fn caller(&self, headers: &HeaderMap) -> Result<Caller, ApiError> {
        let (configured, stored, now) = (self.configured.load(), self.stored(), Timestamp::now());
        let issued = |digest| stored.key(digest, now).map(|key| (key, true));
        let key = bearer(headers).and_then(|digest| {
            let (key, is_issued) =
                configured.roll.key(digest, now).map(|key| (key, false)).or_else(|| issued(digest))?;
            Some((find_tenant(&configured, &stored, &key.tenant)?, key.id.clone(), is_issued))
        });
        let (tenant, key_id, is_from_copy) = match key {
            Some(found) => found,
            None if configured.is_open(&stored) => match find_tenant(&configured, &stored, DEFAULT_TENANT) {
                Some(tenant) => (tenant, NO_KEY.into(), !configured.roll.tenants.contains_key(DEFAULT_TENANT)),
                None => (Arc::new(Tenant::named(DEFAULT_TENANT)), NO_KEY.into(), false),
            },
            None => return Err(ApiError::Unauthorized),
        };
        if tenant.suspended {
            return Err(ApiError::Suspended);
        }
        if is_from_copy {
            self.check_age(&configured, now)?;
        }
        let edition = stored.editions.get(&tenant.name).copied().unwrap_or(0);
        Ok(Caller { tenant, key_id, cache_scope: CacheScope { instance: configured.instance, edition } })
    }

    pub fn console(&self) -> Caller {
        let cache_scope = CacheScope { instance: self.configured.load().instance, edition: 0 };
        Caller { tenant: Arc::new(Tenant::named(CONSOLE_TENANT)), key_id: CONSOLE_TENANT.into(), cache_scope }
    }

    /// It fails if there are issued keys, and those are being refused for the copy's age.
    pub fn check_ready(&self) -> Result<(), ApiError> {
        if self.stored().keys.is_empty() { Ok(()) } else { self.check_age(&self.configured.load(), Timestamp::now()) }
    }

    /// Whether it would be served without a valid key.
    pub fn is_anonymous(&self, headers: &HeaderMap) -> bool {
        let is_open = self.configured.load().is_open(&self.stored());
        is_open && !self.caller(headers).is_ok_and(|caller| caller.key_id != NO_KEY)
    }

    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        bearer(headers) == Some(self.configured.load().admin)
    }

    /// A time far ahead is as bad as an old one, or a clock that is set back would prolong the trust.
    fn check_age(&self, configured: &Configured, now: Timestamp) -> Result<(), ApiError> {
        let age = Duration::from_millis(now.as_millisecond().abs_diff(self.confirmed_ms.load(Acquire)));
        match configured.store_grace {
            Some(grace) if age > grace => Err(ApiError::Store(format!(
                "it has not answered within {grace:?}, so this server cannot tell which keys have been revoked"
            ))),
            _ => Ok(()),
        }
    }

    fn stored(&self) -> RwLockReadGuard<'_, Roll> {
        self.stored.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Configured {
    fn new(GatewaySettings { tenants, access, admin_token, instance, store, limits, .. }: &GatewaySettings) -> Self {
        let mut roll = Roll::default();
        for tenant in tenants {
            for digest in tenant.keys.iter().filter_map(|entry| KeyDigest::of_entry(entry)) {
                let (id, tenant) = (digest.config_id(&format!("{admin_token} {}", tenant.name)), tenant.name.clone());
                roll.keys.insert(digest, Key { id, tenant, digest, expires_at: None, is_revoked: false });
            }
            roll.tenants.insert(tenant.name.clone(), Some(Arc::new(tenant.clone())));
        }
        let store_grace = store.is_some().then_some(limits.store_grace);
        Self { roll, access: *access, admin: KeyDigest::of(admin_token), instance: *instance, store_grace }
    }

    fn is_open(&self, stored: &Roll) -> bool {
        match self.access {
            Access::Open => true,
            Access::OpenUntilFirstTenant => stored.tenants.is_empty(),
            Access::KeysOnly => false,
        }
    }
}

impl Roll {
    fn key(&self, digest: KeyDigest, now: Timestamp) -> Option<&Key> {
        self.keys.get(&digest).filter(|key| key.expires_at.is_none_or(|expiry| now < expiry))
    }
}

impl fmt::Display for CacheScope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{}", self.instance, self.edition)
    }
}

/// If both have the name, the file's terms count.
fn find_tenant(configured: &Configured, stored: &Roll, name: &str) -> Option<Arc<Tenant>> {
    configured.roll.tenants.get(name).or_else(|| stored.tenants.get(name))?.clone()
}

pub fn bearer(headers: &HeaderMap) -> Option<KeyDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| KeyDigest::of(key.trim()))
}
