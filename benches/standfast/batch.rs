//! What a batch does to its tenant's other requests.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use standfast_loadtest::{Client, Server, median, wait_for};

use crate::{Chats, body, fresh_prompt};

/// Of one word each. A batch of longer lines has fewer.
const LINES: usize = 20_000;
/// A token that ends its reply would also wait for the bill.
const REPLY_TOKENS: u32 = 4;
/// In words and in tokens: a batch that mostly prefills, and one that mostly decodes.
const LINE_LENGTHS: [(usize, u32); 2] = [(300, 8), (8, 200)];

pub fn run(server: &Server, requests: usize) -> Result<()> {
    let (client, chats) = (&server.client, Chats::new(&server.client.url)?);
    let cached = wholly_cached_prompt(&chats)?;
    // The pauses let the requests arrive at any point of a step.
    let waits_ms = || {
        let mut waits = [Vec::new(), Vec::new()];
        for _ in 0..requests {
            for (prompt, waits) in [fresh_prompt(4), cached.clone()].iter().zip(&mut waits) {
                thread::sleep(Duration::from_millis(fastrand::u64(100..300)));
                let timeline = chats.one(prompt, REPLY_TOKENS, |_| ())?;
                waits.push((timeline.first_token() - timeline.scheduled).as_secs_f64() * 1000.0);
            }
        }
        anyhow::Ok(waits.map(|waits| [median(&waits), waits.iter().sum::<f64>() / waits.len() as f64]))
    };
    let usual = waits_ms()?;
    println!("first token alone, median and mean: fresh {:.1?} ms, cached {:.1?} ms", usual[0], usual[1]);
    for (words, tokens) in LINE_LENGTHS {
        let (path, rows) = (start(client, words, tokens)?, || server.metric("standfast_step_tokens_total"));
        let (rows_before, started) = (rows()?, Instant::now());
        let beside = waits_ms()?;
        let rate = (rows()? - rows_before) / started.elapsed().as_secs_f64();
        ensure!(client.get(&path)?.json["status"] == "in_progress", "the batch has ended too soon");
        println!("beside lines of {words} words and {tokens} tokens, with {rate:.0} rows started a second:");
        for (name, (usual, beside)) in ["fresh", "cached"].into_iter().zip(usual.into_iter().zip(beside)) {
            println!("  {name}: {beside:.1?} ms, {:.2?} times the usual", [beside[0] / usual[0], beside[1] / usual[1]]);
        }
        client.post(&format!("{path}/cancel"), &json!({}))?;
        wait_for_status(client, &path, "cancelled")?;
    }
    Ok(())
}

/// A prompt of which only the last token is computed again, which has the shortest wait there is.
fn wholly_cached_prompt(chats: &Chats) -> Result<String> {
    let mut prompt = fresh_prompt(40);
    for _ in 0..200 {
        if chats.one(&prompt, 1, |_| ())?.usage.is_some_and(|usage| usage.prompt_tokens % 32 == 1) {
            return Ok(prompt);
        }
        prompt += if fastrand::bool() { " a" } else { "1" };
    }
    anyhow::bail!("no prompt has the right length")
}

/// Returns the batch's path, once its lines are running.
fn start(client: &Client, words: usize, tokens: u32) -> Result<String> {
    let endpoint = "/v1/chat/completions";
    let line = |index: usize| {
        let body = body(&fresh_prompt(words), tokens);
        json!({"custom_id": index.to_string(), "method": "POST", "url": endpoint, "body": body}).to_string() + "\n"
    };
    let lines = String::from_iter((0..LINES / words.isqrt()).map(line));
    let file = client.upload(lines.as_bytes())?.json;
    let batch = json!({"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"});
    let batch: Value = client.post("/v1/batches", &batch)?.json;
    let path = format!("/v1/batches/{}", batch["id"].as_str().with_context(|| format!("{file} {batch}"))?);
    wait_for_status(client, &path, "in_progress").map(|()| path)
}

fn wait_for_status(client: &Client, path: &str, status: &str) -> Result<()> {
    wait_for(status, || (client.get(path).ok()?.json["status"] == status).then_some(()))
}
