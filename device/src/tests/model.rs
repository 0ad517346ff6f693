//! Random dense models.

use super::builder::Builder;
pub use super::builder::Model;
use crate::{Activation, Attention, Format, HeadNorm, Matrix, Op, Target};

pub const VOCABULARY: usize = 75;

/// Widths that are a multiple of every vector, and widths that are a multiple of none.
pub fn models(target: Target) -> impl Iterator<Item = Model> {
    let formats = if target == Target::Cpu {
        &[Format::Bf16, Format::F16, Format::Q8_0, Format::Q4_0][..]
    } else {
        &[Format::Bf16]
    };
    let shapes = [[64, 4, 2, 32], [45, 3, 3, 18], [70, 7, 1, 80]];
    let plain = formats.iter().flat_map(move |&format| shapes.map(|shape| model(target, format, VOCABULARY, shape)));
    plain.chain([ornate(target)])
}

pub fn ornate(target: Target) -> Model {
    model_of(Kind::Ornate, target, Format::Bf16, VOCABULARY, [45, 3, 1, 18])
}

pub fn encoders(target: Target) -> [Model; 2] {
    [[64, 2, 2, 32], [45, 3, 3, 18]].map(|shape| model_of(Kind::Encoder, target, Format::Bf16, VOCABULARY, shape))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// With biases, norms of heads, and a window that is no whole number of pages.
    Ornate,
    Encoder,
}

pub fn model(target: Target, format: Format, vocabulary: usize, shape: [usize; 4]) -> Model {
    model_of(Kind::Plain, target, format, vocabulary, shape)
}

pub fn model_of(
    kind: Kind,
    target: Target,
    format: Format,
    vocabulary: usize,
    [hidden, heads, kv_heads, head_dim]: [usize; 4],
) -> Model {
    let (mut b, is_causal, epsilon) = (Builder::new(target, format), kind != Kind::Encoder, 1e-5);
    b.program.is_causal = is_causal;
    let (scale, rope) = (b.scale(hidden), b.rope(head_dim / 2, 1.0));
    let widths = [hidden, hidden, (heads + 2 * kv_heads) * head_dim, heads * head_dim, hidden + 7, vocabulary];
    let [stream, normed, qkv, attended, inner, logits] = widths.map(|width| b.buffer(width));
    let table = b.matrix(vocabulary, hidden, Activation::None);
    b.push(Op::Embed { table, to: stream });
    let (norm, from, activation) = if is_causal {
        (Op::Norm { from: stream, scale, epsilon, to: normed }, normed, Activation::SwiGlu)
    } else {
        let shift = b.vector(hidden, -1.0, 1.0);
        let table = Matrix { bias: Some(shift), ..b.matrix(300, hidden, Activation::None) };
        b.push(Op::AddPosition { table, first: 2, to: stream });
        (Op::LayerNorm { buffer: stream, scale, shift, epsilon }, stream, Activation::Gelu)
    };
    for layer in 0..2 {
        let mut matrix = |shape, activation| {
            b.matrices(1, shape, activation, kind != Kind::Plain && activation != Activation::SwiGlu)
        };
        let [to_qkv, from_attended, from_inner] = [[widths[2], hidden], [hidden, widths[3]], [hidden, widths[4]]]
            .map(|shape| matrix(shape, Activation::None));
        let to_inner = matrix([widths[4], hidden], activation);
        let attention = Attention {
            kv_layer: b.kv_layer(kv_heads, head_dim, (kind == Kind::Ornate).then_some(37)),
            stores_kv: true,
            heads,
            rope,
            head_norm: (kind == Kind::Ornate).then(|| HeadNorm {
                query_scale: b.vector(head_dim, -1.0, 1.0),
                key_scale: b.scale(head_dim),
                normalizes_values: false,
                epsilon,
            }),
            scale: (head_dim as f32).sqrt().recip(),
            soft_cap: None,
            sinks: None,
            is_gated: false,
        };
        let ops = &mut b.program.ops;
        ops.extend([norm, Op::Project { from, matrix: to_qkv, to: qkv }, Op::Attend { qkv, attention, to: attended }]);
        if layer == 1 && is_causal {
            ops.extend([stream, attended].map(|buffer| Op::KeepOutputRows { buffer }));
        }
        ops.push(Op::ProjectAdd { from: attended, matrix: from_attended, to: stream });
        ops.extend([norm, Op::Project { from, matrix: to_inner, to: inner }]);
        ops.push(Op::ProjectAdd { from: inner, matrix: from_inner, to: stream });
    }
    b.push(norm);
    b.program.ops.extend(is_causal.then_some(Op::Project { from, matrix: table, to: logits }));
    b.finish(if is_causal { logits } else { stream })
}
