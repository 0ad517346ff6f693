//! The requests, and the clients that send them over and over and compare every byte.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};

use crate::bench;
use crate::driver::{Endpoint, Timeline};

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Case {
    body: Value,
    expected: String,
}

/// One reply under faults.
pub struct Reply {
    pub arrivals: Vec<Instant>,
    /// Why it failed.
    pub failure: Option<String>,
    /// Where it first differs from the undisturbed one.
    pub difference: Option<String>,
}

/// Asks all at once, so that the server has used all the memory that this load needs.
pub async fn cases(url: &str, seed: u64, count: usize, tokens: u32) -> Result<Vec<Case>> {
    let (endpoint, mut rng) = (Endpoint::new(url)?, Rng::with_seed(seed));
    let case = async |body: Value| {
        let (timeline, expected) = ask(&endpoint, &body).await;
        timeline.completed().context("a request fails even undisturbed").map(|_| Case { body, expected })
    };
    try_join_all((0..count).map(|index| case(body(index, tokens, &mut rng)))).await
}

/// Between them they hold back stop strings, count penalties, and carry log-probabilities and token ids.
fn body(index: usize, tokens: u32, rng: &mut Rng) -> Value {
    let mut body = json!({
        "prompt": bench::words(rng.u64(..), rng.usize(2..12)), "max_tokens": rng.u32(tokens.div_ceil(2)..=tokens),
        "seed": rng.u64(..), "ignore_eos": true,
    });
    match index % 4 {
        0 => body["stop"] = json!(["e never ends", " and so on for ever", "a, b, c"]),
        1 => body["logprobs"] = 2.into(),
        2 => body["frequency_penalty"] = 0.1.into(),
        _ => body["return_token_ids"] = true.into(),
    }
    body
}

/// Each client's replies. Every other one keeps its connection, and the rest connect anew for each request.
pub async fn run(url: &str, cases: &[Case], clients: usize, is_over: &AtomicBool) -> Result<Vec<Vec<Reply>>> {
    let client = async |index: usize| {
        let (mut endpoint, mut replies) = (None, Vec::new());
        for case in cases.iter().cycle().skip(index).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            let kept = endpoint.take().filter(|_| index.is_multiple_of(2));
            let endpoint = endpoint.insert(kept.map_or_else(|| Endpoint::new(url), Ok)?.with_timeout(TIMEOUT));
            let (Timeline { arrivals, failure, .. }, events) = ask(endpoint, &case.body).await;
            let difference = difference(&case.expected, &events, failure.is_some());
            if failure.is_some() {
                // A server that has gone would otherwise be asked thousands of times a second.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            replies.push(Reply { arrivals, failure: failure.map(|failure| failure.to_string()), difference });
        }
        Ok(replies)
    };
    join_all((0..clients).map(client)).await.into_iter().collect()
}

/// The events come without their id and time, which differ from run to run, as long as those stay the first event's.
/// The usage comes without its last number, the cached tokens, which depends on the requests before.
async fn ask(endpoint: &Endpoint, body: &Value) -> (Timeline, String) {
    let (mut events, mut identity) = (String::new(), None);
    let timeline = endpoint.stream(body, Instant::now(), |event| {
        let identity: &String = identity.get_or_insert_with(|| event.data.split("\"model\"").take(1).collect());
        let data = event.data.strip_prefix(identity).unwrap_or(event.data);
        events.extend([data.split_once("\"cached_tokens\":").map_or(data, |(before, _)| before), "\n"]);
    });
    (timeline.await, events)
}

/// A reply that has failed is wrong only if its events before that are.
fn difference(expected: &str, actual: &str, has_failed: bool) -> Option<String> {
    let actual = actual.lines().filter(|event| !event.starts_with("{\"error\""));
    let actual = actual.map(Some).chain((!has_failed).then_some(None));
    let mut pairs = expected.lines().map(Some).chain([None]).zip(actual).enumerate();
    let (index, (expected, actual)) = pairs.find(|(_, (expected, actual))| expected != actual)?;
    Some(format!("event {index} is {}, but should be {}", actual.unwrap_or("missing"), expected.unwrap_or("absent")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_missing_or_repeated_event_is_a_difference() {
        assert_eq!(difference("a\nb\n", "a\nb\n", false), None);
        assert_eq!(difference("a\nb\n", "a\n{\"error\":1}\n", true), None);
        for (actual, has_failed) in [("a\nc\n", false), ("a\n", false), ("a\nb\nb\n", false), ("a\na\n", true)] {
            assert!(difference("a\nb\n", actual, has_failed).is_some(), "{actual}");
        }
    }
}
