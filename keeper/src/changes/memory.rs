//! Sizes and creates the journals and KV pools of instances whose weights are loaded.

use anyhow::{Context, Result, ensure};
use standfast_control::{DeviceName, ModelFacts, ModelSettings};

use super::loading::await_gpu;
use crate::hardware::{host_memory, probe};
use crate::instances::batch_sizing::{self, Candidate};
use crate::instances::memory::{InstanceMemory, LoadedModel};
use crate::instances::sizing::{self, Budget};
use crate::instances::{InstanceState, ModelInstance};
use crate::process::child::Environment;
use crate::supervisor::Supervisor;
use crate::supervisor::server::Server;

/// A dedicated tenant's KV memory holds this many full contexts, unless it says otherwise.
const DEDICATED_CONTEXTS: usize = 4;

/// Call it after all weights are loaded, so that the pools divide what is really left. Models with `kv_memory` go
/// first.
pub fn give_memory(
    supervisor: &mut Supervisor<'_>,
    mut loaded: Vec<(usize, LoadedModel)>,
    dedications: impl Fn(&str) -> usize,
) -> Result<()> {
    for (index, loaded) in loaded.extract_if(.., |(_, loaded)| loaded.can_park()).collect::<Vec<_>>() {
        let budget = budget_of_parked(&supervisor.server, supervisor.server.instances[index].device, &loaded)
            .context("only a GPU parks")?;
        let settings = &supervisor.server.instances[index].identity.settings;
        let memory = create_memory(&supervisor.server, index, settings, loaded, budget, None);
        install(&mut supervisor.server, index, memory)?;
    }
    loaded.sort_by_key(|(index, _)| supervisor.server.instances[*index].identity.settings.kv_memory.is_none());
    while let Some(device) = loaded.first().map(|(index, _)| supervisor.server.instances[*index].device) {
        let on_device: Vec<_> =
            loaded.extract_if(.., |(index, _)| supervisor.server.instances[*index].device == device).collect();
        let facts_of = |(index, loaded): &(usize, LoadedModel)| {
            vec![loaded.facts; 1 + dedications(supervisor.server.instances[*index].identity.settings.id())]
        };
        let facts: Vec<_> = on_device.iter().flat_map(facts_of).collect();
        let environment = await_gpu(supervisor, device)?;
        let mut budget =
            measure_budget(&supervisor.server, environment.as_ref(), &facts, facts.len() - on_device.len())?;
        let candidate = |(index, loaded): &(usize, LoadedModel)| Candidate {
            settings: supervisor.server.instances[*index].identity.settings.clone(),
            facts: loaded.facts,
        };
        let mut candidates: Vec<_> = on_device.iter().map(candidate).collect();
        if let Some(gpu) = supervisor.server.gpu(device) {
            batch_sizing::choose(&mut candidates, &gpu.info, &supervisor.server.settings.limits, &mut budget);
        }
        for ((index, loaded), Candidate { settings, facts }) in on_device.into_iter().zip(candidates) {
            let memory = create_memory(
                &supervisor.server,
                index,
                &settings,
                LoadedModel { facts, ..loaded },
                budget,
                environment.as_ref(),
            );
            (budget.bytes, budget.models) =
                (budget.bytes.saturating_sub(memory.as_ref().map_or(0, InstanceMemory::kv_bytes)), budget.models - 1);
            install(&mut supervisor.server, index, memory)?;
        }
    }
    Ok(())
}

/// Gives a dedicated tenant's instance its own journal and KV pages, over the weights of `base`.
pub fn share_weights(supervisor: &mut Supervisor<'_>, base: usize, index: usize) -> Result<()> {
    // It may have failed on another GPU, which its model has left since.
    let device = supervisor.server.instances[base].device;
    let environment = await_gpu(supervisor, device);
    supervisor.server.instances[index].set_device(device);
    let base = supervisor.server.instances[base].memory.as_ref().expect("only a loaded model is shared");
    let (mut loaded, context) = (LoadedModel::from_handles(base.loaded.to_handles()?)?, base.journal.dims().context);
    loaded.facts.batch.level = 0;
    let ModelInstance { identity, device, .. } = &supervisor.server.instances[index];
    let settings = ModelSettings { max_model_len: context.try_into().ok(), ..identity.settings.clone() };
    let memory = environment.and_then(|environment| {
        let budget = budget_of_parked(&supervisor.server, *device, &loaded);
        let mut budget =
            budget.map_or_else(|| measure_budget(&supervisor.server, environment.as_ref(), &[loaded.facts], 0), Ok)?;
        let mut candidate = [Candidate { settings: settings.clone(), facts: loaded.facts }];
        if let Some(gpu) = supervisor.server.gpu(*device).filter(|_| !loaded.can_park()) {
            batch_sizing::choose(&mut candidate, &gpu.info, &supervisor.server.settings.limits, &mut budget);
        }
        loaded.facts = candidate[0].facts;
        let mut dims = sizing::dims(&settings, &loaded.facts, &supervisor.server.settings.limits, budget)?;
        if settings.kv_memory.is_none() {
            let context_pages = sizing::pages_for(context, &loaded.facts, &supervisor.server.settings.limits);
            dims.pages = dims.pages.min(DEDICATED_CONTEXTS * context_pages);
        }
        let pool = sizing::fixed(dims, &loaded.facts);
        InstanceMemory::create(loaded, pool, *device, environment.as_ref())
    });
    install(&mut supervisor.server, index, memory)
}

