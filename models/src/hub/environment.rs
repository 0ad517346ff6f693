//! The variables of `huggingface_hub`, with its older spellings.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};

pub fn endpoint() -> String {
    text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())
}

pub fn is_offline() -> bool {
    text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_on)
}

pub fn cache_folder() -> Result<PathBuf> {
    let folder = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")));
    folder.context("there is no home folder for the Hugging Face cache; set HF_HOME")
}

pub fn token() -> Result<Option<String>> {
    if text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) {
        return Ok(None);
    }
    let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = match (text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")), file) {
        (None, Some(file)) => match fs::read_to_string(&file) {
            // A shared cache may hold another user's token.
            Err(error) if [io::ErrorKind::NotFound, io::ErrorKind::PermissionDenied].contains(&error.kind()) => None,
            read => Some(read.with_context(|| format!("cannot read {}", file.display()))?),
        },
        (token, _) => token,
    };
    Ok(token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()))
}

/// For the answer to a question about a file.
pub fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT", 10)
}

/// For each piece of a file.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.trim().is_empty())
}

/// Unit files and manifests leave a `~` as it is.
fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    Some(expanded.unwrap_or(path))
}

fn seconds(variable: &str, default: u32) -> Duration {
    let set = text(variable).and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(set.unwrap_or(default).into())
}

fn is_on(value: String) -> bool {
    ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str())
}
