//! Writes the results of a batch's lines, commits them, and then bills them.

use std::fs::File;
use std::sync::Arc;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use standfast_store::Owner;

use super::line::Admitted;
use crate::api::ApiState;
use crate::api::openai::DIALECT;
use crate::error::ApiError;
use crate::files::{Appender, Batch, Progress, make_id};
use crate::transport::Response;

const OUTPUT: usize = 0;
const ERRORS: usize = 1;

pub struct Results {
    state: Arc<ApiState>,
    owner: Owner,
    batch_id: String,
    /// With the results that are not committed yet.
    pub progress: Progress,
    files: [Appender; 2],
    /// The lines that the next commit makes due for their bills.
    answered: Vec<Admitted>,
    /// The bytes that the tenant could still add at the last commit.
    room: u64,
}

/// Which line a result is for.
pub struct Label {
    pub index: usize,
    pub number: u64,
    pub custom_id: Option<String>,
}

impl Results {
    pub fn new(state: &Arc<ApiState>, Batch { id, owner, progress, .. }: Batch, [output, errors]: [File; 2]) -> Self {
        let files = [
            Appender::new(output, progress.result_bytes[OUTPUT]),
            Appender::new(errors, progress.result_bytes[ERRORS]),
        ];
        Self { state: Arc::clone(state), owner, batch_id: id, progress, files, answered: Vec::new(), room: u64::MAX }
    }

    /// Whether the tenant's files have reached their bound, with the results that are not committed yet.
    pub fn is_full(&self) -> bool {
        let added = |kind: usize| self.files[kind].end() - self.progress.result_bytes[kind];
        added(OUTPUT) + added(ERRORS) >= self.room
    }

    pub async fn add_reply(&mut self, label: Label, line: Admitted, response: Response) -> Result<(), ApiError> {
        if !response.status().is_success() {
            return self.add_refusal(label, response).await;
        }
        let (id, custom_id, request_id) = (json!(self.id(&label)), json!(label.custom_id), json!(line.request.info.id));
        let opening = format!(
            r#"{{"id":{id},"custom_id":{custom_id},"response":{{"status_code":200,"request_id":{request_id},"body":"#
        );
        let (files, output, mut body) = (&self.state.files, &mut self.files[OUTPUT], response.into_body());
        let start = output.end();
        output.push(files, opening.as_bytes()).await?;
        loop {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = line.exchange.aborted() => {
                    output.rewind(start);
                    return self.add_error(label, ApiError::Failed).await;
                }
            };
            let Some(Ok(frame)) = frame else { break };
            output.push(files, &frame.into_data().unwrap_or_default()).await?;
        }
        output.push(files, b"},\"error\":null}\n").await?;
        self.count(label.index, OUTPUT);
        self.answered.push(line);
        Ok(())
    }

    pub async fn add_error(&mut self, label: Label, error: ApiError) -> Result<(), ApiError> {
        self.add_refusal(label, DIALECT.error_response(error)).await
    }

    /// For a line that was not run.
    pub async fn add_unanswered(&mut self, label: Label, code: &str, message: &str) -> Result<(), ApiError> {
        self.add_failure(label, Value::Null, json!({"code": code, "message": message})).await
    }

    /// Returns once the results so far are on the disk, and their bills too.
    pub async fn commit(&mut self) -> Result<(), ApiError> {
        for (file, bytes) in self.files.iter_mut().zip(&mut self.progress.result_bytes) {
            file.sync(&self.state.files).await?;
            *bytes = file.end();
        }
        self.progress.bills = self.answered.iter().filter_map(|line| line.request.complete_bill()).collect();
        let (id, progress, limits) = (self.batch_id.clone(), self.progress.clone(), self.state.control.limits());
        let saved = self.state.files.in_folder(&self.owner, move |folder| {
            folder.update_batch(&id, |batch| batch.progress = progress)?;
            folder.room(&limits)
        });
        self.room = saved.await?;
        let answered = std::mem::take(&mut self.answered);
        answered.iter().for_each(|line| line.request.mark_delivered());
        join_all(answered.iter().map(|line| line.request.bill())).await;
        Ok(())
    }

    async fn add_refusal(&mut self, label: Label, response: Response) -> Result<(), ApiError> {
        let status = response.status().as_u16();
        let Ok(body) = response.into_body().collect().await;
        let body: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        let error = json!({"code": body["error"]["code"], "message": body["error"]["message"]});
        self.add_failure(label, json!({"status_code": status, "request_id": "", "body": body}), error).await
    }

    async fn add_failure(&mut self, label: Label, response: Value, mut error: Value) -> Result<(), ApiError> {
        error["line"] = label.number.into();
        let result = json!({"id": self.id(&label), "custom_id": label.custom_id, "response": response, "error": error});
        self.files[ERRORS].push(&self.state.files, format!("{result}\n").as_bytes()).await?;
        self.count(label.index, ERRORS);
        Ok(())
    }

    fn id(&self, label: &Label) -> String {
        make_id("batch_req_", &format!("{} {}", self.batch_id, label.number))
    }

    fn count(&mut self, index: usize, kind: usize) {
        self.progress.open.remove(&index);
        self.progress.result_lines[kind] += 1;
        self.progress.short_runs = 0;
    }
}
