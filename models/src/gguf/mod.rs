//! A GGUF file, which holds a model's config, tokenizer and weights together.

mod config;
mod conversion;
mod dequantize;
mod header;
mod names;
mod pre_tokenizer;
mod settings;
mod tensor_type;
mod tensors;
mod vocabulary;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use standfast_tokenizer::TokenizerSources;

use self::conversion::Conversion;
use self::header::Header;
use self::names::{ROPE_DIVISORS, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS};
pub use self::tensors::GgufTensors;
use self::vocabulary::Vocabulary;
use crate::config::{Config, Family};
use crate::files::OpenFile;

const SUPPRESSED_TOKENS: &str = "tokenizer.ggml.suppress_tokens";

pub fn is_named(source: &str) -> bool {
    source.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

pub fn open(file: OpenFile) -> Result<(Config, TokenizerSources, GgufTensors)> {
    let context = format!("cannot read {}", file.path.display());
    read(file).context(context)
}

fn read(file: OpenFile) -> Result<(Config, TokenizerSources, GgufTensors)> {
    let header = Header::read(&file.file)?;
    let parts = header.find::<usize>("split.count")?.unwrap_or(1);
    ensure!(parts <= 1, "it is one of {parts} parts; join them with `llama-gguf-split --merge`");
    let family = config::family(&header)?;
    let mut fields = config::fields(&file, &header, family)?;
    let vocabulary = Vocabulary::read(&header, family)?;
    fields["eos_token_id"] = vocabulary.end_tokens()?.into();
    let (text, mut config) = (vocabulary.sources()?, Config::from_json(fields.clone())?);
    // Llama 3's rope scaling comes as a tensor.
    if family == Family::Llama
        && let Some(divisors) = tensors::read_vector(&file, &header, ROPE_DIVISORS)?
    {
        ensure!(divisors.len() == config.head_dim() / 2, "the length of {ROPE_DIVISORS} does not fit the heads");
        config.rope_divisors = divisors;
    }
    if header.settings.contains_key(SUPPRESSED_TOKENS) {
        config.suppressed_tokens.extend(header.list::<usize>(SUPPRESSED_TOKENS)?);
    }
    let predicts_further = header.settings.keys().any(|key| key.ends_with(".nextn_predict_layers"));
    let mut tensors = header.tensors;
    tensors.retain(|name, _| is_weight(name, &config, &fields, predicts_further));
    Ok((config, text, GgufTensors::new(file, tensors, Conversion::new(family, &fields))))
}

/// Whether the forward pass must use this tensor.
fn is_weight(name: &str, config: &Config, fields: &Value, predicts_further: bool) -> bool {
    let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let Some((Ok(layer), name)) = in_layer.map(|(layer, name)| (layer.parse::<usize>(), name)) else {
        return match config.family {
            Family::Llama | Family::Gemma4 => name != ROPE_DIVISORS,
            Family::Phi3 => {
                !(fields["rope_parameters"]["rope_type"] == "longrope"
                    && [ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS].contains(&name))
            }
            _ => true,
        };
    };
    let shared = fields["num_kv_shared_layers"].as_u64().unwrap_or(0) as usize;
    match config.num_hidden_layers.saturating_sub(layer) {
        0 => !predicts_further,
        to_the_end => to_the_end > shared || !["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&name),
    }
}
