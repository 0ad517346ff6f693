//! What being ready for a crash costs while nothing fails.
//!
//! Two runs differ by far more than that, so it is not found by comparing runs. It is added up within one.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use standfast_control::Role;
use standfast_loadtest::{Server, process};

use crate::Chats;

const TOKENS: u32 = 200;

pub fn run(server: &Server) -> Result<()> {
    let (chats, processes) = (Chats::new(&server.client.url)?, server.status()?.processes);
    let threads_of = |role| {
        let pids = processes.iter().filter(move |process| process.role == role);
        pids.flat_map(|process| process::cpu_seconds(process.pid)).flatten()
    };
    let bookkeeping = || server.metric("standfast_bookkeeping_seconds");
    // Until the standbys have finished warming up.
    chats.at_once(1, 4, TOKENS)?;
    for streams in [1, 8, 64] {
        let roles = [Role::Standby, Role::Keeper, Role::Gateway];
        let bookkeeping_before = bookkeeping()?;
        let (before, start): (HashMap<_, _>, _) = (roles.into_iter().flat_map(threads_of).collect(), Instant::now());
        chats.at_once(streams, 4, TOKENS)?;
        let seconds = start.elapsed().as_secs_f64();
        // A core that another process takes can hold up all the compute threads, so it counts in full.
        let [standbys, keeper, gateway] = roles.map(|role| {
            threads_of(role).map(|(thread, used)| used - before.get(&thread).unwrap_or(&0.0)).sum::<f64>() / seconds
                * 100.0
        });
        let journal = (bookkeeping()? - bookkeeping_before) / seconds * 100.0;
        println!(
            "{streams:2} streams, % of the time: scheduler and journal {journal:.3}, standbys {standbys:.3}, \
             keeper {keeper:.3}, the whole gateway {gateway:.3}"
        );
    }
    Ok(())
}
