//! Injects seeded faults into a server under load, and compares every reply with an undisturbed one and with its bill.

mod cases;
mod clients;
mod fault;
mod inject;
mod ledger;
mod request;
mod runner;
mod stall;
mod timeline;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
pub use fault::{Fault, Step};
pub use inject::Round;
use serde::Serialize;
use serde_json::json;
use standfast_control::Recovery;
pub use timeline::Timeline;

use self::clients::{ClientLog, Ending, Reply, Target};
use self::request::Connection;
use self::runner::{Config, FaultRunner, Record};
use self::timeline::Window;
use crate::{Footprint, Launch, Server, driver, process};

const CASES_PER_STREAM: usize = 2;
/// An allocator's ups and downs, and the record of recoveries.
const MEMORY_SLACK: ByteSize = ByteSize::mib(8);
/// The keeper, and a gateway and an executor with their standbys.
const PROCESSES: usize = 5;
/// The tenant that records the undisturbed replies.
const REFERENCE: &str = "reference";

#[derive(Default)]
pub struct Plan {
    pub model: String,
    pub seed: u64,
    pub streams: usize,
    /// The most in a reply.
    pub tokens: u32,
    /// With the drains.
    pub faults: usize,
    pub drains: usize,
    pub at_once: usize,
    pub kinds: Vec<Fault>,
    pub interval: Duration,
    pub breaks_recovery: bool,
}

#[derive(Serialize)]
pub struct Outcome {
    pub seed: u64,
    #[serde(flatten)]
    pub counts: Counts,
    /// What makes the run a failure.
    pub problems: Vec<String>,
    /// The longest stall of any one stream, in each interval with no fault.
    pub control_ms: Vec<f64>,
    pub faults: Vec<InjectedFault>,
    pub recoveries: Vec<Recovery>,
    pub before: Footprint,
    /// Absent if the run broke off.
    pub after: Option<Footprint>,
    #[serde(skip)]
    pub timeline: Timeline,
}

/// Of requests.
#[derive(Default, Serialize)]
pub struct Counts {
    pub completed: usize,
    pub hung_up: usize,
    /// By a drain.
    pub refused: usize,
    pub cut: usize,
    pub failed: usize,
    /// Those of the failed that got no byte of a reply.
    pub reset: usize,
    pub wrong: usize,
    pub bills: usize,
    pub wrong_bills: usize,
}

#[derive(Clone, Copy, Serialize)]
pub struct InjectedFault {
    pub fault: Fault,
    /// From 1. Faults that are injected together have the same.
    pub round: usize,
    pub at_ms: f64,
    /// The longest time that any one stream waited for a token, from this round to the next.
    pub silence_ms: f64,
}

/// What the server has to show once the clients have left.
struct Inspection {
    footprint: Footprint,
    recoveries: Vec<Recovery>,
    has_loaded_again: bool,
    bills: Vec<ledger::Bill>,
}

/// The command gets its model from a file that the faults can change.
pub fn start(launch: Launch, plan: &Plan) -> Result<Server> {
    launch.config(Config::new(&plan.model).toml())?.start()
}

/// Once the faults have begun, whatever goes wrong is among the outcome's problems.
pub fn run(server: &mut Server, plan: &Plan) -> Result<Outcome> {
    let key = server.add_tenant(REFERENCE, &json!({}))?;
    let mut tenants = Vec::new();
    for (name, terms) in [
        ("plain", json!({})),
        ("weighted", json!({"weight": 2})),
        ("budgeted", json!({"tokens_per_month": 1_000_000_000_000_u64})),
    ] {
        tenants.push((name, server.add_tenant(name, &terms)?));
    }
    let target = Target::new(&server.client.url, plan.streams);
    let runner = FaultRunner::prepare(server, plan, &target)?;
    let connection = Connection::new(&server.client.url, &key, false)?;
    let cases = cases::record(&connection, plan.seed, CASES_PER_STREAM * plan.streams, plan.tokens);
    let cases = driver::runtime()?.block_on(cases)?;

    let (before, mut record) = (footprint_at_rest(server)?, Record::default());
    let start = Instant::now();
    let (runner, end, logs) = thread::scope(|scope| {
        let load = scope.spawn(|| driver::runtime()?.block_on(clients::run(&target, plan, &cases, &tenants, start)));
        let (runner, end) = (runner.run(server, &mut record), Instant::now());
        target.finish();
        (runner, end, load.join().expect("the clients do not panic"))
    });
    let (logs, inspection) = (logs?, runner.and_then(|()| inspect(server, before).context("after the last round")));
    let windows = windows(&record, &logs, start, end);
    Ok(judge(plan.seed, logs, windows, before, inspection))
}

