// From a row's queries, keys and values to what attention reads: normalized if the model says so, rotated, and in F16.
//
// A KV page has one block for each KV head of its group's layers: its keys, then its values, each as [octet of
// dimensions] [position][8], with the head padded. So the eight rows of an `ldmatrix` lie side by side.
// `kv_levels.cuh` describes a block in q8_0.
//
// A row's checksum is taken here, before its keys and values reach memory that another process could damage.
#pragma once
#include "activations.cuh"
#include "kv_levels.cuh"

constexpr int STORE_WARPS = 8;

struct AttentionArgs {
    const Step* step;
    const float* qkv;
    const float* frequencies;
    const float *query_scale, *key_scale;  // Null unless heads are normalized.
    const float* sinks;                    // May be null.
    const float* gates;                    // Within `qkv`, or null.
    u16* queries;                          // [row][head][padded dimension]
    u16* kv;                               // Page 0.
    u64* checksums;                        // One for each row and page group, which every layer adds to.
    float* partials;  // [partial][slice]: its dimensions, the largest score, the total weight, and padding
    u32* arrivals;    // [partial][slice], and zero between launches
    void* to;
    u64 page_values;
    u32 heads, kv_heads, head_dim, padded_dim, qkv_stride;
    u32 window;  // NONE is wider than any context.
    float epsilon;
    float scale;  // From a product to a score.
    float cap;    // On products, or zero.
    u32 rope_pairs;
    float rope_factor;
    u32 stored_heads;  // Keys and values, or none.
    u32 normalizes_values;
    u32 shape, page_group;
    u32 layer_at;     // In values from the start of a page, like `block_at`.
    u32 spare_lines;  // At the end of a page that its group does not fill.
    u32 is_quantized;

    __device__ u32 block_at(u32 kv_head) const {
        return layer_at +
               kv_head * (is_quantized ? quantized_block_bytes(padded_dim) / 2 : 2 * PAGE_TOKENS * padded_dim);
    }
    __device__ u16* block(u32 page, u32 kv_head) const { return kv + page * page_values + block_at(kv_head); }
};

// The cosine and the sine. In double, and in half turns, which keeps the large angles of a long context off the slow
// path of sincosf.
__device__ inline float2 rotation(u32 position, float frequency) {
    const double half_turns = (double)((float)position * frequency) * 0.3183098861837907;
    float2 result;
    sincospif((float)(half_turns - 2.0 * floor(half_turns * 0.5)), &result.y, &result.x);
    return result;
}

