// One warp's attention for 16 queries, a page at a time. Lane 4g + t has a quarter of queries g and g + 8, which are
// its `side` 0 and 1. Scores count in powers of two.
//
// A position that a query may not see weighs exactly zero, so the other queries of its tile leave no trace in it.
#pragma once
#include "step.cuh"

// Below any score, and finite, so that the difference of two is a number.
constexpr float NO_SCORE = -1e30f;
// Of one octet of dimensions, for all positions of a page.
constexpr u32 OCTET_BYTES = 16 * PAGE_TOKENS;

// How one query's results over some segments take in the next segment. An empty one changes no bit.
struct Fold {
    float largest = NO_SCORE, total = 0.0f;
    float own_weight = 0.0f, other_weight = 0.0f;

    __device__ void take(float other_largest, float other_total) {
        const float peak = fmaxf(largest, other_largest);
        own_weight = power_of_two(largest - peak), other_weight = power_of_two(other_largest - peak);
        largest = peak, total = mix(total, other_total);
    }

    __device__ float mix(float own, float other) const { return fmaf(other, other_weight, own * own_weight); }
};

// Of the values' dimensions, how many one warp has registers for. A wider head is mixed in slices, by different blocks.
__device__ constexpr int slice_of(int dim) { return dim < 128 ? dim : dim < 512 ? 128 : 64; }

// The running softmax over one segment.
template <int DIM>
struct Softmax {
    static constexpr int SLICE = slice_of(DIM);
    // With heads of 32, the compiler puts the weights in the registers that `wgmma` still needs for the queries.
    static constexpr bool SUITS_WGMMA = DIM > 32;

    uint4 queries[DIM / 16];
    u32 visible[2];
    float largest[2], total[2], mixed[SLICE / 8][4];

    __device__ void clear() {
        largest[0] = largest[1] = NO_SCORE, total[0] = total[1] = 0.0f;
#pragma unroll
        for (int index = 0; index < SLICE / 2; index++) mixed[index / 4][index % 4] = 0.0f;
    }

    // For each eight positions. Here and in `mix_alone`, four loads go out together, so that their waits overlap.
    __device__ void score_alone(float (&scores)[4][4], const char* keys) const {
        keys += threadIdx.x % WARP / 8 * OCTET_BYTES + threadIdx.x % 8 * 16;
#pragma unroll
        for (int part = 0; part < DIM / 32; part++) {
            uint4 loaded[4];
#pragma unroll
            for (int j = 0; j < 4; j++) loaded[j] = load_matrices(keys + 4 * part * OCTET_BYTES + 8 * j * 16);
#pragma unroll
            for (int j = 0; j < 4; j++) mma_f16(scores[j], queries[2 * part], loaded[j].x, loaded[j].y);
#pragma unroll
            for (int j = 0; j < 4; j++) mma_f16(scores[j], queries[2 * part + 1], loaded[j].z, loaded[j].w);
        }
    }

    __device__ static void cap(float (&scores)[4][4], float cap) {
#pragma unroll
        for (int index = 0; index < 16; index++)
            scores[index / 4][index % 4] = soft_capped(scores[index / 4][index % 4], cap);
    }

    __device__ void mask(float (&scores)[4][4], u32 first_position, u32 window) const {
        if (first_position + PAGE_TOKENS <= visible[0] && visible[1] - first_position <= window) return;
#pragma unroll
        for (int index = 0; index < 16; index++) {
            const u32 position = first_position + index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
            const u32 end = visible[index / 2 % 2];
            if (position >= end || end - position > window) scores[index / 4][index % 4] = __uint_as_float(0xff800000);
        }
    }

