//! Flags and the configuration file, merged into the keeper's settings.

mod checks;
mod file;
mod metrics_token;
mod nodes;
mod tls;

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::{env, thread};

use anyhow::Result;
use bytesize::ByteSize;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use standfast_control::{DeviceName, FORMAT, KvPrecision, Limits, ModelSettings, Quantization, StoreUrl, Tenant};
use standfast_device::NUMERICS_VERSION;
use standfast_device::cpu::Kernels;
use standfast_journal::WRITER_THREADS_MAX;
use standfast_keeper::{CompatibilityKey, Settings};
use standfast_store::Address;

use self::checks::{check_limits, check_origin, check_tenants, check_threads, model_ids};
use self::file::ConfigFile;

pub const ADMIN_LISTEN: &str = "127.0.0.1:8001";

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// A Hugging Face id (ID or ID@REVISION), a folder, a .gguf file, or synthetic:NAME; may be repeated
    #[arg(long, value_name = "SOURCE")]
    model: Vec<String>,
    /// A TOML file with models, tenants and limits; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// auto, cpu or cuda:N; if repeated, models are dealt out over them in turn [default: auto]
    #[arg(long, value_name = "NAME")]
    device: Vec<DeviceName>,
    /// Be a front, which has the worker at HOST:PORT compute, or all that HOST resolves to; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    node: Vec<String>,
    /// A secret that fronts and workers share; without --node, be a worker
    #[arg(long, value_name = "FILE")]
    node_token_file: Option<PathBuf>,
    /// Let executors take turns on a GPU, instead of sharing it through MPS
    #[arg(long)]
    no_mps: bool,
    /// Compute threads, which busy models share [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The address of the OpenAI API [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// The address of status and metrics [default: 127.0.0.1:8001]
    #[arg(long, value_name = "ADDRESS")]
    admin_listen: Option<String>,
    /// A file with a token that opens the admin port's metrics and nothing else
    #[arg(long, value_name = "FILE")]
    metrics_token_file: Option<PathBuf>,
    /// Show the queue's length and the KV pages' use to anyone, at /metrics on the public port, for routers
    #[arg(long)]
    public_metrics: bool,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM [default: the file of --tls-cert]
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Where the admin token is kept, and a new keeper finds the processes [default: its own in ~/.local/state/standfast]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Share tenants, keys, limits and usage with other servers, through postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, value_name = "URL", env = "STANDFAST_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Where converted weights are kept for the next start [default: ~/.cache/standfast/weights]
    #[arg(long, value_name = "DIR")]
    weight_cache: Option<PathBuf>,
    /// Round every model's weights to q8_0, q4_k_m or q4_0 as they are loaded
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantization>,
    /// The most tokens in a prompt and its reply, for every model [default: the model's own, if it fits]
    #[arg(long, value_name = "N")]
    max_model_len: Option<NonZeroUsize>,
    /// The most memory for each model's KV pages, such as 2GiB [default: a share of what is available]
    #[arg(long, value_name = "SIZE")]
    kv_memory: Option<ByteSize>,
    /// How every model's keys and values are stored: 16bit, or q8_0 in half the memory [default: 16bit]
    #[arg(long, value_name = "FORMAT")]
    kv_format: Option<KvPrecision>,
    /// The CPU instructions to use: auto, avx512, avx512-vnni, avx2, neon-dot, neon or portable [default: auto]
    #[arg(long, value_name = "NAME", env = "STANDFAST_CPU_KERNELS")]
    cpu_kernels: Option<String>,
    /// Compute one token at a time, without guessing the next ones from the context
    #[arg(long)]
    no_speculation: bool,
    /// Serve requests that carry no valid key
    #[arg(long)]
    no_auth: bool,
    /// Let web pages from this origin, such as https://app.example or *, call the API; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// Run executors and loaders without seccomp and Landlock, and with the whole environment
    #[arg(long)]
    no_sandbox: bool,
    /// Check the flags and the configuration file, and exit
    #[arg(long)]
    pub check: bool,
}

