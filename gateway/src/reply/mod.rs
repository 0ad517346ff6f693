//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod completion;
mod document;
mod embeddings;
mod logprobs;
mod parcels;
mod response;
mod whole_completion;
mod wire;

use std::fmt::Write;
use std::sync::Arc;

use futures_util::{StreamExt, future, stream};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use standfast_journal::Progress;
use standfast_store::Outcome;

use self::completion::Completion;
use self::document::Position;
use self::response::ResponseWriter;
use self::whole_completion::WholeCompletion;
use crate::admission::Admitted;
use crate::body::{self, Response};
use crate::choice::Piece;
use crate::conversation::Exchange;
use crate::error::ApiError;
use crate::generation::{Generation, Usage};
use crate::observe::{Continued, REQUEST_ID};
use crate::output_memory;
use crate::pacing::Slices;
use crate::request::Api;
use crate::state::Gateway;
use crate::tracker::Tracker;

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
    /// Instead of the others, for a long reply that is no stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    document: Option<Position>,
}

/// One API's events.
trait Writer: Send {
    fn open(&mut self, events: &mut Events);
    fn take(&mut self, piece: Piece, events: &mut Events);
    fn close(&mut self, usage: Usage, events: &mut Events);
    fn fail(&mut self, error: &ApiError, events: &mut Events);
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
    slices: Slices,
    pieces: usize,
    cursor: Cursor,
}

pub async fn respond(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let admission = Arc::clone(&admitted.admission);
    let is_document_begun = admitted.cursor.is_some_and(|cursor| cursor.document.is_some());
    let response = match admission.form.is_for_front {
        true => Ok(parcels::respond(gateway, admitted, exchange.clone())),
        false => respond_to_tenant(gateway, admitted, exchange.clone()).await,
    };
    if response.is_err() && is_document_begun {
        return document::abort(&exchange).await;
    }
    let mut response = response.unwrap_or_else(ApiError::into_response);
    body::add_headers(&mut response, &admission.headers);
    body::add_headers(&mut response, &[(REQUEST_ID, &admission.id)]);
    Ok(response)
}

async fn respond_to_tenant(
    gateway: Arc<Gateway>,
    admitted: Admitted,
    exchange: Exchange,
) -> Result<Response, ApiError> {
    let tenant = exchange.tenant().unwrap_or_else(|| {
        // An earlier gateway has admitted it.
        output_memory::track(&gateway, &admitted, 0);
        exchange.set_tenant(gateway.resources.of(&admitted.admission.tenant))
    });
    let (slices, form) = (Slices::new(Arc::clone(&tenant.pacer)), &admitted.admission.form);
    if form.api == Api::Embeddings {
        return embeddings::respond(gateway, admitted, slices, exchange).await;
    }
    let mut generation = Generation::new(Tracker::new(gateway, &admitted), &admitted);
    if admitted.cursor.is_none() {
        generation.tracker.start().await?;
    }
    match (form.stream, form.api) {
        (true, _) => tenant.pacer.run(|| respond_with_events(generation, admitted, slices, exchange)),
        (false, Api::Responses) => respond_with_items(generation, admitted, slices).await,
        (false, _) => respond_with_choices(generation, admitted, slices, exchange).await,
    }
}

fn respond_with_events(
    mut generation: Generation,
    Admitted { admission, model, cursor, .. }: Admitted,
    slices: Slices,
    exchange: Exchange,
) -> Result<Response, ApiError> {
    let mut writer: Box<dyn Writer> = if admission.form.api == Api::Responses {
        Box::new(ResponseWriter::new(admission, model))
    } else {
        let completion = Completion::new(admission, model, cursor.is_none());
        Box::new(completion.inspect_err(|_| generation.tracker.settle(Outcome::Failed))?)
    };
    let mut opening = Events::muted_if(cursor.is_some());
    writer.open(&mut opening);
    let (is_continued, cursor) = (cursor.is_some(), cursor.unwrap_or_default());
    generation.skip(cursor.clear, cursor.clear_text_offset);
    let reply = Reply { generation, writer, slices, pieces: cursor.clear, cursor };
    let mut response = reply.streamed(opening.text, exchange);
    if is_continued {
        response.extensions_mut().insert(Continued);
    }
    Ok(response)
}

/// It has one choice and no log-probabilities, so the context bounds its size.
async fn respond_with_items(
    mut generation: Generation,
    Admitted { admission, model, .. }: Admitted,
    mut slices: Slices,
) -> Result<Response, ApiError> {
    let mut writer = ResponseWriter::new(admission, model);
    while !generation.is_over() {
        slices.pause_if_due(false).await;
        writer.take(slices.input(generation.next()).await?, &mut Events::muted_if(true));
    }
    Ok(writer.whole(generation.usage()))
}

/// The choices are followed to their ends first, which finds their stop strings and any error, and keeps nothing.
async fn respond_with_choices(
    mut generation: Generation,
    Admitted { admission, model, cursor, .. }: Admitted,
    mut slices: Slices,
    exchange: Exchange,
) -> Result<Response, ApiError> {
    let recorded = cursor.and_then(|cursor| cursor.document);
    if let Some(tokens) = cursor.and_then(|cursor| cursor.sent_tokens) {
        generation.tracker.skip_tokens(tokens as usize);
    }
    while recorded.is_none() && !generation.is_over() {
        slices.pause_if_due(false).await;
        slices.input(generation.next()).await?;
    }
    let all = |slots: &[Option<Progress>]| slots.iter().all(Option::is_some).then(|| slots.to_vec());
    let slots = generation.tracker.wait(all).await.inspect_err(|_| generation.tracker.settle(Outcome::Failed))?;
    let choices = WholeCompletion::new(admission, model, slots, generation.usage());
    document::respond(choices, generation.tracker, slices, recorded, exchange).await
}

impl Reply {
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
            self.slices.pause_if_due(self.pieces < self.cursor.sent).await;
            let piece = match self.slices.input(self.generation.next()).await {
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
        self.slices.note_output(events.text.len());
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
