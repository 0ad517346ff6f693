//! Random models that have, between them, every op and option of the newer families, at odd sizes.

use super::builder::{Builder, Model};
use super::model::VOCABULARY;
use crate::{Activation, Attention, Buffer, DeltaNet, Experts, Format, HeadNorm, Matrix, Op, Target};

pub const HIDDEN: usize = 45;
const EPSILON: f32 = 1e-5;
const EXPERTS: usize = 7;

pub fn families(target: Target, format: Format) -> [Model; 3] {
    [like_gemma(target, format), like_gpt_oss(target, format), hybrid(target, format)]
}

/// Two head sizes in three page groups, shared KV, soft caps, norms after the layers, and inputs for each layer.
pub fn like_gemma(target: Target, format: Format) -> Model {
    const LAYER_INPUT: usize = 11;
    let mut net = Network::new(target, format, 3.0);
    let (stream, b) = (net.stream, &mut net.builder);
    let [inputs, added] = [4 * LAYER_INPUT, HIDDEN].map(|width| b.buffer(width));
    let (table, scale) = (b.matrix(VOCABULARY, 4 * LAYER_INPUT, Activation::None), b.scale(LAYER_INPUT));
    b.push(Op::Embed { table, to: inputs });
    let projected = net.project(stream, 4 * LAYER_INPUT, Activation::None);
    let b = &mut net.builder;
    b.push(Op::NormAdd { from: projected, scale, epsilon: EPSILON, to: inputs });
    let (near, far) = (b.rope(20, 1.0), b.rope(9, 1.0));
    let [first, second, full] = [(2, 40, Some(37)), (2, 40, Some(37)), (1, 72, None)]
        .map(|(heads, dim, window)| b.kv_layer(heads, dim, window));
    for (layer, (kv_layer, rope)) in [(first, near), (full, far), (second, near), (full, far)].into_iter().enumerate() {
        let head_norm = Some(net.head_norm(kv_layer, true));
        let (stores_kv, soft_cap) = (layer < 3, (layer % 2 == 0).then_some(2.0));
        let attended = net.attend(Attention { stores_kv, head_norm, soft_cap, ..net.attention(kv_layer, 4, rope) });
        if layer == 3 {
            net.keep(&[attended, inputs]);
        }
        let add_normalized = |net: &mut Network, from| {
            let b = &mut net.builder;
            let (matrix, scale) = (b.matrix(HIDDEN, b.width(from), Activation::None), b.vector(HIDDEN, 0.2, 0.6));
            b.push(Op::Project { from, matrix, to: added });
            b.push(Op::NormAdd { from: added, scale, epsilon: EPSILON, to: stream });
        };
        add_normalized(&mut net, attended);
        let normed = net.norm();
        let inner = net.project(normed, 52, Activation::GeGlu);
        add_normalized(&mut net, inner);
        let gate = net.project(stream, LAYER_INPUT, Activation::GeluTanh);
        net.builder.push(Op::Multiply { buffer: gate, by: inputs, first_column: layer * LAYER_INPUT });
        add_normalized(&mut net, gate);
        let by = net.builder.vector(1, 0.7, 0.9);
        net.builder.push(Op::Scale { buffer: stream, by });
    }
    net.finish(Some(3.0))
}

/// Sinks, a rope with a factor, and experts with biases and clamps.
pub fn like_gpt_oss(target: Target, format: Format) -> Model {
    let mut net = Network::new(target, format, 3.0);
    let rope = net.builder.rope(9, 1.2);
    for window in [Some(5), None] {
        let (kv_layer, sinks) = (net.builder.kv_layer(2, 18, window), Some(net.builder.vector(6, -1.0, 4.0)));
        let attended = net.attend(Attention { sinks, ..net.attention(kv_layer, 6, rope) });
        if window.is_none() {
            net.keep(&[attended]);
        }
        net.add(attended, 0.7);
        let (normed, b) = (net.norm(), &mut net.builder);
        let up = b.matrices(EXPERTS, [37, HIDDEN], Activation::ClampedSwiGlu { alpha: 1.702, limit: 1.5 }, true);
        let down = b.matrices(EXPERTS, [HIDDEN, 37], Activation::None, true);
        net.experts(normed, Experts { count: EXPERTS, chosen: 3, normalizes: true, scales: None, up, down });
    }
    net.finish(None)
}

