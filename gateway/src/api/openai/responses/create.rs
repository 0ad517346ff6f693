//! `POST /v1/responses`.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};
use standfast_store::Part;

use super::conversation::{self, Resolver};
use super::parser::{self, ID_PREFIX};
use super::storage::Storage;
use super::{ResponseFormat, background, follow, routes};
use crate::api::body::{self, REQUEST_ID};
use crate::api::call::{Call, Post};
use crate::api::fields::Fields;
use crate::api::idempotency::Retry;
use crate::api::openai::Format;
use crate::api::reply::ReplyFormat;
use crate::api::{generate, require_method};
use crate::engine::{Identity, ModelInstance};
use crate::error::ApiError;
use crate::transport::Response;

/// What must be known of a body before it can be parsed.
#[derive(Clone, Copy)]
struct CreateOptions {
    store: Option<bool>,
    is_background: bool,
    is_streamed: bool,
    has_references: bool,
}

pub fn create(call: Call) -> BoxFuture<'static, Result<Response, ApiError>> {
    Box::pin(async {
        require_method(&call.request, "POST")?;
        let (post, retry) = generate::read(call).await?;
        let (options, body) =
            post.state.inspect_body(&post.resources, &post.exchange, post.body, CreateOptions::of).await?;
        let post = Post { body, ..post };
        let is_stored = options.store != Some(false) && post.caller.may_store(&post.state.control.limits());
        match options.is_background {
            false => in_foreground(post, retry, options, is_stored).await,
            true if is_stored => in_background(post, retry, options).await,
            true => Err(ApiError::invalid("background", "needs a stored response, and storing is off")),
        }
    })
}

async fn in_foreground(
    mut post: Post,
    retry: Option<Retry>,
    options: CreateOptions,
    is_stored: bool,
) -> Result<Response, ApiError> {
    generate::check_limits(&post, retry.as_ref())?;
    if options.has_references {
        resolve(&mut post).await?;
    }
    if is_stored || options.has_references {
        post.exchange.hold_until_sent(post.resources.hold_kept(post.body.bytes.len())?);
    }
    let (owner, is_required) = (is_stored.then(|| post.caller.owner()), options.store == Some(true));
    let parse = move |fields: &Fields<'_>, model: &ModelInstance| {
        let (request, echoed) = parser::parse_resolved(fields, model)?;
        let storage = owner.map(|owner| Storage { owner, input: conversation::items(fields), is_required });
        Ok((request, ReplyFormat::from(Format::Responses(Arc::new(ResponseFormat { echoed, storage })))))
    };
    generate::reply(post, retry, parse, false).await
}

/// It is not admitted with its connection, so a gateway that takes over comes here again, and finds the response.
async fn in_background(post: Post, retry: Option<Retry>, options: CreateOptions) -> Result<Response, ApiError> {
    let (state, exchange, owner) = (Arc::clone(&post.state), post.exchange.clone(), post.caller.owner());
    let claimed = match &retry {
        Some(retry) => Some(retry.claim(&state, &post.caller).await?),
        None => None,
    };
    let identity = claimed.as_ref().map_or_else(|| identity_of(&post), |claimed| claimed.identity);
    let (id, mut headers) = (identity.id(ID_PREFIX), Vec::new());
    let stored = match routes::find(&state, &owner, &id, Part::None).await {
        Err(ApiError::NotFound(_)) if exchange.resumed_at().is_none() => {
            headers = match (start(post, identity, options).await, retry.as_ref().zip(claimed)) {
                (Err(error), Some((retry, claimed))) => return Err(retry.release(&state, claimed, error).await),
                (started, _) => started?,
            };
            routes::find(&state, &owner, &id, Part::None).await?
        }
        found => found?,
    };
    headers.push((REQUEST_ID.into(), id.clone()));
    let mut response = match options.is_streamed {
        true => follow::respond(
            state,
            exchange,
            (owner, id),
            retry.as_ref().map_or(0, |retry| retry.first_event),
            retry.is_some(),
        ),
        false => body::json_bytes(stored.response.into()),
    };
    body::add_headers(&mut response, &headers);
    Ok(response)
}

/// Returns the headers that say what is left of the tenant's limits.
async fn start(mut post: Post, identity: Identity, options: CreateOptions) -> Result<Vec<(String, String)>, ApiError> {
    // The request may be running already, if a gateway has died before it could store it.
    post.state.tenants.billing.check_rate(&post.caller.tenant)?;
    if options.has_references {
        resolve(&mut post).await?;
    }
    let _kept = post.resources.hold_kept(post.body.bytes.len())?;
    background::start(post, identity).await
}

async fn resolve(post: &mut Post) -> Result<(), ApiError> {
    let (body, bytes_max) =
        (std::mem::take(&mut post.body.bytes), post.state.control.limits().max_body_size.0 as usize);
    let owner = post.caller.owner();
    let resolved =
        post.state.engine.replies.run(&owner, move |store, owner, expiry| {
            Resolver::new(store, owner, expiry.now_ms, bytes_max).resolve(&body)
        });
    post.body.bytes = resolved.await?.into();
    Ok(())
}

/// Every gateway that serves this request on this connection makes the same number and seed.
fn identity_of(Post { state, exchange, .. }: &Post) -> Identity {
    let settings = state.control.settings.load();
    let digest = Sha256::digest(format!("{} {} {:?}", settings.admin_token, settings.server_id, exchange.serial()));
    let [number, seed] = bytemuck::pod_read_unaligned::<[u128; 2]>(&digest);
    Identity { number, seed: seed as u64, ..Identity::fresh() }
}

impl CreateOptions {
    fn of(body: &[u8]) -> Result<Self, ApiError> {
        let fields = Fields::of_body(body)?;
        Ok(Self {
            store: fields.get("store")?,
            is_background: fields.flag("background")?,
            is_streamed: fields.flag("stream")?,
            has_references: conversation::has_references(&fields),
        })
    }
}
