//! A ring of bills on their way into the ledger.
//!
//! Writing one is a single call that waits for no disk and no lock, and what is written outlives every process. The
//! file's space is taken in advance, so a full disk does not stop that.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::fstatvfs;

use crate::{Bill, Result};

const FILE: &str = "usage.spool";
/// Its size is this fraction of the free space, within these bounds.
const FREE_SPACE_DIVISOR: u64 = 16;
const BYTES_MIN: u64 = 256 << 10;
const BYTES_MAX: u64 = 8 << 20;
/// A record is a checksum, a length and a bill's JSON. The checksum also covers the record's position, which counts
/// on from lap to lap, so that an earlier lap's records do not pass for new ones.
const HEAD_BYTES: usize = 2 * size_of::<u32>();
const RECORD_BYTES_MAX: usize = 64 << 10;

pub struct Spool {
    file: File,
    size: u64,
}

impl Spool {
    fn create(folder: &Path) -> io::Result<()> {
        if folder.join(FILE).try_exists()? {
            return Ok(());
        }
        let draft = folder.join(FILE).with_extension("new");
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let space = fstatvfs(&file)?;
        let size = (space.f_bavail.saturating_mul(space.f_frsize) / FREE_SPACE_DIVISOR).clamp(BYTES_MIN, BYTES_MAX);
        // Not every file system can reserve space without writing to it.
        file.write_all_at(&vec![0; size as usize], 0).and_then(|()| file.sync_all())?;
        fs::rename(draft, folder.join(FILE))
    }

    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{FILE}: {error}"));
        Self::create(folder).map_err(named)?;
        let file = File::options().read(true).write(true).open(folder.join(FILE)).map_err(named)?;
        match file.metadata()?.len() {
            size @ BYTES_MIN.. => Ok(Self { file, size }),
            _ => Err(named(io::Error::other("it has been cut short; delete it, and another is made")).into()),
        }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, size: self.size })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Writes at `end`, and moves that. Nothing from `imported` on is overwritten. There must be only one writer.
    pub fn append(&self, bill: &Bill, imported: u64, end: &mut u64) -> io::Result<()> {
        let json = serde_json::to_vec(bill)?;
        let head = [checksum(*end, &json), json.len() as u32].map(u32::to_le_bytes);
        let record = [head.as_flattened(), &json].concat();
        if record.len() > RECORD_BYTES_MAX || end.saturating_sub(imported) + record.len() as u64 > self.size {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (first, wrapped) = record.split_at(self.until_wrap(*end, record.len()));
        self.file.write_all_at(first, *end % self.size).and_then(|()| self.file.write_all_at(wrapped, 0))?;
        *end += record.len() as u64;
        Ok(())
    }

    /// The position after the last whole record.
    pub fn end(&self, mut position: u64) -> io::Result<u64> {
        while self.next_record(&mut position)?.is_some() {}
        Ok(position)
    }

    pub(crate) fn next_bill(&self, position: &mut u64) -> Result<Option<Bill>> {
        Ok(self.next_record(position)?.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    fn next_record(&self, position: &mut u64) -> io::Result<Option<Vec<u8>>> {
        let head = self.read(*position, HEAD_BYTES)?;
        let [sum, length] = [0, 1].map(|word| u32::from_le_bytes(head.as_chunks().0[word]));
        if !(1..RECORD_BYTES_MAX).contains(&(length as usize)) {
            return Ok(None);
        }
        let json = Some(self.read(*position + HEAD_BYTES as u64, length as usize)?);
        Ok(json
            .filter(|json| checksum(*position, json) == sum)
            .inspect(|json| *position += (HEAD_BYTES + json.len()) as u64))
    }

    fn read(&self, position: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let (first, wrapped) = bytes.split_at_mut(self.until_wrap(position, length));
        self.file.read_exact_at(first, position % self.size).and_then(|()| self.file.read_exact_at(wrapped, 0))?;
        Ok(bytes)
    }

    fn until_wrap(&self, position: u64, length: usize) -> usize {
        length.min((self.size - position % self.size) as usize)
    }
}

fn checksum(position: u64, json: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&position.to_le_bytes());
    hasher.update(json);
    hasher.finalize()
}
