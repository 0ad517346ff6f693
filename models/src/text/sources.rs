use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::SamplingDefaults;
use crate::files::Files;

/// All that [`super::Text`] is built from. The loader seals it, so that no gateway needs the checkpoint.
#[derive(Serialize, Deserialize)]
pub struct TextSources {
    /// The contents of `tokenizer.json`.
    pub tokenizer: String,
    pub chat_template: Option<String>,
    /// If there is another one for chats with tools.
    pub tool_template: Option<String>,
    /// `bos_token`, `eos_token` and their like, which templates use by name.
    pub named_tokens: BTreeMap<String, String>,
    pub sampling: SamplingDefaults,
    /// An encoder's texts begin with it.
    pub default_prompt: String,
}

impl TextSources {
    pub(crate) fn read(files: &Files, is_encoder: bool) -> Result<Self> {
        let tokenizer = files.require("tokenizer.json")?.read_text()?;
        let mut settings: Map<String, Value> = files.find_json("special_tokens_map.json")?.unwrap_or_default();
        let config: Map<String, Value> = files.find_json("tokenizer_config.json")?.unwrap_or_default();
        settings.extend(config.into_iter().filter(|(_, value)| !value.is_null()));

        let chat_template = match files.find("chat_template.jinja")? {
            Some(file) => Some(file.read_text()?),
            None => settings
                .get("chat_template")
                .and_then(|setting| setting.as_str().or(named(setting, "default")))
                .map(String::from),
        };
        let tool_template =
            settings.get("chat_template").and_then(|setting| named(setting, "tool_use")).map(String::from);
        let named_tokens = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let named_tokens = named_tokens.filter_map(|(name, token)| {
            let content = token.as_str().or_else(|| token["content"].as_str())?;
            Some((name.clone(), content.to_owned()))
        });
        let sampling = if is_encoder { None } else { files.find_json("generation_config.json")? };
        let sampling = SamplingDefaults::read(&sampling.unwrap_or_default(), "generation_config.json");
        Ok(Self {
            tokenizer,
            chat_template,
            tool_template,
            named_tokens: named_tokens.collect(),
            sampling,
            default_prompt: String::new(),
        })
    }
}

/// An entry of a `tokenizer.json`'s `added_tokens`, which matches exactly its own text.
pub(crate) fn added_token(id: usize, content: &str, is_control: bool) -> Value {
    json!({
        "id": id, "content": content, "special": is_control,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// The setting is one template, or a list of named ones.
fn named<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    setting.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}
