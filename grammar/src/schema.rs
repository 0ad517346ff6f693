use num_integer::Integer;
use serde_json::{Map, Value, json};

use crate::normalize::{expand_whole_patterns, normalize};

const REMAINDERS_MAX: u64 = 100_000;

/// A rule's right side that matches the JSON of this schema.
pub fn json(mut schema: Map<String, Value>) -> String {
    normalize(&mut schema);
    expand_whole_patterns(&mut schema);
    // Bounded, or a model could fill its reply with blanks. It also replaces any options that would loosen the schema.
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}));
    format!("%json {}", Value::Object(schema))
}

/// A part of a rule that matches exactly this text. It is the text as a JSON string.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// llguidance visits each remainder of a `multipleOf`, and none of its own limits counts that work.
pub fn check_multiples(grammar: &str) -> Result<(), String> {
    // Inside a string, these quotes would be escaped.
    let values = grammar.split(r#""multipleOf":"#).skip(1);
    let steps: Vec<f64> = values.filter_map(|rest| rest.split([',', '}']).next()?.parse().ok()).collect();
    let whole =
        |step: f64, places| Some(step * 10f64.powi(places)).filter(|step| (step - step.round()).abs() < step * 1e-12);
    let common_multiple = |places| {
        steps.iter().try_fold(1, |common: u64, &step| {
            let step = whole(step, places)?.round() as u64;
            (common / common.gcd(&step)).checked_mul(step)
        })
    };
    match (0..10).find_map(common_multiple) {
        Some(common) if common <= REMAINDERS_MAX || common == 10u64.pow(common.ilog10()) => Ok(()),
        _ => Err(format!(
            "each multipleOf must be positive, and their least common multiple, without a decimal point, at most {REMAINDERS_MAX}"
        )),
    }
}
