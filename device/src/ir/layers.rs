//! The ops that are whole layers.

use serde::{Deserialize, Serialize};

use super::{Matrix, Vector};

/// Normalizes and rotates queries and keys, stores keys and values, and attends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attention {
    /// Which of the program's `kv_layers` it reads. That gives the size of a head and the window.
    pub kv_layer: usize,
    /// Otherwise an earlier op has stored them.
    pub stores_kv: bool,
    pub heads: usize,
    /// Which of the program's `ropes`.
    pub rope: usize,
    pub head_norm: Option<HeadNorm>,
    /// From a product to a score.
    pub scale: f32,
    /// A score becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// For each head, the score of one more position, whose value is zero.
    pub sinks: Option<Vector>,
    /// Whether each result is multiplied by the sigmoid of its gate.
    pub is_gated: bool,
}

/// RMS normalization of each head, before it is rotated.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeadNorm {
    pub query_scale: Vector,
    pub key_scale: Vector,
    /// Values have no scale.
    pub normalizes_values: bool,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvLayer {
    pub kv_heads: usize,
    /// At most 512.
    pub head_dim: usize,
    /// A query sees only this many positions, up to its own.
    pub window: Option<usize>,
    pub format: KvFormat,
}

/// How keys and values are rounded. That happens once, when they are stored, and every query reads the rounded form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvFormat {
    /// F16 on a GPU. On the CPU, integers with a scale for each key and each value.
    #[default]
    Bits16,
    /// Levels from -127 to 127, with a scale for each key and each value, or on a GPU for each 32 of their dimensions.
    /// To spread their outliers, keys and queries first pass an orthonormal Hadamard transform of every 32 dimensions,
    /// which changes no score.
    Q8_0,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    /// Radians per position. With `n` of them, dimensions `i` and `n + i` are a pair, and those from `2n` on stay.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub factor: f32,
}

/// A row takes the `chosen` experts with the highest logits, the lower id on a tie. Their results are weighted by the
/// logits' softmax, and added in the order of their ids.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts alone.
    pub normalizes: bool,
    /// A further factor for each expert's weight.
    pub scales: Option<Vector>,
    /// The first expert's gated matrix, and its other one. See [`crate::Target::expert`] for the rest.
    pub up: Matrix,
    pub down: Matrix,
}

/// A gated delta net, as in Qwen3-Next. Its state is each value head's matrix, and the convolution's last inputs.
///
/// Queries, keys and values pass a causal convolution and SiLU. Queries and keys get a length of one (10⁻⁶ is added to
/// its square), and queries are divided by the root of `key_dim`.
/// Then, token by token, for each value head and the key head that it shares:
/// `S *= exp(decay * softplus(a + decay_bias))`, `S += k ⊗ sigmoid(b) (v - kS)`, and the result is `norm(qS) * silu(z)`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeltaNet {
    /// Counted among the program's delta nets.
    pub layer: usize,
    pub key_heads: usize,
    /// Neighbours share a key head.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
    /// `[channel][tap]`, the oldest tap first.
    pub convolution: Vector,
    /// For each value head. It is negative.
    pub decay: Vector,
    pub decay_bias: Vector,
    /// Of the RMS norm of each head's result.
    pub scale: Vector,
    pub epsilon: f32,
}
