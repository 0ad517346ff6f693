use serde_json::{Map, Value, json};

/// Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
const NESTING: [&str; 6] = ["items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"];
const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// A rule's right side that matches the JSON of this schema.
pub fn json(mut schema: Map<String, Value>) -> String {
    drop_idle_keywords(&mut schema);
    // Bounded, or a model could fill its reply with blanks. It also replaces any options that would loosen the schema.
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}));
    format!("%json {}", Value::Object(schema))
}

/// Zod and Pydantic write these. They exclude nothing, but llguidance would refuse them.
fn drop_idle_keywords(schema: &mut Map<String, Value>) {
    schema.retain(|keyword, value| match keyword.as_str() {
        "propertyNames" => *value != json!({"type": "string"}),
        "uniqueItems" => *value != false,
        "format" => !["path", "password", "binary"].iter().any(|format| value == format),
        _ => true,
    });
    for (keyword, value) in schema {
        let inner: Vec<_> = match value {
            Value::Object(named) if NAMING.contains(&keyword.as_str()) => named.values_mut().collect(),
            _ if !NESTING.contains(&keyword.as_str()) => continue,
            Value::Array(list) => list.iter_mut().collect(),
            single => vec![single],
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(drop_idle_keywords);
    }
}
