//! The families' fixtures, with the settings and tensors that llama.cpp's converter gives them.

use candle_core::quantized::gguf_file::Value as Setting;
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::gguf_support::{Gguf, text};
use crate::support::{fixture, read_json};

/// In this order.
#[rustfmt::skip]
const RENAMES: &[(&str, &str)] = &[
    ("language_model.", ""), ("model.", ""), ("layers.", "blk."), ("lm_head", "output"),
    ("embed_tokens_per_layer", "per_layer_token_embd"), ("embed_tokens", "token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"), ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"), ("per_layer_projection", "proj"), ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"), ("input_layernorm", "attn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"), ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"), ("sinks", "sinks.weight"), ("o_proj", "output"),
    ("linear_attn.in_proj_qkv", "attn_qkv"), ("linear_attn.in_proj_z", "attn_gate"), ("in_proj_ba", "ba"),
    ("in_proj_b", "beta"), ("in_proj_a", "alpha"), ("A_log", "a"), ("dt_bias", "dt.bias"), ("out_proj", "out"),
    ("linear_attn.", "ssm_"), ("self_attn.", "attn_"), ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("router.per_expert_scale", "ffn_down_exps.scale"), ("router.proj", "router"), ("mlp.router", "router"),
    ("router", "ffn_gate_inp"), ("mlp.gate.", "ffn_gate_inp."), ("shared_expert_gate", "gate_inp_shexp"),
    ("shared_expert.gate", "gate_shexp"), ("shared_expert.up", "up_shexp"), ("shared_expert.down", "down_shexp"),
    ("mlp.gate_up_proj", "ffn_up"), ("mlp.", "ffn_"), ("_proj.", "."),
];

struct Converter {
    gguf: Gguf,
    architecture: &'static str,
    config: Value,
}

pub fn convert(name: &str, architecture: &'static str) -> Gguf {
    let source = fixture("families").join(name);
    let config = read_json(source.join("config.json"));
    let mut converter = Converter {
        gguf: Gguf::tiny_llama(),
        architecture,
        config: config.get("text_config").unwrap_or(&config).clone(),
    };
    converter.gguf.settings.retain(|key, _| key.starts_with("tokenizer."));
    converter.gguf.settings.insert("general.architecture", text(architecture));
    converter.gguf.tensors.clear();
    converter.settings();
    let mut tensors =
        Vec::from_iter(candle_core::safetensors::load(source.join("model.safetensors"), &Device::Cpu).unwrap());
    tensors.sort_by(|left, right| left.0.cmp(&right.0));
    for (name, tensor) in &tensors {
        if let Some(stem) = name.strip_suffix("_blocks") {
            let (_, scales) = tensors.iter().find(|(name, _)| *name == format!("{stem}_scales")).unwrap();
            converter.mxfp4(stem, tensor, scales);
        } else if !["_scales", "vision", "visual", "audio", "multi_modal", "mtp."]
            .iter()
            .any(|part| name.contains(part))
        {
            converter.tensor(name, tensor.to_dtype(DType::F32).unwrap());
        }
    }
    converter.gguf
}

impl Converter {
    fn size(&self, field: &str) -> usize {
        self.config[field].as_u64().unwrap_or_else(|| panic!("no {field}")) as usize
    }

    fn head_dim(&self) -> usize {
        let usual = self.size("hidden_size") / self.size("num_attention_heads");
        self.config["head_dim"].as_u64().map_or(usual, |size| size as usize)
    }

    fn is_hybrid(&self) -> bool {
        self.config.get("linear_num_key_heads").is_some()
    }

