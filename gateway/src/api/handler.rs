//! Takes a tenant's request through authentication, the limits, and its route's function.

use std::sync::Arc;
use std::time::Duration;

use super::body;
use super::call::{Call, Post};
use super::dialect::{ParserFn, Route, TokenizerFn};
use super::fields::Fields;
use super::prepare::find_model;
use super::routes::{self, DEFAULT_DIALECT};
use super::{ApiState, Exchange, generate, require_method};
use crate::error::{ApiError, Limit};
use crate::metrics::ErrorMarker;
use crate::tenants::{Caller, Credentials, TokenEstimate, tenant_id};
use crate::transport::{Request, Response};

/// For the public port.
pub async fn handle(state: &Arc<ApiState>, request: Request) -> Response {
    let key = routes::api_key(request.uri().path(), request.headers());
    dispatch(state, Credentials::Key(key), request).await
}

/// For the console, whose admin token has been checked.
pub async fn handle_console(state: &Arc<ApiState>, request: Request) -> Response {
    dispatch(state, Credentials::Console, request).await
}

async fn dispatch(state: &Arc<ApiState>, credentials: Credentials, request: Request) -> Response {
    let caller = state.tenants.auth.authenticate(credentials);
    if let Ok(caller) = &caller {
        Exchange::of(&request).note_caller(tenant_id(&caller.tenant.name));
    }
    let Some((dialect, route)) = routes::find(request.uri().path()) else {
        return DEFAULT_DIALECT.error_response(ApiError::UnknownRoute);
    };
    if let Route::Get(answer) = route {
        let caller = require_method(&request, "GET").and(caller);
        let answer = caller.and_then(|caller| answer(&state.engine.models, &caller, request.uri().path()));
        return answer.map_or_else(|error| dialect.error_response(error), |answer| body::json(&answer));
    }
    let caller = match caller {
        Ok(caller) => caller,
        Err(error) => return dialect.error_response(error),
    };
    let tenant = Arc::clone(&caller.tenant);
    let response = answer(state, caller, credentials, route, request).await;
    let mut response = response.unwrap_or_else(|error| dialect.error_response(error));
    if let Some(marker) = response.extensions_mut().get_mut::<ErrorMarker>() {
        marker.attribute(&tenant.name, &state.engine.tenant_labels);
    }
    response
}

async fn answer(
    state: &Arc<ApiState>,
    caller: Caller,
    credentials: Credentials,
    route: Route,
    request: Request,
) -> Result<Response, ApiError> {
    if !matches!(route, Route::Resource(_)) {
        require_method(&request, "POST")?;
    }
    let call = Call::new(state, caller, credentials, request)?;
    match route {
        Route::Get(_) => unreachable!("it has been answered"),
        Route::Resource(answer) => answer(call).await,
        Route::Tokenizer(answer) => answer_from_tokenizer(call, answer).await,
        Route::Generate(parse) => generate(call, parse, false).await,
        Route::Embed(parse) => generate(call, parse, true).await,
    }
}

async fn generate(call: Call, parse: ParserFn, is_embedding: bool) -> Result<Response, ApiError> {
    let (post, retry) = generate::read(call).await?;
    generate::check_limits(&post, retry.as_ref())?;
    generate::reply(post, retry, parse, is_embedding).await
}

/// Such a request counts as one in its tenant's limits, but uses none of its tokens.
async fn answer_from_tokenizer(call: Call, answer: TokenizerFn) -> Result<Response, ApiError> {
    let _tokenizing = call.resources.hold_tokenizing(call.expected_bytes())?;
    let Post { state, caller, resources, exchange, body, arriving: _arriving } = call.read_body().await?;
    let _preparing = state.engine.preparing.begin();
    let (billing, estimate) = (&state.tenants.billing, TokenEstimate::NONE);
    billing.check(&caller.tenant, estimate)?;
    if let Some(limit) = caller.tenant.max_concurrent.filter(|limit| resources.tokenizing.get() >= limit.get() as usize)
    {
        let (limit, wait) = (Limit::Concurrency(limit.get()), Duration::from_secs(1));
        return Err(ApiError::Limited { limit, wait, headers: Vec::new() });
    }
    exchange.hold_until_sent(resources.tokenizing.hold(1));
    let headers = billing.take(&caller.tenant, estimate);
    let (engine, tenant) = (Arc::clone(&state.engine), Arc::clone(&resources));
    let work = move |body: &[u8]| {
        // Unread replies may have piled up while it waited.
        tenant.check_unsent()?;
        let fields = Fields::of_body(body)?;
        Ok(body::json(&answer(&fields, &*find_model(&engine, &caller, &fields)?)?))
    };
    let mut response = state.process_body(&resources, &exchange, body, work).await?;
    body::add_headers(&mut response, &headers);
    Ok(response)
}
