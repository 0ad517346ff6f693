use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Context, Result};
use standfast_control::DeviceName;
use standfast_device::{Format, Matrix, Op, Program, Target};
use standfast_ipc::SealedBytes;
use standfast_loadtest::Server;
use standfast_loadtest::driver::Timeline;

use crate::{Chats, fresh_prompt, machine};

const TOKENS: u32 = 48;
const STREAMS: usize = 8;
const SHORT_PROMPT_WORDS: usize = 4;
const PROMPT_WORDS: usize = 460;

#[derive(clap::Args)]
pub struct Flags {
    /// Another server with the same model; the fastest of several counts for each figure
    #[arg(long, value_name = "URL")]
    peer: Vec<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "decode,prompt,streams")]
    only: Vec<Measure>,
    /// Each server keeps its best
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// In the long prompt, which has about 40 more tokens than words
    #[arg(long, default_value_t = 5960)]
    long_words: usize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Measure {
    Decode,
    Prompt,
    Streams,
    /// A long prompt, and decoding after it
    Long,
}

impl Measure {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Decode => &["decode"],
            Self::Prompt => &["prompt"],
            Self::Streams => &["8 streams"],
            Self::Long => &["long prompt", "then decode"],
        }
    }

    /// Tokens a second, for each of its names. It opens new connections, because a server may close the old ones while
    /// the others take their turns.
    fn take(self, url: &str, flags: &Flags) -> Result<Vec<f64>> {
        let server = Chats::new(url)?;
        let chat = |words, tokens| server.one(&fresh_prompt(words), tokens, |_| ());
        Ok(match self {
            Self::Decode => vec![decode_rate(&chat(SHORT_PROMPT_WORDS, TOKENS)?)],
            Self::Prompt => vec![prompt_rate(&chat(PROMPT_WORDS, 2)?)?],
            Self::Streams => vec![streams(&server)?],
            Self::Long => {
                let timeline = chat(flags.long_words, TOKENS)?;
                vec![prompt_rate(&timeline)?, decode_rate(&timeline)]
            }
        })
    }

    /// Tokens a second, on so many threads.
    fn limit(self, server: &Server, threads: usize) -> Result<Option<f64>> {
        match self {
            Self::Decode => decode_limit(server, threads),
            Self::Prompt => prompt_limit(server, threads),
            Self::Streams | Self::Long => Ok(None),
        }
    }
}

/// The servers take turns within each round, so that the machine's noise falls on all of them alike.
pub fn run(ours: &Server, threads: usize, flags: &Flags) -> Result<()> {
    let servers: Vec<_> = [&ours.client.url].into_iter().chain(&flags.peer).collect();
    servers.iter().try_for_each(|url| Measure::Decode.take(url, flags).map(drop))?;
    let is_on_cpu = ours.status()?.models[0].device == DeviceName::Cpu;
    for measure in &flags.only {
        let (mut best, mut limits) = (vec![vec![0.0; servers.len()]; measure.names().len()], Vec::new());
        for _ in 0..flags.rounds.get() {
            if is_on_cpu {
                limits.extend(measure.limit(ours, threads)?);
            }
            for (server, url) in servers.iter().enumerate() {
                for (best, rate) in best.iter_mut().zip(measure.take(url, flags)?) {
                    best[server] = rate.max(best[server]);
                }
            }
        }
        for (name, best) in measure.names().iter().zip(best) {
            report(name, &best, &limits);
        }
    }
    Ok(())
}

/// `best` has our server's figure, and then the peers'.
fn report(name: &str, best: &[f64], limits: &[f64]) {
    print!("{name:11} {:7.1} tokens/s", best[0]);
    if let Some(fastest) = best[1..].iter().copied().reduce(f64::max) {
        print!("   {:.2} times the fastest peer of {:.1?}", best[0] / fastest, &best[1..]);
    }
    if let Some(limit) = limits.iter().copied().reduce(f64::max) {
        print!("   {:.0}% of the machine's limit, the best of {limits:.1?}", best[0] / limit * 100.0);
    }
    println!();
}

/// A token reads all weights once, except for unchosen experts and tables of embeddings that are not the output head.
fn decode_limit(server: &Server, threads: usize) -> Result<Option<f64>> {
    let weights = SealedBytes::map(&server.shared_memory("weights")?)?;
    let bytes: usize = matrices(&crate::program(server)?.ops).map(|matrix| Target::Cpu.packed_bytes(&matrix)).sum();
    Ok(Some(machine::bandwidth(weights.bytes(), threads) / bytes as f64))
}

/// Attention counts for nothing here, so the true limit is lower.
fn prompt_limit(server: &Server, threads: usize) -> Result<Option<f64>> {
    let (weights, format) = layer_weights(&crate::program(server)?);
    Ok(machine::arithmetic(&server.status()?.models[0].kernels, format, threads).map(|peak| peak / weights))
}

/// How many weights each token of a prompt is multiplied by, and their format.
pub fn layer_weights(program: &Program) -> (f64, Format) {
    let end = program.ops.iter().take_while(|op| !matches!(op, Op::KeepOutputRows { .. })).count();
    let weights = |matrix: &Matrix| matrix.out_features * matrix.in_features * (1 + usize::from(matrix.is_gated()));
    // Routers and other small matrices stay in 16 bits.
    let format = matrices(&program.ops[..end]).max_by_key(weights).map_or(Format::Bf16, |matrix| matrix.format);
    (matrices(&program.ops[..end]).map(|matrix| weights(&matrix) as f64).sum(), format)
}

/// Those that one token is multiplied by. The first expert stands for each chosen one.
fn matrices(ops: &[Op]) -> impl Iterator<Item = Matrix> {
    ops.iter().flat_map(|op| match *op {
        Op::Project { matrix, .. } | Op::ProjectPart { matrix, .. } | Op::ProjectAdd { matrix, .. } => vec![matrix],
        Op::Experts { experts, .. } => [experts.up, experts.down].repeat(experts.chosen),
        _ => Vec::new(),
    })
}

/// It counts pieces of text. A token that gives none lowers the figure, and cannot raise it.
fn decode_rate(Timeline { arrivals, .. }: &Timeline) -> f64 {
    (arrivals.len() - 1) as f64 / (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs_f64()
}

fn prompt_rate(timeline: &Timeline) -> Result<f64> {
    let prompt_tokens = timeline.usage.context("the reply has no usage")?.prompt_tokens;
    Ok(f64::from(prompt_tokens) / (timeline.first_token() - timeline.scheduled).as_secs_f64())
}

fn streams(server: &Chats) -> Result<f64> {
    let start = Instant::now();
    server.at_once(STREAMS, SHORT_PROMPT_WORDS, TOKENS)?;
    Ok(STREAMS as f64 * f64::from(TOKENS) / start.elapsed().as_secs_f64())
}
