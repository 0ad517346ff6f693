use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use standfast_loadtest::{Footprint, Server, process};

use crate::Chats;

const IDLE: Duration = Duration::from_secs(20);

pub fn run(server: &Server) -> Result<()> {
    let chats = Chats::new(&server.client.url)?;
    chats.at_once(4, 460, 16)?;
    chats.at_once(64, 4, 16)?;
    // A server with open connections is not idle.
    drop(chats);

    let pids = server.pids()?;
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    let total = megabytes(pids.iter().map(|&pid| process::memory_bytes(pid, "Pss")).sum::<Result<_>>()?);
    let weights = megabytes(server.status()?.models[0].weight_bytes);
    let kv = megabytes(Footprint::at_rest(server)?.kv_bytes);
    println!(
        "PSS of {} processes {total:.0} MB: weights {weights:.0}, KV {kv:.0}, all else {:.0}",
        pids.len(),
        total - weights - kv
    );

    let threads = || pids.iter().flat_map(|&pid| process::cpu_seconds(pid)).flatten();
    let before: HashMap<_, _> = threads().collect();
    thread::sleep(IDLE);
    let used: f64 = threads().map(|(thread, seconds)| seconds - before.get(&thread).unwrap_or(&0.0)).sum();
    println!("idle: {:.4}% of a core", used / IDLE.as_secs_f64() * 100.0);
    Ok(())
}
