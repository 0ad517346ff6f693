//! Writes a file of any size from the main thread, with a small buffer.

use std::fs::File;
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Files, Folder};
use crate::error::ApiError;

const BUFFER_BYTES: usize = 256 << 10;
/// One long sync would hold up those of the bills, which replies wait for.
const UNSYNCED_BYTES_MAX: u64 = 4 << 20;

pub struct Appender {
    file: Arc<File>,
    buffer: Vec<u8>,
    written: u64,
    unsynced: u64,
}

impl Appender {
    /// It overwrites what the file has from `start` on.
    pub fn new(file: File, start: u64) -> Self {
        Self { file: Arc::new(file), buffer: Vec::new(), written: start, unsynced: 0 }
    }

    pub fn end(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub async fn push(&mut self, files: &Files, bytes: &[u8]) -> Result<(), ApiError> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER_BYTES { self.write(files, false).await } else { Ok(()) }
    }

    /// Takes back all that was pushed after an earlier `end`.
    pub fn rewind(&mut self, end: u64) {
        self.written = self.written.min(end);
        self.buffer.truncate((end - self.written) as usize);
    }

    pub async fn sync(&mut self, files: &Files) -> Result<(), ApiError> {
        if self.buffer.is_empty() && self.unsynced == 0 { Ok(()) } else { self.write(files, true).await }
    }

    async fn write(&mut self, files: &Files, must_sync: bool) -> Result<(), ApiError> {
        let (file, bytes, start) = (Arc::clone(&self.file), mem::take(&mut self.buffer), self.written);
        let unsynced = self.unsynced + bytes.len() as u64;
        let syncs = must_sync || unsynced >= UNSYNCED_BYTES_MAX;
        (self.written, self.unsynced) = (start + bytes.len() as u64, if syncs { 0 } else { unsynced });
        files
            .run(move || {
                Folder::check_disk(&file)?;
                file.write_all_at(&bytes, start)?;
                if syncs { Ok(file.sync_data()?) } else { Ok(()) }
            })
            .await
    }
}
