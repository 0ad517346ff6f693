use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use standfast_loadtest::driver::Timeline;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Server, median};

use crate::Chats;

const PROMPT: &str = "Write a very long story about a lighthouse.";
const TOKENS: u32 = 40;
const TOKENS_BEFORE_KILL: usize = 10;

/// The added pause is the longest gap from the kill to the end of the stream, less the usual gap. So it includes
/// the dead process's teardown, the next standby's warm-up, and the machine's own noise.
pub fn run(server: &Server, kills: usize) -> Result<()> {
    let (mut usual, mut added, mut noise) = (Vec::new(), Vec::new(), Vec::new());
    let chats = Chats::new(&server.client.url)?;
    for kill in 0..kills {
        let calm = chats.one(PROMPT, TOKENS, |_| ())?;
        let gap_ms = median(&gaps_ms(&calm, calm.sent));
        noise.push(longest(&gaps_ms(&calm, calm.arrivals[TOKENS_BEFORE_KILL - 1])) - gap_ms);

        // The kills are spread evenly over a step, because all of the interrupted step is done again.
        let delay = Duration::from_secs_f64(gap_ms / 1000.0 * (kill as f64 + 0.5) / kills as f64);
        let (timeline, killed) = record_with_kill(server, &chats, delay)?;
        added.push(longest(&gaps_ms(&timeline, killed)) - gap_ms);
        usual.push(gap_ms);
    }
    let takeovers: Vec<_> = server.status()?.recoveries.iter().map(|recovery| recovery.pause_ms).collect();
    println!("one token          {:6.1} ms", median(&usual));
    println!("added by a kill    {:6.1} ms (median of {kills}; at most {:.1})", median(&added), longest(&added));
    println!("added with no kill {:6.1} ms", median(&noise));
    println!("takeover alone     {:6.2} ms", median(&takeovers));
    Ok(())
}

fn record_with_kill(server: &Server, chats: &Chats, delay: Duration) -> Result<(Timeline, Instant)> {
    let (executor, _) = server.with_standby(standfast_control::Role::Executor)?;
    let (trigger, triggered) = mpsc::channel();
    let killer = thread::spawn(move || {
        triggered.recv().context("the stream was too short")?;
        thread::sleep(delay);
        let killed = Instant::now();
        process::signal(executor, Signal::KILL).map(|()| killed)
    });
    let timeline = chats.one(PROMPT, TOKENS, move |event| {
        if event.pieces == TOKENS_BEFORE_KILL {
            let _ = trigger.send(());
        }
    })?;
    Ok((timeline, killer.join().expect("the killer does not panic")?))
}

/// The gaps that end after `since`.
fn gaps_ms(timeline: &Timeline, since: Instant) -> Vec<f64> {
    let gaps = timeline.arrivals.windows(2).filter(|pair| pair[1] > since);
    gaps.map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1000.0).collect()
}

fn longest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NAN, f64::max)
}
