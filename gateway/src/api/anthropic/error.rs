//! Anthropic's error body, which is also the error event of a stream.

use serde_json::{Value, json};

use crate::error::ApiError;

pub fn error_body(error: &ApiError) -> Value {
    let (status, code) = error.status_and_code();
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        504 => "timeout_error",
        400..500 => "invalid_request_error",
        _ => "api_error",
    };
    let message = match error {
        // Claude Code compacts its conversation when it reads these words.
        ApiError::ContextExceeded { .. } => format!("prompt is too long: {error}"),
        ApiError::Unauthorized => "send a valid key in the header `x-api-key` or as `Authorization: Bearer KEY`".into(),
        _ => error.to_string(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
}
