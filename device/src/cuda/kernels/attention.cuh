// Paged, grouped-query attention in F16. Pages in q8_0 are widened to that as they arrive.
//
// Positions fall into fixed segments. Each segment has a softmax of its own, and the segments are folded in their
// order. One block may do all that, or each segment may have a block, the last of which folds: the bits are the same.
#pragma once
#include "pipeline.cuh"
#include "softmax.cuh"
#include "store_kv.cuh"

constexpr u32 WARP_QUERIES = 16;

// A segment has 256 positions or, from 8,192 on, a 16th of the power of two below it. `query_tiles.rs` agrees.
__device__ inline bool starts_segment(u32 position) {
    return (position & (max(256u, 0x80000000u >> __clz(position | 1) >> 4) - 1)) == 0;
}

// One query's slice of the result, a pair of dimensions at a time.
struct Result {
    const AttentionArgs& args;
    u32 row, column, dimensions;
    float factor;

    // Apart from `write`, since the compiler may not move a load past a store.
    __device__ void gate(u32 dimension, float& first, float& second) const {
        const float* gates = args.gates + (u64)row * args.qkv_stride + column;
        const float2 pair = dimension < dimensions ? *(const float2*)(gates + dimension) : make_float2(0.0f, 0.0f);
        first *= sigmoid(pair.x), second *= sigmoid(pair.y);
    }

    __device__ void write(const Narrow& to, u32 dimension, float first, float second) const {
        if (dimension < dimensions) to.at<u32>(row, column + dimension) = to_bf16x2(first * factor, second * factor);
    }
};

// One warp's queries of a tile.
template <int DIM>
struct Queries {
    static constexpr u32 SLICE = slice_of(DIM), SLICES = DIM / SLICE;
    const AttentionArgs& args;
    u32 first_row, first, count;
    u32 slice;  // Counted through all KV heads.

    __device__ u32 place(u32 partial) const { return partial * args.kv_heads * SLICES + slice; }
    __device__ float* partial(u32 partial) const { return args.partials + place(partial) * (SLICE + 4); }

    __device__ u32 sharing() const { return args.heads / args.kv_heads; }
    __device__ u32 row(u32 index) const { return first_row + (first + index) / sharing(); }
    __device__ u32 head(u32 index) const { return slice / SLICES * sharing() + (first + index) % sharing(); }
    __device__ u32 visible(u32 index) const { return args.step->row(row(index)).visible; }

    __device__ Result result(u32 index, Fold fold) const {
        const u32 skipped = slice % SLICES * SLICE, column = head(index) * args.head_dim + skipped;
        float weight = 1.0f;
        if (args.sinks) fold.take(args.sinks[head(index)] * LOG2_E, 1.0f), weight = fold.own_weight;
        return {args, row(index), column, args.head_dim - min(args.head_dim, skipped), weight * reciprocal(fold.total)};
    }
};

// Leaves this segment's results for the warp that comes last, and says whether that is this one.
template <int DIM>
__device__ inline bool leave_partials(const Softmax<DIM>& softmax, const Queries<DIM>& queries, const QueryTile& tile,
                                      u32 first_partial) {
    const AttentionArgs& args = queries.args;
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const u32 index = 8 * side + lane / 4, partial = first_partial + tile.split * tile.queries + index;
        const float total = quad_sum(softmax.total[side]);
        if (index >= queries.count) continue;
        float2* to = (float2*)queries.partial(partial);
#pragma unroll
        for (int octet = 0; octet < slice_of(DIM) / 8; octet++) {
            to[4 * octet + lane % 4] = make_float2(softmax.mixed[octet][2 * side], softmax.mixed[octet][2 * side + 1]);
        }
        if (lane % 4 == 0) to[slice_of(DIM) / 2] = make_float2(softmax.largest[side], total);
    }
    __threadfence();
    __syncwarp();
    u32 earlier = 0;
    // It counts round to zero, ready for the next launch.
    if (lane == 0) earlier = atomicInc(&args.arrivals[queries.place(first_partial)], tile.splits - 1);
    const bool is_last = __shfl_sync(ALL_LANES, earlier, 0) == tile.splits - 1;
    if (is_last) __threadfence();
    return is_last;
}

