//! The gateway's half of inference: it puts requests into a model's journal, and turns the executor's tokens into
//! text, reasoning and tool calls. It knows no dialect of the API.
//!
//! A [`ParsedRequest`] becomes a [`PreparedRequest`], which [`Engine::submit`] admits. A [`Generation`] then gives its
//! output, one token at a time.

mod admission;
mod detokenizer;
mod generation;
mod grammar_check;
mod identity;
mod journal_client;
mod models;
mod output_memory;
mod output_parser;
mod preparing;
mod queue_eviction;
mod repeats;
mod request;
mod tracker;

use std::sync::Arc;

pub use self::admission::{AdmittedRequest, RequestInfo};
pub use self::detokenizer::{Detokenizer, FinishReason, TokenLogprobs, TokenOutput};
pub use self::generation::{Generation, Usage};
pub use self::grammar_check::run_schema_checker;
pub use self::identity::Identity;
pub use self::journal_client::{Progresses, low_priority_slots};
pub use self::models::{ModelInstance, ModelRegistry, require_state_dir};
use self::output_memory::OutputMemory;
#[cfg(test)]
pub use self::output_parser::OutputParser;
pub use self::output_parser::{Delta, OutputSyntax, ToolCallOptions};
use self::preparing::PreparingRequests;
pub use self::repeats::Conditions;
pub use self::request::{
    BIAS_BYTES_MAX, CHOICES_MAX, MASK_WORD_BYTES_MAX, OutputOptions, ParsedRequest, PreparedRequest,
};
pub use self::tracker::RequestTracker;
use crate::control::Control;
use crate::metrics::TenantLabels;
use crate::tenants::{Billing, Replies, TenantSemaphore, Tenants};

pub struct Engine {
    pub control: Arc<Control>,
    pub models: ModelRegistry,
    pub preparing: PreparingRequests,
    pub tenant_labels: TenantLabels,
    pub replies: Arc<Replies>,
    billing: Arc<Billing>,
    /// By id: one run of a repeatable request is being admitted at a time.
    admitting_runs: TenantSemaphore,
    output_memory: Arc<OutputMemory>,
}

impl Engine {
    pub fn new(control: Arc<Control>, tenants: &Tenants) -> Self {
        Self {
            output_memory: Arc::new(OutputMemory::new(Arc::clone(&control))),
            control,
            models: ModelRegistry::default(),
            preparing: PreparingRequests::default(),
            tenant_labels: TenantLabels::default(),
            replies: Arc::clone(&tenants.replies),
            billing: Arc::clone(&tenants.billing),
            admitting_runs: TenantSemaphore::new(1),
        }
    }

    /// Closes the requests of an earlier gateway that no connection has asked for.
    pub fn close_orphans(&self) {
        self.models.instances().iter().for_each(|model| model.client.close_orphans());
    }

    /// Shuts the journal of each instance that is leaving, once no request that is being prepared can still need it.
    pub fn shut_leaving_instances(&self) {
        let closable =
            self.preparing.closable(self.models.status().leaving.iter().map(|instance| instance.instance_id));
        closable.into_iter().filter_map(|id| self.models.instance(id)).for_each(|model| model.journal().shut());
    }
}
