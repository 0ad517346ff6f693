//! The messages between a loader and its fetcher.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum FetchRequest {
    /// How many GGUF files the source is. A checkpoint is none.
    CountGgufParts,
    /// At least the header of one of them, unless all of it is at hand already.
    GgufStart(usize),
    Gguf(usize),
    File(String),
    /// The weights that were once made from the files so far.
    FindCached {
        cache_key: String,
    },
    /// A file to write them to.
    BeginCached {
        cache_key: String,
        bytes: u64,
    },
    CommitCached,
    /// The model has loaded. What is the version of the files that it was given?
    Finish,
    /// Is the source now other than this version?
    HasChanged(String),
}

#[derive(Serialize, Deserialize)]
pub enum FetchResponse {
    /// Its path, for messages. Handles: the file.
    Found(String),
    /// The file is missing. This is the message for the user.
    Absent(String),
    Failed(String),
    Count(usize),
    Version(String),
    Changed(bool),
}