    fn set(&mut self, settings: Value) {
        fn setting(value: &Value) -> Setting {
            match value {
                Value::Bool(flag) => Setting::Bool(*flag),
                Value::String(string) => text(string),
                Value::Array(values) => Setting::Array(values.iter().map(setting).collect()),
                _ => value
                    .as_u64()
                    .map_or(Setting::F32(value.as_f64().unwrap() as f32), |size| Setting::U32(size as u32)),
            }
        }
        for (key, value) in settings.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()) {
            self.gguf.settings.insert(format!("{}.{key}", self.architecture).leak(), setting(value));
        }
    }

    fn vector(&mut self, name: &str, values: impl Iterator<Item = f32>) {
        self.gguf.tensors.insert(name.into(), Tensor::from_iter(values, &Device::Cpu).unwrap());
    }

    fn settings(&mut self) {
        let (config, head_dim, layers) = (&self.config.clone(), self.head_dim(), self.size("num_hidden_layers"));
        let either =
            |first: &str, second: &str| config.get(first).filter(|value| !value.is_null()).or(config.get(second));
        let ropes = either("rope_parameters", "rope_scaling").unwrap();
        let rope = ropes.get("full_attention").unwrap_or(ropes);
        let part = rope["partial_rotary_factor"].as_f64().or(config["partial_rotary_factor"].as_f64());
        let rotated = (head_dim as f64 * part.unwrap_or(1.0)) as usize;
        let are = |kind: &str| {
            config["layer_types"].as_array().map(|kinds| Vec::from_iter(kinds.iter().map(|its| its == kind)))
        };
        self.set(json!({
            "block_count": layers, "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"], "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"], "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": config["head_dim"], "attention.value_length": config["head_dim"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"], "attention.sliding_window": config["sliding_window"],
            "attention.scale": config["attention_multiplier"], "embedding_scale": config["embedding_multiplier"],
            "residual_scale": config["residual_multiplier"], "logit_scale": config["logits_scaling"],
            "final_logit_softcapping": config["final_logit_softcapping"],
            "expert_count": either("num_local_experts", "num_experts"),
            "expert_used_count": either("num_experts_per_tok", "top_k_experts"),
            "expert_feed_forward_length": config["moe_intermediate_size"],
            "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
            "rope.freq_base": rope["rope_theta"].as_f64().unwrap_or(1e6),
            "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
            "rope.dimension_count": rotated, "rope.dimension_sections": rope["mrope_section"],
        }));
        if rope["rope_type"] == "linear" || rope["rope_type"] == "yarn" {
            self.set(json!({
                "rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"],
                "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
                "rope.scaling.yarn_beta_fast": rope["beta_fast"], "rope.scaling.yarn_beta_slow": rope["beta_slow"],
            }));
        }
        if self.is_hybrid() {
            self.set(json!({
                "ssm.conv_kernel": config["linear_conv_kernel_dim"], "ssm.state_size": config["linear_key_head_dim"],
                "ssm.group_count": config["linear_num_key_heads"], "ssm.time_step_rank": config["linear_num_value_heads"],
                "ssm.inner_size": self.size("linear_num_value_heads") * self.size("linear_value_head_dim"),
                "full_attention_interval": config["full_attention_interval"],
                "attention.recurrent_layers": are("linear_attention"),
            }));
        }
        match self.architecture {
            // The converter does not write these two, since all published models have the same values.
            "qwen3moe" => self.set(json!({"expert_weights_norm": config["norm_topk_prob"]})),
            "gemma3" => self.set(json!({"attention.sliding_window_pattern": config["sliding_window_pattern"]})),
            "gemma4" => self.gemma_4(&are("sliding_attention").unwrap(), part.unwrap()),
            "gpt-oss" => self.set(json!({"expert_feed_forward_length": config["intermediate_size"]})),
            "phi3" => self.phi(rope),
            _ => {}
        }
    }

    fn gemma_4(&mut self, slides: &[bool], part: f64) {
        let config = self.config.clone();
        let full =
            config["per_layer_config"].as_object().and_then(|layers| layers.values().next()).unwrap_or(&Value::Null);
        let head_dim = config["global_head_dim"].as_u64().or(full["head_dim"].as_u64()).unwrap() as usize;
        let kv_heads = config["num_global_key_value_heads"].as_u64().or(full["num_key_value_heads"].as_u64());
        let kv_heads = |&slides: &bool| kv_heads.filter(|_| !slides).unwrap_or(self.size("num_key_value_heads") as u64);
        let is_wide = |layer: usize| {
            config["use_double_wide_mlp"] == true && layer + self.size("num_kv_shared_layers") >= slides.len()
        };
        let widths = (0..slides.len()).map(|layer| self.size("intermediate_size") << usize::from(is_wide(layer)));
        self.set(json!({
            "attention.sliding_window_pattern": slides, "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "attention.head_count_kv": Vec::from_iter(slides.iter().map(kv_heads)),
            "feed_forward_length": Vec::from_iter(widths),
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            "attention.key_length": head_dim, "attention.value_length": head_dim, "rope.dimension_count": head_dim,
            "attention.key_length_swa": config["head_dim"], "attention.value_length_swa": config["head_dim"],
            "rope.dimension_count_swa": config["head_dim"],
        }));
        let rotated = (head_dim as f64 * part / 2.0) as usize;
        self.vector("rope_freqs.weight", (0..head_dim / 2).map(|pair| if pair < rotated { 1.0 } else { 1e30 }));
    }

    fn phi(&mut self, rope: &Value) {
        let [context, original] =
            ["max_position_embeddings", "original_max_position_embeddings"].map(|field| self.size(field));
        let window = self.config["sliding_window"].as_u64().unwrap_or(0);
        self.set(json!({"attention.sliding_window": window, "rope.scaling.original_context_length": original}));
        for kind in ["long", "short"] {
            let Some(factors) = rope[format!("{kind}_factor")].as_array() else { return };
            self.vector(
                &format!("rope_factors_{kind}.weight"),
                factors.iter().map(|factor| factor.as_f64().unwrap() as f32),
            );
            let stretch = (context as f64 / original as f64).ln() / (original as f64).ln();
            self.set(json!({"rope.scaling.attn_factor": (1.0 + stretch).sqrt()}));
        }
    }

    fn tensor(&mut self, name: &str, mut tensor: Tensor) {
        if name.contains("experts.") || name.ends_with("put_linear.weight") {
            return self.experts(name, tensor);
        }
        if let Some(stem) = name.strip_suffix("qkvz.weight") {
            let (key_heads, key_dim) = (self.size("linear_num_key_heads"), self.size("linear_key_head_dim"));
            let by_head = tensor.reshape((key_heads, (), self.size("hidden_size"))).unwrap();
            let values = by_head.dim(1).unwrap() / 2 - key_dim;
            let [q, k, v, z] =
                [(0, key_dim), (key_dim, key_dim), (2 * key_dim, values), (2 * key_dim + values, values)]
                    .map(|(first, rows)| by_head.narrow(1, first, rows).unwrap().flatten_to(1).unwrap());
            self.tensor(&format!("{stem}qkv.weight"), Tensor::cat(&[q, k, v], 0).unwrap());
            return self.tensor(&format!("{stem}z.weight"), z);
        }
        let is_llama_like = ["qwen3moe", "granite", "granitemoe", "phi3"].contains(&self.architecture);
        let name =
            name.replace("post_attention_layernorm", if is_llama_like { "ffn_norm" } else { "post_attention_norm" });
        let name = RENAMES.iter().fold(name, |name, (from, to)| name.replace(from, to));
        let name = match name.as_str() {
            "norm.weight" => "output_norm.weight".into(),
            "per_layer_model.weight" => "per_layer_model_proj.weight".into(),
            _ => name,
        };
        let is = |part: &str| name.contains(part);
        if (self.is_hybrid() || self.architecture == "gemma3") && is("norm.weight") && !is("ssm_norm") {
            tensor = (tensor + 1.0).unwrap();
        }
        if name.ends_with("ssm_a") {
            tensor = tensor.exp().unwrap().neg().unwrap();
        } else if is("ssm_conv1d") {
            tensor = tensor.squeeze(1).unwrap();
        } else if is("inp_shexp") {
            tensor = tensor.squeeze(0).unwrap();
        } else if self.architecture == "gemma3" && is("attn_q_norm") {
            // No file can state this fixture's scale of the scores.
            tensor = (tensor * (self.head_dim() as f64 / self.size("query_pre_attn_scalar") as f64).sqrt()).unwrap();
        } else if self.architecture.starts_with("granite") && (is("attn_q.") || is("attn_k.")) {
            let halves = tensor.reshape(((), 2, self.head_dim() / 2, self.size("hidden_size"))).unwrap();
            tensor = halves.transpose(1, 2).unwrap().reshape(tensor.shape()).unwrap();
        }
        if self.architecture.starts_with("qwen35") && (is("ssm_") || is("attn_qkv") || is("attn_gate")) && !is("norm") {
            let keys = 2 * self.size("linear_num_key_heads") * self.size("linear_key_head_dim");
            tensor = if is("attn_qkv") || is("conv1d") {
                let values = tensor.narrow(0, keys, tensor.dim(0).unwrap() - keys).unwrap();
                Tensor::cat(&[tensor.narrow(0, 0, keys).unwrap(), self.tile(&values)], 0).unwrap()
            } else if is("ssm_out") {
                self.tile(&tensor.t().unwrap()).t().unwrap()
            } else {
                self.tile(&tensor)
            };
        }
        self.gguf.tensors.insert(name, tensor.contiguous().unwrap());
    }

    /// Puts first the first value head of every key head.
    fn tile(&self, rows: &Tensor) -> Tensor {
        let key_heads = self.size("linear_num_key_heads");
        let grouped = rows.reshape((key_heads, self.size("linear_num_value_heads") / key_heads, ())).unwrap();
        grouped.transpose(0, 1).unwrap().reshape(rows.shape()).unwrap()
    }

    fn experts(&mut self, name: &str, mut tensor: Tensor) {
        let (is_gpt_oss, is_bias) = (self.architecture == "gpt-oss", name.ends_with("bias"));
        let stored =
            |part: &str| format!("blk.{}.ffn_{part}_exps.{}", layer(name), if is_bias { "bias" } else { "weight" });
        if is_gpt_oss && !is_bias {
            tensor = tensor.transpose(1, 2).unwrap();
        }
        let is_fused = name.contains("gate_up") || name.contains("input_linear");
        let parts = match (is_fused, self.architecture) {
            (true, "gemma4") => vec![("gate_up", tensor)],
            (true, "gpt-oss") => vec![("gate", every_other(&tensor, 0)), ("up", every_other(&tensor, 1))],
            (true, _) => ["gate", "up"].into_iter().zip(tensor.chunk(2, 1).unwrap()).collect(),
            (false, _) => vec![(["gate", "up"].into_iter().find(|part| name.contains(part)).unwrap_or("down"), tensor)],
        };
        for (part, mut tensor) in parts {
            if tensor.rank() == 2 && !is_bias {
                let earlier = self.gguf.tensors.remove(&stored(part));
                tensor =
                    Tensor::cat(&Vec::from_iter(earlier.into_iter().chain([tensor.unsqueeze(0).unwrap()])), 0).unwrap();
            }
            self.gguf.tensors.insert(stored(part), tensor.contiguous().unwrap());
        }
    }

    /// A checkpoint's byte has two neighbouring codes, and a file's has two that are 16 apart.
    fn mxfp4(&mut self, name: &str, blocks: &Tensor, scales: &Tensor) {
        let parts =
            if name.contains("gate_up") { &[("gate", Some(0)), ("up", Some(1))][..] } else { &[("down", None)] };
        for &(part, first) in parts {
            let [blocks, scales] =
                [blocks, scales].map(|all| first.map_or(all.clone(), |first| every_other(all, first)));
            let [codes, exponents] =
                [&blocks, &scales].map(|part| part.flatten_all().unwrap().to_vec1::<u8>().unwrap());
            let mut bytes = Vec::new();
            for (block, exponent) in codes.chunks(16).zip(exponents) {
                let code = |index: usize| block[index / 2] >> (index % 2 * 4) & 0xf;
                bytes.extend([exponent].into_iter().chain((0..16).map(|index| code(index) | code(index + 16) << 4)));
            }
            let (name, (experts, rows, blocks)) =
                (format!("blk.{}.ffn_{part}_exps.weight", layer(name)), scales.dims3().unwrap());
            self.gguf
                .tensors
                .insert(name.clone(), Tensor::zeros((experts, rows, 32 * blocks), DType::F32, &Device::Cpu).unwrap());
            self.gguf.mxfp4.insert(name, bytes);
        }
    }
}

fn layer(name: &str) -> usize {
    name.split('.').find_map(|part| part.parse().ok()).unwrap()
}

fn every_other(experts: &Tensor, first: u32) -> Tensor {
    let rows = Tensor::arange_step(first, experts.dim(1).unwrap() as u32, 2, &Device::Cpu).unwrap();
    experts.contiguous().unwrap().index_select(&rows, 1).unwrap()
}
