//! The part of a large request body that has moved from a connection's log to a file, so that it takes no memory.
//!
//! The request's head, which has its key, stays in the log. The file is not synced, since no connection outlives its
//! machine.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

/// A body moves to its file, and back for the next gateway, in pieces of about this size.
pub const SPILL_BYTES: usize = 512 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Spill {
    pub path: PathBuf,
    /// The positions in the log that the file holds.
    pub input: Range<usize>,
}

impl Spill {
    /// Appends the input that follows.
    pub async fn extend(mut self, bytes: Vec<u8>) -> io::Result<Self> {
        let write = move || {
            let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
            file.write_all_at(&bytes, self.input.len() as u64)?;
            self.input.end += bytes.len();
            Ok(self)
        };
        spawn_blocking(write).await?
    }

    /// The piece that begins at `position` in the log.
    pub async fn read(self, position: usize) -> io::Result<Vec<u8>> {
        let read = move || {
            let mut bytes = vec![0; SPILL_BYTES.min(self.input.end - position)];
            File::open(self.path)?.read_exact_at(&mut bytes, (position - self.input.start) as u64).map(|()| bytes)
        };
        spawn_blocking(read).await?
    }

    pub fn remove(self) {
        drop(spawn_blocking(move || fs::remove_file(self.path)));
    }
}
