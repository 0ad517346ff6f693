//! One file from the hub into the cache. It goes on from whatever an earlier attempt or process has left.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use super::cache::{Cache, make_parent};
use super::client::{Client, Failure, Part, Remote};
use super::retry::Retries;

const BUFFER_BYTES: usize = 1 << 20;

/// Returns the file's path in its snapshot.
pub fn download(client: &Client, cache: &Cache, name: &str, remote: &Remote) -> Result<PathBuf> {
    let (_lock, blob) = (cache.lock(&remote.etag, name)?, cache.blob(&remote.etag));
    if !blob.exists() && cache.file(&remote.commit, name).is_none() {
        let path = blob.with_added_extension("incomplete");
        Transfer::open(client, name, remote, &path)?.run()?;
        // Without locks, another process may have been quicker.
        let renamed = fs::rename(&path, &blob).or_else(|error| if blob.exists() { Ok(()) } else { Err(error) });
        renamed.with_context(|| cannot_write(&blob))?;
    }
    cache.link(&remote.commit, name, &remote.etag)
}

/// Returns the incomplete file, with at least its first `bytes`. `None` if the cache has all of it.
///
/// They are fetched anew, since no checksum could tell that a kept start is damaged.
pub fn download_start(client: &Client, cache: &Cache, name: &str, remote: &Remote, bytes: u64) -> Result<Option<File>> {
    let (_lock, blob) = (cache.lock(&remote.etag, name)?, cache.blob(&remote.etag));
    if blob.exists() || cache.file(&remote.commit, name).is_some() {
        return Ok(None);
    }
    let path = blob.with_added_extension("incomplete");
    Transfer { enough: bytes, ..Transfer::open(client, name, remote, &path)? }.receive_all()?;
    // Not the transfer's own handle, which could write.
    File::open(&path).map(Some).with_context(|| format!("cannot read {}", path.display()))
}

struct Transfer<'a> {
    client: &'a Client,
    name: &'a str,
    remote: &'a Remote,
    file: File,
    path: &'a Path,
    done: u64,
    total: Option<u64>,
    /// It stops early once it has this many bytes.
    enough: u64,
}

impl<'a> Transfer<'a> {
    fn open(client: &'a Client, name: &'a str, remote: &'a Remote, path: &'a Path) -> Result<Self> {
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = make_parent(path).and_then(|()| open()).with_context(|| cannot_write(path))?;
        Ok(Self { client, name, remote, file, path, done: 0, total: remote.bytes, enough: u64::MAX })
    }

    fn wants_more(&self) -> bool {
        self.done < self.total.unwrap_or(u64::MAX).min(self.enough)
    }

    fn run(mut self) -> Result<()> {
        let kept = self.file.metadata()?.len();
        let resumes = kept > 0 && self.total.is_some_and(|total| kept <= total);
        if resumes {
            self.done = kept;
            self.receive_all()?;
        }
        // What was kept may be what is wrong.
        if !(resumes && self.checksum_matches()?) {
            if resumes {
                self.file.set_len(0)?;
            }
            self.done = 0;
            self.receive_all()?;
            let checksum_matches = self.checksum_matches()?;
            if !checksum_matches {
                fs::remove_file(self.path)?;
            }
            ensure!(checksum_matches, "what it sent does not have the file's size and checksum");
        }
        // Once it has its name, nobody checks it again.
        self.file.set_len(self.done).and_then(|()| self.file.sync_all()).with_context(|| cannot_write(self.path))
    }

    fn receive_all(&mut self) -> Result<()> {
        let (bar, mut retries, mut furthest) = (self.progress_bar(), Retries::default(), self.done);
        while self.wants_more() {
            let outcome = match self.client.get(&self.remote.commit, self.name, self.done, self.total) {
                Ok(part) => self.receive(part, &bar)?,
                Err(failure) => Err(failure),
            };
            let has_advanced = self.done > furthest;
            if has_advanced {
                (retries, furthest) = (Retries::default(), self.done);
            }
            let failure = match outcome {
                Ok(()) if has_advanced || self.total == Some(self.done) => continue,
                Ok(()) => Failure::Network("it ends the file early".into()),
                Err(failure) => failure,
            };
            bar.suspend(|| retries.wait(failure, self.name)).map_err(|failure| anyhow!("{failure}"))?;
        }
        bar.finish();
        Ok(())
    }

    /// The inner error is the network's, and the outer one the disk's.
    fn receive(&mut self, mut part: Part, bar: &ProgressBar) -> Result<Result<(), Failure>> {
        (self.done, self.total) = (part.start, self.total.or(part.file_bytes));
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.wants_more() {
            let bytes = match part.body.read(&mut buffer) {
                Ok(0) => break,
                Ok(bytes) => bytes,
                Err(error) => return Ok(Err(Failure::of_network(&error))),
            };
            self.file.write_all_at(&buffer[..bytes], self.done).with_context(|| cannot_write(self.path))?;
            self.done += bytes as u64;
            bar.set_position(self.done);
        }
        self.total.get_or_insert(self.done);
        Ok(Ok(()))
    }

    fn checksum_matches(&mut self) -> Result<bool> {
        if self.total != Some(self.done) || !self.remote.etag_is_sha256 {
            return Ok(self.total == Some(self.done));
        }
        self.file.rewind()?;
        let (mut contents, mut buffer, mut hasher) =
            ((&self.file).take(self.done), vec![0; BUFFER_BYTES], Sha256::new());
        while let bytes @ 1.. = contents.read(&mut buffer)? {
            hasher.update(&buffer[..bytes]);
        }
        Ok(hex::encode(hasher.finalize()) == self.remote.etag)
    }

    /// It is drawn on a terminal only, and only for a large file. A log gets one line instead.
    fn progress_bar(&self) -> ProgressBar {
        let Some(total) = self.total.filter(|&total| (BUFFER_BYTES as u64 + 1..=self.enough).contains(&total)) else { return ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{msg:28} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
        if bar.is_hidden() {
            tracing::info!("downloading {} of {}", ByteSize(total - self.done), self.name);
        }
        bar.with_message(self.name.to_owned()).with_position(self.done)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
