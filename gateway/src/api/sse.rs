//! A reply as a stream of server-sent events, which another gateway can go on with.

use std::fmt::Write;

use futures_util::{StreamExt, future, stream};
use serde::Serialize;
use standfast_store::Outcome;

use super::reply::Cursor;
use super::{Exchange, body};
use crate::engine::{Generation, TokenOutput, Usage};
use crate::error::ApiError;
use crate::metrics::ResumedMarker;
use crate::tenants::TimeSlices;
use crate::transport::Response;

/// Turns a generation into one endpoint's events.
pub trait EventWriter: Send + 'static {
    /// Whether a new writer can begin after some plain text without having seen it.
    const CAN_SKIP: bool;

    fn open(&mut self, events: &mut Events);
    fn take(&mut self, output: TokenOutput, events: &mut Events);
    /// What must be done before the client sees the end. If it fails, so does the stream.
    fn before_close(&mut self, _usage: Usage) -> impl Future<Output = Result<(), ApiError>> + Send {
        future::ready(Ok(()))
    }
    fn close(&mut self, usage: Usage, events: &mut Events);
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// The text of some server-sent events.
pub struct Events {
    pub text: String,
    /// They are discarded, because the reply is not streamed or an earlier gateway has sent them.
    pub is_muted: bool,
}

struct EventStream<W> {
    generation: Generation,
    writer: W,
    slices: TimeSlices,
    outputs: usize,
    cursor: Cursor,
}

/// `cursor` is how far an earlier gateway has recorded the stream.
pub fn respond(
    mut writer: impl EventWriter,
    mut generation: Generation,
    slices: TimeSlices,
    cursor: Option<Cursor>,
    exchange: Exchange,
) -> Response {
    let mut opening = Events::muted_if(cursor.is_some());
    writer.open(&mut opening);
    let (is_resumed, cursor) = (cursor.is_some(), cursor.unwrap_or_default());
    generation.skip(cursor.clear, cursor.clear_text_offset);
    let mut stream = EventStream { generation, writer, slices, outputs: cursor.clear, cursor };
    stream.add_ids(&mut opening);
    let mut response = stream.into_response(opening.text, exchange);
    if is_resumed {
        response.extensions_mut().insert(ResumedMarker);
    }
    response
}

impl<W: EventWriter> EventStream<W> {
    fn into_response(self, opening: String, exchange: Exchange) -> Response {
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

    /// Returns the next events, and whether they are the last.
    async fn next_events(&mut self) -> (String, bool) {
        let mut events = Events::muted_if(false);
        while events.text.is_empty() {
            self.slices.pause_if_due(self.outputs < self.cursor.sent).await;
            let output = match self.slices.input(self.generation.next()).await {
                Ok(output) => output,
                Err(error) => return self.fail(&error, events),
            };
            self.outputs += 1;
            events.is_muted = self.outputs <= self.cursor.sent;
            self.writer.take(output, &mut events);
            if self.generation.is_over() {
                let usage = self.generation.usage();
                if let Err(error) = self.writer.before_close(usage).await {
                    self.generation.tracker.finish(Outcome::Failed);
                    self.add_ids(&mut events);
                    return self.fail(&error, events);
                }
                self.writer.close(usage, &mut events);
                self.add_ids(&mut events);
                return (events.text, true);
            }
            self.add_ids(&mut events);
            self.cursor.sent = self.cursor.sent.max(self.outputs);
            self.cursor.sent_tokens = self.generation.tracker.sent_tokens();
            if W::CAN_SKIP
                && let Some(text_offset) = self.generation.clear_text_offset()
            {
                (self.cursor.clear, self.cursor.clear_text_offset) = (self.outputs, text_offset);
            }
        }
        self.slices.note_output(events.text.len());
        (events.text, false)
    }

    /// The error gets no id, so that a retry goes on after the last event of the reply itself.
    fn fail(&mut self, error: &ApiError, mut events: Events) -> (String, bool) {
        events.is_muted = false;
        self.generation.tracker.count_error(error);
        self.writer.fail(error, &mut events);
        (events.text, true)
    }

    /// For a request with an idempotency key. It also drops the events that the client has.
    fn add_ids(&mut self, events: &mut Events) {
        let Some(first) = self.generation.info.options.first_event else { return };
        let (text, next) = (std::mem::take(&mut events.text), self.cursor.events.get_or_insert(0));
        for event in split(&text) {
            if *next >= first {
                let _ = write!(events.text, "id: {next}\n{event}");
            }
            *next += 1;
        }
    }
}

impl Events {
    pub fn muted_if(is_muted: bool) -> Self {
        Self { text: String::new(), is_muted }
    }

    pub fn push(&mut self, name: Option<&str>, data: &impl Serialize) {
        if !self.is_muted {
            self.text.extend(name.into_iter().flat_map(|name| ["event: ", name, "\n"]));
            let _ = write!(self.text, "data: {}\n\n", serde_json::to_string(data).expect("replies are plain data"));
        }
    }
}

/// Each event of a stream's text. Their data is JSON, which has no empty line.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive("\n\n")
}
