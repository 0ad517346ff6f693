//! `/v1/files`, and what it shares with `/v1/batches`.

mod download;
mod upload;

use std::ops::RangeInclusive;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

pub use self::upload::Uploads;
use crate::api::call::Call;
use crate::api::{ApiState, Exchange, body, require_method};
use crate::error::ApiError;
use crate::files::StoredFile;
use crate::tenants::Caller;
use crate::transport::Response;

pub const PATH: &str = "/v1/files";
const LIFETIMES_S: RangeInclusive<i64> = 3600..=StoredFile::LIFETIME_S_MAX;

pub fn route(call: Call) -> BoxFuture<'static, Result<Response, ApiError>> {
    async move {
        let (path, id) = (call.request.uri().path().to_owned(), call.id().to_owned());
        let (state, owner) = (Arc::clone(&call.state), call.caller.owner());
        let file = match Vec::from_iter(path.split('/').skip(2))[..] {
            ["files"] if require_method(&call.request, "POST").is_ok() => upload::receive(call).await?,
            ["files"] => {
                require_method(&call.request, "GET").map_err(|_| ApiError::WrongMethod("GET, POST"))?;
                return list(call).await;
            }
            ["files", _] if require_method(&call.request, "DELETE").is_ok() => {
                let receipt = state.files.partial(&format!("{}.deleted", request_name(&state, &call.exchange)));
                let deleted = body::json(&json!({"id": id, "object": "file", "deleted": true}));
                return state
                    .files
                    .in_folder(&owner, move |folder| folder.delete_file(&id, &receipt))
                    .await
                    .map(|()| deleted);
            }
            ["files", _] => {
                require_method(&call.request, "GET").map_err(|_| ApiError::WrongMethod("GET, DELETE"))?;
                state.files.in_folder(&owner, move |folder| folder.get(&id)).await?
            }
            ["files", _, "content"] => {
                require_method(&call.request, "GET")?;
                let (file, content) = state.files.in_folder(&owner, move |folder| folder.open_file(&id)).await?;
                return Ok(download::respond(call, content, file.bytes as usize));
            }
            _ => return Err(ApiError::UnknownRoute),
        };
        Ok(body::json(&describe(&file)))
    }
    .boxed()
}

async fn list(call: Call) -> Result<Response, ApiError> {
    let is_ascending = match call.query("order").as_deref() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(_) => return Err(ApiError::invalid("order", "must be asc or desc")),
    };
    let (purpose, respond) = (call.query("purpose"), page(&call, 10_000, 10_000, is_ascending, describe)?);
    let is_wanted = move |file: &StoredFile| purpose.as_ref().is_none_or(|purpose| *purpose == file.purpose);
    let (state, owner) = (Arc::clone(&call.state), call.caller.owner());
    state
        .files
        .in_folder(&owner, move |folder| Ok(respond(folder.list()?.into_iter().filter(is_wanted).collect())?))
        .await
}

fn describe(file: &StoredFile) -> Value {
    json!({
        "id": file.id, "object": "file", "bytes": file.bytes, "created_at": file.created.as_second(),
        "expires_at": file.expires_unix_s(), "filename": file.filename, "purpose": file.purpose, "status": "processed",
    })
}

/// Reads `limit` and `after`, and returns what makes that page of some records, of which the oldest comes first.
pub fn page<R: 'static>(
    call: &Call,
    limit_default: usize,
    limit_max: usize,
    is_ascending: bool,
    describe: fn(&R) -> Value,
) -> Result<impl FnOnce(Vec<R>) -> Result<Response, ApiError> + Send + use<R>, ApiError> {
    let limit = call.query("limit").map_or(Some(limit_default), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=limit_max).contains(limit));
    let limit = limit.ok_or_else(|| ApiError::invalid("limit", format!("must be from 1 to {limit_max}")))?;
    let after = call.query("after");
    Ok(move |mut records: Vec<R>| {
        if !is_ascending {
            records.reverse();
        }
        let mut rest = records.iter().map(describe);
        if after.is_some_and(|after| !rest.any(|entry| entry["id"] == after)) {
            return Err(ApiError::invalid("after", "is not in this list"));
        }
        let data = Vec::from_iter(rest.by_ref().take(limit));
        let [first_id, last_id] =
            [data.first(), data.last()].map(|entry| entry.map_or(json!(""), |entry| entry["id"].clone()));
        let has_more = rest.next().is_some();
        Ok(body::json(
            &json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}),
        ))
    })
}

/// How long a file is kept, from the two parts of the field `param`.
pub fn lifetime_s(param: &str, anchor: Option<&str>, seconds: Option<i64>) -> Result<i64, ApiError> {
    let (least, most) = (LIFETIMES_S.start(), LIFETIMES_S.end());
    match seconds.unwrap_or(*most) {
        _ if anchor.is_some_and(|anchor| anchor != "created_at") => {
            Err(ApiError::invalid(format!("{param}.anchor"), "must be created_at"))
        }
        seconds if LIFETIMES_S.contains(&seconds) => Ok(seconds),
        _ => Err(ApiError::invalid(format!("{param}.seconds"), format!("must be from {least} to {most}"))),
    }
}

pub fn require_storing(state: &ApiState, caller: &Caller) -> Result<(), ApiError> {
    let error = ApiError::Forbidden("storing is turned off for this tenant, and files and batches need it");
    caller.may_store(&state.control.limits()).then_some(()).ok_or(error)
}

/// No other request has it, and it is the same if the next gateway has to run this one again.
pub fn request_name(state: &ApiState, exchange: &Exchange) -> String {
    let [connection, request] = exchange.serial();
    format!("{:x}-{connection}-{request}", state.control.settings.load().server_id)
}
