//! Further runs of a request that has an [`Identity`](super::Identity).
//!
//! A server has at most one run of it open, and a further one reads the same slots. So the month's tokens and the
//! ledger agree about the request whenever a new run is admitted.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use standfast_control::Tenant;
use standfast_journal::{EarlierRuns, Request, numerics_digest};
use standfast_store::Outcome;

use super::Engine;
use super::admission::AdmittedRequest;
use super::request::PreparedRequest;
use crate::error::ApiError;
use crate::tenants::{Pacer, TokenEstimate};

/// Digests of what a reply depends on besides its body and its identity.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Conditions {
    numerics: u64,
    /// The prompt's tokens and the sampling parameters, in which the chat template and the model's defaults have a part.
    input: u64,
}

impl Engine {
    /// Binds a request to one numerics id, which must be that of any `earlier` run. Without the `secret`, the result
    /// cannot confirm a guess at the prompt.
    pub fn fix_conditions(
        &self,
        prepared: &mut PreparedRequest,
        secret: &[u8],
        earlier: Option<Conditions>,
    ) -> Result<Conditions, ApiError> {
        let status = self.models.status();
        let instance = status.instances().find(|listed| listed.instance_id == prepared.model.instance_id);
        let instance = instance.ok_or(ApiError::Starting)?;
        let ready = instance.nodes.iter().filter(|node| node.error.is_none());
        let mut offered = match instance.nodes.is_empty() {
            true => vec![numerics_digest(&prepared.model.numerics(&status, instance))],
            false => ready.filter_map(|node| node.numerics.as_deref().map(numerics_digest)).collect(),
        };
        offered.sort_unstable();
        // Runs that begin at the same time choose the same.
        let number = prepared.identity.map_or(0, |identity| identity.number as usize);
        let any = offered[number.checked_rem(offered.len()).ok_or(ApiError::Starting)?];
        let numerics = earlier.map(|earlier| earlier.numerics).filter(|wanted| offered.contains(wanted)).unwrap_or(any);

        let mut input = Sha256::new_with_prefix(secret);
        for (Request { sampling, repeats_prompt, .. }, prompt) in &prepared.choices {
            if !repeats_prompt {
                input.update(serde_json::to_vec(&(sampling, prompt.len())).expect("it is plain data"));
                input.update(bytemuck::cast_slice::<u32, u8>(prompt));
            }
        }
        let input = u64::from_le_bytes(*input.finalize().first_chunk().expect("it has 32 bytes"));
        prepared.choices.iter_mut().for_each(|(request, _)| request.numerics = Some(numerics));
        let conditions = Conditions { numerics, input };
        earlier.map_or(Ok(()), |earlier| conditions.check(earlier)).map(|()| conditions)
    }

    /// Joins the run that is open, or else admits a new one.
    pub(super) async fn submit_repeatable(
        &self,
        tenant: &Tenant,
        pacer: &Pacer,
        mut prepared: PreparedRequest,
    ) -> Result<AdmittedRequest, ApiError> {
        let _turn = self.admitting_runs.of(prepared.id()).acquire_owned().await;
        // It may have begun on an instance that has been replaced since.
        let open = self.models.instances().iter().find(|model| model.client.has_run(prepared.id())).cloned();
        if let Some(model) = open {
            self.billing.check_rate(tenant)?;
            let handle = model.client.join(prepared.id())?;
            let headers = self.billing.take(tenant, TokenEstimate::NONE);
            let joined = AdmittedRequest::new(PreparedRequest { model, ..prepared }, handle, headers);
            self.output_memory.track(&joined, 0);
            return Ok(joined);
        }
        if let Some(bill) = self.billing.earlier_bill(prepared.id()).await? {
            prepared.note_paid(bill.outcome, bill.tokens());
            prepared.choices[0].0.earlier_runs.iter_mut().for_each(|runs| runs.counted_tokens = bill.tokens());
        }
        self.submit_new(tenant, pacer, prepared).await
    }
}

impl PreparedRequest {
    pub fn id(&self) -> &str {
        &self.choices[0].0.id
    }

    /// Some server has billed an earlier run.
    pub fn note_paid(&mut self, outcome: Outcome, tokens: u64) {
        // A reply that has been complete once will not use the rest of its `max_tokens`.
        let paid_tokens = if outcome == Outcome::Complete { tokens.max(self.estimate.certain_tokens) } else { tokens };
        let runs: &mut EarlierRuns = self.choices[0].0.earlier_runs.get_or_insert_default();
        runs.paid_tokens = runs.paid_tokens.max(paid_tokens);
    }

    /// A stream's events get ids, and those before this one are left out.
    pub fn set_first_event(&mut self, id: usize) {
        self.options.first_event = Some(id);
    }
}

impl Conditions {
    pub fn check(self, earlier: Self) -> Result<(), ApiError> {
        if self.numerics != earlier.numerics {
            Err(ApiError::Unrepeatable(
                "the model now has another numerics id: its weights, kernels or hardware differ",
            ))
        } else if self.input != earlier.input {
            Err(ApiError::Unrepeatable("the model's chat template or defaults now make another request of this body"))
        } else {
            Ok(())
        }
    }
}
