//! What a schema costs. The same request runs with and without it, in turn, and is cut at the same length.

use std::slice;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use standfast_loadtest::{Server, bench, median};

use crate::{Chats, body};

const ROUNDS: usize = 15;
const REPLY_TOKENS: u32 = 128;

pub fn run(server: &Server) -> Result<()> {
    let chats = Chats::new(&server.client.url)?;
    let free = body(
        "List twenty people in JSON, each with a name, an age, a birthday, a role and a short biography.",
        REPLY_TOKENS,
    );
    let mut bound = free.clone();
    bound["response_format"] = json!({"type": "json_schema", "json_schema": {"name": "people", "schema": people()}});
    for streams in [1, 8] {
        let seconds = |body: &Value| {
            let bodies = (0..streams).map(|_| (Some(Duration::ZERO), body.clone()));
            let samples =
                chats.runtime.block_on(bench::send_all(slice::from_ref(&chats.endpoint), bodies, streams, None));
            let timelines = samples.into_iter().map(|sample| chats.whole(sample.timeline, REPLY_TOKENS));
            let times =
                timelines.map(|timeline| timeline.map(|timeline| (timeline.ended - timeline.scheduled).as_secs_f64()));
            times.collect::<Result<Vec<_>>>().map(|times| median(&times))
        };
        let pairs = (0..ROUNDS).map(|_| Ok((seconds(&free)?, seconds(&bound)?))).collect::<Result<Vec<_>>>()?;
        let token_ms = median(&Vec::from_iter(pairs.iter().map(|(free, _)| free * 1000.0 / f64::from(REPLY_TOKENS))));
        let added = median(&Vec::from_iter(pairs.iter().map(|(free, bound)| (bound / free - 1.0) * 100.0)));
        println!("{streams} at once: {token_ms:.1} ms a token, and {added:+.1}% with the schema");
    }
    Ok(())
}

fn people() -> Value {
    let fields = json!({
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "birthday": {"type": "string", "format": "date"},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "biography": {"type": "string", "maxLength": 200},
    });
    let required = ["name", "age", "birthday", "role", "biography"];
    let person = json!({"type": "object", "properties": fields, "required": required, "additionalProperties": false});
    json!({"type": "array", "items": person, "minItems": 20})
}
