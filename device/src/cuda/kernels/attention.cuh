// Paged, grouped-query attention in F16.
//
// A page has one block for each layer and KV head: keys as [position][dimension], then values as [dimension][slot],
// with the head padded to a multiple of 32. Both orders let a lane load its mma fragments 16 bytes at a time.
//
// A sequence's pages are dealt out by their absolute index: four to the warps of a block, the next four to the next
// of eight blocks, and round again. Partial results are joined in that order. A position that a query may not see
// weighs exactly zero, so the other queries of its tile leave no trace in it.
#pragma once
#include "step.cuh"

constexpr int TILE_QUERIES = 16;
constexpr int ATTEND_WARPS = 4;
constexpr int ATTEND_THREADS = ATTEND_WARPS * WARP;
constexpr int SPLITS = 8;
constexpr int SPLIT_TOKENS = ATTEND_WARPS * PAGE_TOKENS;
constexpr int HEAD_DIM_MAX = 128;
// Below any score, and finite, so that the difference of two is a number.
constexpr float NO_SCORE = -1e30f;

struct AttentionArgs {
    const Step* step;
    const float* qkv;
    const float* frequencies;
    u16* queries;     // [row][head][padded dimension], rotated
    u16* kv;          // This layer's first block in page 0.
    float* partials;  // [row][head][split]: the padded dimensions, the largest score, the total weight
    u16* to;
    u64 page_values;
    u32 heads, kv_heads, head_dim, padded_dim, qkv_stride, to_stride;
    u32 window;  // NONE is wider than any context.

    __device__ u16* block(u32 page, u32 kv_head) const {
        return kv + page * page_values + kv_head * 2 * PAGE_TOKENS * padded_dim;
    }

    __device__ float* partial(u32 row, u32 head, u32 split) const {
        return partials + (((u64)row * heads + head) * SPLITS + split) * (padded_dim + 2);
    }
};

// Position 8j + 2t + e lies in slot 8t + 2j + e: lane t then finds side by side the positions whose scores it holds.
__device__ inline u32 value_slot(u32 offset) { return offset / 2 % 4 * 8 + offset / 8 * 2 + offset % 2; }

// Rotates queries and keys, and stores keys and values. One block for each row and head, one thread for each dimension.
KERNEL(store_kv, AttentionArgs, HEAD_DIM_MAX, 2) {
    const u32 row = blockIdx.x, head = blockIdx.y, dimension = threadIdx.x, half = args.head_dim / 2;
    if (row >= args.step->rows[0] || dimension >= args.padded_dim) return;
    const Row place = args.step->at<Row>(args.step->rows_at)[row];
    const float* source = args.qkv + (u64)row * args.qkv_stride + head * args.head_dim;
    const bool is_value = head >= args.heads + args.kv_heads;

    float value = dimension < args.head_dim ? source[dimension] : 0.0f;
    if (dimension < args.head_dim && !is_value) {
        // In double, and in half turns, which keeps the large angles of a long context off the slow path of sincosf.
        const double half_turns =
            (double)((float)place.position * args.frequencies[dimension % half]) * 0.3183098861837907;
        float sine, cosine;
        sincospif((float)(half_turns - 2.0 * floor(half_turns * 0.5)), &sine, &cosine);
        value = value * cosine + (dimension < half ? -source[dimension + half] : source[dimension - half]) * sine;
    }
    // Finite, because a weight of zero must cancel it.
    const u16 bits = to_f16(fminf(fmaxf(value, -65504.0f), 65504.0f));
    if (head < args.heads) {
        args.queries[((u64)row * args.heads + head) * args.padded_dim + dimension] = bits;
        return;
    }
    const u32 offset = place.position % PAGE_TOKENS,
              page = args.step->at<u32>(place.pages_at)[place.position / PAGE_TOKENS];
    u16* block = args.block(page, (head - args.heads) % args.kv_heads);
    if (is_value) {
        block[(args.padded_dim + dimension) * PAGE_TOKENS + value_slot(offset)] = bits;
    } else {
        block[offset * args.padded_dim + dimension] = bits;
    }
}

