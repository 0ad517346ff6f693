//! Stored responses. Their parts are text that only the gateway understands.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Database, Expiry, OWNED, ReplyStore};
use crate::{Owner, Result};

/// What a row counts for besides its text, which also bounds the number of rows.
const ROW_BYTES: usize = 1024;

pub struct NewResponse<'a> {
    pub id: &'a str,
    pub model: &'a str,
    pub response: &'a str,
    pub input: &'a str,
    /// For one that this server is still to run.
    pub job: Option<&'a str>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct StoredResponse {
    pub response: String,
    /// Set while it runs.
    pub runner: Option<String>,
    /// What has been asked for.
    pub part: Option<String>,
}

/// A part that can be large.
#[derive(Clone, Copy)]
pub enum Part {
    None,
    Input,
    /// Only while it runs in the background.
    Job,
    /// Only after it has run in the background.
    Events,
}

#[derive(Deserialize)]
struct Running {
    id: String,
    tenant: String,
    since_ms: i64,
}

#[derive(Deserialize)]
struct Sum {
    bytes: u64,
}

impl ReplyStore {
    pub fn response(&self, owner: &Owner, id: &str, part: Part, now_ms: i64) -> Result<Option<StoredResponse>> {
        let part = match part {
            Part::None => "NULL",
            Part::Input => "input",
            Part::Job => "job",
            Part::Events => "events",
        };
        let sql = format!(
            "SELECT response, runner, {part} AS part FROM standfast.responses
             WHERE id = ?3 AND {OWNED} AND deleted_by IS NULL AND expires_ms > CAST(?4 AS bigint)"
        );
        Ok(self.owned(&sql, owner, &[Some(id), Some(&now_ms.to_string())])?.pop())
    }

    /// The owner's oldest responses make room. Returns false if that is not enough. An id that is known, even as
    /// deleted, stays as it is.
    pub fn add_response(&self, owner: &Owner, new: &NewResponse<'_>, bytes_max: u64, expiry: Expiry) -> Result<bool> {
        self.check_disk()?;
        let NewResponse { id, model, response, input, job } = *new;
        let bytes = (ROW_BYTES + response.len() + input.len() + job.map_or(0, str::len)) as u64;
        let running = if job.is_some() { self.running_bytes(owner)? } else { 0 };
        if bytes + running > bytes_max {
            return Ok(false);
        }
        let sql = format!(
            "INSERT INTO standfast.responses
                 (id, tenant, since_ms, position, bytes, expires_ms, model, response, input, runner, job)
             VALUES (?3, ?1, CAST(?2 AS bigint), {}, CAST(?4 AS bigint), CAST(?5 AS bigint), ?6, ?7, ?8, ?9, ?10)
             ON CONFLICT DO NOTHING RETURNING id",
            end()
        );
        let (bytes, expires_ms) = (bytes.to_string(), expiry.expires_ms.to_string());
        let rest = [id, &bytes, &expires_ms, model, response, input].map(Some);
        self.owned::<IgnoredAny>(&sql, owner, &[&rest[..], &[job.map(|_| &*self.node), job]].concat())?;
        self.evict(owner, bytes_max).map(|()| true)
    }

    /// Only while it runs.
    pub fn update_response(&self, owner: &Owner, id: &str, response: &str) -> Result<()> {
        let sql = format!(
            "UPDATE standfast.responses SET response = ?4 WHERE id = ?3 AND {OWNED} AND runner IS NOT NULL RETURNING id"
        );
        self.owned::<IgnoredAny>(&sql, owner, &[Some(id), Some(response)]).map(drop)
    }

    /// Ends a response that runs, on any server. The first end counts. Events that could never fit are left out.
    pub fn end_response(&self, owner: &Owner, id: &str, [response, events]: [&str; 2], bytes_max: u64) -> Result<()> {
        let events = if events.len() as u64 > bytes_max / 2 { "" } else { events };
        let sql = format!(
            "UPDATE standfast.responses SET response = ?4, events = ?5, runner = NULL, job = NULL,
                 position = {}, bytes = octet_length(input) + CAST(?6 AS bigint)
             WHERE id = ?3 AND {OWNED} AND runner IS NOT NULL RETURNING id",
            end()
        );
        let bytes = (ROW_BYTES + response.len() + events.len()).to_string();
        self.owned::<IgnoredAny>(&sql, owner, &[id, response, events, &bytes].map(Some))?;
        self.evict(owner, bytes_max)
    }

    /// Says whether there was one. The same `call` gets the same answer.
    pub fn delete_response(&self, owner: &Owner, id: &str, call: &str, now_ms: i64) -> Result<bool> {
        let sql = format!(
            "UPDATE standfast.responses
             SET deleted_by = ?4, runner = NULL, response = NULL, job = NULL, input = NULL, events = NULL
             WHERE id = ?3 AND {OWNED} AND coalesce(deleted_by, ?4) = ?4 AND expires_ms > CAST(?5 AS bigint) RETURNING id"
        );
        let was_there = !self.owned::<IgnoredAny>(&sql, owner, &[id, call, &now_ms.to_string()].map(Some))?.is_empty();
        if was_there { self.erase().map(|()| true) } else { Ok(false) }
    }

    /// The responses that this server is to run. It first takes over those of its models from servers that have gone.
    pub fn own_jobs(&self) -> Result<Vec<(Owner, String)>> {
        if let Database::Shared(_) = self.database {
            let sql =
                "UPDATE standfast.responses SET runner = ?1 FROM standfast.servers AS gone, standfast.servers AS own
                       WHERE runner = gone.node AND own.node = ?1 AND gone.touched < own.touched - interval '10 seconds'
                       AND model = ANY (own.models) RETURNING id";
            self.count(sql, &[Some(&self.node)])?;
        }
        let sql = "SELECT id, tenant, since_ms FROM standfast.responses WHERE runner = ?1";
        let running = self.rows::<Running>(sql, &[Some(&self.node)])?.into_iter();
        Ok(running.map(|Running { id, tenant, since_ms }| (Owner { tenant, since_ms }, id)).collect())
    }

    fn running_bytes(&self, owner: &Owner) -> Result<u64> {
        let sql = format!(
            "SELECT coalesce(sum(bytes), 0) AS bytes FROM standfast.responses WHERE runner IS NOT NULL AND {OWNED}"
        );
        Ok(self.owned::<Sum>(&sql, owner, &[])?.pop().map_or(0, |sum| sum.bytes))
    }

    /// Keeps what lies within the last `bytes_max` that the owner has stored, which takes no sum over its rows.
    fn evict(&self, owner: &Owner, bytes_max: u64) -> Result<()> {
        let sql = format!(
            "DELETE FROM standfast.responses
             WHERE {OWNED} AND position < {} - CAST(?3 AS bigint) AND runner IS NULL RETURNING id",
            end()
        );
        let evicted = self.owned::<IgnoredAny>(&sql, owner, &[Some(&bytes_max.min(i64::MAX as u64).to_string())])?;
        if evicted.is_empty() { Ok(()) } else { self.erase() }
    }
}

/// The position after the owner's newest response.
fn end() -> String {
    format!(
        "coalesce((SELECT position + bytes FROM standfast.responses WHERE {OWNED} ORDER BY position DESC LIMIT 1), 0)"
    )
}
