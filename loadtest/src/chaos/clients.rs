//! The clients, which send the cases over and over and judge each reply.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::cases::Case;
use super::ledger::ExpectedBill;
use super::request::{Connection, End, HangUp, Received};
use super::{Fault, Plan, milliseconds};

/// One request in this many is left early.
const HANG_UP_ODDS: usize = 8;
const STREAMS_PER_UNSTREAMED: usize = 4;

/// The server, as the clients know it.
pub struct Target {
    run: Mutex<Arc<Run>>,
    /// Whether each stream has yet to get something.
    waiting: Vec<AtomicBool>,
    is_over: AtomicBool,
}

/// One run of its command.
struct Run {
    url: String,
    drain: OnceLock<Fault>,
}

/// One client's replies.
pub struct ClientLog {
    pub is_streamed: bool,
    pub replies: Vec<Reply>,
}

/// Its times count from the start of the load.
pub struct Reply {
    pub sent_ms: f64,
    /// When tokens came.
    pub arrivals_ms: Vec<f64>,
    pub ended_ms: f64,
    pub ending: Ending,
    /// Where it first differs from the undisturbed one.
    pub difference: Option<String>,
    pub expected_bill: ExpectedBill,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Complete,
    HungUp,
    /// It came too late for a draining server.
    Refused,
    /// A drain's timeout has ended it, with an error that says so.
    Cut,
    Failed(String),
}

impl Target {
    pub fn new(url: &str, streams: usize) -> Self {
        let waiting = (0..streams).map(|_| AtomicBool::new(true)).collect();
        Self { run: Mutex::new(Run::new(url)), waiting, is_over: AtomicBool::new(false) }
    }

    /// From now on, each stream counts as waiting until it gets something.
    pub fn watch_streams(&self) {
        self.waiting.iter().for_each(|waits| waits.store(true, Ordering::Relaxed));
    }

    pub fn waiting_streams(&self) -> usize {
        self.waiting.iter().filter(|waits| waits.load(Ordering::Relaxed)).count()
    }

    pub fn draining(&self, drain: Fault) {
        self.run().drain.get_or_init(|| drain);
    }

    pub fn restarted(&self, url: &str) {
        *self.run.lock().unwrap_or_else(PoisonError::into_inner) = Run::new(url);
    }

