//! Texts a second over HTTP, in turn with sentence-transformers, which is timed inside its own process.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use standfast_loadtest::{Server, bench, median};

const ROUNDS: usize = 9;
/// Until the other side's threads have stopped spinning.
const REST: Duration = Duration::from_millis(300);

pub fn run(server: &Server, model: &str, threads: usize, python: &Path) -> Result<()> {
    let mut command = Command::new(python);
    command.args(["-c", include_str!("sentences.py"), model, &threads.to_string()]);
    let mut peer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start Python")?;
    let (mut orders, mut answers) = (peer.stdin.take().unwrap(), BufReader::new(peer.stdout.take().unwrap()).lines());
    for (calls, texts, words) in [(50, 1, 10..11), (1, 256, 5..30), (1, 32, 150..200)] {
        let (mut rates, mut ratios) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let text = |_| bench::words(fastrand::u64(..), fastrand::usize(words.clone()));
            let batches: Vec<Vec<_>> = (0..calls).map(|_| (0..texts).map(text).collect()).collect();
            writeln!(orders, "{}", json!(batches))?;
            let theirs: f64 = answers.next().context("sentence-transformers has failed")??.parse()?;
            thread::sleep(REST);
            let start = Instant::now();
            for batch in &batches {
                let reply =
                    server.client.post("/v1/embeddings", &json!({"input": batch, "encoding_format": "base64"}))?;
                ensure!(reply.json["data"].as_array().is_some_and(|data| data.len() == texts), reply.text);
            }
            let ours = start.elapsed().as_secs_f64();
            rates.push((calls * texts) as f64 / ours);
            ratios.push(theirs / ours);
        }
        let (rate, ratio) = (median(&rates), median(&ratios));
        println!("{texts} texts of {words:?} words: {rate:.0} texts/s, {ratio:.2} times sentence-transformers");
    }
    drop(orders);
    Ok(peer.wait().map(drop)?)
}
