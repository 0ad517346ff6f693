//! Deals a step's attention out to blocks. Any way of doing that gives the same bits, so only speed decides.

use std::cmp::Reverse;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::page_layout::padded_head;
use crate::{Batch, Capacity, KvLayer, PAGE_TOKENS};

/// Queries in a short tile, which is one warp's, and in a tall one.
pub const QUERIES: [usize; 2] = [16, 64];
/// A span with up to this many queries, such as a token with its draft tokens, gets short tiles.
const SHORT_SPAN_QUERIES: usize = 32;
/// A tile's partial results cost more than they gain unless it has more positions than this.
const SPLIT_POSITIONS: [u32; 2] = [0, 1024];
const PARTIALS_BYTES_MAX: usize = 64 << 20;

/// As `step.cuh` declares it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct QueryTile {
    first_row: u32,
    first_query: u32,
    queries: u32,
    start: u32,
    end: u32,
    split: u32,
    splits: u32,
    first_partial: u32,
}

/// Layers of one shape share their tiles.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub heads: usize,
    pub layer: KvLayer,
    is_causal: bool,
    /// How many results of one query in one segment there is room for.
    pub partials_max: usize,
}

impl Shape {
    pub fn new(heads: usize, layer: KvLayer, is_causal: bool, capacity: &Capacity) -> Self {
        let shape = Self { heads, layer, is_causal, partials_max: 0 };
        let useful = capacity.rows * shape.sharing() * segment_starts(0, capacity.context as u32).count();
        Self { partials_max: useful.min(PARTIALS_BYTES_MAX / partial_bytes(&shape)), ..shape }
    }

    fn sharing(&self) -> usize {
        self.heads / self.layer.kv_heads
    }
}

/// The first that a query reads, if it sees the positions before `visible`.
pub fn first_page(visible: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| visible.saturating_sub(window) / PAGE_TOKENS)
}

/// `attention.cuh` agrees. Segments grow with the position, so that a long context has few results to fold.
fn segment_starts(first: u32, end: u32) -> impl Iterator<Item = u32> {
    let next = |&start: &u32| Some((start + 1).next_multiple_of(256.max(1 << (start | 1).ilog2() >> 4)));
    iter::successors(Some(first), next).take_while(move |&start| start < end)
}

/// Attention mixes the values of a wide head in slices. Gives their number in all KV heads, and their width.
pub fn slices(kv_heads: usize, padded_dim: usize) -> (usize, usize) {
    let width = if padded_dim < 512 { padded_dim.min(128) } else { 64 };
    (kv_heads * padded_dim / width, width)
}

pub fn partial_bytes(shape: &Shape) -> usize {
    let (slices, width) = slices(shape.layer.kv_heads, padded_head(shape.layer.head_dim));
    slices * (width + 4) * size_of::<f32>()
}

/// Each split takes at least one partial.
pub fn count_max(capacity: &Capacity, shape: &Shape) -> usize {
    capacity.rows * shape.sharing().div_ceil(QUERIES[0]) + shape.partials_max
}

/// The short tiles and the tall ones, the longest first. One that would keep the others waiting is split into its
/// segments, while there is room for their results. So many `blocks` of each kind fill the GPU.
pub fn plan(batch: &Batch<'_>, shape: &Shape, blocks: [u32; 2]) -> [Vec<QueryTile>; 2] {
    let (whole, mut partials) = (whole_tiles(batch, shape), 0);
    [0, 1].map(|kind| {
        let positions: u64 = whole[kind].iter().map(|tile| u64::from(tile.end - tile.start)).sum();
        let per_block = (positions * shape.layer.kv_heads as u64 / u64::from(blocks[kind])) as u32;
        // Short tiles' blocks take theirs in fixed turns, which end together only if each has several.
        let longest = SPLIT_POSITIONS[kind].max(if kind == 0 { per_block / 2 } else { per_block * 2 });
        let mut tiles = Vec::new();
        for &tile in &whole[kind] {
            let starts = || segment_starts(tile.start, tile.end);
            let splits = starts().count() as u32;
            if tile.end - tile.start <= longest
                || splits == 1
                || (partials + splits * tile.queries) as usize > shape.partials_max
            {
                tiles.push(tile);
                continue;
            }
            let ranges = starts().zip(starts().skip(1).chain([tile.end]));
            let part = |(split, (start, end))| QueryTile { start, end, split, splits, first_partial: partials, ..tile };
            tiles.extend((0..).zip(ranges).map(part));
            partials += splits * tile.queries;
        }
        tiles.sort_by_key(|tile| Reverse(tile.end - tile.start));
        tiles
    })
}

