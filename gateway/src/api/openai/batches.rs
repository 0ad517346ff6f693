//! `/v1/batches`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use serde_json::{Value, json};
use standfast_store::Owner;

use super::files::{lifetime_s, page, request_name, require_storing};
use crate::api::batches::{self, ENDPOINTS};
use crate::api::call::{Call, Post};
use crate::api::fields::Fields;
use crate::api::{ApiState, body, require_method};
use crate::error::ApiError;
use crate::files::{BATCH_PREFIX, Batch, Ending, Folder, Progress, StoredFile, make_id};
use crate::tenants::Caller;
use crate::transport::Response;

pub const PATH: &str = "/v1/batches";
const WINDOW: &str = "24h";
const METADATA_MAX: ByteSize = ByteSize::kib(16);

pub fn route(call: Call) -> BoxFuture<'static, Result<Response, ApiError>> {
    async move {
        let (path, id) = (call.request.uri().path().to_owned(), call.id().to_owned());
        let (state, owner) = (Arc::clone(&call.state), call.caller.owner());
        let batch = match Vec::from_iter(path.split('/').skip(2))[..] {
            ["batches"] if require_method(&call.request, "POST").is_ok() => create(call).await?,
            ["batches"] => {
                require_method(&call.request, "GET").map_err(|_| ApiError::WrongMethod("GET, POST"))?;
                let newest_first = page(&call, 20, 100, false, describe)?;
                return state.files.in_folder(&owner, move |folder| Ok(newest_first(folder.list()?)?)).await;
            }
            ["batches", _] => {
                require_method(&call.request, "GET")?;
                state.files.in_folder(&owner, move |folder| folder.get(&id)).await?
            }
            ["batches", _, "cancel"] => {
                require_method(&call.request, "POST")?;
                call.read_body().await?;
                save(state, owner, move |folder| cancel(folder, &id)).await?
            }
            _ => return Err(ApiError::UnknownRoute),
        };
        Ok(body::json(&describe(&batch)))
    }
    .boxed()
}

async fn create(call: Call) -> Result<Batch, ApiError> {
    let Post { state, caller, resources, exchange, body, arriving: _arriving } = call.read_body().await?;
    let (id, owner, limits) =
        (make_id(BATCH_PREFIX, &request_name(&state, &exchange)), caller.owner(), state.control.limits());
    require_storing(&state, &caller)?;
    let batch = state.process_body(&resources, &exchange, body, move |body| parse(body, id, &caller)).await?;
    let add = move |folder: &Folder| {
        // An earlier gateway may have come this far.
        if let Some(added) = folder.find(&batch.id)? {
            return Ok(added);
        } else if folder.get::<StoredFile>(&batch.input_file_id)?.purpose != "batch" {
            anyhow::bail!(ApiError::invalid("input_file_id", "must name a file with the purpose `batch`"));
        }
        folder.check_room(0, &limits)?;
        folder.add_batch(&batch).map(|()| batch)
    };
    save(state, owner, add).await
}

fn parse(body: &[u8], id: String, caller: &Caller) -> Result<Batch, ApiError> {
    let (fields, paths) = (Fields::of_body(body)?, ENDPOINTS.map(|(path, _)| path));
    let endpoint: String = fields.require("endpoint")?;
    if !paths.contains(&&*endpoint) {
        return Err(fields.invalid("endpoint", format!("must be one of {}", paths.join(", "))));
    } else if fields.require::<String>("completion_window")? != WINDOW {
        return Err(fields.invalid("completion_window", format!("must be {WINDOW}")));
    }
    fields.limit_size("metadata", METADATA_MAX)?;
    let (anchor, seconds) = match fields.object("output_expires_after")? {
        Some(expiry) => (expiry.get::<String>("anchor")?, Some(expiry.require("seconds")?)),
        None => (None, None),
    };
    Ok(Batch {
        id,
        owner: caller.owner(),
        key_id: caller.key_id.clone(),
        endpoint,
        input_file_id: fields.require("input_file_id")?,
        metadata: fields.get::<BTreeMap<_, _>>("metadata")?,
        output_lifetime_s: lifetime_s("output_expires_after", anchor.as_deref(), seconds)?,
        created: Timestamp::now(),
        cancelling: None,
        end: None,
        progress: Progress::default(),
    })
}

fn cancel(folder: &Folder, id: &str) -> anyhow::Result<Batch> {
    match folder.get::<Batch>(id)? {
        batch if batch.cancelling.is_some() => Ok(batch),
        batch if batch.end.is_some() => {
            Err(ApiError::Conflict(format!("the batch is already {}", status(&batch))).into())
        }
        _ => folder.update_batch(id, |batch| batch.cancelling = Some(Timestamp::now())),
    }
}

/// It has a task of its own, so that the change takes effect even if the client hangs up.
async fn save(
    state: Arc<ApiState>,
    owner: Owner,
    change: impl FnOnce(&Folder) -> anyhow::Result<Batch> + Send + 'static,
) -> Result<Batch, ApiError> {
    let saved =
        async move { state.files.in_folder(&owner, change).await.inspect(|batch| batches::follow(&state, batch)) };
    tokio::spawn(saved).await.unwrap_or(Err(ApiError::Failed))
}

fn status(batch: &Batch) -> &'static str {
    match &batch.end {
        Some((_, Ending::Completed)) => "completed",
        Some((_, Ending::Cancelled)) => "cancelled",
        Some((_, Ending::Expired)) => "expired",
        Some((_, Ending::Failed { .. })) => "failed",
        None if batch.cancelling.is_some() => "cancelling",
        None if batch.progress.started.is_some() => "in_progress",
        None => "validating",
    }
}

/// A field that has no value is left out, as the specification has it.
fn describe(batch: &Batch) -> Value {
    let ([completed, failed], unix_s) = (batch.progress.result_lines, |time: Timestamp| time.as_second());
    let mut described = json!({
        "id": batch.id, "object": "batch", "endpoint": batch.endpoint, "input_file_id": batch.input_file_id,
        "completion_window": WINDOW, "status": status(batch), "output_file_id": batch.result_file_id(0),
        "error_file_id": batch.result_file_id(1), "created_at": unix_s(batch.created),
        "in_progress_at": batch.progress.started.map(unix_s), "expires_at": batch.expires_unix_s(),
        "cancelling_at": batch.cancelling.map(unix_s), "metadata": batch.metadata,
        "request_counts": {"total": batch.progress.total, "completed": completed, "failed": failed},
    });
    if let Some((time, ending)) = &batch.end {
        described[format!("{}_at", status(batch))] = unix_s(*time).into();
        if let Ending::Failed { code, message } = ending {
            let error = json!({"code": code, "message": message, "param": null, "line": null});
            described["errors"] = json!({"object": "list", "data": [error]});
        }
    }
    described.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    described
}
