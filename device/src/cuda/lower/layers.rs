//! The ops that are whole layers. They share their scratch memory with all others of the same size.

use std::f32::consts::LOG2_E;

use super::Lowering;
use super::buffers::Form::{Narrow, Wide};
use crate::cuda::args::*;
use crate::cuda::layout::{padded, weight_kind};
use crate::cuda::page_layout::{self, LINE_BYTES, STRIP, padded_head};
use crate::cuda::{query_tiles, step};
use crate::{Attention, Buffer, DeltaNet, Experts, KvFormat, KvLayer, PageGroups};

/// As in `experts.cuh` and `finish.cuh`.
const ROUTE_BYTES: usize = 12;
const SHARE_BYTES: usize = 16;
/// The fewest rows of any tile. Each expert's rows are padded to it.
const TILE_ROWS_MIN: usize = 8;

impl Lowering<'_> {
    pub(super) fn attend(&mut self, qkv: Buffer, attention: &Attention, to: Buffer) -> Launch {
        assert_eq!(self.phase, 0, "attention works on all rows");
        let (program, index, heads) = (self.program, attention.kv_layer, attention.heads);
        let layer @ KvLayer { kv_heads, head_dim, window, format } = program.kv_layers[index];
        let (groups, page_bytes) = (PageGroups::new(&program.kv_layers), page_layout::page_bytes(program));
        let group = groups.of_layer[index];
        let layer_at = page_layout::bytes_before(program, &groups, group, index);
        let is_last = attention.stores_kv && !groups.of_layer[index + 1..].contains(&group);
        let spare_bytes = if is_last { page_bytes - layer_at - page_layout::layer_bytes(&layer) } else { 0 };

        let (shape_index, padded_dim) = (self.layout.shape_of(program, attention), padded_head(head_dim));
        let shape = self.layout.shapes[shape_index];
        let slices = query_tiles::slices(kv_heads, padded_dim).0;
        let (source, stored_heads) = (self.read(qkv, Wide), if attention.stores_kv { 2 * kv_heads } else { 0 });
        let gates = source + ((heads + stored_heads) * head_dim * size_of::<f32>()) as u64;
        let (rope, norm) = (&program.ropes[attention.rope], attention.head_norm);
        Launch::Attention(AttentionArgs {
            step: self.step,
            qkv: source,
            frequencies: self.ropes[attention.rope],
            query_scale: self.optional(norm.map(|norm| norm.query_scale)),
            key_scale: self.optional(norm.map(|norm| norm.key_scale)),
            sinks: self.optional(attention.sinks),
            gates: if attention.is_gated { gates } else { 0 },
            queries: self.scratch("queries", self.rows[0] * heads * padded_dim * size_of::<u16>()),
            kv: self.bases.kv,
            checksums: self.checksums,
            partials: self.scratch("partials", shape.partials_max * query_tiles::partial_bytes(&shape)),
            arrivals: self.scratch("arrivals", shape.partials_max * slices * size_of::<u32>()),
            to: self.write(to, Narrow),
            page_values: (page_bytes / size_of::<u16>()) as u64,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            padded_dim: padded_dim as u32,
            qkv_stride: self.stride(qkv),
            window: window.and_then(|window| window.try_into().ok()).unwrap_or(step::NONE),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            scale: LOG2_E * attention.scale,
            cap: attention.soft_cap.map_or(0.0, |cap| cap / attention.scale),
            rope_pairs: rope.frequencies.len() as u32,
            rope_factor: rope.factor,
            stored_heads: stored_heads as u32,
            normalizes_values: norm.is_some_and(|norm| norm.normalizes_values).into(),
            shape: shape_index as u32,
            page_group: group as u32,
            layer_at: (layer_at / size_of::<u16>()) as u32,
            spare_lines: (spare_bytes / LINE_BYTES) as u32,
            is_quantized: (format == KvFormat::Q8_0).into(),
        })
    }

    pub(super) fn experts(&mut self, from: Buffer, router: Buffer, experts: &Experts, to: Buffer) -> Launch {
        let Experts { count, chosen, up, down, .. } = *experts;
        let routes = self.rows[0] * chosen;
        let sorted_rows = (routes + (TILE_ROWS_MIN - 1) * count.min(routes)).next_multiple_of(TILE_ROWS_MIN);
        // A graph is as high as a power of two.
        let shares_bytes = (count + self.rows[0].next_power_of_two() * chosen / TILE_ROWS_MIN) * SHARE_BYTES;
        let (source, from_squares, epsilon) = self.read_for_matmul(from);
        let args = ExpertsArgs {
            step: self.step,
            logits: self.read(router, Wide),
            scales: self.optional(experts.scales),
            routes: self.scratch("routes", routes * ROUTE_BYTES),
            counts: self.scratch("counts", (count + 1) * size_of::<u32>()),
            starts: self.scratch("starts", (count + 1) * size_of::<u32>()),
            shares: ["up shares", "down shares"].map(|name| self.scratch(name, shares_bytes)),
            from: source,
            from_squares,
            sorted: self.scratch("sorted", sorted_rows * padded(up.in_features) * size_of::<u16>()),
            sorted_squares: self.scratch("sorted squares", sorted_rows * self.squares_bytes(from)),
            results: self.scratch("results", sorted_rows * padded(down.out_features) * size_of::<f32>()),
            to: self.change(to),
            norm: self.fuse_norm(to, None),
            phase: self.phase as u32,
            count: count as u32,
            chosen: chosen as u32,
            normalizes: experts.normalizes.into(),
            from_width: self.width(from),
            to_width: self.width(to),
            tile_rows: [0; 2],
            share_counts: [0; 2],
        };
        let inner = self.scratch("inner", sorted_rows * padded(up.out_features) * size_of::<u16>());
        let up_args = MatmulArgs {
            from_squares: if from_squares == 0 { 0 } else { args.sorted_squares },
            epsilon,
            shares: args.shares[0],
            ..self.matmul(&up, args.sorted, (Narrow, inner))
        };
        let down_args = MatmulArgs { shares: args.shares[1], ..self.matmul(&down, inner, (Wide, args.results)) };
        Launch::Experts { args, matmuls: Box::new([(up_args, weight_kind(&up)), (down_args, weight_kind(&down))]) }
    }

    pub(super) fn delta_net(&mut self, qkvz: Buffer, ba: Buffer, net: &DeltaNet, to: Buffer) -> Launch {
        assert_eq!(self.phase, 0, "a delta net works on all rows");
        let first_line: usize = self.program.delta_nets().take(net.layer).map(page_layout::net_lines).sum();
        let (column_bytes, strips) = (self.rows[0] * size_of::<f32>(), page_layout::strips(net));
        let keys = 2 * net.key_heads * page_layout::padded_keys(net.key_dim);
        Launch::DeltaNet(DeltaArgs {
            step: self.step,
            qkvz: self.read(qkvz, Wide),
            ba: self.read(ba, Wide),
            convolution: self.vector(net.convolution),
            decay: self.vector(net.decay),
            decay_bias: self.vector(net.decay_bias),
            scale: self.vector(net.scale),
            key_inputs: self.scratch("key inputs", keys * column_bytes),
            strip_inputs: self.scratch("strip inputs", strips * (STRIP + 4) * column_bytes),
            results: self.scratch("results", strips * STRIP * column_bytes),
            to: self.write(to, Narrow),
            kv: self.bases.kv,
            checksums: self.checksums,
            page_lines: (page_layout::page_bytes(self.program) / LINE_BYTES) as u32,
            matrices_line: first_line as u32,
            history_line: (first_line + page_layout::matrices_lines(net)) as u32,
            key_heads: net.key_heads as u32,
            value_heads: net.value_heads as u32,
            key_dim: net.key_dim as u32,
            value_dim: net.value_dim as u32,
            taps: net.taps as u32,
            epsilon: net.epsilon,
            padding: 0,
        })
    }
}
