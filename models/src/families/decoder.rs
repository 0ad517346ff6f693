//! The layers that all decoders share, under the names that transformers gives their weights.

use standfast_device::{Attention, Buffer, HeadNorm, KvLayer, Matrix, Op, Program, Rope};

use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub const EMBEDDINGS: &str = "model.embed_tokens.weight";
pub const OUTPUT_HEAD: &str = "lm_head.weight";

const STREAM: Buffer = Buffer(0);
const NORMED: Buffer = Buffer(1);
const QKV: Buffer = Buffer(2);
const ATTENDED: Buffer = Buffer(3);
const GATED: Buffer = Buffer(4);
const LOGITS: Buffer = Buffer(5);

pub struct Decoder<'a, 'b> {
    config: &'a Config,
    packed: &'a mut PackedWeights<'b>,
    table: Matrix,
    ops: Vec<Op>,
    kv_layers: Vec<KvLayer>,
}

/// What a family's attention has, beyond Llama's.
#[derive(Default)]
pub struct Extras {
    /// For queries, keys and values.
    pub biases: bool,
    /// For queries and keys.
    pub head_norms: bool,
    pub window: Option<usize>,
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn embed(config: &'a Config, packed: &'a mut PackedWeights<'b>) -> Self {
        let table = packed.vocabulary_matrix(EMBEDDINGS, config.vocab_size, config.hidden_size);
        Self { config, packed, table, ops: vec![Op::Embed { table, to: STREAM }], kv_layers: Vec::new() }
    }

    pub fn attention(&mut self, layer: usize, Extras { biases, head_norms, window }: Extras) {
        let (hidden, [queries, keys]) = (self.config.hidden_size, self.widths());
        let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}");
        let qkv = |kind| {
            [("q", queries), ("k", keys), ("v", keys)].map(|(part, len)| (name(&format!("{part}_proj.{kind}")), len))
        };

        self.norm(format!("model.layers.{layer}.input_layernorm.weight"));
        let bias = biases.then(|| self.packed.stacked_vector(qkv("bias")));
        let matrix = Matrix { bias, ..self.packed.matrix(qkv("weight"), hidden) };
        self.ops.push(Op::Project { from: NORMED, matrix, to: QKV });
        let head_dim = self.config.head_dim();
        let head_norm = head_norms.then(|| {
            let [query_scale, key_scale] =
                ["q_norm.weight", "k_norm.weight"].map(|part| self.packed.vector(name(part), head_dim));
            HeadNorm { query_scale, key_scale, normalizes_values: false, epsilon: self.config.rms_norm_eps }
        });
        self.kv_layers.push(KvLayer { kv_heads: self.config.kv_heads(), head_dim, window });
        let attention = Attention {
            kv_layer: layer,
            stores_kv: true,
            heads: self.config.num_attention_heads,
            rope: 0,
            head_norm,
            scale: (head_dim as f32).sqrt().recip(),
            soft_cap: None,
            sinks: None,
            is_gated: false,
        };
        self.ops.push(Op::Attend { qkv: QKV, attention, to: ATTENDED });
        if layer + 1 == self.config.num_hidden_layers {
            // The other rows have now left all that they will leave in the KV pages.
            self.ops.extend([STREAM, ATTENDED].map(|buffer| Op::KeepOutputRows { buffer }));
        }
        let matrix = self.packed.matrix([(name("o_proj.weight"), hidden)], queries);
        self.ops.push(Op::ProjectAdd { from: ATTENDED, matrix, to: STREAM });
    }

    pub fn feed_forward(&mut self, layer: usize) {
        let Config { hidden_size: hidden, intermediate_size: inner, .. } = *self.config;
        let name = |part: &str| format!("model.layers.{layer}.{part}.weight");

        self.norm(name("post_attention_layernorm"));
        let matrix = self.packed.gated_matrix(name("mlp.gate_proj"), name("mlp.up_proj"), inner, hidden);
        self.ops.push(Op::Project { from: NORMED, matrix, to: GATED });
        let matrix = self.packed.matrix([(name("mlp.down_proj"), hidden)], inner);
        self.ops.push(Op::ProjectAdd { from: GATED, matrix, to: STREAM });
    }

    pub fn output_head(mut self) -> Program {
        let config @ &Config { hidden_size: hidden, vocab_size: vocabulary, .. } = self.config;
        self.norm("model.norm.weight".into());
        let matrix = match config.tie_word_embeddings {
            true => self.table,
            false => self.packed.vocabulary_matrix(OUTPUT_HEAD, vocabulary, hidden),
        };
        self.ops.push(Op::Project { from: NORMED, matrix, to: LOGITS });

        let [queries, keys] = self.widths();
        Program {
            ops: self.ops,
            widths: vec![hidden, hidden, queries + 2 * keys, queries, config.intermediate_size, vocabulary],
            result: LOGITS,
            is_causal: true,
            kv_layers: self.kv_layers,
            ropes: vec![Rope {
                frequencies: config.rope_frequencies().expect("the config has been checked"),
                factor: 1.0,
            }],
        }
    }

    fn norm(&mut self, tensor: String) {
        let scale = self.packed.vector(tensor, self.config.hidden_size);
        self.ops.push(Op::Norm { from: STREAM, scale, epsilon: self.config.rms_norm_eps, to: NORMED });
    }

    /// Of all queries, and of all keys.
    fn widths(&self) -> [usize; 2] {
        [self.config.num_attention_heads, self.config.kv_heads()].map(|heads| heads * self.config.head_dim())
    }
}
