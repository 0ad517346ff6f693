//! How keys, values and recurrent state lie in the pages of the KV pool. See `store_kv.cuh` and `delta_net.cuh`.

use crate::{BLOCK, DeltaNet, KvFormat, KvLayer, PAGE_TOKENS, PageGroups, Program};

/// A page consists of lines, which have 16 bytes for each position or for each lane of a warp.
pub const LINE_BYTES: usize = PAGE_TOKENS * 16;
/// Columns of a delta net's matrix that one block takes.
pub const STRIP: usize = 32;
/// The sizes of a delta net's keys that have a kernel.
pub const KEY_DIMS: [usize; 3] = [32, 128, 256];

/// To a size that attention has a kernel for.
pub fn padded_head(head_dim: usize) -> usize {
    head_dim.next_multiple_of(if head_dim <= 128 { 32 } else { 256 })
}

pub fn layer_bytes(layer: &KvLayer) -> usize {
    let dim = padded_head(layer.head_dim);
    let head_bytes = match layer.format {
        KvFormat::Bits16 => dim * size_of::<u16>(),
        // As in `kv_levels.cuh`.
        KvFormat::Q8_0 => dim + dim.max(128) / BLOCK * size_of::<u16>(),
    };
    layer.kv_heads * 2 * PAGE_TOKENS * head_bytes
}

/// What the layers before `end` take of a group's page.
pub fn bytes_before(program: &Program, groups: &PageGroups, group: usize, end: usize) -> usize {
    let layers = program.kv_layers[..end].iter().zip(&groups.of_layer);
    layers.filter(|&(_, &own)| own == group).map(|(layer, _)| layer_bytes(layer)).sum()
}

pub fn page_bytes(program: &Program) -> usize {
    let groups = PageGroups::new(&program.kv_layers);
    let bytes = |group| bytes_before(program, &groups, group, program.kv_layers.len());
    (0..groups.windows.len()).map(bytes).max().expect("every model has a layer of attention")
}

pub fn padded_keys(key_dim: usize) -> usize {
    KEY_DIMS.into_iter().find(|&padded| key_dim <= padded).expect("the loader refuses longer keys")
}

/// In all of its heads.
pub fn strips(net: &DeltaNet) -> usize {
    net.value_heads * net.value_dim.div_ceil(STRIP)
}

pub fn matrices_lines(net: &DeltaNet) -> usize {
    strips(net) * STRIP * padded_keys(net.key_dim) * size_of::<f32>() / LINE_BYTES
}

/// With the convolution's last inputs.
pub fn net_lines(net: &DeltaNet) -> usize {
    let channels = 2 * net.key_heads * net.key_dim + net.value_heads * net.value_dim;
    matrices_lines(net) + (net.taps - 1) * (channels * size_of::<f32>()).div_ceil(LINE_BYTES)
}

pub fn state_lines(program: &Program) -> usize {
    program.delta_nets().map(net_lines).sum()
}

pub fn state_pages(program: &Program) -> usize {
    (state_lines(program) * LINE_BYTES).div_ceil(page_bytes(program))
}
