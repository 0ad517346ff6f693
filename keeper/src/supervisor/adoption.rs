//! Puts an earlier keeper's children back in their places, and has them repeat their reports.

use std::time::Duration;

use anyhow::Result;
use standfast_control::{Report, Role, Status};
use standfast_ipc::{Handles, monotonic_now};

use super::Supervisor;
use super::server::{DRAINED, Server};
use super::status::HISTORY;
use crate::handover::orphans::Orphan;
use crate::handover::upgrade;
use crate::instances::InstanceState;
use crate::process::child::Event;
use crate::process::role::ChildRole;

pub fn adopt(supervisor: &mut Supervisor<'_>, orphans: Vec<Orphan>, has_fenced_a_keeper: bool) -> Result<()> {
    let Some(alone_since) = orphans.iter().map(|orphan| orphan.alone_since).min() else { return Ok(()) };
    tracing::info!("adopting {} processes", orphans.len());
    let (now, mut reports) = (monotonic_now(), Vec::new());
    let server = &mut supervisor.server;
    for Orphan { peer, own, declared, .. } in orphans {
        let process = server.spawner.adopt(peer, &own)?;
        let is_outdated = upgrade::is_outdated(process.pid());
        for report in declared {
            reports.push((process.pid(), serde_json::from_value::<Report>(report)?));
        }
        match process.role {
            ChildRole::Gateway => {
                let process = server.send_init(&process).map(|()| process);
                server.gateways.pair.add(process, is_outdated, now);
            }
            // Its instance has been removed, and dropping it ends it.
            ChildRole::Executor { instance: index, .. }
                if server.instances.get(index).is_none_or(|instance| instance.memory.is_none()) => {}
            ChildRole::Executor { instance: index, .. } => {
                server.instances[index].executors.add(Ok(process), is_outdated, now)
            }
            ChildRole::MpsManager { gpu, .. } => {
                server
                    .gpus
                    .iter_mut()
                    .find(|ours| ours.name == gpu)
                    .expect("the GPUs are inherited")
                    .adopt_manager(process);
            }
        }
    }
    (0..server.instances.len()).for_each(|index| server.resume_instance(index));
    let drained: Vec<_> = server.spawner.fd_store.find_value(DRAINED)?.unwrap_or_default();
    server.gpus.iter_mut().for_each(|gpu| gpu.is_drained = drained.contains(&gpu.name));
    server.gpus.iter_mut().for_each(|gpu| gpu.resume_after_adoption(&mut server.instances, &server.spawner, now));
    if let Some(history) = server.spawner.fd_store.find_value(HISTORY)? {
        supervisor.status.resume(&history);
        continue_history(server, history, alone_since);
    }
    let cause = match (upgrade::has_just_upgraded(), has_fenced_a_keeper) {
        (true, _) => "upgraded",
        (_, true) => "stalled",
        _ => "died",
    };
    supervisor.status.record(Role::Keeper, (None, None), cause.into(), now.saturating_sub(alone_since));

    reports.sort_by_key(|(_, report)| if let Report::Active { since, .. } = *report { Some(since) } else { None });
    for (pid, report) in reports {
        supervisor.handle(&Event::Report { pid, report, handles: Handles::default() }, now);
    }
    Ok(())
}

fn continue_history(server: &mut Server<'_>, history: Status, alone_since: Duration) {
    for status in history.gpus {
        server
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.name == status.id)
            .for_each(|gpu| gpu.mps.faults = status.faults.clone().into());
    }
    // These were leaving, and a gateway may shut their journals at any moment.
    for instance in server
        .instances
        .iter_mut()
        .filter(|instance| history.leaving.iter().any(|listed| listed.instance_id == instance.identity.number))
    {
        instance.state = InstanceState::Leaving;
    }
    server.failed_before = history.models.into_iter().filter(|status| status.weight_bytes == 0).collect();
    let pids: Vec<_> = server.pairs().flat_map(|pair| pair.processes()).map(|process| process.pid()).collect();
    for pair in server.pairs_mut() {
        let mut listed = history.processes.iter();
        let was_active = listed
            .find(|process| (process.role, &process.model, &process.tenant) == (pair.role, &pair.model, &pair.tenant));
        if was_active.is_some_and(|process| !pids.contains(&process.pid)) {
            // A standby knows when it happened. Otherwise this is the earliest that it can have been.
            let time = if pair.members.is_empty() { alone_since } else { monotonic_now() };
            pair.note_death("ended while there was no keeper".into(), time);
        }
    }
}
