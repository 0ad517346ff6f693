//! Which layers share a KV page.
//!
//! Layers with different windows need their pages for different times, so they cannot share one. All pages have one
//! size, so the layers of each window are dealt into groups of about that of the smallest.

use super::KvLayer;

/// For one window. It bounds the length of a page table, and is what Gemma 4 12B needs to fill its pages.
const GROUPS_MAX: usize = 20;

/// A sequence has one page in each group for every [`crate::PAGE_TOKENS`] positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageGroups {
    /// Each group's window.
    pub windows: Vec<Option<usize>>,
    /// Each KV layer's group. In a page, a group's layers follow each other in their order.
    pub of_layer: Vec<usize>,
}

impl PageGroups {
    pub fn new(layers: &[KvLayer]) -> Self {
        let mut distinct: Vec<_> = layers.iter().map(|layer| layer.window).collect();
        distinct.sort_unstable();
        distinct.dedup();
        let members = |window| (0..layers.len()).filter(move |&index| layers[index].window == window);
        let size = |window| members(window).map(|index| layers[index].kv_heads * layers[index].head_dim).sum::<usize>();
        let smallest = distinct.iter().map(|&window| size(window)).min().unwrap_or(1);

        let mut groups = Self { windows: Vec::new(), of_layer: vec![0; layers.len()] };
        for window in distinct {
            let count = ((size(window) + smallest / 2) / smallest).min(members(window).count()).min(GROUPS_MAX);
            for (turn, index) in members(window).enumerate() {
                groups.of_layer[index] = groups.windows.len() + turn % count;
            }
            groups.windows.extend(std::iter::repeat_n(window, count));
        }
        groups
    }
}
