//! Shows a GPU's MPS policy the real processes and journals, and carries out its commands.

use std::time::Duration;

use anyhow::Result;
use standfast_control::{DeviceName, Task, Verdict};

use super::logs;
use super::manager_handle::MpsManager;
use super::policy::{Client, Command, Executor, Instance, MpsEvent, Placement, Snapshot};
use crate::gpu::{Gpu, POLL_PAUSE, log_folder, members_on};
use crate::hardware::probe;
use crate::instances::ModelInstance;
use crate::instances::commands::ExecutorPlacement;
use crate::process::child::{Environment, Event};
use crate::process::failover::member::Member;
use crate::process::mps_control::is_running;
use crate::process::role::ChildRole;
use crate::process::supervised::{Spawner, SupervisedProcess};

impl Gpu {
    /// Call it before the pairs see the event, while a member that has exited is still among them.
    pub fn handle(&mut self, event: &Event, instances: &mut [ModelInstance], spawner: &Spawner, now: Duration) {
        let (Event::Report { pid, .. } | Event::Exited { pid }) = *event else { return };
        let managed = self.managers.iter().find(|(_, manager)| manager.process.pid() == pid).map(|(&domain, _)| domain);
        let event = match (event, managed) {
            (Event::Report { report, .. }, Some(domain)) => MpsEvent::ManagerReport { domain, report },
            (Event::Report { report, .. }, None) => MpsEvent::Report { pid, report },
            (_, Some(domain)) => MpsEvent::ManagerExit { domain, has_logged_fault: self.has_logged_fault(domain) },
            (_, None) => MpsEvent::Exit { pid },
        };
        self.mps.handle(event, &snapshot(self.name, instances), &clients(self.name, instances));
        self.execute_all(instances, spawner, now);
    }

    /// Returns how soon to call again, if that is before the next event.
    pub fn maintain(
        &mut self,
        instances: &mut [ModelInstance],
        spawner: &Spawner,
        hang_timeout: Duration,
        now: Duration,
    ) -> Option<Duration> {
        self.mps.drop_dying_servers(|server| !is_running(server));
        self.mps.maintain(&snapshot(self.name, instances), hang_timeout, now);
        self.execute_all(instances, spawner, now);
        self.mps.has_dying_servers().then_some(POLL_PAUSE)
    }

    /// Ends the clients and the daemons. It is over when [`Self::is_closed`].
    pub fn close(&mut self, instances: &mut [ModelInstance], spawner: &Spawner, now: Duration) {
        self.mps.close();
        self.execute_all(instances, spawner, now);
    }

    pub fn is_closed(&self) -> bool {
        self.managers.is_empty()
    }

    pub fn adopt_manager(&mut self, process: SupervisedProcess) {
        let ChildRole::MpsManager { domain, pipes, .. } = process.role.clone() else { return };
        self.managers.insert(domain, MpsManager { process, pipes });
        self.mps.adopt_manager(domain);
    }

    /// Call it once all orphans are in their places.
    pub fn resume_after_adoption(&mut self, instances: &mut [ModelInstance], spawner: &Spawner, now: Duration) {
        for domain in 0..self.mps.domain_count() {
            let daemon = self.managers.get(&domain).map(|manager| manager.pipes.as_path());
            let is_stranded =
                |member: &&Member| member.domain() == Some(domain) && member.process.role.mps_pipes() != daemon;
            let members = members_on(self.name, instances).map(|(_, member)| member);
            let stranded: Vec<_> = members.filter(is_stranded).map(|member| member.pid).collect();
            let has_logged_fault = self.has_logged_fault(domain);
            self.mps.resume_domain(domain, has_logged_fault, &stranded, &snapshot(self.name, instances));
        }
        self.execute_all(instances, spawner, now);
    }

    pub fn uses_mps(&self, instances: &[ModelInstance]) -> bool {
        self.mps.uses_mps(&snapshot(self.name, instances))
    }

    /// Where an instance's next executor runs, if it can start now.
    pub fn place(&self, instance: usize, instances: &[ModelInstance]) -> Option<ExecutorPlacement> {
        let placement = self.mps.place_executor(instance, &snapshot(self.name, instances))?;
        Some(ExecutorPlacement {
            domain: if let Placement::Domain(domain) = placement { domain } else { 0 },
            pipes: self.manager_for(placement).map(|manager| manager.pipes.clone()),
            environment: self.environment(placement),
        })
    }

    /// For a child that makes or measures memory. `None` while MPS is starting or stopping.
    pub fn helper_environment(&self, instances: &[ModelInstance]) -> Result<Option<Environment>> {
        Ok(self.mps.place_helper(&snapshot(self.name, instances))?.map(|placement| self.environment(placement)))
    }

    fn manager_for(&self, placement: Placement) -> Option<&MpsManager> {
        if let Placement::Domain(domain) = placement { self.managers.get(&domain) } else { None }
    }

    fn environment(&self, placement: Placement) -> Environment {
        let outside = || probe::environment_without_mps(&self.info);
        self.manager_for(placement).map_or_else(outside, |manager| manager.environment(&self.info))
    }

    fn has_logged_fault(&self, domain: usize) -> bool {
        logs::show_a_fault(&log_folder(&self.mps_logs, self.name, domain))
    }

