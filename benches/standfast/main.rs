//! The benchmarks behind `docs/reference/performance.md`. Each starts its own server and measures it over HTTP.

mod abuse;
mod batch;
mod embeddings;
mod footprint;
mod gateway;
mod machine;
mod monitoring;
mod overhead;
mod pause;
mod perplexity;
mod scaling;
mod schema;
mod shortcuts;
mod speed;
mod tenants;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use serde_json::{Value, json};
use standfast_control::ExecutorModel;
use standfast_device::Program;
use standfast_loadtest::chaos::Fault;
use standfast_loadtest::driver::{self, Endpoint, Event, Timeline};
use standfast_loadtest::{Launch, Server, bench};
use tokio::runtime::Runtime;

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench standfast --")]
struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
    #[arg(long, global = true, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, global = true, default_value_t = 2)]
    threads: usize,
    #[arg(long, global = true, default_value = "cpu")]
    device: String,
    #[arg(long, global = true)]
    quantize: Option<String>,
    #[arg(long, global = true, default_value = "auto")]
    cpu_kernels: String,
    /// More flags for the server, with spaces between them, such as '--kv-format q8_0'; may be repeated
    #[arg(long, global = true, value_name = "FLAGS", allow_hyphen_values = true)]
    server_flags: Vec<String>,
    /// Another build of the server, to compare with
    #[arg(long, global = true, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_standfast"))]
    binary: PathBuf,
    /// Passed by cargo
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Tokens a second: decode, prompt and 8 streams, or a long prompt and decoding after it
    Speed(speed::Flags),
    /// How well the weights predict a text
    Perplexity {
        text: PathBuf,
        /// Of 512 tokens
        #[arg(long, default_value_t = 40)]
        chunks: usize,
    },
    /// The first token of a long prompt, fresh and repeated
    Cache,
    /// Decoding with and without speculation
    Speculation {
        /// Measure prose with this draft model, for one stream and for 8
        #[arg(long, value_name = "SOURCE")]
        draft_model: Option<String>,
        /// Pairs of replies for each figure [default: 15, or 3 with a draft model]
        #[arg(long)]
        rounds: Option<NonZeroUsize>,
    },
    /// Decoding with and without a JSON schema
    Schema,
    /// Texts a second, beside sentence-transformers; use it with an encoder
    Embeddings {
        /// An interpreter that has sentence-transformers
        #[arg(long, value_name = "FILE")]
        python: PathBuf,
    },
    /// Ten times the context, and ten times the streams
    Scaling,
    /// Requests a second, and their latency; use it with synthetic:tiny
    Gateway,
    /// The pause that a fault adds to a stream
    Pause {
        #[arg(long, default_value = "kill-executor")]
        fault: Fault,
        #[arg(long, default_value_t = 21)]
        times: usize,
    },
    /// What the journal, the standbys and the connection logs cost while nothing fails
    Overhead,
    /// What placement pays for its readings; use it with a GPU
    Monitoring,
    /// Memory after load, and processor time when idle
    Footprint,
    /// A quiet tenant's first token, beside another's 150 long requests
    Flood,
    /// A request's first token, fresh and cached, alone and beside a batch
    Batch {
        /// For each figure
        #[arg(long, default_value_t = 30)]
        requests: usize,
    },
    /// A quiet tenant's first token and token gap, and the gateway's memory, beside each kind of abuse
    Abuse {
        /// For each kind. The largest replies come to their end only with synthetic:tiny, and more time
        #[arg(long, default_value_t = 12)]
        seconds: u64,
        /// The kinds with this in their name
        #[arg(long, value_name = "TEXT", default_value = "")]
        only: String,
    },
    /// The tokens of two saturating tenants with the weights 3 and 1
    Shares {
        /// Give each an executor of its own
        #[arg(long)]
        dedicated: bool,
    },
    /// Requests a second with 10 tenants and with 10,000; use it with synthetic:tiny
    Admission,
}

