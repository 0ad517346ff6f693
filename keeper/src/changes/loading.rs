//! Runs the loaders that turn checkpoints into weights in shared memory.

use anyhow::{Context, Result, anyhow, bail, ensure};
use standfast_control::{DeviceName, LoadCommand, Report};
use standfast_ipc::{Handles, monotonic_now};

use super::memory::{give_memory, record_failure};
use crate::gpu::self_test::SelfTestTimer;
use crate::hardware::host_memory;
use crate::instances::memory::LoadedModel;
use crate::instances::retry::Preempted;
use crate::instances::{InstanceState, ModelInstance};
use crate::process::child::{Child, Environment, Event};
use crate::supervisor::Supervisor;
use crate::supervisor::server::Server;

const UNEXPECTED_REPORT: &str = "its loader has answered another question";

/// Loads those of `indices` that have no memory yet. `dedications` counts the dedicated tenants of a model.
pub fn load_models(
    supervisor: &mut Supervisor<'_>,
    indices: &[usize],
    dedications: impl Fn(&str) -> usize,
) -> Result<()> {
    let mut loaded = Vec::new();
    let outcome = indices.iter().try_for_each(|&index| {
        if supervisor.server.instances[index].memory.is_some() || supervisor.server.instances[index].error.is_some() {
            return Ok(());
        }
        match find_or_load(supervisor, index) {
            _ if supervisor.stop_signals > 0 => bail!("the server is shutting down"),
            Ok(weights) => loaded.push((index, weights)),
            Err(error) if error.is::<Preempted>() => return Err(error),
            Err(error) => record_failure(&mut supervisor.server, index, &error)?,
        }
        Ok(())
    });
    let names: Vec<_> = loaded.iter().map(|&(index, _)| LoadedModel::store_key(index)).collect();
    let outcome = outcome.and_then(|()| give_memory(supervisor, loaded, dedications));
    names.iter().for_each(|name| supervisor.server.store_fds(name, Handles::default()));
    outcome
}

/// The result goes into the fd store at once, so that a keeper's death during a later load does not undo this one.
fn find_or_load(supervisor: &mut Supervisor<'_>, index: usize) -> Result<LoadedModel> {
    let name = LoadedModel::store_key(index);
    let kept = supervisor.server.spawner.fd_store.find(&name)?.map(LoadedModel::from_handles).transpose()?;
    // Only start-up uses stored weights. In a later change, their files may have changed since.
    let is_start_up = supervisor.server.instances[index].state == InstanceState::Serving;
    let loaded = match kept
        .filter(|kept| is_start_up && kept.load_key == supervisor.server.instances[index].identity.load_key())
    {
        Some(loaded) => loaded,
        None => load(supervisor, index)?,
    };
    supervisor.server.instances[index].loads += 1;
    supervisor.server.store_fds(&name, loaded.to_handles()?);
    Ok(loaded)
}

fn load(supervisor: &mut Supervisor<'_>, index: usize) -> Result<LoadedModel> {
    let (identity, gpu) = (
        &supervisor.server.instances[index].identity,
        supervisor.server.gpu(supervisor.server.instances[index].device),
    );
    ensure!(
        !(identity.can_park() && gpu.is_some_and(|gpu| gpu.info.is_exclusive)),
        "park_after does not work in an exclusive compute mode"
    );
    tracing::info!("loading {}", identity.settings.source);
    let environment = await_gpu(supervisor, supervisor.server.instances[index].device)?.unwrap_or_default();
    match run_loader(supervisor, index, &load_command(&supervisor.server, index)?, &environment)? {
        (Report::Loaded(mut facts, version), mut handles) => {
            // A parked model's loader leaves the GPU alone, so its first wake-up tests that.
            if !supervisor.server.instances[index].identity.can_park() {
                facts.tested_gpus.insert(supervisor.server.instances[index].device);
            }
            Ok(LoadedModel::new(supervisor.server.instances[index].identity.load_key(), facts, version, &mut handles)?)
        }
        _ => bail!(UNEXPECTED_REPORT),
    }
}

