//! The timeline of a run: a row for each client, the faults, and the stall that followed each.

mod svg;
mod text;

use super::Fault;
use super::clients::{ClientLog, Ending, Reply};
use super::stall::Stall;

pub struct Timeline {
    pub(super) logs: Vec<ClientLog>,
    pub(super) windows: Vec<Window>,
    pub(super) summary: String,
    pub(super) problems: Vec<String>,
}

/// From one round of faults to the next, or an interval of the control.
pub struct Window {
    pub from_ms: f64,
    pub to_ms: f64,
    pub faults: Vec<(Fault, f64)>,
    /// Each stream's longest.
    pub stalls: Vec<Stall>,
}

/// What is marked at the end of a reply. The graver ones come last, and are drawn over the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Incident {
    Drained,
    Failed,
    Wrong,
}

impl Timeline {
    /// Whether the run has passed, and its counts.
    pub fn verdict(&self) -> String {
        format!("{}: {}", if self.problems.is_empty() { "Passed" } else { "FAILED" }, self.summary)
    }

    fn length_ms(&self) -> f64 {
        self.windows.last().map_or(0.0, |window| window.to_ms).max(1.0)
    }

    fn titles(&self) -> impl Iterator<Item = String> {
        let streams = self.logs.iter().filter(|log| log.is_streamed).count();
        let unstreamed = (1..=self.logs.len() - streams).map(|number| format!("unstreamed {number}"));
        (1..=streams).map(|number| format!("stream {number}")).chain(unstreamed)
    }

    fn faults(&self) -> impl Iterator<Item = (Fault, f64)> {
        self.windows.iter().flat_map(|window| window.faults.iter().copied())
    }

    /// Round times for the axis, at most `count` of them, each with its label.
    fn ticks(&self, count: usize) -> impl Iterator<Item = (f64, String)> {
        let length_ms = self.length_ms();
        let mut steps = (0..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let step_ms = steps.find(|&step| length_ms / (step as f64) < count as f64).expect("the steps keep growing");
        let times_ms = (0..).map(move |index| (index * step_ms) as f64).take_while(move |&time| time <= length_ms);
        times_ms.map(|time_ms| (time_ms, format!("{} s", time_ms / 1000.0)))
    }
}

impl Window {
    pub fn name(&self) -> String {
        Vec::from_iter(self.faults.iter().map(|(fault, _)| fault.names().0)).join(" + ")
    }

    pub fn longest_ms(&self) -> f64 {
        self.stalls.iter().map(|stall| stall.length_ms).fold(0.0, f64::max)
    }
}

impl Incident {
    /// With their times, the gravest last.
    fn all(log: &ClientLog) -> Vec<(Self, f64)> {
        let of = |reply: &Reply| match reply.ending {
            _ if reply.difference.is_some() => Some(Self::Wrong),
            Ending::Failed(_) => Some(Self::Failed),
            Ending::Refused | Ending::Cut => Some(Self::Drained),
            Ending::Complete | Ending::HungUp => None,
        };
        let mut all = Vec::from_iter(log.replies.iter().filter_map(|reply| Some((of(reply)?, reply.ended_ms))));
        all.sort_by_key(|&(incident, _)| incident);
        all
    }

    /// In words, and as a mark for the terminal.
    fn names(self) -> (&'static str, char) {
        match self {
            Self::Drained => ("refused or cut by a drain", '/'),
            Self::Failed => ("failed request", '!'),
            Self::Wrong => ("wrong reply", 'X'),
        }
    }
}

/// The times that a reply fills in its row: those of its tokens, or all of its wait if it is no stream.
fn spans_ms<'a>(log: &ClientLog, reply: &'a Reply) -> impl Iterator<Item = (f64, f64)> + use<'a> {
    let sent_ms = (!log.is_streamed).then_some(reply.sent_ms);
    reply.arrivals_ms.iter().map(move |&time| (sent_ms.unwrap_or(time), time))
}
