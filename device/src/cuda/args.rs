//! The kernels' arguments, as the `.cuh` files declare them.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use super::encoding::EncodingArgs;
use super::layout::Kind;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NormOutput {
    pub scale: Address,
    pub scaled: Address,
    pub squares: Address,
}

pub enum Finish {
    Store,
    PlainGate,
    Gate,
    Gelu,
    Swish,
    Sigmoid,
    Add,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Swish {
    pub linear: f32,
    pub cubic: f32,
    pub limit: f32,
    pub up_shift: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MatmulArgs {
    pub step: Address,
    pub weights: Address,
    pub bias: Address,
    pub from: Address,
    pub from_squares: Address,
    pub to: Address,
    pub norm: NormOutput,
    pub shares: Address,
    pub swish: Swish,
    pub phase: u32,
    pub finish: u32,
    pub is_narrow: u32,
    pub outputs: u32,
    pub groups: u32,
    pub in_features: u32,
    pub epsilon: f32,
    pub factor: f32,
    pub ahead_bytes: u32,
    pub to_stride: u32,
    pub encoding: EncodingArgs,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct EmbedArgs {
    pub step: Address,
    pub table: Address,
    pub to: Address,
    pub norm: NormOutput,
    pub checksums: Address,
    pub in_features: u32,
    pub kind: u32,
    pub factor: f32,
    pub encoding: EncodingArgs,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PositionArgs {
    pub step: Address,
    pub table: Address,
    pub bias: Address,
    pub to: Address,
    pub in_features: u32,
    pub kind: u32,
    pub first: u32,
    pub encoding: EncodingArgs,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LayerNormArgs {
    pub step: Address,
    pub values: Address,
    pub narrow: Address,
    pub scale: Address,
    pub shift: Address,
    pub width: u32,
    pub stride: u32,
    pub epsilon: f32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CopyArgs {
    pub step: Address,
    pub from: Address,
    pub to: Address,
    pub stride: u32,
    pub is_from_narrow: u32,
    pub is_to_narrow: u32,
    pub from_phase: u32,
    pub to_phase: u32,
    pub padding: u32,
}

pub enum Mapping {
    Unchanged,
    Norm,
    Scale,
    Multiply,
    SoftCap,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MapArgs {
    pub step: Address,
    pub from: Address,
    pub by: Address,
    pub addend: Address,
    pub to: Address,
    pub narrow: Address,
    pub norm: NormOutput,
    pub phase: u32,
    pub mapping: u32,
    pub width: u32,
    pub by_width: u32,
    pub first_column: u32,
    pub constant: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionArgs {
    pub step: Address,
    pub qkv: Address,
    pub frequencies: Address,
    pub query_scale: Address,
    pub key_scale: Address,
    pub sinks: Address,
    pub gates: Address,
    pub queries: Address,
    pub kv: Address,
    pub checksums: Address,
    pub partials: Address,
    pub arrivals: Address,
    pub to: Address,
    pub page_values: u64,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub padded_dim: u32,
    pub qkv_stride: u32,
    pub window: u32,
    pub epsilon: f32,
    pub scale: f32,
    pub cap: f32,
    pub rope_pairs: u32,
    pub rope_factor: f32,
    pub stored_heads: u32,
    pub normalizes_values: u32,
    pub shape: u32,
    pub page_group: u32,
    pub layer_at: u32,
    pub spare_lines: u32,
    pub is_quantized: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ExpertsArgs {
    pub step: Address,
    pub logits: Address,
    pub scales: Address,
    pub routes: Address,
    pub counts: Address,
    pub starts: Address,
    pub shares: [Address; 2],
    pub from: Address,
    pub from_squares: Address,
    pub sorted: Address,
    pub sorted_squares: Address,
    pub results: Address,
    pub to: Address,
    pub norm: NormOutput,
    pub phase: u32,
    pub count: u32,
    pub chosen: u32,
    pub normalizes: u32,
    pub from_width: u32,
    pub to_width: u32,
    pub tile_rows: [u32; 2],
    pub share_counts: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeltaArgs {
    pub step: Address,
    pub qkvz: Address,
    pub ba: Address,
    pub convolution: Address,
    pub decay: Address,
    pub decay_bias: Address,
    pub scale: Address,
    pub key_inputs: Address,
    pub strip_inputs: Address,
    pub results: Address,
    pub to: Address,
    pub kv: Address,
    pub checksums: Address,
    pub page_lines: u32,
    pub matrices_line: u32,
    pub history_line: u32,
    pub key_heads: u32,
    pub value_heads: u32,
    pub key_dim: u32,
    pub value_dim: u32,
    pub taps: u32,
    pub epsilon: f32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SampleArgs {
    pub step: Address,
    pub logits: Address,
    pub scratch: Address,
    pub results: Address,
    pub vocabulary: u32,
    pub stride: u32,
}

pub enum Launch {
    Embed(EmbedArgs),
    AddPosition(PositionArgs),
    LayerNorm(LayerNormArgs),
    Map(MapArgs),
    Matmul { args: MatmulArgs, kind: Kind },
    Attention(AttentionArgs),
    Experts { args: ExpertsArgs, matmuls: Box<[(MatmulArgs, Kind); 2]> },
    DeltaNet(DeltaArgs),
    Copy(CopyArgs),
    Sample(SampleArgs),
}

impl Launch {
    /// Each with the kind of its weights.
    pub fn matmuls(&self) -> Vec<(MatmulArgs, Kind)> {
        match self {
            Self::Matmul { args, kind } => vec![(*args, *kind)],
            Self::Experts { matmuls, .. } => matmuls.to_vec(),
            _ => Vec::new(),
        }
    }
}
