//! `Idempotency-Key`: a retry gets the same reply and the same bill.
//!
//! The retry brings the body, and the reply follows from that. So the store has no text, only a digest of the body and
//! what the first attempt has drawn or found. The key, which is not stored, is the secret of all digests.

use std::sync::Arc;

use aws_lc_rs::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use standfast_store::{IdempotencyKey, KeyState, Owner};

use super::ApiState;
use super::call::Post;
use super::fields::Fields;
use super::prepare::{self, Parser};
use crate::engine::{AdmittedRequest, Conditions, Identity, ModelInstance, ParsedRequest, RequestTracker};
use crate::error::ApiError;
use crate::tenants::{Caller, TokenEstimate};
use crate::transport::Request;

const KEY_HEADER: &str = "Idempotency-Key";
const LAST_EVENT_HEADER: &str = "Last-Event-ID";
const KEY_BYTES_MAX: usize = 255;

pub struct RetryHeaders {
    key: Vec<u8>,
    path: String,
    first_event: usize,
}

/// A request with a key. It may be the first attempt.
pub struct Retry {
    key: IdempotencyKey,
    secret: hmac::Tag,
    body_digest: String,
    pub first_event: usize,
}

/// A key as the store has it.
pub struct ClaimedKey {
    pub identity: Identity,
    state: KeyState,
    is_new: bool,
}

/// What the first attempt fixes when it comes.
#[derive(Serialize, Deserialize)]
struct Claim {
    body_digest: String,
    identity: Identity,
}

/// What the first attempt to leave the queue fixes, before any byte is sent.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Start {
    conditions: Conditions,
    cached_tokens: usize,
}

impl RetryHeaders {
    pub fn of(request: &Request) -> Result<Option<Self>, ApiError> {
        let Some(key) = request.headers().get("idempotency-key") else { return Ok(None) };
        if !(1..=KEY_BYTES_MAX).contains(&key.len()) {
            return Err(ApiError::invalid(KEY_HEADER, format!("must have from 1 to {KEY_BYTES_MAX} bytes")));
        }
        let last = request.headers().get(LAST_EVENT_HEADER).filter(|id| !id.is_empty());
        let first_event = first_event(LAST_EVENT_HEADER, last.map(|id| id.to_str().unwrap_or_default()))?;
        Ok(Some(Self { key: key.as_bytes().into(), path: request.uri().path().into(), first_event }))
    }
}

impl Retry {
    pub fn new(owner: Owner, RetryHeaders { key, path, first_event }: RetryHeaders, body: &[u8]) -> Self {
        let secret = digest(&key, &[to_json(&owner).as_bytes()]);
        let key = IdempotencyKey { owner, digest: hex::encode(digest(secret.as_ref(), &[b"key"])) };
        let body_digest = hex::encode(digest(secret.as_ref(), &[path.as_bytes(), b"\n", body]));
        Self { key, secret, body_digest, first_event }
    }

    /// Returns once the request has left the queue.
    pub async fn admit<P, F>(self, post: Post, parser: Parser<P>) -> Result<(AdmittedRequest, F), ApiError>
    where
        P: FnOnce(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, F), ApiError> + Send + 'static,
        F: Send + 'static,
    {
        let Post { state, caller, resources, exchange, body, arriving } = post;
        // The connection's log has the body until then.
        let _kept = resources.hold_kept(body.bytes.len())?;
        let claimed = self.claim(&state, &caller).await?;
        let earlier: Option<Start> = claimed.state.start.as_deref().map(from_json).transpose()?;

        let (preparing, parser) =
            (state.engine.preparing.begin(), Parser { identity: Some(claimed.identity), ..parser });
        let (mut prepared, format) = match prepare::prepare(&state, &caller, &resources, &exchange, body, parser).await
        {
            Ok(prepared) => prepared,
            Err(error) => return Err(self.release(&state, claimed, error).await),
        };
        let wanted = earlier.map(|earlier| earlier.conditions);
        let conditions = state.engine.fix_conditions(&mut prepared, self.secret.as_ref(), wanted)?;
        prepared.set_first_event(self.first_event);
        if earlier.is_some() && caller.tenant.tokens_per_month.is_some() {
            let id = prepared.id().to_owned();
            let bill = state.engine.replies.run(&self.key.owner, move |store, _, _| store.shared_bill(&id)).await?;
            bill.into_iter().for_each(|(outcome, tokens)| prepared.note_paid(outcome, tokens));
        }
        let mut request = state.engine.submit(&caller.tenant, &resources.pacer, prepared).await?;
        drop((preparing, arriving));

        let start = match earlier {
            Some(start) => start,
            None => {
                self.start(&state, claimed, &request, conditions).await.inspect_err(|_| request.mark_undelivered())?
            }
        };
        request.fix_cached_tokens(start.cached_tokens);
        Ok((request, format))
    }