// Eight lanes take a query. Other multiprocessors wrote the partials, so the loads go past L1.
template <int DIM>
__device__ inline void fold_partials(const Queries<DIM>& queries, const QueryTile& tile, u32 first_partial) {
    constexpr u32 PARTS = slice_of(DIM) / 32, BATCH = 4;
    const u32 lane = threadIdx.x % 8;
    for (u32 index = threadIdx.x % WARP / 8; index < queries.count; index += 4) {
        Fold fold;
        float4 mixed[PARTS] = {};
#pragma unroll 1
        for (u32 first = 0; first < tile.splits; first += BATCH) {
            float4 loaded[BATCH][PARTS];
            float2 headers[BATCH];
#pragma unroll
            for (u32 ahead = 0; ahead < BATCH; ahead++) {
                const float* partial =
                    queries.partial(first_partial + min(first + ahead, tile.splits - 1) * tile.queries + index);
                headers[ahead] = __ldcg((const float2*)(partial + slice_of(DIM)));
#pragma unroll
                for (u32 part = 0; part < PARTS; part++)
                    loaded[ahead][part] = __ldcg((const float4*)partial + 8 * part + lane);
            }
#pragma unroll
            for (u32 ahead = 0; ahead < BATCH; ahead++) {
                // Past the last, an empty segment. With a branch, the compiler would put off the loads.
                fold.take(first + ahead < tile.splits ? headers[ahead].x : 2 * NO_SCORE, headers[ahead].y);
#pragma unroll
                for (u32 part = 0; part < PARTS; part++) {
                    const float4 own = mixed[part], other = loaded[ahead][part];
                    mixed[part] = make_float4(fold.mix(own.x, other.x), fold.mix(own.y, other.y),
                                              fold.mix(own.z, other.z), fold.mix(own.w, other.w));
                }
            }
        }
        const Result result = queries.result(index, fold);
        const Narrow to(queries.args.to, queries.args.step->rows[0]);
        if (queries.args.gates) {
#pragma unroll
            for (u32 part = 0; part < PARTS; part++) {
                result.gate(32 * part + 4 * lane, mixed[part].x, mixed[part].y);
                result.gate(32 * part + 4 * lane + 2, mixed[part].z, mixed[part].w);
            }
        }
#pragma unroll
        for (u32 part = 0; part < PARTS; part++) {
            result.write(to, 32 * part + 4 * lane, mixed[part].x, mixed[part].y);
            result.write(to, 32 * part + 4 * lane + 2, mixed[part].z, mixed[part].w);
        }
    }
}

// One lane's results over a tile's segments so far. They lie in shared memory, to spare the registers.
template <int DIM>
struct Folded {
    static constexpr u32 WARP_BYTES = (slice_of(DIM) / 8 + 1) * WARP * sizeof(float4);
    float4* parts;

    __device__ float4& header() const { return parts[slice_of(DIM) / 8 * WARP]; }
    __device__ void clear() const { header() = make_float4(NO_SCORE, 0.0f, NO_SCORE, 0.0f); }

    // Afterwards the segment's `mixed` is the sum too.
    __device__ void take(Softmax<DIM>& softmax) const {
        Fold folds[2] = {{header().x, header().y}, {header().z, header().w}};
        // While nothing has been seen, the memory may hold leftovers.
        const bool is_first = folds[0].total == 0.0f && folds[1].total == 0.0f;
#pragma unroll
        for (int side = 0; side < 2; side++) folds[side].take(softmax.largest[side], quad_sum(softmax.total[side]));
        header() = make_float4(folds[0].largest, folds[0].total, folds[1].largest, folds[1].total);
#pragma unroll
        for (int octet = 0; octet < slice_of(DIM) / 8; octet++) {
            const float4 own = is_first ? make_float4(0.0f, 0.0f, 0.0f, 0.0f) : parts[octet * WARP];
            float (&mixed)[4] = softmax.mixed[octet];
            mixed[0] = folds[0].mix(own.x, mixed[0]), mixed[1] = folds[0].mix(own.y, mixed[1]);
            mixed[2] = folds[1].mix(own.z, mixed[2]), mixed[3] = folds[1].mix(own.w, mixed[3]);
            parts[octet * WARP] = make_float4(mixed[0], mixed[1], mixed[2], mixed[3]);
        }
    }
};

