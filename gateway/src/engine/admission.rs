//! Admits a request to its model's journal, or takes over one that an earlier gateway has admitted.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use standfast_control::Tenant;
use standfast_ipc::monotonic_now;
use standfast_journal::{Request, SlotRef};
use standfast_store::{Bill, Outcome};

use super::Engine;
use super::journal_client::RequestHandle;
use super::models::ModelInstance;
use super::request::{OutputOptions, PreparedRequest};
use crate::error::ApiError;
use crate::tenants::Pacer;

/// A request that is in a journal. Any gateway can make its output from this alone.
#[derive(Clone)]
pub struct AdmittedRequest {
    pub info: Arc<RequestInfo>,
    pub model: Arc<ModelInstance>,
    /// `None` if the request has lost its slots, and can only fail.
    pub(super) handle: Option<Arc<RequestHandle>>,
    /// The tokens that an earlier gateway has sent.
    pub(super) inherited_sent_tokens: Option<u32>,
}

/// The part of an admitted request that is saved with its connection.
#[derive(Clone, Serialize, Deserialize)]
pub struct RequestInfo {
    pub instance_id: u64,
    /// One for each choice.
    pub slot_refs: Vec<SlotRef>,
    pub id: String,
    pub tenant: String,
    pub prompt_lens: Vec<usize>,
    pub options: OutputOptions,
    pub created_unix_s: u64,
    /// On the monotonic clock.
    pub arrival: Duration,
    /// The headers that say what was left of the tenant's limits.
    pub headers: Vec<(String, String)>,
    /// What all runs of a repeatable request say of the prefix cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<usize>,
}

impl Engine {
    /// If the gateway dies before the result is saved, the next one frees the slots and admits the request afresh.
    pub async fn submit(
        &self,
        tenant: &Tenant,
        pacer: &Pacer,
        prepared: PreparedRequest,
    ) -> Result<AdmittedRequest, ApiError> {
        match prepared.identity {
            Some(_) => Box::pin(self.submit_repeatable(tenant, pacer, prepared)).await,
            None => self.submit_new(tenant, pacer, prepared).await,
        }
    }

    pub(super) async fn submit_new(
        &self,
        tenant: &Tenant,
        pacer: &Pacer,
        prepared: PreparedRequest,
    ) -> Result<AdmittedRequest, ApiError> {
        let output_bytes = self.output_memory.certain_bytes(&prepared)?;
        let is_low_priority = prepared.choices[0].0.is_low_priority;
        let mut admission = pin!(self.admit(tenant, prepared));
        // It may wait for a shared store while the tenant's other requests get in, so the room is checked at each poll.
        let attempt = poll_fn(|context| {
            output_bytes.map_or(Ok(()), |bytes| self.output_memory.check_room(&tenant.name, bytes, is_low_priority))?;
            pacer.run(|| admission.as_mut().poll(context))
        });
        attempt.await.inspect(|admitted| self.output_memory.track(admitted, output_bytes.unwrap_or(0)))
    }

    /// For a request that a front has checked against its tenant's limits, and bills for.
    pub fn submit_from_front(
        &self,
        model: Arc<ModelInstance>,
        request: Request,
        prompt: Vec<u32>,
    ) -> Result<AdmittedRequest, ApiError> {
        let (id, tenant, prompt_lens) = (request.id.clone(), request.tenant.clone(), vec![prompt.len()]);
        let handle = self.enqueue(&model, &[(request, prompt.into())])?;
        let info = RequestInfo {
            instance_id: model.instance_id,
            slot_refs: handle.slot_refs.clone(),
            id,
            tenant,
            prompt_lens,
            options: OutputOptions::default(),
            created_unix_s: 0,
            arrival: monotonic_now(),
            headers: Vec::new(),
            cached_tokens: None,
        };
        Ok(AdmittedRequest { info: Arc::new(info), model, handle: Some(Arc::new(handle)), inherited_sent_tokens: None })
    }

    /// Takes over a request of which an earlier gateway has recorded `sent_tokens` as sent.
    pub fn inherit(&self, info: RequestInfo, sent_tokens: Option<u32>) -> io::Result<AdmittedRequest> {
        let model =
            self.models.instance(info.instance_id).ok_or_else(|| io::Error::other("its model is not served"))?;
        let handle = model.client.inherit(&info.slot_refs).map(Arc::new);
        // That gateway may have counted events that it did not live to record.
        handle.iter().for_each(|handle| handle.take_back_sent(sent_tokens));
        handle.iter().zip(info.cached_tokens).for_each(|(handle, tokens)| handle.set_cached_tokens(tokens));
        Ok(AdmittedRequest { info: Arc::new(info), model, handle, inherited_sent_tokens: sent_tokens })
    }

