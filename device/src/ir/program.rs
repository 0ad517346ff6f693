use serde::{Deserialize, Serialize};

use super::{ALIGNMENT_BYTES, Attention, DeltaNet, Experts, KvLayer, Rope};
use crate::Format;

/// A model's forward pass, as data. An architecture writes it once, and any device can run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub ops: Vec<Op>,
    /// Values in one row of each [`Buffer`].
    pub widths: Vec<usize>,
    /// A decoder's logits, or an encoder's last hidden states.
    pub result: Buffer,
    /// Otherwise a span is a whole sequence, and each of its queries sees all of it.
    pub is_causal: bool,
    /// The layers that store keys and values.
    pub kv_layers: Vec<KvLayer>,
    pub ropes: Vec<Rope>,
    /// A quicker program over the same packed weights, which guesses this one's next tokens.
    pub draft: Option<Box<Program>>,
    /// For a prediction head and its model: where a step leaves the last hidden states of its output rows. The head
    /// also finds one there for each of its rows when it begins.
    pub hidden: Option<Buffer>,
}

impl Program {
    /// For a decoder, its vocabulary.
    pub fn result_width(&self) -> usize {
        self.widths[self.result.0]
    }

    /// The layers with recurrent state, in the order of their `layer`.
    pub fn delta_nets(&self) -> impl Iterator<Item = &DeltaNet> {
        self.ops.iter().filter_map(|op| if let Op::DeltaNet { net, .. } = op { Some(net) } else { None })
    }
}

/// Plain operations. A device may fuse neighbours. Only a norm may have one buffer as both `from` and `to`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Looks up each row's token, times the table's factor.
    Embed { table: Matrix, to: Buffer },
    /// Looks up each row's position, counted from `first`, and adds that and the table's bias.
    AddPosition { table: Matrix, first: usize, to: Buffer },
    /// RMS normalization. A row that is wider than `scale` is normalized in pieces of that length.
    Norm { from: Buffer, scale: Vector, epsilon: f32, to: Buffer },
    /// The same, added to `to`.
    NormAdd { from: Buffer, scale: Vector, epsilon: f32, to: Buffer },
    /// Gives each row a mean of zero and a variance of one, then scales and shifts it, in place.
    LayerNorm { buffer: Buffer, scale: Vector, shift: Vector, epsilon: f32 },
    /// `to = from × matrix`
    Project { from: Buffer, matrix: Matrix, to: Buffer },
    /// The same into the columns from `first_column`, for stacked matrices that differ in format. The parts' ops follow
    /// each other, from column zero on, and fill the buffer. See [`crate::PART_ALIGNMENT`].
    ProjectPart { from: Buffer, matrix: Matrix, first_column: usize, to: Buffer },
    /// `to += from × matrix`
    ProjectAdd { from: Buffer, matrix: Matrix, to: Buffer },
    /// Multiplies every value by the one value of `by`.
    Scale { buffer: Buffer, by: Vector },
    /// Multiplies each column by that of `by`, counted from `first_column`, or all by its only column.
    Multiply { buffer: Buffer, by: Buffer, first_column: usize },
    /// `cap * tanh(value / cap)`
    SoftCap { buffer: Buffer, cap: f32 },
    /// A row of `qkv` holds the queries, then the keys and the values if it stores them, then the gates if it has them.
    Attend { qkv: Buffer, attention: Attention, to: Buffer },
    /// Adds each row's chosen experts to `to`. `router` has a logit for each expert.
    Experts { from: Buffer, router: Buffer, experts: Experts, to: Buffer },
    /// A row of `qkvz` holds the queries, keys, values and output gates. One of `ba` holds each value head's write
    /// strength, and then each one's decay.
    DeltaNet { qkvz: Buffer, ba: Buffer, net: DeltaNet, to: Buffer },
    /// Drops the buffer's rows that have no output. All of these stand together, after the last op that mixes
    /// tokens, and later ops see only the other rows.
    KeepOutputRows { buffer: Buffer },
}

/// Activations: one row of values for each token of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer(pub usize);

/// A matrix in the packed weights. Its result is `factor * activation(product + bias)`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Matrix {
    pub offset: usize,
    pub out_features: usize,
    pub in_features: usize,
    pub format: Format,
    /// That of a gated matrix has the gates' values, and right after them the ups'.
    pub bias: Option<Vector>,
    pub activation: Activation,
    pub factor: f32,
}

impl Matrix {
    /// Whether it holds two matrices of its shape, gate and up.
    pub fn is_gated(&self) -> bool {
        matches!(self.activation, Activation::SwiGlu | Activation::GeGlu | Activation::ClampedSwiGlu { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activation {
    None,
    Gelu,
    GeluTanh,
    Sigmoid,
    /// For a gate whose format differs from that of its up matrix.
    Silu,
    /// `silu(gate) * up`
    SwiGlu,
    /// `gelu_tanh(gate) * up`
    GeGlu,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `up` within `limit` of zero.
    ClampedSwiGlu {
        alpha: f32,
        limit: f32,
    },
}

/// An `f32` vector in the packed weights. Zeros pad it to [`crate::ALIGNMENT_BYTES`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Vector {
    pub offset: usize,
    pub len: usize,
}

impl Vector {
    pub(crate) fn padded_bytes(self) -> usize {
        (self.len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES)
    }

    /// Of vectors of this length that follow each other, where this is the first.
    pub(crate) fn nth(self, index: usize) -> Self {
        Self { offset: self.offset + index * self.padded_bytes(), ..self }
    }
}
