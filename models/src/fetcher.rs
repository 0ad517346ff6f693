//! The fetcher process: it downloads and opens the files that a loader asks for, and reads none of them.
//!
//! So the process that has the network and `HF_TOKEN` is never the one that parses a checkpoint.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use standfast_control::{FetchCommand, handle};
use standfast_ipc::Link;

use crate::checkpoint::INDEX_FILE;
use crate::config::{pooling, quantized};
use crate::fetch_protocol::{FetchRequest, FetchResponse};
use crate::gguf;
use crate::hub::{self, Repository, Start};
use crate::version::{self, Version};
use crate::weight_cache::WeightCache;

/// With the weights and [`pooling::SETTINGS_FILES`], all that a loader may have. A model's folder can hold anything else.
const TEXT_FILES: [&str; 11] = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    INDEX_FILE,
    quantized::MODEL_OPT_FILE,
    pooling::MODULES_FILE,
    pooling::POOLING_FILE,
    pooling::MODEL_FILE,
];

/// Where a model's files are.
struct Source {
    location: Location,
    /// Unless it is a checkpoint.
    gguf: Option<Gguf>,
}

enum Gguf {
    /// Any of the model's files.
    Named(String),
    /// Such as `Q4_K_M`, and only on the hub.
    Tagged(String),
}

enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

/// Serves one loader.
struct Fetcher<'a> {
    /// As the operator wrote it.
    name: String,
    source: Result<Source, String>,
    /// The names of the source's GGUF files, once the loader has asked for them.
    gguf_parts: Vec<String>,
    cache: Option<WeightCache>,
    secrets: &'a [PathBuf],
    version: Version,
}

/// Answers until the loader has gone. `secrets` are canonical paths, which no link in a checkpoint may lead to.
pub fn fetch(loader: &Link, command: FetchCommand, secrets: &[PathBuf]) -> Result<()> {
    let mut fetcher = Fetcher {
        version: Version { link: version::link_of(&command.source), ..Version::default() },
        source: Source::locate(&command.source).map_err(|error| format!("{error:#}")),
        gguf_parts: Vec::new(),
        cache: command.cache.map(|(folder, bytes_max)| WeightCache::new(folder, bytes_max)).transpose()?,
        name: command.source,
        secrets,
    };
    while let Some((request, _)) = loader.receive()? {
        let (response, file) =
            fetcher.respond(request).unwrap_or_else(|error| (FetchResponse::Failed(format!("{error:#}")), None));
        loader.send(&response, file.as_ref().map(|file| (handle::FILE, file.as_fd())).as_slice())?;
    }
    Ok(())
}

impl Fetcher<'_> {
    fn respond(&mut self, request: FetchRequest) -> Result<(FetchResponse, Option<File>)> {
        if let FetchRequest::HasChanged(version) = &request {
            return Ok((FetchResponse::Changed(self.has_changed(&serde_json::from_str(version)?)?), None));
        }
        let file = match (request, self.source()?.gguf.is_some(), &mut self.cache) {
            (FetchRequest::CountGgufParts, ..) => {
                self.gguf_parts = self.source()?.gguf_parts()?;
                return Ok((FetchResponse::Count(self.gguf_parts.len()), None));
            }
            (FetchRequest::GgufStart(part), ..) => return self.open_start(&self.gguf_part(part)?),
            (FetchRequest::Gguf(part), ..) => return self.open(&self.gguf_part(part)?),
            (FetchRequest::File(name), false, _) => {
                ensure!(is_of_checkpoint(&name), "{name} is not a name for a file of a checkpoint");
                return self.open(&name);
            }
            (FetchRequest::Finish, ..) => return Ok((FetchResponse::Version(self.finish()?), None)),
            (FetchRequest::FindCached { cache_key }, _, Some(cache)) => cache.find(&cache_key),
            (FetchRequest::BeginCached { cache_key, bytes }, _, Some(cache)) => cache.begin(&cache_key, bytes)?,
            (FetchRequest::CommitCached, _, Some(cache)) => cache.commit().map(|()| None)?,
            _ => None,
        };
        Ok((
            if file.is_some() { FetchResponse::Found(String::new()) } else { FetchResponse::Absent(String::new()) },
            file,
        ))
    }

    fn source(&self) -> Result<&Source> {
        self.source.as_ref().map_err(|message| anyhow!("{message}"))
    }

    fn gguf_part(&self, part: usize) -> Result<String> {
        self.gguf_parts.get(part).cloned().with_context(|| format!("the model has no part {part}"))
    }

    fn open_start(&self, name: &str) -> Result<(FetchResponse, Option<File>)> {
        let location = &self.source()?.location;
        let start = match location {
            Location::Folder(_) => location.find(name)?.map(|_| Start::AtHand),
            Location::Hub(repository) => repository.fetch_start(name, gguf::HEADER_MAX.0)?,
        };
        Ok(match start.with_context(|| location.missing_message(name))? {
            Start::AtHand => (FetchResponse::Absent(String::new()), None),
            Start::Downloaded(file) => (FetchResponse::Found(name.into()), Some(file)),
        })
    }

    fn open(&mut self, name: &str) -> Result<(FetchResponse, Option<File>)> {
        let location = &self.source()?.location;
        let Some(path) = location.find(name)? else {
            let message = location.missing_message(name);
            self.version.files.push((name.into(), None));
            return Ok((FetchResponse::Absent(message), None));
        };
        let (file, stamp) = open_unless_secret(&path, self.secrets)?;
        let identity = match location {
            Location::Folder(_) => Some(stamp.clone()),
            Location::Hub(repository) => repository.etag(name)?,
        };
        self.version.files.push((name.into(), identity));
        self.cache.iter_mut().for_each(|cache| cache.add_input(&stamp));
        Ok((FetchResponse::Found(path.display().to_string()), Some(file)))
    }

    fn finish(&mut self) -> Result<String> {
        if let Location::Hub(repository) = &self.source()?.location {
            repository.record_revision();
            self.version.commit = repository.commit().map(String::from);
        }
        Ok(serde_json::to_string(&self.version)?)
    }

    fn has_changed(&self, version: &Version) -> Result<bool> {
        let (folder, gguf) = split_gguf(&self.name).unzip();
        // It has come by way of a loader.
        let is_allowed = |name: &str| {
            is_of_checkpoint(name) || Some(name) == gguf || gguf::is_named(name) && hub::is_path(name)
        };
        ensure!(version.files.iter().all(|(name, _)| is_allowed(name)), "its list of files is damaged");
        match (&version.commit, self.source().map(|source| &source.location)) {
            // The name of a folder that has been deleted may look like an id on the hub.
            (None, _) => version.differs_from_folder(&self.name, Path::new(folder.unwrap_or(&self.name))),
            (Some(_), Ok(Location::Hub(repository))) => version.differs_from_hub(repository),
            (Some(_), folder) => folder.map(|_| true),
        }
    }
}

