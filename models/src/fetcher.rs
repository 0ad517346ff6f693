//! The fetcher process: it downloads and opens the files that a loader asks for, and reads none of them.
//!
//! So the process that has the network and `HF_TOKEN` is never the one that parses a checkpoint.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use standfast_ipc::Link;

use crate::checkpoint::INDEX_FILE;
use crate::hub::Repository;

/// With the weights, all that a loader may have. A model's folder can hold anything else.
const TEXT_FILES: [&str; 7] = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX_FILE,
];

/// To a message that is the name of a file.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Its path, for messages. Handles: the file.
    Found(String),
    /// How to say so.
    Absent(String),
    Failed(String),
}

/// Where a model's files are.
enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

/// Answers until the loader has gone. `secrets` are canonical paths, which no link in a checkpoint may lead to.
pub fn fetch(loader: &Link, source: &str, secrets: &[PathBuf]) -> Result<()> {
    let source = Source::locate(source).map_err(|error| format!("{error:#}"));
    while let Some((name, _)) = loader.receive::<String>()? {
        let (answer, file) = match &source {
            Ok(source) => match source.open(&name, secrets) {
                Ok(Some((path, file))) => (Answer::Found(path.display().to_string()), Some(file)),
                Ok(None) => (Answer::Absent(source.lacks(&name)), None),
                Err(error) => (Answer::Failed(format!("{error:#}")), None),
            },
            Err(message) => (Answer::Failed(message.clone()), None),
        };
        loader.send(&answer, file.as_ref().map(File::as_fd).as_slice())?;
    }
    Ok(())
}

impl Source {
    fn locate(source: &str) -> Result<Self> {
        let path = Path::new(source);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        ensure!(!path.is_file(), "it is a file; name a folder that holds config.json and safetensors weights");
        match Repository::named(source)? {
            Some(repository) => Ok(Self::Hub(repository)),
            None => bail!("it is neither a folder, a Hugging Face id such as OWNER/NAME, nor synthetic:NAME"),
        }
    }

    /// `None` if the model has no such file.
    fn open(&self, name: &str, secrets: &[PathBuf]) -> Result<Option<(PathBuf, File)>> {
        // These characters would lead out of a folder, or to another URL.
        let is_shard = name.ends_with(".safetensors") && !name.contains(['/', '\\', '?', '#', '%']);
        ensure!(is_shard || TEXT_FILES.contains(&name), "{name} is not a name for a file of a checkpoint");
        let path = match self {
            // A broken link counts as present, so that opening it reports the damage.
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok()),
            Self::Hub(repository) => repository.fetch(name)?,
        };
        let Some(path) = path else { return Ok(None) };
        let context = || format!("cannot read {}", path.display());
        let target = path.canonicalize().with_context(context)?;
        // Not all that is in the state directory, where a model or the hub's cache may well be kept.
        let is_secret = |secret: &PathBuf| target == *secret || path.is_symlink() && target.parent() == Some(secret);
        ensure!(
            !target.starts_with("/proc") && !secrets.iter().any(is_secret),
            "{} leads to {}, which is the server's own",
            path.display(),
            target.display()
        );
        let file = File::open(&target).with_context(context)?;
        Ok(Some((path, file)))
    }

    fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(repository) => repository.lacks(name),
        }
    }
}
