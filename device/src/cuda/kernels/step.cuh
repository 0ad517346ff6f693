// What the host says about one step. It lies in device memory, so that one graph can replay any step that fits it.
// `step.rs` writes it.
#pragma once

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARP = 32;
constexpr int PAGE_TOKENS = 32;
constexpr u32 NONE = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

// Fields that end in `_at` count 32-bit words from the start of the step.
struct Step {
    // Rows before and after those without an output are dropped.
    u32 rows[2];
    // Short tiles of queries, and tall ones.
    u32 tile_counts[2], tiles_at[2];
    u32 rows_at, outputs_at;

    template <typename T>
    __device__ const T* at(u32 word) const {
        return (const T*)((const u32*)this + word);
    }
};

struct Row {
    u32 token, position, pages_at;
    u32 visible;  // The end of the positions that its queries see.
};

// Queries of one span that share a KV head, and the positions that one block takes for them. A span's queries are
// numbered by token, then by head.
struct QueryTile {
    u32 first_row, first_query, queries;
    u32 start, end;
    // With more than one split, each is a tile of one segment, and leaves a partial result for each query.
    u32 split, splits, first_partial;
};

// Field for field, `SamplingParams` of sampling/src/lib.rs. The penalties arrive as adjustments.
struct SamplingParams {
    float repetition_penalty, frequency_penalty, presence_penalty;
    float temperature;
    u32 top_k;
    float top_p, min_p;
};

struct Output {
    u32 row;
    u32 given, logprobs, allowed_at;  // Each may be NONE.
    u32 adjustments_at, adjustment_count;
    u32 uniform;  // In 2^-32.
    SamplingParams params;
};

// Sorted by token.
struct LogitAdjustment {
    u32 token;
    float penalty, bias;
};

// Otherwise the compiler may move a sum's first or last use in among the `wgmma`s, and then runs them one by one.
template <int PANELS>
__device__ inline void pin_all(float (&sums)[PANELS][4]) {
#pragma unroll
    for (int index = 0; index < 4 * PANELS; index++) pin(sums[index / 4][index % 4]);
}

// Every lane gets the same bits.
template <typename T>
__device__ inline T warp_sum(T value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Over the four lanes 4g to 4g + 3.
__device__ inline float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

__device__ inline float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}
