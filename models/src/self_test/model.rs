//! A tiny model that needs the same kernels as a real one.
//!
//! It keeps the real model's ops, formats, head sizes, heads to a KV head and ropes, and shrinks all else.

use std::collections::HashMap;

use standfast_device::{
    Activation, Attention, BLOCK, Buffer, DeltaNet, Experts, Format, HeadNorm, KvLayer, Matrix, Op, PART_ALIGNMENT,
    Program, Target, Vector,
};

use super::ops::distinct_sublayers;
use super::weights::Weights;

/// A wider buffer keeps its odd end too.
const WIDTH_MAX: usize = 512;
/// More than the stages of any tile hold at once, so that they are filled again, as in a real model.
const MLP_WIDTH_MAX: usize = 1700;
const EXPERT_WIDTH_MAX: usize = 160;
const WIDTH_UNIT: usize = 128;
/// Of the keys in all heads, unless one head is wider.
const KEYS_WIDTH_MAX: usize = 256;
const KEY_HEADS_MAX: usize = 2;
const UNCHOSEN_EXPERTS_MAX: usize = 4;
const NORM_PIECES_MAX: usize = 2;
/// No whole number of pages.
const WINDOW_MAX: usize = 100;
/// Larger queries and keys make attention pick a few positions. An even mean of all would hide a wrong one.
const QKV_GAIN: f32 = 1.4;
/// Low enough to matter.
const SOFT_CAP: f32 = 4.0;

pub struct TinyModel {
    pub program: Program,
    /// Tokens are below this.
    pub vocabulary: usize,
    pub weights: Weights,
}

impl TinyModel {
    /// For sequences of up to `positions` tokens.
    pub fn like(real: &Program, target: Target, positions: usize) -> Self {
        let vocabulary = if real.is_causal { shrink(real.result_width()) } else { WIDTH_UNIT };
        let program = Program { ops: Vec::new(), widths: Vec::new(), kv_layers: Vec::new(), ..real.clone() };
        let model = Self { program, vocabulary, weights: Weights::new(target) };
        let (buffers, latest, kv_layers) = Default::default();
        let mut shrinker = Shrinker { real, model, positions, buffers, latest, kv_layers, routes: None };
        let ops = distinct_sublayers(real);
        shrinker.look_up_routes(&ops);
        for (index, op) in ops.iter().enumerate() {
            let op = shrinker.op(*op, &ops[index + 1..]);
            shrinker.model.program.ops.extend(op);
        }
        shrinker.model.program.result = shrinker.latest[&real.result.0];
        shrinker.model
    }
}

struct Shrinker<'a> {
    real: &'a Program,
    model: TinyModel,
    positions: usize,
    /// By a real buffer and a width, since the layers that share a real buffer may shrink differently.
    buffers: HashMap<(usize, usize), Buffer>,
    /// Where each real buffer's values are.
    latest: HashMap<usize, Buffer>,
    /// The real one for each of the model's.
    kv_layers: Vec<KvLayer>,
    routes: Option<Buffer>,
}

