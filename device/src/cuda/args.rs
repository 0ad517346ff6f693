//! The kernels' arguments, as the `.cuh` files declare them.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NormOutput {
    pub scale: Address,
    pub scaled: Address,
    pub squares: Address,
}

pub enum Finish {
    Store,
    Gate,
    Gelu,
    Add,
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
    pub phase: u32,
    pub finish: u32,
    pub outputs: u32,
    pub groups: u32,
    pub in_features: u32,
    pub epsilon: f32,
    pub ahead_bytes: u32,
    pub padding: u32,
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
    pub bits: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PositionArgs {
    pub step: Address,
    pub table: Address,
    pub bias: Address,
    pub to: Address,
    pub in_features: u32,
    pub bits: u32,
    pub first: u32,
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
pub struct KeepArgs {
    pub step: Address,
    pub from: Address,
    pub to: Address,
    pub stride: u32,
    pub is_narrow: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionArgs {
    pub step: Address,
    pub qkv: Address,
    pub frequencies: Address,
    pub query_scale: Address,
    pub key_scale: Address,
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
    pub layer: u32,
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
    Matmul { args: MatmulArgs, bits: u32 },
    Attention(AttentionArgs),
    Keep(KeepArgs),
    Sample(SampleArgs),
}
