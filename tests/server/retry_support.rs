//! Clients that lose their connections and come back, and what they must be billed.

use std::fs;
use std::io::{BufRead, BufReader};

use reqwest::blocking::{RequestBuilder, Response};
use serde_json::Value;
use standfast_journal::UsageState;
use standfast_loadtest::{Client, Reply, Server, TIMEOUT, wait_for};
use standfast_store::Month;

use crate::billing::ledger;

/// Each whole event of a stream as it was sent, until its end or the connection's. Dropping it hangs up.
pub struct RawEvents(BufReader<Response>);

/// A request with an idempotency key.
pub struct Keyed<'a> {
    pub key: &'a str,
    pub path: &'a str,
    pub body: Value,
}

impl Keyed<'_> {
    pub fn post(&self, client: &Client) -> Reply {
        read(self.request(client))
    }

    /// As a client that has so many events.
    pub fn post_after(&self, client: &Client, events: usize) -> Reply {
        read(self.request(client).header("Last-Event-ID", events - 1))
    }

    #[track_caller]
    pub fn stream(&self, client: &Client) -> RawEvents {
        RawEvents::of(self.request(client))
    }

    /// Adds the rest to the events of a stream that was cut.
    #[track_caller]
    pub fn resume(&self, client: &Client, seen: &[String]) -> String {
        let rest = self.post_after(client, seen.len());
        assert_eq!(rest.status, 200, "{}", rest.text);
        seen.concat() + &rest.text
    }

    fn request(&self, client: &Client) -> RequestBuilder {
        request(client, "POST", self.path).header("Idempotency-Key", self.key).body(self.body.to_string())
    }
}

impl RawEvents {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        Self(BufReader::new(response))
    }
}

impl Iterator for RawEvents {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let mut event = String::new();
        while !event.ends_with("\n\n") {
            self.0.read_line(&mut event).ok().filter(|&bytes| bytes > 0)?;
        }
        Some(event)
    }
}

pub fn request(client: &Client, method: &str, path: &str) -> RequestBuilder {
    let http = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build().unwrap();
    http.request(method.parse().unwrap(), format!("{}{path}", client.url)).bearer_auth(&client.key)
}

fn read(request: RequestBuilder) -> Reply {
    let response = request.send().unwrap();
    let (status, headers, text) = (response.status().as_u16(), response.headers().clone(), response.text().unwrap());
    Reply { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
}

pub fn data(event: &str) -> Value {
    serde_json::from_str(event.split_once("data: ").unwrap().1).unwrap()
}

/// Waits until the tenant `a` has these complete bills and no other, and the server's budget has counted just those.
#[track_caller]
pub fn assert_billed_once(server: &Server, completion_tokens: &[u64]) {
    let usage_state = UsageState::open(server.shared_memory("usage-state").unwrap()).unwrap();
    let look = || {
        let rows = Vec::from_iter(ledger(server).into_iter().filter(|row| row["tenant"] == "a"));
        let tokens = |field| Vec::from_iter(rows.iter().map(|row| row[field].as_u64().unwrap()));
        let (prompts, mut completions, mut expected) =
            (tokens("prompt_tokens"), tokens("completion_tokens"), completion_tokens.to_vec());
        completions.sort_unstable();
        expected.sort_unstable();
        let counted = usage_state.of("a").month_tokens(Month::of(jiff::Timestamp::now()).number());
        let is_right = rows.iter().all(|row| row["outcome"] == "complete")
            && completions == expected
            && counted == prompts.iter().chain(&completions).sum::<u64>();
        if is_right { Ok(()) } else { Err(format!("the budget has {counted}, and the ledger {rows:?}")) }
    };
    wait_for("the bills", || look().ok()).unwrap_or_else(|_| look().unwrap());
}

pub fn is_on_disk(server: &Server, text: &str) -> bool {
    let files = fs::read_dir(server.state_dir()).unwrap().flatten().filter(|file| file.path().is_file());
    files.flat_map(|file| fs::read(file.path())).any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
}