impl Shrinker<'_> {
    /// The two devices round differently, and so would now and then choose different experts. A table gives both the
    /// very same logits in place of a router's.
    fn look_up_routes(&mut self, ops: &[Op]) {
        let Some(Op::Experts { experts, .. }) = ops.iter().find(|op| matches!(op, Op::Experts { .. })) else { return };
        let TinyModel { program, vocabulary, weights } = &mut self.model;
        let (format, activation, count) = (Format::Bf16, Activation::None, expert_count(experts));
        let table = Matrix {
            offset: 0,
            out_features: *vocabulary,
            in_features: count,
            format,
            bias: None,
            activation,
            factor: 1.0,
        };
        let to = *self.routes.insert(Buffer(program.widths.len()));
        program.widths.push(count);
        program.ops.push(Op::Embed { table: weights.matrices(table, 1, 0, 1.0), to });
    }

    /// `None` for a part of a stacked matrix that is left no columns.
    fn op(&mut self, mut op: Op, later: &[Op]) -> Option<Op> {
        let is_first_keep = !matches!(self.model.program.ops.last(), Some(Op::KeepOutputRows { .. }));
        match &mut op {
            Op::Embed { table, to } => {
                let width = self.write(to, self.width_for(*to, WIDTH_MAX, later));
                let shaped = Matrix { out_features: self.model.vocabulary, in_features: width, ..*table };
                *table = self.model.weights.matrices(shaped, 1, 0, 1.0);
            }
            Op::AddPosition { table, first, to } => {
                let shaped = Matrix { out_features: *first + self.positions, in_features: self.read(to), ..*table };
                *table = self.model.weights.matrices(shaped, 1, shaped.in_features, 1.0);
            }
            Op::Norm { from, scale, to, .. } => {
                let width = self.norm(from, scale);
                self.write(to, width);
            }
            Op::NormAdd { from, scale, to, .. } => {
                self.norm(from, scale);
                self.read(to);
            }
            Op::LayerNorm { buffer, scale, shift, .. } => {
                let width = self.read(buffer);
                [*scale, *shift] = [1.0, 0.0].map(|mean| self.model.weights.vector(width, mean));
            }
            Op::Project { from, matrix, to } => {
                let is_qkv = later.iter().any(|op| matches!(op, Op::Attend { qkv, .. } if qkv == to));
                let most = if matrix.activation == Activation::None { WIDTH_MAX } else { MLP_WIDTH_MAX };
                let (in_features, out_features) = (self.read(from), self.width_for(*to, most, later));
                self.write(to, out_features);
                self.matrices(matrix, 1, [out_features, in_features], if is_qkv { QKV_GAIN } else { 1.0 });
            }
            Op::ProjectPart { from, matrix, first_column, to } => {
                let is_qkv = later.iter().any(|op| matches!(op, Op::Attend { qkv, .. } if qkv == to));
                let (real, width) = (self.real.widths[to.0], self.width_for(*to, WIDTH_MAX, later));
                let [first, end] = [*first_column, *first_column + matrix.out_features]
                    .map(|column| (column * width / real).next_multiple_of(PART_ALIGNMENT).min(width));
                if first == end {
                    return None;
                }
                *first_column = first;
                self.write(to, width);
                self.matrices(matrix, 1, [end - first, self.read(from)], if is_qkv { QKV_GAIN } else { 1.0 });
            }
            Op::ProjectAdd { from, matrix, to } => self.matrices(matrix, 1, [self.read(to), self.read(from)], 1.0),
            Op::Scale { buffer, by } => {
                self.read(buffer);
                *by = self.model.weights.vector(1, 0.7);
            }
            Op::Multiply { buffer, by, first_column } => {
                *first_column = self.read(by).saturating_sub(self.read(buffer)).min(*first_column);
            }
            Op::SoftCap { buffer, cap } => {
                self.read(buffer);
                *cap = SOFT_CAP;
            }
            Op::Attend { qkv, attention, to } => {
                self.read(qkv);
                let width = self.attention(attention);
                self.write(to, width);
            }
            Op::Experts { from, router, experts, to } => {
                *router = self.routes.expect("they were looked up");
                self.experts(experts, [self.read(to), self.read(from)]);
            }
            Op::DeltaNet { qkvz, ba, net, to } => {
                self.read(qkvz);
                self.read(ba);
                *net = self.delta_net(net);
                self.write(to, net.value_heads * net.value_dim);
            }
            Op::KeepOutputRows { buffer } => {
                self.read(buffer);
                let routes = self.routes.filter(|_| is_first_keep);
                self.model.program.ops.extend(routes.map(|buffer| Op::KeepOutputRows { buffer }));
            }
        }
        Some(op)
    }

    /// Turns a real buffer into the model's, and gives its width. So does `write`.
    fn read(&self, buffer: &mut Buffer) -> usize {
        *buffer = self.latest[&buffer.0];
        self.model.program.widths[buffer.0]
    }

    fn write(&mut self, buffer: &mut Buffer, width: usize) -> usize {
        let widths = &mut self.model.program.widths;
        let own = *self.buffers.entry((buffer.0, width)).or_insert_with(|| {
            widths.push(width);
            Buffer(widths.len() - 1)
        });
        self.latest.insert(buffer.0, own);
        self.read(buffer)
    }

    /// The width that its next reader needs, if that has a need.
    fn width_for(&self, buffer: Buffer, most: usize, later: &[Op]) -> usize {
        let real = self.real.widths[buffer.0];
        let needed = later.iter().find_map(|op| match op {
            Op::Attend { qkv, attention, .. } if *qkv == buffer => {
                let layer = self.real.kv_layers[attention.kv_layer];
                Some(real / layer.kv_heads * key_heads(layer.kv_heads, layer.head_dim))
            }
            Op::DeltaNet { qkvz, ba, net, .. } if [*qkvz, *ba].contains(&buffer) => {
                Some(real / net.key_heads * key_heads(net.key_heads, net.key_dim))
            }
            Op::Norm { from, scale, to, .. } | Op::NormAdd { from, scale, to, .. }
                if [*from, *to].contains(&buffer) =>
            {
                (scale.len < real).then(|| real.min(NORM_PIECES_MAX * scale.len))
            }
            // An up matrix that is apart from its gate.
            Op::Multiply { buffer: gate, by, .. } if *by == buffer && self.real.widths[gate.0] == real => {
                self.latest.get(&gate.0).map(|gate| self.model.program.widths[gate.0])
            }
            _ => None,
        });
        needed.unwrap_or(if most == WIDTH_MAX { shrink(real) } else { real.min(most) })
    }

    fn norm(&mut self, from: &mut Buffer, scale: &mut Vector) -> usize {
        let (is_whole, width) = (scale.len == self.real.widths[from.0], self.read(from));
        *scale = self.model.weights.vector(if is_whole { width } else { scale.len }, 1.0);
        width
    }

    fn matrices(&mut self, first: &mut Matrix, count: usize, [out_features, in_features]: [usize; 2], gain: f32) {
        let (shaped, rows) =
            (Matrix { out_features, in_features, ..*first }, out_features << usize::from(first.is_gated()));
        *first = self.model.weights.matrices(shaped, count, rows, gain / (in_features as f32).sqrt());
    }

    /// Gives the width of its result.
    fn attention(&mut self, attention: &mut Attention) -> usize {
        let TinyModel { program, weights, .. } = &mut self.model;
        let real @ KvLayer { head_dim, .. } = self.real.kv_layers[attention.kv_layer];
        let (kv_heads, window) = (key_heads(real.kv_heads, head_dim), real.window.map(|window| window.min(WINDOW_MAX)));
        if attention.stores_kv {
            program.kv_layers.push(KvLayer { kv_heads, window, ..real });
            self.kv_layers.push(real);
        }
        let (heads, mut scale) = (attention.heads / real.kv_heads * kv_heads, || weights.vector(head_dim, QKV_GAIN));
        *attention = Attention {
            kv_layer: self.kv_layers.iter().rposition(|&layer| layer == real).expect("one of its shape was kept"),
            heads,
            head_norm: attention.head_norm.map(|norm| HeadNorm { query_scale: scale(), key_scale: scale(), ..norm }),
            scale: ((head_dim as f32).sqrt() * program.ropes[attention.rope].factor.powi(2)).recip(),
            soft_cap: attention.soft_cap.map(|_| SOFT_CAP),
            sinks: attention.sinks.map(|_| weights.vector(heads, SOFT_CAP)),
            ..*attention
        };
        heads * head_dim
    }

    fn experts(&mut self, experts: &mut Experts, [to_width, from_width]: [usize; 2]) {
        // Deep enough for a second scale.
        let least = experts.down.format.encoding().map_or(0, |encoding| encoding.block + BLOCK);
        let (count, width) = (expert_count(experts), experts.up.out_features.min(EXPERT_WIDTH_MAX.max(least)));
        self.matrices(&mut experts.up, count, [width, from_width], 1.0);
        self.matrices(&mut experts.down, count, [to_width, width], 1.0);
        (experts.count, experts.scales) = (count, experts.scales.map(|_| self.model.weights.vector(count, 1.0)));
    }

    fn delta_net(&mut self, real: &DeltaNet) -> DeltaNet {
        let (key_heads, weights) = (key_heads(real.key_heads, real.key_dim), &mut self.model.weights);
        let value_heads = real.value_heads / real.key_heads * key_heads;
        let channels = 2 * key_heads * real.key_dim + value_heads * real.value_dim;
        DeltaNet {
            layer: self.model.program.delta_nets().count(),
            key_heads,
            value_heads,
            convolution: weights.vector(channels * real.taps, 0.5),
            decay: weights.vector(value_heads, -0.3),
            decay_bias: weights.vector(value_heads, -1.0),
            scale: weights.vector(real.value_dim, 1.0),
            // Large, so that the norm does not magnify the rounding of a result that is nearly zero.
            epsilon: 0.02 / real.key_dim as f32,
            ..*real
        }
    }
}

fn shrink(width: usize) -> usize {
    width.min(WIDTH_MAX + width % WIDTH_UNIT)
}

fn key_heads(real: usize, dim: usize) -> usize {
    real.min((KEYS_WIDTH_MAX / dim).clamp(1, KEY_HEADS_MAX))
}

fn expert_count(real: &Experts) -> usize {
    real.count.min(real.chosen + UNCHOSEN_EXPERTS_MAX)
}
