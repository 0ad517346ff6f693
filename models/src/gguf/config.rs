//! From a GGUF file's settings to the `config.json` that they were made from.
//!
//! Where llama.cpp's converter drops a field, its value here is the one that llama.cpp assumes.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::header::{self, Header};
use super::names::{ROPE_DIVISORS, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS};
use super::settings::Settings;
use super::tensors::read_vector;
use super::vocabulary::TOKENS;
use crate::config::Family;

/// With the `model_type` of each.
const ARCHITECTURES: [(&str, &str); 13] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gpt-oss", "gpt_oss"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("llama", "llama"),
    ("phi3", "phi3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen3next", "qwen3_next"),
];

const SSM_SETTINGS: [&str; 5] =
    ["ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"];

pub fn family(header: &Header) -> Result<Family> {
    Family::named(Some(model_type(header)?), None)
}

fn model_type(header: &Header) -> Result<&'static str> {
    let architecture: &str = header.get("general.architecture")?;
    let found = ARCHITECTURES.iter().find(|&&(name, _)| name == architecture).map(|&(_, model_type)| model_type);
    let names = ARCHITECTURES.map(|(name, _)| name).join(", ");
    found.with_context(|| format!("unsupported architecture {architecture}; the supported ones are {names}"))
}

pub fn fields(header: &Header, family: Family) -> Result<Value> {
    let mut reader = Reader::new(header, family)?;
    match family {
        Family::Granite | Family::GraniteMoe => reader.granite()?,
        Family::Qwen3Moe => reader.qwen_experts()?,
        Family::Qwen35 => reader.delta_nets()?,
        Family::Qwen35Moe | Family::Qwen3Next => reader.delta_nets().and_then(|()| reader.qwen_experts())?,
        Family::Gemma3 => reader.gemma_3()?,
        Family::Gemma4 => reader.gemma_4()?,
        Family::GptOss => reader.gpt_oss()?,
        Family::Phi3 => reader.phi()?,
        // llama.cpp does not apply a window to these.
        _ => reader.settings.ignore(&["attention.sliding_window"]),
    }
    reader.finish()
}

struct Reader<'a> {
    settings: Settings<'a>,
    family: Family,
    layers: usize,
    head_dim: usize,
    fields: Value,
}

impl<'a> Reader<'a> {
    /// Reads what all families have.
    fn new(header: &'a Header, family: Family) -> Result<Self> {
        let settings = Settings::new(header, header.get("general.architecture")?);
        let blocks: usize = settings.get("block_count")?;
        ensure!(blocks <= header.tensors.len(), "it has fewer tensors than its {blocks} layers need");
        // The last blocks may be there only to predict further tokens.
        let layers = blocks.saturating_sub(settings.find("nextn_predict_layers")?.unwrap_or(0));
        let hidden_size: usize = settings.get("embedding_length")?;
        let heads = settings.find_common("attention.head_count", 0..layers)?.filter(|&heads| heads > 0);
        let heads = heads.context("it has no layers, or no attention.head_count")?;
        let head_dim = settings.find("attention.key_length")?.unwrap_or(hidden_size / heads);
        let fields = json!({
            "model_type": model_type(header)?,
            "vocab_size": header.get::<&[header::Value]>(TOKENS)?.len(),
            "hidden_size": hidden_size,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "head_dim": head_dim,
            "max_position_embeddings": settings.get::<usize>("context_length")?,
            "rms_norm_eps": settings.get::<f32>("attention.layer_norm_rms_epsilon")?,
            "tie_word_embeddings": !header.tensors.contains_key("output.weight"),
        });
        let mut reader = Self { settings, family, layers, head_dim, fields };
        reader.fields["rope_parameters"] = reader.rope()?;
        if family != Family::Gemma4 {
            let kv_heads = reader.settings.find_common("attention.head_count_kv", 0..layers)?;
            let intermediate_size = reader.settings.find_common("feed_forward_length", 0..layers)?;
            reader
                .set(json!({"num_key_value_heads": kv_heads.unwrap_or(heads), "intermediate_size": intermediate_size}));
        }
        Ok(reader)
    }

    fn set(&mut self, fields: Value) {
        fields.as_object().into_iter().flatten().for_each(|(name, value)| self.fields[name] = value.clone());
    }