// A stage holds a page's keys or its values, which all the block's warps share.
template <int DIM, int WARPS>
using PagePipeline = Pipeline<WARPS * WARP, 2 * PAGE_TOKENS * DIM, WARPS * Folded<DIM>::WARP_BYTES>;

// What is needed only at the end is read again there, since the loop has no register to spare.
template <int DIM, int WARPS>
__device__ inline void attend_tile(const AttentionArgs& args, PagePipeline<DIM, WARPS>& pipeline, const QueryTile& tile,
                                   u32 slice) {
    constexpr u32 KEYS_BYTES = 2 * PAGE_TOKENS * DIM, SLICES = Queries<DIM>::SLICES;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, end = tile.end;
    const u32 pages_at = args.step->row(tile.first_row, args.page_group).pages_at, start = tile.start;
    using Keys = StagedLevels<DIM>;
    using Values = StagedLevels<DIM / SLICES>;
    const auto first_scale = [&](bool is_values) {
        return is_values * (scales_of_head(DIM) + slice % SLICES * (DIM / SLICES / BLOCK));
    };
    // The half page that lies so many after the keys of the page at `position`.
    const auto copy = [&](u32 position, u32 ahead) {
        const u32 page = position / PAGE_TOKENS + ahead / 2, is_values = ahead % 2;
        if (page * PAGE_TOKENS >= end) return;
        const u32 bytes = is_values ? KEYS_BYTES / SLICES : KEYS_BYTES, stage = pipeline.filling.stage;
        const u32 scales_bytes = is_values ? Values::SCALES_BYTES : Keys::SCALES_BYTES;
        if (pipeline.copies()) {
            const u32 page_id = *args.step->at<u32>(pages_at + page);
            const char* block = (const char*)args.block(page_id, slice / SLICES);
            const u32 skipped = is_values * (KEYS_BYTES + slice % SLICES * bytes);
            if (args.is_quantized) {
                const char* scales = block + KEYS_BYTES + first_scale(is_values) / LINE_SCALES * LINE_BYTES;
                pipeline.copy(stage, is_values ? Values::LEVELS_AT : Keys::LEVELS_AT, block + skipped / 2, bytes / 2);
                pipeline.copy(stage, is_values ? Values::SCALES_AT : Keys::SCALES_AT, scales, scales_bytes);
            } else {
                pipeline.copy(stage, 0, block + skipped, bytes);
            }
        }
        pipeline.commit(args.is_quantized ? bytes / 2 + scales_bytes : bytes);
    };
    // A stage is filled again when the one after it is taken, so the copies stay one stage short.
#pragma unroll 1
    for (u32 stage = 0; stage + 1 < pipeline.stages; stage++) copy(start, stage);

    // A warp with too few queries repeats its last one. With none, it repeats the tile's, and writes nothing.
    const auto own_queries = [&] {
        const u32 skipped = min(warp * WARP_QUERIES, tile.queries - 1);
        return Queries<DIM>{args, tile.first_row, tile.first_query + skipped, min(tile.queries - skipped, WARP_QUERIES),
                            slice};
    };
    const auto queries = own_queries();
    Softmax<DIM> softmax;
    const u32* sources[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const u32 index = min(8 * side + lane / 4, queries.count - 1);
        softmax.visible[side] = queries.visible(index);
        sources[side] = (const u32*)(args.queries + ((u64)queries.row(index) * args.heads + queries.head(index)) * DIM);
    }
#pragma unroll
    for (int part = 0; part < DIM / 16; part++) {
        const u32 at = 8 * part + lane % 4;
        softmax.queries[part] = make_uint4(sources[0][at], sources[1][at], sources[0][at + 4], sources[1][at + 4]);
    }

    const Folded<DIM> folded{(float4*)(pipeline.reserved() + warp * Folded<DIM>::WARP_BYTES) + lane};
    folded.clear();
    for (u32 position = start; position < end;) {
        softmax.clear();
#pragma unroll 1
        do {
            const auto refill = [&](u32 half) {
                return [&, half](bool has_loaded) {
                    pipeline.release_together(has_loaded), copy(position, half + pipeline.stages - 1);
                };
            };
            const char* keys = pipeline.take();
            if (args.is_quantized) Keys::template widen<WARPS>(keys, first_scale(false));
            float scores[4][4] = {};
            softmax.template score<WARPS>(scores, keys, refill(0));
            if (args.cap != 0.0f) softmax.cap(scores, args.cap);
            softmax.mask(scores, position, args.window);
            uint4 weights[2];
            softmax.weigh(weights, scores, args.scale);
            const char* values = pipeline.take();
            if (args.is_quantized) Values::template widen<WARPS>(values, first_scale(true));
            softmax.template mix<WARPS>(weights, values, end - position, refill(1));
            position += PAGE_TOKENS;
        } while (position < end && !starts_segment(position));
        if (tile.splits > 1) break;
        folded.take(softmax);
    }

    if (warp * WARP_QUERIES >= tile.queries) return;
    const auto written = own_queries();
    if (tile.splits > 1) {
        const u32 first_partial = tile.first_partial + warp * WARP_QUERIES;
        if (leave_partials(softmax, written, tile, first_partial)) fold_partials<DIM>(written, tile, first_partial);
        return;
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
        if (8 * side + lane / 4 >= written.count) continue;
        const float4 header = folded.header();
        const Result result =
            written.result(8 * side + lane / 4, side ? Fold{header.z, header.w} : Fold{header.x, header.y});
        const Narrow to(args.to, args.step->rows[0]);
        if (args.gates) {
#pragma unroll
            for (int octet = 0; octet < slice_of(DIM) / 8; octet++) {
                result.gate(8 * octet + lane % 4 * 2, softmax.mixed[octet][2 * side],
                            softmax.mixed[octet][2 * side + 1]);
            }
        }
#pragma unroll
        for (int octet = 0; octet < slice_of(DIM) / 8; octet++) {
            const float* pair = &softmax.mixed[octet][2 * side];
            result.write(to, 8 * octet + lane % 4 * 2, pair[0], pair[1]);
        }
    }
}

