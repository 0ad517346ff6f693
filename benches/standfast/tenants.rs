//! What tenants do to each other.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use standfast_loadtest::driver::Endpoint;
use standfast_loadtest::{Server, bench, median};

use crate::{Chats, body, fresh_prompt};

const FLOOD_REQUESTS: usize = 150;
const QUIET_REQUESTS: usize = 21;
const WARM_UP: Duration = Duration::from_secs(8);
const WINDOW: Duration = Duration::from_secs(20);
const ADMISSIONS: usize = 5000;
const ADMISSION_ROUNDS: usize = 9;

/// Keeps some requests of one tenant open, until it is dropped.
struct Load(#[expect(dead_code, reason = "dropping it hangs up")] tokio::runtime::Runtime);

impl Load {
    fn start(server: &Server, key: &str, streams: usize, (prompt_words, tokens): (usize, u32)) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let endpoint = Endpoint::new(&server.client.url)?.with_key(key)?;
        for endpoint in vec![endpoint; streams] {
            runtime.spawn(async move {
                loop {
                    endpoint.stream(&body(&fresh_prompt(prompt_words), tokens), Instant::now(), |_| ()).await;
                }
            });
        }
        Ok(Self(runtime))
    }
}

pub fn flood(server: &Server) -> Result<()> {
    let [flood, quiet] = ["flood", "quiet"].map(|name| server.add_tenant(name, &json!({})));
    let (flood, quiet) = (flood?, Chats::with_key(&server.client.url, &quiet?)?);
    for lengths @ (prompt_words, tokens) in [(10, 1000), (1000, 500)] {
        let _flood = Load::start(server, &flood, FLOOD_REQUESTS, lengths)?;
        let first_token_ms = |_| {
            thread::sleep(Duration::from_millis(fastrand::u64(500..1500)));
            let timeline = quiet.one(&fresh_prompt(4), 4, |_| ())?;
            Ok((timeline.first_token() - timeline.scheduled).as_secs_f64() * 1000.0)
        };
        let times: Vec<_> = (0..QUIET_REQUESTS).map(first_token_ms).collect::<Result<_>>()?;
        println!(
            "beside {} open requests of {prompt_words} words and {tokens} tokens: first token after {:.0} ms, at most {:.0}",
            server.metric("standfast_requests_open")?,
            median(&times),
            times.iter().copied().fold(0.0, f64::max),
        );
    }
    Ok(())
}

/// A tenant with all of the streams to itself shows what keeping the shares costs.
pub fn shares(server: &Server, dedicated: bool) -> Result<()> {
    let [heavy, light] = [("heavy", 3), ("light", 1)]
        .map(|(name, weight)| server.add_tenant(name, &json!({"weight": weight, "dedicated": dedicated})));
    let (keys, model) = ([heavy?, light?], server.status()?.models.remove(0).id);
    let tokens =
        |name| server.metric(&format!(r#"standfast_completion_tokens_total{{model="{model}",tenant="{name}"}}"#));
    for streams in [[8, 8], [0, 16], [48, 48], [0, 96]] {
        let _loads = [
            Load::start(server, &keys[0], streams[0], (4, 100))?,
            Load::start(server, &keys[1], streams[1], (4, 100))?,
        ];
        thread::sleep(WARM_UP);
        let before = [tokens("heavy")?, tokens("light")?];
        thread::sleep(WINDOW);
        let [heavy, light] = [tokens("heavy")? - before[0], tokens("light")? - before[1]];
        println!(
            "streams {streams:?}: ratio {:.2}, {:.0} tokens/s",
            heavy / light,
            (heavy + light) / WINDOW.as_secs_f64()
        );
    }
    Ok(())
}

/// One-token requests, by every tenant in turn. The two servers take turns too.
pub fn admission(servers: [Server; 2]) -> Result<()> {
    let limits = json!({"requests_per_minute": 1e9 as u64, "tokens_per_minute": 1e9 as u64, "tokens_per_month": 1e12 as u64, "max_concurrent": 100});
    let (counts, chats) = ([10, 10_000], Chats::new(&servers[0].client.url)?);
    let mut endpoints = Vec::new();
    for (server, count) in servers.iter().zip(counts) {
        let (endpoint, start) = (Endpoint::new(&server.client.url)?, Instant::now());
        let add = |tenant: usize| endpoint.with_key(&server.add_tenant(&format!("tenant-{tenant}"), &limits)?);
        endpoints.push((0..count).map(add).collect::<Result<Vec<_>>>()?);
        println!("{count} tenants and keys added in {:.1?}", start.elapsed());
    }
    let (request, mut rates) = (json!({"prompt": [1], "max_tokens": 1}), [Vec::new(), Vec::new()]);
    for _ in 0..ADMISSION_ROUNDS {
        for (endpoints, rates) in endpoints.iter_mut().zip(&mut rates) {
            fastrand::shuffle(endpoints);
            let (bodies, start) = ((0..ADMISSIONS).map(|_| (None, request.clone())), Instant::now());
            let samples = chats.runtime.block_on(bench::send_all(endpoints, bodies, 8, None));
            rates.push(ADMISSIONS as f64 / start.elapsed().as_secs_f64());
            ensure!(samples.iter().all(|sample| sample.timeline.failure.is_none()), "a request has failed");
            // The ledger's work belongs to this round, and must not fall into the other server's.
            thread::sleep(Duration::from_millis(500));
        }
    }
    let [few, many] = rates.map(|rates| median(&rates));
    println!("requests/s: {few:.0} with {} tenants, {many:.0} with {}; ratio {:.3}", counts[0], counts[1], many / few);
    Ok(())
}
