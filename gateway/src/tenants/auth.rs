//! Authentication: finds a key's tenant and its limits, among those of the configuration file and a cache of the store.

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
use standfast_control::{Access, CONSOLE_TENANT, DEFAULT_TENANT, GatewaySettings, Limits, Tenant};
use standfast_store::{Key, KeyDigest, Owner, Store};

use crate::error::ApiError;

/// The key id in the ledger for a request without a key.
const NO_KEY: &str = "(none)";

pub struct Authenticator {
    configured: ArcSwap<Configured>,
    /// It is changed in place, so that adding a tenant takes no longer when there are many.
    stored: RwLock<TenantCache>,
    /// The store's revision that the cache reflects. Its lock keeps older changes from being applied after newer ones.
    revision: Mutex<i64>,
    /// When the cache was last known to match a shared store, in milliseconds since 1970.
    confirmed_ms: AtomicI64,
}

struct Configured {
    cache: TenantCache,
    access: Access,
    admin: KeyDigest,
    server_id: u64,
    /// With a shared store, how long the cache is trusted while the store does not answer.
    store_grace: Option<Duration>,
}

#[derive(Default)]
struct TenantCache {
    /// The value is `None` for a deleted tenant.
    tenants: HashMap<String, Option<Arc<Tenant>>>,
    /// An edition tells apart two tenants that have had the same name.
    editions: HashMap<String, i64>,
    /// See [`Owner::since_ms`].
    owned_since_ms: HashMap<String, i64>,
    keys: HashMap<KeyDigest, Key>,
}

#[derive(Clone, Copy)]
pub enum Credentials {
    /// The API key that a request has brought, if any.
    Key(Option<KeyDigest>),
    /// The admin port has checked the admin token.
    Console,
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub key_id: String,
    /// Separates its cached prompts from those of other tenants with the same name: deleted ones, and those of other
    /// fronts on the same worker.
    pub cache_scope: CacheScope,
    owned_since_ms: i64,
}

#[derive(Clone, Copy)]
pub struct CacheScope {
    server_id: u64,
    edition: i64,
}

impl Authenticator {
    pub fn new(settings: &GatewaySettings) -> Self {
        let configured = ArcSwap::from_pointee(Configured::new(settings));
        Self { configured, stored: RwLock::default(), revision: Mutex::new(0), confirmed_ms: AtomicI64::new(0) }
    }

    pub fn configure(&self, settings: &GatewaySettings) {
        self.configured.store(Arc::new(Configured::new(settings)));
    }

    /// Applies the store's changes to the cache, and returns whether any tenant has changed.
    pub fn catch_up(&self, store: &Store) -> standfast_store::Result<bool> {
        let mut revision = self.revision.lock().unwrap_or_else(PoisonError::into_inner);
        let updates = store.updates_since(*revision)?;
        let (mut cache, has_changed) =
            (self.stored.write().unwrap_or_else(PoisonError::into_inner), !updates.tenants.is_empty());
        cache.tenants.extend(updates.tenants.into_iter().map(|(name, tenant)| (name, tenant.map(Arc::new))));
        cache.editions.extend(updates.revisions);
        cache.owned_since_ms.extend(updates.owners.into_iter().map(|owner| (owner.tenant, owner.since_ms)));
        for key in updates.keys {
            if key.is_revoked {
                cache.keys.remove(&key.digest)
            } else {
                cache.keys.insert(key.digest, key)
            };
        }
        *revision = updates.revision;
        self.confirmed_ms.store(updates.confirmed_at.map_or(0, Timestamp::as_millisecond), Release);
        Ok(has_changed)
    }

