//! `config.json`, as transformers 4 and 5 write it. What all families have is read here, and each reads the rest itself.

mod family;
mod fields;
pub mod pooling;
pub mod quantized;
mod rope;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use standfast_device::Rope;

pub use self::family::Family;
use self::fields::is_harmless;
pub use self::fields::{Fields, check_size};
use self::pooling::PoolingConfig;
use self::quantized::Scheme;
use self::rope::RopeConfig;
use crate::files::Files;

pub const HEADS_MAX: usize = 1 << 10;
pub const HEAD_DIM_MAX: usize = 1 << 12;
pub const INNER_MAX: usize = 1 << 19;
pub const EXPERTS_MAX: usize = 1 << 10;
const POSITIONS_MAX: usize = 1 << 24;

#[derive(Debug)]
pub struct Config {
    pub family: Family,
    /// Those of the text model.
    pub fields: Fields,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    pub max_position_embeddings: usize,
    /// RoBERTa counts on from its padding token.
    pub first_position: usize,
    pub epsilon: f32,
    pub tie_word_embeddings: bool,
    /// How its tensors are quantized, if some are.
    pub quantized: Option<Scheme>,
    /// For layers with full attention, and for those with a window.
    ropes: [RopeConfig; 2],
    /// For each of the rope's frequencies, if there are any.
    pub rope_divisors: Vec<f32>,
    /// The operator's.
    pub max_model_len: Option<usize>,
    end_tokens: Vec<u32>,
    /// Those that it must not generate, such as the markers of an image.
    pub suppressed_tokens: BTreeSet<usize>,
    pub pooling_config: Option<PoolingConfig>,
    /// The file to name in errors.
    pub origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

/// `generation_config.json`
#[derive(Default, Deserialize)]
struct Generation {
    eos_token_id: Option<Tokens>,
    suppress_tokens: Option<BTreeSet<usize>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

impl Config {
    pub fn read(files: &Files) -> Result<Self> {
        let file = files.require("config.json")?;
        let origin = file.path.display().to_string();
        let mut config = Self::from_json(file.read_json()?).context(origin.clone())?;
        config.origin = origin;
        if config.family.is_encoder() {
            config.pooling_config = Some(PoolingConfig::read(files, config.hidden_size)?);
        } else {
            let generation: Generation = files.find_json("generation_config.json")?.unwrap_or_default();
            config.end_tokens.extend(list(generation.eos_token_id));
            config.suppressed_tokens = generation.suppress_tokens.unwrap_or_default();
            if config.quantized.is_none() {
                config.quantized = Scheme::read_model_opt_file(files)?;
            }
        }
        Ok(config)
    }

    pub fn from_json(json: Value) -> Result<Self> {
        let Value::Object(values) = json else { bail!("it is not a JSON object") };
        let outer = Fields::new(values.clone());
        // First, because another family's file would otherwise be blamed for a missing field.
        let (model_type, architectures) =
            (outer.get::<String>("model_type")?, outer.get::<Vec<String>>("architectures")?);
        let family = Family::named(model_type.as_deref(), architectures.iter().flatten().next().map(String::as_str))?;
        let quantized = Scheme::read(&outer, family)?;
        let (mut end_tokens, is_tied) = (list(outer.get("eos_token_id")?), outer.flag("tie_word_embeddings")?);

        let mut values = text_model(&outer)?.unwrap_or(values);
        for (name, value) in family.defaults().as_object().into_iter().flatten() {
            values.entry(name).or_insert_with(|| value.clone());
        }
        let fields = Fields::new(values);
        let quantized = quantized.or(Scheme::read(&fields, family)?);
        end_tokens.extend(list(fields.get("eos_token_id")?));
        for name in ["add_cross_attention", "is_encoder_decoder"] {
            fields.only(name, [false])?;
        }
        fields.only("pruned_heads", [Map::new()])?;

        let (hidden_size, heads) =
            (fields.size("hidden_size", 1 << 17)?, fields.size("num_attention_heads", HEADS_MAX)?);
        let positions = fields.find_size("max_position_embeddings", POSITIONS_MAX)?.unwrap_or(2048);
        let (epsilon_name, usual) =
            if family.is_encoder() { ("layer_norm_eps", 1e-12) } else { ("rms_norm_eps", 1e-6) };
        let epsilon = fields.get(epsilon_name)?.unwrap_or(usual);
        ensure!((0.0..1.0).contains(&epsilon), "{epsilon_name} must be from 0 to 1");
        let first_position = match family {
            Family::Roberta => fields.get::<i32>("pad_token_id")?.unwrap_or(1).max(0) as usize + 1,
            _ => 0,
        };
        let config = Self {
            family,
            vocab_size: fields.size("vocab_size", 1 << 22)?,
            hidden_size,
            num_hidden_layers: fields.size("num_hidden_layers", 1 << 10)?,
            num_attention_heads: heads,
            kv_heads: fields.get("num_key_value_heads")?.unwrap_or(heads),
            head_dim: fields.get("head_dim")?.unwrap_or(hidden_size / heads),
            max_position_embeddings: positions,
            first_position,
            epsilon,
            tie_word_embeddings: fields.flag("tie_word_embeddings")? || is_tied,
            quantized,
            ropes: RopeConfig::read(&fields, family, positions)?,
            rope_divisors: Vec::new(),
            max_model_len: None,
            end_tokens,
            suppressed_tokens: BTreeSet::new(),
            pooling_config: None,
            origin: "the model's settings".into(),
            fields,
        };
        config.check_heads(config.kv_heads, config.head_dim)?;
        check_size("max_position_embeddings", config.context_max(), POSITIONS_MAX)?;
        Ok(config)
    }

