//! The commands that change a running server's models.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use reqwest::Method;
use serde_json::{Map, Value, json};
use standfast_control::{DeviceName, KvPrecision, ModelSettings, ModelStatus, Quantization};

use super::admin::{self, Admin};
use super::status;

#[derive(clap::Args)]
pub struct Flags {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Subcommand)]
enum Action {
    /// Load a model, and serve it until it is removed, also after a restart
    Add {
        /// A Hugging Face id (ID or ID@REVISION), a folder, or synthetic:NAME
        source: String,
        /// What clients call it [default: the source as typed]
        #[arg(long)]
        name: Option<String>,
        /// auto, cpu or cuda:N [default: the next of the server's devices]
        #[arg(long, value_name = "NAME")]
        device: Option<DeviceName>,
        /// Round its weights to q8_0, q4_k_m or q4_0
        #[arg(long, value_name = "FORMAT")]
        quantize: Option<Quantization>,
        /// The most tokens in a prompt and its reply
        #[arg(long, value_name = "N")]
        max_model_len: Option<NonZeroUsize>,
        /// The most memory for its KV pages, such as 2GiB
        #[arg(long, value_name = "SIZE")]
        kv_memory: Option<ByteSize>,
        /// How its keys and values are stored: 16bit or q8_0
        #[arg(long, value_name = "FORMAT")]
        kv_format: Option<KvPrecision>,
        /// The percentage of a GPU that it may use
        #[arg(long, value_name = "N")]
        gpu_share: Option<u8>,
        /// Keep it in host memory until its first request, and after this long without one
        #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
        park_after: Option<Duration>,
    },
    /// Move a model to another GPU while it streams, and keep it there
    Move {
        id: String,
        /// auto leaves it to the placement policy again
        #[arg(value_name = "cuda:N|auto")]
        to: DeviceName,
    },
    /// Take no new requests for a model, and free its memory after those in flight
    Remove { id: String },
    /// Show the models
    List,
}

pub fn run(Flags { action, admin }: Flags) -> Result<()> {
    let answer = match action {
        Action::Add { source, name, device, quantize, max_model_len, kv_memory, kv_format, gpu_share, park_after } => {
            // The server has a working directory of its own.
            let folder = Some(Path::new(&source)).filter(|path| path.is_dir()).map(std::path::absolute).transpose()?;
            let folder = folder.and_then(|folder| folder.to_str().map(String::from)).filter(|folder| *folder != source);
            let (name, source) = (name.or(folder.is_some().then(|| source.clone())), folder.unwrap_or(source));
            let model = ModelSettings {
                source,
                name,
                quantize,
                max_model_len,
                kv_memory,
                kv_format,
                device,
                gpu_share,
                gpu_memory_limit: None,
                park_after,
            };
            admin.request(Method::POST, "/admin/models", admin::fields(&model))
        }
        Action::Remove { id } => {
            admin.request(Method::DELETE, &format!("/admin/models/{}", admin::segment(&id)), Map::new())
        }
        Action::Move { id, to } => {
            admin.request(Method::POST, "/admin/migrations", admin::fields(&json!({"model": id, "to": to})))
        }
        Action::List => admin.request(Method::GET, "/admin/models", Map::new()),
    };
    print(&admin, &answer?)
}

pub fn reload(admin: &Admin) -> Result<()> {
    print(admin, &admin.request(Method::POST, "/admin/reload", Map::new())?)
}

pub fn print(admin: &Admin, answer: &Value) -> Result<()> {
    let models: Vec<ModelStatus> = serde_json::from_value(answer["models"].clone())?;
    admin.print(answer, || status::models(models.iter().map(|model| (model, None))))
}
