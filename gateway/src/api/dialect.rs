//! What a dialect of the API provides.
//!
//! A new dialect is a module like `openai`, with a [`Dialect`], a parser for each [`Route`], and writers. It is listed
//! in two places: its paths in `routes.rs`, and its replies in the `ReplyFormat` of `reply.rs`.

use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::header::{ALLOW, CONNECTION, HeaderName, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{HeaderMap, StatusCode};
use serde_json::Value;
use standfast_store::KeyDigest;

use super::body;
use super::call::Call;
use super::fields::Fields;
use super::reply::ReplyFormat;
use crate::engine::{ModelInstance, ModelRegistry, ParsedRequest};
use crate::error::{ApiError, Limit};
use crate::metrics::ErrorMarker;
use crate::tenants::Caller;
use crate::transport::Response;

/// Clients are told not to retry a request that would have to wait longer.
const RETRY_WAIT_MAX: Duration = Duration::from_mins(2);
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub struct Dialect {
    pub api_key: fn(&HeaderMap) -> Option<KeyDigest>,
    pub error_body: fn(&ApiError) -> Value,
}

/// The kinds of route. The handler authenticates, applies the limits, reads the body and finds the model.
#[derive(Clone, Copy)]
pub enum Route {
    /// A `GET`, whose function is also given the path.
    Get(fn(&ModelRegistry, &Caller, &str) -> Result<Value, ApiError>),
    /// A `POST` that the model's tokenizer answers, without an executor.
    Tokenizer(TokenizerFn),
    /// A `POST` for a model that generates text.
    Generate(ParserFn),
    /// A `POST` for an embedding model.
    Embed(ParserFn),
    /// Any method. Its function checks that, and reads the body if it wants one.
    Resource(ResourceFn),
}

pub type ResourceFn = fn(Call) -> BoxFuture<'static, Result<Response, ApiError>>;
pub type TokenizerFn = fn(&Fields<'_>, &ModelInstance) -> Result<Value, ApiError>;
pub type ParserFn = fn(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError>;

impl Dialect {
    /// The status and the headers are the same in every dialect.
    pub fn error_response(&self, error: ApiError) -> Response {
        let mut response = body::json(&(self.error_body)(&error));
        let (status, code) = error.status_and_code();
        *response.status_mut() = status;
        response.extensions_mut().insert(ErrorMarker { code, tenant: None });
        let (name, value) = match error {
            ApiError::Limited { limit, wait, mut headers } => {
                headers.push((RETRY_AFTER.to_string(), wait.as_secs_f64().ceil().to_string()));
                // OpenAI's clients would otherwise wait and try again, in vain.
                if matches!(limit, Limit::TokensAtOnce(..)) || wait > RETRY_WAIT_MAX {
                    headers.push((SHOULD_RETRY.to_string(), "false".into()));
                }
                body::add_headers(&mut response, &headers);
                return response;
            }
            ApiError::KeyReused | ApiError::Unrepeatable(_) => (SHOULD_RETRY, "false"),
            ApiError::Unauthorized => (WWW_AUTHENTICATE, "Bearer"),
            ApiError::WrongMethod(method) => (ALLOW, method),
            ApiError::BodyTimeout(_) | ApiError::BodyTooLarge(_) => (CONNECTION, "close"),
            _ if status == StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