/// Only a pool of the default size is elastic. In an exclusive compute mode, no migrator could open the GPU.
fn create_memory(
    server: &Server<'_>,
    index: usize,
    settings: &ModelSettings,
    loaded: LoadedModel,
    budget: Budget,
    environment: Option<&Environment>,
) -> Result<InstanceMemory> {
    let (ModelInstance { device, .. }, limits) = (&server.instances[index], &server.settings.limits);
    let (dims, gpu) = (sizing::dims(settings, &loaded.facts, limits, budget)?, server.gpu(*device));
    let is_elastic = settings.kv_memory.is_none() && loaded.facts.vector_len == 0;
    let pool = match gpu.filter(|gpu| is_elastic && !gpu.info.is_exclusive) {
        Some(gpu) => sizing::elastic(dims, &loaded.facts, limits, gpu.memory_bytes),
        None => sizing::fixed(dims, &loaded.facts),
    };
    InstanceMemory::create(loaded, pool, *device, environment)
}

/// An instance that can be parked is sized as if it had the GPU to itself.
fn budget_of_parked(server: &Server<'_>, device: DeviceName, loaded: &LoadedModel) -> Option<Budget> {
    let total = server.gpu(device).filter(|_| loaded.can_park())?.memory_bytes;
    Some(Budget::on_gpu(total.saturating_sub(loaded.facts.weight_bytes), [loaded.facts].iter()))
}

/// For the instances with these `facts`, of which the `dedicated` ones can live on the spare memory of a CPU.
fn measure_budget(
    server: &Server<'_>,
    gpu: Option<&Environment>,
    facts: &[ModelFacts],
    dedicated: usize,
) -> Result<Budget> {
    if let Some(environment) = gpu {
        return Ok(Budget::on_gpu(probe::measure_in(environment)?.free_bytes, facts.iter()));
    }
    let memories = server
        .instances
        .iter()
        .filter(|instance| instance.device == DeviceName::Cpu)
        .filter_map(|instance| instance.memory.as_ref());
    // Only an active executor uses its draft program's pages.
    let of_draft = |facts: &ModelFacts| facts.batch.workspace_bytes[0];
    let of_older = memories.map(|memory| memory.untouched_kv_bytes() + of_draft(&memory.loaded.facts));
    let promised = of_older.chain(facts.iter().map(of_draft)).sum();
    Ok(Budget::on_cpu(host_memory::available_bytes()?.saturating_sub(promised), facts.len() - dedicated))
}

fn install(server: &mut Server<'_>, index: usize, memory: Result<InstanceMemory>) -> Result<()> {
    match memory {
        Ok(memory) => server.instances[index].set_memory(memory),
        Err(error) => return record_failure(server, index, &error),
    }
    server.try_store_instance(index)?;
    server
        .gateways
        .pair
        .processes()
        .for_each(|gateway| server.instances[index].announce_to(gateway, &server.settings.limits));
    Ok(())
}

/// Returns an error if the change cannot go on. At start-up it goes on while any model can be served. A dedicated
/// instance never stops it.
pub fn record_failure(server: &mut Server<'_>, index: usize, error: &anyhow::Error) -> Result<()> {
    let ModelInstance { identity, device, state, error: recorded, .. } = &mut server.instances[index];
    let place = if *device == DeviceName::Cpu { String::new() } else { format!(" on {device}") };
    let owner = identity.tenant.as_ref().map(|tenant| format!(" for {tenant:?} alone")).unwrap_or_default();
    let message =
        recorded.insert(format!("cannot serve {}{place}{owner}: {error:#}", identity.settings.source)).clone();
    let (is_dedicated, is_arriving) = (identity.tenant.is_some(), *state == InstanceState::Arriving);
    let has_others =
        server.instances.iter().any(|instance| instance.state == InstanceState::Serving && instance.error.is_none());
    ensure!(is_dedicated || has_others && !is_arriving, message);
    tracing::error!("{message}");
    Ok(())
}