// Over the four lanes that hold one query.
__device__ inline float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

__device__ inline float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// One warp's running softmax for a tile. Lane 4g + t has a quarter of queries g and g + 8, as `side` 0 and 1.
template <int DIM>
struct Softmax {
    uint4 queries[2][DIM / 32];
    u32 visible[2];
    u32 window;
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {};
    float mixed[DIM / 8][4] = {};

    // `written` is how many of the page's positions hold this sequence's values. The rest may hold anything.
    __device__ void take_page(const uint4* block, u32 first_position, u32 written, float scale) {
        const u32 lane = threadIdx.x % WARP, t = lane % 4;
        float scores[4][4] = {};
#pragma unroll
        for (int j = 0; j < 4; j++) {
#pragma unroll
            for (int part = 0; part < DIM / 32; part++) {
                const uint4 key = block[(8 * j + lane / 4) * (DIM / 8) + part * 4 + t];
                const uint4 upper = queries[0][part], lower = queries[1][part];
                mma_f16(scores[j], make_uint4(upper.x, lower.x, upper.y, lower.y), key.x, key.y);
                mma_f16(scores[j], make_uint4(upper.z, lower.z, upper.w, lower.w), key.z, key.w);
            }
        }

        u32 weights[4][2] = {};
        float decay[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float peak = largest[side], sum = 0.0f;
            bool sees[8];
#pragma unroll
            for (int index = 0; index < 8; index++) {
                const u32 position = first_position + index / 2 * 8 + 2 * t + index % 2;
                sees[index] = position < visible[side] && visible[side] - position <= window;
                float& score = scores[index / 2][2 * side + index % 2];
                score = sees[index] ? score * scale : NO_SCORE;
                peak = fmaxf(peak, score);
            }
            peak = quad_max(peak);
#pragma unroll
            for (int index = 0; index < 8; index++) {
                const float weight = sees[index] ? expf(scores[index / 2][2 * side + index % 2] - peak) : 0.0f;
                weights[index / 2][side] |= (u32)to_f16(weight) << index % 2 * 16;
                sum += weight;
            }
            decay[side] = peak == largest[side] ? 1.0f : expf(largest[side] - peak);
            total[side] = total[side] * decay[side] + sum;
            largest[side] = peak;
        }

        u32 keep[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            keep[j] = 8 * j + 2 * t + 1 < written ? 0xffffffff : 8 * j + 2 * t < written ? 0xffff : 0;
#pragma unroll
        for (int part = 0; part < DIM / 8; part++) {
            const uint4 value = block[PAGE_TOKENS * DIM / 8 + part * WARP + lane];
#pragma unroll
            for (int index = 0; index < 4; index++) mixed[part][index] *= decay[index / 2];
            mma_f16(mixed[part], make_uint4(weights[0][0], weights[0][1], weights[1][0], weights[1][1]),
                    value.x & keep[0], value.y & keep[1]);
            mma_f16(mixed[part], make_uint4(weights[2][0], weights[2][1], weights[3][0], weights[3][1]),
                    value.z & keep[2], value.w & keep[3]);
        }
    }
};

// Joins `count` partial results that lie `stride` floats apart, into one dimension and, on the side, a new header.
__device__ inline float join(const float* first, u32 stride, u32 count, u32 dim, u32 dimension, float& largest,
                             float& total) {
    largest = NO_SCORE;
    for (u32 index = 0; index < count; index++) largest = fmaxf(largest, first[index * stride + dim]);
    float mixed = total = 0.0f;
    for (u32 index = 0; index < count; index++) {
        const float* part = first + index * stride;
        const float weight = expf(part[dim] - largest);
        mixed += part[dimension] * weight;
        total += part[dim + 1] * weight;
    }
    return mixed;
}

// One block for each tile, KV head and split.
template <int DIM>
__device__ inline void attend(const AttentionArgs& args) {
    if (blockIdx.x >= args.step->tile_count) return;
    const Tile tile = args.step->at<Tile>(args.step->tiles_at)[blockIdx.x];
    const Row* rows = args.step->at<Row>(args.step->rows_at) + tile.first_row;
    const u32 kv_head = blockIdx.y, split = blockIdx.z, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 sharing = args.heads / args.kv_heads, last_query = tile.first_query + tile.queries - 1;
    const u32 visible_min = rows[tile.first_query / sharing].visible, visible_max = rows[last_query / sharing].visible;
    if (split * SPLIT_TOKENS >= visible_max) return;

    Softmax<DIM> softmax;
    softmax.window = args.window;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        // A tile that is not full repeats its last query.
        const u32 query = min(tile.first_query + side * 8 + lane / 4, last_query);
        const u64 head = (u64)(tile.first_row + query / sharing) * args.heads + kv_head * sharing + query % sharing;
        softmax.visible[side] = rows[query / sharing].visible;
#pragma unroll
        for (int part = 0; part < DIM / 32; part++) {
            softmax.queries[side][part] = ((const uint4*)args.queries)[head * (DIM / 8) + part * 4 + lane % 4];
        }
    }
    const u32* pages = args.step->at<u32>(rows->pages_at);
    for (u32 start = split * SPLIT_TOKENS + warp * PAGE_TOKENS; start < visible_max; start += SPLITS * SPLIT_TOKENS) {
        if (start + PAGE_TOKENS <= visible_min - min(visible_min, args.window)) continue;
        const uint4* block = (const uint4*)args.block(pages[start / PAGE_TOKENS], kv_head);
        softmax.take_page(block, start, visible_max - start, rsqrtf((float)args.head_dim));
    }

