//! One gateway's work on one batch, from its last commit to its end.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::input::{Line, Scanner};
use super::line::{self, Admitted, Labelled, LineReader};
use super::results::{Label, Results};
use crate::api::ApiState;
use crate::engine::low_priority_slots;
use crate::error::ApiError;
use crate::files::{Batch, Ending};
use crate::tenants::Caller;
use crate::transport::Response;

const SCAN_BYTES: usize = 256 << 10;
/// How often a batch that waits looks at its tenant, its limits and the clock again.
const PAUSE: Duration = Duration::from_millis(250);
/// The most lines that are read between two commits.
const ROUND_LINES: usize = 512;
/// A gateway that ends sooner after taking up a batch, and before any result, may have died of one of its lines.
const SHORT_RUN: Duration = Duration::from_secs(5);
/// After so many of those in a row the lines run one at a time, and after so many the first of them fails.
const SHORT_RUNS_TOGETHER: u32 = 2;
const SHORT_RUNS_MAX: u32 = 8;

struct Run<'a> {
    state: &'a Arc<ApiState>,
    batch: &'a Batch,
    cancelled: &'a CancellationToken,
    reader: LineReader,
    lines: Vec<Line>,
    results: Results,
    /// The open lines that are in no journal.
    retries: BTreeSet<usize>,
    answering: JoinSet<(Label, Admitted, Option<Response>)>,
    /// How many lines may be under way. It follows from the model of the last one.
    width: usize,
    /// No line runs beside another until the next result.
    is_suspect: bool,
}

/// Only those fields of `batch` are used that never change. After an error it can be called again.
pub async fn run(state: &Arc<ApiState>, batch: &Batch, cancelled: &CancellationToken) -> Result<(), ApiError> {
    let (files, owner, id) = (&state.files, &batch.owner, batch.id.clone());
    let turns = state.batches.turns.of(&owner.tenant);
    let mut turn = std::pin::pin!(turns.acquire());
    let (_turn, early_ending) = loop {
        tokio::select! {
            biased;
            turn = &mut turn => break (Some(turn), None),
            () = sleep(PAUSE) => {}
        }
        if let Some(ending) = stop(batch, cancelled) {
            break (None, Some(ending));
        }
    };
    let opened = files.in_folder(owner, move |folder| {
        let saved: Batch = folder.get(&id)?;
        Ok(if saved.end.is_some() { None } else { Some((folder.open_batch(&id)?, saved)) })
    });
    let Some(((input, result_files), saved)) = opened.await? else { return Ok(()) };
    state.tenants.billing.restore(saved.progress.bills.clone()).await?;
    let reader = LineReader {
        state: Arc::clone(state),
        input: Arc::new(input),
        endpoint: batch.endpoint.clone(),
        // No tenant's name has a line break.
        resources: state.tenants.resources.of(&format!("{}\nbatches", owner.tenant)),
        line_size_max: state.control.limits().max_body_size,
    };
    let lines = match early_ending.filter(|_| saved.progress.started.is_none()) {
        Some(ending) => Err(ending),
        None => scan(&reader).await?,
    };
    let ending = match lines {
        Err(ending) => ending,
        Ok(lines) => {
            let _running = state.batches.running.hold(1);
            let (retries, answering) = (saved.progress.open.clone(), JoinSet::new());
            let results = Results::new(state, saved, result_files);
            let run = Run {
                state,
                batch,
                cancelled,
                reader,
                lines,
                results,
                retries,
                answering,
                width: 1,
                is_suspect: false,
            };
            run.until_end().await?
        }
    };
    let id = batch.id.clone();
    files.in_folder(owner, move |folder| folder.end_batch(&id, ending)).await
}

fn stop(batch: &Batch, cancelled: &CancellationToken) -> Option<Ending> {
    let has_expired = Timestamp::now().as_second() >= batch.expires_unix_s();
    cancelled.is_cancelled().then_some(Ending::Cancelled).or(has_expired.then_some(Ending::Expired))
}

