//! The changes that take time: start-up, a reload, adding or removing a model, and moving one to another GPU.
//!
//! They are made one at a time, and each reads as a list of steps. A step that must wait calls
//! [`Supervisor::run_until`], so that processes are still watched and replaced meanwhile. The supervisor never calls
//! back into this folder, so no change can begin inside another.

pub mod apply;
mod device_choice;
mod loading;
mod memory;
mod migration;
mod models;
pub mod reload;

use anyhow::Result;
use standfast_control::{Change, DeviceName, Requester};

use self::apply::current_desired_state;
use self::migration::{drain, migrate};
use self::models::{add_model, remove_model, retry_load};
use crate::handover::launcher_link::LauncherLink;
use crate::settings::ReadSettings;
use crate::supervisor::Supervisor;
use crate::supervisor::change_queue::NextChange;
use crate::supervisor::server::Server;

/// Makes each change that is asked for. Returns after a signal to stop and the drain.
pub fn serve(supervisor: &mut Supervisor<'_>, read_settings: ReadSettings, launcher: &LauncherLink) {
    while let Some(next) = supervisor.next_change() {
        match next {
            NextChange::RetryLoad(index) => retry_load(supervisor, index),
            NextChange::Requested(change, requester) => {
                // After a gateway's death, its successor asks again.
                let refusal = supervisor.changes.earlier_answer(&requester.call).unwrap_or_else(|| {
                    let error = make(supervisor, change, &requester, read_settings, launcher).err()?;
                    tracing::error!("a change is refused, and the server goes on as it was: {error:#}");
                    Some(format!("{error:#}"))
                });
                supervisor.answer(requester.call, refusal);
            }
        }
    }
}

fn make(
    supervisor: &mut Supervisor<'_>,
    change: Change,
    requester: &Requester,
    read_settings: ReadSettings,
    launcher: &LauncherLink,
) -> Result<()> {
    match change {
        Change::Reload => reload::reload(supervisor, read_settings()?, launcher, requester),
        Change::AddModel(model) => add_model(supervisor, &model, requester),
        Change::RemoveModel(id) => remove_model(supervisor, &id, requester),
        Change::Migrate { model, to } => migrate(supervisor, &model, to)
            .map(|()| audit(&supervisor.server, requester, "move model", &model, Some(to))),
        Change::Drain(device) => {
            drain(supervisor, device).map(|()| audit(&supervisor.server, requester, "drain", &device.to_string(), None))
        }
        Change::Undrain(device) => {
            let server = &mut supervisor.server;
            server.set_drained(device, false).map(|()| audit(server, requester, "undrain", &device.to_string(), None))
        }
        Change::DedicatedTenantsChanged => {
            let desired = current_desired_state(&supervisor.server)?;
            apply::apply(supervisor, &desired, |_| Ok(()))
        }
    }
}

/// The change has been made by now, so a store that fails is no reason to report a refusal.
fn audit(server: &Server<'_>, requester: &Requester, action: &str, subject: &str, to: Option<DeviceName>) {
    let noted = server
        .state_dir
        .store()
        .and_then(|mut store| Ok(store.note(requester, action, subject, to.map(String::from))?));
    if let Err(error) = noted {
        tracing::error!("the audit log lacks a change: {error:#}");
    }
}
