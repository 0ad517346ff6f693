//! Idempotency keys. No text is kept for them, and neither is the key itself.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Expiry, OWNED, ReplyStore};
use crate::{Outcome, Owner, Result};

#[derive(Clone)]
pub struct IdempotencyKey {
    pub owner: Owner,
    /// It must differ between owners.
    pub digest: String,
}

/// The first request's JSON.
#[derive(Debug, PartialEq, Deserialize)]
pub struct KeyState {
    pub claim: String,
    pub start: Option<String>,
}

#[derive(Deserialize)]
struct Billed {
    outcome: Outcome,
    tokens: u64,
}

impl ReplyStore {
    pub fn key(&self, key: &IdempotencyKey, now_ms: i64) -> Result<Option<KeyState>> {
        let sql = "SELECT claim, start FROM standfast.idempotency_keys
                   WHERE digest = ?1 AND expires_ms > CAST(?2 AS bigint)";
        Ok(self.rows(sql, &[Some(&key.digest), Some(&now_ms.to_string())])?.pop())
    }

    /// Returns the claim that has come first, or `None` if the owner has `keys_max` others.
    pub fn claim_key(
        &self,
        key: &IdempotencyKey,
        claim: &str,
        keys_max: u32,
        expiry: Expiry,
    ) -> Result<Option<KeyState>> {
        self.check_disk()?;
        let position = |end| format!("(SELECT {end}(position) FROM standfast.idempotency_keys WHERE {OWNED})");
        let (first, last) = (position("min"), position("max"));
        let sql = format!(
            "INSERT INTO standfast.idempotency_keys AS old
             SELECT ?3, ?1, CAST(?2 AS bigint), coalesce({last}, 0) + 1, CAST(?4 AS bigint), ?5, NULL
             WHERE coalesce({last} - {first} + 1, 0) < CAST(?6 AS bigint)
             ON CONFLICT (digest) DO UPDATE SET
                 position = excluded.position, expires_ms = excluded.expires_ms, claim = ?5, start = NULL
             WHERE old.expires_ms <= CAST(?7 AS bigint) RETURNING digest"
        );
        let [expires_ms, keys_max, now_ms] = [expiry.expires_ms, keys_max.into(), expiry.now_ms].map(|n| n.to_string());
        let rest = [&*key.digest, &expires_ms, claim, &keys_max, &now_ms].map(Some);
        self.owned::<IgnoredAny>(&sql, &key.owner, &rest)?;
        self.key(key, expiry.now_ms)
    }

    /// Returns the key with the start that has come first, unless it has been lost since its `claim`.
    pub fn start_key(&self, key: &IdempotencyKey, claim: &str, start: &str) -> Result<Option<KeyState>> {
        let sql = "UPDATE standfast.idempotency_keys SET start = coalesce(start, ?3)
                   WHERE digest = ?1 AND claim = ?2 RETURNING claim, start";
        Ok(self.rows(sql, &[&*key.digest, claim, start].map(Some))?.pop())
    }

    /// Frees a key under which nothing has started.
    pub fn release_key(&self, key: &IdempotencyKey, claim: &str) -> Result<()> {
        let sql = "DELETE FROM standfast.idempotency_keys
                   WHERE digest = ?1 AND claim = ?2 AND start IS NULL RETURNING digest";
        self.count(sql, &[&*key.digest, claim].map(Some)).map(drop)
    }

    /// The outcome and the tokens of a request's bill in a shared store.
    pub fn shared_bill(&self, id: &str) -> Result<Option<(Outcome, u64)>> {
        let super::Database::Shared(_) = self.database else { return Ok(None) };
        let sql = "SELECT outcome, prompt_tokens + completion_tokens AS tokens FROM standfast.requests WHERE id = ?1";
        Ok(self.rows(sql, &[Some(id)])?.pop().map(|Billed { outcome, tokens }| (outcome, tokens)))
    }
}
