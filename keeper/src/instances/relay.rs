//! On a front, an instance's executors are relays, which have other nodes do the work.

use std::io;

use standfast_control::{ModelFacts, ModelStatus, NodeRole, Paging, RelayCommand};
use standfast_journal::JournalDims;

use super::ModelInstance;
use crate::process::role::ChildRole;
use crate::process::supervised::{Spawner, SupervisedProcess};
use crate::settings::Settings;

/// Its journal has no use for pages, and so no memory limits its context.
pub fn dims(facts: &ModelFacts, slots: usize, context: usize) -> JournalDims {
    let ModelFacts { page_tokens, vector_len, .. } = *facts;
    JournalDims { slots, context, pages: 1, page_tokens, paging: Paging::PLAIN, vector_len }
}

pub fn start_relay(instance: &ModelInstance, server: &Settings, spawner: &Spawner) -> io::Result<SupervisedProcess> {
    let memory = instance.memory.as_ref().expect("only a loaded model gets executors");
    let command = RelayCommand {
        model: instance.identity.settings.id().into(),
        facts: memory.loaded.facts,
        nodes: server.nodes.clone(),
        token: server.node_token.clone().expect("a front has a token"),
        limits: server.limits,
    };
    let allocation_id = instance.executors.allocation_id;
    let relay = spawner
        .start(ChildRole::Executor { instance: instance.index, allocation_id, domain: 0, pipes: None }, &Vec::new())?;
    relay.send(&command, &memory.journal_handles());
    Ok(relay)
}

/// An instance without a usable node refuses requests at once. Until its relay has looked, they wait.
pub fn add_nodes(mut status: ModelStatus, instance: &ModelInstance, server: &Settings) -> ModelStatus {
    if server.node_role() != NodeRole::Front {
        return status;
    }
    status.kernels = "relay".into();
    let Some(nodes) = &instance.executors.nodes else { return status };
    if nodes.iter().all(|node| node.error.is_some()) {
        let cause = nodes.iter().find_map(|node| Some(format!("; {}: {}", node.address, node.error.as_ref()?)));
        status.ready = false;
        status.error.get_or_insert(format!("no node can serve it{}", cause.unwrap_or_default()));
    }
    ModelStatus { nodes: nodes.clone(), ..status }
}
