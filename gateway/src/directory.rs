//! Who a key belongs to, and on what terms: the configuration file's tenants, and a copy of the store's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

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
}

struct Configured {
    roll: Roll,
    access: Access,
    admin: KeyDigest,
}

#[derive(Default)]
struct Roll {
    /// `None` for one that is deleted.
    tenants: HashMap<String, Option<Arc<Tenant>>>,
    editions: HashMap<String, i64>,
    keys: HashMap<KeyDigest, Key>,
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub key_id: String,
}

impl Directory {
    pub fn new(settings: &GatewaySettings) -> Self {
        let configured = ArcSwap::from_pointee(Configured::new(settings));
        Self { configured, stored: RwLock::default(), revision: Mutex::new(0) }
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
        Ok(has_changed)
    }

    pub fn tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        self.configured.load().roll.tenants.get(name).cloned().or_else(|| self.stored().tenants.get(name).cloned())?
    }

    /// It differs between two stored tenants that have had one name.
    pub fn edition(&self, name: &str) -> i64 {
        self.stored().editions.get(name).copied().unwrap_or(0)
    }

    pub fn caller(&self, headers: &HeaderMap) -> Result<Caller, ApiError> {
        let caller = match self.owner(headers, Timestamp::now()) {
            Some(caller) => caller,
            None if self.is_open() => {
                let tenant = self.tenant(DEFAULT_TENANT).unwrap_or_else(|| Arc::new(Tenant::named(DEFAULT_TENANT)));
                Caller { tenant, key_id: NO_KEY.into() }
            }
            None => return Err(ApiError::Unauthorized),
        };
        if caller.tenant.suspended { Err(ApiError::Suspended) } else { Ok(caller) }
    }

    /// Whether it would be served without a valid key.
    pub fn is_anonymous(&self, headers: &HeaderMap) -> bool {
        self.is_open() && self.owner(headers, Timestamp::now()).is_none()
    }

    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        bearer(headers) == Some(self.configured.load().admin)
    }

    fn owner(&self, headers: &HeaderMap, now: Timestamp) -> Option<Caller> {
        let digest = bearer(headers)?;
        let find = |roll: &Roll| {
            let key = roll.keys.get(&digest).filter(|key| key.expires_at.is_none_or(|expiry| now < expiry))?;
            Some((key.tenant.clone(), key.id.clone()))
        };
        let (tenant, key_id) = find(&self.configured.load().roll).or_else(|| find(&self.stored()))?;
        Some(Caller { tenant: self.tenant(&tenant)?, key_id })
    }

    fn is_open(&self) -> bool {
        match self.configured.load().access {
            Access::Open => true,
            Access::OpenUntilFirstTenant => self.stored().tenants.is_empty(),
            Access::KeysOnly => false,
        }
    }

    fn stored(&self) -> RwLockReadGuard<'_, Roll> {
        self.stored.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Configured {
    fn new(GatewaySettings { tenants, access, admin_token, .. }: &GatewaySettings) -> Self {
        let mut roll = Roll::default();
        for tenant in tenants {
            for digest in tenant.keys.iter().filter_map(|entry| KeyDigest::of_entry(entry)) {
                let (id, tenant) = (digest.config_id(&format!("{admin_token} {}", tenant.name)), tenant.name.clone());
                roll.keys.insert(digest, Key { id, tenant, digest, expires_at: None, is_revoked: false });
            }
            roll.tenants.insert(tenant.name.clone(), Some(Arc::new(tenant.clone())));
        }
        Self { roll, access: *access, admin: KeyDigest::of(admin_token) }
    }
}

impl Caller {
    pub fn console() -> Self {
        Self { tenant: Arc::new(Tenant::named(CONSOLE_TENANT)), key_id: CONSOLE_TENANT.into() }
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<KeyDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| KeyDigest::of(key.trim()))
}
