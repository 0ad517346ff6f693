use std::time::Duration;

use standfast_control::{DeviceName, MpsCommand, Report, Task, Verdict};

use super::Command::{self, *};
use super::{Client, Executor, Instance, MpsEvent, MpsPolicy, Placement, Snapshot, UNKNOWN_CLIENT};
use crate::process::failover::member::{Stage, Termination};
use crate::process::restart::RestartReason;
use crate::process::watchdog::TICK;

const MODELS: [&str; 2] = ["a", "b"];
/// The pids in [`Sim::serving`].
const A: u32 = 10;
const B: u32 = 11;
const A_STANDBY: u32 = 12;
const B_STANDBY: u32 = 13;
const SERVERS: [u32; 2] = [100, 101];
const TASK: Task = Task { subject: 0, request_number: 1, reached: 0, until: 1, thread: 0 };

/// One GPU, with simulated executors and clock.
struct Sim {
    policy: MpsPolicy,
    instances: Vec<Instance<'static>>,
    executors: Vec<Executor>,
    /// The pids of those that are working on [`TASK`], and of those that a signal is ending meanwhile.
    busy: Vec<u32>,
    killed: Vec<u32>,
    /// On [`TASK`], in every instance.
    verdict: Option<Verdict>,
    next_pid: u32,
    now: Duration,
}

impl Sim {
    fn new(models: usize, is_exclusive: bool) -> Self {
        let instance = |&model| Instance { model, is_assigned: true, is_resident: true, ..Instance::default() };
        Self {
            policy: MpsPolicy::new(DeviceName::Cuda(0), is_exclusive, true, |_| false),
            instances: MODELS[..models].iter().map(instance).collect(),
            executors: Vec::new(),
            busy: Vec::new(),
            killed: Vec::new(),
            verdict: Some(Verdict::Clear),
            next_pid: A,
            now: Duration::ZERO,
        }
    }

    /// Two models, each with an executor and a standby.
    fn serving(is_exclusive: bool) -> Self {
        let mut sim = Self::new(2, is_exclusive);
        sim.start_managers();
        for (instance, stage) in [(0, Stage::Active), (1, Stage::Active), (0, Stage::Standby), (1, Stage::Standby)] {
            sim.spawn(instance, stage);
        }
        sim
    }

    fn start_managers(&mut self) {
        for command in self.tick() {
            let StartManager { domain } = command else { panic!("{command:?}") };
            self.hear_manager(domain, Report::Serving);
        }
    }

    /// Starts an executor where the policy places it, and has MPS confirm it.
    fn spawn(&mut self, instance: usize, stage: Stage) -> Option<usize> {
        let domain = if let Placement::Domain(domain) = self.place(instance).unwrap() { Some(domain) } else { None };
        let (pid, stage_since) = (self.next_pid, self.now);
        self.next_pid += 1;
        self.instances[instance].has_started = true;
        self.executors.push(Executor {
            pid,
            instance,
            domain,
            stage,
            stage_since,
            is_confirmed: false,
            termination: None,
        });
        if let Some(domain) = domain {
            assert_eq!(self.hear(pid, Report::Standby), [Send { domain, command: MpsCommand::Confirm { pid } }]);
            self.hear_manager(domain, Report::Client { pid, server: Some(SERVERS[domain]) });
        }
        domain
    }

    fn place(&self, instance: usize) -> Option<Placement> {
        self.policy.place_executor(instance, &self.snapshot())
    }