    /// Counts an inherited request's log-probabilities or vectors against its tenant again.
    pub fn track_inherited_output(&self, request: &AdmittedRequest) {
        self.output_memory.track(request, 0);
    }

    async fn admit(&self, tenant: &Tenant, prepared: PreparedRequest) -> Result<AdmittedRequest, ApiError> {
        let (model, estimate) = (&prepared.model, prepared.estimate);
        let paid_tokens = prepared.choices[0].0.earlier_runs.map_or(0, |runs| runs.paid_tokens);
        let _admitting = self.billing.admit(tenant, estimate, paid_tokens).await?;
        // An instance that is replaced stays open for the requests that were being prepared by then.
        if model.journal().is_shut() {
            return Err(ApiError::Overloaded("the model is being replaced"));
        }
        let handle = self.enqueue(model, &prepared.choices)?;
        if estimate.certain_tokens < estimate.tokens {
            handle.reserve_as_it_grows();
        }
        Ok(AdmittedRequest::new(prepared, handle, self.billing.take(tenant, estimate)))
    }

    fn enqueue(&self, model: &ModelInstance, choices: &[(Request, Arc<[u32]>)]) -> Result<RequestHandle, ApiError> {
        let handle = model.client.submit(choices, self.control.limits().requests_max(model.batch));
        handle.ok_or(ApiError::Overloaded("this model's queue is full"))
    }
}

impl AdmittedRequest {
    pub(super) fn new(prepared: PreparedRequest, handle: RequestHandle, headers: Vec<(String, String)>) -> Self {
        let PreparedRequest { model, mut choices, options, identity, .. } = prepared;
        let prompt_lens = choices.iter().step_by(options.n).map(|(_, prompt)| prompt.len()).collect();
        let (Request { id, tenant, .. }, _) = choices.swap_remove(0);
        let info = RequestInfo {
            instance_id: model.instance_id,
            slot_refs: handle.slot_refs.clone(),
            id,
            tenant,
            prompt_lens,
            options,
            created_unix_s: identity.map_or_else(now_unix_s, |identity| identity.created_unix_s),
            arrival: monotonic_now(),
            headers,
            cached_tokens: None,
        };
        Self { info: Arc::new(info), model, handle: Some(Arc::new(handle)), inherited_sent_tokens: None }
    }

    /// Its reply and its bill get this count, whatever the prefix cache has for this run.
    pub fn fix_cached_tokens(&mut self, tokens: usize) {
        Arc::make_mut(&mut self.info).cached_tokens = Some(tokens);
        self.handle.iter().for_each(|handle| handle.set_cached_tokens(tokens));
    }

    /// Frees its slots, so that its reply can only be an error.
    pub fn fail(&mut self) {
        self.handle.take().inspect(|handle| handle.set_outcome(Outcome::Failed));
    }

    /// The client gets a server error in place of the reply, and pays only for what an earlier gateway has sent.
    pub fn mark_undelivered(&self) {
        if let Some(handle) = &self.handle {
            handle.take_back_sent(self.inherited_sent_tokens);
            handle.set_outcome(Outcome::Failed);
        }
    }

    /// The client gets the whole reply at once.
    pub fn mark_delivered(&self) {
        if let Some(handle) = &self.handle {
            handle.token_counts().mark_all_sent();
            handle.set_outcome(Outcome::Complete);
        }
    }

    /// What [`Self::bill`] writes after [`Self::mark_delivered`].
    pub fn complete_bill(&self) -> Option<Bill> {
        self.handle.as_ref()?.complete_bill()
    }

    /// Returns once the bill is on the disk, or the disk has stalled.
    pub async fn bill(&self) {
        if let Some(handle) = &self.handle {
            handle.bill().await;
        }
    }
}

impl RequestInfo {
    pub fn prompt_len(&self, choice: usize) -> usize {
        self.prompt_lens[choice / self.options.n]
    }

    /// Each prompt counts once, however many choices it has.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_lens.iter().sum()
    }
}

fn now_unix_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
