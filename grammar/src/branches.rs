//! Reads a schema as a union of simple shapes, as far as that is exact.

use std::collections::BTreeSet;
use std::slice;

use serde_json::Value;

use crate::normalize::WHOLE_PATTERN;

/// The schema that allows everything.
pub static ANY: Value = Value::Bool(true);
static NULL: Value = Value::Null;
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

/// For all of a request's tools. Through references, a short schema can stand for a very long one.
pub const STEPS_MAX: usize = 500_000;
const UNION_STEPS_MAX: usize = 256;
/// Any keyword but these and `type` is an annotation.
#[rustfmt::skip]
const CONSTRAINTS: [&str; 35] = [
    "$ref", "$dynamicRef", "enum", "const", "anyOf", "allOf", "oneOf", "not", "if",
    "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains",
    "pattern", "format", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
];

pub struct Branch<'a> {
    pub schema: &'a Value,
    /// One of its types.
    pub kind: Option<&'a str>,
    pub shape: Shape<'a>,
}

#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Any,
    Text(Text<'a>),
    Values(&'a [Value]),
    Array,
    Object,
    Other,
}

#[derive(Clone, Copy, Default)]
pub struct Text<'a> {
    pub min: u64,
    pub max: Option<u64>,
    /// For the whole of it.
    pub pattern: Option<&'a str>,
}

pub struct Members<'a> {
    /// Each one's key and schema, and whether it is required.
    pub listed: Vec<(&'a str, &'a Value, bool)>,
    /// The schema of any member, if none is listed.
    pub others: Option<&'a Value>,
}

pub fn branches<'a>(root: &'a Value, schema: &'a Value, steps_left: &mut usize) -> Vec<Branch<'a>> {
    split(root, schema, steps_left).unwrap_or_else(|| vec![Branch { schema, kind: None, shape: Shape::Other }])
}

fn split<'a>(root: &'a Value, schema: &'a Value, steps_left: &mut usize) -> Option<Vec<Branch<'a>>> {
    let (mut pending, mut found) = (vec![(schema, None)], Vec::new());
    for _ in 0..UNION_STEPS_MAX {
        let Some((schema, outer)) = pending.pop() else { return Some(found) };
        let kinds = match &schema["type"] {
            _ if schema.as_bool() == Some(false) => continue,
            Value::Null => vec![outer],
            Value::Array(kinds) if kinds.len() < 8 => {
                kinds.iter().map(|kind| kind.as_str().map(Some)).collect::<Option<_>>()?
            }
            kind => vec![Some(kind.as_str()?)],
        };
        for kind in kinds {
            let inner = match (&schema["$ref"], &schema["anyOf"], &schema["allOf"]) {
                _ if outer.is_some() && kind != outer => return None,
                (Value::String(path), ..) if has_only(schema, &["$ref"]) => {
                    slice::from_ref(root.pointer(path.strip_prefix('#')?)?)
                }
                (_, Value::Array(list), _) if has_only(schema, &["anyOf"]) => list.as_slice(),
                (.., Value::Array(list)) if list.len() == 1 && has_only(schema, &["allOf"]) => list.as_slice(),
                _ => {
                    found.push(Branch { schema, kind, shape: shape(schema, kind) });
                    &[]
                }
            };
            *steps_left = steps_left.saturating_sub(1 + inner.len() + schema["enum"].as_array().map_or(0, Vec::len));
            if *steps_left == 0 {
                return None;
            }
            pending.extend(inner.iter().rev().map(|schema| (schema, kind)));
        }
    }
    None
}

fn shape<'a>(schema: &'a Value, kind: Option<&str>) -> Shape<'a> {
    let only = |keywords: &[&str]| has_only(schema, keywords);
    match (kind, schema.get("const"), &schema["enum"]) {
        (_, Some(value), _) if only(&["const"]) => Shape::Values(slice::from_ref(value)),
        (_, _, Value::Array(values)) if only(&["enum"]) => Shape::Values(values),
        (None, ..) if only(&[]) => Shape::Any,
        (Some("null"), ..) if only(&["minLength", "maxLength"]) => Shape::Values(slice::from_ref(&NULL)),
        (Some("boolean"), ..) if only(&[]) => Shape::Values(&BOOLEANS),
        (Some("string"), ..) if only(&["minLength", "maxLength"]) => Shape::Text(Text {
            min: schema["minLength"].as_u64().unwrap_or(0),
            max: schema["maxLength"].as_u64(),
            pattern: schema[WHOLE_PATTERN].as_str(),
        }),
        (Some("array"), ..)
            if only(&["items", "minItems", "maxItems"]) && schema.get("items").is_none_or(Value::is_object) =>
        {
            Shape::Array
        }
        (Some("object"), ..) if only(&["properties", "required", "additionalProperties"]) => Shape::Object,
        _ => Shape::Other,
    }
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    CONSTRAINTS.iter().all(|keyword| schema.get(keyword).is_none() || keywords.contains(keyword))
}

/// Whether XML can hold each of its strings without quotes, and not have it mistaken for a value with rules of its own.
pub fn is_raw(branches: &[Branch<'_>]) -> bool {
    let values = || branches.iter().flat_map(|branch| branch.values());
    let has_strings =
        values().any(Value::is_string) || branches.iter().any(|branch| matches!(branch.shape, Shape::Text(_)));
    let is_ambiguous = has_strings && values().any(|value| value.is_number() || value.is_array() || value.is_object());
    !is_ambiguous
        && branches.iter().all(|branch| matches!(branch.shape, Shape::Any | Shape::Text(_) | Shape::Values(_)))
}

pub fn members<'a>(object: &'a Value, steps_left: &mut usize) -> Members<'a> {
    let (names, properties) =
        (object["required"].as_array().map_or(&[][..], Vec::as_slice), object["properties"].as_object());
    *steps_left = steps_left.saturating_sub(names.len() + properties.map_or(0, |properties| properties.len()));
    let mut required: BTreeSet<_> = names.iter().filter_map(Value::as_str).collect();
    let others = object.get("additionalProperties").unwrap_or(&ANY);
    let mut listed: Vec<_> = properties
        .into_iter()
        .flatten()
        .map(|(key, schema)| (key.as_str(), schema, required.remove(key.as_str())))
        .collect();
    listed.extend(required.into_iter().map(|key| (key, others, true)));
    let others = (listed.is_empty() && others.as_bool() != Some(false)).then_some(others);
    listed.retain(|&(_, schema, is_required)| is_required || schema.as_bool() != Some(false));
    Members { listed, others }
}

impl<'a> Branch<'a> {
    /// Those of [`Shape::Values`] that have its type.
    pub fn values(&self) -> impl Iterator<Item = &'a Value> {
        let values = if let Shape::Values(values) = self.shape { values } else { &[] };
        let kind = self.kind;
        values.iter().filter(move |value| {
            kind.is_none_or(|kind| kind == kind_of(value) || kind == "number" && value.is_number())
        })
    }
}

pub fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
