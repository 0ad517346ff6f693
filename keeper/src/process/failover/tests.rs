use std::collections::VecDeque;
use std::time::Duration;

use standfast_control::{Report, Role};

use super::FailoverPair;
use super::member::MemberCommand::{AskToExit, Blame, Kill};
use super::member::{Member, MemberCommand, Stage, Termination};
use crate::process::child::ExitCause;
use crate::process::restart::{Health, RestartReason};
use crate::process::role::{AllocationId, ChildRole};
use crate::process::watchdog::{Stall, TICK};

const HANG_TIMEOUT: Duration = Duration::from_millis(600);

/// A pair of executors, with simulated processes, lease and clock.
struct Sim {
    pair: FailoverPair<()>,
    now: Duration,
    processes: Vec<Process>,
    is_under_mps: bool,
    takeovers: u64,
    /// The pids that have been blamed, and all commands, in order.
    blamed: Vec<u32>,
    commands: Vec<(u32, MemberCommand)>,
    recoveries: Vec<String>,
}

/// Its pid is its index.
#[derive(Default)]
struct Process {
    has_started: bool,
    has_had_lease: bool,
    has_progressed: bool,
    stall: Option<Stall>,
    is_unreachable: bool,
    /// Whether its death was its own fault, once it is dead.
    death: Option<bool>,
    /// What the keeper has yet to hear of it. `None` is its exit.
    outbox: VecDeque<Option<Report>>,
}

impl Sim {
    fn new() -> Self {
        Self {
            pair: FailoverPair::new(Role::Executor, Some("model".into())),
            now: Duration::from_secs(100),
            processes: Vec::new(),
            is_under_mps: false,
            takeovers: 0,
            blamed: Vec::new(),
            commands: Vec::new(),
            recoveries: Vec::new(),
        }
    }

    /// With process 0 active, and 1 as its standby.
    fn serving() -> Self {
        let mut sim = Self::new();
        sim.run(3);
        sim
    }

    /// Ticks in which every process does all that it can, and the keeper hears all of it.
    fn run(&mut self, ticks: usize) {
        for _ in 0..ticks {
            self.tick();
            for pid in 0..self.processes.len() as u32 {
                while self.advance(pid) || self.deliver(pid) {}
            }
        }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let health = |member: &Member<()>| {
            let process = &self.processes[member.pid as usize];
            let rule = self.pair.watch_rule(member);
            let stall = process.stall.filter(|stall| rule.is_some_and(|rule| rule.must_beat || stall.is_stopped));
            Health { stall, is_unreachable: process.is_unreachable, has_progressed: process.has_progressed }
        };
        let health: Vec<_> = self.pair.members.iter().map(health).collect();
        for command in self.pair.handle_tick(&health, HANG_TIMEOUT, self.now) {
            self.execute(command);
        }
        if let Some(command) = self.pair.poll_upgrade() {
            self.execute(command);
        }
        if self.pair.next_spawn().is_some_and(|from| from <= self.now) {
            let (allocation_id, pipes) = (AllocationId::default(), self.is_under_mps.then(Default::default));
            let role = ChildRole::Executor { instance: 0, allocation_id, domain: 0, pipes };
            self.pair.handle_spawn(Ok(Member::new((), self.processes.len() as u32, role, self.now)), self.now);
            self.processes.push(Process::default());
        }
    }

    fn execute(&mut self, (pid, command): (u32, MemberCommand)) {
        self.commands.push((pid, command));
        match command {
            Blame => self.blamed.push(pid),
            AskToExit if self.processes[pid as usize].stall.is_some() => {}
            AskToExit | Kill => self.end(pid, false),
        }
    }

    /// A process finishes starting, or takes a free lease. Says whether it did.
    fn advance(&mut self, pid: u32) -> bool {
        let is_lease_free = !self.processes.iter().any(|other| other.has_had_lease && other.death.is_none());
        let process = &mut self.processes[pid as usize];
        let report = match process {
            Process { death: Some(_), .. } | Process { stall: Some(_), .. } => return false,
            Process { has_started: false, .. } => Report::Standby,
            _ if is_lease_free => {
                (process.has_had_lease, self.takeovers) = (true, self.takeovers + 1);
                Report::Active { since: self.now, ready: self.now, takeover: self.takeovers }
            }
            _ => return false,
        };
        process.has_started = true;
        process.outbox.push_back(Some(report));
        true
    }

