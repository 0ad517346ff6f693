use std::error::Error;
use std::iter;

use reqwest::StatusCode;
use serde_json::Value;

const MESSAGE_CHARACTERS_MAX: usize = 300;

/// Why a request did not complete.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}: {message}")]
pub struct Failure {
    pub cause: Cause,
    /// The server's own words if it had any, on one line and without the key.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Cause {
    #[error("HTTP {0}")]
    Status(u16),
    #[error("error event")]
    ErrorEvent,
    #[error("unfinished stream")]
    Unfinished,
    #[error("cannot connect")]
    Connect,
    #[error("transport error")]
    Transport,
    #[error("timeout")]
    Timeout,
    /// The run was given up before this request was due.
    #[error("not sent")]
    NotSent,
}

impl Failure {
    pub(crate) fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    pub(super) fn of_status(status: StatusCode, body: &str) -> Self {
        let body = if body.trim().is_empty() { status.canonical_reason().unwrap_or("no message") } else { body };
        Self::of_body(Cause::Status(status.as_u16()), body)
    }

    /// Looks for the message where OpenAI and its imitators put it.
    pub(super) fn of_body(cause: Cause, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
        Self::new(cause, places.into_iter().find_map(Value::as_str).unwrap_or(body))
    }

    pub(super) fn tidy(self, key: Option<&str>) -> Self {
        // Before the cut, which could leave half of the key.
        let message = key.map_or(self.message.clone(), |key| self.message.replace(key, "[key]"));
        let characters = message.split_whitespace().flat_map(|word| iter::once(' ').chain(word.chars())).skip(1);
        Self::new(self.cause, characters.take(MESSAGE_CHARACTERS_MAX).collect::<String>())
    }
}

impl From<reqwest::Error> for Failure {
    /// The innermost error says what happened. The outer ones name layers, and the URL.
    fn from(error: reqwest::Error) -> Self {
        let cause = if error.is_connect() { Cause::Connect } else { Cause::Transport };
        let error = error.without_url();
        let innermost = iter::successors(error.source(), |&inner| inner.source()).last();
        Self::new(cause, innermost.unwrap_or(&error).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_message_is_found_and_tidied() {
        for (body, message) in [
            (r#"{"error": {"message": "sk-1 is\n wrong"}}"#, "[key] is wrong"),
            (r#"{"error": "busy"}"#, "busy"),
            (r#"{"detail": "busy"}"#, "busy"),
            ("<h1>Down</h1>\r\n", "<h1>Down</h1>"),
            ("", "Bad Gateway"),
            (&"é".repeat(1000), &"é".repeat(MESSAGE_CHARACTERS_MAX)),
        ] {
            let failure = Failure::of_status(StatusCode::BAD_GATEWAY, body).tidy(Some("sk-1"));
            assert_eq!(failure.to_string(), format!("HTTP 502: {message}"));
        }
    }
}
