//! The Llama architecture.

use standfast_device::{Attention, Buffer, Op, Program};

use crate::config::Config;
use crate::image::Image;

/// The forward pass. The weights that it needs get their places in the `image`.
pub fn plan(config: &Config, image: &mut Image<'_>) -> Program {
    let Config { hidden_size: hidden, intermediate_size: inner, vocab_size: vocabulary, .. } = *config;
    let (layers, heads) = (config.num_hidden_layers, config.num_attention_heads);
    let attention = Attention { layers, heads, kv_heads: config.kv_heads(), head_dim: config.head_dim() };
    let (queries, keys) = (heads * attention.head_dim, attention.kv_heads * attention.head_dim);

    let widths = vec![hidden, hidden, queries + 2 * keys, queries, inner, vocabulary];
    let [stream, normed, qkv, attended, gated, logits] = std::array::from_fn(Buffer);
    let norm = |scale| Op::Norm { from: stream, scale, epsilon: config.rms_norm_eps, to: normed };

    let table = image.vocabulary_matrix("model.embed_tokens.weight", vocabulary, hidden);
    let mut ops = vec![Op::Embed { table, to: stream }];
    for layer in 0..layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
        let attention_name = |part: &str| name(&format!("self_attn.{part}_proj"));

        ops.push(norm(image.vector(name("input_layernorm"), hidden)));
        let parts = [(attention_name("q"), queries), (attention_name("k"), keys), (attention_name("v"), keys)];
        ops.push(Op::Project { from: normed, matrix: image.matrix(parts, hidden), to: qkv });
        ops.push(Op::Attend { layer, qkv, to: attended });
        if layer + 1 == layers {
            // The other rows have now left all that they will leave in the KV pages.
            ops.push(Op::KeepOutputRows { buffers: [stream, attended] });
        }
        let matrix = image.matrix([(attention_name("o"), hidden)], queries);
        ops.push(Op::ProjectAdd { from: attended, matrix, to: stream });

        ops.push(norm(image.vector(name("post_attention_layernorm"), hidden)));
        let matrix = image.gated_matrix(name("mlp.gate_proj"), name("mlp.up_proj"), inner, hidden);
        ops.push(Op::Project { from: normed, matrix, to: gated });
        let matrix = image.matrix([(name("mlp.down_proj"), hidden)], inner);
        ops.push(Op::ProjectAdd { from: gated, matrix, to: stream });
    }
    ops.push(norm(image.vector("model.norm.weight".into(), hidden)));
    let head = match config.tie_word_embeddings {
        true => table,
        false => image.vocabulary_matrix("lm_head.weight", vocabulary, hidden),
    };
    ops.push(Op::Project { from: normed, matrix: head, to: logits });

    let rope_frequencies = config.rope_frequencies().expect("the config has been checked");
    Program { ops, widths, logits, attention, rope_frequencies }
}

/// Whether a checkpoint may hold this tensor although the plan does not ask for it.
pub fn is_redundant(tensor: &str) -> bool {
    tensor == "lm_head.weight" || tensor.ends_with(".inv_freq")
}
