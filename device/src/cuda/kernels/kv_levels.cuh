// Keys and values in q8_0: levels of eight bits, with an F16 scale for each BLOCK dimensions.
//
// A KV head's block of a page has the keys' levels, the values' levels and then the scales, all in lines of 16 bytes
// for each position. Attention widens a stage to F16 in shared memory, and then goes on as it does with F16 pages.
#pragma once
#include "checksum.cuh"
#include "weights.cuh"

constexpr u32 LINE_BYTES = 16 * PAGE_TOKENS;
constexpr u32 LINE_SCALES = 8;

// Finite, because a weight of zero must cancel it.
__device__ inline float within_f16(float value) { return fminf(fmaxf(value, -65504.0f), 65504.0f); }

// Of a key, and again of a value. Zeros pad them to half a line. `page_layout.rs` agrees.
__device__ constexpr u32 scales_of_head(u32 dim) { return dim < 128 ? LINE_SCALES / 2 : dim / BLOCK; }
__device__ constexpr u32 quantized_block_bytes(u32 dim) {
    return 2 * dim * PAGE_TOKENS + 2 * scales_of_head(dim) / LINE_SCALES * LINE_BYTES;
}

// The orthonormal Hadamard transform of each BLOCK dimensions of a head in F16, by half a warp. Whole warps call it.
__device__ inline void spread_outliers(u32* pairs, u32 dim, bool is_wanted) {
    const u32 lane = threadIdx.x % (BLOCK / 2);
#pragma unroll 1
    for (u32 at = lane; at < dim / 2; at += BLOCK / 2) {
        const float first = from_f16(pairs[at]), second = from_f16(pairs[at] >> 16);
        float values[2] = {first + second, first - second};
#pragma unroll
        for (float& value : values) {
#pragma unroll
            for (u32 distance = 1; distance < BLOCK / 2; distance *= 2) {
                value = __shfl_xor_sync(ALL_LANES, value, distance) + (lane & distance ? -value : value);
            }
            value = within_f16(value * 0.176776695f);
        }
        if (is_wanted) pairs[at] = to_f16x2(values[0], values[1]);
    }
    __syncwarp();
}

// Rounds one block of a key or a value in F16, and gives the checksum of what it wrote. `first` is the position's
// vector in the first line of the KV head.
__device__ inline u64 store_levels(uint4* page, u32 first, const u16* head, u32 dim, bool is_value, u32 block) {
    u64 sum = 0;
    u32 scale = 0;
    if (block < dim / BLOCK) {
        const u16* values = head + block * BLOCK;
        float greatest = 0.0f;
#pragma unroll 8
        for (u32 index = 0; index < BLOCK; index++) greatest = fmaxf(greatest, fabsf(from_f16(values[index])));
        // With a larger scale, level 127 would be infinite in F16.
        scale = to_f16(fminf(greatest * (1.0f / 127.0f), 515.5f));
        const float factor = scale ? reciprocal(from_f16(scale)) : 0.0f;
#pragma unroll 1
        for (u32 line = 2 * block; line < 2 * block + 2; line++) {
            u32 words[4] = {};
#pragma unroll
            for (u32 index = 0; index < 16; index++) {
                const float level = rintf(fminf(fmaxf(from_f16(head[16 * line + index]) * factor, -127.0f), 127.0f));
                words[index / 4] |= (u32)((int)level + 128) << index % 4 * 8;
            }
            const u32 vector = first + (is_value * dim / 16 + line) * PAGE_TOKENS;
            const uint4 levels = make_uint4(words[0], words[1], words[2], words[3]);
            page[vector] = levels, sum += weigh_vector(levels, vector);
        }
    }
    // Other threads write the rest of this vector. A checksum is linear, so each adds its own part.
    const u32 index = is_value * scales_of_head(dim) + block, place = index % LINE_SCALES;
    const u32 vector = first + (dim / 8 + index / LINE_SCALES) * PAGE_TOKENS;
    ((u16*)(page + vector))[place] = scale;
    const auto word = [&](u32 at) { return place / 2 == at ? scale << place % 2 * 16 : 0; };
    return sum + weigh_vector(make_uint4(word(0), word(1), word(2), word(3)), vector);
}

// WIDTH dimensions of a page's keys or values, in a stage that has just the room for them in F16.
//
// The copies end at the stage's end, with the scales last, and the F16 values grow from its start. So a block's values
// cover only what has been read.
template <int WIDTH>
struct StagedLevels {
    static constexpr u32 LEVELS_BYTES = WIDTH * PAGE_TOKENS;
    static constexpr u32 SCALES_BYTES = (WIDTH / BLOCK + LINE_SCALES - 1) / LINE_SCALES * LINE_BYTES;
    static constexpr u32 SCALES_AT = 2 * LEVELS_BYTES - SCALES_BYTES, LEVELS_AT = SCALES_AT - LEVELS_BYTES;
    static_assert(SCALES_BYTES <= 2 * LINE_BYTES, "or the last block but one would cover levels of the last");

    // Each warp takes its own positions.
    template <int WARPS>
    __device__ static void widen(const char* stage, u32 first_scale) {
        constexpr u32 POSITIONS = PAGE_TOKENS / WARPS, OCTETS = BLOCK / 8 / WARPS;
        const u32 lane = threadIdx.x % WARP, first_octet = lane / POSITIONS * OCTETS;
        char* own = (char*)stage + (threadIdx.x / WARP * POSITIONS + lane % POSITIONS) * 16;
#pragma unroll 1
        for (u32 block = 0; block < WIDTH / BLOCK; block++) {
            const u32 index = first_scale % LINE_SCALES + block;
            const u32 scale = ((const u16*)(own + SCALES_AT + index / LINE_SCALES * LINE_BYTES))[index % LINE_SCALES];
            uint2 levels[OCTETS];
#pragma unroll
            for (u32 at = 0; at < OCTETS; at++) {
                const u32 octet = first_octet + at;
                levels[at] = ((const uint2*)(own + LEVELS_AT + (2 * block + octet / 2) * LINE_BYTES))[octet % 2];
            }
            __syncwarp();
            // From 1,024 (0x6400) on, F16 counts in ones. A stored level is 128 too high, so 1,152 (0x6480) is zero.
            const auto pair = [&](u32 word, u32 bytes) {
                return multiply_f16x2(subtract_f16x2(__byte_perm(word, 0x64, bytes), 0x64806480), scale * 0x10001);
            };
#pragma unroll
            for (u32 at = 0; at < OCTETS; at++) {
                const uint2 eight = levels[at];
                *(uint4*)(own + (4 * block + first_octet + at) * LINE_BYTES) = make_uint4(
                    pair(eight.x, 0x4140), pair(eight.x, 0x4342), pair(eight.y, 0x4140), pair(eight.y, 0x4342));
            }
        }
        fence_before_copies(), __syncthreads();
    }
};
