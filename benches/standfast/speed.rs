use std::time::Instant;

use anyhow::{Context, Result};
use standfast_control::DeviceName;
use standfast_device::{Format, Matrix, Op, Program, Target};
use standfast_ipc::SealedBytes;
use standfast_loadtest::Server;

use crate::{Chats, fresh_prompt, machine};

const ROUNDS: usize = 3;
const TOKENS: u32 = 48;
const STREAMS: usize = 8;
const SHORT_PROMPT_WORDS: usize = 4;
const LONG_PROMPT_WORDS: usize = 460;

type Measure = fn(&Chats) -> Result<f64>;
/// Tokens a second, on so many threads.
type Limit = fn(&Server, usize) -> Result<Option<f64>>;

/// The servers take turns within each round, so that the machine's noise falls on all of them alike.
pub fn run(ours: &Server, threads: usize, peers: &[String]) -> Result<()> {
    let servers: Vec<_> = [&ours.client.url].into_iter().chain(peers).collect();
    servers.iter().try_for_each(|url| decode(&Chats::new(url)?).map(drop))?;
    let measures = [
        ("decode", decode as Measure, Some(decode_limit as Limit)),
        ("prompt", prompt, Some(prompt_limit)),
        ("8 streams", streams, None),
    ];
    let is_on_cpu = ours.status()?.models[0].device == DeviceName::Cpu;
    for (name, measure, limit) in measures {
        let (mut best, mut limits) = (vec![0.0; servers.len()], Vec::new());
        for _ in 0..ROUNDS {
            if let Some(limit) = limit.filter(|_| is_on_cpu) {
                limits.extend(limit(ours, threads)?);
            }
            for (url, best) in servers.iter().zip(&mut best) {
                // New connections, because a server may close the old ones while the others take their turns.
                *best = measure(&Chats::new(url)?)?.max(*best);
            }
        }
        print!("{name:10} {:7.1} tokens/s", best[0]);
        if let Some(fastest) = best[1..].iter().copied().reduce(f64::max) {
            print!("   {:.2} times the fastest peer of {:.1?}", best[0] / fastest, &best[1..]);
        }
        if let Some(limit) = limits.iter().copied().reduce(f64::max) {
            print!("   {:.0}% of the machine's limit, the best of {limits:.1?}", best[0] / limit * 100.0);
        }
        println!();
    }
    Ok(())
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

fn decode(server: &Chats) -> Result<f64> {
    let arrivals = server.one(&fresh_prompt(SHORT_PROMPT_WORDS), TOKENS, |_| ())?.arrivals;
    // Counts pieces of text. A token that gives none lowers the figure, and cannot raise it.
    Ok((arrivals.len() - 1) as f64 / (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs_f64())
}

fn prompt(server: &Chats) -> Result<f64> {
    let timeline = server.one(&fresh_prompt(LONG_PROMPT_WORDS), 2, |_| ())?;
    let prompt_tokens = timeline.usage.context("the reply has no usage")?.prompt_tokens;
    Ok(f64::from(prompt_tokens) / (timeline.first_token() - timeline.scheduled).as_secs_f64())
}

fn streams(server: &Chats) -> Result<f64> {
    let start = Instant::now();
    server.at_once(STREAMS, SHORT_PROMPT_WORDS, TOKENS)?;
    Ok(STREAMS as f64 * f64::from(TOKENS) / start.elapsed().as_secs_f64())
}