fn whole_tiles(batch: &Batch<'_>, shape: &Shape) -> [Vec<QueryTile>; 2] {
    let (sharing, mut tiles, mut first_row) = (shape.sharing(), [Vec::new(), Vec::new()], 0);
    for span in &batch.spans {
        let all_queries = span.tokens.len() * sharing;
        let kind = usize::from(all_queries > SHORT_SPAN_QUERIES);
        for first_query in (0..all_queries).step_by(QUERIES[kind]) {
            let queries = QUERIES[kind].min(all_queries - first_query);
            let visible =
                |query: usize| span.start + if shape.is_causal { query / sharing + 1 } else { span.tokens.len() };
            // Pages before every query's window would change no bit.
            let start = first_page(visible(first_query), shape.layer.window) * PAGE_TOKENS;
            let end = visible(first_query + queries - 1);
            let [first_query, queries, start, end] = [first_query, queries, start, end].map(|count| count as u32);
            tiles[kind].push(QueryTile {
                first_row,
                first_query,
                queries,
                start,
                end,
                splits: 1,
                ..QueryTile::zeroed()
            });
        }
        first_row += span.tokens.len() as u32;
    }
    tiles.iter_mut().for_each(|tiles| tiles.sort_by_key(|tile| Reverse(tile.end - tile.start)));
    tiles
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::Span;

    #[test]
    fn every_query_meets_each_of_its_positions_once_within_the_budget() {
        let (mut rng, tokens) = (fastrand::Rng::with_seed(1), [0; 100]);
        for _ in 0..300 {
            let sharing = rng.usize(1..=18);
            let window = rng.bool().then(|| rng.usize(1..2000));
            let mut span = |_| {
                let (longest, furthest) = (rng.choice([1, 5, 100]).unwrap(), 1 << rng.u32(..17));
                Span { tokens: &tokens[..rng.usize(1..=longest)], start: rng.usize(..furthest), ..Span::default() }
            };
            let batch = Batch { spans: (0..4).map(&mut span).collect(), outputs: Vec::new() };
            let capacity = Capacity { rows: batch.rows(), sequences: 4, context: 70_000, adjustments: 0 };
            let mut shape = Shape::new(
                2 * sharing,
                KvLayer { kv_heads: 2, head_dim: 64, window, format: crate::KvFormat::Bits16 },
                true,
                &capacity,
            );
            shape.partials_max >>= rng.u32(..8);
            let (partials, tiles) = (shape.partials_max, plan(&batch, &shape, [rng.u32(1..600); 2]).concat());
            assert!(tiles.len() <= count_max(&capacity, &shape));

            let (mut ranges, mut taken) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
            for (tile, index) in tiles.iter().flat_map(|tile| (0..tile.queries).map(move |index| (tile, index))) {
                let query = tile.first_row as usize * sharing + (tile.first_query + index) as usize;
                ranges.entry(query).or_default().push((tile.split, tile.start, tile.end));
                let partial = tile.first_partial + tile.split * tile.queries + index;
                assert!(tile.splits == 1 || (partial as usize) < partials && taken.insert(partial));
            }
            let positions = batch.spans.iter().flat_map(|span| span.start..span.start + span.tokens.len());
            for (query, position) in positions.flat_map(|position| iter::repeat_n(position, sharing)).enumerate() {
                let mut ranges = ranges.remove(&query).unwrap();
                ranges.sort_unstable();
                // The other queries of a tile may lie a tall tile's length before this one.
                let (first, earliest) =
                    (ranges[0].1 as usize, (position + 1).saturating_sub(window.unwrap_or(usize::MAX)));
                assert!(first <= earliest && earliest < first + PAGE_TOKENS + QUERIES[1]);
                assert!(ranges.windows(2).all(|pair| pair[0].2 == pair[1].1));
                assert!(ranges.last().unwrap().2 as usize > position);
            }
            assert!(ranges.is_empty());
        }
    }
}
