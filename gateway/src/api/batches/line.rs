//! Answers one line of a batch, as its endpoint would answer a request that is not streamed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use futures_util::FutureExt;
use hyper::StatusCode;

use super::input::{self, Line};
use crate::api::body::RequestBody;
use crate::api::dialect::ParserFn;
use crate::api::fields::Fields;
use crate::api::openai::{DIALECT, completions, embeddings, responses};
use crate::api::prepare::{self, Parser};
use crate::api::reply::{PendingReply, ReplyFormat};
use crate::api::{ApiState, Exchange};
use crate::engine::{AdmittedRequest, ModelInstance};
use crate::error::{ApiError, Limit};
use crate::tenants::{Caller, TenantResources};
use crate::transport::Response;

const EMBEDDINGS: &str = "/v1/embeddings";
pub const ENDPOINTS: [(&str, ParserFn); 4] = [
    ("/v1/chat/completions", completions::chat::parse),
    ("/v1/completions", completions::text::parse),
    ("/v1/responses", responses::parser::parse),
    (EMBEDDINGS, embeddings::parser::parse),
];
/// A budget that has no room for longer than this is spent.
const BUDGET_WAIT_MAX: Duration = Duration::from_mins(1);

/// What the lines of one batch share.
pub struct LineReader {
    pub state: Arc<ApiState>,
    pub input: Arc<File>,
    pub endpoint: String,
    /// Apart from the tenant's own, or its other requests would queue behind the lines.
    pub resources: Arc<TenantResources>,
    pub line_size_max: ByteSize,
}

/// A line that is in a journal. It is billed only through [`AdmittedRequest::bill`].
pub struct Admitted {
    pub request: AdmittedRequest,
    pub exchange: Exchange,
    format: ReplyFormat,
}

/// Something that is known about a line.
pub struct Labelled<T> {
    pub custom_id: Option<String>,
    pub outcome: Result<T, ApiError>,
}

impl LineReader {
    /// Gives the line's `body`. The outer error is the disk's.
    pub async fn read(&self, line: &Line) -> Result<Labelled<Vec<u8>>, ApiError> {
        let length = line.bytes.end - line.bytes.start;
        if length > self.line_size_max.0 {
            return Ok(Labelled { custom_id: None, outcome: Err(ApiError::BodyTooLarge(self.line_size_max)) });
        }
        let (input, endpoint, line) = (Arc::clone(&self.input), self.endpoint.clone(), line.clone());
        let read = move || {
            let mut text = vec![0; length as usize];
            input.read_exact_at(&mut text, line.bytes.start)?;
            let fields = Fields::of_body(&text);
            let custom_id = fields.as_ref().ok().and_then(|fields| input::custom_id(fields).ok());
            Ok(Labelled { custom_id, outcome: fields.and_then(|fields| body(&fields, &line, &endpoint)) })
        };
        self.state.files.run(read).await
    }

    pub async fn admit(&self, caller: &Caller, body: Vec<u8>) -> Result<Admitted, ApiError> {
        let known = ENDPOINTS.into_iter().find(|&(path, _)| path == self.endpoint);
        let (path, parse) = known.ok_or(ApiError::UnknownRoute)?;
        let parse = move |fields: &Fields<'_>, model: &ModelInstance| {
            ["stream", "background"].into_iter().try_for_each(|name| fields.unsupported(name, &["false"]))?;
            let (mut parsed, format) = parse(fields, model)?;
            parsed.base.is_low_priority = true;
            Ok((parsed, format))
        };
        let (exchange, parser) =
            (Exchange::detached(), Parser { parse, is_embedding: path == EMBEDDINGS, identity: None });
        let admission = prepare::admit(&self.state, caller, &self.resources, &exchange, RequestBody::of(body), parser);
        let (request, format) = AssertUnwindSafe(admission).catch_unwind().await.unwrap_or(Err(ApiError::Failed))?;
        Ok(Admitted { request, exchange, format })
    }
}

fn body(fields: &Fields<'_>, line: &Line, endpoint: &str) -> Result<Vec<u8>, ApiError> {
    input::custom_id(fields)?;
    if line.is_duplicate {
        return Err(fields.invalid("custom_id", "is that of an earlier line"));
    } else if !fields.require::<String>("method")?.eq_ignore_ascii_case("POST") {
        return Err(fields.invalid("method", "must be POST"));
    } else if fields.require::<String>("url")? != endpoint {
        return Err(fields.invalid("url", format!("must be the batch's endpoint, {endpoint}")));
    }
    Ok(fields.raw("body").ok_or_else(|| ApiError::missing("body"))?.get().into())
}

impl Admitted {
    /// Waits for the reply, whose body is then made as it is read. `None` if the line must be run again.
    pub async fn answer(&self, state: &ApiState) -> Option<Response> {
        let reply = PendingReply::new(self.request.clone(), self.format.clone());
        let response = AssertUnwindSafe(reply.respond(state, self.exchange.clone())).catch_unwind().await;
        let response = response.unwrap_or_else(|_| DIALECT.error_response(ApiError::Failed));
        Some(response).filter(|response| !is_for_now(response.status()))
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.request.mark_undelivered();
    }
}

/// Whether a line that gets this error should wait, and be tried again.
pub fn is_temporary(error: &ApiError) -> bool {
    match error {
        ApiError::Limited { limit: Limit::TokensAtOnce(..), .. } => false,
        ApiError::Limited { limit: Limit::Budget(_), wait, .. } => *wait <= BUDGET_WAIT_MAX,
        ApiError::Limited { .. } | ApiError::Suspended => true,
        _ => is_for_now(error.status_and_code().0),
    }
}

fn is_for_now(status: StatusCode) -> bool {
    matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT)
}