    pub async fn claim(&self, state: &ApiState, caller: &Caller) -> Result<ClaimedKey, ApiError> {
        let (replies, key) = (&state.engine.replies, self.key.clone());
        // Before the lookup, or another attempt with this key could be admitted in between, and count against this one.
        let has_room = state.tenants.billing.check(&caller.tenant, TokenEstimate::LEAST);
        let known = replies.run(&self.key.owner, move |store, _, expiry| store.key(&key, expiry.now_ms)).await?;
        let own = to_json(&Claim { body_digest: self.body_digest.clone(), identity: Identity::fresh() });
        let found = match known {
            Some(known) => known,
            // The client would get the end of another reply.
            None if self.first_event > 0 => return Err(ApiError::Unrepeatable("its key is unknown or has expired")),
            None => {
                has_room?;
                let (key, own, keys_max) = (self.key.clone(), own.clone(), state.control.limits().max_idempotency_keys);
                let claim =
                    replies.run(&self.key.owner, move |store, _, expiry| store.claim_key(&key, &own, keys_max, expiry));
                claim.await?.ok_or(ApiError::Overloaded("this tenant has too many idempotency keys"))?
            }
        };
        match from_json(&found.claim)? {
            Claim { body_digest, .. } if body_digest != self.body_digest => Err(ApiError::KeyReused),
            Claim { identity, .. } => Ok(ClaimedKey { identity, is_new: found.claim == own, state: found }),
        }
    }

    /// A body that is refused as wrong does not use up its key. Returns the `error`.
    pub async fn release(&self, state: &ApiState, claimed: ClaimedKey, error: ApiError) -> ApiError {
        let is_wrong = error.status_and_code().0.is_client_error() && !matches!(error, ApiError::Limited { .. });
        if claimed.is_new && is_wrong {
            let (key, claim) = (self.key.clone(), claimed.state.claim);
            let _ = state.engine.replies.run(&self.key.owner, move |store, _, _| store.release_key(&key, &claim)).await;
        }
        error
    }

    /// Another attempt may start at the same time, even on another server. The store says which was first.
    async fn start(
        &self,
        state: &ApiState,
        claimed: ClaimedKey,
        request: &AdmittedRequest,
        conditions: Conditions,
    ) -> Result<Start, ApiError> {
        let mut tracker = RequestTracker::new(Arc::clone(&state.engine), request);
        tracker.start().await?;
        let own = Start { conditions, cached_tokens: tracker.cached_tokens() };
        let (key, claim, json) = (self.key.clone(), claimed.state.claim, to_json(&own));
        let found = state.engine.replies.run(&self.key.owner, move |store, _, _| store.start_key(&key, &claim, &json));
        let first = found.await?.and_then(|found| found.start).map_or(Ok(own), |start| from_json(&start))?;
        conditions.check(first.conditions).map(|()| first)
    }
}

/// The event after the `last` that a client has, which it has named in `param`.
pub fn first_event(param: &str, last: Option<&str>) -> Result<usize, ApiError> {
    let next = |last: &str| last.parse::<u32>().map(|last| last as usize + 1);
    last.map_or(Ok(0), next).map_err(|_| ApiError::invalid(param, "must be the number of an event"))
}

fn digest(secret: &[u8], parts: &[&[u8]]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, secret));
    parts.iter().for_each(|part| context.update(part));
    context.sign()
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data")
}

fn from_json<T: DeserializeOwned>(json: &str) -> Result<T, ApiError> {
    Ok(serde_json::from_str(json).map_err(standfast_store::Error::from)?)
}
