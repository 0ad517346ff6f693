//! What is kept about a file and about a batch. Each record is a JSON file, named after its id.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use standfast_store::{Bill, Owner};

pub const FILE_PREFIX: &str = "file-";
pub const BATCH_PREFIX: &str = "batch_";
pub const ID_DIGITS: usize = 32;
/// A batch has a file of each kind: for the lines that were answered, and for those that failed.
pub const RESULT_KINDS: [&str; 2] = ["output", "error"];
const DAY_S: i64 = 24 * 60 * 60;

pub trait Record: Serialize + DeserializeOwned {
    const PREFIX: &str;
    const NOUN: &str;

    fn id(&self) -> &str;
    fn created(&self) -> Timestamp;
    fn owner(&self) -> &Owner;
    /// Whether it counts as deleted.
    fn is_stale(&self, now: Timestamp) -> bool;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    pub id: String,
    pub owner: Owner,
    pub filename: String,
    pub purpose: String,
    pub bytes: u64,
    pub created: Timestamp,
    pub lifetime_s: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Batch {
    pub id: String,
    pub owner: Owner,
    /// Its lines are run and billed under this key.
    pub key_id: String,
    pub endpoint: String,
    pub input_file_id: String,
    pub metadata: Option<BTreeMap<String, String>>,
    pub output_lifetime_s: i64,
    pub created: Timestamp,
    pub cancelling: Option<Timestamp>,
    pub end: Option<(Timestamp, Ending)>,
    pub progress: Progress,
}

/// Saving it commits the results that it counts. Whatever a result file has beyond those is written again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// When its lines were counted.
    pub started: Option<Timestamp>,
    pub total: usize,
    /// The lines before this index have their results, except for the `open` ones. Blank lines have no index.
    pub next: usize,
    pub open: BTreeSet<usize>,
    /// For each of [`RESULT_KINDS`].
    pub result_lines: [usize; 2],
    pub result_bytes: [u64; 2],
    /// Those of the latest results. They are written after the commit, so a successor writes any that are missing.
    pub bills: Vec<Bill>,
    /// The gateways in a row that have ended soon after they took it up, and before any further result.
    pub short_runs: u32,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Completed,
    Cancelled,
    Expired,
    Failed { code: String, message: String },
}

/// The same `source` gives the same id, so that work which is repeated after a crash makes nothing twice.
pub fn make_id(prefix: &str, source: &str) -> String {
    format!("{prefix}{}", hex::encode(&Sha256::digest(source)[..ID_DIGITS / 2]))
}

impl StoredFile {
    pub const LIFETIME_S_MAX: i64 = 30 * DAY_S;

    pub fn expires_unix_s(&self) -> i64 {
        self.created.as_second() + self.lifetime_s
    }
}

impl Batch {
    /// The lines that have no result by then get none.
    pub fn expires_unix_s(&self) -> i64 {
        self.created.as_second() + DAY_S
    }

    /// `kind` is an index into [`RESULT_KINDS`]. There is such a file once the batch has ended, unless it would be empty.
    pub fn result_file_id(&self, kind: usize) -> Option<String> {
        let exists = self.end.is_some() && self.progress.result_lines[kind] > 0;
        exists.then(|| make_id(FILE_PREFIX, &format!("{} {kind}", self.id)))
    }
}

impl Ending {
    pub fn failed(code: &str, message: impl ToString) -> Self {
        Self::Failed { code: code.into(), message: message.to_string() }
    }
}

impl Record for StoredFile {
    const PREFIX: &str = FILE_PREFIX;
    const NOUN: &str = "file";

    fn id(&self) -> &str {
        &self.id
    }

    fn created(&self) -> Timestamp {
        self.created
    }

    fn owner(&self) -> &Owner {
        &self.owner
    }

    fn is_stale(&self, now: Timestamp) -> bool {
        now.as_second() >= self.expires_unix_s()
    }
}

impl Record for Batch {
    const PREFIX: &str = BATCH_PREFIX;
    const NOUN: &str = "batch";

    fn id(&self) -> &str {
        &self.id
    }

    fn created(&self) -> Timestamp {
        self.created
    }

    fn owner(&self) -> &Owner {
        &self.owner
    }

    fn is_stale(&self, now: Timestamp) -> bool {
        self.end.as_ref().is_some_and(|(time, _)| now.as_second() >= time.as_second() + StoredFile::LIFETIME_S_MAX)
    }
}
