//! `uniqueItems`, which a grammar can enforce only by listing each array that is allowed.

use serde_json::{Map, Value};

use crate::branches::{STEPS_MAX, Shape, branches};
use crate::normalize::visit;

/// Enough for any set of four values. The parser follows all of them at once.
const ARRAYS_MAX: usize = 128;
/// For all sets in a schema.
const LISTED_BYTES_MAX: usize = 32 << 10;

/// Makes an `enum` of each small set. Any other keeps the keyword, and so is refused, if the schema `is_strict`.
/// Otherwise it becomes a plain array.
pub fn rewrite_sets(mut schema: Map<String, Value>, is_strict: bool) -> Map<String, Value> {
    let (root, mut steps_left, mut bytes_left) = (Value::Object(schema.clone()), STEPS_MAX, LISTED_BYTES_MAX);
    visit(&mut schema, &mut |set| {
        if set.get("uniqueItems") != Some(&Value::Bool(true)) {
            return;
        }
        let most = set.get("maxItems").and_then(Value::as_u64).unwrap_or(u64::MAX);
        if let Some(arrays) = list(&root, set, most, &mut steps_left, &mut bytes_left) {
            set.retain(|keyword, _| !["uniqueItems", "items", "minItems", "maxItems"].contains(&keyword.as_str()));
            set.insert("enum".into(), Value::Array(arrays));
        } else if most <= 1 || !is_strict {
            set.shift_remove("uniqueItems");
        }
    });
    schema
}

/// The arrays that the `set` allows, which have at `most` so many items.
fn list(
    root: &Value,
    set: &Map<String, Value>,
    most: u64,
    steps_left: &mut usize,
    bytes_left: &mut usize,
) -> Option<Vec<Value>> {
    let is_plain = set.get("type").and_then(Value::as_str) == Some("array")
        && !["enum", "prefixItems", "additionalItems"].into_iter().any(|keyword| set.contains_key(keyword))
        && ["minItems", "maxItems"].into_iter().all(|keyword| set.get(keyword).is_none_or(Value::is_u64));
    let choices = branches(root, set.get("items")?, steps_left);
    if !is_plain || *bytes_left == 0 || !choices.iter().all(|choice| matches!(choice.shape, Shape::Values(_))) {
        return None;
    }
    let values: Vec<&Value> = choices.iter().flat_map(|choice| choice.values()).collect();
    // A schema takes 1 and 1.0 for the same value, and `==` does not.
    if values.iter().any(|value| value.is_f64() || value.is_array() || value.is_object()) {
        return None;
    }
    let mut arrays: Vec<Vec<Value>> = vec![Vec::new()];
    let mut next = 0;
    while let Some(start) = arrays.get(next).filter(|start| (start.len() as u64) < most).cloned() {
        for &value in &values {
            if start.contains(value) {
                continue;
            } else if arrays.len() == ARRAYS_MAX {
                return None;
            }
            let mut array = start.clone();
            array.push(value.clone());
            *bytes_left = bytes_left.saturating_sub(array.iter().map(|item| item.to_string().len() + 1).sum());
            if *bytes_left == 0 {
                return None;
            }
            arrays.push(array);
        }
        next += 1;
    }
    let least = set.get("minItems").and_then(Value::as_u64).unwrap_or(0);
    Some(arrays.into_iter().filter(|array| array.len() as u64 >= least).map(Value::Array).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{check, matches};

    fn grammar(schema: &Value, is_strict: bool) -> String {
        format!("start: {}", crate::json(rewrite_sets(schema.as_object().unwrap().clone(), is_strict)))
    }

    #[test]
    fn a_set_of_few_values_has_each_once_in_any_order() {
        let definitions = json!({"Side": {"enum": ["a", "b", "c", "d"], "type": "string"}});
        let schema =
            json!({"type": "array", "items": {"$ref": "#/$defs/Side"}, "uniqueItems": true, "$defs": definitions});
        for is_strict in [false, true] {
            let grammar = grammar(&schema, is_strict);
            assert_eq!(check(&grammar), Ok(()));
            assert!(["[]", r#"["b"]"#, r#"["d","a","c","b"]"#].into_iter().all(|text| matches(&grammar, text)));
            assert!(![r#"["a","a"]"#, r#"["a","b","a"]"#, r#"["e"]"#].into_iter().any(|text| matches(&grammar, text)));
        }
        let one =
            json!({"type": "array", "items": {"type": "boolean"}, "uniqueItems": true, "minItems": 1, "maxItems": 1});
        let one = grammar(&one, true);
        assert!(matches(&one, "[false]") && !matches(&one, "[]") && !matches(&one, "[true,false]"));
    }

    #[test]
    fn any_other_set_is_refused_if_strict_and_otherwise_an_array() {
        for items in [json!({"type": "integer"}), json!({"enum": [1, 2, 3, 4, 5]})] {
            let schema = json!({"type": "array", "items": items, "uniqueItems": true});
            assert!(check(&grammar(&schema, true)).unwrap_err().contains("uniqueItems"));
            assert!(matches(&grammar(&schema, false), "[2,1]"));
        }
    }
}
