use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use standfast_control::Role;
use standfast_loadtest::chaos::Fault;
use standfast_loadtest::driver::Timeline;
use standfast_loadtest::{Server, median};

use crate::Chats;

const PROMPT: &str = "Write a very long story about a lighthouse.";
const TOKENS: u32 = 40;
const TOKENS_BEFORE_FAULT: usize = 10;

/// The added pause is the longest gap from the fault to the end of the stream, less the usual gap. So it includes
/// the dead process's teardown, the next standby's warm-up, and the machine's own noise.
pub fn run(server: &mut Server, fault: Fault, times: usize) -> Result<()> {
    let (mut usual, mut added, mut noise) = (Vec::new(), Vec::new(), Vec::new());
    let chats = Chats::new(&server.client.url)?;
    for round in 0..times {
        let calm = chats.one(PROMPT, TOKENS, |_| ())?;
        let gap_ms = median(&gaps_ms(&calm, calm.sent));
        noise.push(longest(&gaps_ms(&calm, calm.arrivals[TOKENS_BEFORE_FAULT - 1])) - gap_ms);

        // The faults are spread evenly over a step, because all of the interrupted step is done again.
        let delay = Duration::from_secs_f64(gap_ms / 1000.0 * (round as f64 + 0.5) / times as f64);
        let (timeline, struck) = record_with_fault(server, &chats, fault, delay)?;
        added.push(longest(&gaps_ms(&timeline, struck)) - gap_ms);
        usual.push(gap_ms);
    }
    let takeovers: Vec<_> = server.status()?.recoveries.iter().map(|recovery| recovery.pause_ms).collect();
    println!("one token          {:6.1} ms", median(&usual));
    println!("added by the fault {:6.1} ms (median of {times}; at most {:.1})", median(&added), longest(&added));
    println!("added with none    {:6.1} ms", median(&noise));
    if !takeovers.is_empty() {
        println!("takeover alone     {:6.2} ms", median(&takeovers));
    }
    Ok(())
}

fn record_with_fault(server: &mut Server, chats: &Chats, fault: Fault, delay: Duration) -> Result<(Timeline, Instant)> {
    [Role::Executor, Role::Gateway].into_iter().try_for_each(|role| server.with_standby(role).map(drop))?;
    let (victim, (trigger, triggered)) = (fault.victim(server, 0)?, mpsc::channel());
    thread::scope(|scope| {
        let striker = scope.spawn(move || {
            triggered.recv().context("the stream was too short")?;
            thread::sleep(delay);
            fault.strike(server, victim)
        });
        let timeline = chats.one(PROMPT, TOKENS, move |event| {
            if event.pieces == TOKENS_BEFORE_FAULT {
                let _ = trigger.send(());
            }
        })?;
        Ok((timeline, striker.join().expect("the striker does not panic")?))
    })
}

/// The gaps that end after `since`.
fn gaps_ms(timeline: &Timeline, since: Instant) -> Vec<f64> {
    let gaps = timeline.arrivals.windows(2).filter(|pair| pair[1] > since);
    gaps.map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1000.0).collect()
}

fn longest(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NAN, f64::max)
}
