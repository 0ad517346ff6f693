//! Streams a background response's events from any point: from its runner while that is here, and then from the store.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, future, stream};
use serde_json::json;
use standfast_store::{Part, StoredResponse};

use super::background::ResponseKey;
use super::routes;
use super::stored_json::Summary;
use crate::api::reply::Cursor;
use crate::api::sse::{self, Events};
use crate::api::{ApiState, Exchange, body};
use crate::counter::CounterGuard;
use crate::error::ApiError;
use crate::tenants::{SLICE_BYTES, TenantResources};
use crate::transport::Response;

/// Between two looks at a response that another server runs.
const POLL_PAUSE: Duration = Duration::from_millis(250);

struct Follower {
    state: Arc<ApiState>,
    resources: Arc<TenantResources>,
    key: ResponseKey,
    /// The number of the next event.
    next: usize,
    has_ids: bool,
    ended: Option<Ended>,
}

/// What is left to send of a response that has ended.
struct Ended {
    events: String,
    sent_bytes: usize,
    _unsent: CounterGuard,
}

/// With `has_ids`, each event also has its number as its id.
pub fn respond(state: Arc<ApiState>, exchange: Exchange, key: ResponseKey, first: usize, has_ids: bool) -> Response {
    let (next, resources) = (
        exchange.resumed_at().and_then(|cursor| cursor.events).unwrap_or(first),
        state.tenants.resources.of(&key.0.tenant),
    );
    let rest = stream::unfold(Some(Follower { state, resources, key, next, has_ids, ended: None }), |follower| async {
        let mut follower = follower?;
        let aborting = follower.state.control.aborting.clone();
        let part = aborting.run_until_cancelled(follower.next_part()).await.unwrap_or(Err(ApiError::ShuttingDown));
        let (text, is_last) = part.unwrap_or_else(|error| (error_event(&error, follower.next), true));
        let follower = (!is_last).then_some(follower);
        Some(((text, follower.as_ref().map(|follower| follower.next)), follower))
    });
    body::events(stream::once(future::ready((String::new(), Some(next)))).chain(rest).map(move |(text, next)| {
        exchange.note_streamed(next.map(|next| Cursor { events: Some(next), ..Cursor::default() }));
        text
    }))
}

impl Follower {
    /// Returns some events, and whether they are the last.
    async fn next_part(&mut self) -> Result<(String, bool), ApiError> {
        let (text, is_last) = self.next_events().await?;
        if text.len() >= SLICE_BYTES {
            self.resources.pacer.end_slice(Duration::ZERO, text.len()).await;
        }
        Ok((text, is_last))
    }

    async fn next_events(&mut self) -> Result<(String, bool), ApiError> {
        let state = Arc::clone(&self.state);
        loop {
            if let Some(Ended { events, sent_bytes, .. }) = &mut self.ended {
                let rest = sse::split(&events[*sent_bytes..]).inspect(|event| *sent_bytes += event.len());
                return Ok((take_slice(rest, &mut self.next, self.has_ids), *sent_bytes == events.len()));
            }
            let started = state.background.started.notified();
            if let Some(mut live) = state.background.events(&self.key)
                && let Ok(events) = live.wait_for(|events| events.len() > self.next).await
            {
                let rest = events[self.next..].iter().map(String::as_str);
                return Ok((take_slice(rest, &mut self.next, self.has_ids), false));
            }
            match routes::find(&state, &self.key.0, &self.key.1, Part::Events).await {
                Ok(stored) if stored.runner.is_none() => {
                    let events = remaining_events(&stored, self.next)?;
                    self.ended =
                        Some(Ended { _unsent: self.resources.unsent_bytes.hold(events.len()), events, sent_bytes: 0 });
                }
                Ok(_) | Err(ApiError::Store(_)) => _ = tokio::time::timeout(POLL_PAUSE, started).await,
                Err(error) => return Err(error),
            }
        }
    }
}

/// The first of these events that make up a slice.
fn take_slice<'a>(mut events: impl Iterator<Item = &'a str>, next: &mut usize, has_ids: bool) -> String {
    let mut text = String::new();
    while text.len() < SLICE_BYTES
        && let Some(event) = events.next()
    {
        if has_ids {
            let _ = writeln!(text, "id: {next}");
        }
        text += event;
        *next += 1;
    }
    text
}

/// A response that was cut short may have shown more events than are stored, so its last has no fixed number.
fn remaining_events(StoredResponse { response, part, .. }: &StoredResponse, next: usize) -> Result<String, ApiError> {
    let (status, stored) = (Summary::of(response)?.status, part.as_deref().unwrap_or_default());
    let (count, mut events) = (sse::split(stored).count(), String::from_iter(sse::split(stored).skip(next)));
    if next <= count || count == 0 || matches!(status, "failed" | "cancelled") {
        // The API has no event for a cancellation.
        let (name, number) = (if status == "cancelled" { "incomplete" } else { status }, next.max(count));
        let data = format!(r#"{{"type":"response.{name}","sequence_number":{number},"response":{response}}}"#);
        let _ = write!(events, "event: response.{name}\ndata: {data}\n\n");
    }
    Ok(events)
}

fn error_event(error: &ApiError, number: usize) -> String {
    let (code, message, mut events) = (error.status_and_code().1, error.to_string(), Events::muted_if(false));
    let data = json!({"type": "error", "sequence_number": number, "code": code, "message": message, "param": null});
    events.push(Some("error"), &data);
    events.text
}