    /// The clients finish their replies, and leave.
    pub fn finish(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn run(&self) -> Arc<Run> {
        Arc::clone(&self.run.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Run {
    fn new(url: &str) -> Arc<Self> {
        Arc::new(Self { url: url.into(), drain: OnceLock::new() })
    }
}

/// Every other client keeps its connection. They take the tenants, each a name and a key, in turn.
pub async fn run(
    target: &Target,
    plan: &Plan,
    cases: &[Case],
    tenants: &[(&'static str, String)],
    start: Instant,
) -> Result<Vec<ClientLog>> {
    let client = async |index: usize| {
        let ((tenant, key), is_streamed) = (&tenants[index % tenants.len()], index < plan.streams);
        let (mut rng, mut replies) = (Rng::with_seed(plan.seed.wrapping_add(index as u64)), Vec::new());
        let (mut cases, mut usual, is_kept) =
            (cases.iter().cycle().skip(index), Duration::ZERO, index.is_multiple_of(2));
        while !target.is_over() {
            let run = target.run();
            let connection = Connection::new(&run.url, key, is_kept)?;
            let is_current = || !target.is_over() && Arc::ptr_eq(&run, &target.run());
            while is_current()
                && let Some(case) = cases.next()
            {
                let hang_up = match (rng.usize(..HANG_UP_ODDS), is_streamed) {
                    (0, true) => HangUp::AfterEvents(rng.usize(1..=case.streamed.events.len())),
                    (0, false) => HangUp::After(usual.mul_f64(rng.f64())),
                    _ => HangUp::Never,
                };
                let (expected, sent) = (if is_streamed { &case.streamed } else { &case.whole }, Instant::now());
                let on_chunk =
                    || target.waiting.get(index).into_iter().for_each(|waits| waits.store(false, Ordering::Relaxed));
                let received = connection.send(&expected.body, hang_up, on_chunk).await;
                let ending = ending(&received, run.drain.get().copied());
                let events = received.events.iter().map(|(_, event)| event.as_str());
                let has_tokens = |count: &usize| case.tokens_sent.get(*count).is_none_or(|sent| *sent.start() > 0);
                let counted = received.events.iter().zip(1..).filter(|(_, count)| !is_streamed || has_tokens(count));
                let mut arrivals_ms: Vec<_> = counted.map(|((time, _), _)| milliseconds(start, *time)).collect();
                arrivals_ms.dedup();
                arrivals_ms.shrink_to_fit();
                replies.push(Reply {
                    sent_ms: milliseconds(start, sent),
                    arrivals_ms,
                    ended_ms: milliseconds(start, Instant::now()),
                    difference: expected.difference(events, ending == Ending::Complete),
                    expected_bill: expected_bill(tenant, case, is_streamed, &received, &ending),
                    ending: ending.clone(),
                });
                match ending {
                    Ending::Complete => usual = sent.elapsed(),
                    Ending::HungUp => {}
                    // A server that has gone would otherwise be asked thousands of times a second.
                    Ending::Failed(_) => sleep(Duration::from_millis(100)).await,
                    // Its port is free now, and may soon be another program's.
                    Ending::Refused | Ending::Cut => {
                        while is_current() {
                            sleep(Duration::from_millis(2)).await;
                        }
                    }
                }
            }
        }
        Ok(ClientLog { is_streamed, replies })
    };
    try_join_all((0..plan.streams + plan.streams.div_ceil(STREAMS_PER_UNSTREAMED)).map(client)).await
}

/// A drain may turn a request away. Once it has admitted one, only its timeout may end that, and with an error.
fn ending(received: &Received, drain: Option<Fault>) -> Ending {
    let is_admitted = received.id.as_ref().is_some_and(|id| id.starts_with("cmpl-"));
    let is_shutdown = |error: &str| error.contains("\"shutting_down\"");
    match &received.end {
        End::Whole => Ending::Complete,
        End::HungUp => Ending::HungUp,
        End::Broken(_) if drain.is_some() && received.id.is_none() => Ending::Refused,
        End::Error(error) if drain.is_some() && !is_admitted && is_shutdown(error) => Ending::Refused,
        End::Error(error) if drain == Some(Fault::DrainTimeout) && is_shutdown(error) => Ending::Cut,
        End::Error(cause) | End::Broken(cause) => {
            Ending::Failed(format!("{cause} (after {} events)", received.events.len()))
        }
    }
}

fn expected_bill(
    tenant: &'static str,
    case: &Case,
    is_streamed: bool,
    received: &Received,
    ending: &Ending,
) -> ExpectedBill {
    let all = case.usage.completion_tokens;
    let sent = case.tokens_sent.get(received.events.len()).filter(|_| is_streamed).cloned().unwrap_or(0..=0);
    let completion_tokens = match &received.end {
        End::Whole => Some(all..=all),
        _ if *ending == Ending::Refused => None,
        End::Error(_) if received.events.is_empty() && !is_streamed => None,
        End::Error(_) => Some(sent),
        // More may have been on its way.
        End::HungUp | End::Broken(_) => Some(*sent.start()..=all),
    };
    ExpectedBill {
        id: received.id.clone(),
        tenant,
        prompt_tokens: case.usage.prompt_tokens,
        cached_tokens: received.cached_tokens,
        completion_tokens,
        is_complete: *ending == Ending::Complete,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_drain_excuses_an_error_and_only_its_timeout_a_reply_that_has_begun() {
        let ending = |id: Option<&str>, end, drain| {
            let mut received = Received::default();
            (received.id, received.end) = (id.map(String::from), end);
            ending(&received, drain)
        };
        let (reset, shutdown) = (|| End::Broken("reset".into()), || End::Error(r#""code":"shutting_down""#.into()));
        assert_eq!(ending(None, reset(), Some(Fault::Drain)), Ending::Refused);
        assert_eq!(ending(Some("cmpl-1"), shutdown(), Some(Fault::DrainTimeout)), Ending::Cut);
        for failed in [
            ending(None, reset(), None),
            ending(Some("cmpl-1"), shutdown(), Some(Fault::Drain)),
            ending(Some("cmpl-1"), reset(), Some(Fault::DrainTimeout)),
            ending(Some("req-1"), End::Error("HTTP 500".into()), Some(Fault::DrainTimeout)),
        ] {
            assert!(matches!(failed, Ending::Failed(_)), "{failed:?}");
        }
    }
}
