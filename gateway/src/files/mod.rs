//! Tenants' files and batches on the disk. Nothing of them is cached, so a gateway that takes over has nothing to load.
//!
//! `files/` in the state directory has a folder for each tenant, and `partial/` for the uploads under way.

mod appender;
mod folder;
mod records;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use standfast_store::Owner;
use tokio::sync::Semaphore;

pub use self::appender::Appender;
pub use self::folder::Folder;
pub use self::records::{BATCH_PREFIX, Batch, Ending, FILE_PREFIX, Progress, StoredFile, make_id};
use crate::error::ApiError;
use crate::tenants::TenantSemaphore;

const PARTIAL: &str = "partial";
/// The threads that may wait for the disk at once.
const THREADS: usize = 8;

pub struct Files {
    root: PathBuf,
    threads: Arc<Semaphore>,
    /// One permit for each folder.
    turns: TenantSemaphore,
}

impl Files {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            root: state_dir.join("files"),
            threads: Arc::new(Semaphore::new(THREADS)),
            turns: TenantSemaphore::new(1),
        }
    }

    /// Does `work` that waits for the disk on another thread. It is done even if the future is dropped. An [`ApiError`]
    /// is passed on, and any other error is the store's.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        run_with(vec![Arc::clone(&self.threads)], work).await
    }

    /// The same, while nobody else uses the owner's folder.
    pub async fn in_folder<T: Send + 'static>(
        &self,
        owner: &Owner,
        work: impl FnOnce(&Folder) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let digest = Sha256::digest(format!("{} {}", owner.since_ms, owner.tenant));
        self.in_named_folder(&hex::encode(&digest[..16]), work).await
    }

    pub async fn in_named_folder<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Folder) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (path, partial) = (self.root.join(name), self.root.join(PARTIAL));
        let open_and_work = move || {
            // The state directory itself is not made, since its keeper restores that.
            for folder in [path.parent().expect("it was joined"), &partial, &path] {
                match DirBuilder::new().mode(0o700).create(folder) {
                    Ok(()) => fs::File::open(folder.join(".."))?.sync_all()?,
                    Err(_) if folder.is_dir() => {}
                    Err(error) => return Err(error.into()),
                }
            }
            work(&Folder::lock(path)?)
        };
        run_with(vec![self.turns.of(name), Arc::clone(&self.threads)], open_and_work).await
    }

    /// A place for something that is of use only while its request lasts. It exists after [`Self::in_folder`].
    pub fn partial(&self, name: &str) -> PathBuf {
        self.root.join(PARTIAL).join(name)
    }

    /// Removes the partial files that have not changed for `age`, and returns the names of the tenants' folders.
    pub async fn sweep(&self, age: Duration) -> Result<Vec<String>, ApiError> {
        let root = self.root.clone();
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        self.run(move || {
            for entry in entries(&root.join(PARTIAL)) {
                if entry
                    .metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|time| time.elapsed().is_ok_and(|idle| idle > age))
                {
                    fs::remove_file(entry.path())?;
                }
            }
            Ok(entries(&root)
                .flat_map(|entry| entry.file_name().into_string())
                .filter(|name| name != PARTIAL)
                .collect())
        })
        .await
    }
}

/// It waits in a task of its own, since a connection's task is not polled while its client does not read.
async fn run_with<T: Send + 'static>(
    semaphores: Vec<Arc<Semaphore>>,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    let queued = async move {
        let mut permits = Vec::new();
        for semaphore in semaphores {
            permits.push(semaphore.acquire_owned().await);
        }
        tokio::task::spawn_blocking(work).await
    };
    let outcome = tokio::spawn(queued).await.flatten().map_err(|_| ApiError::Failed)?;
    outcome.map_err(|error| error.downcast().unwrap_or_else(|error| ApiError::Store(format!("{error:#}"))))
}
