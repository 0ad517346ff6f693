use anyhow::Result;
use standfast_device::{Attention, Buffer, HeadNorm, KvFormat, KvLayer, Matrix, Op, Rope};

use super::builder::{Decoder, Role, index_in};
use crate::config::{Config, LayerType};
use crate::packed_weights::Part;

#[derive(Clone)]
pub struct AttentionShape {
    pub kv: KvLayer,
    pub rope: Rope,
    pub scale: f32,
    pub projections: Projections,
    /// For queries, keys and values.
    pub has_biases: bool,
    pub has_output_bias: bool,
    /// For queries and keys.
    pub has_head_norms: bool,
    pub normalizes_values: bool,
    pub has_sinks: bool,
}

/// Where queries, keys and values come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Projections {
    Separate,
    Fused,
    /// Each query's rows are followed by those of its output gate.
    Gated,
    /// The keys' matrix gives the values too.
    KeysAsValues,
    /// It has only queries, and reads the keys and values of this one among the layers that store them.
    Shared(usize),
}

impl AttentionShape {
    pub fn llama(config: &Config) -> Result<Self> {
        Self::new(config, LayerType::Full, config.kv_heads(), config.head_dim())
    }

    pub fn new(config: &Config, layer_type: LayerType, kv_heads: usize, head_dim: usize) -> Result<Self> {
        config.check_heads(kv_heads, head_dim)?;
        let window = if layer_type == LayerType::Sliding { config.sliding_window()? } else { None };
        Ok(Self {
            kv: KvLayer { kv_heads, head_dim, window, format: KvFormat::Bits16 },
            rope: config.rope(layer_type, head_dim)?,
            scale: (head_dim as f32).sqrt().recip(),
            projections: Projections::Separate,
            has_biases: false,
            has_output_bias: false,
            has_head_norms: false,
            normalizes_values: false,
            has_sinks: false,
        })
    }

    /// One for each layer. Those with a window are listed in `layer_types`, or else `slides` tells.
    pub fn of_layers(config: &Config, slides: impl Fn(usize) -> bool) -> Result<Vec<Self>> {
        config.sliding_window()?;
        let types = config.layer_types(LayerType::Sliding, slides)?;
        types.into_iter().map(|kind| Self::new(config, kind, config.kv_heads(), config.head_dim())).collect()
    }
}

impl Decoder<'_, '_> {
    pub fn attention(&mut self, layer: usize, shape: &AttentionShape) {
        let Config { hidden_size: hidden, num_attention_heads: heads, epsilon, .. } = *self.config;
        let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}");
        let (kv_layer, stores_kv) = match shape.projections {
            Projections::Shared(kv_layer) => (kv_layer, false),
            _ => (self.kv_layers.len(), true),
        };
        self.kv_layers.extend(stores_kv.then_some(shape.kv));

        let normed = self.norm(format!("model.layers.{layer}.input_layernorm.weight"));
        let qkv = self.project_qkv(normed, name, shape);
        let head_norm = shape.has_head_norms.then(|| {
            let mut scale = |part| self.norm_scale(name(part), shape.kv.head_dim);
            let query_scale = scale("q_norm.weight");
            let key_scale = if stores_kv { scale("k_norm.weight") } else { query_scale };
            HeadNorm { query_scale, key_scale, normalizes_values: shape.normalizes_values, epsilon }
        });
        let attention = Attention {
            kv_layer,
            stores_kv,
            heads,
            rope: index_in(&mut self.ropes, shape.rope.clone()),
            head_norm,
            scale: shape.scale,
            soft_cap: None,
            sinks: shape.has_sinks.then(|| self.packed.vector(name("sinks"), heads)),
            is_gated: shape.projections == Projections::Gated,
        };
        let to = self.buffer(Role::Attended, heads * shape.kv.head_dim);
        self.ops.push(Op::Attend { qkv, attention, to });
        self.drop_rows_after(layer, to);

        let bias = shape.has_output_bias.then(|| self.packed.vector(name("o_proj.bias"), hidden));
        let matrix = Matrix { bias, ..self.output_matrix(name("o_proj.weight"), to) };
        self.add_to_stream(to, matrix, format!("model.layers.{layer}.post_attention_layernorm.weight"));
    }

    fn project_qkv(&mut self, normed: Buffer, name: impl Fn(&str) -> String, shape: &AttentionShape) -> Buffer {
        let (hidden, KvLayer { kv_heads, head_dim, .. }) = (self.config.hidden_size, shape.kv);
        let (queries, keys) = (self.config.num_attention_heads * head_dim, kv_heads * head_dim);
        let biases =
            [("q", queries), ("k", keys), ("v", keys)].map(|(part, len)| (name(&format!("{part}_proj.bias")), len));
        let bias = shape.has_biases.then(|| self.packed.stacked_vector(biases));
        let part = |part: &str, rows| Part::new(name(&format!("{part}_proj.weight")), rows);
        let parts = match shape.projections {
            Projections::Separate => vec![part("q", queries), part("k", keys), part("v", keys)],
            Projections::Fused => vec![part("qkv", queries + 2 * keys)],
            Projections::KeysAsValues => vec![part("q", queries), part("k", keys), part("k", keys)],
            Projections::Gated => {
                let [queries, gates] = part("q", 2 * queries).deal([head_dim; 2]);
                vec![queries, part("k", keys), part("v", keys), gates]
            }
            Projections::Shared(_) => {
                self.packed.skip(name("k_proj.weight"), &[keys, hidden]);
                self.packed.skip(name("v_proj.weight"), &[keys, hidden]);
                self.packed.skip(name("k_norm.weight"), &[head_dim]);
                vec![part("q", queries)]
            }
        };
        self.project_stacked(normed, parts, bias, Role::Qkv)
    }
}
