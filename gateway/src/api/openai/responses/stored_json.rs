//! Reads and edits a JSON object one level deep, so that no schema in it can exceed the parser's depth limit.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of a stored response that the gateway reads.
#[derive(Deserialize)]
pub struct Summary<'a> {
    pub status: &'a str,
    pub background: bool,
    #[serde(borrow)]
    pub output: Vec<&'a RawValue>,
}

impl<'a> Summary<'a> {
    pub fn of(response: &'a str) -> standfast_store::Result<Self> {
        Ok(serde_json::from_str(response)?)
    }
}

/// `changes` has each field's name and JSON.
pub fn with_fields(object: &[u8], changes: &[(&str, &str)]) -> standfast_store::Result<String> {
    let object = object.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(object);
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(object)?;
    for &(name, json) in changes {
        fields.insert(name.into(), serde_json::from_str(json)?);
    }
    Ok(serde_json::to_string(&fields)?)
}