// For short tiles the blocks take turns at each tile and slice, so that one graph serves contexts of any length. Each
// tall one has a block of its own.
template <int DIM, int WARPS>
__device__ inline void attend(const AttentionArgs& args) {
    constexpr int IS_TALL = WARPS > 1;
    PagePipeline<DIM, WARPS> pipeline(WARPS);
    const u32 slices = args.kv_heads * Queries<DIM>::SLICES;
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (u32 turn = blockIdx.x; turn < args.step->tiles(args.shape).counts[IS_TALL] * slices; turn += gridDim.x) {
        const QueryTile& tile = args.step->at<QueryTile>(args.step->tiles(args.shape).at[IS_TALL])[turn / slices];
        attend_tile<DIM, WARPS>(args, pipeline, tile, turn % slices);
        if (IS_TALL) break;
    }
}

#define ATTEND(dim)                                                              \
    KERNEL(attend_short_##dim, AttentionArgs, WARP, 1) { attend<dim, 1>(args); } \
    KERNEL(attend_tall_##dim, AttentionArgs, 4 * WARP, dim > (IS_HOPPER ? 128 : 64) ? 2 : 3) { attend<dim, 4>(args); }

ATTEND(32)
ATTEND(64)
ATTEND(96)
ATTEND(128)
ATTEND(256)
ATTEND(512)
