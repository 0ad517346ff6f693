use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use standfast_control::DeviceName;
use standfast_loadtest::chaos::{self, Fault, Outcome, Plan};
use standfast_loadtest::{Footprint, Launch, median};

use crate::table::{self, table};

const PICTURE_COLUMNS: usize = 100;

#[derive(clap::Args)]
pub struct Flags {
    /// The model to serve
    #[arg(long, value_name = "SOURCE", default_value = "synthetic:tiny")]
    model: String,
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    device: DeviceName,
    /// Chooses the requests and the order of the faults [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Clients at once
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=64))]
    streams: u16,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value = "200")]
    tokens: NonZeroU32,
    /// How many faults in all
    #[arg(long, value_name = "N", default_value = "16")]
    faults: NonZeroU16,
    /// The kinds of fault, with commas between them [default: all]
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    only: Vec<Fault>,
    /// The time from one fault to the next
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    every: Duration,
    /// Also draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print JSON instead of the timeline and the tables
    #[arg(long)]
    json: bool,
    /// Lose the KV pages with each executor, to show that a wrong recovery is caught
    #[arg(long)]
    break_recovery: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    ensure!(flags.every <= Duration::from_hours(1), "--every must be at most an hour");
    let plan = Plan {
        seed: flags.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        streams: flags.streams.into(),
        tokens: flags.tokens.get(),
        faults: flags.faults.get().into(),
        kinds: if flags.only.is_empty() { Fault::value_variants() } else { &flags.only }.into(),
        interval: flags.every,
        breaks_recovery: flags.break_recovery,
    };
    tracing::info!("starting a server of its own with {}; the seed is {}", flags.model, plan.seed);
    let launch = Launch::new(env::current_exe()?)?.end_at_interrupt()?;
    let mut server = launch.args(["--model", &flags.model, "--device", &flags.device.to_string()]).start()?;
    let outcome =
        chaos::run(&mut server, &plan).with_context(|| format!("the run broke off\n{}", server.last_words()))?;
    drop(server);

    table::print(&if flags.json { serde_json::to_string_pretty(&outcome)? + "\n" } else { report(&outcome) })?;
    if let Some(path) = &flags.svg {
        fs::write(path, outcome.picture.svg()?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(outcome.problems.is_empty(), "{} (--seed {})", table::printable(&outcome.problems.join("; ")), plan.seed);
    Ok(())
}

fn report(outcome: &Outcome) -> String {
    let silences = outcome.faults.iter().map(|strike| {
        let (name, letter) = strike.fault.names();
        ((strike.fault, format!("{letter}  {name}")), strike.silence_ms)
    });
    let pauses = outcome
        .recoveries
        .iter()
        .map(|recovery| (((), format!("{} {}", recovery.role, recovery.cause)), recovery.pause_ms));
    let footprint = |(name, Footprint { kv_pages, descriptors, other_bytes, .. }): (&str, Footprint)| {
        [name.into(), ByteSize(other_bytes).to_string(), descriptors.to_string(), kv_pages.to_string()]
    };
    let footprints = [("before", outcome.before), ("after", outcome.after)].map(footprint);
    let Outcome { completed, failed, wrong, .. } = outcome;
    [
        outcome.picture.text(PICTURE_COLUMNS),
        table(["FAULT", "TIMES", "MEDIAN SILENCE", "LONGEST"], summaries(silences)),
        table(["RECOVERY", "TIMES", "MEDIAN PAUSE", "LONGEST"], summaries(pauses)),
        table(["AT REST", "MEMORY", "DESCRIPTORS", "KV PAGES"], footprints.into_iter()),
        format!("{} faults. {completed} replies completed, {failed} failed, {wrong} wrong.\n", outcome.faults.len()),
    ]
    .join("\n")
}

/// One row for each name, in the order of its key.
fn summaries<K: Ord>(samples: impl Iterator<Item = ((K, String), f64)>) -> impl Iterator<Item = [String; 4]> {
    let mut groups: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    samples.for_each(|(key, time_ms)| groups.entry(key).or_default().push(time_ms));
    groups.into_iter().map(|((_, name), times)| {
        let longest = times.iter().copied().fold(0.0, f64::max);
        [name, times.len().to_string(), format!("{:.1} ms", median(&times)), format!("{longest:.1} ms")]
    })
}
