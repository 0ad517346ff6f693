//! What all connections share.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use metrics_exporter_prometheus::PrometheusHandle;
use standfast_control::{ConnectionLimits, GatewaySettings, Limits, Status, Task};
use standfast_ipc::{Handles, SharedMemory, thread_id};
use standfast_journal::{Journal, Pulse};
use standfast_models::text::Text;
use tokio_util::sync::CancellationToken;

use crate::auth::{Caller, Keys};
use crate::body::BodyReader;
use crate::conversation::Certificate;
use crate::desk::Desk;
use crate::encoders::Encoders;
use crate::error::ApiError;
use crate::lobby::NewKeeper;
use crate::observe;

/// The pulse's lane for the thread that serves. The encoders have those after it.
pub const MAIN_LANE: usize = 0;

pub struct Gateway {
    pub limits: Limits,
    pub connection_limits: ConnectionLimits,
    pub keys: Keys,
    pub certificate: Certificate,
    pub bodies: BodyReader,
    pub encoders: Encoders,
    pub new_keeper: NewKeeper,
    pub models: ArcSwap<Vec<Arc<Model>>>,
    pub status: ArcSwap<Status>,
    pub metrics: PrometheusHandle,
    pub pulse: &'static Pulse,
    /// No new requests are taken.
    pub draining: CancellationToken,
    /// The replies in flight end with an error.
    pub aborting: CancellationToken,
}

pub struct Model {
    pub id: String,
    pub vocabulary: usize,
    pub created_unix_s: u64,
    pub text: Text,
    pub desk: Arc<Desk>,
}

/// Until it is dropped, a crash or a hang of its thread counts against its task.
pub struct AtWork(&'static Pulse, usize);

impl Gateway {
    pub fn new(settings: GatewaySettings, pulse: &'static Pulse) -> Result<Self> {
        Ok(Self {
            limits: settings.limits,
            connection_limits: settings.connections,
            keys: Keys::new(&settings),
            certificate: Certificate::new(settings.tls.as_ref())?,
            bodies: BodyReader::new(&settings.limits),
            encoders: Encoders::new(),
            new_keeper: NewKeeper::default(),
            models: ArcSwap::default(),
            status: ArcSwap::default(),
            metrics: observe::install_recorder()?,
            pulse,
            draining: CancellationToken::new(),
            aborting: CancellationToken::new(),
        })
    }

    pub fn at_work(&self, lane: usize, task: Task) -> AtWork {
        thread_local!(static THREAD: u32 = thread_id());
        self.pulse.begin(lane, Task { thread: THREAD.with(|&thread| thread), ..task });
        AtWork(self.pulse, lane)
    }

    pub fn model(&self, id: &str) -> Option<Arc<Model>> {
        self.models.load().iter().find(|model| model.id == id).cloned()
    }

    pub fn add_model(&self, model: Model) {
        let model = Arc::new(model);
        self.models.rcu(|models| models.iter().chain([&model]).cloned().collect::<Vec<_>>());
    }

    /// In the order of the configuration.
    pub fn models_of(&self, caller: &Caller) -> Vec<Arc<Model>> {
        let (status, models) = (self.status.load(), self.models.load());
        let ids = status.models.iter().map(|model| &model.id).filter(|id| caller.may_use(id));
        ids.filter_map(|id| models.iter().find(|model| &model.id == id).cloned()).collect()
    }

    /// A request need not name the caller's only model. Another tenant's model looks like no model at all.
    pub fn model_for(&self, caller: &Caller, id: Option<&str>) -> Result<Arc<Model>, ApiError> {
        let status = self.status.load();
        let mut usable = status.models.iter().filter(|model| caller.may_use(&model.id));
        let wanted = match id {
            Some(id) => usable.find(|model| model.id == id).ok_or_else(|| ApiError::unknown_model(id))?,
            None => usable.next().filter(|_| usable.next().is_none()).ok_or_else(|| ApiError::missing("model"))?,
        };
        let model = self.model(&wanted.id).filter(|_| wanted.ready);
        model.ok_or(if wanted.error.is_some() { ApiError::ModelFailed } else { ApiError::Starting })
    }
}

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.finish(self.1);
        if self.1 == MAIN_LANE {
            self.0.beat();
        }
    }
}

impl Model {
    pub fn open(id: String, vocabulary: usize, created_unix_s: u64, mut handles: Handles) -> Result<Self> {
        let text = Text::new(&handles.take::<SharedMemory>()?.read_json()?)?;
        let desk = Desk::new(Journal::open(handles.take()?)?, handles.take()?, handles.take()?);
        Ok(Self { id, vocabulary, created_unix_s, text, desk })
    }

    pub fn context(&self) -> usize {
        self.desk.journal().geometry().context
    }
}
