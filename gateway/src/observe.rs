//! Metrics. Every label comes from the operator or from a fixed list, never from a request.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use metrics::{
    Counter, Gauge, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use standfast_control::{GpuStatus, OTHER_TENANTS, Role};
use standfast_journal::{Counters, Journal};
use tokio::time::Instant;

use crate::body::{self, Response};
use crate::state::Gateway;

pub const REQUEST_ID: &str = "x-request-id";
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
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
        label(if has_own { tenant } else { OTHER_TENANTS })
    }
}

/// The exporter takes backslashes for escapes that are already there.
fn label(text: &str) -> String {
    text.replace('\\', r"\\")
}

/// Marks a response whose head an earlier gateway has sent, and counted.
#[derive(Clone)]
pub struct Continued;

/// Marks the answer to a router's scrape. They would outnumber all other responses.
#[derive(Clone)]
pub struct Scrape;

/// Marks an error. Its message is not logged, since it may quote the request.
#[derive(Clone)]
pub struct Refusal {
    pub code: &'static str,
    pub tenant: Option<String>,
}

impl Refusal {
    pub fn attribute(&mut self, tenant: &str, labels: &TenantLabels) {
        counter!("standfast_refusals_total", "tenant" => labels.of(tenant), "code" => self.code).increment(1);
        self.tenant = Some(tenant.into());
    }
}

/// Counts a response. An error is also logged, under an id of its own unless its request has got one.
pub fn note_response(mut response: Response) -> Response {
    if response.extensions().get::<Refusal>().is_some() && !response.headers().contains_key(REQUEST_ID) {
        body::add_headers(&mut response, &[(REQUEST_ID, format!("req-{:032x}", fastrand::u128(..)))]);
    }
    if response.extensions().get::<Continued>().is_none() && response.extensions().get::<Scrape>().is_none() {
        counter!("standfast_http_responses_total", "status" => response.status().as_str().to_owned()).increment(1);
    }
    if let Some(Refusal { code, tenant }) =
        response.extensions().get().filter(|refusal: &&Refusal| refusal.code != "starting")
    {
        let (id, status) = (response.headers()[REQUEST_ID].to_str().ok(), response.status().as_u16());
        tracing::info!(id, tenant, status, code, "a request has got an error");
    }
    response
}

