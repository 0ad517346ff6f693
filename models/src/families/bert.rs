//! BERT and RoBERTa: encoders with learned positions, and a layer norm after each sum.

use anyhow::{Result, ensure};
use standfast_device::{Activation, Attention, Buffer, KvFormat, KvLayer, Matrix, Op, Program, Rope};

use crate::config::Config;
use crate::packed_weights::{PackedWeights, Part};

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let Config { ref fields, hidden_size: hidden, num_attention_heads: heads, epsilon, .. } = *config;
    let (inner, head_dim) = (config.intermediate_size()?, config.head_dim());
    ensure!(head_dim * heads == hidden, "hidden_size must be num_attention_heads times the size of a head");
    ensure!(config.max_position_embeddings <= 1 << 15, "max_position_embeddings must be at most 32768");
    fields.only("position_embedding_type", ["absolute"])?;
    fields.ignore(&["pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"]);
    fields.ignore(&["pooler_size_per_head", "pooler_type"]);
    let token_types = fields.find_size("type_vocab_size", 1 << 10)?.unwrap_or(2);

    let widths = vec![hidden, 3 * hidden, hidden, inner];
    let [stream, qkv, attended, widened] = std::array::from_fn(Buffer);
    let norm = |packed: &mut PackedWeights<'_>, block: &str| {
        let [scale, shift] = ["weight", "bias"].map(|kind| packed.vector(format!("{block}.LayerNorm.{kind}"), hidden));
        Op::LayerNorm { buffer: stream, scale, shift, epsilon }
    };

    // No later step reads the keys and values, so all layers use the same place.
    let attention = Attention {
        kv_layer: 0,
        stores_kv: true,
        heads,
        rope: 0,
        head_norm: None,
        scale: (head_dim as f32).sqrt().recip(),
        soft_cap: None,
        sinks: None,
        is_gated: false,
    };

    let words = packed.vocabulary_matrix("embeddings.word_embeddings.weight", config.vocab_size, hidden);
    let positions = Matrix {
        // A single text has the first token type throughout.
        bias: Some(packed.first_row("embeddings.token_type_embeddings.weight", token_types, hidden)),
        ..packed.vocabulary_matrix("embeddings.position_embeddings.weight", config.max_position_embeddings, hidden)
    };
    let mut ops = vec![
        Op::Embed { table: words, to: stream },
        Op::AddPosition { table: positions, first: config.first_position, to: stream },
        norm(packed, "embeddings"),
    ];
    for layer in 0..config.num_hidden_layers {
        let name = |part: &str| format!("encoder.layer.{layer}.{part}");
        let parts = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
        ops.extend([
            Op::Project { from: stream, matrix: linear(packed, parts, hidden, hidden), to: qkv },
            Op::Attend { qkv, attention, to: attended },
            Op::ProjectAdd {
                from: attended,
                matrix: linear(packed, [name("attention.output.dense")], hidden, hidden),
                to: stream,
            },
            norm(packed, &name("attention.output")),
        ]);
        let matrix =
            Matrix { activation: Activation::Gelu, ..linear(packed, [name("intermediate.dense")], inner, hidden) };
        ops.extend([
            Op::Project { from: stream, matrix, to: widened },
            Op::ProjectAdd { from: widened, matrix: linear(packed, [name("output.dense")], hidden, inner), to: stream },
            norm(packed, &name("output")),
        ]);
    }
    Ok(Program {
        ops,
        widths,
        result: stream,
        is_causal: false,
        kv_layers: vec![KvLayer { kv_heads: heads, head_dim, window: None, format: KvFormat::Bits16 }],
        ropes: vec![Rope { frequencies: vec![0.0; head_dim / 2], factor: 1.0 }],
        draft: None,
        hidden: None,
    })
}

/// Layers with biases that take the same input, stacked into one matmul.
fn linear<const N: usize>(
    packed: &mut PackedWeights<'_>,
    names: [String; N],
    out_features: usize,
    in_features: usize,
) -> Matrix {
    let parts = |kind: &str| names.each_ref().map(|name| (format!("{name}.{kind}"), out_features));
    Matrix {
        bias: Some(packed.stacked_vector(parts("bias"))),
        ..packed.matrix(parts("weight").map(|(name, rows)| Part::new(name, rows)), in_features)
    }
}
