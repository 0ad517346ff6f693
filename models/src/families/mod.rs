//! The architectures. Each reads its own fields of the config, writes its forward pass, and gives the weights that it
//! needs their places in the packed weights.

mod bert;
mod decoder;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen_hybrid;

use anyhow::{Context, Result};
pub use decoder::{EMBEDDINGS, OUTPUT_HEAD};
use standfast_device::{KvFormat, Program};

use crate::config::{Config, Family};
use crate::packed_weights::PackedWeights;

/// It refuses a config with a field that the family has not read.
pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let plan = match config.family {
        Family::Llama => llama::plan,
        Family::Mistral => mistral::plan,
        Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => qwen::plan,
        Family::Qwen3Next | Family::Qwen35 | Family::Qwen35Moe => qwen_hybrid::plan,
        Family::Granite | Family::GraniteMoe => granite::plan,
        Family::Gemma3 => gemma3::plan,
        Family::Gemma4 => gemma4::plan,
        Family::GptOss => gpt_oss::plan,
        Family::Phi3 => phi3::plan,
        Family::Bert | Family::Roberta => bert::plan,
    };
    let program = check_options(config).and_then(|()| plan(config, packed));
    program.and_then(|program| config.fields.refuse_unread().map(|()| program)).with_context(|| config.origin.clone())
}

/// Keeps keys and values in eight bits, where that is worth it.
pub fn quantize_kv(config: &Config, program: &mut Program) {
    let first = match config.family {
        // Its pages are only scratch space.
        family if family.is_encoder() => return,
        // In the first layer, biases make the keys far larger than what tells them apart.
        Family::Qwen2 => 1,
        _ => 0,
    };
    program.kv_layers.iter_mut().skip(first).for_each(|layer| layer.format = KvFormat::Q8_0);
}

/// Those that transformers has for most families, and of which only the usual value is supported.
fn check_options(Config { family, fields, .. }: &Config) -> Result<()> {
    let activations: &[&str] = match family {
        _ if family.is_encoder() => &["gelu"],
        _ if family.is_gemma() => &["gelu_pytorch_tanh", "gelu_new"],
        _ => &["silu", "swish"],
    };
    for name in ["hidden_act", "hidden_activation"] {
        fields.only(name, activations.iter().copied())?;
    }
    if *family != Family::GptOss {
        fields.only("attention_bias", [false])?;
    }
    match family.is_encoder() {
        true => fields.only("is_decoder", [false])?,
        false => fields.only("is_causal", [true]).map(|()| fields.ignore(&["is_decoder"]))?,
    }
    fields.only("mlp_bias", [false])
}

/// Whether a checkpoint may hold this tensor although no plan asks for it.
pub fn is_redundant(tensor: &str) -> bool {
    let is_constant = [".inv_freq", ".position_ids", ".token_type_ids"].iter().any(|name| tensor.ends_with(name));
    // `mtp` is a head that predicts further tokens.
    is_constant
        || tensor == OUTPUT_HEAD
        || ["pooler.", "mtp.", "model.mtp."].iter().any(|start| tensor.starts_with(start))
}