fn is_of_checkpoint(name: &str) -> bool {
    // These characters would lead out of a folder, or to another URL.
    let is_shard = name.ends_with(".safetensors") && !name.contains(['/', '\\', '?', '#', '%']);
    is_shard || TEXT_FILES.contains(&name) || pooling::SETTINGS_FILES.contains(&name)
}

/// The folder, with its last slash, and the name, if the source is a GGUF file.
fn split_gguf(source: &str) -> Option<(&str, &str)> {
    let is_file = gguf::is_named(source) && !Path::new(source).is_dir();
    is_file.then(|| source.split_at(source.rfind('/').map_or(0, |slash| slash + 1)))
}

/// Returns the file and its [`version::stamp`].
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
            return Ok(Self { location: Location::folder(path)?, gguf: None });
        }
        if let Some((folder, name)) = split_gguf(source) {
            if let Some((repository, name)) = file_on_hub(source)? {
                return Ok(Self { location: Location::Hub(repository.into()), gguf: Some(Gguf::Named(name.into())) });
            }
            ensure!(path.is_file(), "there is no such file");
            return Ok(Self { location: Location::Folder(folder.into()), gguf: Some(Gguf::Named(name.into())) });
        }
        ensure!(
            !path.is_file(),
            "it is a file; name one that ends in .gguf, or a folder that holds config.json and safetensors weights"
        );
        let (id, tag) = source.split_once(':').filter(|(id, tag)| id.contains('/') && !tag.is_empty()).unzip();
        let repository = Repository::named(id.unwrap_or(source))?.context(
            "it is neither a folder, a Hugging Face id such as OWNER/NAME or OWNER/NAME:Q4_K_M, nor synthetic:NAME",
        )?;
        Ok(Self { location: Location::Hub(repository.into()), gguf: tag.map(|tag| Gguf::Tagged(tag.into())) })
    }

    fn gguf_parts(&self) -> Result<Vec<String>> {
        match (&self.gguf, &self.location) {
            (Some(Gguf::Named(name)), _) => gguf::parts(name),
            (Some(Gguf::Tagged(tag)), Location::Hub(repository)) => {
                repository.choose_files(|names| gguf::parts(gguf::with_tag(names, tag)?))
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// For `OWNER/NAME/PATH` or `OWNER/NAME@REVISION/FILE`, unless there is such a folder. A revision may have slashes.
fn file_on_hub(source: &str) -> Result<Option<(Repository, &str)>> {
    let mut slashes = source.match_indices('/').map(|(at, _)| at).skip(1);
    let Some(slash) = (if source.contains('@') { slashes.last() } else { slashes.next() }) else {
        return Ok(None);
    };
    let (id, name) = (&source[..slash], &source[slash + 1..]);
    if Path::new(id).exists() || !hub::is_path(name) {
        return Ok(None);
    }
    Ok(Repository::named(id)?.map(|repository| (repository, name)))
}

impl Location {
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

    fn missing_message(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) if folder.as_os_str().is_empty() => format!("the working directory has no {name}"),
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(repository) => repository.missing_message(name),
        }
    }
}
