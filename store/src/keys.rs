use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::audit::PendingChange;
use crate::database::format_time;
use crate::secret::new_secret;
use crate::{Caller, Error, KeyDigest, Result, Store, parse_fields, tenants};

const LABEL_BYTES_MAX: usize = 256;
/// The most unrevoked keys that one tenant may have.
const KEYS_MAX: i64 = 10_000;
const COLUMNS: &str = "id, tenant, label, created_at, expires_at, revoked_at";

pub struct Key {
    pub id: String,
    pub tenant: String,
    pub digest: KeyDigest,
    pub expires_at: Option<Timestamp>,
    pub is_revoked: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    label: Option<String>,
    /// RFC 3339, or seconds since 1970.
    expires_at: Option<Value>,
    /// Such as `30d`, or seconds.
    expires_in: Option<Value>,
}

impl Store {
    pub(crate) fn keys_since(&self, revision: i64) -> Result<Vec<Key>> {
        let sql = "SELECT id, tenant, digest, expires_at, revoked_at IS NOT NULL FROM keys WHERE revision > ?";
        let key = |row: &rusqlite::Row<'_>| {
            // A time that cannot be read has passed.
            let expires_at = row.get::<_, Option<String>>(3)?.map(|time| time.parse().unwrap_or(Timestamp::MIN));
            let (id, tenant, digest) = (row.get(0)?, row.get(1)?, KeyDigest(row.get(2)?));
            Ok(Key { id, tenant, digest, expires_at, is_revoked: row.get(4)? })
        };
        self.database.prepare_cached(sql)?.query_and_then([revision], key)?.collect()
    }

    pub(crate) fn list_keys(&self, tenant: Option<&str>, caller: &Caller<'_>) -> Result<Value> {
        tenant.map(|tenant| self.show_tenant(tenant, caller)).transpose()?;
        let condition = if tenant.is_some() { "tenant = ?" } else { "? IS NULL" };
        let sql = format!("SELECT {COLUMNS} FROM keys WHERE {condition} ORDER BY tenant, created_at");
        Ok(json!({"keys": self.objects(&sql, [tenant])?}))
    }

    pub(crate) fn issue_key(&mut self, tenant: &str, fields: Map<String, Value>, caller: &Caller<'_>) -> Result<Value> {
        let request: NewKey = parse_fields(fields)?;
        if request.label.as_ref().is_some_and(|label| label.len() > LABEL_BYTES_MAX) {
            return Err(Error::invalid("label", format!("must have at most {LABEL_BYTES_MAX} bytes")));
        }
        let (expires_at, secret) = (request.expiry(Timestamp::now())?.map(format_time), new_secret()?);
        // A call that is repeated replaces its first key, which nobody has seen.
        let id = format!("key-{}", hex::encode(&KeyDigest::of(&caller.requester.call).0[..8]));
        self.change(caller.requester, "issue key", &id, |PendingChange { transaction, number, time, .. }| {
            if caller.configured(tenant).is_none() && tenants::find(transaction, tenant)?.is_none() {
                return Err(tenants::missing(tenant));
            }
            let sql = "SELECT count(*) FROM keys WHERE tenant = ? AND revoked_at IS NULL";
            if transaction.query_row(sql, [tenant], |row| row.get::<_, i64>(0))? >= KEYS_MAX {
                return Err(Error::Conflict(format!("the tenant has {KEYS_MAX} keys, which is the most; revoke some")));
            }
            transaction.execute(
                "INSERT OR REPLACE INTO keys VALUES (?, ?, ?, ?, ?, ?, NULL, ?)",
                (&id, tenant, KeyDigest::of(&secret).0, &request.label, time, &expires_at, number),
            )?;
            Ok(Some(json!({"tenant": tenant, "label": request.label, "expires_at": expires_at}).to_string()))
        })?;
        let mut key = self.show_key(&id)?;
        key["key"] = secret.into();
        Ok(key)
    }

    pub(crate) fn revoke_key(&mut self, owner: Option<String>, id: &str, caller: &Caller<'_>) -> Result<Value> {
        let tenant = self.show_key(id)?["tenant"].take();
        if owner.is_some_and(|owner| tenant != owner) {
            return Err(Error::Missing("such key of that tenant".into()));
        }
        self.change(caller.requester, "revoke key", id, |revision| {
            revision.revoke("id", id).map(|()| Some(json!({"tenant": tenant}).to_string()))
        })?;
        self.show_key(id)
    }

    /// The error does not quote `id`, which may be a secret that was given by mistake.
    fn show_key(&self, id: &str) -> Result<Value> {
        let found = self.objects(&format!("SELECT {COLUMNS} FROM keys WHERE id = ?"), [id])?.pop();
        found.ok_or_else(|| Error::Missing("issued key with that id".into()))
    }
}

impl PendingChange<'_> {
    /// The name loses its keys, and all that was stored for it.
    pub(crate) fn disown(&self, tenant: &str) -> Result<()> {
        let owner = crate::Owner { tenant: tenant.into(), since_ms: Timestamp::now().as_millisecond() };
        owner.write(self.transaction, self.number)?;
        self.revoke("tenant", tenant)
    }

    fn revoke(&self, column: &'static str, value: &str) -> Result<()> {
        let sql = format!("UPDATE keys SET revoked_at = ?, revision = ? WHERE {column} = ? AND revoked_at IS NULL");
        Ok(self.transaction.execute(&sql, (&self.time, self.number, value)).map(drop)?)
    }
}

impl NewKey {
    fn expiry(&self, now: Timestamp) -> Result<Option<Timestamp>> {
        let seconds = |value: &Value| Duration::try_from_secs_f64(value.as_f64()?).ok();
        let (field, form, time) = match (&self.expires_at, &self.expires_in) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => return Err(Error::invalid("expires_in", "cannot be given beside `expires_at`")),
            (Some(time), None) => {
                let counted = || Timestamp::UNIX_EPOCH.checked_add(seconds(time)?).ok();
                let time = time.as_str().map_or_else(counted, |time| time.parse().ok());
                ("expires_at", "must be a time to come, such as 2030-01-31T12:00:00Z, or seconds since 1970", time)
            }
            (None, Some(span)) => {
                let span = span.as_str().map_or_else(|| seconds(span), |span| humantime::parse_duration(span).ok());
                let time = span.and_then(|span| now.checked_add(span).ok());
                ("expires_in", "must be a span such as 30d, or seconds", time)
            }
        };
        time.filter(|&time| time > now).map(Some).ok_or_else(|| Error::invalid(field, form))
    }
}
