//! The architectures. Each writes its forward pass, and gives the weights that it needs their places in the image.

mod bert;
mod decoder;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use anyhow::{Result, bail};
pub use decoder::{EMBEDDINGS, OUTPUT_HEAD};
use standfast_device::Program;

use crate::config::Config;
use crate::image::Image;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Bert,
    Roberta,
}

/// With the `model_type` and the architecture that a `config.json` names.
const FAMILIES: [(Family, &str, &str); 8] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Mistral, "ministral", "MinistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::Bert, "bert", "BertModel"),
    (Family::Roberta, "roberta", "RobertaModel"),
    (Family::Roberta, "xlm-roberta", "XLMRobertaModel"),
];

impl Family {
    pub fn named(model_type: Option<&str>, architecture: Option<&str>) -> Result<Self> {
        let known = FAMILIES.iter().find(|(_, known_type, known_architecture)| {
            model_type.is_none_or(|name| name == *known_type)
                && architecture.is_none_or(|name| name.eq_ignore_ascii_case(known_architecture))
        });
        match known.filter(|_| model_type.or(architecture).is_some()) {
            Some(&(family, ..)) => Ok(family),
            None => bail!(
                "unsupported architecture {} (model_type {}) in config.json; the supported ones are {}",
                architecture.unwrap_or("unnamed"),
                model_type.unwrap_or("unnamed"),
                FAMILIES.map(|(.., architecture)| architecture).join(", "),
            ),
        }
    }

    pub fn is_encoder(self) -> bool {
        matches!(self, Self::Bert | Self::Roberta)
    }
}

pub fn plan(config: &Config, image: &mut Image<'_>) -> Program {
    match config.family {
        Family::Llama => llama::plan(config, image),
        Family::Mistral => mistral::plan(config, image),
        Family::Qwen2 => qwen2::plan(config, image),
        Family::Qwen3 => qwen3::plan(config, image),
        Family::Bert | Family::Roberta => bert::plan(config, image),
    }
}

/// Whether a checkpoint may hold this tensor although no plan asks for it.
pub fn is_redundant(tensor: &str) -> bool {
    let is_constant = [".inv_freq", ".position_ids", ".token_type_ids"].iter().any(|name| tensor.ends_with(name));
    is_constant || tensor == OUTPUT_HEAD || tensor.starts_with("pooler.")
}