/// The outer error is the disk's.
async fn scan(reader: &LineReader) -> Result<Result<Vec<Line>, Ending>, ApiError> {
    let (mut scanner, mut position) = (Scanner::new(reader.line_size_max.0), 0);
    loop {
        let input = Arc::clone(&reader.input);
        reader.resources.pacer.ready_for_blocking().await;
        let scan_piece = move || {
            let (started, mut piece) = (Instant::now(), vec![0; SCAN_BYTES]);
            let length = input.read_at(&mut piece, position)?;
            Ok((scanner.push(&piece[..length]).map(|()| scanner), length, started.elapsed()))
        };
        let (scanned, length, time) = reader.state.files.run(scan_piece).await?;
        reader.resources.pacer.charge_blocking(time);
        match scanned {
            Ok(more) if length > 0 => (scanner, position) = (more, position + length as u64),
            last => return Ok(last.and_then(Scanner::finish)),
        }
    }
}

impl Run<'_> {
    async fn until_end(mut self) -> Result<Ending, ApiError> {
        self.begin().await?;
        let began = Instant::now();
        let mut replies: Vec<(Label, Admitted, Response)> = Vec::new();
        let ending = loop {
            let caller = match self.caller() {
                Ok(caller) => caller,
                Err(ending) => break ending,
            };
            let before = (self.results.progress.result_lines, self.results.progress.short_runs);
            if began.elapsed() >= SHORT_RUN {
                self.results.progress.short_runs = 0;
            }
            // New lines start before the results are written, so that the model does not wait for the disk.
            let has_more = match &caller {
                Some(caller) => self.admit_lines(caller).await?,
                None => false,
            };
            for (label, line, response) in replies {
                if self.results.is_full() {
                    // It gets no bill, and is run again if the commit finds room.
                    self.retries.insert(label.index);
                } else {
                    self.results.add_reply(label, line, response).await?;
                }
            }
            let has_results = self.results.progress.result_lines != before.0;
            if has_results || self.results.progress.short_runs != before.1 {
                self.results.commit().await?;
            }
            self.is_suspect &= !has_results;
            if self.results.progress.result_lines.iter().sum::<usize>() == self.lines.len() {
                return Ok(Ending::Completed);
            }
            replies = self.collect(has_more || has_results).await?;
        };
        drop(replies);
        self.give_up(&ending).await.map(|()| ending)
    }

    async fn begin(&mut self) -> Result<(), ApiError> {
        let progress = &mut self.results.progress;
        let short_runs = progress.short_runs;
        progress.started.get_or_insert_with(Timestamp::now);
        (progress.total, progress.short_runs) = (self.lines.len(), short_runs + 1);
        self.is_suspect = short_runs >= SHORT_RUNS_TOGETHER;
        if short_runs >= SHORT_RUNS_MAX
            && let Some(index) = self.take_line()
        {
            tracing::error!(self.batch.id, "a batch's line keeps crashing gateways, and is given up");
            let label = self.read(index).await?.0;
            self.results.add_error(label, ApiError::Failed).await?;
        }
        self.results.commit().await
    }

    /// `None` while the batch must wait, as for a suspended tenant.
    fn caller(&self) -> Result<Option<Caller>, Ending> {
        stop(self.batch, self.cancelled).map_or(Ok(()), Err)?;
        let limits = self.state.control.limits();
        match self.state.tenants.auth.caller_again(&self.batch.owner, &self.batch.key_id) {
            // Until start-up is over, a model may seem not to exist.
            _ if !self.state.engine.models.status().started => Ok(None),
            Err(error) if line::is_temporary(&error) => Ok(None),
            Err(_) => Err(Ending::failed("invalid_api_key", "the key that made this batch is no longer valid")),
            Ok(caller) if !caller.may_store(&limits) => {
                Err(Ending::failed("storing_off", "storing has been turned off"))
            }
            Ok(_) if self.results.is_full() => {
                Err(Ending::failed("storage_full", format!("this tenant's files may take {}", limits.max_file_storage)))
            }
            Ok(caller) => Ok(Some(caller)),
        }
    }

    /// Returns whether further lines could start at once.
    async fn admit_lines(&mut self, caller: &Caller) -> Result<bool, ApiError> {
        for _ in 0..ROUND_LINES {
            let has_room = self.answering.len() < if self.is_suspect { 1 } else { self.width }
                && !self.results.is_full()
                && self.state.tenants.billing.has_spare_room(&caller.tenant);
            let Some(index) = has_room.then(|| self.take_line()).flatten() else { return Ok(false) };
            let admitted = match self.read(index).await? {
                (label, Ok(body)) => (label, self.reader.admit(caller, body).await),
                (label, Err(error)) => (label, Err(error)),
            };
            match admitted {
                (label, Ok(line)) => self.start(label, line),
                (_, Err(error)) if line::is_temporary(&error) => {
                    self.retries.insert(index);
                    return Ok(false);
                }
                (label, Err(error)) => self.results.add_error(label, error).await?,
            }
        }
        Ok(true)
    }

    fn start(&mut self, label: Label, line: Admitted) {
        let (state, batch_limits) = (Arc::clone(self.state), line.request.model.batch);
        let slots = low_priority_slots(state.control.limits().requests_max(batch_limits));
        self.width = batch_limits.running().min(slots / state.batches.running.get()).max(1);
        self.answering.spawn(async move {
            let response = line.answer(&state).await;
            (label, line, response)
        });
    }

    /// Returns the replies that are ready, and notes the lines that must be run again. Unless it `is_busy`, it waits a
    /// while for the first.
    async fn collect(&mut self, is_busy: bool) -> Result<Vec<(Label, Admitted, Response)>, ApiError> {
        let first = tokio::select! {
            biased;
            () = std::future::ready(()), if is_busy => None,
            Some(answer) = self.answering.join_next() => Some(answer),
            () = self.cancelled.cancelled() => None,
            () = sleep(PAUSE) => None,
        };
        let (mut replies, retries) = (Vec::new(), self.retries.len());
        for answer in first.into_iter().chain(std::iter::from_fn(|| self.answering.try_join_next())) {
            match answer.map_err(|_| ApiError::Failed)? {
                (label, line, Some(response)) => replies.push((label, line, response)),
                (label, _, None) => _ = self.retries.insert(label.index),
            }
        }
        if self.retries.len() > retries {
            sleep(PAUSE).await;
        }
        Ok(replies)
    }

    /// Lists the lines that have no result in the error file, unless the batch has failed.
    async fn give_up(&mut self, ending: &Ending) -> Result<(), ApiError> {
        self.answering.shutdown().await;
        let (code, message) = match ending {
            Ending::Cancelled => ("batch_cancelled", "the batch was cancelled before this line was answered"),
            Ending::Expired => ("batch_expired", "the batch expired before this line was answered"),
            Ending::Completed | Ending::Failed { .. } => return Ok(()),
        };
        self.retries.clone_from(&self.results.progress.open);
        while let Some(index) = self.take_line() {
            let label = self.read(index).await?.0;
            self.results.add_unanswered(label, code, message).await?;
        }
        self.results.commit().await
    }

    fn take_line(&mut self) -> Option<usize> {
        let progress = &mut self.results.progress;
        self.retries.pop_first().or_else(|| {
            let index = Some(progress.next).filter(|&next| next < self.lines.len())?;
            progress.next += 1;
            progress.open.insert(index);
            Some(index)
        })
    }

    async fn read(&mut self, index: usize) -> Result<(Label, Result<Vec<u8>, ApiError>), ApiError> {
        let line = &self.lines[index];
        let Labelled { custom_id, outcome } = self.reader.read(line).await?;
        Ok((Label { index, number: line.number, custom_id }, outcome))
    }
}