    // Gives the weights in F16, as two operands of 16 positions.
    __device__ void weigh(uint4 (&operands)[2], const float (&scores)[4][4], float scale) {
        u32 pairs[4][2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float peak = scores[0][2 * side], sum = 0.0f;
#pragma unroll
            for (int index = 1; index < 8; index++) peak = fmaxf(peak, scores[index / 2][2 * side + index % 2]);
            peak = fmaxf(largest[side], quad_max(peak) * scale);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const float first = power_of_two(fmaf(scores[j][2 * side], scale, -peak));
                const float second = power_of_two(fmaf(scores[j][2 * side + 1], scale, -peak));
                pairs[j][side] = to_f16x2(first, second);
                sum += first + second;
            }
            const float decay = power_of_two(largest[side] - peak);
            largest[side] = peak, total[side] = fmaf(total[side], decay, sum);
#pragma unroll
            for (int index = 0; index < SLICE / 4; index++) mixed[index / 2][2 * side + index % 2] *= decay;
        }
        operands[0] = make_uint4(pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]);
        operands[1] = make_uint4(pairs[2][0], pairs[2][1], pairs[3][0], pairs[3][1]);
    }

    // Unless IS_FULL, only `written` of the page's positions hold this sequence's values. The rest may hold anything.
    template <bool IS_FULL>
    __device__ void mix_alone(const uint4 (&weights)[2], const char* values, u32 written) {
        values += threadIdx.x % WARP * 16;
        const auto keep = [&](u32 pair, u32 j) {
            const u32 position = 8 * j + threadIdx.x % 4 * 2;
            return IS_FULL ? pair : pair & (position + 1 < written ? 0xffffffff : position < written ? 0xffff : 0);
        };
#pragma unroll
        for (int first = 0; first < SLICE / 8; first += 4) {
            uint4 loaded[4];
#pragma unroll
            for (int at = 0; at < 4; at++) {
                loaded[at] = load_transposed(values + (first + at) * OCTET_BYTES);
            }
#pragma unroll
            for (int at = 0; at < 4; at++)
                mma_f16(mixed[first + at], weights[0], keep(loaded[at].x, 0), keep(loaded[at].y, 1));
#pragma unroll
            for (int at = 0; at < 4; at++)
                mma_f16(mixed[first + at], weights[1], keep(loaded[at].z, 2), keep(loaded[at].w, 3));
        }
    }

#ifdef DEFINE_WGMMA
    // For blocks of 8 x 8 values without a swizzle: the address, and the bytes to the next block along the depth and
    // along the columns, in units of 16.
    __device__ static u64 descriptor(const char* start, u32 along_depth, u32 along_columns) {
        return (u64)(along_columns >> 4) << 32 | along_depth >> 4 << 16 | (shared_address(start) & 0x3ffff) >> 4;
    }

    // The same for four warps, which read the page only once.
    template <typename Meanwhile>
    __device__ void score_together(float (&scores)[4][4], const char* keys, Meanwhile meanwhile) const {
        const u64 first = descriptor(keys, OCTET_BYTES, 128);
        pin_all(scores), begin_wgmmas();
#pragma unroll
        for (int part = 0; part < DIM / 16; part++) {
            wgmma_f16<false>(scores, queries[part], first + part * (2 * OCTET_BYTES >> 4));
        }
        commit_wgmmas(), meanwhile(false), wait_for_wgmmas<0>(), pin_all(scores);
    }

    template <typename Meanwhile>
    __device__ void mix_together(const uint4 (&weights)[2], const char* values, u32 written, Meanwhile meanwhile) {
        if (written < PAGE_TOKENS) {
#pragma unroll 1
            for (u32 vector = threadIdx.x; vector < SLICE / 8 * PAGE_TOKENS; vector += 4 * WARP) {
                if (vector % PAGE_TOKENS >= written) ((uint4*)values)[vector] = make_uint4(0, 0, 0, 0);
            }
            fence_before_copies(), __syncthreads();
        }
        const u64 first = descriptor(values, 128, OCTET_BYTES);
        pin_all(mixed), begin_wgmmas();
        wgmma_f16<true>(mixed, weights[0], first), wgmma_f16<true>(mixed, weights[1], first + (256 >> 4));
        commit_wgmmas(), meanwhile(false), wait_for_wgmmas<0>(), pin_all(mixed);
    }
#endif

    // Both call `meanwhile`, which may take long, as early as they can. They tell it whether threads load the pages.
    template <int WARPS, typename Meanwhile>
    __device__ void score(float (&scores)[4][4], const char* keys, Meanwhile meanwhile) const {
#ifdef DEFINE_WGMMA
        if (WARPS == 4 && IS_HOPPER && SUITS_WGMMA) return score_together(scores, keys, meanwhile);
#endif
        meanwhile(true), score_alone(scores, keys);
    }

    template <int WARPS, typename Meanwhile>
    __device__ void mix(const uint4 (&weights)[2], const char* values, u32 written, Meanwhile meanwhile) {
#ifdef DEFINE_WGMMA
        if (WARPS == 4 && IS_HOPPER && SUITS_WGMMA) return mix_together(weights, values, written, meanwhile);
#endif
        meanwhile(true);
        written < PAGE_TOKENS ? mix_alone<false>(weights, values, written) : mix_alone<true>(weights, values, written);
    }
};
