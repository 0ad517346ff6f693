//! Models that need no download: a real shape, seeded random weights, and a tokenizer with one token for each byte.

use anyhow::{Result, bail};
use serde_json::{Map, json};
use standfast_device::Format;

use crate::config::Config;
use crate::image::Tensors;
use crate::text::{TextSources, added_token, byte_symbol};

const START: &str = "<|im_start|>";
const END: &str = "<|im_end|>";
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}";

pub fn describe(name: &str) -> Result<(Config, TextSources)> {
    let llama_3 = |hidden: u32, inner: u32, layers: u32, tied: bool, rope_factor: u32| {
        json!({
            "vocab_size": 128_256, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5, "tie_word_embeddings": tied,
            "rope_parameters": {
                "rope_type": "llama3", "rope_theta": 500_000, "factor": rope_factor, "low_freq_factor": 1,
                "high_freq_factor": 4, "original_max_position_embeddings": 8192,
            },
        })
    };
    let config: Config = serde_json::from_value(match name {
        "tiny" => json!({
            "vocab_size": 258, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
            "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32_768,
        }),
        "llama-3.2-1b" => llama_3(2048, 8192, 16, true, 32),
        "llama-3.1-8b" => llama_3(4096, 14_336, 32, false, 8),
        _ => bail!("there is no synthetic model `{name}`; choose tiny, llama-3.2-1b or llama-3.1-8b"),
    })?;
    let text = byte_text(config.vocab_size);
    Ok((config, text))
}

/// Ids beyond the bytes and the two control tokens are never encoded. They decode as words, so that a client sees
/// something for every token.
fn byte_text(vocabulary: usize) -> TextSources {
    let bytes = (0..=u8::MAX).map(|byte| byte_symbol(byte).to_string());
    let words = (258..).map(|id| format!("{}w{id}", byte_symbol(b' ')));
    let symbols = bytes.chain([START.into(), END.into()]).chain(words);
    let ids: Map<_, _> = symbols.zip(0..vocabulary).map(|(symbol, id)| (symbol, id.into())).collect();
    let controls = [added_token(256, START, true), added_token(257, END, true)];
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokenizer = json!({
        "added_tokens": controls, "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    });
    TextSources {
        default_prompt: String::new(),
        tokenizer: tokenizer.to_string(),
        chat_template: Some(CHAT_TEMPLATE.into()),
        tool_template: None,
        named_tokens: [("eos_token".into(), END.into())].into(),
        sampling: Default::default(),
    }
}

pub struct RandomTensors;

impl Tensors for RandomTensors {
    fn format(&self, _: &str) -> Format {
        Format::Bf16
    }

    fn check(&self, _: &[(&str, Vec<usize>)]) -> Result<()> {
        Ok(())
    }

    /// A matrix is scaled so that a product keeps the variance of its input.
    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let seed = tensor.bytes().fold(row as u64, |seed, byte| seed.wrapping_mul(1_000_003).wrapping_add(byte.into()));
        let (mut rng, width) = (fastrand::Rng::with_seed(seed), (12.0 / out.len() as f32).sqrt());
        match tensor.ends_with("norm.weight") {
            true => out.fill(1.0),
            false => out.fill_with(|| (f32::from(rng.u16(..)) / 65_535.0 - 0.5) * width),
        }
        Ok(())
    }
}
