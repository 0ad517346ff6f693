use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use sha2::{Digest, Sha256};
use standfast_control::GatewaySettings;

use crate::error::ApiError;

/// Secrets are compared by their digests, so the time that a comparison takes says nothing about them.
type KeyDigest = [u8; 32];

pub struct Keys {
    tenants: HashMap<KeyDigest, Arc<Caller>>,
    /// Who a request without a valid key is, on an open server.
    anyone: Option<Arc<Caller>>,
    admin: KeyDigest,
}

pub struct Caller {
    pub tenant: String,
    models: Option<HashSet<String>>,
}

impl Keys {
    pub fn new(settings: &GatewaySettings) -> Self {
        let mut tenants = HashMap::new();
        for tenant in &settings.tenants {
            let caller =
                Arc::new(Caller { tenant: tenant.name.clone(), models: tenant.models.clone().map(HashSet::from_iter) });
            tenants.extend(tenant.keys.iter().map(|key| (digest(key), Arc::clone(&caller))));
        }
        let anyone = settings.open.then(|| Arc::new(Caller { tenant: "default".into(), models: None }));
        Self { tenants, anyone, admin: digest(&settings.admin_token) }
    }

    pub fn caller(&self, headers: &HeaderMap) -> Result<Arc<Caller>, ApiError> {
        let tenant = bearer(headers).and_then(|key| self.tenants.get(&key));
        tenant.or(self.anyone.as_ref()).cloned().ok_or(ApiError::Unauthorized)
    }

    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        bearer(headers) == Some(self.admin)
    }
}

impl Caller {
    pub fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.contains(model))
    }
}

fn bearer(headers: &HeaderMap) -> Option<KeyDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| digest(key.trim()))
}

fn digest(key: &str) -> KeyDigest {
    Sha256::digest(key).into()
}
