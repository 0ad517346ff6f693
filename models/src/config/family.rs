//! The architectures that a `config.json` can name. Their forward passes are in `families/`.

use anyhow::{Result, bail};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Granite,
    GraniteMoe,
    Gemma3,
    Gemma4,
    GptOss,
    Phi3,
    Bert,
    Roberta,
}

/// With the `model_type` that a `config.json` names, and its architecture up to the head.
const FAMILIES: [(Family, &str, &str); 19] = [
    (Family::Llama, "llama", "Llama"),
    (Family::Mistral, "mistral", "Mistral"),
    (Family::Mistral, "ministral", "Ministral"),
    (Family::Qwen2, "qwen2", "Qwen2"),
    (Family::Qwen3, "qwen3", "Qwen3"),
    (Family::Qwen3Moe, "qwen3_moe", "Qwen3Moe"),
    (Family::Qwen3Next, "qwen3_next", "Qwen3Next"),
    (Family::Qwen35, "qwen3_5", "Qwen3_5"),
    (Family::Qwen35Moe, "qwen3_5_moe", "Qwen3_5Moe"),
    (Family::Granite, "granite", "Granite"),
    (Family::GraniteMoe, "granitemoe", "GraniteMoe"),
    (Family::Gemma3, "gemma3", "Gemma3"),
    (Family::Gemma4, "gemma4", "Gemma4"),
    (Family::Gemma4, "gemma4_unified", "Gemma4Unified"),
    (Family::GptOss, "gpt_oss", "GptOss"),
    (Family::Phi3, "phi3", "Phi3"),
    (Family::Bert, "bert", "Bert"),
    (Family::Roberta, "roberta", "Roberta"),
    (Family::Roberta, "xlm-roberta", "XLMRoberta"),
];

/// For an unsupported model with this in its name. The first that fits counts.
const NEAREST: [(&str, &str); 11] = [
    ("bert", "a BertModel or an XLMRobertaModel, for embeddings"),
    ("qwen2_moe", "Qwen3-MoE"),
    ("qwen", "Qwen3 or Qwen3.5"),
    ("gemma", "Gemma 3 or Gemma 4"),
    ("granite", "Granite 3, dense or MoE"),
    ("phi", "Phi-3 or Phi-4, without vision or experts"),
    ("mixtral", "Mistral, or for experts Qwen3-MoE"),
    ("stral", "a MistralForCausalLM"),
    ("llama", "Llama 3"),
    ("deepseek", "one of its distillations into Llama or Qwen"),
    ("moe", "Qwen3-MoE"),
];

impl Family {
    pub fn named(model_type: Option<&str>, architecture: Option<&str>) -> Result<Self> {
        let known = FAMILIES.iter().find(|&&(family, known_type, stem)| {
            let heads = if family.is_encoder() { &["Model"][..] } else { &["ForCausalLM", "ForConditionalGeneration"] };
            let is_its = |name: &str| heads.iter().any(|head| name.eq_ignore_ascii_case(&format!("{stem}{head}")));
            model_type.is_none_or(|name| name.trim_end_matches("_text") == known_type)
                && architecture.is_none_or(is_its)
        });
        if let Some(&(family, ..)) = known.filter(|_| model_type.or(architecture).is_some()) {
            return Ok(family);
        }
        let [architecture, model_type] = [architecture, model_type].map(|name| name.unwrap_or("unnamed"));
        let names = format!("{architecture} {model_type}").to_lowercase();
        let nearest = NEAREST.iter().find(|(part, _)| names.contains(part));
        bail!(
            "unsupported architecture {architecture} (model_type {model_type}); {}the supported types are {}",
            nearest.map(|(_, nearest)| format!("the nearest that works is {nearest}; ")).unwrap_or_default(),
            FAMILIES.map(|(_, model_type, _)| model_type).join(", "),
        )
    }

    pub fn is_encoder(self) -> bool {
        matches!(self, Self::Bert | Self::Roberta)
    }

    pub fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma3 | Self::Gemma4)
    }

    /// Whether three of four layers are gated delta nets.
    pub fn is_hybrid(self) -> bool {
        matches!(self, Self::Qwen3Next | Self::Qwen35 | Self::Qwen35Moe)
    }

    /// What transformers takes for the common fields that a config leaves out, where families differ.
    pub(super) fn defaults(self) -> Value {
        match self {
            Self::Llama | Self::Granite | Self::GraniteMoe | Self::Bert | Self::Roberta => json!({}),
            Self::Mistral | Self::Qwen2 | Self::Qwen3Moe => json!({"sliding_window": 4096}),
            Self::Qwen3 => json!({"sliding_window": 4096, "head_dim": 128}),
            Self::Qwen3Next | Self::Qwen35 | Self::Qwen35Moe => {
                json!({"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768})
            }
            Self::Gemma3 | Self::Gemma4 => json!({
                "vocab_size": if self == Self::Gemma3 { 262_208 } else { 262_144 },
                "sliding_window": if self == Self::Gemma3 { 4096 } else { 512 },
                "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                "max_position_embeddings": 131_072, "tie_word_embeddings": true,
            }),
            Self::GptOss => json!({
                "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
                "max_position_embeddings": 131_072,
            }),
            Self::Phi3 => json!({
                "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            }),
        }
    }
}
