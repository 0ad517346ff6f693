//! Models on Hugging Face, through the cache that its other clients use.

use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use crate::checkpoint::{INDEX_FILE, SINGLE_FILE};
use crate::gguf;

pub struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    endpoint: String,
    revision: String,
    /// Set by the first file, so that a push in the middle of a download cannot mix two commits.
    commit: OnceLock<String>,
    /// Why only the cache is used, if so.
    offline: OnceLock<&'static str>,
}

impl Repository {
    /// `None` if `source` does not have the form `[OWNER/]NAME[@REVISION]`.
    pub fn named(source: &str) -> Result<Option<Self>> {
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        let is_name = |name: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
        };
        if !id.splitn(2, '/').chain(revision.split('/')).all(is_name) {
            return Ok(None);
        }
        let client = HFClientBuilder::new().retry_max_attempts(3).retry_base_delay(Duration::from_millis(200));
        let client = client.build_sync().map_err(|error| anyhow!("cannot use HF_ENDPOINT or the network: {error}"))?;
        let is_on = |value: String| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str());
        let offline = match env::var("HF_HUB_OFFLINE").is_ok_and(is_on) {
            true => OnceLock::from("HF_HUB_OFFLINE is set"),
            false => OnceLock::new(),
        };
        let (owner, name) = hf_hub::split_id(id);
        Ok(Some(Self {
            client: client.model(owner, name),
            endpoint: env::var("HF_ENDPOINT").unwrap_or("Hugging Face".into()),
            revision: revision.into(),
            commit: OnceLock::new(),
            offline,
        }))
    }

    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let outage = match self.download(name) {
            Some(Ok(path)) => {
                // The cache keeps a file at `snapshots/COMMIT/NAME`.
                if let Some(commit) = path.parent().and_then(|folder| folder.file_name()?.to_str()) {
                    self.commit.get_or_init(|| commit.into());
                }
                return Ok(Some(path));
            }
            Some(Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. })) => return Ok(None),
            Some(Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. })) => {
                bail!(
                    "there is no such folder, and Hugging Face has no such model or refuses access to it; \
                 check the id, and set HF_TOKEN if the model is private or gated"
                )
            }
            Some(Err(error)) => anyhow!(error).root_cause().to_string(),
            None => "it does not answer".into(),
        };
        // The cache cannot tell an optional file that does not exist from one that was never fetched. Once it has
        // the weights it has all the others too, because the weights are fetched last.
        if self.has_cached_weights(name) && self.offline.set("Hugging Face cannot be reached").is_ok() {
            eprintln!("Using the cached model, because {} failed: {outage}", self.endpoint);
            return self.fetch(name);
        }
        bail!("cannot download {name} from {}: {outage}", self.endpoint)
    }

    fn revision(&self) -> &str {
        self.commit.get().unwrap_or(&self.revision)
    }

    /// `None` if the hub falls silent. The client has no timeouts of its own, so it is then left behind on its thread.
    fn download(&self, name: &str) -> Option<Result<PathBuf, HFError>> {
        let (client, revision, offline) =
            (self.client.clone(), self.revision().to_owned(), self.offline.get().is_some());
        let (news, inbox) = mpsc::channel();
        let bar = Bar { name: name.into(), bar: OnceLock::new(), news: news.clone() };
        thread::spawn(move || {
            let download = client.download_file().filename(bar.name.clone()).revision(revision);
            news.send(Some(download.local_files_only(offline).progress(bar).send()))
        });
        let seconds =
            |variable, default| env::var(variable).ok().and_then(|value| value.parse().ok()).unwrap_or(default);
        let mut patience_s = seconds("HF_HUB_ETAG_TIMEOUT", 10);
        loop {
            match inbox.recv_timeout(Duration::from_secs(patience_s)).ok()? {
                None => patience_s = seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60),
                outcome => return outcome,
            }
        }
    }

    pub fn lacks(&self, name: &str) -> String {
        match (self.offline.get(), self.commit.get()) {
            (Some(reason), _) => format!("{name} is not in the Hugging Face cache, and {reason}"),
            (None, Some(_)) => format!("its repository has no {name}"),
            (None, None) => format!(
                "there is no such folder, and Hugging Face has no {name} for this id at revision `{}`",
                self.revision
            ),
        }
    }

    fn has_cached_weights(&self, wanted: &str) -> bool {
        let cached = |name| self.client.download_file().filename(name).revision(self.revision()).local_files_only(true);
        let weights = if gguf::is_named(wanted) { &[wanted][..] } else { &[SINGLE_FILE, INDEX_FILE] };
        weights.iter().any(|&name| cached(name).send().is_ok())
    }
}

/// Drawn on a terminal only, and only once bytes move. A log gets one line for each download instead.
struct Bar {
    name: String,
    bar: OnceLock<ProgressBar>,
    /// Gets a `None` for each sign of life.
    news: mpsc::Sender<Option<Result<PathBuf, HFError>>>,
}

impl Bar {
    fn start(&self, total_bytes: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg:28} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::new(total_bytes).with_style(style.expect("the template is valid"));
        if bar.is_hidden() {
            eprintln!("Downloading {} ({})", self.name, bytesize::ByteSize(total_bytes));
        }
        bar.with_message(self.name.clone())
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let _ = self.news.send(None);
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if let [file] = &files[..] => {
                (file.bytes_completed, file.total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Complete) if let Some(bar) = self.bar.get() => return bar.finish(),
            _ => return,
        };
        if done < total {
            self.bar.get_or_init(|| self.start(total)).set_position(done);
        }
    }
}
