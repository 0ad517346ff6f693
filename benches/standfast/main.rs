//! The benchmarks behind `docs/performance.md`. Each starts its own server and measures it over HTTP.

mod footprint;
mod pause;
mod speed;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use serde_json::{Value, json};
use standfast_loadtest::{Client, Launch};

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench standfast --")]
struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
    #[arg(long, global = true, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, global = true, default_value = "2")]
    threads: String,
    #[arg(long, global = true, default_value = "cpu")]
    device: String,
    /// Passed by cargo
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Tokens a second: decode, prompt and 8 streams
    Speed {
        /// Another server with the same model; the fastest of several counts for each figure
        #[arg(long, value_name = "URL")]
        peer: Vec<String>,
    },
    /// The pause that killing the executor adds to a stream
    Pause {
        #[arg(long, default_value_t = 21)]
        kills: usize,
    },
    /// Memory after load, and processor time when idle
    Footprint,
}

fn main() -> Result<()> {
    let Arguments { benchmark, model, threads, device, .. } = Arguments::parse();
    let server = Launch::new(env!("CARGO_BIN_EXE_standfast"))?
        .args(["--model", &model, "--threads", &threads, "--device", &device])
        .start()?;
    println!("{model}, {threads} threads, {} kernels", server.status()?.models[0].kernels);
    match benchmark {
        Benchmark::Speed { peer } => speed::run(&server.client, &peer),
        Benchmark::Pause { kills } => pause::run(&server, kills),
        Benchmark::Footprint => footprint::run(&server),
    }
}

/// One streamed, greedy chat, as its client saw it.
struct Timeline {
    sent: Instant,
    /// When each piece of text came.
    arrivals: Vec<Instant>,
    prompt_tokens: f64,
}

impl Timeline {
    /// `on_text` is told how many pieces have come.
    fn record(client: &Client, prompt: &str, tokens: usize, mut on_text: impl FnMut(usize)) -> Result<Self> {
        let messages = json!([{"role": "user", "content": prompt}]);
        let body = json!({"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": true});
        let (sent, mut arrivals, mut usage) = (Instant::now(), Vec::new(), Value::Null);
        for event in client.stream("/v1/chat/completions", &body)? {
            let event: Value = serde_json::from_str(&event?).unwrap_or_default();
            if event["choices"][0]["delta"]["content"].as_str().is_some_and(|text| !text.is_empty()) {
                arrivals.push(Instant::now());
                on_text(arrivals.len());
            }
            if event["usage"].is_object() {
                usage = event["usage"].clone();
            }
        }
        ensure!(usage["completion_tokens"] == tokens && !arrivals.is_empty(), "{} gave {usage}", client.url);
        Ok(Self { sent, arrivals, prompt_tokens: usage["prompt_tokens"].as_f64().context("the usage is incomplete")? })
    }
}

/// About `words` tokens that no server has seen, and that ask for a long answer.
fn fresh_prompt(words: usize) -> String {
    const WORDS: [&str; 12] = [
        "river", "stone", "winter", "garden", "letter", "horse", "window", "market", "silver", "forest", "bread",
        "ship",
    ];
    let words: Vec<_> = (0..words).map(|_| WORDS[fastrand::usize(..WORDS.len())]).collect();
    format!("{}. Write a very long story with these words.", words.join(" "))
}

/// Runs `streams` chats at once.
fn in_parallel(client: &Client, streams: usize, prompt_words: usize, tokens: usize) -> Result<()> {
    std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| Timeline::record(client, &fresh_prompt(prompt_words), tokens, |_| ()));
        let streams: Vec<_> = (0..streams).map(start).collect();
        streams.into_iter().try_for_each(|stream| stream.join().expect("no stream panics").map(drop))
    })
}
