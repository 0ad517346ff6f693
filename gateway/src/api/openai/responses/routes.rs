//! The routes under `/v1/responses/ID`.

use std::collections::HashSet;

use futures_util::future::BoxFuture;
use hyper::Method;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use standfast_store::{Error, Owner, Part, StoredResponse};

use super::conversation::{INPUT_PREFIX, item_id, missing};
use super::stored_json::Summary;
use super::{background, follow};
use crate::api::call::Call;
use crate::api::idempotency::first_event;
use crate::api::{ApiState, body, require_method};
use crate::error::ApiError;
use crate::transport::Response;

const PAGE_ITEMS: usize = 20;
const PAGE_ITEMS_MAX: usize = 100;

pub fn route(call: Call) -> BoxFuture<'static, Result<Response, ApiError>> {
    Box::pin(async move {
        let action = call.request.uri().path().splitn(5, '/').nth(4).map(String::from);
        match action.as_deref() {
            None if call.request.method() == Method::DELETE => delete(call).await,
            None if require_method(&call.request, "GET").is_ok() => show(call).await,
            None => Err(ApiError::WrongMethod("GET, DELETE")),
            Some("input_items") => list_input(call).await,
            Some("cancel") => cancel(call).await,
            Some(_) => Err(ApiError::UnknownRoute),
        }
    })
}

/// Another tenant's response looks like none at all.
pub async fn find(state: &ApiState, owner: &Owner, id: &str, part: Part) -> Result<StoredResponse, ApiError> {
    let id = id.to_owned();
    let found = state.engine.replies.run(owner, move |store, owner, expiry| {
        store.response(owner, &id, part, expiry.now_ms)?.ok_or_else(|| missing("response", &id))
    });
    found.await
}

async fn show(call: Call) -> Result<Response, ApiError> {
    let (owner, id) = (call.caller.owner(), call.id().to_owned());
    let first = first_event("starting_after", call.query("starting_after").as_deref())?;
    let is_streamed = match call.query("stream").map(|value| value.to_ascii_lowercase()).as_deref() {
        None | Some("false") => false,
        Some("true") => true,
        Some(_) => return Err(ApiError::invalid("stream", "must be true or false")),
    };
    if call.exchange.resumed_at().is_none() {
        let stored = find(&call.state, &owner, &id, Part::None).await?;
        if !is_streamed {
            return Ok(body::json_bytes(stored.response.into()));
        } else if !Summary::of(&stored.response)?.background {
            return Err(ApiError::invalid("stream", "only a background response can be streamed again"));
        }
    }
    Ok(follow::respond(call.state, call.exchange, (owner, id), first, false))
}

async fn delete(call: Call) -> Result<Response, ApiError> {
    let (key, id) = ((call.caller.owner(), call.id().to_owned()), call.id().to_owned());
    // A gateway that takes over must give the same answer.
    let serial = format!("{} {:?}", call.state.control.settings.load().server_id, call.exchange.serial());
    let deleted = call.state.engine.replies.run(&key.0, move |store, owner, expiry| {
        store.delete_response(owner, &id, &serial, expiry.now_ms)?.then_some(()).ok_or_else(|| missing("response", &id))
    });
    deleted.await?;
    call.state.background.stop(&key);
    Ok(body::json(&json!({"id": key.1, "object": "response", "deleted": true})))
}

/// A response that has ended stays as it is.
async fn cancel(call: Call) -> Result<Response, ApiError> {
    require_method(&call.request, "POST")?;
    let (state, key) = (&call.state, (call.caller.owner(), call.id().to_owned()));
    let mut stored = find(state, &key.0, &key.1, Part::None).await?;
    if !Summary::of(&stored.response)?.background {
        return Err(ApiError::invalid("background", "only a background response can be cancelled"));
    } else if stored.runner.is_some() {
        background::end_early(state, &key, "cancelled", None).await?;
        state.background.stop(&key);
        stored = find(state, &key.0, &key.1, Part::None).await?;
    }
    Ok(body::json_bytes(stored.response.into()))
}

async fn list_input(call: Call) -> Result<Response, ApiError> {
    require_method(&call.request, "GET")?;
    let limit = call.query("limit").map_or(Some(PAGE_ITEMS), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=PAGE_ITEMS_MAX).contains(limit));
    let limit = limit.ok_or_else(|| ApiError::invalid("limit", format!("must be from 1 to {PAGE_ITEMS_MAX}")))?;
    let is_descending = match call.query("order").as_deref() {
        None | Some("desc") => true,
        Some("asc") => false,
        Some(_) => return Err(ApiError::invalid("order", "must be asc or desc")),
    };
    let (owner, id, after) = (call.caller.owner(), call.id().to_owned(), call.query("after"));
    // The input can be large, so the page is made on the store's thread.
    let page = call.state.engine.replies.run(&owner, move |store, owner, expiry| {
        let input = store.response(owner, &id, Part::Input, expiry.now_ms)?.and_then(|stored| stored.part);
        let input = input.ok_or_else(|| missing("response", &id))?;
        let mut items = with_ids(&id, serde_json::from_str(&input)?);
        if is_descending {
            items.reverse();
        }
        let position = |after: &String| items.iter().position(|(id, _)| id == after).map(|last| last + 1);
        let start =
            after.as_ref().map_or(Some(0), position).ok_or_else(|| Error::invalid("after", "is no item's id"))?;
        let page = &items[start..items.len().min(start + limit)];
        let (data, ends) = (Vec::from_iter(page.iter().map(describe)), [page.first(), page.last()]);
        let ([first, last], has_more) = (ends.map(|item| item.map(|(id, _)| id)), start + limit < items.len());
        Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more})
            .to_string())
    });
    Ok(body::json_bytes(page.await?.into()))
}

/// An item keeps its own id, unless an earlier one has it.
fn with_ids<'a>(response_id: &str, items: Vec<&'a RawValue>) -> Vec<(String, &'a RawValue)> {
    #[derive(serde::Deserialize)]
    struct Item {
        id: String,
    }
    let mut seen = HashSet::new();
    let identify = |(index, item): (usize, &'a RawValue)| {
        let own = serde_json::from_str(item.get()).ok().map(|Item { id }| id).filter(|id| seen.insert(id.clone()));
        (own.unwrap_or_else(|| item_id(INPUT_PREFIX, response_id, index)), item)
    };
    items.into_iter().enumerate().map(identify).collect()
}

/// The full form of an item that may have come in a short one.
fn describe((id, item): &(String, &RawValue)) -> Value {
    let mut item = Value::Object(serde_json::from_str::<Map<_, _>>(item.get()).unwrap_or_default());
    item["id"] = id.as_str().into();
    for (field, default) in [("type", "message"), ("status", "completed")] {
        if item[field].is_null() {
            item[field] = default.into();
        }
    }
    if let Some(text) = item.get("content").and_then(Value::as_str) {
        item["content"] = match item["role"].as_str() {
            Some("assistant") => json!([{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]),
            _ => json!([{"type": "input_text", "text": text}]),
        };
    }
    item
}
