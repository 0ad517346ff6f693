use serde::{Deserialize, Serialize};

/// A model's forward pass, as data. An architecture writes it once, and any device can run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub ops: Vec<Op>,
    /// Values in one row of each [`Buffer`].
    pub widths: Vec<usize>,
    pub logits: Buffer,
    pub attention: Attention,
    /// Radians per position, for each pair of a head's dimensions.
    pub rope_frequencies: Vec<f32>,
}

impl Program {
    pub fn vocabulary(&self) -> usize {
        self.widths[self.logits.0]
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Looks up each row's token.
    Embed { table: Matrix, to: Buffer },
    /// RMS normalization.
    Norm { from: Buffer, scale: Vector, epsilon: f32, to: Buffer },
    /// `to = from × matrix`
    Project { from: Buffer, matrix: Matrix, to: Buffer },
    /// `to += from × matrix`
    ProjectAdd { from: Buffer, matrix: Matrix, to: Buffer },
    /// Rotates queries and keys, stores keys and values, and attends causally. A row of `qkv` holds all three.
    Attend { layer: usize, qkv: Buffer, to: Buffer },
    /// Drops the rows that have no output. Later ops see only the others.
    KeepOutputRows { buffers: [Buffer; 2] },
}

/// Activations: one row of values for each token of the batch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Buffer(pub usize);

/// A matrix in the weight image.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Matrix {
    pub offset: usize,
    pub outputs: usize,
    pub depth: usize,
    pub format: Format,
    /// Holds two matrices of this shape, gate and up. Its product is `silu(gate) * up`.
    pub gated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Bf16,
    F16,
    /// Integers of 8 or 4 bits, with an F16 scale for each 32 steps of depth.
    Q8_0,
    Q4_0,
}

impl Format {
    /// Of a weight, if it is an integer.
    pub fn quantized_bits(self) -> Option<usize> {
        match self {
            Self::Bf16 | Self::F16 => None,
            Self::Q8_0 => Some(8),
            Self::Q4_0 => Some(4),
        }
    }

    /// For the 16-bit formats.
    pub fn widen(self, bits: u16) -> f32 {
        if self == Self::F16 { half::f16::from_bits(bits).to_f32() } else { half::bf16::from_bits(bits).to_f32() }
    }
}

/// An `f32` vector in the weight image.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Vector {
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attention {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}
