//! A request's conversation as a list of items, with those that it takes from stored responses.
//!
//! A response stores its whole conversation, so it does not depend on earlier ones. An item's id names its response
//! and its place there, so items need no index.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use standfast_store::{Error, Owner, Part, ReplyStore, Result, StoredResponse};

use super::parser::ID_PREFIX;
use super::stored_json::{Summary, with_fields};
use crate::api::fields::Fields;

/// For the items of a response's input that have come without an id.
pub const INPUT_PREFIX: &str = "item";
/// One request may read this many times the size of the largest body from the store.
const READ_BODIES_MAX: usize = 8;

/// An item, if it only refers to another. Clients may leave out its type.
#[derive(Deserialize)]
struct Reference {
    id: String,
    r#type: Option<String>,
    role: Option<String>,
}

/// Reads one owner's responses for one request.
pub struct Resolver<'a> {
    store: &'a ReplyStore,
    owner: &'a Owner,
    now_ms: i64,
    body_bytes_max: usize,
    read_bytes: usize,
    /// The last response's id, whether its input was read, and its items. Those of one response come together.
    last: Option<(String, bool, Vec<Box<RawValue>>)>,
}

pub fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.trim_start_matches(ID_PREFIX))
}

/// `input` as a list. The parser refuses one that is neither that nor a string.
pub fn items(fields: &Fields<'_>) -> Box<RawValue> {
    match fields.raw("input") {
        Some(list) if fields.starts_with("input", '[') => list.to_owned(),
        _ => {
            let text = fields.get::<String>("input").ok().flatten();
            let messages = Vec::from_iter(text.map(|text| json!({"role": "user", "content": text})));
            to_raw_value(&messages).expect("a value is valid JSON")
        }
    }
}

pub fn has_references(fields: &Fields<'_>) -> bool {
    let items = fields.get::<Vec<&RawValue>>("input").ok().flatten().unwrap_or_default();
    fields.raw("previous_response_id").is_some() || items.into_iter().any(|item| referred_id(item).is_some())
}

impl<'a> Resolver<'a> {
    pub fn new(store: &'a ReplyStore, owner: &'a Owner, now_ms: i64, body_bytes_max: usize) -> Self {
        Self { store, owner, now_ms, body_bytes_max, read_bytes: 0, last: None }
    }

    /// The body with the whole conversation as its `input`.
    pub fn resolve(mut self, body: &[u8]) -> Result<String> {
        let fields = Fields::of_body(body).map_err(|error| Error::invalid("input", error))?;
        let previous = fields.get::<String>("previous_response_id");
        let mut whole = match previous.map_err(|_| Error::invalid("previous_response_id", "must be a string"))? {
            Some(id) => self.conversation(&id)?,
            None => Vec::new(),
        };
        if fields.raw("input").is_some() && !fields.starts_with("input", '[') && !fields.starts_with("input", '"') {
            return Err(Error::invalid("input", "must be a string or a list of items"));
        }
        let mut bytes: usize = whole.iter().map(|item| item.get().len()).sum();
        for item in serde_json::from_str::<Vec<Box<RawValue>>>(items(&fields).get())? {
            let item = referred_id(&item).map_or(Ok(item), |id| self.item(&id))?;
            bytes += item.get().len();
            if bytes > self.body_bytes_max {
                return Err(Error::invalid("input", "is larger than a request body may be, with its stored items"));
            }
            whole.push(item);
        }
        with_fields(body, &[("input", &serde_json::to_string(&whole)?)])
    }

    fn conversation(&mut self, id: &str) -> Result<Vec<Box<RawValue>>> {
        let stored = self.read(id, Part::Input)?.ok_or_else(|| missing("response", id))?;
        if stored.runner.is_some() {
            return Err(Error::invalid("previous_response_id", "names a response that has not ended yet"));
        }
        let mut items: Vec<Box<RawValue>> = serde_json::from_str(stored.part.as_deref().unwrap_or_default())?;
        items.extend(Summary::of(&stored.response)?.output.into_iter().map(RawValue::to_owned));
        Ok(items)
    }

    fn item(&mut self, id: &str) -> Result<Box<RawValue>> {
        let place = || {
            let (prefix, rest) = id.split_once('_')?;
            let (response, index) = rest.rsplit_once('_')?;
            Some((format!("{ID_PREFIX}{response}"), prefix == INPUT_PREFIX, index.parse::<usize>().ok()?))
        };
        let (response_id, is_input, index) = place().ok_or_else(|| missing("item", id))?;
        if self.last.as_ref().is_none_or(|(last, of_input, _)| (last, *of_input) != (&response_id, is_input)) {
            let stored = self.read(&response_id, if is_input { Part::Input } else { Part::None })?;
            let items = match stored.ok_or_else(|| missing("item", id))? {
                StoredResponse { part: Some(input), .. } => serde_json::from_str(&input)?,
                StoredResponse { response, .. } => {
                    Summary::of(&response)?.output.into_iter().map(RawValue::to_owned).collect()
                }
            };
            self.last = Some((response_id, is_input, items));
        }
        self.last.as_ref().and_then(|(.., items)| items.get(index).cloned()).ok_or_else(|| missing("item", id))
    }

    fn read(&mut self, id: &str, part: Part) -> Result<Option<StoredResponse>> {
        if self.read_bytes > READ_BODIES_MAX * self.body_bytes_max {
            return Err(Error::invalid("input", "refers to too many stored responses"));
        }
        let stored = self.store.response(self.owner, id, part, self.now_ms)?;
        self.read_bytes +=
            stored.as_ref().map_or(0, |stored| stored.response.len() + stored.part.as_ref().map_or(0, String::len));
        Ok(stored)
    }
}

pub fn missing(kind: &str, id: &str) -> Error {
    Error::Missing(format!("stored {kind} {id:?}"))
}

fn referred_id(item: &RawValue) -> Option<String> {
    let Reference { id, r#type, role } = serde_json::from_str(item.get()).ok()?;
    r#type.map_or(role.is_none(), |kind| kind == "item_reference").then_some(id)
}
