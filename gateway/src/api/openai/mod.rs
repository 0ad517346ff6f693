//! OpenAI's dialect of the API, with vLLM's extensions.

pub mod batches;
pub mod completions;
pub mod embeddings;
mod error;
pub mod files;
mod messages;
pub mod models;
mod params;
mod response_format;
pub mod responses;
pub mod tokenize;
mod tools;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::completions::CompletionFormat;
use self::error::error_body;
use self::responses::ResponseFormat;
use super::dialect::Dialect;
use super::reply::{ReplyContext, ReplyFormat};
use crate::error::ApiError;
use crate::tenants::{Pacer, bearer};
use crate::transport::Response;

pub const DIALECT: Dialect = Dialect { api_key: bearer, error_body };

/// The endpoints that generate text. They spell some shared fields differently.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Endpoint {
    Chat,
    Text,
    Responses,
}

/// Which writer a reply has, and what that must know of the request.
#[derive(Clone, Serialize, Deserialize)]
pub enum Format {
    Completion(CompletionFormat),
    Responses(#[serde(with = "responses::shared")] Arc<ResponseFormat>),
    Embeddings { base64: bool },
}

impl From<Format> for ReplyFormat {
    fn from(format: Format) -> Self {
        Self::OpenAi(format)
    }
}

pub async fn respond(format: Format, context: ReplyContext, pacer: Arc<Pacer>) -> Result<Response, ApiError> {
    match format {
        Format::Completion(format) => completions::respond(format, context, pacer).await,
        Format::Responses(format) => responses::respond(format, context, pacer).await,
        Format::Embeddings { base64 } => embeddings::writer::respond(base64, context, pacer).await,
    }
}
