//! Rewrites what Pydantic and Zod write into what llguidance takes.
//!
//! Whatever matches the result matches the original.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::regex::{escape, repeats};

/// Our own keyword: a regular expression for the whole of a string. Unlike a `pattern`, it can be enforced in a
/// notation that has no quotes.
pub const WHOLE_PATTERN: &str = "x-whole-pattern";

/// Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
const NESTING: [&str; 6] = ["items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"];
const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Any string has them.
const EMPTY_FORMATS: [&str; 5] = ["path", "file-path", "directory-path", "password", "binary"];
/// For the keys of all objects in a schema. Through references, a short schema can repeat a long enum many times.
const KEY_PATTERN_BYTES_MAX: usize = 64 << 10;
/// A decimal with a bound on all its digits needs a form for each place of the point, so that bound is lowered to this.
const DECIMAL_DIGITS_MAX: u8 = 40;

pub fn normalize(schema: &mut Map<String, Value>) {
    let named = ["$defs", "definitions"].into_iter().flat_map(|keyword| {
        let definitions = schema.get(keyword).and_then(Value::as_object).into_iter().flatten();
        definitions.filter_map(move |(name, schema)| Some((format!("#/{keyword}/{name}"), Keys::of(schema)?)))
    });
    let (named, mut bytes_left) = (named.collect(), KEY_PATTERN_BYTES_MAX);
    visit(schema, &mut |schema| {
        if schema.get("uniqueItems") == Some(&Value::Bool(false)) {
            schema.shift_remove("uniqueItems");
        }
        rewrite_format(schema);
        if let Some(pattern) = schema.get("pattern").and_then(Value::as_str).and_then(decimal) {
            schema["pattern"] = pattern.into();
        }
        rewrite_keys(schema, &named, &mut bytes_left);
    });
}

/// For a part of a schema that is written as JSON.
pub fn expand_whole_patterns(schema: &mut Map<String, Value>) {
    visit(schema, &mut |schema| {
        if let Some(Value::String(pattern)) = schema.shift_remove(WHOLE_PATTERN) {
            add_pattern(schema, format!("^(?:{pattern})$"));
        }
    });
}

pub fn visit(schema: &mut Map<String, Value>, rewrite: &mut impl FnMut(&mut Map<String, Value>)) {
    rewrite(schema);
    for (keyword, value) in schema {
        let inner: Vec<_> = match value {
            Value::Object(named) if NAMING.contains(&keyword.as_str()) => named.values_mut().collect(),
            _ if !NESTING.contains(&keyword.as_str()) => continue,
            Value::Array(list) => list.iter_mut().collect(),
            single => vec![single],
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(|inner| visit(inner, rewrite));
    }
}

fn add_pattern(schema: &mut Map<String, Value>, pattern: String) {
    if !schema.contains_key("pattern") {
        schema.insert("pattern".into(), pattern.into());
    } else if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.push(json!({"pattern": pattern}));
    }
}

fn rewrite_format(schema: &mut Map<String, Value>) {
    let Some(format) = schema.get("format").and_then(Value::as_str) else { return };
    if ENFORCED_FORMATS.contains(&format) {
        return calendar(format).into_iter().for_each(|pattern| add_pattern(schema, pattern));
    }
    // Zod gives a check such as `starts_with` as a format, and spells it out beside that.
    let is_spelled_out = schema.contains_key("pattern")
        || schema.get("allOf").is_some_and(|all| all.get(0).is_some_and(|first| first["pattern"].is_string()));
    let pattern = uuid(format);
    if pattern.is_some() || is_spelled_out || EMPTY_FORMATS.contains(&format) {
        schema.shift_remove("format");
        pattern.into_iter().for_each(|pattern| add_pattern(schema, pattern));
    }
}

/// llguidance allows the year 0, and a leap day and a leap second at any time. Clients' parsers refuse those.
fn calendar(format: &str) -> Option<String> {
    let (year, by_four) = ("(?:...[1-9]|..[1-9]0|.[1-9]00|[1-9]000)", "(?:0[48]|[2468][048]|[13579][26])");
    let date = format!("(?:{year}-(?:(?:0[^2]|1.)-..|02-(?:[01].|2[0-8]))|(?:..{by_four}|{by_four}00)-02-29)");
    match format {
        "date" => Some(format!("^{date}$")),
        "time" => Some("^..:..:[0-5].*$".into()),
        "date-time" => Some(format!("^{date}...:..:[0-5].*$")),
        _ => None,
    }
}