fn footprint_at_rest(server: &Server) -> Result<Footprint> {
    inject::wait(server, "the server to come to rest", || {
        let status = server.status()?;
        ensure!(!status.upgrading && status.leaving.is_empty(), "an upgrade or a reload is not over");
        ensure!(status.processes.len() == PROCESSES, "the status lists {:?}", status.processes);
        let open = ["open", "running", "waiting"].map(|kind| server.metric(&format!("standfast_requests_{kind}")));
        ensure!(open.into_iter().sum::<Result<f64>>()? == 0.0, "requests are still open");
        Ok(())
    })?;
    let (mut footprint, shared) = (Footprint::at_rest(server)?, process::shared_memory(server.keeper_pid())?);
    // The ring of bills has a fixed size, but gets its pages only as it first goes round.
    let rings = shared.iter().filter(|(name, _)| name.contains("standfast-usage-state"));
    footprint.other_bytes -= rings.map(|(_, bytes)| bytes).sum::<u64>();
    Ok(footprint)
}

fn inspect(server: &Server, before: Footprint) -> Result<Inspection> {
    // A process that the machine holds up closes its handles late. Only what stays is a leak.
    let (start, mut footprint) = (Instant::now(), footprint_at_rest(server)?);
    while footprint.descriptors > before.descriptors && start.elapsed() < inject::RECOVERY_TIMEOUT {
        footprint = footprint_at_rest(server)?;
    }
    let status = server.status()?;
    let mut bills = ledger::read(&inject::operator(server)?)?;
    bills.retain(|bill| bill.tenant != REFERENCE);
    let has_loaded_again = status.models.iter().any(|model| model.loads != 1);
    Ok(Inspection { footprint, recoveries: status.recoveries, has_loaded_again, bills })
}

fn windows(record: &Record, logs: &[ClientLog], start: Instant, end: Instant) -> Vec<Window> {
    let since_start = |time| milliseconds(start, time);
    let controls = record.controls.iter().map(|&time| (since_start(time), Vec::new()));
    let rounds = record.rounds.iter().map(|round| {
        (since_start(round[0].1), round.iter().map(|&(fault, time)| (fault, since_start(time))).collect())
    });
    let (starts_ms, faults): (Vec<_>, Vec<_>) = controls.chain(rounds).unzip();
    let streams = logs.iter().filter(|log| log.is_streamed);
    let stalls: Vec<_> = streams.map(|log| stall::longest(log, &starts_ms, since_start(end))).collect();
    let window = |(index, faults)| Window {
        from_ms: starts_ms[index],
        to_ms: starts_ms.get(index + 1).copied().unwrap_or(since_start(end)),
        faults,
        stalls: stalls.iter().map(|log| log[index]).collect(),
    };
    faults.into_iter().enumerate().map(window).collect()
}

