use std::sync::mpsc;
use std::time::Duration;

use anyhow::anyhow;
use standfast_control::DeviceName::Cuda;
use standfast_control::Report;

use super::attempt::{Attempt, AttemptEvent, Command, Ending, NewExecutor, Step};
use super::plan::{Allocation, InstanceFacts, Plan, plan};
use super::queue::JobKind::{self, Grow, Move, Wake};
use super::queue::JobQueue;
use crate::instances::kv_resizing::GrowReason::{PrefixCache, Requests};
use crate::process::failover::member::Stage;

const SECOND: Duration = Duration::from_secs(1);
const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(10);

/// An attempt on `cuda:1`, with a simulated clock.
struct Sim {
    attempt: Attempt,
    now: Duration,
}

impl Sim {
    fn new(kind: JobKind) -> Self {
        let now = Duration::ZERO;
        Self { attempt: Attempt::new(kind, Cuda(1), Step::Allocating, SELF_TEST_TIMEOUT, now), now }
    }

    /// A move whose new executor has been spawned.
    fn handing_over() -> Self {
        let mut sim = Self::new(Move(Cuda(1)));
        assert_eq!(sim.report(Report::Allocated(vec![8, 2])), "Install([8, 2])");
        assert_eq!(sim.handle(AttemptEvent::Installed), "");
        // The GPU may have no place for it at first.
        for has_spawned in [false, true] {
            assert_eq!(sim.poll(false, absent()), "SpawnExecutor");
            assert_eq!(sim.handle(AttemptEvent::Spawned { has_spawned }), "");
        }
        sim
    }

    /// The command, as text.
    fn handle(&mut self, event: AttemptEvent<'_>) -> String {
        match self.attempt.handle(event, self.now) {
            Ok(None) => String::new(),
            Ok(Some(Command::End(Ending::TryAgain(error)))) => format!("try again: {error}"),
            Ok(Some(command)) => format!("{command:?}"),
            Err(error) => format!("fail: {error}"),
        }
    }

    fn report(&mut self, report: Report) -> String {
        self.handle(AttemptEvent::Report(&report))
    }

    fn poll(&mut self, is_settled: bool, new_executor: NewExecutor) -> String {
        self.handle(AttemptEvent::Poll { is_settled, new_executor })
    }

    /// Polls once a second. Returns the first command, and when it came.
    fn wait(&mut self) -> (u64, String) {
        loop {
            match self.poll(false, NewExecutor::Unwanted) {
                command if command.is_empty() => self.now += SECOND,
                command => return (self.now.as_secs(), command),
            }
        }
    }
}

fn absent() -> NewExecutor {
    NewExecutor::Absent { last_exit_cause: "killed".into() }
}

#[test]
fn a_move_pauses_the_old_executor_only_for_a_ready_new_one_and_ends_when_it_has_settled() {
    let mut sim = Sim::handing_over();
    assert_eq!(sim.poll(true, NewExecutor::Present(Stage::Starting)), "");
    assert_eq!(sim.poll(true, NewExecutor::Present(Stage::Standby)), "MarkExecutorReady");
    assert!(sim.attempt.needs_migrator());
    assert_eq!(sim.report(Report::Moved { pause: SECOND, pages: 1 }), "");
    assert!(!sim.attempt.needs_migrator());
    assert_eq!([false, true].map(|is_settled| sim.poll(is_settled, NewExecutor::Unwanted)), ["", "End(Done)"]);
}

#[test]
fn a_death_is_tried_again_and_an_error_is_not() {
    assert_eq!(Sim::handing_over().poll(false, absent()), "try again: its new executor ended: killed");
    let death = AttemptEvent::MigratorDied("killed".into());
    assert_eq!(Sim::handing_over().handle(death), "try again: its migrator died: killed");
    assert_eq!(Sim::handing_over().report(Report::Failed("no".into())), "fail: no");
    assert_eq!(Sim::handing_over().report(Report::Allocated(vec![])), "fail: unexpected Allocated([])");
    assert_eq!(Sim::handing_over().wait(), (300, "fail: it has taken more than 5 minutes".into()));
}

#[test]
fn a_pool_has_grown_at_once_but_a_wake_up_waits_for_its_executors() {
    assert_eq!(Sim::new(Grow(Requests(2))).handle(AttemptEvent::Installed), "End(Done)");
    let mut sim = Sim::new(Wake);
    assert_eq!(sim.handle(AttemptEvent::Installed), "");
    assert_eq!([false, true].map(|is_settled| sim.poll(is_settled, NewExecutor::Unwanted)), ["", "End(Done)"]);
}

#[test]
fn room_is_made_for_all_but_a_prefix_cache_and_then_the_job_is_tried_again() {
    let too_full = "fail: cuda:1 is too full: it lacks 7 B of memory";
    assert_eq!(
        [Wake, Grow(Requests(2)), Grow(PrefixCache(2))].map(|kind| Sim::new(kind).report(Report::NeedsMemory(7))),
        ["AskForRoom { lacking: 7, is_urgent: true }", "AskForRoom { lacking: 7, is_urgent: false }", too_full]
    );
    assert_eq!(Sim::new(Wake).handle(AttemptEvent::AskedForRoom { lacking: 7, donors: None }), too_full);

    let mut sim = Sim::new(Wake);
    sim.handle(AttemptEvent::AskedForRoom { lacking: 7, donors: Some(vec![3, 4]) });
    assert!(!sim.attempt.needs_migrator());
    for (is_complete, command) in [(false, ""), (true, "try again: there is too little memory")] {
        assert_eq!(sim.poll(false, NewExecutor::Unwanted), "Release([3, 4])");
        assert_eq!(sim.handle(AttemptEvent::Released { is_complete }), command);
    }
}