/// The pattern for `uuid`, or for a version such as `uuid4`.
fn uuid(format: &str) -> Option<String> {
    let version = match format.strip_prefix("uuid")? {
        "" => "[1-8]",
        version @ ("1" | "3" | "4" | "5" | "6" | "7" | "8") => version,
        _ => return None,
    };
    Some(format!("^H{{8}}-H{{4}}-{version}H{{3}}-[89ab]H{{3}}-H{{12}}$").replace('H', "[0-9a-f]"))
}

/// Pydantic's patterns for a `Decimal` look ahead, which llguidance cannot. This one has the same bounds on the digits.
fn decimal(pattern: &str) -> Option<String> {
    let rest = pattern.strip_prefix(r"^(?!^[-+.]*$)[+-]?0*")?;
    let bound = |text: &str| text.split_once(r"\d{0,")?.1.split_once('}')?.0.parse::<u8>().ok();
    let places = rest.split_once(r"\.").and_then(|(_, fraction)| bound(fraction));
    let form = |whole: Option<u8>, places: Option<u8>| {
        let digits = |most: Option<u8>| format!("[0-9]{}", repeats(1, most.map(u64::from)));
        let whole = if whole == Some(0) { "0".into() } else { digits(whole) };
        if places == Some(0) { whole } else { format!(r"{whole}(?:\.{})?", digits(places)) }
    };
    let forms = match rest.split_once(r"(?=[\d.]{1,") {
        None => form(None, places),
        Some((before, after)) => {
            // The length includes the point.
            let (whole, digits) = (bound(before)?, after.split_once('}')?.0.parse::<u8>().ok()?.checked_sub(1)?);
            let (digits, places) = (digits.min(DECIMAL_DIGITS_MAX), places.unwrap_or(u8::MAX));
            let splits = (0..=whole.min(digits)).map(|whole| form(Some(whole), Some(places.min(digits - whole))));
            Vec::from_iter(splits).join("|")
        }
    };
    Some(format!("^-?(?:{forms})$"))
}

/// What a `propertyNames` allows.
#[derive(Clone)]
struct Keys {
    pattern: String,
    count: Option<u64>,
}

impl Keys {
    fn of(schema: &Value) -> Option<Self> {
        let fields = schema.as_object()?.iter();
        let mut constraints: Vec<_> = fields
            .map(|(name, _)| name.as_str())
            .filter(|name| !["type", "title", "description"].contains(name))
            .collect();
        constraints.sort_unstable();
        let pattern = match constraints[..] {
            ["enum"] => {
                // Pydantic lists the numbers of an `IntEnum`, and reads them from strings.
                let key = |value: &Value| escape(&value.as_str().map_or_else(|| value.to_string(), String::from));
                let keys = Vec::from_iter(schema["enum"].as_array()?.iter().map(key));
                return Some(Self { pattern: format!("^(?:{})$", keys.join("|")), count: Some(keys.len() as u64) });
            }
            ["pattern"] | ["format", "pattern"] => schema["pattern"].as_str()?.into(),
            ["format"] => uuid(schema["format"].as_str()?)?,
            ["minLength"] | ["maxLength"] | ["maxLength", "minLength"] => {
                format!("^(?s:.){}$", repeats(schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64()))
            }
            _ => return None,
        };
        Some(Self { pattern, count: None })
    }
}

