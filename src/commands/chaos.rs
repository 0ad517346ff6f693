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

use super::table::{self, table};

const TIMELINE_COLUMNS: usize = 100;

#[derive(clap::Args)]
pub struct Flags {
    /// The model to serve
    #[arg(long, value_name = "SOURCE", default_value = "synthetic:tiny")]
    model: String,
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    device: DeviceName,
    /// Chooses the requests, and the order and spacing of the faults [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Clients that stream; for every four there is one more that does not
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=64))]
    streams: u16,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value = "200")]
    tokens: NonZeroU32,
    /// How many faults in all
    #[arg(long, value_name = "N", default_value = "16")]
    faults: NonZeroU16,
    /// How many of them are drains, after each of which the server is started again
    #[arg(long, value_name = "N", default_value = "0")]
    drains: u16,
    /// How many faults are injected together, in one round
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=4))]
    at_once: u8,
    /// The kinds of the other faults, with commas between them [default: all]
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    only: Vec<Fault>,
    /// The time from one round of faults to the next
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    every: Duration,
    /// Also draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Also keep the server's log in this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Print JSON instead of the timeline and the tables
    #[arg(long)]
    json: bool,
    /// Lose the KV pages with each executor, to show that a wrong recovery is caught
    #[arg(long)]
    break_recovery: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    ensure!(flags.every <= Duration::from_hours(1), "--every must be at most an hour");
    ensure!(flags.drains <= flags.faults.get(), "--drains must be at most --faults, which counts them too");
    let plan = Plan {
        model: flags.model.clone(),
        seed: flags.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        streams: flags.streams.into(),
        tokens: flags.tokens.get(),
        faults: flags.faults.get().into(),
        drains: flags.drains.into(),
        at_once: flags.at_once.into(),
        kinds: if flags.only.is_empty() { Fault::value_variants() } else { &flags.only }.into(),
        interval: flags.every,
        breaks_recovery: flags.break_recovery,
    };
    tracing::info!("starting a server of its own with {}; the seed is {}", flags.model, plan.seed);
    let launch = Launch::new(env::current_exe()?)?.end_at_interrupt()?;
    let mut server = chaos::start(launch.args(["--device", &flags.device.to_string()]), &plan)?;
    let outcome = chaos::run(&mut server, &plan);
    let (log, log_tail) = (server.log()?, server.log_tail());
    drop(server);
    let outcome = outcome.with_context(|| format!("the run could not begin\n{log_tail}"))?;

    table::print(&if flags.json { serde_json::to_string_pretty(&outcome)? + "\n" } else { report(&outcome) })?;
    let write =
        |path: &PathBuf, text| fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    if let Some(path) = &flags.svg {
        write(path, outcome.timeline.svg()?)?;
    }
    if let Some(path) = &flags.log {
        write(path, log)?;
    }
    let problems: String =
        outcome.problems.iter().map(|problem| format!("\n- {}", table::printable(problem))).collect();
    let log_tail = if outcome.after.is_none() { format!("\n{log_tail}") } else { String::new() };
    ensure!(problems.is_empty(), "the run has failed (--seed {}){problems}{log_tail}", plan.seed);
    Ok(())
}

fn report(outcome: &Outcome) -> String {
    let controls = outcome.control_ms.iter().map(|&silence_ms| ((None, "   none (control)".into()), silence_ms));
    let silences = outcome.faults.iter().map(|injected| {
        let (name, letter) = injected.fault.names();
        ((Some(injected.fault), format!("{letter}  {name}")), injected.silence_ms)
    });
    let are_alone = outcome.faults.windows(2).all(|pair| pair[0].round != pair[1].round);
    let fault_title = if are_alone { "FAULT" } else { "ROUNDS WITH THE FAULT" };
    let recoveries = outcome
        .recoveries
        .iter()
        .map(|recovery| (((), format!("{} {}", recovery.role, recovery.cause)), recovery.pause_ms));
    let footprint = |(name, footprint): (&str, Option<Footprint>)| {
        let Footprint { kv_pages, descriptors, other_bytes, .. } = footprint?;
        Some([name.into(), ByteSize(other_bytes).to_string(), descriptors.to_string(), kv_pages.to_string()])
    };
    let footprints = [("before", Some(outcome.before)), ("after", outcome.after)].into_iter().filter_map(footprint);
    [
        outcome.timeline.text(TIMELINE_COLUMNS),
        table([fault_title, "TIMES", "MEDIAN SILENCE", "SHORTEST", "LONGEST"], summaries(controls.chain(silences))),
        table(["RECOVERY", "TIMES", "MEDIAN TAKEOVER", "SHORTEST", "LONGEST"], summaries(recoveries)),
        table(["AT REST", "MEMORY", "DESCRIPTORS", "KV PAGES"], footprints),
        outcome.timeline.verdict() + "\n",
    ]
    .join("\n")
}

/// One row for each name, in the order of its key.
fn summaries<K: Ord>(samples: impl Iterator<Item = ((K, String), f64)>) -> impl Iterator<Item = [String; 5]> {
    let mut groups: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    samples.for_each(|(key, time_ms)| groups.entry(key).or_default().push(time_ms));
    groups.into_iter().map(|((_, name), mut times)| {
        times.sort_by(f64::total_cmp);
        let [median, least, most] = [median(&times), times[0], times[times.len() - 1]].map(|ms| format!("{ms:.1} ms"));
        [name, times.len().to_string(), median, least, most]
    })
}