fn main() -> Result<()> {
    let Arguments { benchmark, model, threads, device, quantize, cpu_kernels, server_flags, binary, .. } =
        Arguments::parse();
    let start = |flags: &[&str]| {
        Launch::new(&binary)?
            .end_at_interrupt()?
            .args(["--model", &model, "--device", &device, "--cpu-kernels", &cpu_kernels])
            .args(["--threads", &threads.to_string()])
            .args(flags)
            .args(quantize.iter().flat_map(|format| ["--quantize", format]))
            .args(server_flags.iter().flat_map(|flags| flags.split_whitespace()))
            .start()
    };
    // How well draft tokens do depends on the text, so all other figures are without them.
    let plain = ["--no-speculation"];
    let mut server = start(&plain)?;
    println!("{model}, {threads} threads, {} kernels", server.status()?.models[0].kernels);
    match benchmark {
        Benchmark::Speed(flags) => speed::run(&server, threads, &flags),
        Benchmark::Perplexity { text, chunks } => perplexity::run(&server, threads, &text, chunks),
        Benchmark::Cache => shortcuts::cache(&server),
        Benchmark::Speculation { draft_model: None, rounds } => {
            shortcuts::speculation([&server, &start(&[])?], rounds.map_or(15, usize::from))
        }
        Benchmark::Speculation { draft_model: Some(source), rounds } => {
            shortcuts::draft_model([&server, &start(&["--draft-model", &source])?], rounds.map_or(3, usize::from))
        }
        Benchmark::Schema => schema::run(&server),
        Benchmark::Embeddings { python } => embeddings::run(&server, &model, threads, &python),
        Benchmark::Scaling => scaling::run(&server),
        Benchmark::Gateway => gateway::run(&server),
        Benchmark::Pause { fault, times } => pause::run(&server, fault, times),
        Benchmark::Overhead => overhead::run(&server),
        Benchmark::Monitoring => monitoring::run(&server),
        Benchmark::Footprint => footprint::run(&server),
        Benchmark::Flood => tenants::flood(&server),
        Benchmark::Batch { requests } => batch::run(&server, requests),
        Benchmark::Abuse { seconds, only } => abuse::run(&mut server, Duration::from_secs(seconds), &only),
        Benchmark::Shares { dedicated } => tenants::shares(&server, dedicated),
        Benchmark::Admission => tenants::admission([server, start(&plain)?]),
    }
}

fn program(server: &Server) -> Result<Program> {
    Ok(server.shared_memory("model")?.read_json::<ExecutorModel<Program>>()?.program)
}

/// Streamed, greedy chats with one server, sent by the driver of `standfast bench`. Dropping it closes its connections.
struct Chats {
    endpoint: Endpoint,
    runtime: Runtime,
}

impl Chats {
    fn new(url: &str) -> Result<Self> {
        Ok(Self { endpoint: Endpoint::new(url)?, runtime: driver::runtime()? })
    }

    fn with_key(url: &str, key: &str) -> Result<Self> {
        Ok(Self { endpoint: Endpoint::new(url)?.with_key(key)?, runtime: driver::runtime()? })
    }

    fn one(&self, prompt: &str, tokens: u32, on_event: impl FnMut(Event)) -> Result<Timeline> {
        self.whole(self.runtime.block_on(self.endpoint.stream(&body(prompt, tokens), Instant::now(), on_event)), tokens)
    }

    fn at_once(&self, streams: usize, prompt_words: usize, tokens: u32) -> Result<()> {
        let bodies = (0..streams).map(|_| (Some(Duration::ZERO), body(&fresh_prompt(prompt_words), tokens)));
        let samples = self.runtime.block_on(bench::send_all(slice::from_ref(&self.endpoint), bodies, streams, None));
        samples.into_iter().try_for_each(|sample| self.whole(sample.timeline, tokens).map(drop))
    }

    /// A reply that fell short would flatter its server.
    fn whole(&self, timeline: Timeline, tokens: u32) -> Result<Timeline> {
        let timeline = timeline.completed().with_context(|| self.endpoint.url())?;
        let is_whole = timeline.usage.is_some_and(|usage| usage.completion_tokens == tokens);
        ensure!(is_whole && !timeline.arrivals.is_empty(), "{} gave {:?}", self.endpoint.url(), timeline.usage);
        Ok(timeline)
    }
}

fn body(prompt: &str, tokens: u32) -> Value {
    let messages = json!([{"role": "user", "content": prompt}]);
    json!({"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": true})
}

/// About `words` tokens that no server has seen, and that ask for a long answer.
fn fresh_prompt(words: usize) -> String {
    format!("{}. Write a very long story with these words.", bench::words(fastrand::u64(..), words))
}
