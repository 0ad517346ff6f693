//! The format in which each tensor is served.

use standfast_control::Quantization;
use standfast_device::Format;

use crate::config::Config;

/// What `--quantize` makes of one model.
#[derive(Clone, Copy)]
pub struct Recipe {
    quantization: Quantization,
    layers: usize,
    /// Whether the embeddings serve only as a table.
    has_own_head: bool,
}

impl Recipe {
    pub fn new(quantization: Quantization, config: &Config) -> Self {
        let has_own_head = !config.tie_word_embeddings && !config.family.is_encoder();
        Self { quantization, layers: config.num_hidden_layers, has_own_head }
    }

    /// Of a matrix in a layer.
    pub fn format(self, tensor: &str, in_features: usize) -> Format {
        match self.quantization {
            Quantization::Q8_0 => Format::Q8_0,
            Quantization::Q4_0 => Format::Q4_0,
            Quantization::Q4KM => fit(self.k_format(tensor), in_features),
        }
    }

    /// Of an embedding table or an output head. Few bits do most harm in a head.
    pub fn vocabulary_format(self, tensor: &str, in_features: usize) -> Format {
        let is_table = tensor.contains("per_layer") || self.has_own_head && tensor.contains("embed_tokens");
        match self.quantization {
            Quantization::Q8_0 | Quantization::Q4_0 => Format::Q8_0,
            Quantization::Q4KM => fit(if is_table { Format::Q4K } else { Format::Q6K }, in_features),
        }
    }

    /// The mix that llama.cpp calls Q4_K_M: values and down projections get more bits in the first and the last eighth
    /// of the layers, and in every third between.
    fn k_format(self, tensor: &str) -> Format {
        let (layer, eighth) = (tensor.split('.').find_map(|word| word.parse::<usize>().ok()), self.layers / 8);
        let gets_more = |layer| !(eighth..7 * self.layers / 8).contains(&layer) || (layer - eighth) % 3 == 2;
        match tensor.rsplit('.').nth(1) {
            Some("v_proj" | "down_proj") if layer.is_some_and(gets_more) => Format::Q6K,
            Some("qkv_proj" | "in_proj_qkv" | "in_proj_qkvz") => Format::Q5K,
            _ => Format::Q4K,
        }
    }
}

/// Rows that are no whole blocks of 256 take a format with blocks of 32.
fn fit(format: Format, in_features: usize) -> Format {
    match format {
        _ if in_features.is_multiple_of(256) => format,
        Format::Q4K => Format::Q5_0,
        Format::Q5K => Format::Q5_1,
        _ => Format::Q8_0,
    }
}

/// Rounding to as many bits, or to more, would save nothing.
pub fn smaller(stored: Format, asked: Option<Format>) -> Format {
    let bits = |format: Format| format.quantized_bits().unwrap_or(16);
    asked.filter(|&asked| bits(asked) < bits(stored)).unwrap_or(stored)
}

/// For tensors that must share a matrix. Eight bits add little to the error of fewer, and BF16 has the range of all.
pub fn common(first: Format, second: Format) -> Format {
    match (first.quantized_bits(), second.quantized_bits()) {
        _ if first == second => first,
        (Some(_), Some(_)) => Format::Q8_0,
        _ => Format::Bf16,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn q4_k_m_gives_more_bits_to_the_layers_and_tensors_that_llama_cpp_does() {
        let recipe = Recipe { quantization: Quantization::Q4KM, layers: 24, has_own_head: true };
        let format = |layer, name, width| recipe.format(&format!("model.layers.{layer}.{name}_proj.weight"), width);
        for name in ["self_attn.v", "mlp.down", "mlp.experts.7.down"] {
            let finer = (0..24).filter(|&layer| format(layer, name, 512) == Format::Q6K);
            assert!(finer.eq([0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]), "{name}");
        }
        let formats = |width| ["mlp.up", "self_attn.qkv", "self_attn.v"].map(|name| format(0, name, width));
        assert_eq!(formats(512), [Format::Q4K, Format::Q5K, Format::Q6K]);
        assert_eq!(formats(576), [Format::Q5_0, Format::Q5_1, Format::Q8_0]);
        let table = |recipe: Recipe| recipe.vocabulary_format("model.embed_tokens.weight", 512);
        assert_eq!([recipe, Recipe { has_own_head: false, ..recipe }].map(table), [Format::Q4K, Format::Q6K]);
        assert_eq!(recipe.vocabulary_format("lm_head.weight", 512), Format::Q6K);
    }
}