fn judge(
    seed: u64,
    logs: Vec<ClientLog>,
    windows: Vec<Window>,
    before: Footprint,
    inspection: Result<Inspection>,
) -> Outcome {
    let mut replies: Vec<_> = logs.iter().flat_map(|log| &log.replies).collect();
    replies.sort_by(|a, b| a.ended_ms.total_cmp(&b.ended_ms));
    let rounds: Vec<_> = windows.iter().filter(|window| !window.faults.is_empty()).collect();
    let when = |reply: &Reply| match rounds.partition_point(|round| round.from_ms <= reply.ended_ms) {
        0 => "before any fault".into(),
        number => format!("in round {number} ({})", rounds[number - 1].name()),
    };
    let failures = Vec::from_iter(replies.iter().filter_map(|reply| match &reply.ending {
        Ending::Failed(cause) => Some(format!("{}: {cause}", when(reply))),
        _ => None,
    }));
    let differences = Vec::from_iter(
        replies.iter().filter_map(|reply| Some(format!("{}: {}", when(reply), reply.difference.as_ref()?))),
    );
    let expected_bills: Vec<_> = replies.iter().map(|reply| &reply.expected_bill).collect();
    let mismatches = inspection.iter().flat_map(|inspection| ledger::audit(&expected_bills, &inspection.bills));
    let mismatches = Vec::from_iter(mismatches.map(|(index, mismatch)| {
        format!("{}: {mismatch}", index.map_or("in the ledger".into(), |index| when(replies[index])))
    }));

    let count = |ending| replies.iter().filter(|reply| reply.ending == ending).count();
    let is_reset = |reply: &&&Reply| matches!(reply.ending, Ending::Failed(_)) && reply.expected_bill.id.is_none();
    let counts = Counts {
        completed: count(Ending::Complete),
        hung_up: count(Ending::HungUp),
        refused: count(Ending::Refused),
        cut: count(Ending::Cut),
        failed: failures.len(),
        reset: replies.iter().filter(is_reset).count(),
        wrong: differences.len(),
        bills: inspection.as_ref().map_or(0, |inspection| inspection.bills.len()),
        wrong_bills: mismatches.len(),
    };
    let lists = [("wrong replies", differences), ("failed requests", failures), ("wrong bills", mismatches)];
    let mut problems = Vec::from_iter(lists.iter().flat_map(|(what, list)| summarize(what, list)));
    match &inspection {
        Ok(inspection) => problems.extend(inspection.problems(before).map(String::from)),
        Err(error) => problems.insert(0, format!("the run broke off: {error:#}")),
    }
    let injected = rounds.iter().zip(1..).flat_map(|(window, round)| {
        window.faults.iter().map(move |&(fault, at_ms)| InjectedFault {
            fault,
            round,
            at_ms,
            silence_ms: window.longest_ms(),
        })
    });
    let faults: Vec<_> = injected.collect();
    let control_ms = windows.iter().filter(|window| window.faults.is_empty()).map(Window::longest_ms).collect();
    let (after, recoveries) = inspection.map(|seen| (Some(seen.footprint), seen.recoveries)).unwrap_or_default();
    let timeline = Timeline { logs, windows, summary: counts.summary(faults.len()), problems: problems.clone() };
    Outcome { seed, counts, problems, control_ms, faults, recoveries, before, after, timeline }
}

/// The count, and the first in each of the first few rounds. Each entry begins with its round.
fn summarize(what: &str, list: &[String]) -> Vec<String> {
    let by_round = list.chunk_by(|a, b| a.split(':').next() == b.split(':').next());
    let line = |(index, chunk): (usize, &[String])| match index {
        0 => format!("{what}: {}, the first {}", list.len(), chunk[0]),
        _ => format!("also {}", chunk[0]),
    };
    by_round.take(8).enumerate().map(line).collect()
}

impl Inspection {
    fn problems(&self, before: Footprint) -> impl Iterator<Item = &'static str> {
        let checks = [
            (self.has_loaded_again, "the model was loaded again"),
            (self.footprint.kv_pages > before.kv_pages, "KV pages have leaked"),
            (self.footprint.descriptors > before.descriptors, "descriptors have leaked"),
            (self.footprint.other_bytes > before.other_bytes + MEMORY_SLACK.0, "memory has grown"),
        ];
        checks.into_iter().filter_map(|(is_so, problem)| is_so.then_some(problem))
    }
}

impl Counts {
    fn summary(&self, faults: usize) -> String {
        let Self { completed, hung_up, refused, cut, failed, wrong, bills, wrong_bills, .. } = self;
        let drained =
            if refused + cut > 0 { format!(" Drains refused {refused} and cut {cut}.") } else { String::new() };
        format!(
            "{faults} faults. {completed} replies completed, {failed} failed, {wrong} wrong, {hung_up} left early.\
             {drained} {bills} bills, {wrong_bills} wrong."
        )
    }
}

fn milliseconds(start: Instant, time: Instant) -> f64 {
    time.saturating_duration_since(start).as_secs_f64() * 1000.0
}

#[cfg(test)]
mod tests {
    use super::ledger::ExpectedBill;
    use super::*;

    /// Each reply has a token every millisecond.
    fn log(replies_ms: &[(u32, u32)]) -> ClientLog {
        let reply = |&(first, last): &(u32, u32)| Reply {
            sent_ms: 0.0,
            arrivals_ms: (first..=last).map(f64::from).collect(),
            ended_ms: last.into(),
            ending: Ending::Complete,
            difference: None,
            expected_bill: ExpectedBill::default(),
        };
        ClientLog { is_streamed: true, replies: replies_ms.iter().map(reply).collect() }
    }

    #[test]
    fn one_stream_that_waits_for_its_first_token_shows_among_others_that_flow() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let record = Record { controls: vec![start], rounds: vec![vec![(Fault::StopKeeper, at(1000))]] };
        let logs = [log(&[(1, 2000)]), log(&[(5, 1010), (1410, 2000)])];
        let windows = windows(&record, &logs, start, at(2000));
        assert_eq!(Vec::from_iter(windows.iter().map(Window::longest_ms)), [5.0, 400.0]);
    }
}