/// Whether an instance's source now has other files than those that it was loaded from.
pub fn has_source_changed(supervisor: &mut Supervisor<'_>, index: usize) -> Result<bool> {
    let Some(version) =
        supervisor.server.instances[index].memory.as_ref().and_then(|memory| memory.loaded.version.clone())
    else {
        return Ok(false);
    };
    let command = LoadCommand { compare_with: Some(version), ..load_command(&supervisor.server, index)? };
    let (Report::Changed(has_changed), _) = run_loader(supervisor, index, &command, &Environment::new())? else {
        bail!(UNEXPECTED_REPORT)
    };
    Ok(has_changed)
}

fn load_command(server: &Server<'_>, index: usize) -> Result<LoadCommand> {
    let ModelInstance { identity, device, .. } = &server.instances[index];
    Ok(LoadCommand {
        source: identity.settings.source.clone(),
        quantize: identity.settings.quantize,
        max_model_len: identity.settings.max_model_len.map(usize::from),
        kv_format: identity.settings.kv_format.unwrap_or_default(),
        on_gpu: server.gpu(*device).is_some(),
        is_parked: identity.can_park(),
        memory_available_bytes: host_memory::available_bytes()?,
        role: server.settings.node_role(),
        limits: server.settings.limits,
        compare_with: None,
    })
}

/// Returns its last report, once it has exited.
fn run_loader(
    supervisor: &mut Supervisor<'_>,
    index: usize,
    command: &LoadCommand,
    environment: &Environment,
) -> Result<(Report, Handles)> {
    let started = supervisor.server.spawner.sandbox.start_load(command, environment, &supervisor.server.spawner.events);
    let (loader, _fetcher) = started.context("cannot start a loader")?;
    await_loader(supervisor, index, &loader)
}

fn await_loader(supervisor: &mut Supervisor<'_>, index: usize, loader: &Child) -> Result<(Report, Handles)> {
    let (mut outcome, mut self_test) = (None, SelfTestTimer::new(supervisor.server.settings.limits.self_test_timeout));
    supervisor.run_until(|supervisor, event| {
        match event {
            Some(Event::Report { pid, report, handles })
                if pid == loader.pid() && !self_test.handle_report(&report) =>
            {
                outcome = Some(match report {
                    Report::Failed(message) => Err(anyhow!(message)),
                    report => Ok((report, handles)),
                });
            }
            Some(Event::Exited { pid }) if pid == loader.pid() => {
                let cause = loader.reap().map(|exit| exit.cause).unwrap_or_default();
                return outcome.take().unwrap_or_else(|| Err(anyhow!("its loader died: {cause}"))).map(Some);
            }
            _ => {}
        }
        self_test.check(monotonic_now())?;
        ensure!(supervisor.stop_signals == 0, "interrupted");
        ensure!(!(supervisor.server.instances[index].is_background && supervisor.is_change_waiting()), Preempted);
        ensure!(!is_cancelled(supervisor, index), "it was removed while it was loading");
        Ok(None)
    })
}

/// Whether the removal of a model that is still loading has been asked for. Unless an older instance serves the model,
/// cancelling the load is the whole removal, so this answers it.
fn is_cancelled(supervisor: &mut Supervisor<'_>, index: usize) -> bool {
    let ModelInstance { identity, state: InstanceState::Arriving, .. } = &supervisor.server.instances[index] else {
        return false;
    };
    let id = identity.settings.id();
    if supervisor.server.serves(id) {
        return supervisor.changes.has_removal(id);
    }
    let Some(origin) = supervisor.changes.take_removal(id) else { return false };
    supervisor.answer(origin.call, None);
    true
}

/// Returns the environment that a child needs to open the device, if that is a GPU. MPS may have to start or stop
/// first.
pub fn await_gpu(supervisor: &mut Supervisor<'_>, device: DeviceName) -> Result<Option<Environment>> {
    supervisor.run_until(|Supervisor { server, .. }, _| match server.gpu(device) {
        Some(gpu) => Ok(gpu.helper_environment(&server.instances)?.map(Some)),
        None => Ok(Some(None)),
    })
}
