//! Strikes a server with seeded faults under load, and compares every reply with an undisturbed one.

mod clients;
mod fault;
mod picture;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use fastrand::Rng;
pub use fault::Fault;
use indicatif::ProgressBar;
pub use picture::Picture;
use serde::Serialize;
use standfast_control::Recovery;

use self::clients::Reply;
use crate::{Footprint, Server, driver};

const CASES_PER_STREAM: usize = 2;
/// An allocator's ups and downs, and the record of recoveries.
const MEMORY_SLACK: ByteSize = ByteSize::mib(8);

pub struct Plan {
    pub seed: u64,
    pub streams: usize,
    /// The most in a reply.
    pub tokens: u32,
    pub faults: usize,
    pub kinds: Vec<Fault>,
    pub interval: Duration,
    pub breaks_recovery: bool,
}

#[derive(Serialize)]
pub struct Outcome {
    pub seed: u64,
    pub completed: usize,
    pub failed: usize,
    pub wrong: usize,
    /// What makes the run a failure.
    pub problems: Vec<String>,
    pub faults: Vec<Strike>,
    pub recoveries: Vec<Recovery>,
    pub before: Footprint,
    pub after: Footprint,
    #[serde(skip)]
    pub picture: Picture,
}

#[derive(Clone, Copy, Serialize)]
pub struct Strike {
    pub fault: Fault,
    pub at_ms: f64,
    /// The longest time in which no stream got any text, from this fault to the next.
    pub silence_ms: f64,
    #[serde(skip)]
    silence_from_ms: f64,
}

pub fn run(server: &mut Server, plan: &Plan) -> Result<Outcome> {
    let url = server.client.url.clone();
    let cases = clients::cases(&url, plan.seed, CASES_PER_STREAM * plan.streams, plan.tokens);
    let cases = driver::runtime()?.block_on(cases)?;
    let (before, is_over, start) = (Footprint::at_rest(server)?, AtomicBool::new(false), Instant::now());
    let (struck, end, streams) = thread::scope(|scope| {
        let load = scope.spawn(|| driver::runtime()?.block_on(clients::run(&url, &cases, plan.streams, &is_over)));
        let (struck, end) = (strike_all(server, plan), Instant::now());
        is_over.store(true, Ordering::Relaxed);
        (struck, end, load.join().expect("the clients do not panic"))
    });
    let (struck, streams, after) = (struck?, streams?, Footprint::at_rest(server)?);

    let since_start = |time: Instant| time.saturating_duration_since(start).as_secs_f64() * 1000.0;
    let times = |reply: &Reply| reply.arrivals.iter().copied().map(since_start).collect();
    let lanes: Vec<Vec<Vec<f64>>> = streams.iter().map(|replies| replies.iter().map(times).collect()).collect();
    let struck: Vec<_> = struck.into_iter().map(|(fault, time)| (fault, since_start(time))).collect();
    let faults = silences(&struck, lanes.iter().flatten().flatten().copied().collect(), since_start(end));
    let replies = || streams.iter().flatten();
    let failures: Vec<_> = replies().filter_map(|reply| reply.failure.as_ref()).collect();
    let differences: Vec<_> = replies().filter_map(|reply| reply.difference.as_ref()).collect();
    let status = server.status()?;
    let problems = [
        differences.first().map(|first| format!("{} replies are wrong; in the first, {first}", differences.len())),
        failures.first().map(|first| format!("{} requests failed; the first with {first}", failures.len())),
        status.models.iter().any(|model| model.loads != 1).then(|| "the model was loaded again".into()),
        (after.kv_pages > before.kv_pages).then(|| "KV pages have leaked".into()),
        (after.descriptors > before.descriptors).then(|| "descriptors have leaked".into()),
        (after.other_bytes > before.other_bytes + MEMORY_SLACK.0).then(|| "memory has grown".into()),
    ];
    Ok(Outcome {
        seed: plan.seed,
        completed: replies().count() - failures.len(),
        failed: failures.len(),
        wrong: differences.len(),
        problems: problems.into_iter().flatten().collect(),
        picture: Picture { lanes, faults: faults.clone(), length_ms: since_start(end) },
        faults,
        recoveries: status.recoveries,
        before,
        after,
    })
}

/// Faults keep their pace, unless the server has no process to strike yet.
fn strike_all(server: &mut Server, plan: &Plan) -> Result<Vec<(Fault, Instant)>> {
    let (mut rng, progress) = (Rng::with_seed(plan.seed), ProgressBar::new(plan.faults as u64));
    // Each kind comes up as often as the others, so that a short run has them all.
    let mut faults: Vec<_> = plan.kinds.iter().copied().cycle().take(plan.faults).collect();
    rng.shuffle(&mut faults);
    let (mut struck, mut due) = (Vec::new(), Instant::now() + plan.interval);
    for fault in progress.wrap_iter(faults.into_iter()) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let victim = fault.victim(server, rng.usize(..))?;
        if plan.breaks_recovery && matches!(fault, Fault::KillExecutor | Fault::StopExecutor) {
            fault::lose_kv_pages(server)?;
        }
        let time = fault.strike(server, victim)?;
        struck.push((fault, time));
        due = (time + plan.interval).max(Instant::now() + plan.interval / 2);
    }
    thread::sleep(plan.interval);
    progress.finish_and_clear();
    Ok(struck)
}

fn silences(struck: &[(Fault, f64)], mut arrivals_ms: Vec<f64>, end_ms: f64) -> Vec<Strike> {
    arrivals_ms.sort_by(f64::total_cmp);
    let strike = |(index, &(fault, at_ms)): (usize, &(Fault, f64))| {
        let until_ms = struck.get(index + 1).map_or(end_ms, |&(_, next_ms)| next_ms);
        let inside = &arrivals_ms[arrivals_ms.partition_point(|&time| time < at_ms)..];
        let inside = &inside[..inside.partition_point(|&time| time < until_ms)];
        let (starts, ends) =
            ([at_ms].into_iter().chain(inside.iter().copied()), inside.iter().copied().chain([until_ms]));
        let gaps = starts.zip(ends).map(|(from, to)| (from, to - from));
        let (silence_from_ms, silence_ms) = gaps.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there is always one");
        Strike { fault, at_ms, silence_ms, silence_from_ms }
    };
    struck.iter().enumerate().map(strike).collect()
}
