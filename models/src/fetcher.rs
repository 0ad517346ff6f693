//! The fetcher process: it downloads and opens the files that a loader asks for, and reads none of them.
//!
//! So the process that has the network and `HF_TOKEN` is never the one that parses a checkpoint.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use standfast_control::FetchOrder;
use standfast_ipc::Link;

use crate::checkpoint::INDEX_FILE;
use crate::hub::Repository;
use crate::shelf::Shelf;
use crate::version::{self, Version};
use crate::{gguf, sentences};

/// With the weights and [`sentences::SETTINGS_FILES`], all that a loader may have. A model's folder can hold anything else.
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
    sentences::MODEL_FILE,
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
    /// The model has loaded. What is the version of the files that it was given?
    Finish,
    /// Is the source now other than this version?
    HasChanged(String),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Its path, for messages. Handles: the file.
    Found(String),
    /// How to say so.
    Absent(String),
    Failed(String),
    Version(String),
    Changed(bool),
}

/// Where a model's files are.
struct Source {
    place: Place,
    /// The name of its one file, if it is not a checkpoint.
    gguf: Option<String>,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

/// The answers to one loader.
struct Fetcher<'a> {
    /// As the operator wrote it.
    name: String,
    source: Result<Source, String>,
    shelf: Option<Shelf>,
    secrets: &'a [PathBuf],
    version: Version,
}

/// Answers until the loader has gone. `secrets` are canonical paths, which no link in a checkpoint may lead to.
pub fn fetch(loader: &Link, order: FetchOrder, secrets: &[PathBuf]) -> Result<()> {
    let mut fetcher = Fetcher {
        version: Version { link: version::link_of(&order.source), ..Version::default() },
        source: Source::locate(&order.source).map_err(|error| format!("{error:#}")),
        shelf: order.cache.map(|(folder, bytes_max)| Shelf::new(folder, bytes_max)).transpose()?,
        name: order.source,
        secrets,
    };
    while let Some((question, _)) = loader.receive()? {
        let (answer, file) =
            fetcher.answer(question).unwrap_or_else(|error| (Answer::Failed(format!("{error:#}")), None));
        loader.send(&answer, file.as_ref().map(File::as_fd).as_slice())?;
    }
    Ok(())
}

impl Fetcher<'_> {
    fn answer(&mut self, question: Question) -> Result<(Answer, Option<File>)> {
        if let Question::HasChanged(version) = &question {
            return Ok((Answer::Changed(self.has_changed(&serde_json::from_str(version)?)?), None));
        }
        let file = match (question, self.source()?.gguf.clone(), &mut self.shelf) {
            (Question::Gguf, Some(name), _) => match self.open(&name)? {
                (Answer::Absent(lack), _) => bail!(lack),
                found => return Ok(found),
            },
            (Question::File(name), None, _) => {
                ensure!(is_of_checkpoint(&name), "{name} is not a name for a file of a checkpoint");
                return self.open(&name);
            }
            (Question::Finish, ..) => return Ok((Answer::Version(self.finish()?), None)),
            (Question::FindImage { recipe }, _, Some(shelf)) => shelf.find(&recipe),
            (Question::BeginImage { recipe, bytes }, _, Some(shelf)) => shelf.begin(&recipe, bytes)?,
            (Question::KeepImage, _, Some(shelf)) => shelf.keep().map(|()| None)?,
            _ => None,
        };
        Ok((if file.is_some() { Answer::Found(String::new()) } else { Answer::Absent(String::new()) }, file))
    }

    fn source(&self) -> Result<&Source> {
        self.source.as_ref().map_err(|message| anyhow!("{message}"))
    }

    fn open(&mut self, name: &str) -> Result<(Answer, Option<File>)> {
        let place = &self.source()?.place;
        let Some(path) = place.find(name)? else {
            let lack = place.lacks(name);
            self.version.files.push((name.into(), None));
            return Ok((Answer::Absent(lack), None));
        };
        let (file, stamp) = open_unless_secret(&path, self.secrets)?;
        let identity = match place {
            Place::Folder(_) => Some(stamp.clone()),
            Place::Hub(repository) => repository.etag(name)?,
        };
        self.version.files.push((name.into(), identity));
        self.shelf.iter_mut().for_each(|shelf| shelf.note(&stamp));
        Ok((Answer::Found(path.display().to_string()), Some(file)))
    }

    fn finish(&mut self) -> Result<String> {
        if let Place::Hub(repository) = &self.source()?.place {
            repository.record_revision();
            self.version.commit = repository.commit().map(String::from);
        }
        Ok(serde_json::to_string(&self.version)?)
    }

    fn has_changed(&self, version: &Version) -> Result<bool> {
        let (folder, gguf) = split_gguf(&self.name).unzip();
        // It has come by way of a loader.
        let is_allowed = |name: &str| is_of_checkpoint(name) || Some(name) == gguf;
        ensure!(version.files.iter().all(|(name, _)| is_allowed(name)), "its list of files is damaged");
        match (&version.commit, self.source().map(|source| &source.place)) {
            // The name of a folder that has been deleted may look like an id on the hub.
            (None, _) => version.differs_from_folder(&self.name, Path::new(folder.unwrap_or(&self.name))),
            (Some(_), Ok(Place::Hub(repository))) => version.differs_from_hub(repository),
            (Some(_), folder) => folder.map(|_| true),
        }
    }
}

fn is_of_checkpoint(name: &str) -> bool {
    // These characters would lead out of a folder, or to another URL.
    let is_shard = name.ends_with(".safetensors") && !name.contains(['/', '\\', '?', '#', '%']);
    is_shard || TEXT_FILES.contains(&name) || sentences::SETTINGS_FILES.contains(&name)
}

/// The folder, with its last slash, and the name, if the source is a GGUF file.
fn split_gguf(source: &str) -> Option<(&str, &str)> {
    let is_file = gguf::is_named(source) && !Path::new(source).is_dir();
    is_file.then(|| source.split_at(source.rfind('/').map_or(0, |slash| slash + 1)))
}

/// With its stamp.
fn open_unless_secret(path: &Path, secrets: &[PathBuf]) -> Result<(File, String)> {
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
    let stamp = version::stamp(&target, &file.metadata().with_context(context)?);
    Ok((file, stamp))
}

impl Source {
    fn locate(source: &str) -> Result<Self> {
        let path = Path::new(source);
        if path.is_dir() {
            return Ok(Self { place: Place::folder(path)?, gguf: None });
        }
        if let Some((folder, name)) = split_gguf(source) {
            let repository = folder.strip_suffix('/').filter(|id| id.contains('/') && !Path::new(id).exists());
            let place = match repository.map(Repository::named).transpose()?.flatten() {
                Some(repository) => Place::Hub(repository.into()),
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
            Some(repository) => Ok(Self { place: Place::Hub(repository.into()), gguf: None }),
            None => bail!("it is neither a folder, a Hugging Face id such as OWNER/NAME, nor synthetic:NAME"),
        }
    }
}

impl Place {
    /// Links are followed once, so that one that is switched in the middle of a load cannot mix two checkpoints.
    fn folder(path: &Path) -> Result<Self> {
        Ok(Self::Folder(path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?))
    }

    /// `None` if the model has no such file.
    fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            // A broken link counts as present, so that opening it reports the damage.
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())),
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(repository) => repository.lacks(name),
        }
    }
}
