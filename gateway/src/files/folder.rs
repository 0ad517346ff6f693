//! One tenant's folder. Its methods wait for the disk.
//!
//! `ID.json` is a record, and `ID.KIND` is content that belongs to it. Content is in place before its record, and a
//! record is replaced by one rename, so a crash can leave only content that nothing refers to.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use jiff::Timestamp;
use standfast_control::Limits;
use standfast_store::Owner;

use super::records::{Batch, Ending, ID_DIGITS, RESULT_KINDS, Record, StoredFile};
use crate::error::ApiError;

const RECORD: &str = "json";
const CONTENT: &str = "content";
const INPUT: &str = "input";
/// Lists are made by reading every record, so their number is bounded too.
const FILES_MAX: usize = 1000;
const BATCHES_MAX: usize = 1000;
const UNFINISHED_BATCHES_MAX: usize = 100;
/// The ledger shares the disk, and the server stops if that cannot be written.
const DISK_RESERVE_BYTES: u64 = 1 << 30;

pub struct Folder {
    path: PathBuf,
    /// It is locked, which also waits for the last write of a gateway that has just died.
    directory: File,
}

impl Folder {
    pub(super) fn lock(path: PathBuf) -> io::Result<Self> {
        let directory = File::open(&path)?;
        directory.lock()?;
        Ok(Self { path, directory })
    }

    /// The `id` may be any text.
    pub fn find<R: Record>(&self, id: &str) -> Result<Option<R>> {
        let is_id = |digits: &str| digits.len() == ID_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !id.strip_prefix(R::PREFIX).is_some_and(is_id) {
            return Ok(None);
        }
        match fs::read(self.path_of(id, RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(Some(serde_json::from_slice::<R>(&json?)?).filter(|record| !record.is_stale(Timestamp::now()))),
        }
    }

    pub fn get<R: Record>(&self, id: &str) -> Result<R> {
        Ok(self.find(id)?.ok_or_else(|| ApiError::NotFound(format!("there is no such {}", R::NOUN)))?)
    }

    /// The oldest comes first. A record that is damaged is left out.
    pub fn list<R: Record>(&self) -> Result<Vec<R>> {
        let mut records = Vec::new();
        for name in self.names()? {
            match name.strip_suffix(".json").map(|id| self.find::<R>(id)) {
                Some(Err(error)) if error.is::<serde_json::Error>() => tracing::warn!(name, "a record is damaged"),
                found => records.extend(found.transpose()?.flatten()),
            }
        }
        records.sort_by(|left: &R, right| (left.created(), left.id()).cmp(&(right.created(), right.id())));
        Ok(records)
    }

    /// Returns once the record, and the names of its content, are on the disk.
    pub fn save(&self, record: &impl Record) -> Result<()> {
        let draft = self.path_of(record.id(), "draft");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        file.sync_data()?;
        fs::rename(draft, self.path_of(record.id(), RECORD))?;
        Ok(self.directory.sync_all()?)
    }

    pub fn update_batch(&self, id: &str, change: impl FnOnce(&mut Batch)) -> Result<Batch> {
        let mut batch = self.get(id)?;
        change(&mut batch);
        self.save(&batch).map(|()| batch)
    }

    /// The bytes that the tenant may still add. Content with two names counts once.
    pub fn room(&self, limits: &Limits) -> Result<u64> {
        let files = fs::read_dir(&self.path)?.flatten().flat_map(|entry| entry.metadata());
        let sizes: HashMap<_, _> = files.map(|file| (file.ino(), file.len())).collect();
        Ok(limits.max_file_storage.0.saturating_sub(sizes.values().sum()))
    }

    pub fn check_disk(directory: &File) -> Result<()> {
        let disk = rustix::fs::fstatvfs(directory)?;
        let reserve = DISK_RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 10);
        if disk.f_bavail * disk.f_frsize < reserve {
            bail!(ApiError::Overloaded("the server's disk is nearly full"));
        }
        Ok(())
    }

    /// Fails unless one more file of this size is allowed.
    pub fn check_room(&self, bytes: u64, limits: &Limits) -> Result<()> {
        Self::check_disk(&self.directory)?;
        let (room, most) = (self.room(limits)?, limits.max_file_storage);
        if bytes >= room {
            bail!(ApiError::StorageFull(format!("this tenant's files may take {most}, and {room} bytes are left")));
        } else if self.names()?.iter().filter(|name| name.ends_with(CONTENT)).count() >= FILES_MAX {
            bail!(ApiError::StorageFull(format!("this tenant may have {FILES_MAX} files")));
        }
        Ok(())
    }

    /// Gives the synced `content` a name here.
    pub fn add_file(&self, file: &StoredFile, content: &Path) -> Result<()> {
        link(content, &self.path_of(&file.id, CONTENT))?;
        self.save(file)
    }

