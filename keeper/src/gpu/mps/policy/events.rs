//! What follows from the reports and the deaths of MPS managers and executors.

use standfast_control::{Fault, MpsCommand, Report};

use super::domain::{Cause, State};
use super::suspects::Work;
use super::{Client, Command, Executor, MpsPolicy, Snapshot, UNKNOWN_CLIENT};
use crate::process::failover::member::Termination;
use crate::process::restart::RestartReason;

const FAULTS_KEPT: usize = 100;
/// After this many, a domain does without MPS.
const FAILED_STARTS_MAX: u32 = 3;
const NOT_A_CLIENT: &str = "an executor did not become a client of MPS";

#[derive(Clone, Copy)]
pub enum MpsEvent<'a> {
    ManagerReport {
        domain: usize,
        report: &'a Report,
    },
    ManagerExit {
        domain: usize,
        has_logged_fault: bool,
    },
    /// From any other child.
    Report {
        pid: u32,
        report: &'a Report,
    },
    Exit {
        pid: u32,
    },
}

impl MpsPolicy {
    /// `snapshot` and `clients` must still have an executor whose exit this is.
    pub fn handle(&mut self, event: MpsEvent<'_>, snapshot: &Snapshot<'_>, clients: &[Client]) {
        let may_follow_a_kill = match event {
            MpsEvent::ManagerExit { .. } | MpsEvent::Exit { .. } => true,
            MpsEvent::ManagerReport { report, .. } | MpsEvent::Report { report, .. } => {
                matches!(report, Report::Active { .. } | Report::Fault { .. })
            }
        };
        if may_follow_a_kill {
            self.restart_after_kills(snapshot, clients);
        }
        match event {
            MpsEvent::ManagerReport { domain, report } => self.handle_manager_report(domain, report, snapshot, clients),
            MpsEvent::ManagerExit { domain, has_logged_fault } => {
                self.handle_manager_exit(domain, has_logged_fault, snapshot, clients);
            }
            MpsEvent::Report { pid, report } => {
                if let Some(executor) = snapshot.executor(pid) {
                    self.handle_executor_report(executor, report, snapshot, clients);
                }
            }
            MpsEvent::Exit { pid } => {
                if let Some(client) = clients.iter().find(|client| client.pid == pid)
                    && self.domains[client.domain].has_manager()
                {
                    self.domains[client.domain].dead_clients.push(client.clone());
                    self.send(client.domain, MpsCommand::End { pid });
                }
            }
        }
    }

    /// NVIDIA leaves a server's state undefined once a client has died with work in flight, so none is left to use it.
    fn restart_after_kills(&mut self, snapshot: &Snapshot<'_>, clients: &[Client]) {
        for Client { pid, domain, .. } in clients.iter().filter(|client| client.is_killed_at_work) {
            let failed = &mut self.domains[*domain];
            failed.has_failed_at_work |= failed.is_running();
            let error = format!("executor {pid} died in the middle of a step");
            self.restart_domain(*domain, &error, Cause::Kill, snapshot, clients);
        }
    }

    fn handle_executor_report(
        &mut self,
        executor: &Executor,
        report: &Report,
        snapshot: &Snapshot<'_>,
        clients: &[Client],
    ) {
        let Executor { pid, instance, domain, .. } = *executor;
        match (report, domain) {
            (Report::Standby, Some(index)) => self.send(index, MpsCommand::Confirm { pid }),
            (Report::Contained(error), _) | (Report::Fault { error, .. }, None) => {
                // Its exit can come long after the successor has met the same request.
                self.commands.push_back(Command::BlameExecutor { pid, instance });
                // If this is a standby, no takeover follows that would check the pages.
                self.commands.push_back(Command::CheckKv { instance });
                let culprit_model = Some(snapshot.instances[instance].model.into());
                let contained = matches!(report, Report::Contained(_));
                self.record(Fault { error: error.clone(), culprit_pid: Some(pid), culprit_model, contained });
            }
            (Report::Fault { error, suspect }, Some(index)) => {
                // Every client is told of a fault, so this one need not have caused it.
                self.commands.push_back(Command::Restart { pid, reason: RestartReason::SharedGpuFault(error.clone()) });
                self.restart_domain(index, error, cause_of(*suspect), snapshot, clients);
            }
            _ => {}
        }
    }

    fn handle_manager_report(&mut self, index: usize, report: &Report, snapshot: &Snapshot<'_>, clients: &[Client]) {
        let domain = &mut self.domains[index];
        match *report {
            Report::Serving if matches!(domain.state, State::Starting) => {
                domain.state = State::Up;
                if domain.dead_clients.iter().any(|client| client.pid == UNKNOWN_CLIENT) {
                    self.send(index, MpsCommand::EndDeadClients);
                }
            }
            Report::Client { pid, server } => match (snapshot.executor(pid), server) {
                (executor, Some(server)) => {
                    (domain.server, domain.failed_starts) = (Some(server), 0);
                    self.commands.extend(executor.map(|_| Command::SetServer { pid, server }));
                }
                (None, None) => {}
                // The server works, so most likely this one is dying already.
                (Some(&Executor { instance, .. }), None) if domain.server.is_some() => {
                    let crash = Command::CountCrash { instance, cause: NOT_A_CLIENT.into(), has_progressed: false };
                    self.commands.extend([Command::Kill { pid }, crash]);
                }
                (Some(_), None) => self.restart_domain(index, NOT_A_CLIENT, Cause::Other, snapshot, clients),
            },
            Report::Ended { pid } => {
                domain.dead_clients.retain(|client| client.pid != pid);
                if snapshot.executor(pid).is_some() {
                    let termination = Some(Termination::Done);
                    self.commands.extend([Command::SetTermination { pid, termination }, Command::Kill { pid }]);
                }
            }
            Report::Fault { ref error, suspect } => {
                self.restart_domain(index, error, cause_of(suspect), snapshot, clients)
            }
            Report::Failed(ref error) => self.restart_domain(index, error, Cause::Other, snapshot, clients),
            Report::Culprits(ref pids) if let Some(&pid) = pids.first() => {
                self.name_culprit(index, pid, snapshot, clients)
            }
            _ => {}
        }
    }

