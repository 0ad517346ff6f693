//! What a checkpoint's tensors are called in a GGUF file.

use crate::config::Family;

pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
pub const ROPE_LONG_FACTORS: &str = "rope_factors_long.weight";
pub const ROPE_SHORT_FACTORS: &str = "rope_factors_short.weight";

/// The name, and which expert of that tensor is meant. `None` if no file has such a tensor.
pub fn stored_name(family: Family, name: &str) -> Option<(String, Option<usize>)> {
    let Some(name) = name.strip_prefix("model.layers.") else {
        let (stem, ending) = name.rsplit_once('.')?;
        return Some((format!("{}.{ending}", outside_layers(stem)?), None));
    };
    let (layer, name) = name.split_once('.')?;
    if let Some(whole) = with_other_ending(name) {
        return Some((format!("blk.{layer}.{whole}"), None));
    }
    let (stem, ending) = name.rsplit_once('.')?;
    let Some(stem) = stem.strip_prefix("mlp.experts.") else {
        return Some((format!("blk.{layer}.{}.{ending}", in_layer(family, stem)?), None));
    };
    let (expert, stem) = stem.split_once('.')?;
    Some((format!("blk.{layer}.ffn_{}_exps.{ending}", stem.strip_suffix("_proj")?), Some(expert.parse().ok()?)))
}

fn outside_layers(stem: &str) -> Option<&'static str> {
    Some(match stem {
        "model.embed_tokens" => "token_embd",
        "model.norm" => "output_norm",
        "lm_head" => "output",
        "model.embed_tokens_per_layer" => "per_layer_token_embd",
        "model.per_layer_model_projection" => "per_layer_model_proj",
        "model.per_layer_projection_norm" => "per_layer_proj_norm",
        _ => return None,
    })
}

fn with_other_ending(name: &str) -> Option<&'static str> {
    Some(match name {
        "self_attn.sinks" => "attn_sinks.weight",
        "linear_attn.A_log" => "ssm_a",
        "linear_attn.dt_bias" => "ssm_dt.bias",
        "router.scale" => "ffn_gate_inp.scale",
        "router.per_expert_scale" => "ffn_down_exps.scale",
        "layer_scalar" => "layer_output_scale.weight",
        _ => return None,
    })
}

fn in_layer(family: Family, stem: &str) -> Option<&'static str> {
    use Family::{Gemma3, Gemma4, GptOss, Phi3, Qwen3Next, Qwen35, Qwen35Moe};
    Some(match stem {
        "input_layernorm" => "attn_norm",
        "post_attention_layernorm" => match family {
            Gemma3 | Gemma4 | GptOss | Qwen3Next | Qwen35 | Qwen35Moe => "post_attention_norm",
            _ => "ffn_norm",
        },
        "pre_feedforward_layernorm" => "ffn_norm",
        "pre_feedforward_layernorm_2" => "pre_ffw_norm_2",
        "post_feedforward_layernorm" => "post_ffw_norm",
        "post_feedforward_layernorm_1" => "post_ffw_norm_1",
        "post_feedforward_layernorm_2" => "post_ffw_norm_2",
        "self_attn.q_proj" => "attn_q",
        "self_attn.k_proj" => "attn_k",
        "self_attn.v_proj" => "attn_v",
        "self_attn.qkv_proj" if family == Phi3 => "attn_qkv",
        "self_attn.q_norm" => "attn_q_norm",
        "self_attn.k_norm" => "attn_k_norm",
        "self_attn.o_proj" => "attn_output",
        "linear_attn.in_proj_qkv" => "attn_qkv",
        "linear_attn.in_proj_z" => "attn_gate",
        "linear_attn.in_proj_qkvz" => "ssm_in",
        "linear_attn.in_proj_b" => "ssm_beta",
        "linear_attn.in_proj_a" => "ssm_alpha",
        "linear_attn.in_proj_ba" => "ssm_ba",
        "linear_attn.conv1d" => "ssm_conv1d",
        "linear_attn.norm" => "ssm_norm",
        "linear_attn.out_proj" => "ssm_out",
        "mlp.gate_proj" => "ffn_gate",
        "mlp.up_proj" => "ffn_up",
        "mlp.gate_up_proj" if family == Phi3 => "ffn_up",
        "mlp.down_proj" => "ffn_down",
        "mlp.gate" => "ffn_gate_inp",
        "mlp.shared_expert_gate" => "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj" => "ffn_gate_shexp",
        "mlp.shared_expert.up_proj" => "ffn_up_shexp",
        "mlp.shared_expert.down_proj" => "ffn_down_shexp",
        "per_layer_input_gate" => "inp_gate",
        "per_layer_projection" => "proj",
        "post_per_layer_input_norm" => "post_norm",
        _ => return None,
    })
}
