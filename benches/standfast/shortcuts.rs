//! What the prefix cache and speculation save.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use standfast_loadtest::{Server, median};

use crate::{Chats, body, fresh_prompt};

const ROUNDS: usize = 5;
const PROMPT_WORDS: usize = 1460;
const REPLY_TOKENS: u32 = 200;
const STREAMS: usize = 8;
const STREAM_PROMPT_WORDS: usize = 10;
const STREAM_TOKENS: u32 = 48;

const PROSE: [&str; 3] = [
    "Write a long story about a lighthouse keeper who finds a letter.",
    "Explain in a few paragraphs why the sky is blue and sunsets are red.",
    "Write a letter to a friend about a week that you spent walking in the mountains.",
];

const MINUTES: &str = "The comittee met on Tuesday to review the plans for the new library. The architect showed three \
    designs, of which the second was the cheapest and the third had the most room for books. Several members worried \
    that the reading room would be too dark in winter, and asked weather the windows could be made larger. The \
    treasurer said that the budget would allow this if the garden were postponed by a year. After a short debate, the \
    members agreed to adopt the second design with larger windows. The secretary will write to the builders this week, \
    and ask for a firm price and a date on which the work can begin. The next meeting will be held in the town hall on \
    the first Monday of March, and all residents are welcome to atend. Anyone who wishes to speak should tell the \
    secretary a week before, so that there is time enough for every question.";

pub fn cache(server: &Server) -> Result<()> {
    let (chats, mut waits_ms, mut tokens) = (Chats::new(&server.client.url)?, [Vec::new(), Vec::new()], 0);
    for _ in 0..ROUNDS {
        let (prompt, mut texts) = (fresh_prompt(PROMPT_WORDS), [String::new(), String::new()]);
        for (text, waits_ms) in texts.iter_mut().zip(&mut waits_ms) {
            let timeline = chats.one(&prompt, 16, |event| text.extend(content(event.data)))?;
            waits_ms.push((timeline.first_token() - timeline.scheduled).as_secs_f64() * 1000.0);
            tokens = timeline.usage.map_or(0, |usage| usage.prompt_tokens);
        }
        ensure!(texts[0] == texts[1] && !texts[0].is_empty(), "the answers differ: {texts:?}");
    }
    let [fresh, repeated] = waits_ms.map(|waits_ms| median(&waits_ms));
    println!("{tokens} tokens: {fresh:.0} ms fresh, {repeated:.0} ms repeated; {:.1} times sooner", fresh / repeated);
    Ok(())
}

fn content(event: &str) -> Option<String> {
    serde_json::from_str::<Value>(event).ok()?["choices"][0]["delta"]["content"].as_str().map(String::from)
}

/// The first of the `servers` does not speculate.
pub fn speculation(servers: [&Server; 2], rounds: usize) -> Result<()> {
    let rewrite = format!("Rewrite this text with the spelling mistakes corrected. Change nothing else.\n\n{MINUTES}");
    for (task, prompt, temperature) in [("rewrite", &*rewrite, 0.0), ("prose", PROSE[0], 0.0), ("prose", PROSE[0], 0.8)]
    {
        compare(servers, task, &vec![request(prompt, REPLY_TOKENS, temperature); rounds])?;
    }
    Ok(())
}

/// The second of the `servers` has a draft model. Its prefill is part of every time.
pub fn draft_model(servers: [&Server; 2], rounds: usize) -> Result<()> {
    let chats = [Chats::new(&servers[0].client.url)?, Chats::new(&servers[1].client.url)?];
    chats.iter().try_for_each(|chats| chats.at_once(1, STREAM_PROMPT_WORDS, 4))?;
    for temperature in [0.0, 0.8] {
        let requests = PROSE.iter().cycle().take(rounds).map(|prompt| request(prompt, REPLY_TOKENS / 2, temperature));
        compare(servers, "prose", &Vec::from_iter(requests))?;
    }
    let mut ratios = Vec::new();
    for round in 0..rounds {
        let mut seconds = [0.0; 2];
        for turn in [round % 2, 1 - round % 2] {
            let start = Instant::now();
            chats[turn].at_once(STREAMS, STREAM_PROMPT_WORDS, STREAM_TOKENS)?;
            seconds[turn] = start.elapsed().as_secs_f64();
        }
        ratios.push(seconds[0] / seconds[1]);
    }
    println!("{STREAMS} streams: {:.2} times as fast, of {ratios:.2?}", median(&ratios));
    Ok(())
}

/// Replies end where the model ends them, since what follows the end repeats itself.
fn request(prompt: &str, tokens: u32, temperature: f64) -> Value {
    let mut request = body(prompt, tokens);
    (request["ignore_eos"], request["temperature"], request["seed"]) = (false.into(), json!(temperature), 1.into());
    request
}

/// The two servers take turns, and must give the same text. A reply is timed from its first token to its last.
fn compare(servers: [&Server; 2], task: &str, requests: &[Value]) -> Result<()> {
    let steps = || servers[1].metric("standfast_steps_total");
    let (mut ratios, mut tokens, steps_before) = (Vec::new(), 0.0, steps()?);
    for request in requests {
        let (mut texts, mut seconds) = ([String::new(), String::new()], Vec::new());
        for (server, text) in servers.into_iter().zip(&mut texts) {
            let Chats { endpoint, runtime } = Chats::new(&server.client.url)?;
            let reply = endpoint.stream(request, Instant::now(), |event| text.extend(content(event.data)));
            let timeline = runtime.block_on(reply).completed()?;
            seconds.push((timeline.ended - timeline.first_token()).as_secs_f64());
            tokens += timeline.output_tokens() as f64 / 2.0;
        }
        ensure!(texts[0] == texts[1], "the answers differ: {texts:?}");
        ratios.push(seconds[0] / seconds[1]);
    }
    let [tokens, steps] = [tokens, steps()? - steps_before].map(|count| count / requests.len() as f64);
    let (temperature, ratio) = (&requests[0]["temperature"], median(&ratios));
    println!(
        "{task} at {temperature}: {tokens:.0} tokens in {steps:.0} steps, {ratio:.2} times as fast, of {ratios:.2?}"
    );
    Ok(())
}
