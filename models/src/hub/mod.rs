//! Models on Hugging Face, through the cache that its other clients use.

mod cache;
mod client;
mod download;
mod environment;
mod retry;

use std::cell::OnceCell;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use self::cache::{Cache, is_commit};
use self::client::{Client, Failure, Remote};
use self::retry::Retries;
use crate::checkpoint::{INDEX_FILE, SINGLE_FILE};
use crate::config::pooling::{MODEL_FILE, MODULES_FILE, SETTINGS_FILES};
use crate::config::quantized::MODEL_OPT_FILE;

/// If a cache has merely never fetched one of these, the result is an error or the same answers. Without any other
/// file, a model could answer differently and nobody would know.
const SAFE_TO_MISS: [&str; 5] = [SINGLE_FILE, INDEX_FILE, MODEL_OPT_FILE, "chat_template.jinja", "special_tokens_map.json"];
/// Few clients fetch these, and few encoders are changed by them. To refuse would stop nearly every encoder offline.
const SELDOM_NEEDED: [&str; 3] = [MODEL_FILE, SETTINGS_FILES[1], SETTINGS_FILES[2]];

pub struct Repository {
    /// `None` with `HF_HUB_OFFLINE`.
    client: Option<Client>,
    cache: Cache,
    revision: String,
    /// Set by the first file, so that a push in the middle of a download cannot mix two commits.
    commit: OnceCell<String>,
    /// Set once the hub has failed. From then on it is asked only for what the cache does not know.
    outage: OnceCell<()>,
}

/// What is known of a file without downloading it.
enum Entry {
    Cached(PathBuf),
    Remote(Remote),
    Absent,
}

pub enum Start {
    /// All of the file is in the cache.
    AtHand,
    Downloaded(File),
}

impl Repository {
    /// `None` if `source` does not have the form `[OWNER/]NAME[@REVISION]`.
    pub fn named(source: &str) -> Result<Option<Self>> {
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        if !id.splitn(2, '/').chain(revision.split('/')).all(is_name) {
            return Ok(None);
        }
        Ok(Some(Self {
            client: (!environment::is_offline()).then(|| Client::new(id)).transpose()?,
            cache: Cache::new(&environment::cache_folder()?, id),
            revision: revision.into(),
            commit: if is_commit(revision) { OnceCell::from(revision.to_owned()) } else { OnceCell::new() },
            outage: OnceCell::new(),
        }))
    }

