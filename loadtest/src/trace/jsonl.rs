//! Mooncake's form: an object on each line, with `timestamp` in ms, `input_length`, `output_length` and `hash_ids`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::field::Fields;
use super::{Record, number, quoted};

pub fn read(text: &str) -> Result<Vec<Record>> {
    let record = |(line, object)| record(line, object).with_context(|| format!("line {line}"));
    if text.trim_start().starts_with('[') {
        return elements(text)?.into_iter().map(record).collect();
    }
    let lines = (1..).zip(text.lines().map(|line| line.trim().trim_end_matches(',')));
    lines.filter(|(_, object)| !object.is_empty()).map(record).collect()
}

/// The elements of one array, each with the line that it starts on.
fn elements(text: &str) -> Result<Vec<(usize, &str)>> {
    let elements: Vec<&RawValue> =
        serde_json::from_str(text).map_err(|error| anyhow!("line {}: {}", error.line(), problem(&error)))?;
    let (mut line, mut counted_bytes) = (1, 0);
    let located = elements.into_iter().map(|element| {
        let start = element.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[counted_bytes..start].matches('\n').count();
        counted_bytes = start;
        (line, element.get())
    });
    Ok(located.collect())
}

fn record(line: usize, object: &str) -> Result<Record> {
    let object: Map<_, _> = serde_json::from_str(object).map_err(|error| anyhow!(problem(&error)))?;
    let (names, values): (Vec<_>, Vec<_>) = object.iter().map(|(name, value)| (name.as_str(), value)).unzip();
    let fields = Fields::among(&names)?;
    let tokens = |place: usize| number::tokens(&text(values[place]), ',').with_context(|| quoted(names[place]));
    let blocks = match fields.blocks.map(|place| values[place]) {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(ids)) => ids.iter().map(|id| number::block_id(&text(id))).collect::<Result<_>>()?,
        Some(other) => bail!("hash_ids must be a list, but is {}", quoted(&other.to_string())),
    };
    Ok(Record {
        line,
        time: text(values[fields.time]),
        time_unit: fields.time_unit.or(Some(Duration::from_millis(1))),
        prompt_tokens: tokens(fields.prompt)?,
        output_tokens: tokens(fields.output)?,
        blocks,
    })
}

/// Numbers are read alike whether they are quoted or not.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

/// Without the parser's line, which counts from the start of what it was given.
fn problem(error: &serde_json::Error) -> String {
    if error.is_data() {
        return "it is not a JSON object".into();
    }
    let message = error.to_string();
    let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
    format!("it is not valid JSON at column {}: {problem}", error.column())
}
