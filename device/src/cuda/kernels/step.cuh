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

// As one page group sees it.
struct Row {
    u32 token, position;
    u32 pages_at;  // Of its sequence's page 0, modulo 2^32. The pages before a window are left out.
    u32 visible;   // The end of the positions that its queries see.
};

// The short tiles of queries for one shape of attention, and the tall ones.
struct QueryTiles {
    u32 counts[2], at[2];
};

// Fields that end in `_at` count 32-bit words from the start of the step. Each shape's `QueryTiles` follow it.
struct Step {
    // Rows before and after those without an output are dropped.
    u32 rows[2];
    u32 rows_at, outputs_at;
    u32 page_groups;
    u32 checksums;  // One for each row and page group, and then one for each save.
    u32 state_spans, state_spans_at, state_rows_at, saves_at;

    template <typename T>
    __device__ const T* at(u32 word) const {
        return (const T*)((const u32*)this + word);
    }

    __device__ const Row& row(u32 row, u32 group = 0) const { return at<Row>(rows_at)[row * page_groups + group]; }
    __device__ const QueryTiles& tiles(u32 shape) const { return ((const QueryTiles*)(this + 1))[shape]; }
};

// These three are there only for a program with recurrent state. A slot is a list of pages.
struct StateSpan {
    u32 first_row, rows;
    u32 from_at;  // NONE if the state is zero.
    u32 first_save;
};

struct StateRow {
    u32 first_row, from_at;  // Those of its span.
    u32 save;                // May be NONE.
};

// In the order of their rows. One more, whose row is NONE, ends them.
struct Save {
    u32 row, to_at;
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
static_assert(sizeof(SamplingParams) == 28, "step.rs checks the same size");

struct Output {
    u32 row;
    u32 given, logprobs, allowed_at;  // Each may be NONE.
    u32 adjustments_at, adjustment_count;
    u32 noise_key[2];  // The low half first.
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

template <typename T>
__device__ inline T warp_max(T value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        const T other = __shfl_xor_sync(ALL_LANES, value, distance);
        value = other > value ? other : value;
    }
    return value;
}

__device__ inline float sigmoid(float value) { return reciprocal(1.0f + power_of_two(-LOG2_E * value)); }

// `cap * tanh(value / cap)`
__device__ inline float soft_capped(float value, float cap) {
    return cap * fmaf(2.0f, sigmoid(value * (2.0f * reciprocal(cap))), -1.0f);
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
