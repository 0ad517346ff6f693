//! Runs background responses.
//!
//! The store has each one's body and identity, and the name of the server that is to run it. A gateway that takes over
//! joins the slots that are still running. After a restart, or on another server, the response is made again from its
//! start, with the same events and the same bill.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use standfast_store::{NewResponse, Owner, Part};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::stored_json::with_fields;
use super::writer::{ResponseWriter, describe_error};
use super::{conversation, parser, routes};
use crate::api::body::RequestBody;
use crate::api::call::Post;
use crate::api::fields::Fields;
use crate::api::prepare::{self, Parser};
use crate::api::sse::{self, EventWriter, Events};
use crate::api::{ApiState, Exchange};
use crate::engine::{AdmittedRequest, Conditions, Generation, Identity, ModelInstance};
use crate::error::{ApiError, Limit};
use crate::tenants::{Caller, TimeSlices};

/// Between two looks at the store, and between two attempts at a response that has to wait.
const PAUSE: Duration = Duration::from_secs(1);

/// A response's owner and id.
pub type ResponseKey = (Owner, String);

/// The responses that this gateway runs.
#[derive(Default)]
pub struct Background {
    running: Mutex<HashMap<ResponseKey, Running>>,
    pub started: Notify,
}

struct Running {
    /// All but the last, which is made from the stored response.
    events: watch::Receiver<Vec<String>>,
    stop: CancellationToken,
}

#[derive(Serialize, Deserialize)]
struct Job {
    key_id: String,
    identity: Identity,
    conditions: Conditions,
    body: String,
}

/// A response that is in a journal.
struct Run {
    request: AdmittedRequest,
    writer: ResponseWriter,
}

struct Runner {
    state: Arc<ApiState>,
    key: ResponseKey,
    events: watch::Sender<Vec<String>>,
}

/// Admits a new response and stores it. Returns the headers that say what is left of the tenant's limits.
pub async fn start(post: Post, identity: Identity) -> Result<Vec<(String, String)>, ApiError> {
    let Post { state, caller, exchange, body, arriving: _arriving, .. } = post;
    let text =
        String::from_utf8(body.bytes.clone()).map_err(|_| ApiError::Malformed("the body is not UTF-8".into()))?;
    let (run, conditions, input) = admit(&state, &caller, &exchange, body, identity, None).await?;
    let (owner, info, model) = (caller.owner(), Arc::clone(&run.request.info), run.request.model.id.clone());
    let (id, response, bytes_max) =
        (info.id.clone(), run.writer.queued_json(), state.control.limits().max_stored_size.0);
    let job = Job { key_id: caller.key_id.clone(), identity, conditions, body: text };
    let added = state.engine.replies.run(&owner, move |store, owner, expiry| {
        let job = serde_json::to_string(&job)?;
        let new = NewResponse { id: &id, model: &model, response: &response, input: input.get(), job: Some(&job) };
        store.add_response(owner, &new, bytes_max, expiry)
    });
    let full = ApiError::Overloaded("this tenant's background responses are larger than all that it may store");
    added
        .await
        .and_then(|is_added| is_added.then_some(()).ok_or(full))
        .inspect_err(|_| run.request.mark_undelivered())?;
    spawn(&state, (owner, info.id.clone()), Some(run));
    Ok(info.headers.clone())
}

/// Keeps the running responses in step with the store, and deletes what has expired there.
pub async fn supervise(state: Arc<ApiState>) {
    let (replies, background) = (&state.engine.replies, &state.background);
    let retention_ms = state.control.limits().retention.as_millis().try_into().unwrap_or(i64::MAX);
    let mut swept_ms = jiff::Timestamp::now().as_millisecond().saturating_sub(retention_ms);
    loop {
        // One that starts during the query may be missing from its answer.
        let before = Vec::from_iter(background.running().keys().cloned());
        if let Ok(jobs) = replies.own_jobs().await {
            before.iter().filter(|key| !jobs.contains(key)).for_each(|key| background.stop(key));
            jobs.into_iter().for_each(|key| spawn(&state, key, None));
        }
        swept_ms = replies.sweep(swept_ms).await.unwrap_or(swept_ms);
        sleep(PAUSE).await;
    }
}

/// Ends a response that is running on any server, without its last tokens.
pub async fn end_early(
    state: &ApiState,
    key: &ResponseKey,
    status: &str,
    error: Option<&ApiError>,
) -> Result<(), ApiError> {
    let events = state.background.events(key).map(|events| events.borrow().concat()).unwrap_or_default();
    let [status, error] =
        [status.into(), error.map(describe_error).into()].map(|value: serde_json::Value| value.to_string());
    let (id, bytes_max) = (key.1.clone(), state.control.limits().max_stored_size.0);
    let ended = state.engine.replies.run(&key.0, move |store, owner, expiry| {
        let Some(stored) = store.response(owner, &id, Part::None, expiry.now_ms)? else { return Ok(()) };
        let response = with_fields(stored.response.as_bytes(), &[("status", &status), ("error", &error)])?;
        store.end_response(owner, &id, [&response, &events], bytes_max)
    });
    ended.await
}

impl Background {
    pub fn events(&self, key: &ResponseKey) -> Option<watch::Receiver<Vec<String>>> {
        self.running().get(key).map(|running| running.events.clone())
    }

    /// Call it once the store no longer lists the response as running.
    pub fn stop(&self, key: &ResponseKey) {
        if let Some(running) = self.running().get(key) {
            running.stop.cancel();
        }
    }