    __shared__ float partial[TILE_QUERIES][ATTEND_WARPS][DIM + 2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float* mine = partial[side * 8 + lane / 4][warp];
#pragma unroll
        for (int index = 0; index < DIM / 4; index++) {
            mine[index / 2 * 8 + lane % 4 * 2 + index % 2] = softmax.mixed[index / 2][2 * side + index % 2];
        }
        const float total = quad_sum(softmax.total[side]);
        if (lane % 4 == 0) mine[DIM] = softmax.largest[side], mine[DIM + 1] = total;
    }
    __syncthreads();
    for (u32 index = threadIdx.x; index < tile.queries * DIM; index += ATTEND_THREADS) {
        const u32 query = tile.first_query + index / DIM, dimension = index % DIM;
        float* out = args.partial(tile.first_row + query / sharing, kv_head * sharing + query % sharing, split);
        float largest, total;
        out[dimension] = join(&partial[index / DIM][0][0], DIM + 2, ATTEND_WARPS, DIM, dimension, largest, total);
        if (dimension == 0) out[DIM] = largest, out[DIM + 1] = total;
    }
}

KERNEL(attend_32, AttentionArgs, ATTEND_THREADS, 2) { attend<32>(args); }
KERNEL(attend_64, AttentionArgs, ATTEND_THREADS, 2) { attend<64>(args); }
KERNEL(attend_96, AttentionArgs, ATTEND_THREADS, 2) { attend<96>(args); }
KERNEL(attend_128, AttentionArgs, ATTEND_THREADS, 2) { attend<128>(args); }

// One block for each row and head, one thread for each dimension.
KERNEL(join_splits, AttentionArgs, HEAD_DIM_MAX, 2) {
    const u32 row = blockIdx.x, head = blockIdx.y, dimension = threadIdx.x;
    if (row >= args.step->rows[0] || dimension >= args.head_dim) return;
    const u32 splits = min((args.step->at<Row>(args.step->rows_at)[row].visible - 1) / SPLIT_TOKENS + 1, (u32)SPLITS);
    float largest, total;
    const float mixed =
        join(args.partial(row, head, 0), args.padded_dim + 2, splits, args.padded_dim, dimension, largest, total);
    args.to[(u64)row * args.to_stride + head * args.head_dim + dimension] = to_bf16(mixed / total);
}