    /// The keeper hears one thing of a process. Says whether there was any.
    fn deliver(&mut self, pid: u32) -> bool {
        let process = &mut self.processes[pid as usize];
        match process.outbox.pop_front() {
            None => return false,
            Some(Some(report)) => self.pair.handle_report(pid, &report, self.now),
            Some(None) => {
                let is_own_fault = process.death.unwrap();
                let exit = ExitCause { cause: if is_own_fault { "crashed" } else { "killed" }.into(), is_own_fault };
                let exited = self.pair.handle_exit(pid, exit, process.has_progressed, self.now).unwrap();
                self.blamed.extend(exited.must_blame.then_some(pid));
            }
        }
        self.recoveries.extend(self.pair.poll_recovery().map(|(cause, _)| cause));
        true
    }

    fn end(&mut self, pid: u32, is_own_fault: bool) {
        let process = &mut self.processes[pid as usize];
        if process.death.is_none() {
            (process.death, process.stall) = (Some(is_own_fault), None);
            process.outbox.push_back(None);
        }
    }

    fn stall(&mut self, pid: u32, is_stopped: bool) {
        let process = &mut self.processes[pid as usize];
        process.stall = process.stall.or(process.death.is_none().then_some(Stall { since: self.now, is_stopped }));
    }

    fn stages(&self) -> Vec<(u32, Stage)> {
        self.pair.members.iter().map(|member| (member.pid, member.stage)).collect()
    }
}

#[test]
fn a_standby_is_spawned_only_beside_an_active_member() {
    let mut sim = Sim::new();
    (0..5).for_each(|_| sim.tick());
    assert_eq!(sim.stages(), [(0, Stage::Starting)]);
    assert!(!sim.pair.is_available());
    sim.run(2);
    assert_eq!(sim.stages(), [(0, Stage::Active), (1, Stage::Standby)]);
    assert!(sim.pair.is_complete() && sim.pair.next_spawn().is_none());
}

#[test]
fn the_standby_is_promoted_before_the_exit_is_heard_and_a_kill_blames_nobody() {
    let mut sim = Sim::serving();
    sim.end(0, false);
    assert!(sim.advance(1) && sim.deliver(1));
    assert_eq!(sim.stages(), [(0, Stage::Succeeded), (1, Stage::Active)]);
    // The dead one's memory is not fenced off until it has exited.
    assert_eq!((sim.pair.sole_takeover(), sim.recoveries.len()), (None, 0));
    sim.deliver(0);
    assert_eq!(sim.pair.sole_takeover(), Some(2));
    assert_eq!(sim.pair.next_spawn(), Some(sim.now + Duration::from_millis(50)));
    assert_eq!(sim.recoveries, ["killed"]);
    assert!(sim.blamed.is_empty() && sim.pair.crashes.count == 0);
}

#[test]
fn a_hang_is_blamed_once_before_the_kill_and_a_stop_from_outside_never() {
    let hung = (false, vec![(0, Blame), (0, Kill)], "hung", 1);
    for (is_stopped, commands, cause, crashes) in [hung, (true, vec![(0, Kill)], "stopped from outside", 0)] {
        let mut sim = Sim::serving();
        sim.stall(0, is_stopped);
        sim.run(3);
        assert_eq!(sim.commands, commands);
        assert_eq!(sim.recoveries, [cause]);
        assert_eq!((sim.blamed.len() as u32, sim.pair.crashes.count), (crashes, crashes));
    }
}

#[test]
fn a_stalled_mps_client_is_terminated_through_mps_and_not_killed() {
    let mut sim = Sim { is_under_mps: true, ..Sim::new() };
    sim.run(3);
    sim.stall(0, false);
    sim.run(3);
    assert_eq!(sim.commands, [(0, Blame)]);
    assert_eq!(sim.pair.members[0].termination, Some(Termination::Wanted));
}

#[test]
fn an_unreachable_mps_client_is_terminated_through_mps_and_blamed_for_nothing() {
    let mut sim = Sim { is_under_mps: true, ..Sim::new() };
    sim.run(3);
    sim.processes[0].is_unreachable = true;
    sim.run(3);
    assert_eq!(sim.pair.members[0].termination, Some(Termination::Wanted));
    sim.end(0, false);
    sim.run(2);
    assert_eq!(sim.recoveries, ["could not be reached"]);
    assert!(sim.commands.is_empty() && sim.blamed.is_empty() && sim.pair.crashes.count == 0);
}

#[test]
fn a_death_that_the_keeper_has_a_reason_for_is_no_crash() {
    let mut sim = Sim::serving();
    let member = &mut sim.pair.members[0];
    assert_eq!(member.request_restart(RestartReason::SharedGpuFault("illegal address".into())), None);
    assert_eq!(member.request_restart(RestartReason::MpsServerFailed("it died".into())), Some(Kill));
    sim.end(0, true);
    sim.run(2);
    assert_eq!(sim.recoveries, ["illegal address"]);
    assert!(sim.blamed.is_empty() && sim.pair.crashes.count == 0);
}

