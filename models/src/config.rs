//! `config.json`, as transformers 4 and 5 write it.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::files::{Files, parse_json};
use crate::rope::Rope;

#[derive(Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default = "default_context")]
    pub max_position_embeddings: usize,
    #[serde(default = "default_epsilon")]
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    eos_token_id: Option<Tokens>,
    #[serde(skip)]
    generation: Generation,
    /// For each of the rope's frequencies, if there are any.
    #[serde(skip)]
    pub rope_divisors: Vec<f32>,

    // Read only to refuse them: ignoring any of these would give wrong answers.
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    quantization_config: Option<IgnoredAny>,
}

fn default_context() -> usize {
    2048
}

fn default_epsilon() -> f32 {
    1e-6
}

#[derive(Deserialize)]
struct Family {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
}

/// `generation_config.json`
#[derive(Debug, Default, Deserialize)]
struct Generation {
    eos_token_id: Option<Tokens>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

impl Config {
    pub fn read(files: &Files) -> Result<Self> {
        let file = files.require("config.json")?;
        let (text, path) = (file.read_text()?, file.path);
        // First, because another family's file would otherwise be blamed for a missing field.
        parse_json::<Family>(&text, &path)?.check()?;
        let mut config: Self = parse_json(&text, &path)?;
        config.check().with_context(|| path.display().to_string())?;
        config.generation = files.find_json("generation_config.json")?.unwrap_or_default();
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        let lists = [&self.eos_token_id, &self.generation.eos_token_id].into_iter().flatten();
        let tokens = lists.flat_map(|tokens| match tokens {
            Tokens::One(token) => std::slice::from_ref(token),
            Tokens::Several(tokens) => tokens,
        });
        tokens.copied().collect()
    }

    pub fn rope_frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        let theta = rope.rope_theta.or(self.rope_parameters.and_then(|rope| rope.rope_theta)).or(self.rope_theta);
        rope.frequencies(theta.unwrap_or(10_000.0), self.head_dim(), &self.rope_divisors)
    }

    pub fn check(&self) -> Result<()> {
        // Far above any real model, and low enough that no size computed from them overflows.
        let sizes = [
            ("vocab_size", self.vocab_size, 1 << 22),
            ("hidden_size", self.hidden_size, 1 << 17),
            ("intermediate_size", self.intermediate_size, 1 << 19),
            ("num_hidden_layers", self.num_hidden_layers, 1 << 10),
            ("num_attention_heads", self.num_attention_heads, 1 << 10),
            ("num_key_value_heads", self.kv_heads(), 1 << 10),
            ("head_dim", self.head_dim(), 1 << 12),
            ("max_position_embeddings", self.max_position_embeddings, 1 << 24),
        ];
        for (name, size, max) in sizes {
            ensure!((1..=max).contains(&size), "{name} is {size}, but must be from 1 to {max}");
        }
        ensure!(
            self.num_attention_heads.is_multiple_of(self.kv_heads()),
            "num_attention_heads must be a multiple of num_key_value_heads"
        );
        ensure!(self.head_dim().is_multiple_of(2), "head_dim is {}, but must be even", self.head_dim());
        ensure!((0.0..1.0).contains(&self.rms_norm_eps), "rms_norm_eps must be from 0 to 1");
        if let Some(activation) = self.hidden_act.as_deref().filter(|name| !["silu", "swish"].contains(name)) {
            bail!("hidden_act `{activation}` is not supported; only silu is");
        }
        ensure!(self.attention_bias != Some(true), "attention_bias is not supported");
        ensure!(self.mlp_bias != Some(true), "mlp_bias is not supported");
        ensure!(self.quantization_config.is_none(), "quantized checkpoints are not supported; use BF16, F16 or F32");
        self.rope_frequencies().map(drop)
    }
}

impl Family {
    fn check(&self) -> Result<()> {
        let architecture = self.architectures.as_ref().and_then(|names| names.first()).map(String::as_str);
        match (architecture, self.model_type.as_deref()) {
            (Some("LlamaForCausalLM" | "LLaMAForCausalLM"), None | Some("llama")) | (None, Some("llama")) => Ok(()),
            (architecture, model_type) => bail!(
                "unsupported architecture {} (model_type {}) in config.json; only LlamaForCausalLM is supported",
                architecture.unwrap_or("unnamed"),
                model_type.unwrap_or("unnamed"),
            ),
        }
    }
}
