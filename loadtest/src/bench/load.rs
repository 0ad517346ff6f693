use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::driver::{Cause, Endpoint, Failure, Timeline};

/// A schedule is given up once it has run this long and sent this many for each tenant, and every one has failed.
/// A wrong key would otherwise take a whole trace's hour to report.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
const GIVE_UP_REQUESTS: usize = 10;

pub struct Sample {
    /// The index of the endpoint that sent it.
    pub tenant: usize,
    pub timeline: Timeline,
}

/// Sends each body at its time from now, or if it has none, as soon as fewer than `concurrency` are in flight. The
/// endpoints take turns. The samples are in the order of the bodies. With a title, there is a progress bar.
pub async fn send_all(
    endpoints: &[Endpoint],
    bodies: impl ExactSizeIterator<Item = (Option<Duration>, Value)>,
    concurrency: usize,
    title: Option<&str>,
) -> Vec<Sample> {
    let count = bodies.len();
    let progress = title.map_or_else(ProgressBar::hidden, |title| progress_bar(title, count));
    let (room, failed) = (Arc::new(Semaphore::new(concurrency)), Arc::new(AtomicUsize::new(0)));
    let mut tasks = Vec::new();
    let mut start = None;
    // Each body is made before its time comes, and only then, so a long trace's prompts are never all in memory.
    for ((at, body), (tenant, endpoint)) in bodies.zip(endpoints.iter().enumerate().cycle()) {
        let start = *start.get_or_insert_with(Instant::now);
        let due = at.map(|at| start + at);
        match due {
            Some(due) if due > Instant::now() => tokio::time::sleep_until(due.into()).await,
            // Even in a burst, the requests before this one get to leave, and arrivals are timed as they come.
            _ => tokio::task::yield_now().await,
        }
        let is_hopeless =
            tasks.len() >= GIVE_UP_REQUESTS * endpoints.len() && failed.load(Ordering::Relaxed) == tasks.len();
        if is_hopeless && at.is_some_and(|at| at >= GIVE_UP_AFTER) {
            break;
        }
        let place = Arc::clone(&room).acquire_owned().await.expect("nothing closes the semaphore");
        let scheduled = due.unwrap_or_else(Instant::now);
        let (endpoint, progress, failed) = (endpoint.clone(), progress.clone(), Arc::clone(&failed));
        tasks.push(tokio::spawn(async move {
            let timeline = endpoint.stream(&body, scheduled, |_| ()).await;
            drop(place);
            if let Some(failure) = &timeline.failure {
                let failed = failed.fetch_add(1, Ordering::Relaxed) + 1;
                progress.set_message(format!("{failed} failed ({})", failure.cause));
            }
            progress.inc(1);
            Sample { tenant, timeline }
        }));
    }
    let mut samples = Vec::new();
    for task in tasks {
        samples.push(task.await.expect("no request panics"));
    }
    progress.finish_and_clear();
    let given_up = Failure::new(Cause::NotSent, format!("the first {} requests all failed", samples.len()));
    samples.extend(unsent(samples.len()..count, endpoints.len(), given_up));
    samples
}

/// Requests that were never sent count as failed, so that the counts add up to the workload's.
pub fn unsent(serials: Range<usize>, tenants: usize, failure: Failure) -> impl Iterator<Item = Sample> {
    let now = Instant::now();
    let timeline = Timeline { failure: Some(failure), ..Timeline::new(now, now) };
    serials.map(move |serial| Sample { tenant: serial % tenants, timeline: timeline.clone() })
}

/// Drawn on standard error, if that is a terminal.
fn progress_bar(title: &str, requests: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {elapsed} {msg}");
    let bar = ProgressBar::new(requests as u64).with_style(style.expect("the template is valid"));
    bar.set_prefix(title.to_owned());
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}
