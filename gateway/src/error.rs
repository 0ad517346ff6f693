//! Every error that a client can get, and its HTTP status. Each dialect of the API gives it a body.

use std::time::Duration;

use bytesize::ByteSize;
use hyper::StatusCode;

/// Errors quote this much of a name or a value: enough to recognise it, without sending megabytes back.
const QUOTE_BYTES_MAX: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Malformed(String),
    #[error("`{param}`: {problem}")]
    Invalid { param: String, problem: String },
    #[error("this model's maximum context length is {context} tokens, but {detail}")]
    ContextExceeded { param: &'static str, context: usize, detail: String },
    #[error("send a valid key in the header `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("this tenant is suspended")]
    Suspended,
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("this `Idempotency-Key` has been used with another route or body")]
    KeyReused,
    #[error("the reply cannot be repeated, since {0}")]
    Unrepeatable(&'static str),
    #[error("{limit}")]
    Limited { limit: Limit, wait: Duration, headers: Vec<(String, String)> },
    #[error("cannot use the store: {0}")]
    Store(String),
    #[error("the keeper has gone, so the change may not be complete; try again shortly")]
    NoKeeper,
    #[error("the model `{0}` does not exist; see /v1/models")]
    UnknownModel(String),
    #[error("there is no such route")]
    UnknownRoute,
    #[error("this route takes {0} only")]
    WrongMethod(&'static str),
    #[error("the request body did not arrive within {0:?}")]
    BodyTimeout(Duration),
    #[error("the request body is larger than {0}")]
    BodyTooLarge(ByteSize),
    #[error("{0}")]
    UnsupportedMedia(&'static str),
    #[error("{0}; delete some first")]
    StorageFull(String),
    #[error("the model could not finish this request")]
    Failed,
    #[error("{0}; try again shortly")]
    Overloaded(&'static str),
    #[error("the request waited in the queue for {0:?}; try again shortly")]
    QueueTimeout(Duration),
    #[error("the server is starting; try again shortly")]
    Starting,
    #[error("the model cannot be served; its operator finds the cause in the server's status")]
    ModelFailed,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the request was not finished within {0:?}")]
    RequestTimeout(Duration),
}

/// The limit of a tenant that a request has hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("the limit of {0} requests a minute is reached")]
    Requests(u64),
    #[error("the limit of {0} tokens a minute is reached")]
    Tokens(u64),
    #[error("this request's prompt and `max_tokens` come to {0} tokens, and the limit is {1} a minute; ask for fewer")]
    TokensAtOnce(u64, u64),
    #[error("the limit of {0} requests at once is reached")]
    Concurrency(u32),
    #[error("the month's budget of {0} tokens has no room for this request")]
    Budget(u64),
}

impl ApiError {
    pub fn invalid(param: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { param: param.into(), problem: shorten(&problem.to_string()) }
    }

    pub fn missing(param: impl Into<String>) -> Self {
        Self::invalid(param, "is required")
    }

    pub fn unknown_model(id: &str) -> Self {
        Self::UnknownModel(shorten(id))
    }

    pub fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Malformed(_) => (StatusCode::BAD_REQUEST, "invalid_json"),
            Self::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            Self::ContextExceeded { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Suspended => (StatusCode::FORBIDDEN, "tenant_suspended"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::Conflict(_) => (StatusCode::CONFLICT, "refused"),
            Self::KeyReused => (StatusCode::CONFLICT, "idempotency_key_reused"),
            Self::Unrepeatable(_) => (StatusCode::CONFLICT, "reply_not_repeatable"),
            Self::Limited { limit: Limit::Budget(_), .. } => (StatusCode::TOO_MANY_REQUESTS, "insufficient_quota"),
            Self::Limited { .. } => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
            Self::NoKeeper => (StatusCode::SERVICE_UNAVAILABLE, "no_keeper"),
            Self::UnknownModel(_) => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_url"),
            Self::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTimeout(_) => (StatusCode::REQUEST_TIMEOUT, "body_timeout"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::UnsupportedMedia(_) => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type"),
            Self::StorageFull(_) => (StatusCode::BAD_REQUEST, "storage_full"),
            Self::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed"),
            Self::Overloaded(_) => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::QueueTimeout(_) => (StatusCode::SERVICE_UNAVAILABLE, "queue_timeout"),
            Self::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
            Self::ModelFailed => (StatusCode::SERVICE_UNAVAILABLE, "model_unavailable"),
            Self::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Self::RequestTimeout(_) => (StatusCode::GATEWAY_TIMEOUT, "request_timeout"),
        }
    }

    /// The request's field that is at fault.
    pub fn param(&self) -> Option<&str> {
        match self {
            Self::Invalid { param, .. } => Some(param),
            Self::ContextExceeded { param, .. } => Some(param),
            Self::UnknownModel(_) => Some("model"),
            _ => None,
        }
    }
}

impl From<standfast_journal::Damaged> for ApiError {
    fn from(_: standfast_journal::Damaged) -> Self {
        Self::Failed
    }
}

impl From<standfast_store::Error> for ApiError {
    fn from(error: standfast_store::Error) -> Self {
        match error {
            standfast_store::Error::Invalid { field, problem } => Self::invalid(shorten(&field), problem),
            standfast_store::Error::Missing(_) => Self::NotFound(shorten(&error.to_string())),
            standfast_store::Error::Conflict(reason) => Self::Conflict(reason),
            _ => Self::Store(error.to_string()),
        }
    }
}

fn shorten(text: &str) -> String {
    match text.split_at(text.floor_char_boundary(QUOTE_BYTES_MAX)) {
        (all, "") => all.into(),
        (start, _) => format!("{start}…"),
    }
}
