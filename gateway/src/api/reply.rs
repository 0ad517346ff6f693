//! The reply that an admitted request is owed. The transport saves it with the connection, so any gateway can send it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use super::body::{self, REQUEST_ID};
use super::chunked_json::{self, Position};
use super::{ApiState, Exchange, anthropic, node, openai};
use crate::engine::{AdmittedRequest, Engine, RequestInfo};
use crate::tenants::Pacer;
use crate::transport::{Response, ResumeState};

#[derive(Clone)]
pub struct PendingReply {
    request: AdmittedRequest,
    format: ReplyFormat,
    /// How far an earlier gateway has recorded the reply, if it has begun.
    cursor: Option<Cursor>,
}

/// Which dialect writes the reply, and what its writer must know of the request. It is cheap to clone.
#[derive(Clone, Serialize, Deserialize)]
pub enum ReplyFormat {
    OpenAi(openai::Format),
    Anthropic,
    /// Raw tokens, for a front.
    Node,
}

/// What a dialect's writer is given.
pub struct ReplyContext {
    pub engine: Arc<Engine>,
    pub request: AdmittedRequest,
    pub cursor: Option<Cursor>,
    pub exchange: Exchange,
}

/// Where a reply stands, so that another gateway can go on without sending anything twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The number of token outputs whose events have been made.
    pub sent: usize,
    /// The number of token outputs up to the last point at which the detokenizer held no state, and the text offset
    /// there. A successor begins to detokenize at that point.
    pub clear: usize,
    pub clear_text_offset: usize,
    /// What a failure is billed for.
    pub sent_tokens: Option<u32>,
    /// The number of events so far, if they have numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub events: Option<usize>,
    /// In place of `sent` and `clear`, for a long reply that is not streamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub json: Option<Position>,
}

impl PendingReply {
    pub fn new(request: AdmittedRequest, format: ReplyFormat) -> Self {
        Self { request, format, cursor: None }
    }

    /// Rebuilds a reply that an earlier gateway has saved.
    pub fn restore(
        engine: &Engine,
        (info, format): (RequestInfo, ReplyFormat),
        cursor: Option<Cursor>,
    ) -> io::Result<Self> {
        Ok(Self { request: engine.inherit(info, cursor.and_then(|cursor| cursor.sent_tokens))?, format, cursor })
    }

    pub async fn respond(self, state: &ApiState, exchange: Exchange) -> Response {
        let Self { request, format, cursor } = self;
        let info = Arc::clone(&request.info);
        let context = ReplyContext { engine: Arc::clone(&state.engine), request, cursor, exchange: exchange.clone() };
        let response = match format {
            ReplyFormat::OpenAi(format) => {
                let pacer = attach_tenant(state, &context);
                openai::respond(format, context, pacer).await.map_err(|error| openai::DIALECT.error_response(error))
            }
            ReplyFormat::Anthropic => {
                let pacer = attach_tenant(state, &context);
                anthropic::respond(context, pacer).await.map_err(|error| anthropic::DIALECT.error_response(error))
            }
            ReplyFormat::Node => Ok(node::respond(context)),
        };
        let mut response = match response {
            Err(_) if cursor.is_some_and(|cursor| cursor.json.is_some()) => chunked_json::abort(&exchange).await,
            Ok(response) | Err(response) => response,
        };
        body::add_headers(&mut response, &info.headers);
        body::add_headers(&mut response, &[(REQUEST_ID, &info.id)]);
        response
    }
}

/// Returns the tenant's pacer. A request that an earlier gateway has admitted begins to count against its tenant here.
fn attach_tenant(state: &ApiState, ReplyContext { request, exchange, .. }: &ReplyContext) -> Arc<Pacer> {
    let tenant = state.tenants.resources.of(&request.info.tenant);
    if !exchange.has_tenant() {
        state.engine.track_inherited_output(request);
        exchange.set_tenant(&tenant.connections, &tenant.unsent_bytes);
    }
    Arc::clone(&tenant.pacer)
}

impl ResumeState for PendingReply {
    type Saved = (RequestInfo, ReplyFormat);
    type Cursor = Cursor;

    fn save(&self) -> impl Serialize {
        (&*self.request.info, &self.format)
    }

    fn admitted_at(&self) -> Duration {
        self.request.info.arrival
    }

    fn fail(&mut self) {
        self.request.fail();
    }

    /// The status says whether a reply that is not streamed goes out.
    fn on_status(&self, status: StatusCode) {
        if status.is_server_error() {
            self.request.mark_undelivered();
        } else if status.is_success() && !self.request.info.options.stream {
            self.request.mark_delivered();
        }
    }

    /// No client gets the end of a reply before its bill is written.
    async fn before_end(&self) {
        self.request.bill().await;
    }
}