/// Delta nets of two shapes, gated attention with a partial rope, and a shared expert beside the routed ones.
pub fn hybrid(target: Target, format: Format) -> Model {
    let mut net = Network::new(target, format, 3.0);
    let mixed = net.delta_net(0, [2, 4], [20, 40]);
    net.add(mixed, 1.0);

    let (normed, b) = (net.norm(), &mut net.builder);
    let up = b.matrices(EXPERTS, [21, HIDDEN], Activation::SwiGlu, false);
    let down = Matrix { factor: 0.8, ..b.matrices(EXPERTS, [HIDDEN, 21], Activation::None, false) };
    let scales = Some(b.scale(EXPERTS));
    net.experts(normed, Experts { count: EXPERTS, chosen: 2, normalizes: false, scales, up, down });
    let (shared, gate) = (net.project(normed, 33, Activation::SwiGlu), net.project(normed, 1, Activation::Sigmoid));
    net.builder.push(Op::Multiply { buffer: shared, by: gate, first_column: 0 });
    net.add(shared, 1.0);

    let (kv_layer, rope) = (net.builder.kv_layer(2, 48, None), net.builder.rope(6, 1.0));
    let head_norm = Some(net.head_norm(kv_layer, false));
    let attended = net.attend(Attention { head_norm, is_gated: true, ..net.attention(kv_layer, 4, rope) });
    net.add(attended, 1.0);

    let mixed = net.delta_net(1, [3, 3], [16, 10]);
    net.keep(&[mixed]);
    net.add(mixed, 1.0);
    net.finish(None)
}

/// The largest heads.
pub fn wide_heads(target: Target) -> Model {
    let mut net = Network::new(target, Format::Bf16, 3.0);
    let (kv_layer, rope) = (net.builder.kv_layer(1, 512, None), net.builder.rope(64, 1.0));
    let head_norm = Some(net.head_norm(kv_layer, true));
    let attended = net.attend(Attention { head_norm, ..net.attention(kv_layer, 2, rope) });
    net.keep(&[attended]);
    net.add(attended, 1.0);
    net.finish(None)
}

/// Its queries, keys and values have a format each, and so do its gate and up. One stack ends within a group.
pub fn mixed_parts(target: Target) -> Model {
    let mut net = Network::new(target, Format::Q5K, 3.0);
    let (kv_layer, rope, from) = (net.builder.kv_layer(2, 32, None), net.builder.rope(16, 1.0), net.norm());
    let (attention, b) = (net.attention(kv_layer, 4, rope), &mut net.builder);
    let [qkv, attended, stacked] = [256, 128, 64 + 9].map(|width| b.buffer(width));
    let mut stack = |from, to, parts: &[(usize, usize, Format)]| {
        for &(first_column, width, format) in parts {
            b.format = format;
            let matrix = b.matrices(1, [width, b.width(from)], Activation::None, true);
            b.push(Op::ProjectPart { from, matrix, first_column, to });
        }
    };
    stack(from, qkv, &[(0, 128, Format::Q4K), (128, 64, Format::Q8_0), (192, 64, Format::Q6K)]);
    stack(from, stacked, &[(0, 64, Format::Bf16), (64, 9, Format::Nvfp4)]);
    b.push(Op::Attend { qkv, attention, to: attended });
    net.keep(&[attended, stacked]);
    net.add(attended, 1.0);
    net.add(stacked, 1.0);
    let from = net.norm();
    let gate = net.project(from, 52, Activation::Silu);
    net.builder.format = Format::Fp8;
    let up = net.project(from, 52, Activation::None);
    net.builder.push(Op::Multiply { buffer: gate, by: up, first_column: 0 });
    net.add(gate, 1.0);
    net.finish(None)
}

pub struct Network {
    pub builder: Builder,
    table: Matrix,
    pub stream: Buffer,
    normed: Buffer,
    /// Routers read this, and not the stream, where a device's rounding would now and then choose another expert.
    routed_by: Buffer,
}

impl Network {
    pub fn new(target: Target, format: Format, factor: f32) -> Self {
        let mut builder = Builder::new(target, format);
        let [stream, normed, routed_by] = [HIDDEN, HIDDEN, 9].map(|width| builder.buffer(width));
        let (table, exact) =
            (builder.matrix(VOCABULARY, HIDDEN, Activation::None), builder.exact_matrix(VOCABULARY, 9));
        builder.push(Op::Embed { table: exact, to: routed_by });
        builder.push(Op::Embed { table: Matrix { factor, ..table }, to: stream });
        Self { builder, table, stream, normed, routed_by }
    }