    fn snapshot(&self) -> Snapshot<'static> {
        let verdict = self.verdict;
        Snapshot {
            instances: self.instances.clone(),
            executors: self.executors.clone(),
            verdict: Box::new(move |_, _| verdict),
        }
    }

    fn executor(&mut self, pid: u32) -> &mut Executor {
        self.executors.iter_mut().find(|executor| executor.pid == pid).unwrap()
    }

    fn tick(&mut self) -> Vec<Command> {
        self.now += TICK;
        let snapshot = self.snapshot();
        self.policy.maintain(&snapshot, Duration::from_millis(600), self.now);
        self.commands()
    }

    fn handle(&mut self, event: MpsEvent<'_>) -> Vec<Command> {
        let client = |&Executor { pid, instance, domain, .. }: &Executor| {
            let (tasks, is_killed_at_work) =
                (Vec::from_iter(self.busy.contains(&pid).then_some(TASK)), self.killed.contains(&pid));
            Some(Client { pid, instance, domain: domain?, tasks, has_progressed: false, is_killed_at_work })
        };
        let (snapshot, clients) = (self.snapshot(), Vec::from_iter(self.executors.iter().filter_map(client)));
        self.policy.handle(event, &snapshot, &clients);
        self.commands()
    }

    fn hear(&mut self, pid: u32, report: Report) -> Vec<Command> {
        self.handle(MpsEvent::Report { pid, report: &report })
    }

    fn hear_manager(&mut self, domain: usize, report: Report) -> Vec<Command> {
        self.handle(MpsEvent::ManagerReport { domain, report: &report })
    }

    fn exit(&mut self, pid: u32) -> Vec<Command> {
        let commands = self.handle(MpsEvent::Exit { pid });
        self.executors.retain(|executor| executor.pid != pid);
        commands
    }

    fn manager_exit(&mut self, domain: usize, has_logged_fault: bool) -> Vec<Command> {
        self.handle(MpsEvent::ManagerExit { domain, has_logged_fault })
    }

    fn commands(&mut self) -> Vec<Command> {
        let commands: Vec<_> = std::iter::from_fn(|| self.policy.poll_command()).collect();
        for command in &commands {
            match *command {
                SetServer { pid, .. } => self.executor(pid).is_confirmed = true,
                SetTermination { pid, termination } => self.executor(pid).termination = termination,
                _ => {}
            }
        }
        commands
    }
}

fn gpu_fault() -> Report {
    Report::Fault { error: "wild".into(), suspect: true }
}

fn stop(domain: usize, after_fault: bool) -> Command {
    Send { domain, command: MpsCommand::Stop { after_fault } }
}

fn end(pid: u32) -> Command {
    Send { domain: 0, command: MpsCommand::End { pid } }
}

fn failed_over(pid: u32, error: &str) -> Command {
    Restart { pid, reason: RestartReason::MpsServerFailed(error.into()) }
}

fn moved(pid: u32, change: &'static str) -> Command {
    Restart { pid, reason: RestartReason::MpsMembership(change) }
}

fn blames(commands: Vec<Command>) -> Vec<(usize, bool)> {
    let blame = |command| match command {
        Blame { instance, tasks, is_certain } if tasks == [TASK] => Some((instance, is_certain)),
        _ => None,
    };
    commands.into_iter().filter_map(blame).collect()
}

