//! Cost beside work, at ten times the context and ten times the streams.

use std::time::Instant;

use anyhow::{Context, Result};
use standfast_device::{Op, Program};
use standfast_loadtest::Server;

use crate::{Chats, fresh_prompt, speed};

const ROUNDS: usize = 3;
const TOKENS: u32 = 48;

pub fn run(server: &Server) -> Result<()> {
    let (chats, program) = (Chats::new(&server.client.url)?, crate::program(server)?);
    for words in [560, 5960] {
        let (mut prompt_s, mut token_s, mut tokens) = (f64::MAX, f64::MAX, 0.0);
        for _ in 0..ROUNDS {
            let timeline = chats.one(&fresh_prompt(words), TOKENS, |_| ())?;
            tokens = f64::from(timeline.usage.context("the reply has no usage")?.prompt_tokens);
            prompt_s = prompt_s.min((timeline.first_token() - timeline.scheduled).as_secs_f64());
            token_s = token_s.min((timeline.ended - timeline.first_token()).as_secs_f64() / f64::from(TOKENS - 1));
        }
        let work = tokens * (speed::layer_weights(&program).0 + attention_work(&program, tokens));
        println!(
            "{tokens:5} tokens: the prompt's {:.0} G multiply-adds take {prompt_s:.2} s, and then a token {:.1} ms",
            work / 1e9,
            token_s * 1000.0
        );
    }
    for streams in [6, 60] {
        let round = |_| {
            let start = Instant::now();
            chats.at_once(streams, 4, TOKENS).map(|()| start.elapsed())
        };
        let best = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or_default();
        println!("{streams:5} streams: {best:.2?}");
    }
    Ok(())
}

/// For the average token of a prompt. It meets each position that it sees twice: for the score, and for the value.
fn attention_work(program: &Program, tokens: f64) -> f64 {
    let work = |op: &Op| {
        let Op::Attend { attention, .. } = op else { return 0.0 };
        let layer = program.kv_layers[attention.kv_layer];
        let reach = layer.window.map_or(tokens, |window| tokens.min(window as f64));
        2.0 * (reach - reach * reach / tokens / 2.0) * (attention.heads * layer.head_dim) as f64
    };
    program.ops.iter().map(work).sum()
}