    pub fn finish(mut self, soft_cap: Option<f32>) -> Model {
        let (from, logits) = (self.norm(), self.builder.buffer(VOCABULARY));
        self.builder.push(Op::Project { from, matrix: Matrix { factor: 0.9, ..self.table }, to: logits });
        self.builder.program.ops.extend(soft_cap.map(|cap| Op::SoftCap { buffer: logits, cap }));
        self.builder.finish(logits)
    }

    pub fn keep(&mut self, buffers: &[Buffer]) {
        for &buffer in [self.stream, self.routed_by].iter().chain(buffers) {
            self.builder.push(Op::KeepOutputRows { buffer });
        }
    }

    pub fn norm(&mut self) -> Buffer {
        let scale = self.builder.scale(HIDDEN);
        self.builder.push(Op::Norm { from: self.stream, scale, epsilon: EPSILON, to: self.normed });
        self.normed
    }

    pub fn project(&mut self, from: Buffer, width: usize, activation: Activation) -> Buffer {
        let b = &mut self.builder;
        let (matrix, to) = (b.matrix(width, b.width(from), activation), b.buffer(width));
        b.push(Op::Project { from, matrix, to });
        to
    }

    pub fn add(&mut self, from: Buffer, factor: f32) {
        let matrix = Matrix { factor, ..self.builder.matrix(HIDDEN, self.builder.width(from), Activation::None) };
        self.builder.push(Op::ProjectAdd { from, matrix, to: self.stream });
    }

    pub fn attention(&self, kv_layer: usize, heads: usize, rope: usize) -> Attention {
        let scale = 0.8 / (self.builder.program.kv_layers[kv_layer].head_dim as f32).sqrt();
        let (head_norm, soft_cap, sinks) = (None, None, None);
        Attention { kv_layer, stores_kv: true, heads, rope, head_norm, scale, soft_cap, sinks, is_gated: false }
    }

    pub fn head_norm(&mut self, kv_layer: usize, normalizes_values: bool) -> HeadNorm {
        let head_dim = self.builder.program.kv_layers[kv_layer].head_dim;
        let [query_scale, key_scale] = [(); 2].map(|()| self.builder.scale(head_dim));
        HeadNorm { query_scale, key_scale, normalizes_values, epsilon: EPSILON }
    }

    pub fn attend(&mut self, attention: Attention) -> Buffer {
        let layer = self.builder.program.kv_layers[attention.kv_layer];
        let heads = attention.heads * (1 + usize::from(attention.is_gated))
            + 2 * layer.kv_heads * usize::from(attention.stores_kv);
        let normed = self.norm();
        let qkv = self.project(normed, heads * layer.head_dim, Activation::None);
        let to = self.builder.buffer(attention.heads * layer.head_dim);
        self.builder.push(Op::Attend { qkv, attention, to });
        to
    }

    /// The last two experts always tie.
    pub fn experts(&mut self, from: Buffer, experts: Experts) {
        let b = &mut self.builder;
        let (matrix, router) = (b.exact_matrix(experts.count, b.width(self.routed_by)), b.buffer(experts.count));
        b.push(Op::Project { from: self.routed_by, matrix, to: router });
        b.push(Op::Experts { from, router, experts, to: self.stream });
    }

    pub fn delta_net(&mut self, layer: usize, heads: [usize; 2], dims: [usize; 2]) -> Buffer {
        let ([key_heads, value_heads], [key_dim, value_dim], taps) = (heads, dims, 4);
        let (channels, normed) = (2 * key_heads * key_dim + value_heads * value_dim, self.norm());
        let qkvz = self.project(normed, channels + value_heads * value_dim, Activation::None);
        let (ba, b) = (self.project(normed, 2 * value_heads, Activation::None), &mut self.builder);
        let net = DeltaNet {
            layer,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            taps,
            convolution: b.vector(channels * taps, -1.0, 1.0),
            decay: b.vector(value_heads, -0.3, -0.02),
            decay_bias: b.vector(value_heads, -1.0, 1.0),
            scale: b.scale(value_dim),
            // Large, so that the norm does not magnify the rounding of a result that is nearly zero.
            epsilon: 1e-3,
        };
        let to = b.buffer(value_heads * value_dim);
        b.push(Op::DeltaNet { qkvz, ba, net, to });
        to
    }
}
