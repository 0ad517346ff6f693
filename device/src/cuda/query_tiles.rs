//! Deals a step's attention out to blocks. Any way of doing that gives the same bits, so only speed decides.

use std::cmp::Reverse;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::layout::Shape;
use super::layout::padded_head;
use crate::{Batch, Capacity};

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

#[derive(Clone, Copy)]
pub struct Budget {
    /// How many blocks of each kind fill the GPU.
    pub blocks: [u32; 2],
    /// How many results of one query in one segment there is room for.
    pub partials: usize,
}

/// `attention.cuh` agrees. Segments grow with the position, so that a long context has few results to fold.
fn segment_starts(end: u32) -> impl Iterator<Item = u32> {
    let next = |&start: &u32| Some(start + 256.max(1 << (start | 1).ilog2() >> 4));
    iter::successors(Some(0), next).take_while(move |&start| start < end)
}

/// Attention mixes the values of a wide head in slices. Gives their number in all KV heads, and their width.
pub fn slices(kv_heads: usize, padded_dim: usize) -> (usize, usize) {
    (kv_heads * padded_dim.div_ceil(128), padded_dim.min(128))
}

pub fn partial_bytes(shape: &Shape) -> usize {
    let (slices, width) = slices(shape.kv_heads, padded_head(shape.head_dim));
    slices * (width + 4) * size_of::<f32>()
}

pub fn partials_max(capacity: &Capacity, shape: &Shape) -> usize {
    let useful = capacity.rows * shape.heads / shape.kv_heads * segment_starts(capacity.context as u32).count();
    useful.min(PARTIALS_BYTES_MAX / partial_bytes(shape))
}

/// Each split takes at least one partial.
pub fn count_max(capacity: &Capacity, shape: &Shape) -> usize {
    capacity.rows * (shape.heads / shape.kv_heads).div_ceil(QUERIES[0]) + partials_max(capacity, shape)
}

/// The short tiles and the tall ones, the longest first. One that would keep the others waiting is split into its
/// segments, while there is room for their results.
pub fn plan(batch: &Batch<'_>, shape: &Shape, budget: Budget) -> [Vec<QueryTile>; 2] {
    let (whole, mut partials) = (whole_tiles(batch, shape), 0);
    [0, 1].map(|kind| {
        let positions: u64 = whole[kind].iter().map(|tile| u64::from(tile.end)).sum();
        let per_block = (positions * shape.kv_heads as u64 / u64::from(budget.blocks[kind])) as u32;
        // Short tiles' blocks take theirs in fixed turns, which end together only if each has several.
        let longest = SPLIT_POSITIONS[kind].max(if kind == 0 { per_block / 2 } else { per_block * 2 });
        let mut tiles = Vec::new();
        for &tile in &whole[kind] {
            let splits = segment_starts(tile.end).count() as u32;
            if tile.end <= longest || splits == 1 || (partials + splits * tile.queries) as usize > budget.partials {
                tiles.push(tile);
                continue;
            }
            let ranges = segment_starts(tile.end).zip(segment_starts(tile.end).skip(1).chain([tile.end]));
            let part = |(split, (start, end))| QueryTile { start, end, split, splits, first_partial: partials, ..tile };
            tiles.extend((0..).zip(ranges).map(part));
            partials += splits * tile.queries;
        }
        tiles.sort_by_key(|tile| Reverse(tile.end - tile.start));
        tiles
    })
}

fn whole_tiles(batch: &Batch<'_>, shape: &Shape) -> [Vec<QueryTile>; 2] {
    let (sharing, mut tiles, mut first_row) = (shape.heads / shape.kv_heads, [Vec::new(), Vec::new()], 0);
    for span in &batch.spans {
        let all_queries = span.tokens.len() * sharing;
        let kind = usize::from(all_queries > SHORT_SPAN_QUERIES);
        for first_query in (0..all_queries).step_by(QUERIES[kind]) {
            let queries = QUERIES[kind].min(all_queries - first_query);
            let tokens = if shape.is_causal { (first_query + queries).div_ceil(sharing) } else { span.tokens.len() };
            let [first_query, queries, end] = [first_query, queries, span.start + tokens].map(|count| count as u32);
            tiles[kind].push(QueryTile { first_row, first_query, queries, end, splits: 1, ..QueryTile::zeroed() });
        }
        first_row += span.tokens.len() as u32;
    }
    tiles.iter_mut().for_each(|tiles| tiles.sort_by_key(|tile| Reverse(tile.end)));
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
            let shape = Shape { layers: 1, heads: 2 * sharing, kv_heads: 2, head_dim: 64, is_causal: true };
            let mut span = |_| {
                let (longest, furthest) = (rng.choice([1, 5, 100]).unwrap(), 1 << rng.u32(..17));
                Span { tokens: &tokens[..rng.usize(1..=longest)], start: rng.usize(..furthest), ..Span::default() }
            };
            let batch = Batch { spans: (0..4).map(&mut span).collect(), outputs: Vec::new() };
            let capacity = Capacity { rows: batch.rows(), sequences: 4, context: 70_000, adjustments: 0 };
            let partials = partials_max(&capacity, &shape) >> rng.u32(..8);
            let tiles = plan(&batch, &shape, Budget { blocks: [rng.u32(1..600); 2], partials }).concat();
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
                assert!(ranges[0].1 == 0 && ranges.windows(2).all(|pair| pair[0].2 == pair[1].1));
                assert!(ranges.last().unwrap().2 as usize > position);
            }
            assert!(ranges.is_empty());
        }
    }
}