    pub fn open_file(&self, id: &str) -> Result<(StoredFile, File)> {
        Ok((self.get(id)?, File::open(self.path_of(id, CONTENT))?))
    }

    /// `receipt` is made first, and tells a request that is run again that it has deleted the file itself.
    pub fn delete_file(&self, id: &str, receipt: &Path) -> Result<()> {
        if let Err(missing) = self.get::<StoredFile>(id) {
            return if receipt.exists() { Ok(()) } else { Err(missing) };
        }
        File::create(receipt)?;
        fs::remove_file(self.path_of(id, RECORD))?;
        remove(&self.path_of(id, CONTENT))?;
        Ok(self.directory.sync_all()?)
    }

    /// The batch keeps its input even if that file is deleted. The oldest batch that has ended may have to go for it.
    pub fn add_batch(&self, batch: &Batch) -> Result<()> {
        let (ended, unfinished): (Vec<Batch>, _) =
            self.list()?.into_iter().partition(|other: &Batch| other.end.is_some());
        if unfinished.len() >= UNFINISHED_BATCHES_MAX {
            bail!(ApiError::Overloaded("this tenant has too many unfinished batches"));
        }
        if let Some(oldest) = ended.first().filter(|_| ended.len() + unfinished.len() >= BATCHES_MAX) {
            fs::remove_file(self.path_of(&oldest.id, RECORD))?;
        }
        link(&self.path_of(&batch.input_file_id, CONTENT), &self.path_of(&batch.id, INPUT))?;
        self.save(batch)
    }

    /// Its input, and its files of each of [`RESULT_KINDS`].
    pub fn open_batch(&self, id: &str) -> Result<(File, [File; 2])> {
        let open =
            |kind| File::options().write(true).create(true).truncate(false).mode(0o600).open(self.path_of(id, kind));
        Ok((File::open(self.path_of(id, INPUT))?, [open(RESULT_KINDS[0])?, open(RESULT_KINDS[1])?]))
    }

    /// Makes files of its committed results.
    pub fn end_batch(&self, id: &str, ending: Ending) -> Result<()> {
        let (mut batch, now) = (self.get::<Batch>(id)?, Timestamp::now());
        batch.end = Some((now, if batch.cancelling.is_some() { Ending::Cancelled } else { ending }));
        batch.progress.bills.clear();
        for (index, kind) in RESULT_KINDS.into_iter().enumerate() {
            let Some(file_id) = batch.result_file_id(index) else { continue };
            let (content, bytes) = (self.path_of(id, kind), batch.progress.result_bytes[index]);
            File::options().write(true).open(&content)?.set_len(bytes)?;
            let file = StoredFile {
                id: file_id,
                owner: batch.owner.clone(),
                filename: format!("{id}_{kind}.jsonl"),
                purpose: "batch_output".into(),
                bytes,
                created: now,
                lifetime_s: batch.output_lifetime_s,
            };
            self.add_file(&file, &content)?;
        }
        self.save(&batch)?;
        Ok(RESULT_KINDS.into_iter().chain([INPUT]).try_for_each(|kind| remove(&self.path_of(id, kind)))?)
    }

    /// Removes what is stale, what a crash has left, and what belongs to an owner that `is_former`. Returns the
    /// unfinished batches, which always stay, since they may owe bills.
    pub fn sweep(&self, is_former: impl Fn(&Owner) -> bool) -> Result<Vec<Batch>> {
        let (mut kept, mut unfinished) = (HashSet::new(), Vec::new());
        for file in self.list::<StoredFile>()?.into_iter().filter(|file| !is_former(file.owner())) {
            kept.extend([RECORD, CONTENT].map(|kind| self.path_of(&file.id, kind)));
        }
        for batch in self.list::<Batch>()? {
            if batch.end.is_none() {
                kept.extend(RESULT_KINDS.into_iter().chain([INPUT, RECORD]).map(|kind| self.path_of(&batch.id, kind)));
                unfinished.push(batch);
            } else if !is_former(batch.owner()) {
                kept.insert(self.path_of(&batch.id, RECORD));
            }
        }
        let paths = self.names()?.into_iter().map(|name| self.path.join(name));
        paths.filter(|path| !kept.contains(path)).try_for_each(|path| remove(&path))?;
        if kept.is_empty() {
            fs::remove_dir(&self.path)?;
        }
        Ok(unfinished)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn path_of(&self, id: &str, kind: &str) -> PathBuf {
        self.path.join(format!("{id}.{kind}"))
    }
}

/// It replaces a link that a crash has left.
fn link(content: &Path, name: &Path) -> io::Result<()> {
    remove(name)?;
    fs::hard_link(content, name)
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
