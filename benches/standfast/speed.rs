use std::time::Instant;

use anyhow::Result;
use standfast_loadtest::Client;

use crate::{Timeline, fresh_prompt, in_parallel};

const ROUNDS: usize = 3;
const TOKENS: usize = 48;
const STREAMS: usize = 8;
const SHORT_PROMPT_WORDS: usize = 4;
const LONG_PROMPT_WORDS: usize = 460;

type Measure = fn(&Client) -> Result<f64>;

/// The servers take turns within each round, so that the machine's noise falls on all of them alike.
pub fn run(ours: &Client, peers: &[String]) -> Result<()> {
    let servers: Vec<_> = [ours.clone()].into_iter().chain(peers.iter().map(|url| Client::new(url))).collect();
    servers.iter().try_for_each(|server| decode(server).map(drop))?;
    for (name, measure) in [("decode", decode as Measure), ("prompt", prompt), ("8 streams", streams)] {
        let mut best = vec![0.0; servers.len()];
        for _ in 0..ROUNDS {
            for (server, best) in servers.iter().zip(&mut best) {
                *best = measure(server)?.max(*best);
            }
        }
        print!("{name:10} {:7.1} tokens/s", best[0]);
        if let Some(fastest) = best[1..].iter().copied().reduce(f64::max) {
            print!("   {:.2} times the fastest peer of {:.1?}", best[0] / fastest, &best[1..]);
        }
        println!();
    }
    Ok(())
}

fn decode(server: &Client) -> Result<f64> {
    let Timeline { arrivals, .. } = Timeline::record(server, &fresh_prompt(SHORT_PROMPT_WORDS), TOKENS, |_| ())?;
    // Counts pieces of text. A token that gives none lowers the figure, and cannot raise it.
    Ok((arrivals.len() - 1) as f64 / (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs_f64())
}

fn prompt(server: &Client) -> Result<f64> {
    let timeline = Timeline::record(server, &fresh_prompt(LONG_PROMPT_WORDS), 2, |_| ())?;
    Ok(timeline.prompt_tokens / (timeline.arrivals[0] - timeline.sent).as_secs_f64())
}

fn streams(server: &Client) -> Result<f64> {
    let start = Instant::now();
    in_parallel(server, STREAMS, SHORT_PROMPT_WORDS, TOKENS)?;
    Ok((STREAMS * TOKENS) as f64 / start.elapsed().as_secs_f64())
}
