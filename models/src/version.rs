//! Which files a model was loaded from, so that a reload can tell whether they have changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{INDEX_FILE, SINGLE_FILE};
use crate::gguf;
use crate::hub::Repository;

#[derive(Default, Serialize, Deserialize)]
pub struct Version {
    /// If the source is on the hub.
    pub commit: Option<String>,
    /// Where the source led, if it is a symbolic link.
    pub link: Option<PathBuf>,
    /// Each name that the loader asked for, with its file's stamp or ETag if there was one.
    pub files: Vec<(String, Option<String>)>,
}

/// Any write to a file changes its status time, which nobody can set back. `path` is canonical.
pub fn stamp(path: &Path, file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    format!("{path:?} {} {} {times:?}", file.ino(), file.len())
}

pub fn link_of(source: &str) -> Option<PathBuf> {
    // With a slash at its end, the path would mean the link's target.
    Path::new(source).components().as_path().read_link().ok()
}

impl Version {
    /// A checkpoint may be deleted once it is loaded. That is no change, but an error: there is nothing to compare.
    pub fn differs_from_folder(&self, source: &str, folder: &Path) -> Result<bool> {
        let present = |name: &str| {
            let path = folder.join(name).canonicalize().ok()?;
            Some(stamp(&path, &path.metadata().ok()?))
        };
        let now = self.files.iter().map(|(name, then)| (name.as_str(), then, present(name)));
        let changes: Vec<_> = now.filter(|(_, then, now)| *then != now).collect();
        let is_relinked = link_of(source).is_some_and(|link| Some(link) != self.link);
        let is_sharded = changes.iter().any(|&(name, ..)| name == SINGLE_FILE) && present(INDEX_FILE).is_some();
        if !changes.is_empty() && (is_relinked || is_sharded || changes.iter().any(|(.., now)| now.is_some())) {
            return Ok(true);
        }
        let is_needed = |name: &str| name == "config.json" || name.ends_with(".safetensors") || gguf::is_named(name);
        match changes.iter().find(|(name, ..)| is_needed(name)) {
            Some((name, ..)) => bail!("{} is gone", folder.join(name).display()),
            None => Ok(!changes.is_empty()),
        }
    }

    /// A commit that changes none of the model's files, such as one to its README, is no change.
    pub fn differs_from_hub(&self, repository: &Repository) -> Result<bool> {
        for (name, then) in &self.files {
            let now = repository.etag(name)?;
            if repository.commit() == self.commit.as_deref() {
                break;
            }
            if now != *then {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
