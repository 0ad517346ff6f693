//! What an operator can ask of the store: through a server's admin API, or directly while none runs.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use standfast_control::{Requester, Tenant};

use crate::{Result, Store, UsageQuery};

#[derive(Clone)]
pub enum Call {
    Tenants,
    Tenant(String),
    /// Fields that are left out get their defaults.
    PutTenant(String, Map<String, Value>),
    /// Fields that are left out keep their values.
    PatchTenant(String, Map<String, Value>),
    DeleteTenant(String),
    /// Of one tenant, or of all.
    Keys(Option<String>),
    IssueKey(String, Map<String, Value>),
    /// By its id, and if a tenant is given, only if it is that one's.
    RevokeKey(Option<String>, String),
    Usage(UsageQuery),
    Audit {
        after: i64,
    },
}

pub struct Caller<'a> {
    pub requester: &'a Requester,
    /// The configuration file's, which no call can change.
    pub configured: &'a [Tenant],
}

impl Store {
    pub fn answer(&mut self, call: Call, caller: &Caller<'_>) -> Result<Value> {
        self.answer_among(call, caller, &BTreeSet::new())
    }

    /// Beside other servers, which have the `models_elsewhere`.
    pub(crate) fn answer_among(
        &mut self,
        call: Call,
        caller: &Caller<'_>,
        models_elsewhere: &BTreeSet<String>,
    ) -> Result<Value> {
        if let Call::PutTenant(name, fields) | Call::PatchTenant(name, fields) = &call {
            self.check_models(name, fields, models_elsewhere)?;
        }
        match call {
            Call::Tenants => self.list_tenants(caller),
            Call::Tenant(name) => self.show_tenant(&name, caller),
            Call::PutTenant(name, fields) => self.write_tenant(&name, fields, false, caller),
            Call::PatchTenant(name, fields) => self.write_tenant(&name, fields, true, caller),
            Call::DeleteTenant(name) => self.delete_tenant(&name, caller),
            Call::Keys(tenant) => self.list_keys(tenant.as_deref(), caller),
            Call::IssueKey(tenant, fields) => self.issue_key(&tenant, fields, caller),
            Call::RevokeKey(owner, id) => self.revoke_key(owner, &id, caller),
            Call::Usage(query) => self.usage(&query),
            Call::Audit { after } => self.audit(after),
        }
    }
}

impl Call {
    /// Whether the shared store, if a server has one, must answer this call. The local database answers the others.
    pub fn needs_shared_store(&self) -> bool {
        !matches!(self, Self::Tenants | Self::Tenant(_) | Self::Keys(_) | Self::Audit { .. })
    }
}

impl Caller<'_> {
    pub(crate) fn configured(&self, name: &str) -> Option<&Tenant> {
        self.configured.iter().find(|tenant| tenant.name == name)
    }
}
