//! A GGUF file, which holds a model's config, tokenizer and weights together.

mod dequantize;
mod header;
mod tensors;
mod vocabulary;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use standfast_tokenizer::TokenizerSources;

use self::header::Header;
pub use self::tensors::GgufTensors;
use crate::config::Config;
use crate::files::OpenFile;

pub fn is_named(source: &str) -> bool {
    source.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

pub fn open(file: OpenFile) -> Result<(Config, TokenizerSources, GgufTensors)> {
    let context = format!("cannot read {}", file.path.display());
    let read = || {
        let header = Header::read(&file.file)?;
        let (mut config, text) = (config(&header)?, vocabulary::text(&header)?);
        let tensors = GgufTensors::new(file, header, &config)?;
        config.rope_divisors = tensors.rope_divisors()?;
        Ok::<_, anyhow::Error>((config, text, tensors))
    };
    read().context(context)
}

fn config(header: &Header) -> Result<Config> {
    let parts = header.find::<usize>("split.count")?.unwrap_or(1);
    ensure!(parts <= 1, "it is one of {parts} parts; join them with `llama-gguf-split --merge`");
    let architecture: &str = header.get("general.architecture")?;
    ensure!(
        ["llama", "qwen2", "qwen3"].contains(&architecture),
        "unsupported architecture {architecture}; only llama, qwen2 and qwen3 are supported"
    );
    let key = |name: &str| format!("{architecture}.{name}");
    let experts = header.find::<usize>(&key("expert_count"))?.unwrap_or(0);
    ensure!(experts <= 1, "it has {experts} experts; mixtures of experts are not supported");
    let is_usual = [
        (key("attention.causal"), header.find(&key("attention.causal"))? != Some(false)),
        (key("rope.scaling.attn_factor"), header.find(&key("rope.scaling.attn_factor"))?.unwrap_or(1f32) == 1.0),
        ("tokenizer.ggml.add_eos_token".into(), header.find("tokenizer.ggml.add_eos_token")? != Some(true)),
    ];
    if let Some((key, _)) = is_usual.iter().find(|(_, is_usual)| !is_usual) {
        bail!("its value of {key} is not supported");
    }
    let factor = match header.find(&key("rope.scaling.type"))? {
        Some("none") => None,
        None | Some("linear") => header.find(&key("rope.scaling.factor"))?.or(header.find(&key("rope.scale_linear"))?),
        Some(other) => bail!("the rope scaling `{other}` is not supported"),
    };
    let config = Config::from_json(json!({
        "model_type": architecture,
        "vocab_size": header.list::<&str>(vocabulary::TOKENS)?.len(),
        "hidden_size": header.get::<usize>(&key("embedding_length"))?,
        "intermediate_size": header.get::<usize>(&key("feed_forward_length"))?,
        "num_hidden_layers": header.get::<usize>(&key("block_count"))?,
        "num_attention_heads": header.get::<usize>(&key("attention.head_count"))?,
        "num_key_value_heads": header.find::<usize>(&key("attention.head_count_kv"))?,
        "head_dim": header.find::<usize>(&key("attention.key_length"))?,
        "max_position_embeddings": header.get::<usize>(&key("context_length"))?,
        "rms_norm_eps": header.get::<f32>(&key("attention.layer_norm_rms_epsilon"))?,
        "tie_word_embeddings": !header.0.tensor_infos.contains_key("output.weight"),
        "rope_theta": header.find::<f32>(&key("rope.freq_base"))?,
        "rope_scaling": factor.filter(|&factor: &f32| factor != 0.0).map(|factor| json!({"type": "linear", "factor": factor})),
        "eos_token_id": vocabulary::end_tokens(header)?,
    }))?;
    let (rotated, head_dim) = (header.find::<usize>(&key("rope.dimension_count"))?, config.head_dim());
    ensure!(rotated.is_none_or(|rotated| rotated == head_dim), "rope on a part of each head is not supported");
    Ok(config)
}
