//! One repository in the cache, laid out and locked as `huggingface_hub` does it.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/ETAG` | A file's contents, and with `.incomplete` a part of them |
//! | `snapshots/COMMIT/NAME` | A link to a blob |
//! | `refs/REVISION` | A commit |
//! | `.no_exist/COMMIT/NAME` | Nothing: the commit has no such file |
//! | `trees/COMMIT.json` | All of a commit's files, if it was downloaded as a whole |

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Of a file in a snapshot.
pub fn etag_of(file: &Path) -> Option<String> {
    Some(file.read_link().ok()?.file_name()?.to_str()?.into())
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit).join(name)).filter(|path| path.exists())
    }

    /// Of the files that it holds of a commit.
    pub fn names(&self, commit: &str) -> Vec<String> {
        let (snapshot, mut names, mut folders) = (self.snapshot(commit), Vec::new(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(snapshot.join(&folder)).into_iter().flatten().flatten() {
                let name = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name);
                } else if entry.path().exists() {
                    names.extend(name.to_str().map(String::from));
                }
            }
        }
        names
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn read_ref(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// A cache that cannot be written still serves.
    pub fn set_ref(&self, revision: &str, commit: &str) {
        if revision == commit || self.read_ref(revision).is_some_and(|known| known == commit) {
            return;
        }
        let path = self.folder.join("refs").join(revision);
        let draft = path.with_added_extension(format!("{:08x}.tmp", fastrand::u32(..)));
        let written = make_parent(&path).and_then(|()| fs::write(&draft, commit));
        if written.and_then(|()| fs::rename(&draft, path)).is_err() {
            let _ = fs::remove_file(draft);
        }
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists() || self.is_listed(commit, name) == Some(false)
    }

    /// `None` if there is no list of the commit's files.
    pub fn is_listed(&self, commit: &str, name: &str) -> Option<bool> {
        let tree = fs::read(self.folder.join("trees").join(commit).with_extension("json")).ok()?;
        let tree: Value = serde_json::from_slice(&tree).ok()?;
        tree["files"].as_object().filter(|_| tree["format_version"] == 1).map(|files| files.contains_key(name))
    }

    /// Older clients keep no list. Each repository has this file, and only a download of all its files fetches it.
    pub fn seems_whole(&self, commit: &str) -> bool {
        self.file(commit, ".gitattributes").is_some()
    }

    /// A cache that cannot be written still serves.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        let _ = make_parent(&path).and_then(|()| fs::write(path, ""));
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Waits until no other client is writing this blob. The lock lasts as long as the file is open.
    pub fn lock(&self, etag: &str, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = || loop {
            make_parent(&path)?;
            // Another user's file can be locked without being written.
            let file = File::options().append(true).create(true).open(&path);
            let file = file.or_else(|error| File::open(&path).map_err(|_| error))?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process that is downloading {name}, and holds {path:?}");
                    file.lock()?;
                }
                // Some cluster file systems have no locks. Two downloads then write the same bytes to the same places.
                Err(TryLockError::Error(_)) => return Ok(file),
            }
            // Some clients delete the file as they let go.
            let locked = file.metadata()?.ino();
            if path.metadata().is_ok_and(|named| named.ino() == locked) {
                return io::Result::Ok(file);
            }
        };
        lock().with_context(|| format!("cannot lock {}", path.display()))
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<PathBuf> {
        let path = self.snapshot(commit).join(name);
        let target = format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count()));
        // A link whose blob was deleted.
        if !path.exists() {
            let _ = fs::remove_file(&path);
        }
        let linked = make_parent(&path).and_then(|()| match symlink(target, &path) {
            // The file system has no symbolic links.
            Err(_) if !path.exists() => fs::rename(self.blob(etag), &path),
            _ => Ok(()),
        });
        linked.with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    }
}

pub fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
