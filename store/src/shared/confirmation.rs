//! When this server last knew that it had all of the store's changes.
//!
//! It is a file of one number, written in place in every round, which takes no lock, no sync and no further space. If
//! that is lost, the copy only counts as older than it is.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use jiff::Timestamp;

use crate::{Result, Store};

const FILE: &str = "store.confirmed";

impl Store {
    pub(crate) fn confirm(&self, time: Timestamp) -> Result<()> {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(self.folder.join(FILE))?;
        Ok(file.write_all_at(&time.as_millisecond().to_le_bytes(), 0)?)
    }

    pub(crate) fn confirmed_at(&self) -> Option<Timestamp> {
        let bytes = fs::read(self.folder.join(FILE)).ok()?;
        Timestamp::from_millisecond(i64::from_le_bytes(bytes.try_into().ok()?)).ok()
    }
}