    pub fn tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        find_tenant(&self.configured.load(), &self.stored(), name)
    }

    pub fn authenticate(&self, credentials: Credentials) -> Result<Caller, ApiError> {
        match credentials {
            Credentials::Key(key) => self.caller(key),
            Credentials::Console => Ok(self.console()),
        }
    }

    fn caller(&self, key: Option<KeyDigest>) -> Result<Caller, ApiError> {
        let (configured, stored, now) = (self.configured.load(), self.stored(), Timestamp::now());
        let issued = |digest| stored.key(digest, now).map(|key| (key, true));
        let key = key.and_then(|digest| {
            let (key, is_issued) =
                configured.cache.key(digest, now).map(|key| (key, false)).or_else(|| issued(digest))?;
            Some((find_tenant(&configured, &stored, &key.tenant)?, key.id.clone(), is_issued))
        });
        let (tenant, key_id, is_from_copy) = match key {
            Some(found) => found,
            None if configured.is_open(&stored) => match find_tenant(&configured, &stored, DEFAULT_TENANT) {
                Some(tenant) => (tenant, NO_KEY.into(), !configured.cache.tenants.contains_key(DEFAULT_TENANT)),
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
        let (cache_scope, owned_since_ms) =
            (CacheScope { server_id: configured.server_id, edition }, stored.owned_since_ms(&tenant.name));
        Ok(Caller { tenant, key_id, cache_scope, owned_since_ms })
    }

    /// The caller that has left some work behind, if it would still be served. It searches all keys.
    pub fn caller_again(&self, owner: &Owner, key_id: &str) -> Result<Caller, ApiError> {
        let find = |cache: &TenantCache| cache.keys.values().find(|key| key.id == key_id).map(|key| key.digest);
        let credentials = match key_id {
            CONSOLE_TENANT => Credentials::Console,
            NO_KEY => Credentials::Key(None),
            _ => Credentials::Key(find(&self.configured.load().cache).or_else(|| find(&self.stored()))),
        };
        let caller = self.authenticate(credentials)?;
        if caller.owner() == *owner && caller.key_id == key_id { Ok(caller) } else { Err(ApiError::Unauthorized) }
    }

    /// Whether the tenant has been removed since, so that what it has stored can be deleted.
    pub fn is_former(&self, owner: &Owner) -> bool {
        owner.since_ms < self.stored().owned_since_ms(&owner.tenant)
    }

    /// The names whose owner has changed after that time.
    pub fn owners_after(&self, time_ms: i64) -> Vec<Owner> {
        let stored = self.stored();
        let later = stored.owned_since_ms.iter().filter(|&(_, &since_ms)| since_ms > time_ms);
        later.map(|(tenant, &since_ms)| Owner { tenant: tenant.clone(), since_ms }).collect()
    }

    fn console(&self) -> Caller {
        let cache_scope = CacheScope { server_id: self.configured.load().server_id, edition: 0 };
        let (tenant, key_id) = (Arc::new(Tenant::named(CONSOLE_TENANT)), CONSOLE_TENANT.into());
        Caller { tenant, key_id, cache_scope, owned_since_ms: 0 }
    }

    /// Fails if there are issued keys, and they are being refused because the cache is stale.
    pub fn check_ready(&self) -> Result<(), ApiError> {
        if self.stored().keys.is_empty() { Ok(()) } else { self.check_age(&self.configured.load(), Timestamp::now()) }
    }

    /// Whether a request with this key would be served as one that has no valid key.
    pub fn is_anonymous(&self, key: Option<KeyDigest>) -> bool {
        let is_open = self.configured.load().is_open(&self.stored());
        is_open && !self.caller(key).is_ok_and(|caller| caller.key_id != NO_KEY)
    }

    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        bearer(headers) == Some(self.configured.load().admin)
    }

    /// Fails if the cache is stale. A time far in the future counts as stale too, or a clock that is set back would
    /// prolong the trust.
    fn check_age(&self, configured: &Configured, now: Timestamp) -> Result<(), ApiError> {
        let age = Duration::from_millis(now.as_millisecond().abs_diff(self.confirmed_ms.load(Acquire)));
        match configured.store_grace {
            Some(grace) if age > grace => Err(ApiError::Store(format!(
                "it has not answered within {grace:?}, so this server cannot tell which keys have been revoked"
            ))),
            _ => Ok(()),
        }
    }

    fn stored(&self) -> RwLockReadGuard<'_, TenantCache> {
        self.stored.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Configured {
    fn new(GatewaySettings { tenants, access, admin_token, server_id, store, limits, .. }: &GatewaySettings) -> Self {
        let mut cache = TenantCache::default();
        for tenant in tenants {
            for digest in tenant.keys.iter().filter_map(|entry| KeyDigest::of_entry(entry)) {
                let (id, tenant) = (digest.config_id(&format!("{admin_token} {}", tenant.name)), tenant.name.clone());
                cache.keys.insert(digest, Key { id, tenant, digest, expires_at: None, is_revoked: false });
            }
            cache.tenants.insert(tenant.name.clone(), Some(Arc::new(tenant.clone())));
        }
        let store_grace = store.is_some().then_some(limits.store_grace);
        Self { cache, access: *access, admin: KeyDigest::of(admin_token), server_id: *server_id, store_grace }
    }

    fn is_open(&self, stored: &TenantCache) -> bool {
        match self.access {
            Access::Open => true,
            Access::OpenUntilFirstTenant => stored.tenants.is_empty(),
            Access::KeysOnly => false,
        }
    }
}

impl Caller {
    pub fn owner(&self) -> Owner {
        Owner { tenant: self.tenant.name.clone(), since_ms: self.owned_since_ms }
    }

    /// Whether its text may be written to the disk.
    pub fn may_store(&self, limits: &Limits) -> bool {
        self.tenant.store && limits.max_stored_size.0 > 0
    }
}

impl TenantCache {
    fn owned_since_ms(&self, tenant: &str) -> i64 {
        self.owned_since_ms.get(tenant).copied().unwrap_or(0)
    }

    fn key(&self, digest: KeyDigest, now: Timestamp) -> Option<&Key> {
        self.keys.get(&digest).filter(|key| key.expires_at.is_none_or(|expiry| now < expiry))
    }
}

impl fmt::Display for CacheScope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{}", self.server_id, self.edition)
    }
}

/// If both have the name, the configuration file wins.
fn find_tenant(configured: &Configured, stored: &TenantCache, name: &str) -> Option<Arc<Tenant>> {
    configured.cache.tenants.get(name).or_else(|| stored.tenants.get(name))?.clone()
}

pub fn bearer(headers: &HeaderMap) -> Option<KeyDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| KeyDigest::of(key.trim()))
}
