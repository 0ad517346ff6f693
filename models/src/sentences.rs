//! The files in which sentence-transformers says how an encoder's rows become one vector.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use standfast_control::Pooling;

use crate::files::Files;

pub const MODULES_FILE: &str = "modules.json";
pub const POOLING_FILE: &str = "1_Pooling/config.json";
pub const SETTINGS_FILE: &str = "sentence_bert_config.json";

#[derive(Clone, Copy, Debug)]
pub struct Sentences {
    pub pooling: Pooling,
    /// The longest text that the model was tuned for.
    pub tokens_max: Option<usize>,
}

#[derive(Deserialize)]
struct Module {
    r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

impl Sentences {
    /// A plain encoder, without these files, gets the mean of its rows at unit length.
    pub fn read(files: &Files) -> Result<Self> {
        let Some(modules) = files.find_json::<Vec<Module>>(MODULES_FILE)? else {
            return Ok(Self { pooling: Pooling { first_row_only: false, normalizes: true }, tokens_max: None });
        };
        let kinds: Vec<_> = modules.iter().filter_map(|module| module.r#type.rsplit('.').next()).collect();
        let normalizes = match kinds[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            _ => bail!("{MODULES_FILE} has {kinds:?}; only a Transformer with Pooling and Normalize is supported"),
        };
        let first_row_only = match &modes(&files.require(POOLING_FILE)?.read_json()?)[..] {
            ["mean" | "mean_tokens"] => false,
            ["cls" | "cls_token"] => true,
            modes => {
                bail!("{POOLING_FILE} asks for the pooling {modes:?}; only the mean or the CLS token is supported")
            }
        };
        let Settings { max_seq_length, do_lower_case } = files.find_json(SETTINGS_FILE)?.unwrap_or_default();
        ensure!(!do_lower_case, "do_lower_case in {SETTINGS_FILE} is not supported");
        ensure!(max_seq_length != Some(0), "max_seq_length in {SETTINGS_FILE} is 0");
        Ok(Self { pooling: Pooling { first_row_only, normalizes }, tokens_max: max_seq_length })
    }
}

/// Newer files name the mode, and older ones have a flag for each.
fn modes(settings: &Map<String, Value>) -> Vec<&str> {
    let flags = settings.iter().filter(|(_, value)| **value == true);
    let flags = flags.filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
    settings.get("pooling_mode").and_then(Value::as_str).into_iter().chain(flags).collect()
}