/// Measures one request.
pub struct Meter {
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

impl Meter {
    pub fn new(model: &str, tenant_label: String, arrival: Instant) -> Self {
        let labels = [("model", label(model)), ("tenant", tenant_label)];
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

    /// A request that never leaves the queue is not counted.
    pub fn started(&self, prompt_tokens: usize) {
        self.requests.increment(1);
        self.prompt_tokens.increment(prompt_tokens as u64);
        self.queue_wait.record(self.last.elapsed());
    }

    /// For a token that came under an earlier gateway.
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

impl Drop for Meter {
    fn drop(&mut self) {
        self.open.decrement(1);
    }
}

/// Prometheus text, with the keeper's and the executors' figures read afresh.
pub fn render(gateway: &Gateway) -> String {
    let status = crate::live_status::current(gateway);
    counter!("standfast_recoveries_total").absolute(status.recoveries_total);
    counter!("standfast_log_lines_dropped_total").absolute(standfast_ipc::dropped_log_lines());
    gauge!("standfast_ledger_backlog_bytes").set(gateway.books.backlog_bytes() as f64);
    let posts = status.models.iter().map(|model| (Role::Executor, Some(&model.id))).chain([(Role::Gateway, None)]);
    for (role, model) in posts {
        let labels = [("role", role.to_string()), ("model", label(model.map_or("", String::as_str)))];
        let backoffs = status.backoffs.iter().filter(|backoff| backoff.role == role && backoff.model.as_ref() == model);
        let delay_ms = backoffs.map(|backoff| backoff.delay_ms).max().unwrap_or(0);
        gauge!("standfast_backoff_seconds", &labels).set(delay_ms as f64 / 1e3);
    }
    let (models, mut shown) =
        (gateway.models.load(), gateway.shown_models.lock().unwrap_or_else(PoisonError::into_inner));
    shown.extend(status.models.iter().map(|model| model.id.clone()));
    let mut lanes = HashMap::<_, Vec<_>>::new();
    models.iter().for_each(|model| lanes.entry(&model.id).or_default().push(model.desk.journal()));
    // A model that has been removed falls to zero.
    for id in shown.iter() {
        let (labels, model) = ([("model", label(id))], status.models.iter().find(|model| &model.id == id));
        gauge!("standfast_model_ready", &labels).set(u8::from(model.is_some_and(|model| model.ready)));
        let mut uses = status.models.iter().chain(&status.dedicated).filter(|lane| &lane.id == id);
        let has_failed = uses.any(|lane| lane.error.is_some() && lane.max_model_len == 0);
        gauge!("standfast_model_load_failed", &labels).set(u8::from(has_failed));
        let nodes = model.into_iter().flat_map(|model| &model.nodes);
        gauge!("standfast_nodes_ready", &labels).set(nodes.filter(|node| node.error.is_none()).count() as f64);
        counter!("standfast_model_loads_total", &labels).absolute(model.map_or(0, |model| model.loads.into()));
        let demands = || status.models.iter().filter(|model| &model.id == id).filter_map(|model| model.demand);
        gauge!("standfast_compute_demand", &labels).set(demands().fold(0.0, |sum, demand| sum + demand.compute));
        gauge!("standfast_bandwidth_demand", &labels).set(demands().fold(0.0, |sum, demand| sum + demand.bandwidth));
        show_lanes(&labels, lanes.get(id).map_or(&[], Vec::as_slice));
    }
    status.gpus.iter().for_each(show_gpu);
    gateway.metrics.render()
}

fn show_gpu(GpuStatus { id, load, .. }: &GpuStatus) {
    for (name, reading) in [
        ("standfast_gpu_utilization", load.utilization),
        ("standfast_gpu_memory_used_bytes", load.memory_used_bytes.map(|bytes| bytes as f64)),
        ("standfast_gpu_power_watts", load.power_watts),
    ] {
        gauge!(name, "device" => id.to_string()).set(reading.unwrap_or(f64::NAN));
    }
}

/// The sums over one model's journals.
fn show_lanes(labels: &[(&'static str, String); 1], journals: &[&Journal]) {
    let sum = |field: fn(&Counters) -> &std::sync::atomic::AtomicU64| {
        journals.iter().map(|journal| field(journal.counters()).load(Relaxed)).fold(0, u64::saturating_add)
    };
    counter!("standfast_steps_total", labels).absolute(sum(|counters| &counters.steps));
    counter!("standfast_step_tokens_total", labels).absolute(sum(|counters| &counters.rows));
    counter!("standfast_preemptions_total", labels).absolute(sum(|counters| &counters.preemptions));
    counter!("standfast_reissues_total", labels).absolute(sum(|counters| &counters.reissues));
    counter!("standfast_guessed_tokens_total", labels).absolute(sum(|counters| &counters.guesses));
    counter!("standfast_accepted_tokens_total", labels).absolute(sum(|counters| &counters.right_guesses));
    gauge!("standfast_bookkeeping_seconds", labels).set(sum(|counters| &counters.bookkeeping_ns) as f64 / 1e9);
    gauge!("standfast_requests_running", labels).set(sum(|counters| &counters.running) as f64);
    gauge!("standfast_requests_waiting", labels).set(sum(|counters| &counters.waiting) as f64);
    gauge!("standfast_kv_pages_used", labels).set(sum(|counters| &counters.pages_held) as f64);
    gauge!("standfast_kv_pages_cached", labels).set(sum(|counters| &counters.pages_idle) as f64);
    gauge!("standfast_kv_pages", labels)
        .set(journals.iter().map(|journal| f64::from(journal.extent().pages)).sum::<f64>());
}