    fn name_culprit(&mut self, index: usize, pid: u32, snapshot: &Snapshot<'_>, clients: &[Client]) {
        self.note_gpu_fault(index, snapshot, clients);
        let ours = self.dead_and_living(index, clients).find(|client| client.pid == pid).cloned();
        let State::Stopping { fault: Some(fault), cause: Cause::GpuFault } = &mut self.domains[index].state else {
            return;
        };
        fault.culprit_pid = Some(pid);
        if let Some(Client { instance, tasks, has_progressed, .. }) = ours {
            fault.culprit_model = Some(snapshot.instances[instance].model.into());
            self.commands.push_back(Command::CountCrash { instance, cause: fault.error.clone(), has_progressed });
            self.commands.extend(self.suspects.note_culprit((instance, tasks), snapshot));
        }
    }

    /// Ends a domain's clients at once, so that their standbys take over, and then its server.
    ///
    /// They are killed without `terminate_client`, which protects only the server and the clients that stay.
    fn restart_domain(&mut self, index: usize, error: &str, cause: Cause, snapshot: &Snapshot<'_>, clients: &[Client]) {
        let is_first = self.domains[index].is_running();
        if is_first {
            let fault = Fault { error: error.into(), culprit_pid: None, culprit_model: None, contained: false };
            let cause = if cause == Cause::Kill { cause } else { Cause::Other };
            self.domains[index].state = State::Stopping { fault: Some(fault), cause };
            self.send(index, MpsCommand::Stop { after_fault: true });
        }
        if cause == Cause::GpuFault {
            self.note_gpu_fault(index, snapshot, clients);
        }
        for &Client { pid, is_killed_at_work, .. } in clients.iter().filter(|client| is_first && client.domain == index)
        {
            // The one whose death has caused this keeps its own cause.
            self.commands.push_back(if is_killed_at_work {
                Command::Kill { pid }
            } else {
                Command::Restart { pid, reason: RestartReason::MpsServerFailed(error.into()) }
            });
        }
    }

    /// Records a GPU fault, once for each server, unless a kill explains it. Successors check their KV pages in any
    /// case.
    fn note_gpu_fault(&mut self, index: usize, snapshot: &Snapshot<'_>, clients: &[Client]) {
        let State::Stopping { cause: cause @ Cause::Other, .. } = &mut self.domains[index].state else { return };
        *cause = Cause::GpuFault;
        let mut in_flight: Vec<Work> = Vec::new();
        for Client { instance, tasks, .. } in self.dead_and_living(index, clients) {
            if !tasks.is_empty() && in_flight.iter().all(|(other, _)| other != instance) {
                in_flight.push((*instance, tasks.clone()));
            }
        }
        self.domains[index].has_failed_at_work |= !in_flight.is_empty();
        self.commands.extend(self.suspects.note_fault(&in_flight, snapshot));
        self.request_kv_checks(snapshot);
    }

    fn dead_and_living<'a>(&'a self, index: usize, clients: &'a [Client]) -> impl Iterator<Item = &'a Client> {
        self.domains[index].dead_clients.iter().chain(clients.iter().filter(move |client| client.domain == index))
    }

    fn handle_manager_exit(
        &mut self,
        index: usize,
        has_logged_fault: bool,
        snapshot: &Snapshot<'_>,
        clients: &[Client],
    ) {
        self.restart_domain(index, "the MPS daemon's MPS manager died", cause_of(has_logged_fault), snapshot, clients);
        self.commands.push_back(Command::CleanUp { domain: index });
        // Or the next keeper would take the fault for a new one.
        if has_logged_fault {
            self.commands.push_back(Command::RotateLogs { domain: index });
        }
        let owners: Vec<_> = self.dead_and_living(index, clients).map(|client| client.instance).collect();
        let domain = &mut self.domains[index];
        domain.dead_clients.clear();
        let server = domain.server.take();
        let has_had_client = std::mem::take(&mut domain.has_failed_at_work) || server.is_some();
        self.dying_servers.extend(owners.into_iter().filter_map(|instance| Some((server?, instance))));
        let State::Stopping { fault: Some(fault), .. } = std::mem::replace(&mut domain.state, State::Down) else {
            return;
        };
        domain.failed_starts = if has_had_client { 0 } else { domain.failed_starts + 1 };
        match domain.failed_starts {
            0 => self.record(fault),
            FAILED_STARTS_MAX.. => self.give_up_mps(index, &fault.error),
            _ => {}
        }
    }

    fn record(&mut self, fault: Fault) {
        tracing::warn!(
            culprit_pid = fault.culprit_pid,
            culprit_model = fault.culprit_model,
            "{} had a fault: {}",
            self.gpu,
            fault.error
        );
        self.faults.push_back(fault);
        self.faults.drain(..self.faults.len().saturating_sub(FAULTS_KEPT));
    }
}

fn cause_of(is_gpu_fault: bool) -> Cause {
    if is_gpu_fault { Cause::GpuFault } else { Cause::Other }
}
