//! The fetcher process: it downloads and opens the files that a loader asks for, and reads none of them.
//!
//! So the process that has the network and `HF_TOKEN` is never the one that parses a checkpoint.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use standfast_control::FetchOrder;
use standfast_ipc::Link;

use crate::checkpoint::INDEX_FILE;
use crate::hub::Repository;
use crate::shelf::Shelf;
use crate::{gguf, sentences};

/// With the weights, all that a loader may have. A model's folder can hold anything else.
const TEXT_FILES: [&str; 10] = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX_FILE,
    sentences::MODULES_FILE,
    sentences::POOLING_FILE,
    sentences::SETTINGS_FILE,
];

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// The source itself, if it is one file.
    Gguf,
    File(String),
    /// The weights that were once made from the files so far.
    FindImage {
        recipe: String,
    },
    /// A file to write them to.
    BeginImage {
        recipe: String,
        bytes: u64,
    },
    KeepImage,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Its path, for messages. Handles: the file.
    Found(String),
    /// How to say so.
    Absent(String),
    Failed(String),
}

/// Where a model's files are.
struct Source {
    place: Place,
    /// The name of its one file, if it is not a checkpoint.
    gguf: Option<String>,
}

enum Place {
    Folder(PathBuf),
    Hub(Repository),
}

/// Answers until the loader has gone. `secrets` are canonical paths, which no link in a checkpoint may lead to.
pub fn fetch(loader: &Link, order: FetchOrder, secrets: &[PathBuf]) -> Result<()> {
    let source = Source::locate(&order.source).map_err(|error| format!("{error:#}"));
    let mut shelf = order.cache.map(|(folder, bytes_max)| Shelf::new(folder, bytes_max)).transpose()?;
    while let Some((question, _)) = loader.receive()? {
        let answered = match &source {
            Ok(source) => answer(question, source, shelf.as_mut(), secrets).map_err(|error| format!("{error:#}")),
            Err(message) => Err(message.clone()),
        };
        let (answer, file) = answered.unwrap_or_else(|message| (Answer::Failed(message), None));
        loader.send(&answer, file.as_ref().map(File::as_fd).as_slice())?;
    }
    Ok(())
}

fn answer(
    question: Question,
    source: &Source,
    shelf: Option<&mut Shelf>,
    secrets: &[PathBuf],
) -> Result<(Answer, Option<File>)> {
    let file = match (question, shelf) {
        (Question::Gguf, shelf) if let Some(name) = &source.gguf => {
            let (path, file) = source.place.open(name, shelf, secrets)?.with_context(|| source.place.lacks(name))?;
            return Ok((Answer::Found(path), Some(file)));
        }
        (Question::File(name), shelf) if source.gguf.is_none() => {
            // These characters would lead out of a folder, or to another URL.
            let is_shard = name.ends_with(".safetensors") && !name.contains(['/', '\\', '?', '#', '%']);
            ensure!(is_shard || TEXT_FILES.contains(&&*name), "{name} is not a name for a file of a checkpoint");
            return Ok(match source.place.open(&name, shelf, secrets)? {
                Some((path, file)) => (Answer::Found(path), Some(file)),
                None => (Answer::Absent(source.place.lacks(&name)), None),
            });
        }
        (Question::FindImage { recipe }, Some(shelf)) => shelf.find(&recipe),
        (Question::BeginImage { recipe, bytes }, Some(shelf)) => shelf.begin(&recipe, bytes)?,
        (Question::KeepImage, Some(shelf)) => shelf.keep().map(|()| None)?,
        _ => None,
    };
    Ok((if file.is_some() { Answer::Found(String::new()) } else { Answer::Absent(String::new()) }, file))
}

impl Source {
    fn locate(source: &str) -> Result<Self> {
        let path = Path::new(source);
        if path.is_dir() {
            return Ok(Self { place: Place::Folder(path.into()), gguf: None });
        }
        if gguf::is_named(source) {
            let (folder, name) = source.split_at(source.rfind('/').map_or(0, |slash| slash + 1));
            let repository = folder.strip_suffix('/').filter(|id| id.contains('/') && !Path::new(id).exists());
            let place = match repository.map(Repository::named).transpose()?.flatten() {
                Some(repository) => Place::Hub(repository),
                None if path.is_file() => Place::Folder(folder.into()),
                None => bail!("there is no such file"),
            };
            return Ok(Self { place, gguf: Some(name.into()) });
        }
        ensure!(
            !path.is_file(),
            "it is a file; name one that ends in .gguf, or a folder that holds config.json and safetensors weights"
        );
        match Repository::named(source)? {
            Some(repository) => Ok(Self { place: Place::Hub(repository), gguf: None }),
            None => bail!("it is neither a folder, a Hugging Face id such as OWNER/NAME, nor synthetic:NAME"),
        }
    }
}

impl Place {
    /// With its path, for messages. `None` if the model has no such file.
    fn open(&self, name: &str, shelf: Option<&mut Shelf>, secrets: &[PathBuf]) -> Result<Option<(String, File)>> {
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
        if let Some(shelf) = shelf {
            shelf.note(&target, &file.metadata().with_context(context)?);
        }
        Ok(Some((path.display().to_string(), file)))
    }

    fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(repository) => repository.lacks(name),
        }
    }
}
