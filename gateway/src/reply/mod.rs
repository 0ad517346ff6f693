//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod completion;
mod embeddings;
mod logprobs;
mod parcels;
mod response;
mod wire;

use std::fmt::Write;
use std::sync::Arc;

use futures_util::{StreamExt, future, stream};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use standfast_store::Outcome;

use self::completion::Completion;
use self::response::ResponseWriter;
use crate::admission::Admitted;
use crate::body::{self, Response};
use crate::choice::Piece;
use crate::conversation::Exchange;
use crate::encoders;
use crate::error::ApiError;
use crate::generation::{Generation, Usage};
use crate::observe::{Continued, REQUEST_ID};
use crate::request::Api;
use crate::state::Gateway;
use crate::tracker::Tracker;

/// A whole reply with more tokens' log-probabilities than this takes long enough to encode that it would delay streams.
const LARGE_REPLY_SCORES: usize = 500;

/// Where a stream stands, so that another gateway can go on without making its events again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The pieces whose events have been made.
    sent: usize,
    /// The pieces up to the last place where nothing was held back or remembered, and the text offset there.
    clear: usize,
    clear_text_offset: usize,
    /// What a failure is billed for.
    pub sent_tokens: Option<u32>,
}

/// One API's form of a reply.
trait Writer: Send {
    fn open(&mut self, events: &mut Events);
    fn take(&mut self, piece: Piece, events: &mut Events);
    fn close(&mut self, usage: Usage, events: &mut Events);
    fn fail(&mut self, error: &ApiError, events: &mut Events);
    /// Instead of events.
    fn whole(self: Box<Self>, usage: Usage) -> Response;
}

/// Server-sent events.
struct Events {
    text: String,
    /// They are not wanted: the reply is no stream, or an earlier gateway has sent them.
    is_muted: bool,
}

struct Reply {
    generation: Generation,
    writer: Box<dyn Writer>,
    pieces: usize,
    cursor: Cursor,
}

pub async fn respond(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let admission = Arc::clone(&admitted.admission);
    let response = match admission.form.api {
        _ if admission.form.is_for_front => Ok(parcels::respond(gateway, admitted, exchange)),
        Api::Embeddings => embeddings::respond(gateway, admitted, exchange).await,
        Api::Chat | Api::Text | Api::Responses => generate(gateway, admitted, exchange).await,
    };
    let mut response = response.unwrap_or_else(ApiError::into_response);
    body::add_headers(&mut response, &admission.headers);
    body::add_headers(&mut response, &[(REQUEST_ID, &admission.id)]);
    Ok(response)
}

async fn generate(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let mut generation = Generation::new(Tracker::new(Arc::clone(&gateway), &admitted), &admitted);
    let Admitted { admission, model, cursor, .. } = admitted;
    if cursor.is_none() {
        generation.tracker.start().await?;
    }
    let mut writer: Box<dyn Writer> = if admission.form.api == Api::Responses {
        Box::new(ResponseWriter::new(Arc::clone(&admission), model))
    } else {
        let completion = Completion::new(Arc::clone(&admission), model, cursor.is_none());
        Box::new(completion.inspect_err(|_| generation.tracker.settle(Outcome::Failed))?)
    };
    let mut opening = Events::muted_if(!admission.form.stream || cursor.is_some());
    writer.open(&mut opening);
    let (is_continued, cursor) = (cursor.is_some(), cursor.unwrap_or_default());
    generation.skip(cursor.clear, cursor.clear_text_offset);
    let reply = Reply { generation, writer, pieces: cursor.clear, cursor };
    if !admission.form.stream {
        return reply.whole(gateway, &admission.tenant, &exchange).await;
    }
    let mut response = reply.streamed(opening.text, exchange);
    if is_continued {
        response.extensions_mut().insert(Continued);
    }
    Ok(response)
}

impl Reply {
    async fn whole(mut self, gateway: Arc<Gateway>, tenant: &str, exchange: &Exchange) -> Result<Response, ApiError> {
        let mut scores = 0;
        while !self.generation.is_over() {
            let piece = self.generation.next().await?;
            scores += usize::from(piece.score.is_some());
            self.writer.take(piece, &mut Events::muted_if(true));
        }
        let (writer, usage) = (self.writer, self.generation.usage());
        let encode = move || Ok(writer.whole(usage));
        if scores > LARGE_REPLY_SCORES {
            encoders::run(gateway, tenant, exchange.task(), encode).await
        } else {
            encode()
        }
    }

    fn streamed(self, opening: String, exchange: Exchange) -> Response {
        let opening = stream::once(future::ready((opening, Some(self.cursor))));
        let rest = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            let (events, is_over) = reply.next_events().await;
            let reply = (!is_over).then_some(reply);
            Some(((events, reply.as_ref().map(|reply| reply.cursor)), reply))
        });
        body::events(opening.chain(rest).map(move |(events, cursor)| {
            exchange.note_streamed(cursor);
            events
        }))
    }

    /// Also says whether they are the last.
    async fn next_events(&mut self) -> (String, bool) {
        let mut events = Events::muted_if(false);
        while events.text.is_empty() {
            let piece = match self.generation.next().await {
                Ok(piece) => piece,
                Err(error) => {
                    events.is_muted = false;
                    self.generation.tracker.note_failure(&error);
                    self.writer.fail(&error, &mut events);
                    return (events.text, true);
                }
            };
            self.pieces += 1;
            events.is_muted = self.pieces <= self.cursor.sent;
            self.writer.take(piece, &mut events);
            if self.generation.is_over() {
                self.writer.close(self.generation.usage(), &mut events);
                return (events.text, true);
            }
            self.cursor.sent = self.cursor.sent.max(self.pieces);
            self.cursor.sent_tokens = self.generation.tracker.sent_tokens();
            if let Some(text_offset) = self.generation.clear_text_offset() {
                (self.cursor.clear, self.cursor.clear_text_offset) = (self.pieces, text_offset);
            }
        }
        (events.text, false)
    }
}

impl Events {
    fn muted_if(is_muted: bool) -> Self {
        Self { text: String::new(), is_muted }
    }

    fn push(&mut self, name: Option<&str>, data: &impl Serialize) {
        if !self.is_muted {
            self.text.extend(name.into_iter().flat_map(|name| ["event: ", name, "\n"]));
            let _ = write!(self.text, "data: {}\n\n", serde_json::to_string(data).expect("replies are plain data"));
        }
    }
}

/// The id of a part of a reply. Any gateway makes the same one.
fn part_id(kind: &str, request_id: &str, place: [usize; 2]) -> String {
    format!("{kind}_{}", hex::encode(&Sha256::digest(format!("{request_id} {place:?}"))[..12]))
}