#[test]
fn mps_starts_only_for_two_models_a_tenant_a_share_or_an_exclusive_mode() {
    let daemons = |mut sim: Sim, change: fn(&mut [Instance<'static>])| {
        change(&mut sim.instances);
        sim.tick().len()
    };
    assert_eq!(daemons(Sim::new(1, false), |_| {}), 0);
    assert_eq!(daemons(Sim::new(2, false), |all| all[1].model = "a"), 0);
    assert_eq!(daemons(Sim::new(2, false), |all| all[1].is_resident = false), 0);
    assert_eq!(daemons(Sim::new(2, false), |_| {}), 2);
    assert_eq!(daemons(Sim::new(2, false), |all| (all[1].model, all[1].tenant) = ("a", Some("own"))), 2);
    assert_eq!(daemons(Sim::new(1, false), |all| all[0].has_share = true), 2);
    assert_eq!(daemons(Sim::new(1, true), |_| {}), 1);
}

#[test]
fn a_first_executor_waits_for_the_home_domain_and_standbys_go_to_the_other() {
    let mut sim = Sim::new(2, false);
    sim.tick();
    sim.hear_manager(1, Report::Serving);
    assert_eq!(sim.place(0), None);
    sim.instances[0].has_started = true;
    assert_eq!(sim.place(0), Some(Placement::Domain(1)));

    let domains = |sim: Sim| Vec::from_iter(sim.executors.iter().filter_map(|executor| executor.domain));
    assert_eq!([false, true].map(Sim::serving).map(domains), [[0, 0, 1, 1], [0; 4]]);
}

#[test]
fn a_model_joins_and_leaves_mps_standby_first_and_the_daemons_stop_once_they_are_empty() {
    let mut sim = Sim::new(2, false);
    (sim.instances[0].is_at_rest, sim.instances[1].is_resident) = (true, false);
    assert_eq!([Stage::Active, Stage::Standby].map(|stage| sim.spawn(0, stage)), [None; 2]);
    for (is_shared, changes) in [
        (true, ["replaced to join MPS", "handed over to join MPS"]),
        (false, ["replaced to leave MPS", "handed over to leave MPS"]),
    ] {
        sim.instances[1].is_resident = is_shared;
        if is_shared {
            sim.start_managers();
        }
        for (position, change) in [1, 0].into_iter().zip(changes) {
            let pid = sim.executors[position].pid;
            assert_eq!(sim.tick(), [moved(pid, change)]);
            sim.exit(pid);
            sim.executors[0].stage = Stage::Active;
            assert_eq!(sim.spawn(0, Stage::Standby).is_some(), is_shared);
        }
    }
    assert_eq!(sim.tick(), []);
    // The clients that were in the two domains.
    for (domain, pid) in [(0, 12), (1, 13)] {
        sim.hear_manager(domain, Report::Ended { pid });
        assert_eq!(sim.tick(), [stop(domain, false)]);
        sim.manager_exit(domain, false);
    }
    assert!(sim.tick().is_empty() && sim.policy.faults.is_empty());
}

#[test]
fn an_executor_that_has_failed_over_alone_moves_back() {
    let mut sim = Sim::serving(false);
    sim.tick();
    sim.exit(A);
    let now = sim.now;
    (sim.executor(A_STANDBY).stage, sim.executor(A_STANDBY).stage_since) = (Stage::Active, now);
    assert_eq!(sim.spawn(0, Stage::Standby), Some(0));
    sim.instances.iter_mut().for_each(|instance| instance.is_at_rest = true);
    assert_eq!(sim.tick(), [moved(A_STANDBY, "handed over to join the other executors")]);
}

#[test]
fn a_client_is_killed_only_after_mps_has_ended_it_and_harms_no_other() {
    let mut sim = Sim::serving(false);
    sim.executor(A).termination = Some(Termination::Wanted);
    assert_eq!(sim.tick()[..2], [Resume { pid: A }, end(A)]);
    assert_eq!(sim.tick(), []);
    let done = SetTermination { pid: A, termination: Some(Termination::Done) };
    assert_eq!(sim.hear_manager(0, Report::Ended { pid: A }), [done, Kill { pid: A }]);
    assert_eq!(sim.exit(A), [end(A)]);
}

#[test]
fn without_an_answer_it_is_killed_after_five_seconds_of_which_a_stall_takes_only_one() {
    for (stall_s, ticks) in [(0, 51), (60, 42)] {
        let mut sim = Sim::serving(false);
        sim.executor(A).termination = Some(Termination::Wanted);
        sim.tick();
        sim.now += Duration::from_secs(stall_s);
        assert_eq!((1..100).find(|_| sim.tick().contains(&Kill { pid: A })), Some(ticks));
    }
}

#[test]
fn the_fence_stays_until_a_dead_clients_work_or_its_whole_server_has_ended() {
    for has_manager_died in [false, true] {
        let mut sim = Sim::serving(false);
        let is_lifted = |sim: &mut Sim| sim.tick().contains(&LiftFence { instance: 0, takeover: 2 });
        sim.exit(A);
        sim.instances[0].sole_takeover = Some(2);
        assert!(!is_lifted(&mut sim));
        if has_manager_died {
            sim.manager_exit(0, false);
            assert!(!is_lifted(&mut sim));
            sim.policy.drop_dying_servers(|server| server == SERVERS[0]);
        } else {
            sim.hear_manager(0, Report::Ended { pid: A });
        }
        assert!(is_lifted(&mut sim));
    }
}

#[test]
fn a_kill_at_work_restarts_the_domain_and_the_fault_that_follows_is_nobodys() {
    let mut sim = Sim::serving(false);
    (sim.busy, sim.killed) = (vec![A, B], vec![A]);
    let error = "executor 10 died in the middle of a step";
    // The neighbour's fault is heard before the death.
    let own_report = Restart { pid: B, reason: RestartReason::SharedGpuFault("wild".into()) };
    assert_eq!(sim.hear(B, gpu_fault()), [stop(0, true), Kill { pid: A }, failed_over(B, error), own_report]);
    assert_eq!(sim.hear_manager(0, Report::Culprits(vec![B])), []);
    assert_eq!(sim.manager_exit(0, true), [CleanUp { domain: 0 }, RotateLogs { domain: 0 }]);
    assert_eq!((sim.policy.faults[0].error.as_str(), sim.policy.faults[0].culprit_pid), (error, None));
    assert!(sim.policy.suspects.is_empty());
}

#[test]
fn a_fault_checks_the_pages_before_the_kills_and_keeps_new_executors_apart_until_it_is_cleared() {
    let mut sim = Sim::serving(false);
    sim.busy = vec![A, B];
    assert_eq!(
        sim.hear_manager(0, gpu_fault()),
        [
            stop(0, true),
            CheckKv { instance: 0 },
            CheckKv { instance: 1 },
            failed_over(A, "wild"),
            failed_over(B, "wild")
        ]
    );
    assert_eq!(sim.hear_manager(0, gpu_fault()), []);
    sim.exit(B);
    assert_eq!(blames(sim.hear_manager(0, Report::Culprits(vec![B]))), [(1, false)]);
    sim.manager_exit(0, true);
    assert_eq!(sim.policy.faults[0].culprit_model.as_deref(), Some("b"));
    sim.tick();
    assert_eq!(sim.place(1), Some(Placement::OutsideMps));

    sim.verdict = None;
    sim.exit(A);
    sim.start_managers();
    assert_eq!(sim.place(1), Some(Placement::Domain(0)));
}

#[test]
fn a_request_is_blamed_at_its_second_fault_and_for_certain_only_if_it_was_alone() {
    for (busy, expected) in
        [(vec![A_STANDBY], vec![(0, true)]), (vec![A_STANDBY, B_STANDBY], vec![(0, false), (1, false)])]
    {
        let mut sim = Sim::serving(false);
        sim.busy = [vec![A], busy].concat();
        assert_eq!(blames(sim.hear_manager(0, gpu_fault())), []);
        assert_eq!(blames(sim.hear_manager(1, gpu_fault())), expected);
    }
}

#[test]
fn in_an_exclusive_mode_the_named_model_is_tried_alone_after_the_second_fault() {
    let mut sim = Sim::serving(true);
    for may_start in [[true, true], [false, true]] {
        let pids: Vec<_> = sim.executors.iter().map(|executor| executor.pid).collect();
        sim.busy = pids.clone();
        sim.hear_manager(0, gpu_fault());
        sim.hear_manager(0, Report::Culprits(vec![pids[1]]));
        pids.into_iter().for_each(|pid| _ = sim.exit(pid));
        sim.manager_exit(0, true);
        sim.start_managers();
        assert_eq!([0, 1].map(|instance| sim.place(instance).is_some()), may_start);
        (0..2).filter(|&instance| may_start[instance]).for_each(|instance| _ = sim.spawn(instance, Stage::Active));
    }
    sim.instances[1].is_in_crash_loop = true;
    assert_eq!(sim.place(0), Some(Placement::Domain(0)));
}

#[test]
fn a_contained_fault_or_one_outside_mps_is_its_executors_alone() {
    let mut outside = Sim::new(1, false);
    outside.spawn(0, Stage::Active);
    for (mut sim, report, contained) in
        [(Sim::serving(false), Report::Contained("wild".into()), true), (outside, gpu_fault(), false)]
    {
        assert_eq!(sim.hear(A, report), [BlameExecutor { pid: A, instance: 0 }, CheckKv { instance: 0 }]);
        assert_eq!((sim.policy.faults[0].culprit_pid, sim.policy.faults[0].contained), (Some(A), contained));
    }
}

#[test]
fn after_three_failed_starts_a_domain_does_without_mps() {
    let mut sim = Sim::new(1, true);
    for _ in 0..3 {
        assert_eq!(sim.tick(), [StartManager { domain: 0 }]);
        assert_eq!(sim.policy.place_helper(&sim.snapshot()).unwrap(), None);
        sim.hear_manager(0, Report::Failed("no program".into()));
        sim.manager_exit(0, false);
    }
    assert!(sim.tick().is_empty() && sim.policy.faults.is_empty() && !sim.policy.has_room_for_standbys());
    assert_eq!(sim.policy.without_mps.as_deref(), Some("no program"));
    assert_eq!(sim.policy.place_helper(&sim.snapshot()).unwrap(), Some(Placement::OutsideMps));
}

#[test]
fn a_server_that_fails_under_a_request_before_confirming_its_client_has_not_failed_to_start() {
    let mut sim = Sim::serving(true);
    let executor = sim.executors[0];
    sim.executors.clear();
    sim.manager_exit(0, false);
    sim.policy.faults.clear();
    for is_killed in [false, true].repeat(3) {
        sim.start_managers();
        (sim.executors, sim.busy, sim.killed) = (vec![executor], vec![A], Vec::from_iter(is_killed.then_some(A)));
        sim.hear(A, gpu_fault());
        sim.exit(A);
        sim.hear_manager(0, Report::Client { pid: A, server: None });
        sim.manager_exit(0, true);
    }
    assert_eq!((sim.policy.faults.len(), sim.policy.without_mps), (6, None));
}

#[test]
fn a_new_keeper_keeps_the_fence_for_deaths_that_it_has_not_seen() {
    let mut sim = Sim::serving(false);
    sim.policy = MpsPolicy::new(DeviceName::Cuda(0), false, true, |_| false);
    sim.policy.adopt_manager(0);
    let snapshot = sim.snapshot();
    sim.policy.resume_domain(0, false, &[], &snapshot);
    sim.policy.resume_domain(1, true, &[A_STANDBY], &snapshot);
    let stranded = Restart { pid: A_STANDBY, reason: RestartReason::MpsDaemonLost };
    assert_eq!(sim.commands(), [CheckKv { instance: 0 }, CheckKv { instance: 1 }, RotateLogs { domain: 1 }, stranded]);

    sim.instances[0].sole_takeover = Some(1);
    assert_eq!(sim.hear_manager(0, Report::Serving), [Send { domain: 0, command: MpsCommand::EndDeadClients }]);
    assert_eq!(sim.tick(), []);
    sim.hear_manager(0, Report::Ended { pid: UNKNOWN_CLIENT });
    assert_eq!(sim.tick(), [LiftFence { instance: 0, takeover: 1 }]);
}

#[test]
fn a_gpu_that_closes_ends_its_clients_through_mps_and_starts_no_daemon() {
    let mut sim = Sim::serving(false);
    sim.policy.close();
    assert_eq!(sim.commands(), [stop(0, false), stop(1, false)]);
    sim.executors.clear();
    assert_eq!(sim.manager_exit(0, false), [CleanUp { domain: 0 }]);
    assert!(sim.tick().is_empty() && sim.policy.faults.is_empty());
}