    fn has(&self, layer: usize, tensor: &str) -> bool {
        self.settings.header.tensors.contains_key(&format!("blk.{layer}.{tensor}.weight"))
    }

    fn rope(&self) -> Result<Value> {
        let settings = &self.settings;
        let factor = settings.find::<f32>("rope.scaling.factor")?.or(settings.find("rope.scale_linear")?);
        let original_context = settings.find_positive("rope.scaling.original_context_length")?;
        let mut rope = match (settings.find("rope.scaling.type")?, factor.filter(|&factor| factor != 0.0)) {
            (Some("none"), _) | (None | Some("linear" | "yarn"), None) => json!({"rope_type": "default"}),
            (Some("longrope"), None) if self.family == Family::Phi3 => json!({"rope_type": "default"}),
            (None | Some("linear"), Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
            (Some("yarn"), Some(factor)) => json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original_context.unwrap_or(settings.get("context_length")?),
                "attention_factor": settings.find::<f32>("rope.scaling.yarn_attn_factor")?,
                "beta_fast": settings.find::<f32>("rope.scaling.yarn_beta_fast")?,
                "beta_slow": settings.find::<f32>("rope.scaling.yarn_beta_slow")?,
                // No file states it. This is what the published checkpoints have.
                "truncate": self.family != Family::GptOss,
            }),
            (Some(other), _) => bail!("the rope scaling `{other}` is not supported"),
        };
        rope["rope_theta"] = settings.find("rope.freq_base")?.unwrap_or(10_000f32).into();
        Ok(rope)
    }

    fn rotate_a_part(&mut self) -> Result<()> {
        let rotated = self.settings.find("rope.dimension_count")?.unwrap_or(self.head_dim);
        self.fields["rope_parameters"]["partial_rotary_factor"] = share(rotated, self.head_dim).into();
        Ok(())
    }

    /// `period` counts from one layer with full attention to the next.
    fn sliding_layers(&mut self, period: usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.settings.find_positive("attention.sliding_window")?;
        let period = match self.settings.find::<&header::Value>(PATTERN)? {
            Some(header::Value::Integer(_)) => Some(self.settings.get(PATTERN)?),
            Some(_) => None,
            None => Some(period),
        };
        let mut slides = match period {
            Some(period) => all_but_every(period, self.layers),
            None => self.settings.find_by_layer(PATTERN, self.layers)?.unwrap_or_default(),
        };
        slides.iter_mut().for_each(|slides| *slides &= window.is_some());
        self.set(json!({"sliding_window": window, "layer_types": layer_types(&slides, "sliding_attention")}));
        Ok(slides)
    }

    fn experts(&mut self, chosen_field: &str) -> Result<()> {
        const SOFTMAX: usize = 1;
        self.fields["num_experts"] = self.settings.get::<usize>("expert_count")?.into();
        self.fields[chosen_field] = self.settings.get::<usize>("expert_used_count")?.into();
        self.settings.expect("expert_gating_func", &[SOFTMAX])
    }

    fn granite(&mut self) -> Result<()> {
        let scale = |name, usual| Ok::<f32, anyhow::Error>(self.settings.find(name)?.unwrap_or(usual));
        self.set(json!({
            "attention_multiplier": scale("attention.scale", (self.head_dim as f32).sqrt().recip())?,
            "embedding_multiplier": scale("embedding_scale", 1.0)?,
            "residual_multiplier": scale("residual_scale", 1.0)?,
            "logits_scaling": scale("logit_scale", 1.0)?,
        }));
        // Granite 4's files have these even if no layer is a Mamba or has a shared expert. Else the tensors are refused.
        self.settings.ignore(&SSM_SETTINGS);
        self.settings.ignore(&["expert_shared_feed_forward_length"]);
        // Here it says whether there is a rope at all.
        self.settings.expect("rope.scaling.finetuned", &[true])?;
        if self.family == Family::GraniteMoe { self.experts("num_experts_per_tok") } else { Ok(()) }
    }

    fn qwen_experts(&mut self) -> Result<()> {
        let dense: Vec<_> = (0..self.layers).filter(|&layer| self.has(layer, "ffn_down")).collect();
        self.set(json!({
            "moe_intermediate_size": self.settings.get::<usize>("expert_feed_forward_length")?,
            "shared_expert_intermediate_size": self.settings.find_positive("expert_shared_feed_forward_length")?,
            "mlp_only_layers": (!dense.is_empty()).then_some(dense),
            "norm_topk_prob": self.settings.find("expert_weights_norm")?.unwrap_or(true),
        }));
        self.experts("num_experts_per_tok")
    }

    fn delta_nets(&mut self) -> Result<()> {
        let [taps, key_dim, key_heads, value_heads, values] = SSM_SETTINGS.map(|name| self.settings.get::<usize>(name));
        let (value_heads, period) = (value_heads?, self.settings.find("full_attention_interval")?.unwrap_or(4));
        let is_recurrent = self.settings.find_by_layer("attention.recurrent_layers", self.layers)?;
        self.set(json!({
            "linear_conv_kernel_dim": taps?,
            "linear_key_head_dim": key_dim?,
            "linear_num_key_heads": key_heads?,
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": values?.checked_div(value_heads).unwrap_or(0),
            "layer_types": layer_types(&is_recurrent.unwrap_or(all_but_every(period, self.layers)), "linear_attention"),
        }));
        // In a text, all sections have the same position.
        self.settings.ignore(&["rope.dimension_sections"]);
        self.rotate_a_part()
    }

    /// Only the layers with full attention have a scaled rope.
    fn gemma(&mut self) -> Result<Vec<bool>> {
        let theta = self.settings.find("rope.freq_base_swa")?.unwrap_or(10_000f32);
        let sliding = json!({"rope_type": "default", "rope_theta": theta});
        self.set(json!({
            "rope_parameters": {"full_attention": self.fields["rope_parameters"], "sliding_attention": sliding},
            "final_logit_softcapping": self.settings.find::<f32>("final_logit_softcapping")?.filter(|&cap| cap != 0.0),
        }));
        self.sliding_layers(6)
    }

    fn gemma_3(&mut self) -> Result<()> {
        const LAYERS_OF_27B: usize = 62;
        let size = |name: &str| self.fields[name].as_u64().expect("it has been read") as usize;
        let width_by_head = size("hidden_size") / size("num_attention_heads");
        self.set(
            json!({"query_pre_attn_scalar": if self.layers == LAYERS_OF_27B { width_by_head } else { self.head_dim }}),
        );
        self.gemma().map(drop)
    }

    fn gemma_4(&mut self) -> Result<()> {
        let (slides, settings) = (self.gemma()?, &self.settings);
        let shared = settings.find("attention.shared_kv_layers")?.unwrap_or(0);
        let (first_shared, slides) = (self.layers.saturating_sub(shared), &slides);
        let those = |do_slide: bool| (0..slides.len()).filter(move |&layer| slides[layer] == do_slide);
        let sliding_head_dim: usize = settings.get("attention.key_length_swa")?;
        settings.expect("attention.value_length_swa", &[sliding_head_dim])?;
        settings.expect("rope.dimension_count_swa", &[sliding_head_dim])?;
        let keys_are_values = those(false).any(|layer| layer < first_shared && !self.has(layer, "attn_v"));
        let kv_heads = |do_slide| settings.find_common("attention.head_count_kv", those(do_slide));
        let intermediate_size = settings.find_common("feed_forward_length", 0..first_shared)?;
        let shared_intermediate_size = settings.find_common("feed_forward_length", first_shared..self.layers)?;
        let has_experts = settings.find_positive("expert_count")?.is_some();
        self.set(json!({
            "head_dim": sliding_head_dim,
            "global_head_dim": self.head_dim,
            "num_key_value_heads": kv_heads(true)?.or(kv_heads(false)?),
            "num_global_key_value_heads": kv_heads(false)?.filter(|_| keys_are_values),
            "attention_k_eq_v": keys_are_values,
            "num_kv_shared_layers": shared,
            "intermediate_size": intermediate_size,
            "use_double_wide_mlp": shared_intermediate_size > intermediate_size,
            "hidden_size_per_layer_input": settings.find::<usize>("embedding_length_per_layer_input")?.unwrap_or(0),
            "vocab_size_per_layer_input": self.fields["vocab_size"],
            "enable_moe_block": has_experts,
            "moe_intermediate_size": settings.find_positive("expert_feed_forward_length")?,
        }));
        if has_experts {
            self.experts("top_k_experts")?;
        }
        // The pairs that stay as they are have a divisor of 1e30.
        let divisors = self.vector(ROPE_DIVISORS)?.with_context(|| format!("it lacks the tensor {ROPE_DIVISORS}"))?;
        let rotated = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
        let is_proportional =
            2 * divisors.len() == self.head_dim && divisors[rotated..].iter().all(|&rest| rest > 1e20);
        ensure!(is_proportional, "its values of {ROPE_DIVISORS} are not supported");
        let rope = &mut self.fields["rope_parameters"]["full_attention"];
        ensure!(rope["rope_type"] == "default", "a scaled rope is not supported in Gemma 4");
        (rope["rope_type"], rope["partial_rotary_factor"]) =
            ("proportional".into(), share(rotated, divisors.len()).into());
        Ok(())
    }

    fn gpt_oss(&mut self) -> Result<()> {
        self.set(json!({"intermediate_size": self.settings.get::<usize>("expert_feed_forward_length")?}));
        self.settings.expect("rope.freq_base_swa", &[self.settings.get::<f32>("rope.freq_base")?])?;
        self.sliding_layers(2)?;
        self.experts("num_experts_per_tok")
    }

    fn phi(&mut self) -> Result<()> {
        self.set(json!({"sliding_window": self.settings.find_positive("attention.sliding_window")?}));
        if let Some(long) = self.vector(ROPE_LONG_FACTORS)? {
            let short = self.vector(ROPE_SHORT_FACTORS)?;
            self.set(json!({
                "original_max_position_embeddings": self.settings.get::<usize>("rope.scaling.original_context_length")?,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "rope_theta": self.fields["rope_parameters"]["rope_theta"],
                    "long_factor": long,
                    "short_factor": short.with_context(|| format!("it lacks the tensor {ROPE_SHORT_FACTORS}"))?,
                    "attention_factor": self.settings.find("rope.scaling.attn_factor")?.unwrap_or(1f32),
                },
            }));
        }
        self.rotate_a_part()
    }

    fn vector(&self, name: &str) -> Result<Option<Vec<f32>>> {
        read_vector(self.settings.header, name)
    }

    /// What no family has taken up must have the value that changes nothing.
    fn finish(self) -> Result<Value> {
        let Self { settings, fields, head_dim, .. } = self;
        let rope = &fields["rope_parameters"];
        if fields["num_experts"].is_null() {
            let experts = settings.find::<usize>("expert_count")?.unwrap_or(0);
            ensure!(experts <= 1, "it has {experts} experts, which are not supported in this architecture");
            settings.ignore(&["expert_used_count", "expert_feed_forward_length"]);
        }
        if fields["norm_topk_prob"].is_null() {
            settings.expect("expert_weights_norm", &[true])?;
        }
        if rope["partial_rotary_factor"].is_null() {
            let is_whole = settings.find::<usize>("rope.dimension_count")?.is_none_or(|rotated| rotated == head_dim);
            ensure!(is_whole, "rope on a part of each head is not supported in this architecture");
        }
        if rope["rope_type"] != "longrope" {
            settings.expect("rope.scaling.attn_factor", &[1f32])?;
        }
        settings.expect("rope.scaling.yarn_ext_factor", &[1f32])?;
        settings.expect("attention.causal", &[true])?;
        settings.expect("attention.value_length", &[head_dim])?;
        settings.expect("expert_group_count", &[0usize, 1])?;
        settings.expect("expert_group_used_count", &[0usize, 1])?;
        settings.expect("expert_weights_scale", &[0f32, 1.0])?;
        settings.ignore(&[
            "vocab_size",
            "rope.scaling.finetuned",
            "pooling_type",
            "tensor_data_layout",
            "use_parallel_residual",
        ]);
        settings.refuse_the_rest().map(|()| fields)
    }
}

/// The factor that gives `part` again when its product with `whole` is rounded down.
fn share(part: usize, whole: usize) -> f64 {
    if part == whole { 1.0 } else { (part as f64 + 0.25) / whole as f64 }
}

fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

fn layer_types<'a>(is_other: &[bool], other: &'a str) -> Vec<&'a str> {
    is_other.iter().map(|&is_other| if is_other { other } else { "full_attention" }).collect()
}
