use std::time::Instant;

use anyhow::{Context, Result};

use crate::{Chats, fresh_prompt};

const ROUNDS: usize = 3;
const TOKENS: u32 = 48;
const STREAMS: usize = 8;
const SHORT_PROMPT_WORDS: usize = 4;
const LONG_PROMPT_WORDS: usize = 460;

type Measure = fn(&Chats) -> Result<f64>;

/// The servers take turns within each round, so that the machine's noise falls on all of them alike.
pub fn run(ours: &str, peers: &[String]) -> Result<()> {
    let servers: Vec<_> = [ours].into_iter().chain(peers.iter().map(String::as_str)).collect();
    servers.iter().try_for_each(|url| decode(&Chats::new(url)?).map(drop))?;
    for (name, measure) in [("decode", decode as Measure), ("prompt", prompt), ("8 streams", streams)] {
        let mut best = vec![0.0; servers.len()];
        for _ in 0..ROUNDS {
            for (url, best) in servers.iter().zip(&mut best) {
                // New connections, because a server may close the old ones while the others take their turns.
                *best = measure(&Chats::new(url)?)?.max(*best);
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
