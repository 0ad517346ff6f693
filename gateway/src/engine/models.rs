//! The model instances that this gateway serves, and the keeper's latest status of them.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::{ArcSwap, Guard};
use standfast_control::{BatchLimits, Fingerprint, InstanceInfo, ModelStatus, Role, Status, Tenant, handle};
use standfast_ipc::{Handles, SharedMemory};
use standfast_journal::Journal;
use standfast_tokenizer::Tokenizer;
use tokio::sync::Notify;

use super::journal_client::JournalClient;
use crate::error::ApiError;
use crate::tenants::Billing;

#[derive(Default)]
pub struct ModelRegistry {
    instances: ArcSwap<Vec<Arc<ModelInstance>>>,
    status: ArcSwap<Status>,
    status_changed: Notify,
}

/// A model with one journal and one executor. A dedicated tenant has an instance of its own.
pub struct ModelInstance {
    pub instance_id: u64,
    /// The same for instances that share their weights.
    weights_id: u64,
    /// The model's name in the API.
    pub id: String,
    pub vocabulary: usize,
    pub fingerprint: Fingerprint,
    pub created_unix_s: u64,
    pub batch: BatchLimits,
    pub tokenizer: Arc<Tokenizer>,
    pub client: Arc<JournalClient>,
}

impl ModelRegistry {
    pub fn instances(&self) -> Guard<Arc<Vec<Arc<ModelInstance>>>> {
        self.instances.load()
    }

    pub fn instance(&self, instance_id: u64) -> Option<Arc<ModelInstance>> {
        self.instances.load().iter().find(|model| model.instance_id == instance_id).cloned()
    }

    pub fn status(&self) -> Guard<Arc<Status>> {
        self.status.load()
    }

    /// Adds an instance that the keeper has sent.
    pub fn open(&self, instance: InstanceInfo, mut handles: Handles, billing: &Arc<Billing>) -> Result<()> {
        let InstanceInfo { number, origin, model: id, vocabulary, fingerprint, created_unix_s, batch } = instance;
        let (instance_id, weights_id) = (number, origin);
        let sealed_tokenizer: SharedMemory = handles.take(handle::TOKENIZER)?;
        let tokenizer = match self.instances.load().iter().find(|model| model.weights_id == weights_id) {
            Some(sibling) => Arc::clone(&sibling.tokenizer),
            None => Arc::new(Tokenizer::new(&sealed_tokenizer.read_json()?)?),
        };
        let (journal, notifiers) = (
            Journal::open(handles.take(handle::JOURNAL)?)?,
            [handles.take(handle::REQUEST_NOTIFIER)?, handles.take(handle::TOKEN_NOTIFIER)?],
        );
        let client = JournalClient::new(id.clone(), journal, notifiers, Arc::clone(billing));
        let model = Arc::new(ModelInstance {
            instance_id,
            weights_id,
            id,
            vocabulary,
            fingerprint,
            created_unix_s,
            batch,
            tokenizer,
            client,
        });
        self.instances.rcu(|models| models.iter().chain([&model]).cloned().collect::<Vec<_>>());
        Ok(())
    }

    /// Also drops the instances that the new status no longer lists.
    pub fn set_status(&self, status: Status) {
        let is_listed =
            |model: &Arc<ModelInstance>| status.instances().any(|listed| listed.instance_id == model.instance_id);
        let (kept, gone): (Vec<_>, Vec<_>) = self.instances.load().iter().cloned().partition(is_listed);
        gone.iter().for_each(|model| model.client.stop());
        self.status.store(Arc::new(status));
        self.instances.store(Arc::new(kept));
        self.status_changed.notify_waiters();
    }

    /// Returns once a parked instance has failed to wake, so that no executor will come for its queue.
    pub async fn wake_failure(&self, instance_id: u64) {
        let has_failed = |listed: &ModelStatus| listed.instance_id == instance_id && listed.parked && !listed.ready;
        loop {
            let changed = self.status_changed.notified();
            if self.status.load().instances().any(has_failed) {
                return;
            }
            changed.await;
        }
    }

    pub fn remove_keeper_from_status(&self) {
        let mut status = Status::clone(&self.status.load());
        status.processes.retain(|process| process.role != Role::Keeper);
        self.status.store(Arc::new(status));
    }

    /// The models that a tenant may use, in the order in which they were added.
    pub fn usable_by(&self, tenant: &Tenant) -> Vec<Arc<ModelInstance>> {
        let status = self.status.load();
        let usable = status.models.iter().filter(|model| tenant.may_use(&model.id));
        usable.filter_map(|model| self.instance(model.instance_id)).collect()
    }

    /// A request need not name the tenant's only model. Another tenant's model looks like no model at all.
    pub fn resolve(&self, tenant: &Tenant, id: Option<&str>) -> Result<Arc<ModelInstance>, ApiError> {
        let status = self.status.load();
        let mut usable = status.models.iter().filter(|model| tenant.may_use(&model.id));
        let mut wanted = match id {
            Some(id) => usable.find(|model| model.id == id).ok_or_else(|| ApiError::unknown_model(id))?,
            None => usable.next().filter(|_| usable.next().is_none()).ok_or_else(|| ApiError::missing("model"))?,
        };
        if tenant.dedicated && self.instance(wanted.instance_id).is_some() {
            // In a reload, the tenant's terms and its instance do not change at the same instant.
            let is_own = |other: &&ModelStatus| other.id == wanted.id && other.tenant.as_ref() == Some(&tenant.name);
            wanted = status.instances().find(is_own).ok_or(ApiError::Starting)?;
        }
        let model = self.instance(wanted.instance_id).filter(|_| wanted.ready);
        model.ok_or(if wanted.error.is_some() { ApiError::ModelFailed } else { ApiError::Starting })
    }

    pub fn is_serving(&self, status: &Status, model: &ModelStatus) -> bool {
        // Without a keeper the status is stale, and nobody replaces an executor.
        let has_keeper = status.processes.iter().any(|process| process.role == Role::Keeper);
        let has_executor =
            || self.instance(model.instance_id).is_some_and(|model| model.journal().leases()[0].is_held());
        model.ready && (has_keeper || has_executor())
    }
}

impl ModelInstance {
    pub fn journal(&self) -> &Journal {
        self.client.journal()
    }

    /// The length of its vectors, if it is an embedding model.
    pub fn dimensions(&self) -> Option<usize> {
        Some(self.journal().dims().vector_len).filter(|&len| len > 0)
    }

    /// Instances with the same one give the same bits. `listed` is this instance in the `status`.
    pub fn numerics(&self, status: &Status, listed: &ModelStatus) -> String {
        let gpu = status.gpus.iter().find(|gpu| gpu.id == listed.device);
        format!("{} {:016x}", gpu.map_or(&listed.kernels, |gpu| &gpu.name), self.fingerprint.weights)
    }

    pub fn context(&self) -> usize {
        self.journal().dims().context
    }
}

/// Without the state directory, no process that dies could be replaced.
pub fn require_state_dir(status: &Status) -> Result<(), ApiError> {
    status.state_dir_error.clone().map(ApiError::Store).map_or(Ok(()), Err)
}
