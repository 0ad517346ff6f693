//! Metrics. Every label comes from the configuration or from a fixed list, never from a request.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use metrics::{Counter, Histogram, counter, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use standfast_control::Role;
use tokio::time::Instant;

use crate::body::Response;
use crate::state::Gateway;

const BUCKETS_SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

pub fn install_recorder() -> Result<PrometheusHandle> {
    Ok(PrometheusBuilder::new().set_buckets(&BUCKETS_SECONDS)?.install_recorder()?)
}

/// Marks a response whose head an earlier gateway has sent, and counted.
#[derive(Clone)]
pub struct Continued;

pub fn count_response(response: Response) -> Response {
    if response.extensions().get::<Continued>().is_none() {
        counter!("standfast_http_responses_total", "status" => response.status().as_str().to_owned()).increment(1);
    }
    response
}

/// Measures one request.
pub struct Meter {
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
    pub fn new(model: &str, tenant: &str, arrival: Instant) -> Self {
        let labels = [("model", model.to_owned()), ("tenant", tenant.to_owned())];
        Self {
            requests: counter!("standfast_requests_total", &labels),
            prompt_tokens: counter!("standfast_prompt_tokens_total", &labels),
            completion_tokens: counter!("standfast_completion_tokens_total", &labels),
            queue_wait: histogram!("standfast_queue_wait_seconds", &labels[..1]),
            delay: histogram!("standfast_time_to_first_token_seconds", &labels[..1]),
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

/// Prometheus text, with the keeper's and the executors' figures read afresh.
pub fn render(gateway: &Gateway) -> String {
    let status = gateway.status.load();
    counter!("standfast_recoveries_total").absolute(status.recoveries_total);
    let posts = status.models.iter().map(|model| (Role::Executor, Some(&model.id))).chain([(Role::Gateway, None)]);
    for (role, model) in posts {
        let labels = [("role", role.to_string()), ("model", model.cloned().unwrap_or_default())];
        let backoff = status.backoffs.iter().find(|backoff| backoff.role == role && backoff.model.as_ref() == model);
        gauge!("standfast_backoff_seconds", &labels).set(backoff.map_or(0.0, |backoff| backoff.delay_ms as f64 / 1e3));
    }
    for model in &status.models {
        let labels = [("model", model.id.clone())];
        gauge!("standfast_model_ready", &labels).set(u8::from(model.ready));
        counter!("standfast_model_loads_total", &labels).absolute(model.loads.into());
    }
    for model in gateway.models.load().iter() {
        let (labels, journal) = ([("model", model.id.clone())], model.desk.journal());
        let counters = journal.counters();
        counter!("standfast_steps_total", &labels).absolute(counters.steps.load(Relaxed));
        counter!("standfast_step_tokens_total", &labels).absolute(counters.rows.load(Relaxed));
        counter!("standfast_preemptions_total", &labels).absolute(counters.preemptions.load(Relaxed));
        let bookkeeping_ns = counters.bookkeeping_ns.load(Relaxed);
        counter!("standfast_bookkeeping_microseconds_total", &labels).absolute(bookkeeping_ns / 1000);
        gauge!("standfast_requests_running", &labels).set(counters.running.load(Relaxed) as f64);
        gauge!("standfast_requests_waiting", &labels).set(counters.waiting.load(Relaxed) as f64);
        gauge!("standfast_kv_pages_used", &labels).set(counters.pages_held.load(Relaxed) as f64);
        gauge!("standfast_kv_pages", &labels).set(journal.geometry().pages as f64);
    }
    gateway.metrics.render()
}
