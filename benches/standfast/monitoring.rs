//! What it costs to know each model's demand and each GPU's load.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use standfast_device::{Batch, Device, DeviceError, SampledToken, Span};
use standfast_executor::MeteredDevice;
use standfast_journal::Journal;
use standfast_loadtest::{Server, process};

const WATCHED: Duration = Duration::from_secs(20);
const STEPS: u32 = 1_000_000;
const STREAMS: usize = 64;

/// Its steps take no time, which leaves the meter's.
struct Effortless;

impl Device for Effortless {
    fn run(&mut self, _: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        Ok(Vec::new())
    }

    fn encode(&mut self, _: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        Ok(Vec::new())
    }
}

pub fn run(server: &Server) -> Result<()> {
    let (keeper, listed) = (server.keeper_pid(), server.pids()?);
    let all = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let helpers = all.filter(|pid| process::parent(*pid) == Some(keeper) && !listed.contains(pid));
    let pids: Vec<u32> = helpers.chain([keeper]).collect();
    let threads = || pids.iter().flat_map(|&pid| process::cpu_seconds(pid)).flatten();
    let before: HashMap<_, _> = threads().collect();
    thread::sleep(WATCHED);
    let used: f64 = threads().map(|(thread, seconds)| seconds - before.get(&thread).unwrap_or(&0.0)).sum();
    println!("the keeper and {} helpers: {:.3}% of a core", pids.len() - 1, used / WATCHED.as_secs_f64() * 100.0);

    let journal = Journal::open(server.shared_memory("journal")?)?;
    let mut metered = MeteredDevice::new(Effortless, journal.counters());
    let spans = (0..STREAMS).map(|_| Span { tokens: &[0], start: 0, pages: &[0], ..Span::default() }).collect();
    let (batch, start) = (Batch { spans, outputs: Vec::new() }, Instant::now());
    for _ in 0..STEPS {
        metered.run(black_box(&batch))?;
    }
    println!("metering a step of {STREAMS} streams: {:?}", start.elapsed() / STEPS);
    Ok(())
}
