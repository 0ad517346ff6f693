//! Metrics. Every label comes from the operator or from a fixed list, never from a request.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use metrics::{
    Counter, Gauge, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use standfast_control::OTHER_TENANTS;
use tokio::time::Instant;

pub const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const TENANT_LABELS_MAX: usize = 100;
const BUCKETS_SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

const DESCRIPTIONS: [(&str, &str); 34] = [
    ("http_responses_total", "Responses on the public port."),
    ("refusals_total", "Requests of known tenants that were answered with an error."),
    ("requests_total", "Requests that have left the queue."),
    ("prompt_tokens_total", "Prompt tokens of requests that have left the queue."),
    ("completion_tokens_total", "Tokens of replies."),
    ("steps_total", "Forward passes."),
    ("step_tokens_total", "Tokens in forward passes, including any that were computed twice."),
    ("preemptions_total", "Times that a request has given up its KV pages."),
    ("model_loads_total", "Times that a checkpoint has been turned into weights."),
    ("recoveries_total", "Processes that have been replaced."),
    ("log_lines_dropped_total", "Lines of the gateway's log that nobody has read in time."),
    ("queue_wait_seconds", "From admission until an executor starts on the request."),
    ("time_to_first_token_seconds", "From admission until the first token."),
    ("token_gap_seconds", "Between two tokens of a reply."),
    ("requests_open", "Requests that are queued, running or being sent."),
    ("requests_running", "Requests that hold KV pages."),
    ("requests_waiting", "Requests that wait for KV pages or a place."),
    ("guessed_tokens_total", "Tokens that speculation has guessed."),
    ("accepted_tokens_total", "Guessed tokens that were right."),
    ("kv_pages", "KV pages that have memory now."),
    ("kv_pages_used", "KV pages that requests hold."),
    ("kv_pages_cached", "KV pages that only the prefix cache keeps."),
    ("nodes_ready", "On a front: the workers that can serve the model."),
    ("reissues_total", "On a front: times that a request has lost its worker."),
    ("compute_demand", "The share of a GPU's multiprocessors that the model's steps have lately asked for."),
    ("bandwidth_demand", "The same for its memory bandwidth."),
    ("gpu_utilization", "The share of the time in which some program's kernel ran."),
    ("gpu_memory_used_bytes", "By all programs."),
    ("gpu_power_watts", "What the GPU draws."),
    ("model_ready", "Whether the model serves."),
    ("model_load_failed", "Whether the last attempt to load the model, or a dedicated tenant's use of it, has failed."),
    ("bookkeeping_seconds", "The executors' processor time outside forward passes, so far."),
    ("backoff_seconds", "The delay before a crashing process is replaced."),
    ("ledger_backlog_bytes", "Bills that are still to be written to the ledger."),
];

pub fn install_recorder() -> Result<PrometheusHandle> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKETS_SECONDS)?.install_recorder()?;
    for (name, description) in DESCRIPTIONS {
        // Only the kind that is recorded is shown.
        describe_counter!(format!("standfast_{name}"), description);
        describe_gauge!(format!("standfast_{name}"), description);
        describe_histogram!(format!("standfast_{name}"), description);
    }
    Ok(handle)
}

/// The first tenants to be seen get their own label, and the rest share one.
#[derive(Default)]
pub struct TenantLabels(Mutex<HashSet<String>>);

impl TenantLabels {
    pub fn of(&self, tenant: &str) -> String {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_own = known.contains(tenant) || known.len() < TENANT_LABELS_MAX && known.insert(tenant.into());
        escape_label(if has_own { tenant } else { OTHER_TENANTS })
    }
}

/// The exporter would take a single backslash for the start of an escape.
pub fn escape_label(text: &str) -> String {
    text.replace('\\', r"\\")
}

/// Marks a response whose head an earlier gateway has sent, and counted.
#[derive(Clone)]
pub struct ResumedMarker;

/// Marks the response to a router's scrape, which is not counted. Scrapes would outnumber all other responses.
#[derive(Clone)]
pub struct ScrapeMarker;

/// Marks an error response. The error's message is not logged, since it may quote the request.
#[derive(Clone)]
pub struct ErrorMarker {
    pub code: &'static str,
    pub tenant: Option<String>,
}

impl ErrorMarker {
    pub fn attribute(&mut self, tenant: &str, labels: &TenantLabels) {
        counter!("standfast_refusals_total", "tenant" => labels.of(tenant), "code" => self.code).increment(1);
        self.tenant = Some(tenant.into());
    }
}

/// Measures one request.
pub struct RequestMetrics {
    open: Gauge,
    requests: Counter,
    prompt_tokens: Counter,
    completion_tokens: Counter,
    queue_wait: Histogram,
    /// Where the next token's delay belongs: the time to the first token, and after that the gaps.
    delay: Histogram,
    gaps: Option<Histogram>,
    last: Instant,
}

impl RequestMetrics {
    pub fn new(model: &str, tenant_label: String, arrival: Instant) -> Self {
        let labels = [("model", escape_label(model)), ("tenant", tenant_label)];
        let open = gauge!("standfast_requests_open", &labels);
        open.increment(1);
        Self {
            open,
            requests: counter!("standfast_requests_total", &labels),
            prompt_tokens: counter!("standfast_prompt_tokens_total", &labels),
            completion_tokens: counter!("standfast_completion_tokens_total", &labels),
            queue_wait: histogram!("standfast_queue_wait_seconds", &labels[..1]),
            delay: histogram!("standfast_time_to_first_token_seconds", &labels),
            gaps: Some(histogram!("standfast_token_gap_seconds", &labels[..1])),
            last: arrival,
        }
    }

    /// For a request of low priority, whose waits say nothing of the service.
    pub fn without_latencies(mut self) -> Self {
        (self.queue_wait, self.delay, self.gaps) = (Histogram::noop(), Histogram::noop(), None);
        self
    }

    /// A request that never leaves the queue is not counted.
    pub fn started(&self, prompt_tokens: usize) {
        self.requests.increment(1);
        self.prompt_tokens.increment(prompt_tokens as u64);
        self.queue_wait.record(self.last.elapsed());
    }

    /// Skips a token that an earlier gateway has counted.
    pub fn skip_token(&mut self) {
        self.last = Instant::now();
        if let Some(gaps) = self.gaps.take() {
            self.delay = gaps;
        }
    }

    pub fn token(&mut self) {
        self.completion_tokens.increment(1);
        self.delay.record(self.last.elapsed());
        self.skip_token();
    }
}

impl Drop for RequestMetrics {
    fn drop(&mut self) {
        self.open.decrement(1);
    }
}
