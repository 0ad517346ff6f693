//! The requests, and their undisturbed replies.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::{try_join, try_join_all};
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::{Connection, End, HangUp};
use crate::bench;
use crate::driver::Usage;

pub struct Case {
    pub streamed: Expected,
    pub whole: Expected,
    pub usage: Usage,
    /// How many tokens a client has been sent, once it has this many of the stream's events. Unless the events have
    /// token ids it is a range, since a token may have no text, or text that is held back.
    pub tokens_sent: Vec<RangeInclusive<u32>>,
}

pub struct Expected {
    pub body: String,
    pub events: Vec<String>,
}

/// Asks all at once, so that the server has used all the memory that this load needs.
pub async fn record(connection: &Connection, seed: u64, count: usize, tokens: u32) -> Result<Vec<Case>> {
    let mut rng = Rng::with_seed(seed);
    try_join_all((0..count).map(|index| Case::record(connection, body(index, tokens, &mut rng)))).await
}

/// Between them they hold back stop strings, count penalties, follow a schema, and carry log-probabilities and ids.
fn body(index: usize, tokens: u32, rng: &mut Rng) -> Value {
    let mut body = json!({
        "prompt": bench::words(rng.u64(..), rng.usize(2..12)), "max_tokens": rng.u32(tokens.div_ceil(2)..=tokens),
        "seed": rng.u64(..) >> 1, "ignore_eos": true, "return_token_ids": index % 2 == 1,
    });
    match index % 5 {
        0 => body["stop"] = json!(["e never ends", " and so on for ever", "a, b, c"]),
        1 => {
            let word = json!({"type": "string", "minLength": 3, "maxLength": 12});
            let schema = json!({"type": "array", "items": word, "minItems": 10, "maxItems": 20});
            body["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "words", "schema": schema}});
        }
        2 => body["logprobs"] = 2.into(),
        3 => body["frequency_penalty"] = 0.1.into(),
        _ => {}
    }
    body
}

impl Case {
    async fn record(connection: &Connection, mut body: Value) -> Result<Self> {
        let whole = Expected::record(connection, body.to_string());
        (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let (whole, streamed) = try_join(whole, Expected::record(connection, body.to_string())).await?;
        body["return_token_ids"] = true.into();
        let with_ids = Expected::record(connection, body.to_string()).await?;
        let usage = Usage::deserialize(&parse(&whole.events[0])["usage"]).context("a reply has no usage")?;
        Ok(Self { tokens_sent: tokens_sent(&streamed.events, &with_ids.events), streamed, whole, usage })
    }
}

impl Expected {
    async fn record(connection: &Connection, body: String) -> Result<Self> {
        let received = connection.send(&body, HangUp::Never, || ()).await;
        let is_whole = received.end == End::Whole && !received.events.is_empty();
        ensure!(is_whole, "a request fails even undisturbed: {:?}", received.end);
        Ok(Self { body, events: received.events.into_iter().map(|(_, event)| event).collect() })
    }

    /// Where the events first differ from these. Those of a reply that broke off need only begin as these do.
    pub fn difference<'a>(&self, events: impl Iterator<Item = &'a str>, is_whole: bool) -> Option<String> {
        let actual = events.map(Some).chain(is_whole.then_some(None));
        let mut pairs = self.events.iter().map(|event| Some(event.as_str())).chain([None]).zip(actual).enumerate();
        let (index, (expected, actual)) = pairs.find(|(_, (expected, actual))| expected != actual)?;
        let (actual, expected) = (actual.unwrap_or("missing"), expected.unwrap_or("absent"));
        let same = actual.chars().zip(expected.chars()).take_while(|(left, right)| left == right).count();
        let excerpt = |event: &str| String::from_iter(event.chars().skip(same.saturating_sub(20)).take(60));
        Some(format!("event {index} has `{}` for `{}`", excerpt(actual), excerpt(expected)))
    }
}

/// An event has lost its start.
fn parse(event: &str) -> Value {
    serde_json::from_str(&format!("{{{event}")).unwrap_or_default()
}

/// After no event and after each: the bytes of text so far, and the token ids.
fn totals(events: &[String]) -> Vec<(usize, u32)> {
    let mut totals = vec![(0, 0)];
    for event in events.iter().map(|event| parse(event)) {
        let (choice, (bytes, ids)) = (&event["choices"][0], totals[totals.len() - 1]);
        let new_ids = choice["token_ids"].as_array().map_or(0, Vec::len) as u32;
        totals.push((bytes + choice["text"].as_str().map_or(0, str::len), ids + new_ids));
    }
    totals
}

fn tokens_sent(events: &[String], with_ids: &[String]) -> Vec<RangeInclusive<u32>> {
    let (has_ids, known) = (events == with_ids, totals(with_ids));
    let range = |(bytes, ids)| {
        let least = known.iter().find(|total| total.0 >= bytes).map_or(0, |total| total.1);
        let most = known.iter().rfind(|total| total.0 <= bytes).map_or(0, |total| total.1);
        if has_ids { ids..=ids } else { least..=most.max(least) }
    };
    totals(events).into_iter().map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_missing_or_repeated_event_is_a_difference() {
        let expected = Expected { body: String::new(), events: vec!["a".into(), "b".into()] };
        let difference = |events: &str, is_whole| expected.difference(events.split(' '), is_whole);
        assert_eq!([difference("a b", true), difference("a", false)], [None, None]);
        for (events, is_whole) in [("a c", true), ("a", true), ("a b b", true), ("a a", false), ("a b b", false)] {
            assert!(difference(events, is_whole).is_some(), "{events}");
        }
    }

    #[test]
    fn tokens_are_counted_by_their_ids_or_bounded_by_their_text() {
        let event = |text: &str, ids: &str| format!(r#""choices":[{{"text":"{text}","token_ids":{ids}}}]}}"#);
        let with_ids = [event("", "[]"), event("a", "[1]"), event("", "[2]"), event("é", "[3]")];
        assert_eq!(tokens_sent(&with_ids, &with_ids), [0..=0, 0..=0, 1..=1, 2..=2, 3..=3]);
        assert_eq!(tokens_sent(&[event("a", "null"), event("é", "null")], &with_ids), [0..=0, 1..=2, 3..=3]);
    }
}
