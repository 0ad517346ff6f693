//! What lies where in a KV page.
//!
//! A page has one *block* for each KV head of each layer in its group (see `attention::block`).
//!
//! A slot of recurrent state is one run of lines that goes on from each of its pages to the next. It holds each delta
//! net's value heads in turn.

use super::simd::{LANES, Line};
use crate::{DeltaNet, KvFormat, KvLayer, PAGE_TOKENS, PageGroups, Program};

/// Keys and values lie in squares of this many positions and dimensions.
pub const SQUARE: usize = 2 * LANES;
const _: () = assert!(PAGE_TOKENS == SQUARE);

/// What a block has before its squares.
pub const SIZE_LINES: usize = 2;

pub fn page_bytes(program: &Program) -> usize {
    PageLayout::new(program).page_lines * size_of::<Line>()
}

pub fn state_pages(program: &Program) -> usize {
    PageLayout::new(program).state_pages
}

pub struct PageLayout {
    pub page_lines: usize,
    pub groups: usize,
    pub state_pages: usize,
    /// For each KV layer, its group and its first line in that group's pages.
    layers: Vec<(usize, usize)>,
    /// For each delta net, its first line in a slot.
    pub states: Vec<usize>,
}

impl PageLayout {
    pub fn new(program: &Program) -> Self {
        let take = |used: &mut usize, lines: usize| std::mem::replace(used, *used + lines);
        let groups = PageGroups::new(&program.kv_layers);
        let (mut group_lines, mut state_lines) = (vec![0; groups.windows.len()], 0);
        let place = |(layer, &group): (&KvLayer, &usize)| {
            (group, take(&mut group_lines[group], layer.kv_heads * block_lines(layer)))
        };
        let layers = program.kv_layers.iter().zip(&groups.of_layer).map(place).collect();
        let states =
            program.delta_nets().map(|net| take(&mut state_lines, net.value_heads * head_state_lines(net))).collect();
        let page_lines = group_lines.into_iter().max().expect("a model has a layer with attention");
        Self { page_lines, groups: groups.windows.len(), state_pages: state_lines.div_ceil(page_lines), layers, states }
    }

    /// The first line of a layer's blocks for one run of positions.
    #[inline(always)]
    pub fn blocks_start(&self, page_table: &[u32], run: usize, kv_layer: usize) -> usize {
        let (group, first_line) = self.layers[kv_layer];
        page_table[run * self.groups + group] as usize * self.page_lines + first_line
    }

    /// The first line and the length of each piece of some lines of a slot.
    pub fn pieces(&self, slot: &[u32], first: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
        let (page_lines, end) = (self.page_lines, first + count);
        (first / page_lines..end.div_ceil(page_lines)).map(move |index| {
            let start = first.max(index * page_lines);
            (slot[index] as usize * page_lines + start % page_lines, end.min((index + 1) * page_lines) - start)
        })
    }
}

/// Of keys in a block. It has as many of values.
#[inline(always)]
pub fn head_squares(layer: &KvLayer) -> usize {
    layer.head_dim.div_ceil(SQUARE)
}

#[inline(always)]
pub fn block_lines(layer: &KvLayer) -> usize {
    let level_bytes = match layer.format {
        KvFormat::Bits16 => size_of::<i16>(),
        KvFormat::Q8_0 => size_of::<i8>(),
    };
    SIZE_LINES + 2 * head_squares(layer) * SQUARE * SQUARE * level_bytes / size_of::<Line>()
}

/// Where a value head's query, key and value begin in a row of their own, and where that row ends.
pub fn head_columns(net: &DeltaNet) -> [usize; 4] {
    let [key, value] = [net.key_dim, net.value_dim].map(|dim| dim.next_multiple_of(2 * LANES));
    [0, key, 2 * key, 2 * key + value]
}

/// Such rows of the convolution's last inputs, and then the matrix in strips of 32 columns, all in `f32`.
pub fn head_state_lines(net: &DeltaNet) -> usize {
    let [_, _, value, end] = head_columns(net);
    ((net.taps - 1) * end + net.key_dim * (end - value)) / LANES
}