    pub fn check_heads(&self, kv_heads: usize, head_dim: usize) -> Result<()> {
        check_size("num_key_value_heads", kv_heads, HEADS_MAX)?;
        check_size("head_dim", head_dim, HEAD_DIM_MAX)?;
        let is_grouped = self.num_attention_heads.is_multiple_of(kv_heads);
        ensure!(is_grouped, "num_attention_heads must be a multiple of num_key_value_heads");
        ensure!(head_dim.is_multiple_of(2), "head_dim is {head_dim}, but must be even");
        Ok(())
    }

    pub fn kv_heads(&self) -> usize {
        self.kv_heads
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    pub fn intermediate_size(&self) -> Result<usize> {
        self.fields.size("intermediate_size", INNER_MAX)
    }

    pub fn context_max(&self) -> usize {
        let positions = self.ropes[0].context(self.max_position_embeddings, self.max_model_len);
        let tokens_max = self.pooling_config.as_ref().and_then(|pooling_config| pooling_config.tokens_max);
        positions.saturating_sub(self.first_position).min(tokens_max.unwrap_or(usize::MAX))
    }

    /// `None` also if no context outgrows it.
    pub fn sliding_window(&self) -> Result<Option<usize>> {
        Ok(self.fields.find_size("sliding_window", POSITIONS_MAX)?.filter(|&window| window < self.context_max()))
    }

    /// Each layer has full attention or is of the `other` type. If the config has no list, `is_other` tells.
    pub fn layer_types(&self, other: LayerType, is_other: impl Fn(usize) -> bool) -> Result<Vec<LayerType>> {
        let layers = self.num_hidden_layers;
        let usual = || (0..layers).map(|layer| if is_other(layer) { other } else { LayerType::Full }).collect();
        let types: Vec<_> = self.fields.get("layer_types")?.unwrap_or_else(usual);
        ensure!(types.len() == layers, "layer_types has {} entries, but num_hidden_layers is {layers}", types.len());
        match types.iter().find(|&&kind| kind != other && kind != LayerType::Full) {
            Some(kind) => bail!("layer_types has {kind:?} attention, which this architecture lacks"),
            None => Ok(types),
        }
    }

    pub fn rope(&self, layer_type: LayerType, head_dim: usize) -> Result<Rope> {
        self.ropes[usize::from(layer_type == LayerType::Sliding)].rope(
            head_dim,
            self.context_max(),
            &self.rope_divisors,
        )
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        self.end_tokens.clone()
    }
}

/// The fields of a multimodal checkpoint's text model.
fn text_model(outer: &Fields) -> Result<Option<Map<String, Value>>> {
    let Some(text) = outer.get::<Map<String, Value>>("text_config")? else { return Ok(None) };
    outer.ignore(&["vision_config", "audio_config", "mm_tokens_per_image", "vision_soft_tokens_per_image"]);
    outer.ignore(&["language_model_only"]);
    // Some trainers repeat them outside.
    for (name, value) in &text {
        ensure!(
            name == "tie_word_embeddings"
                || is_harmless(name)
                || outer.get::<Value>(name)?.is_none_or(|repeated| repeated == *value),
            "{name} differs from that in text_config, which is the one that counts; remove it"
        );
    }
    outer.refuse_unread().map(|()| Some(text))
}

fn list(tokens: Option<Tokens>) -> Vec<u32> {
    match tokens {
        None => Vec::new(),
        Some(Tokens::One(token)) => vec![token],
        Some(Tokens::Several(tokens)) => tokens,
    }
}
