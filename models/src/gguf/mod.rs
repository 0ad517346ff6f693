//! A GGUF file, which holds a model's config, tokenizer and weights together.

mod blocks;
mod config;
mod conversion;
mod file_names;
mod header;
mod names;
mod pre_tokenizer;
mod settings;
mod tensor_type;
mod tensors;
mod vocabulary;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use standfast_tokenizer::TokenizerSources;

use self::conversion::Conversion;
pub use self::file_names::{is_named, parts, with_tag};
pub use self::header::HEADER_MAX;
use self::header::Header;
use self::names::{ROPE_DIVISORS, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS};
pub use self::tensors::GgufTensors;
use self::vocabulary::Vocabulary;
use crate::config::{Config, Family};
use crate::files::{Files, OpenFile};

const SUPPRESSED_TOKENS: &str = "tokenizer.ggml.suppress_tokens";

/// A model whose tensors lie in this many files.
pub fn open(files: &Files, parts: usize) -> Result<(Config, TokenizerSources, GgufTensors)> {
    // Before the weights are downloaded.
    for part in 0..parts {
        let Some(start) = files.gguf_start(part)? else { continue };
        let start = Arc::new(start);
        let check = |header: Header| if part == 0 { config::family(&header).map(drop) } else { Ok(()) };
        Header::read(&start, part, parts).and_then(check).with_context(|| cannot_read(&start))?;
    }
    let whole = |part| {
        let file = Arc::new(files.gguf(part)?);
        let header = Header::read(&file, part, parts).and_then(Header::within_file);
        anyhow::Ok((header.with_context(|| cannot_read(&file))?, file))
    };
    let (mut header, first) = whole(0)?;
    for part in 1..parts {
        let (other, file) = whole(part)?;
        header.add_part(other).with_context(|| cannot_read(&file))?;
    }
    read(&first, header).with_context(|| cannot_read(&first))
}

fn cannot_read(file: &OpenFile) -> String {
    format!("cannot read {}", file.path.display())
}

fn read(first: &OpenFile, header: Header) -> Result<(Config, TokenizerSources, GgufTensors)> {
    let family = config::family(&header)?;
    let mut fields = config::fields(&header, family)?;
    let vocabulary = Vocabulary::read(&header, family)?;
    fields["eos_token_id"] = vocabulary.end_tokens()?.into();
    let (text, mut config) = (vocabulary.sources()?, Config::from_json(fields.clone())?);
    // Llama 3's rope scaling comes as a tensor.
    if family == Family::Llama
        && let Some(divisors) = tensors::read_vector(&header, ROPE_DIVISORS)?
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
    Ok((config, text, GgufTensors::new(first.path.clone(), tensors, Conversion::new(family, &fields))))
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