    fn running(&self) -> MutexGuard<'_, HashMap<ResponseKey, Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It does nothing for a response that is running here.
fn spawn(state: &Arc<ApiState>, key: ResponseKey, run: Option<Run>) {
    let mut running = state.background.running();
    if running.contains_key(&key) {
        return;
    }
    let (runner, stop) =
        (Runner { state: Arc::clone(state), key, events: watch::Sender::default() }, CancellationToken::new());
    running.insert(runner.key.clone(), Running { events: runner.events.subscribe(), stop: stop.clone() });
    state.background.started.notify_waiters();
    tokio::spawn(async move {
        stop.run_until_cancelled(runner.run(run)).await;
        runner.state.background.running().remove(&runner.key);
    });
}

/// Also returns the conversation.
async fn admit(
    state: &ApiState,
    caller: &Caller,
    exchange: &Exchange,
    body: RequestBody,
    identity: Identity,
    earlier: Option<Conditions>,
) -> Result<(Run, Conditions, Box<RawValue>), ApiError> {
    let parse = |fields: &Fields<'_>, model: &ModelInstance| {
        let (mut request, echoed) = parser::parse_resolved(fields, model)?;
        // Its events can be had at any time, so it is billed as a stream.
        request.options.stream = true;
        Ok((request, (echoed, conversation::items(fields))))
    };
    let (resources, _preparing) = (state.tenants.resources.of(&caller.tenant.name), state.engine.preparing.begin());
    let parser = Parser { parse, is_embedding: false, identity: Some(identity) };
    let (mut prepared, (echoed, input)) = prepare::prepare(state, caller, &resources, exchange, body, parser).await?;
    let conditions = state.engine.fix_conditions(&mut prepared, &[], earlier)?;
    let request = state.engine.submit(&caller.tenant, &resources.pacer, prepared).await?;
    let mut writer = ResponseWriter::new(echoed, Arc::clone(&request.info), Arc::clone(&request.model));
    writer.is_stored = true;
    Ok((Run { request, writer }, conditions, input))
}

impl Runner {
    async fn run(&self, mut run: Option<Run>) {
        let outcome = loop {
            match AssertUnwindSafe(self.attempt(run.take())).catch_unwind().await.unwrap_or(Err(ApiError::Failed)) {
                Err(error) if is_temporary(&error) => sleep(PAUSE).await,
                outcome => break outcome,
            }
        };
        while self.store_end(&outcome).await.is_err() {
            sleep(PAUSE).await;
        }
    }

    /// Returns the whole response once it is billed.
    async fn attempt(&self, run: Option<Run>) -> Result<String, ApiError> {
        let Run { request, mut writer } = match run {
            Some(run) => run,
            None => self.admit_again().await?,
        };
        let mut generation = Generation::new(Arc::clone(&self.state.engine), &request);
        let mut slices = TimeSlices::new(Arc::clone(&self.state.tenants.resources.of(&self.key.0.tenant).pacer));
        let mut count = 0;
        self.publish(&mut count, |events| writer.open(events));
        generation.tracker.start().await?;
        self.mark_in_progress(writer.json(None));
        while !generation.is_over() {
            slices.pause_if_due(false).await;
            let output = slices.input(generation.next()).await?;
            self.publish(&mut count, |events| writer.take(output, events));
        }
        request.bill().await;
        Ok(writer.json(Some(generation.usage())))
    }

    async fn admit_again(&self) -> Result<Run, ApiError> {
        let (state, (owner, id)) = (&self.state, &self.key);
        if state.control.draining.is_cancelled() || !state.engine.models.status().started {
            return Err(ApiError::Starting);
        }
        // Without a job it has ended, and nothing more is stored for it.
        let job = routes::find(state, owner, id, Part::Job).await?.part.ok_or(ApiError::Failed)?;
        let Job { key_id, identity, conditions, body } = serde_json::from_str(&job).map_err(|_| ApiError::Failed)?;
        let (caller, body) = (state.tenants.auth.caller_again(owner, &key_id)?, RequestBody::of(body.into()));
        Ok(admit(state, &caller, &Exchange::detached(), body, identity, Some(conditions)).await?.0)
    }

    /// `count` is the number of this attempt's events. An earlier attempt may have published more.
    fn publish(&self, count: &mut usize, write: impl FnOnce(&mut Events)) {
        let mut new = Events::muted_if(false);
        write(&mut new);
        for event in sse::split(&new.text) {
            *count += 1;
            if *count > self.events.borrow().len() {
                self.events.send_modify(|events| events.push(event.into()));
            }
        }
    }

    /// No event waits for it, and it has no effect once the response has ended.
    fn mark_in_progress(&self, response: String) {
        let (replies, (owner, id)) = (Arc::clone(&self.state.engine.replies), self.key.clone());
        tokio::spawn(async move {
            replies.run(&owner, move |store, owner, _| store.update_response(owner, &id, &response)).await
        });
    }

    async fn store_end(&self, outcome: &Result<String, ApiError>) -> Result<(), ApiError> {
        let response = match outcome {
            Ok(response) => response.clone(),
            Err(error) => return end_early(&self.state, &self.key, "failed", Some(error)).await,
        };
        let (id, events) = (self.key.1.clone(), self.events.borrow().concat());
        let (replies, bytes_max) = (&self.state.engine.replies, self.state.control.limits().max_stored_size.0);
        replies
            .run(&self.key.0, move |store, owner, _| store.end_response(owner, &id, [&response, &events], bytes_max))
            .await
    }
}

/// Such an error ends only an attempt. The response's expiry bounds their number.
fn is_temporary(error: &ApiError) -> bool {
    match error {
        ApiError::Limited { limit: Limit::Budget(_), wait, .. } => *wait <= PAUSE,
        ApiError::Limited { limit, .. } => !matches!(limit, Limit::TokensAtOnce(..)),
        ApiError::Overloaded(_) | ApiError::QueueTimeout(_) | ApiError::Store(_) => true,
        ApiError::Starting | ApiError::ShuttingDown => true,
        _ => false,
    }
}
