//! Adds a model, removes one, and retries one that has failed to load.

use anyhow::{Result, ensure};
use standfast_control::{ModelSettings, Requester};
use standfast_ipc::monotonic_now;

use super::apply::{REMOVED_MODELS, apply, current_desired_state, desired_state, removed_models};
use crate::instances::retry::Preempted;
use crate::instances::{Identity, InstanceState, reconcile};
use crate::supervisor::Supervisor;

pub fn add_model(supervisor: &mut Supervisor<'_>, model: &ModelSettings, requester: &Requester) -> Result<()> {
    let server = &supervisor.server;
    let mut desired = current_desired_state(server)?;
    let listed = desired.models.iter().find(|listed| listed.id() == model.id());
    ensure!(
        listed.is_none_or(|listed| listed == model),
        "a model called {:?} is there already; remove it, or give this one another name",
        model.id()
    );
    let is_new = listed.is_none();
    desired.models.extend(is_new.then(|| model.clone()));
    let present = reconcile::find_shared(&server.instances, model).map(|index| &server.instances[index]);
    desired.replaced.extend(present.filter(|instance| instance.error.is_some()).map(|failed| failed.identity.number));
    apply(supervisor, &desired, |Supervisor { server, .. }| {
        if is_new { Ok(server.state_dir.store()?.add_model(requester, model)?) } else { Ok(()) }
    })
}

pub fn remove_model(supervisor: &mut Supervisor<'_>, id: &str, requester: &Requester) -> Result<()> {
    let server = &supervisor.server;
    ensure!(server.serves(id), "there is no model called {id:?}");
    let mut removed = removed_models(server)?;
    removed.extend(server.settings.models.iter().any(|model| model.id() == id).then(|| id.into()));
    let mut desired = desired_state(server, &server.settings, &removed)?;
    desired.models.retain(|model| model.id() != id);
    apply(supervisor, &desired, |Supervisor { server, .. }| {
        server.state_dir.store()?.remove_model(requester, id)?;
        Ok(server.store_value(REMOVED_MODELS, &removed)?)
    })
}

pub fn retry_load(supervisor: &mut Supervisor<'_>, index: usize) {
    let Identity { number, settings, .. } = supervisor.server.instances[index].identity.clone();
    let outcome = current_desired_state(&supervisor.server).and_then(|mut desired| {
        (desired.replaced, desired.is_background) = (vec![number], true);
        apply(supervisor, &desired, |_| Ok(()))
    });
    let instance = &mut supervisor.server.instances[index];
    match outcome {
        Err(error) if error.is::<Preempted>() || supervisor.stop_signals > 0 => {}
        Err(error) => {
            let delay = instance.retry.postpone(monotonic_now());
            tracing::error!("{error:#}; the next attempt is in {delay:?}");
            instance.error = Some(format!("{error:#}"));
        }
        // A dedicated tenant's instance is retried in place, and its failure does not fail the change.
        Ok(()) if instance.state == InstanceState::Serving && instance.error.is_some() => {
            _ = instance.retry.postpone(monotonic_now())
        }
        Ok(()) => tracing::info!("{} loaded on a retry", settings.id()),
    }
}
