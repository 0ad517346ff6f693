//! The status as it is now. The keeper's lacks what only the gateway knows, and stands still without a keeper.

use std::sync::atomic::Ordering::Relaxed;
use std::{fs, process};

use standfast_control::{ModelStatus, Process, Role, Status};

use crate::state::Gateway;

const NO_EXECUTOR: &str = "no executor runs, and there is no keeper to start one";

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    Stopped,
    Ended,
}

pub fn current(gateway: &Gateway) -> Status {
    let mut status = Status::clone(&gateway.status.load());
    let health = || gateway.directory.check_ready().and_then(|()| gateway.books.check_health());
    status.refusal = status.state_dir_error.clone().or_else(|| health().err().map(|error| error.to_string()));
    if has_keeper(&status) && gateway.is_watched.load(Relaxed) {
        return status;
    }
    let is_leased = |lane| gateway.model(lane).is_some_and(|model| model.desk.journal().leases()[0].is_held());
    corrected(status, is_leased)
}

fn has_keeper(status: &Status) -> bool {
    status.processes.iter().any(|process| process.role == Role::Keeper)
}

fn corrected(mut status: Status, is_leased: impl Fn(u64) -> bool) -> Status {
    status.processes.retain(|process| life(process.pid) != Life::Ended);
    status.keeper_stalled = has_keeper(&status);
    // Only the active gateway answers.
    status.processes.iter_mut().filter(|listed| listed.pid == process::id()).for_each(|own| own.role = Role::Gateway);
    for lane in status.models.iter_mut().chain(&mut status.dedicated).filter(|lane| lane.ready && !lane.parked) {
        let find = |role| status.processes.iter().position(|process| process.role == role && works_for(process, lane));
        // A standby takes the lease within moments of its executor's death.
        let active = find(Role::Executor).or_else(|| find(Role::Standby)).map(|index| &mut status.processes[index]);
        lane.ready = match active {
            Some(active) => {
                active.role = Role::Executor;
                life(active.pid) == Life::Running
            }
            // One that was still starting is not listed.
            None => is_leased(lane.lane),
        };
        if !lane.ready {
            lane.error = Some(NO_EXECUTOR.into());
        }
    }
    status
}

fn works_for(process: &Process, lane: &ModelStatus) -> bool {
    process.model.as_ref() == Some(&lane.id) && process.tenant == lane.tenant
}

fn life(pid: u32) -> Life {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    match stat.rsplit_once(") ").and_then(|(_, fields)| fields.chars().next()) {
        None | Some('Z' | 'X') => Life::Ended,
        Some('T' | 't') => Life::Stopped,
        Some(_) => Life::Running,
    }
}
