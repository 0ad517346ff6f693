//! How the keeper starts the children that confine themselves: loaders and executors.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::{env, io, thread};

use standfast_control::{FetchCommand, LoadCommand, NodeRole, handle};
use standfast_ipc::Link;
use standfast_sandbox::{DRIVER_PATHS, Profile, Support};

use super::child::{self, Child, Environment, Event};
use super::mps_control::PIPES;
use crate::settings::Settings;

/// The only variables that they inherit. It is an allowlist because credentials go by too many names.
const VARIABLES: [&str; 7] =
    ["GLIBC_TUNABLES", "HOME", "NO_COLOR", "RUST_BACKTRACE", "STANDFAST_LOG", "STANDFAST_LOG_FORMAT", DRIVER_PATHS];
const VARIABLE_PREFIXES: [&str; 5] = ["CUDA_", "LD_", "MALLOC_", "RAYON_", "SOFT_GPU_"];

#[derive(Default)]
pub struct Sandbox {
    is_off: bool,
    /// Its executors are relays, which need the network and so stay unconfined.
    pub is_front: bool,
    /// The canonical paths that the sandbox hides.
    secrets: Vec<PathBuf>,
    weight_cache: Option<PathBuf>,
}

impl Sandbox {
    pub fn new(settings: &Settings, state_dir: &Path) -> Self {
        let secrets = settings.secret_files.iter().cloned().chain([state_dir.into()]).chain(hub_tokens());
        // One that has no such path, such as a pipe, cannot be reached by a path either.
        Self {
            is_off: settings.no_sandbox,
            is_front: settings.node_role() == NodeRole::Front,
            secrets: secrets.filter_map(|path| path.canonicalize().ok()).collect(),
            weight_cache: settings.weight_cache.clone(),
        }
    }

    /// Says in the log what is not enforced.
    pub fn log_gaps(&self, uses_gpu: bool) {
        if self.is_off {
            tracing::warn!("executors and loaders run without a sandbox, as --no-sandbox asks");
        } else if let Some(gap) = Support::probe().gap(if uses_gpu { Profile::Gpu } else { Profile::Cpu }) {
            tracing::warn!("{gap}");
        }
    }

    pub fn spawn(&self, role: &str, environment: &Environment, events: &Sender<Event>) -> io::Result<Child> {
        let mut command = self.command(role);
        if !self.is_off {
            // Every process that uses a GPU has this variable, even one that runs without MPS.
            let profile = if environment.iter().any(|&(name, _)| name == PIPES) { Profile::Gpu } else { Profile::Cpu };
            // The sandbox hides the cgroup's files, which say how many cores there are to use.
            let cores = thread::available_parallelism().map_or(1, usize::from).to_string();
            command.args(["--sandbox", profile.name()]).env_clear().env("RAYON_NUM_THREADS", cores);
            command.envs(env::vars_os().filter(|(name, _)| is_harmless(name)));
        }
        Child::start(command.envs(environment.iter().cloned()), events)
    }

    /// Returns the loader, and the fetchers that open its files. Only the loader's events reach the loop.
    pub fn start_load(
        &self,
        load: &LoadCommand,
        environment: &Environment,
        events: &Sender<Event>,
    ) -> io::Result<(Child, Vec<Child>)> {
        let loader = self.spawn("loader", environment, events)?;
        let cache = self.weight_cache.clone().zip(Some(load.limits.weight_cache.0).filter(|&bytes| bytes > 0));
        let of_draft = load.draft_model.clone().map(|source| FetchCommand { source, cache: None });
        let (mut fetchers, mut links) = (Vec::new(), Vec::new());
        for command in [FetchCommand { source: load.source.clone(), cache }].into_iter().chain(of_draft) {
            let fetcher = Child::start(&mut self.command("fetcher"), &mpsc::channel().0)?;
            let (loaders_end, fetchers_end) = Link::pair()?;
            fetcher.send(&command, &[(handle::FETCH_LINK, fetchers_end.as_fd())]);
            fetchers.push(fetcher);
            links.push(loaders_end);
        }
        loader.send(load, &Vec::from_iter(links.iter().map(|link| (handle::FETCH_LINK, link.as_fd()))));
        // Until it has its command, it cannot have work on the GPU.
        Ok((loader.under_mps(child::mps_pipes_in(environment)), fetchers))
    }

    fn command(&self, role: &str) -> Command {
        let mut command = child::command(role);
        command.args(self.secrets.iter().flat_map(|path| ["--secret".as_ref(), path.as_os_str()]));
        command
    }
}

/// Where Hugging Face's clients keep them.
fn hub_tokens() -> impl Iterator<Item = PathBuf> {
    let path = |variable| env::var_os(variable).map(PathBuf::from);
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = path("HF_HOME").or_else(|| Some(cache?.join("huggingface")));
    home.into_iter().flat_map(|home| [home.join("token"), home.join("stored_tokens")]).chain(path("HF_TOKEN_PATH"))
}

fn is_harmless(variable: &OsString) -> bool {
    let is_listed =
        |name| VARIABLES.contains(&name) || VARIABLE_PREFIXES.iter().any(|&prefix| name.starts_with(prefix));
    variable.to_str().is_some_and(is_listed)
}
