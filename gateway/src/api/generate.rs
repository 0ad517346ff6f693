//! The steps of a `POST` that a model answers, from its body to its reply.

use std::sync::Arc;

use super::call::{Call, Post};
use super::fields::Fields;
use super::idempotency::{Retry, RetryHeaders};
use super::prepare::{self, Parser};
use super::reply::{PendingReply, ReplyFormat};
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;
use crate::tenants::TokenEstimate;
use crate::transport::Response;

/// The [`Retry`] is there if the request has an `Idempotency-Key`.
pub async fn read(call: Call) -> Result<(Post, Option<Retry>), ApiError> {
    let headers = RetryHeaders::of(&call.request)?;
    let post = call.read_body().await?;
    let Some(headers) = headers else { return Ok((post, None)) };
    let owner = post.caller.owner();
    let work = move |body: &[u8]| Ok(Retry::new(owner, headers, body));
    let (retry, body) = post.state.inspect_body(&post.resources, &post.exchange, post.body, work).await?;
    Ok((Post { body, ..post }, Some(retry)))
}

/// A tenant that is at a limit costs no tokenizing. A retry may be running or paid for, so fewer limits are certain.
pub fn check_limits(Post { state, caller, .. }: &Post, retry: Option<&Retry>) -> Result<(), ApiError> {
    match retry {
        Some(_) => state.tenants.billing.check_rate(&caller.tenant),
        None => state.tenants.billing.check(&caller.tenant, TokenEstimate::LEAST),
    }
}

pub async fn reply<P>(post: Post, retry: Option<Retry>, parse: P, is_embedding: bool) -> Result<Response, ApiError>
where
    P: FnOnce(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> + Send + 'static,
{
    let (state, exchange) = (Arc::clone(&post.state), post.exchange.clone());
    let parser = Parser { parse, is_embedding, identity: None };
    let (request, format) = match retry {
        Some(retry) => Box::pin(retry.admit(post, parser)).await?,
        None => {
            let Post { caller, resources, body, arriving: _arriving, .. } = post;
            prepare::admit(&state, &caller, &resources, &exchange, body, parser).await?
        }
    };
    let reply = PendingReply::new(request, format);
    exchange.admit(reply.clone());
    Ok(reply.respond(&state, exchange).await)
}