#[test]
fn a_crash_loop_backs_off_and_ends_once_the_pair_is_stable() {
    let mut sim = Sim::new();
    let delays_ms = [0, 1, 2, 3, 4, 5].map(|pid| {
        while sim.pair.members.is_empty() {
            sim.tick();
        }
        sim.end(pid, true);
        sim.deliver(pid);
        (sim.pair.next_spawn().unwrap() - sim.now).as_millis()
    });
    assert_eq!(delays_ms, [0, 0, 0, 100, 200, 400]);
    assert_eq!(sim.pair.backoff().map(|backoff| (backoff.crashes, backoff.cause)), Some((6, "crashed".into())));
    sim.run(10);
    assert!(sim.pair.is_complete() && sim.pair.crash_loop().is_some());
    sim.run(20);
    assert!(sim.pair.is_available() && sim.pair.crash_loop().is_none());
}

#[test]
fn an_upgrade_replaces_the_standby_and_then_the_active_member() {
    let mut sim = Sim::serving();
    sim.pair.members.iter_mut().for_each(|member| member.is_outdated = true);
    sim.run(10);
    assert_eq!(sim.commands, [(1, AskToExit), (0, AskToExit)]);
    assert_eq!(sim.stages(), [(2, Stage::Active), (3, Stage::Standby)]);
    assert_eq!(sim.recoveries, ["upgraded"]);
}

#[test]
fn a_pair_that_stays_without_an_active_member_becomes_unavailable() {
    let mut sim = Sim::serving();
    for pid in [0, 1] {
        sim.end(pid, false);
        sim.deliver(pid);
    }
    let available_ticks = (0..100).take_while(|_| {
        sim.tick();
        sim.pair.is_available()
    });
    assert_eq!(TICK * available_ticks.count() as u32, 10 * HANG_TIMEOUT);
}

/// Processes crash, hang, are stopped, killed and upgraded at any moment, and the keeper hears of it late.
#[test]
fn after_any_faults_the_pair_is_complete_again_and_every_takeover_is_accounted_for() {
    let (mut crash_loops, mut recoveries) = (0, 0);
    for seed in 0..150 {
        let (mut rng, mut sim) = (fastrand::Rng::with_seed(seed), Sim::new());
        // Those that have crashed or hung, as opposed to being ended from outside.
        let mut at_fault = Vec::new();
        for _ in 0..400 {
            let pid = rng.choice(sim.stages()).map(|(pid, _)| pid);
            match (rng.u8(..40), pid) {
                (0..10, _) | (_, None) => {
                    let (spawned, earliest) = (sim.processes.len(), sim.pair.crashes.next_attempt());
                    sim.tick();
                    assert!(sim.processes.len() == spawned || sim.now >= earliest, "seed {seed}");
                }
                (10..20, Some(pid)) => _ = sim.advance(pid),
                (20..32, Some(pid)) => _ = sim.deliver(pid),
                (32..35, Some(pid)) => {
                    at_fault.push(pid);
                    sim.end(pid, true);
                }
                (35, Some(pid)) => {
                    at_fault.push(pid);
                    sim.stall(pid, false);
                }
                (36, Some(pid)) => sim.stall(pid, true),
                (37, Some(pid)) => sim.end(pid, false),
                (38, Some(pid)) => sim.processes[pid as usize].has_progressed = true,
                _ => sim.pair.members.iter_mut().for_each(|member| member.is_outdated = true),
            }
            let actives = sim.stages().into_iter().filter(|&(_, stage)| stage == Stage::Active);
            assert!(actives.count() <= 1 && sim.pair.members.len() <= 2, "seed {seed}");
            crash_loops += usize::from(sim.pair.crash_loop().is_some());
        }
        // A standby that hangs shows that only when it is needed.
        sim.processes.iter_mut().for_each(|process| process.stall = None);
        sim.run(200);

        let pair = &sim.pair;
        assert!(pair.is_complete() && pair.is_available() && !pair.is_outdated(), "seed {seed}");
        assert_eq!((pair.crash_loop(), pair.sole_takeover()), (None, Some(sim.takeovers)), "seed {seed}");
        assert_eq!(sim.recoveries.len() as u64, sim.takeovers - 1, "seed {seed}");
        sim.blamed.sort_unstable();
        assert!(sim.blamed.is_sorted_by(|a, b| a < b), "seed {seed}: a process is blamed twice");
        assert!(sim.blamed.iter().all(|pid| at_fault.contains(pid)), "seed {seed}: {:?}", sim.blamed);
        recoveries += sim.recoveries.len();
    }
    assert!(crash_loops > 50 && recoveries > 500, "{crash_loops} crash loops and {recoveries} recoveries");
}