impl Flags {
    /// Where to look for a running server when the configuration file cannot be read.
    pub fn state_dir_without_file(&self) -> Option<PathBuf> {
        let port = self.admin_listen.as_deref().unwrap_or(ADMIN_LISTEN).rsplit_once(':')?.1.parse().ok()?;
        standfast_keeper::locate(self.state_dir.as_deref(), port).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    listen: Option<String>,
    admin_listen: Option<String>,
    metrics_token_file: Option<PathBuf>,
    public_metrics: bool,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    store: Option<String>,
    weight_cache: Option<PathBuf>,
    devices: Vec<DeviceName>,
    nodes: Vec<String>,
    node_token_file: Option<PathBuf>,
    no_mps: bool,
    no_sandbox: bool,
    threads: Option<NonZeroUsize>,
    cpu_kernels: Option<String>,
    no_speculation: bool,
    no_auth: bool,
    cors_origins: Vec<String>,
    limits: Limits,
    models: Vec<ModelSettings>,
    tenants: Vec<Tenant>,
}

pub fn settings(flags: Flags) -> Result<Settings> {
    let text = flags.config.as_deref().map(standfast_models::read_text).transpose()?.unwrap_or_default();
    let config = flags.config.as_deref().map(|path| ConfigFile::new(path, &text)).unwrap_or_default();
    let file: File = config.parse()?;
    let store_url = flags.store.filter(|url| !url.is_empty());
    // A mistake in a flag is not the file's.
    let key = |key, is_overridden| if is_overridden { "" } else { key };
    let kernels_key = key("cpu_kernels", flags.cpu_kernels.is_some());
    let store_key = key("store", store_url.is_some());
    let nodes_key = key("nodes", !flags.node.is_empty());
    let threads_key = key("threads", flags.threads.is_some());
    let origins_key = key("cors_origins", !flags.cors_origin.is_empty());
    let kernels = flags.cpu_kernels.or(file.cpu_kernels).as_deref().unwrap_or("auto").parse::<Kernels>();
    let kernels = config.check(kernels_key, kernels.map_err(Into::into))?.to_string();
    let mut models = file.models;
    models.extend(flags.model.into_iter().map(|source| ModelSettings { source, ..ModelSettings::default() }));
    for model in &mut models {
        model.quantize = flags.quantize.or(model.quantize);
        model.max_model_len = flags.max_model_len.or(model.max_model_len);
        model.kv_memory = flags.kv_memory.or(model.kv_memory);
        model.kv_format = flags.kv_format.or(model.kv_format);
    }
    let metrics_token_file = flags.metrics_token_file.or(file.metrics_token_file);
    let cores = || thread::available_parallelism().map_or(1, usize::from).min(WRITER_THREADS_MAX);
    let (tls_cert, tls_key) = (flags.tls_cert.or(file.tls_cert), flags.tls_key.or(file.tls_key));
    let node_token_file = flags.node_token_file.or(file.node_token_file);
    let nodes = if flags.node.is_empty() { file.nodes } else { flags.node };
    let mut settings = Settings {
        listen: flags.listen.or(file.listen).unwrap_or("127.0.0.1:8000".into()),
        admin_listen: flags.admin_listen.or(file.admin_listen).unwrap_or(ADMIN_LISTEN.into()),
        metrics_token: metrics_token_file.as_deref().map(metrics_token::read_digest).transpose()?,
        public_metrics: flags.public_metrics || file.public_metrics,
        tls: tls::read(tls_cert.clone(), tls_key.clone())?,
        state_dir: flags.state_dir.or(file.state_dir),
        store: config.check(store_key, store(store_url.or(file.store)))?,
        weight_cache: flags.weight_cache.or(file.weight_cache).or_else(default_weight_cache),
        devices: if flags.device.is_empty() { file.devices } else { flags.device },
        nodes: config.check(nodes_key, nodes::urls(&nodes, node_token_file.is_some()))?,
        node_token: node_token_file.as_deref().map(nodes::read_token).transpose()?,
        no_mps: flags.no_mps || file.no_mps,
        no_sandbox: flags.no_sandbox || file.no_sandbox,
        has_config_file: flags.config.is_some(),
        secret_files: [flags.config, tls_key.or(tls_cert), node_token_file].into_iter().flatten().collect(),
        threads: flags.threads.or(file.threads).map_or_else(cores, usize::from),
        compatibility: CompatibilityKey::default(),
        kernels,
        no_speculation: flags.no_speculation || file.no_speculation,
        no_auth: flags.no_auth || file.no_auth,
        cors_origins: if flags.cors_origin.is_empty() { file.cors_origins } else { flags.cors_origin },
        limits: file.limits,
        models,
        tenants: file.tenants,
    };
    settings.secret_files.extend(metrics_token_file);
    config.check(threads_key, check_threads(settings.threads))?;
    check_limits(&settings.limits, &config)?;
    for (index, origin) in settings.cors_origins.iter().enumerate() {
        config.check(&format!("{origins_key}.{index}"), check_origin(origin))?;
    }
    check_tenants(&mut settings.tenants, &model_ids(&settings.models, &config)?, &config)?;
    Ok(Settings { compatibility: compatibility(&settings, &text), ..settings })
}

fn store(url: Option<String>) -> Result<Option<StoreUrl>> {
    let Some(url) = url.map(StoreUrl) else { return Ok(None) };
    let is_in_command = env::args_os().any(|argument| has_url(&argument, Some(&url)));
    if Address::parse(&url)?.has_password() && is_in_command {
        tracing::warn!("other programs can read the password in --store; use STANDFAST_STORE or the --config file");
    }
    Ok(Some(url))
}

fn has_url(argument: &OsStr, url: Option<&StoreUrl>) -> bool {
    url.is_some_and(|url| argument.as_encoded_bytes().ends_with(url.0.as_bytes()))
}

fn default_weight_cache() -> Option<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("standfast/weights"))
}

fn compatibility(settings: &Settings, config: &str) -> CompatibilityKey {
    // Executors hold the digest, and could try passwords against it.
    let arguments = env::args_os().skip(1);
    let arguments = arguments.filter(|argument| argument != "--check" && !has_url(argument, settings.store.as_ref()));
    let parts = arguments.chain(settings.fixed().map(|(_, value)| value.into()));
    let command =
        parts.fold(Sha256::new(), |digest, part| digest.chain_update(part.as_encoded_bytes()).chain_update([0]));
    let [command, config] = [command.finalize(), Sha256::digest(config)].map(hex::encode);
    CompatibilityKey {
        format: FORMAT.into(),
        numerics: format!("{} {NUMERICS_VERSION}", settings.kernels),
        command,
        config,
    }
}