#[test]
fn only_a_running_self_test_has_the_shorter_limit() {
    let mut hung = Sim::new(Wake);
    hung.now += 60 * SECOND;
    hung.report(Report::SelfTestStarted);
    let (seconds, command) = hung.wait();
    assert!(seconds == 71 && command.contains("limits.self_test_timeout (10s)"), "{command} at {seconds}");
    assert!(hung.attempt.self_test.is_running());

    let mut passed = Sim::new(Wake);
    assert_eq!([Report::SelfTestStarted, Report::Passed].map(|report| passed.report(report)), ["", ""]);
    assert_eq!(passed.wait().0, 300);
    assert!(!passed.attempt.self_test.is_running());
}

#[test]
fn a_failed_self_test_fails_a_parked_model_with_backoff_until_it_wakes_or_moves() {
    for cure in [Wake, Move(Cuda(1))] {
        let mut failure = None;
        let mut note = |kind: JobKind, error, in_self_test| {
            let pause = kind.note_outcome(error, in_self_test, &mut failure, Duration::ZERO);
            (pause.as_secs(), failure.as_ref().map(|failure| failure.error.clone()))
        };
        assert_eq!([note(Wake, Some("full"), false), note(Wake, Some("full"), false)], [(2, None), (2, None)]);
        assert_eq!(note(Move(Cuda(1)), Some("wrong"), true), (2, None));
        assert_eq!(note(Grow(Requests(2)), Some("full"), false), (10, None));
        let pauses: Vec<_> = (0..10).map(|_| note(Wake, Some("wrong"), true).0).collect();
        assert_eq!(pauses, [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(note(Wake, Some("full"), false), (300, Some("full".into())));
        assert_eq!(note(cure, None, false), (0, None));
    }
}

#[test]
fn a_wake_up_goes_first_and_a_moves_followers_go_before_other_jobs_until_one_fails() {
    let mut queue = JobQueue::default();
    queue.add_move(vec![1, 2, 3], Cuda(1), mpsc::channel().0);
    queue.add(4, Grow(Requests(2)));
    queue.add(5, Wake);
    let mut done = Vec::new();
    while let Some(job) = queue.poll_job(|_| true) {
        let number = job.instance_number;
        done.push((number, queue.conclude(job, number != 2).is_some()));
    }
    assert_eq!(done, [(5, false), (3, false), (2, true), (4, false)]);
}

#[test]
fn a_job_gets_four_attempts_and_each_waits_for_the_last_ones_executor() {
    for has_moved in [false, true] {
        let mut queue = JobQueue::default();
        queue.add(1, Move(Cuda(1)));
        let (job, outcome) = loop {
            let job = queue.poll_job(|_| false).unwrap();
            match queue.handle_ending(job, Ending::TryAgain(anyhow!("it died")), has_moved) {
                Some(end) => break end,
                None => assert!(queue.poll_job(|_| true).is_none()),
            }
        };
        assert_eq!((job.attempts, outcome.is_ok()), (4, has_moved));
    }
}

#[test]
fn a_plan_asks_for_what_the_job_needs_and_for_nothing_once_it_is_pointless() {
    let parked = InstanceFacts {
        device: Cuda(0),
        first_chunk_bytes: 2,
        executors_bytes: 100,
        followers_bytes: 30,
        ..InstanceFacts::default()
    };
    let awake = InstanceFacts { chunks: Some(vec![2, 4]), has_executors: true, ..parked.clone() };
    let allocate = |gpu, chunks: &[u64], headroom, timeout_s| {
        Plan::Allocate(Allocation { device: Cuda(gpu), chunks: chunks.into(), headroom, timeout: timeout_s * SECOND })
    };
    for (kind, is_retry, instance, expected) in [
        (Wake, false, &parked, allocate(0, &[2], 100, 0u32)),
        (Wake, true, &parked, allocate(0, &[2], 100, 2)),
        (Wake, false, &InstanceFacts { has_executors: true, ..parked.clone() }, Plan::AwaitOwnExecutors),
        (Wake, false, &awake, Plan::Nothing),
        (Move(Cuda(1)), false, &awake, allocate(1, &[2, 4], 130, 0)),
        (Move(Cuda(1)), false, &parked, Plan::Reassign(Cuda(1))),
        (Move(Cuda(0)), false, &awake, Plan::Nothing),
        (Move(Cuda(0)), true, &awake, Plan::Settle),
        (Grow(Requests(4)), false, &awake, allocate(0, &[4], 50, 0)),
        (Grow(Requests(4)), false, &InstanceFacts { is_shrinking: true, ..awake.clone() }, Plan::Nothing),
        (Grow(PrefixCache(4)), false, &parked, Plan::Nothing),
    ] {
        assert_eq!(plan(kind, is_retry, instance.clone()), expected);
    }
}