// One block for each row and 16 heads of any kind. Half a warp takes a head, and a lane both dimensions of its pairs.
template <int HEAD_DIM_MAX>
__device__ inline void store_kv(const AttentionArgs& args) {
    constexpr u32 LANES = WARP / 2, PAIRS = HEAD_DIM_MAX / 2 / LANES;
    let_next_kernel_start();
    const u32 row = blockIdx.x, rows = args.step->rows[0], half = args.head_dim / 2, lane = threadIdx.x % LANES;
    if (row >= rows) return wait_for_previous_kernel();
    const Row place = args.step->row(row, args.page_group);
    const u32 page = *args.step->at<u32>(place.pages_at + place.position / PAGE_TOKENS);
    __shared__ float2 rotations[HEAD_DIM_MAX / 2];
    __shared__ uint4 all_octets[2 * STORE_WARPS][HEAD_DIM_MAX / 8];
    if (threadIdx.x < args.rope_pairs) {
        const float2 turn = rotation(place.position, args.frequencies[threadIdx.x]);
        rotations[threadIdx.x] = make_float2(turn.x * args.rope_factor, turn.y * args.rope_factor);
    }
    // The dimensions that stay are paired too.
    const auto first_of = [&](u32 pair) { return pair < args.rope_pairs ? pair : pair + args.rope_pairs; };
    const auto second_of = [&](u32 pair) { return pair + (pair < args.rope_pairs ? args.rope_pairs : half); };
    wait_for_previous_kernel();

    const u32 head = (blockIdx.y * STORE_WARPS * WARP + threadIdx.x) / LANES,
              all_heads = args.heads + args.stored_heads;
    const float* source = args.qkv + (u64)row * args.qkv_stride + min(head, all_heads - 1) * args.head_dim;
    float2 pairs[PAIRS];
    float squares = 0.0f;
#pragma unroll
    for (u32 index = 0; index < PAIRS; index++) {
        const u32 pair = index * LANES + lane;
        pairs[index] =
            pair < half ? make_float2(source[first_of(pair)], source[second_of(pair)]) : make_float2(0.0f, 0.0f);
        squares = fmaf(pairs[index].y, pairs[index].y, fmaf(pairs[index].x, pairs[index].x, squares));
    }
    if (args.query_scale) {
        for (int distance = LANES / 2; distance > 0; distance /= 2) {
            squares += __shfl_xor_sync(ALL_LANES, squares, distance);
        }
    }
    __syncthreads();

    // Attention itself writes only the heads' columns of its result.
    const u32 padding = args.heads * args.head_dim + threadIdx.x;
    if (blockIdx.y == 0 && padding < round_up(args.heads * args.head_dim, SLAB)) {
        Narrow(args.to, rows).at<u16>(row, padding) = 0;
    }
    const bool is_query = head < args.heads, is_value = head >= args.heads + args.kv_heads;
    // Through shared memory, so that whole octets leave together.
    uint4* octets = all_octets[threadIdx.x / LANES];
    const auto store = [&](u32 dimension, float value) { ((u16*)octets)[dimension] = to_f16(within_f16(value)); };
    const float* scale = is_value || head >= all_heads ? nullptr : is_query ? args.query_scale : args.key_scale;
    const float factor = rsqrtf(fmaf(squares, reciprocal(args.head_dim), args.epsilon));
#pragma unroll
    for (u32 index = 0; index < PAIRS; index++) {
        const u32 pair = index * LANES + lane;
        if (pair >= half) break;
        float2 values = pairs[index];
        if (scale) values.x *= factor * scale[first_of(pair)], values.y *= factor * scale[second_of(pair)];
        if (is_value && args.normalizes_values) values.x *= factor, values.y *= factor;
        const float2 turn = is_value || pair >= args.rope_pairs ? make_float2(1.0f, 0.0f) : rotations[pair];
        store(first_of(pair), values.x * turn.x - values.y * turn.y);
        store(second_of(pair), values.y * turn.x + values.x * turn.y);
    }
    for (u32 dimension = args.head_dim + lane; dimension < args.padded_dim; dimension += LANES) store(dimension, 0.0f);
    __syncwarp();
    if (args.is_quantized) spread_outliers((u32*)octets, args.padded_dim, !is_value);

    const u32 kv_head = head - args.heads - (is_value ? args.kv_heads : 0);
    const u32 first_vector = args.block_at(kv_head) / 8 + place.position % PAGE_TOKENS;
    uint4* vectors = (uint4*)(args.kv + page * args.page_values);
    const bool has_levels = args.is_quantized && !is_query;
    u64 sum = 0;
    if (has_levels && head < all_heads && lane < scales_of_head(args.padded_dim)) {
        sum = store_levels(vectors, first_vector, (const u16*)octets, args.padded_dim, is_value, lane);
    }
    for (u32 octet = lane; octet < args.padded_dim / 8 && head < all_heads && !has_levels; octet += LANES) {
        if (is_query) {
            ((uint4*)(args.queries + ((u64)row * args.heads + head) * args.padded_dim))[octet] = octets[octet];
        } else {
            const u32 vector = first_vector + (is_value * args.padded_dim / 8 + octet) * PAGE_TOKENS;
            vectors[vector] = octets[octet];
            sum += weigh_vector(octets[octet], vector);
        }
    }
    // A page's checksum covers all of it.
    for (u32 line = blockIdx.y * STORE_WARPS * WARP + threadIdx.x; line < args.spare_lines;
         line += gridDim.y * STORE_WARPS * WARP) {
        uint4* end = (uint4*)(args.kv + (page + 1) * args.page_values);
        (end - (line + 1) * PAGE_TOKENS)[place.position % PAGE_TOKENS] = make_uint4(0, 0, 0, 0);
    }
    // The warp's second head, which is a query only if both are.
    if ((head | 1) < args.heads) return;
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) atomicAdd(&args.checksums[row * args.step->page_groups + args.page_group], sum);
}

KERNEL(store_kv_128, AttentionArgs, STORE_WARPS* WARP, 4) { store_kv<128>(args); }
KERNEL(store_kv_512, AttentionArgs, STORE_WARPS* WARP, 2) { store_kv<512>(args); }
