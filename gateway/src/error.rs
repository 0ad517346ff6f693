use std::time::Duration;

use bytesize::ByteSize;
use hyper::StatusCode;
use hyper::header::{ALLOW, CONNECTION, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use serde_json::{Value, json};

use crate::body::{self, Response};

/// Enough to recognise a name or a value, without sending megabytes back.
const QUOTE_BYTES_MAX: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Malformed(String),
    #[error("`{param}`: {problem}")]
    Invalid { param: String, problem: String },
    #[error("this model's maximum context length is {context} tokens, but {demand}")]
    ContextExceeded { param: &'static str, context: usize, demand: String },
    #[error("send a valid key in the header `Authorization: Bearer KEY`")]
    Unauthorized,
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

    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Malformed(_) => (StatusCode::BAD_REQUEST, "invalid_json"),
            Self::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            Self::ContextExceeded { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::UnknownModel(_) => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_url"),
            Self::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTimeout(_) => (StatusCode::REQUEST_TIMEOUT, "body_timeout"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed"),
            Self::Overloaded(_) => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::QueueTimeout(_) => (StatusCode::SERVICE_UNAVAILABLE, "queue_timeout"),
            Self::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
            Self::ModelFailed => (StatusCode::SERVICE_UNAVAILABLE, "model_unavailable"),
            Self::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Self::RequestTimeout(_) => (StatusCode::GATEWAY_TIMEOUT, "request_timeout"),
        }
    }

    /// OpenAI's error body, which is also the error event of a stream.
    pub fn to_json(&self) -> Value {
        let (status, code) = self.status_and_code();
        let param = match self {
            Self::Invalid { param, .. } => Some(param.as_str()),
            Self::ContextExceeded { param, .. } => Some(*param),
            Self::UnknownModel(_) => Some("model"),
            _ => None,
        };
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.to_string(), "type": kind, "param": param, "code": code}})
    }

    pub fn into_response(self) -> Response {
        let mut response = body::json(&self.to_json());
        *response.status_mut() = self.status_and_code().0;
        let (name, value) = match self {
            Self::Unauthorized => (WWW_AUTHENTICATE, "Bearer"),
            Self::WrongMethod(method) => (ALLOW, method),
            Self::BodyTimeout(_) | Self::BodyTooLarge(_) => (CONNECTION, "close"),
            _ if response.status() == StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<standfast_journal::Damaged> for ApiError {
    fn from(_: standfast_journal::Damaged) -> Self {
        Self::Failed
    }
}

fn shorten(text: &str) -> String {
    match text.split_at(text.floor_char_boundary(QUOTE_BYTES_MAX)) {
        (all, "") => all.into(),
        (start, _) => format!("{start}…"),
    }
}