    fn execute_all(&mut self, instances: &mut [ModelInstance], spawner: &Spawner, now: Duration) {
        while let Some(command) = self.mps.poll_command() {
            self.execute(command, instances, spawner, now);
        }
    }

    fn execute(&mut self, command: Command, instances: &mut [ModelInstance], spawner: &Spawner, now: Duration) {
        match command {
            Command::StartManager { domain } => {
                let logs = log_folder(&self.mps_logs, self.name, domain);
                match MpsManager::start((self.name, &self.info), domain, &logs, spawner) {
                    Ok(manager) => _ = self.managers.insert(domain, manager),
                    Err(error) => self.mps.give_up_mps(domain, &format!("cannot start an MPS daemon: {error}")),
                }
            }
            Command::Send { domain, command } => self.managers[&domain].process.send(&command, &[]),
            Command::CleanUp { domain } => drop(self.managers.remove(&domain)),
            Command::RotateLogs { domain } => logs::rotate(&log_folder(&self.mps_logs, self.name, domain)),
            Command::Restart { pid, reason } => member(instances, pid).restart(reason),
            Command::Resume { pid } => member(instances, pid).process.resume(),
            Command::Kill { pid } => member(instances, pid).process.kill(),
            Command::SetServer { pid, server } => member(instances, pid).mps_server = Some(server),
            Command::SetTermination { pid, termination } => member(instances, pid).termination = termination,
            Command::BlameExecutor { pid, instance } => {
                let member = member(instances, pid);
                member.is_blamed = true;
                let tasks = member.process.tasks();
                instances[instance].blame(&tasks, true);
            }
            Command::Blame { instance, tasks, is_certain } => instances[instance].blame(&tasks, is_certain),
            Command::CountCrash { instance, cause, has_progressed } => {
                instances[instance].executors.crashes.add(cause, has_progressed, now);
            }
            Command::CheckKv { instance } => {
                instances[instance].memory.iter().for_each(|memory| memory.journal.request_kv_check());
            }
            Command::LiftFence { instance, takeover } => {
                instances[instance].memory.iter().for_each(|memory| memory.declare_ended_before(takeover));
            }
        }
    }
}

fn member(instances: &mut [ModelInstance], pid: u32) -> &mut Member {
    let mut members = instances.iter_mut().flat_map(|instance| &mut instance.executors.members);
    members.find(|member| member.pid == pid).expect("commands are for the executors in the snapshot")
}

fn snapshot(gpu: DeviceName, instances: &[ModelInstance]) -> Snapshot<'_> {
    let executor = |(instance, member): (usize, &Member)| Executor {
        pid: member.pid,
        instance,
        domain: member.domain(),
        stage: member.stage,
        stage_since: member.stage_since,
        is_confirmed: member.mps_server.is_some(),
        termination: member.termination,
    };
    Snapshot {
        instances: instances.iter().map(|instance| describe(gpu, instance)).collect(),
        executors: members_on(gpu, instances).map(executor).collect(),
        verdict: Box::new(move |instance, task| verdict(&instances[instance], task)),
    }
}

fn describe(gpu: DeviceName, instance: &ModelInstance) -> Instance<'_> {
    let ModelInstance { identity, memory, executors: pair, .. } = instance;
    let destination = memory.as_ref().and_then(|memory| memory.next.as_ref()).map(|next| next.id.device);
    Instance {
        model: identity.settings.id(),
        tenant: identity.tenant.as_deref(),
        is_assigned: instance.device == gpu,
        is_resident: memory.is_some() && (instance.device == gpu || destination == Some(gpu)),
        has_share: identity.settings.gpu_share.is_some() || identity.settings.gpu_memory_limit.is_some(),
        has_started: pair.has_been_active || !pair.members.is_empty(),
        is_at_rest: memory.is_some()
            && destination.is_none()
            && pair.members.len() == 2
            && pair.members.iter().all(|member| member.stop_reason.is_none())
            && !instance.has_stale_executors(),
        is_in_crash_loop: pair.crash_loop().is_some(),
        sole_takeover: pair.sole_takeover(),
    }
}

/// Not part of the snapshot, because it reads /proc, and only events need it.
fn clients(gpu: DeviceName, instances: &[ModelInstance]) -> Vec<Client> {
    let client = |(instance, member): (usize, &Member)| {
        Some(Client {
            pid: member.pid,
            instance,
            domain: member.domain()?,
            tasks: member.process.tasks(),
            has_progressed: member.process.heartbeat.has_progressed(),
            is_killed_at_work: member.is_killed_at_work(),
        })
    };
    members_on(gpu, instances).filter_map(client).collect()
}

fn verdict(instance: &ModelInstance, task: Task) -> Option<Verdict> {
    let (journal, slot) = (&instance.memory.as_ref()?.journal, task.subject as usize);
    let is_live = slot < journal.dims().slots && journal.is_live(slot);
    let progress = is_live.then(|| journal.progress(slot).unwrap_or_default())?;
    let present = journal.task(slot, progress, 0);
    (present.request_number == task.request_number && present.reached < task.until)
        .then(|| journal.verdict(slot, progress))
}