/// A dictionary's `propertyNames` become `patternProperties`. Others stay, and are refused.
fn rewrite_keys(schema: &mut Map<String, Value>, named: &HashMap<String, Keys>, bytes_left: &mut usize) -> Option<()> {
    let names = schema.get("propertyNames")?;
    if *names == json!({"type": "string"}) {
        return schema.shift_remove("propertyNames").map(drop);
    }
    let inline = Keys::of(names);
    let reference = names["$ref"].as_str().filter(|_| names.as_object().is_some_and(|names| names.len() == 1));
    let Keys { pattern, count } = inline.as_ref().or_else(|| named.get(reference?))?;
    if schema.contains_key("properties") || schema.contains_key("patternProperties") {
        return None;
    }
    *bytes_left = bytes_left.checked_sub(pattern.len())?;
    schema.shift_remove("propertyNames");
    let values = schema.insert("additionalProperties".into(), false.into()).unwrap_or(true.into());
    schema.insert("patternProperties".into(), Value::Object(Map::from_iter([(pattern.clone(), values)])));
    // Otherwise a comma could follow the last key that is left.
    if let Some(count) = count {
        schema.entry("maxProperties").or_insert((*count).into());
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{check, matches};

    const V4: &str = "0b9e4c1a-52d7-4f38-9a60-7c2e8d13f5b4";

    #[track_caller]
    fn allows(schema: Value, matching: &[Value], others: &[Value]) {
        let grammar = format!("start: {}", crate::json(schema.as_object().unwrap().clone()));
        assert_eq!(check(&grammar), Ok(()), "{grammar}");
        matching.iter().for_each(|value| assert!(matches(&grammar, &value.to_string()), "{value} in {grammar}"));
        others.iter().for_each(|value| assert!(!matches(&grammar, &value.to_string()), "{value} in {grammar}"));
    }

    /// The patterns are those of Pydantic 2.12.
    #[test]
    fn a_decimal_keeps_its_bounds_on_digits() {
        let cases: [(_, &[_], &[_]); 4] = [
            (r"\d*\.?\d*$", &["7", "-1234.5678"], &["", ".", "-", "1.2.3"]),
            (r"\d*\.?\d{0,2}0*$", &["1234.56"], &["1.234"]),
            (r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", &["123.45", "0.5", "12"], &["1234", "1.234"]),
            (r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", &["1234", "1.234", "0.1234"], &["12.345", "12345"]),
        ];
        let values = |texts: &[&str]| Vec::from_iter(texts.iter().map(|&text| Value::from(text)));
        for (ending, matching, others) in cases {
            let schema = json!({"type": "string", "pattern": format!(r"^(?!^[-+.]*$)[+-]?0*{ending}")});
            allows(schema, &values(matching), &values(others));
        }
    }

    #[test]
    fn dates_and_times_exist() {
        let real = ["0001-01-31", "1000-12-31", "2000-02-29", "2024-02-29", "2023-02-28"];
        let unreal = ["0000-01-01", "0000-02-29", "1900-02-29", "2023-02-29", "2024-04-31", "202x-01-01"];
        for (format, time) in [("date", ""), ("date-time", "T23:59:59.5Z")] {
            let values = |dates: &[&str]| Vec::from_iter(dates.iter().map(|date| json!(format!("{date}{time}"))));
            allows(json!({"type": "string", "format": format}), &values(&real), &values(&unreal));
        }
        allows(json!({"type": "string", "format": "time"}), &[json!("10:20:59+01:00")], &[json!("10:20:60Z")]);
        allows(json!({"type": "string", "format": "date-time"}), &[], &[json!("2024-01-01T10:20:60Z")]);
    }

    #[test]
    fn versions_of_uuids_and_prefixes_are_taken() {
        allows(json!({"type": "string", "format": "uuid4"}), &[json!(V4)], &[json!(V4.replace("-4", "-7"))]);
        let prefix = json!({"type": "string", "format": "starts_with", "pattern": r"^a\.b.*"});
        allows(prefix, &[json!("a.b c")], &[json!("axb")]);
        let both =
            json!({"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]});
        allows(both, &[json!("a-z")], &[json!("a"), json!("z")]);
    }

    #[test]
    fn a_dictionary_has_only_the_keys_that_it_names() {
        let dictionary = |names: Value| {
            let definitions = json!({"Side": {"enum": ["a.", "b"], "title": "Side", "type": "string"}});
            json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}, "$defs": definitions})
        };
        let others = [json!({"ax": 1}), json!({"b": "1"})];
        allows(dictionary(json!({"$ref": "#/$defs/Side"})), &[json!({}), json!({"b": 1, "a.": 2})], &others);
        allows(dictionary(json!({"enum": [1, 2]})), &[json!({"2": 1})], &others);
        allows(dictionary(json!({"format": "uuid"})), &[json!({V4: 1})], &others);
        allows(dictionary(json!({"maxLength": 1})), &[json!({"b": 1})], &others);
        allows(dictionary(json!({"format": "starts_with", "pattern": "^x-.*"})), &[json!({"x-y": 1})], &others);
        let mut complete = dictionary(json!({"type": "string", "enum": ["a", "b"]}));
        complete["required"] = json!(["a", "b"]);
        allows(complete, &[json!({"a": 1, "b": 2})], &[json!({"a": 1}), json!({"a": 1, "b": "2"})]);
    }
}
