//! Models that need no download: a real shape, seeded random weights, and a tokenizer with one token for each byte.

use anyhow::{Result, bail};
use serde_json::json;
use standfast_device::Format;
use standfast_tokenizer::TokenizerSources;

use crate::config::Config;
use crate::packed_weights::TensorSource;

pub fn describe(name: &str) -> Result<(Config, TokenizerSources)> {
    let llama_3 = |hidden: u32, inner: u32, layers: u32, tied: bool, rope_factor: u32| {
        json!({
            "model_type": "llama", "vocab_size": 128_256, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5, "tie_word_embeddings": tied,
            "rope_parameters": {
                "rope_type": "llama3", "rope_theta": 500_000, "factor": rope_factor, "low_freq_factor": 1,
                "high_freq_factor": 4, "original_max_position_embeddings": 8192,
            },
        })
    };
    let config = Config::from_json(match name {
        "tiny" => json!({
            "model_type": "llama", "vocab_size": 258, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
            "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32_768,
        }),
        "llama-3.2-1b" => llama_3(2048, 8192, 16, true, 32),
        "llama-3.1-8b" => llama_3(4096, 14_336, 32, false, 8),
        "tiny-qwen3.5" => json!({
            "model_type": "qwen3_5_text", "vocab_size": 258, "hidden_size": 64, "intermediate_size": 128,
            "num_hidden_layers": 3, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        }),
        "qwen3.5-0.8b" => json!({
            "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584,
            "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
            "max_position_embeddings": 262_144, "rope_theta": 1e7, "tie_word_embeddings": true,
        }),
        "tiny-gemma-4" => json!({
            "model_type": "gemma4_text", "vocab_size": 258, "hidden_size": 64, "intermediate_size": 64,
            "num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "num_kv_shared_layers": 1, "sliding_window": 48, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 258,
            "max_position_embeddings": 32_768, "final_logit_softcapping": 30, "tie_word_embeddings": false,
        }),
        // Like E2B, with fewer layers. A step reads a billion weights, and only one row of the layers' embeddings.
        "gemma-4-1b" => json!({
            "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 12,
            "num_key_value_heads": 1, "num_kv_shared_layers": 6, "use_double_wide_mlp": true,
            "final_logit_softcapping": 30,
        }),
        "tiny-moe" => json!({
            "model_type": "qwen3_moe", "vocab_size": 258, "hidden_size": 64, "moe_intermediate_size": 32,
            "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 8,
            "num_experts_per_tok": 2, "norm_topk_prob": true, "max_position_embeddings": 32_768,
        }),
        // A quarter of the layers of Qwen3-30B-A3B.
        "moe-8b" => json!({
            "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "moe_intermediate_size": 768,
            "num_hidden_layers": 12, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
            "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true, "rope_theta": 1e6,
            "max_position_embeddings": 40_960,
        }),
        _ => bail!(
            "there is no synthetic model `{name}`; choose tiny, tiny-qwen3.5, tiny-gemma-4, tiny-moe, llama-3.2-1b, \
             llama-3.1-8b, qwen3.5-0.8b, gemma-4-1b or moe-8b"
        ),
    })?;
    let text = TokenizerSources::synthetic(config.vocab_size);
    Ok((config, text))
}

/// With the heads of the usual models.
pub fn narrow_llama() -> Result<Config> {
    Config::from_json(json!({
        "model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 128,
        "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512,
    }))
}

pub struct RandomTensors;

impl TensorSource for RandomTensors {
    fn format(&self, _: &str) -> Format {
        Format::Bf16
    }

    fn check(&self, _: &[(&str, Vec<usize>)]) -> Result<()> {
        Ok(())
    }

    /// A matrix is scaled so that a matmul keeps the variance of its input.
    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let seed = tensor.bytes().fold(row as u64, |seed, byte| seed.wrapping_mul(1_000_003).wrapping_add(byte.into()));
        let inputs = if tensor.ends_with("conv1d.weight") { 4 } else { out.len() };
        let (mut rng, width) = (fastrand::Rng::with_seed(seed), (12.0 / inputs as f32).sqrt());
        match tensor {
            _ if tensor.ends_with("norm.weight") || tensor.ends_with("layer_scalar") => out.fill(1.0),
            // So that recurrent state lasts for about a hundred tokens.
            _ if tensor.ends_with("A_log") => out.fill(-4.5),
            _ => out.fill_with(|| (f32::from(rng.u16(..)) / 65_535.0 - 0.5) * width),
        }
        Ok(())
    }
}