    /// `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let remote = match self.look_up(name, Retries::default())? {
            Entry::Cached(path) => return Ok(Some(path)),
            Entry::Absent => return Ok(None),
            Entry::Remote(remote) => remote,
        };
        let client = self.client.as_ref().expect("it has been asked");
        let path = download::download(client, &self.cache, name, &remote);
        path.map(Some).with_context(|| format!("cannot download {name} from {}", client.endpoint()))
    }

    /// The first `bytes` of a file, from which its download goes on. `None` if the model has no such file.
    pub fn fetch_start(&self, name: &str, bytes: u64) -> Result<Option<Start>> {
        let remote = match self.look_up(name, Retries::default())? {
            Entry::Cached(_) => return Ok(Some(Start::AtHand)),
            Entry::Absent => return Ok(None),
            Entry::Remote(remote) => remote,
        };
        let client = self.client.as_ref().expect("it has been asked");
        let file = download::download_start(client, &self.cache, name, &remote, bytes)
            .with_context(|| format!("cannot download {name} from {}", client.endpoint()))?;
        Ok(Some(file.map_or(Start::AtHand, Start::Downloaded)))
    }

    /// `choose` is given the names of all files or, if the hub cannot be used, of those in the cache.
    pub fn choose_files(&self, choose: impl Fn(&[String]) -> Result<Vec<String>>) -> Result<Vec<String>> {
        let from_cache = || {
            let commit = self.known_commit();
            let chosen = choose(&commit.as_ref().map(|commit| self.cache.names(commit)).unwrap_or_default())?;
            commit.into_iter().for_each(|commit| _ = self.commit.set(commit));
            anyhow::Ok(chosen)
        };
        let Some(client) = &self.client else {
            return from_cache().context("HF_HUB_OFFLINE is set, and in the Hugging Face cache");
        };
        let mut retries = Retries::default();
        loop {
            let failure = match client.list(&self.revision) {
                Ok((commit, names)) => {
                    self.pin(&commit);
                    return choose(&names);
                }
                Err(Failure::NoRevision) => bail!("Hugging Face has no revision `{}` for this id", self.revision),
                Err(failure) => failure,
            };
            if let Ok(chosen) = from_cache() {
                self.note_outage(client, &failure);
                return Ok(chosen);
            }
            if let Err(failure) = retries.wait(failure, "the list of files") {
                bail!("cannot list its files at {}: {failure}", client.endpoint());
            }
        }
    }

    /// Names the file's contents, at the cost of at most one request. `None` if the model has no such file.
    pub fn etag(&self, name: &str) -> Result<Option<String>> {
        Ok(match self.look_up(name, Retries::none())? {
            // Where there are no symbolic links, only the commit tells.
            Entry::Cached(path) => cache::etag_of(&path).or(self.commit().map(String::from)),
            Entry::Remote(remote) => Some(remote.etag),
            Entry::Absent => None,
        })
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// Call it once the model has loaded. Until then the revision names the last commit that did, for a start offline.
    pub fn record_revision(&self) {
        if let Some(commit) = self.commit().filter(|_| self.client.is_some() && self.outage.get().is_none()) {
            self.cache.set_ref(&self.revision, commit);
        }
    }

    pub fn missing_message(&self, name: &str) -> String {
        match (&self.client, self.outage.get(), self.commit()) {
            (None, ..) => format!("{name} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set"),
            (_, Some(()), _) => format!("{name} is not in the Hugging Face cache, and Hugging Face cannot be used"),
            (.., Some(commit)) if commit != self.revision => format!("its repository has no {name}"),
            _ => format!(
                "there is no such folder, and Hugging Face has no {name} for this id at revision `{}`",
                self.revision
            ),
        }
    }

    fn look_up(&self, name: &str, mut retries: Retries) -> Result<Entry> {
        if let Some(path) = self.commit().and_then(|commit| self.cache.file(commit, name)) {
            return Ok(Entry::Cached(path));
        }
        let Some(client) = &self.client else {
            return self
                .look_up_in_cache(name)
                .with_context(|| format!("{}{}", self.missing_message(name), self.unknown_file_message(name)));
        };
        if let Some(entry) = self.outage.get().and_then(|()| self.look_up_in_cache(name)) {
            return Ok(entry);
        }
        loop {
            let failure = match client.head(self.commit().unwrap_or(&self.revision), name) {
                Ok(remote) => {
                    let commit = self.pin(&remote.commit);
                    let cached = self.cache.file(commit, name);
                    return Ok(cached.map_or(Entry::Remote(Remote { commit: commit.into(), ..remote }), Entry::Cached));
                }
                Err(Failure::NoFile { commit }) => {
                    if let Some(commit) = commit.map(|commit| self.pin(&commit)).or(self.commit()) {
                        self.cache.mark_absent(commit, name);
                    }
                    return Ok(Entry::Absent);
                }
                Err(Failure::NoRevision) => {
                    bail!("there is no such folder, and Hugging Face has no revision `{}` for this id", self.revision)
                }
                Err(failure) => failure,
            };
            if let Some(entry) = self.look_up_in_cache(name) {
                self.note_outage(client, &failure);
                return Ok(entry);
            }
            if let Err(failure) = retries.wait(failure, name) {
                bail!(
                    "cannot download {name} from {}: {failure}{}",
                    client.endpoint(),
                    self.unknown_file_message(name)
                );
            }
        }
    }

    fn note_outage(&self, client: &Client, failure: &Failure) {
        if self.outage.set(()).is_ok() {
            tracing::warn!("using the cached model, because {} failed: {failure}", client.endpoint());
        }
    }

    fn known_commit(&self) -> Option<String> {
        self.commit().map(String::from).or_else(|| self.cache.read_ref(&self.revision))
    }

    fn pin(&self, commit: &str) -> &str {
        self.commit.get_or_init(|| {
            if self.cache.read_ref(&self.revision).is_none() {
                self.cache.set_ref(&self.revision, commit);
            }
            commit.into()
        })
    }

    /// `None` if the cache cannot tell whether the model has this file.
    fn look_up_in_cache(&self, name: &str) -> Option<Entry> {
        let commit = self.known_commit()?;
        // Without weights the hub is needed anyway, and can be asked for the rest too.
        let has_weights = || [SINGLE_FILE, INDEX_FILE].iter().any(|name| self.cache.file(&commit, name).is_some());
        let is_used_alone = self.client.is_none() || has_weights();
        let is_whole = || self.cache.seems_whole(&commit) && has_weights();
        let entry = match self.cache.file(&commit, name) {
            Some(path) => Entry::Cached(path),
            None if self.cache.is_marked_absent(&commit, name) => Entry::Absent,
            None if is_used_alone && SAFE_TO_MISS.contains(&name) => Entry::Absent,
            None if self.cache.is_listed(&commit, name) == Some(true) => return None,
            // The wrong pooling spoils every vector, so that file needs a mark.
            None if is_optional(name) && name != MODULES_FILE && is_whole() => Entry::Absent,
            None if is_used_alone && SELDOM_NEEDED.contains(&name) => {
                tracing::warn!(
                    "going on without {name}, which was never fetched; a start with access to the hub fetches it"
                );
                Entry::Absent
            }
            None => return None,
        };
        self.commit.get_or_init(|| commit);
        Some(entry)
    }

    /// Why a file that a model need not have is missed, and what to do about it.
    fn unknown_file_message(&self, name: &str) -> String {
        match self.commit().filter(|_| is_optional(name)) {
            Some(commit) => format!(
                ". The cache does not say whether the model has that file, and its answers depend on it. Start once \
                 with access to Hugging Face or, if no file is missing from {}, serve that folder",
                self.cache.snapshot(commit).display()
            ),
            None => String::new(),
        }
    }
}

fn is_optional(name: &str) -> bool {
    name.ends_with(".json") && !name.ends_with("/config.json") && !["config.json", "tokenizer.json"].contains(&name)
}

/// Whether it names a file within a repository, and leads nowhere else.
pub fn is_path(path: &str) -> bool {
    path.split('/').all(|step| !["", ".", ".."].contains(&step) && !step.contains(char::is_control))
}

/// Whether it is fit to be one step of a path or a URL.
fn is_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
