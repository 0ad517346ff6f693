// Packed weights (`layout.rs`), and how they become operands of `mma`. A KIND of weights is 16 for BF16, 8 or 4
// for levels in two's complement, E2M1, or ENCODED for all other formats (`encoded.cuh`).
//
// A level is exact in BF16, but its product with a scale is not. So the tensor cores multiply the bare levels, and the
// scale is applied to the f32 sum of their block.
#pragma once
#include "activations.cuh"

// Weight rows in one `mma`.
constexpr u32 PANEL = 8;
// Input features that share a scale.
constexpr u32 BLOCK = 32;

// Four-bit floats. Their levels are twice their values.
constexpr u32 E2M1 = 32 + 4;
// Its stages have room for eight bits, and for eight bytes of scales in each row. `encoding.rs` agrees.
constexpr u32 ENCODED = 64 + 8, ENCODED_BYTES_MAX = GROUP * (SLAB + 8);
__device__ constexpr u32 bits_of(u32 kind) { return kind % 32; }

// In one slab.
__device__ constexpr u32 values_bytes(u32 bits) { return PANEL * SLAB * bits / 8; }
__device__ constexpr u32 panel_bytes(u32 bits) {
    return values_bytes(bits) + (bits < 16 ? 2 * PANEL * SLAB / BLOCK : 0);
}
__device__ constexpr u32 group_bytes(u32 bits) { return GROUP / PANEL * panel_bytes(bits); }

// One of the pairs of levels in a word, in BF16.
//
// From 128 (0x4300) to 256, BF16 counts in ones. So seven bits that are put into its fraction are converted already,
// and a subtraction, which is exact, takes the 128 away.
template <int KIND>
__device__ inline u32 widen_pair(u32 word, int pair) {
    const u32 bits = word >> pair * bits_of(KIND);
    if constexpr (KIND == E2M1) {
        // With its exponent at the low end of BF16's, it is the level over 2^127 (0x7f00).
        return multiply_bf16x2(mask_and_flip(bits << 6, 0x01c001c0, bits << 12 & 0x80008000), 0x7f007f00);
    } else if constexpr (KIND == 8) {
        // The sign bit is worth -128. It lands in the exponent, where it turns -128 (0xc300) into -256.
        return add_bf16x2(mask_and_flip(bits, 0x007f007f, 0x43004300), mask_and_flip(bits, 0x00800080, 0xc300c300));
    } else {
        // To flip the sign bit adds 8, so this is 136 (0x4308) too much.
        return add_bf16x2(mask_and_flip(bits, 0x000f000f, 0x43084308), 0xc308c308);
    }
}

// A lane's share of one block of a panel in shared memory.
template <int KIND>
struct Weights {
    static constexpr int BITS = bits_of(KIND);
    uint4 words;
    u32 scales;  // For lane 4g + t, those of weight rows 2t and 2t + 1.

    // Levels and scales are loaded for both blocks of the slab, which the compiler does only once.
    __device__ void load(const char* panel, int block) {
        const u32 lane = threadIdx.x % WARP;
        if constexpr (BITS == 16) {
            words = load_matrices(panel + swizzled(lane % 8, 4 * block + lane / 8));
        } else {
            if constexpr (BITS == 8) {
                const uint4 both = ((const uint4*)panel)[lane];
                words.x = block ? both.z : both.x, words.y = block ? both.w : both.y;
            } else {
                const uint2 both = ((const uint2*)panel)[lane];
                words.x = block ? both.y : both.x;
            }
            const uint2 both = ((const uint2*)(panel + values_bytes(BITS)))[lane % 4];
            scales = block ? both.y : both.x;
        }
    }

    // Steps 2t and 2t + 1 of one of the block's four eights, in BF16.
    __device__ u32 pair(int index) const {
        if constexpr (BITS == 16) {
            return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
        } else {
            return widen_pair<KIND>(index * BITS < 16 ? words.x : words.y, index % (16 / BITS));
        }
    }
};

// What a warp needs for one block of input features: FRAGMENTS of 16 rows, each in two halves, and PANELS.
template <int KIND, int FRAGMENTS, int PANELS>
struct Operands {
    static constexpr int BITS = bits_of(KIND);
    uint4 inputs[FRAGMENTS][2];
    Weights<KIND> weights[PANELS];

    __device__ void multiply(float (&sums)[FRAGMENTS][PANELS][4]) const {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            float unscaled[FRAGMENTS][4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const u32 low = weights[panel].pair(2 * half), high = weights[panel].pair(2 * half + 1);
#pragma unroll
                for (int at = 0; at < FRAGMENTS; at++) {
                    mma_bf16(BITS < 16 ? unscaled[at] : sums[at][panel], inputs[at][half], low, high);
                }
            }
            if constexpr (BITS < 16) {
                const float scales[2] = {from_f16(weights[panel].scales), from_f16(weights[panel].scales >> 16)};
#pragma unroll
                for (int index = 0; index < 4 * FRAGMENTS; index++) {
                    float& sum = sums[index / 4][panel][index % 4];
                    sum = fmaf(unscaled[index / 4][index % 4], scales[index % 2], sum);
                }
            }
        }
    }
};

// A single weight, exactly.
__device__ inline float weight_at(const char* weights, u32 kind, u32 in_features, u32 row, u32 column) {
    const u32 bits = bits_of(kind);
    const u64 slab = (u64)(row / GROUP) * (round_up(in_features, SLAB) / SLAB) + column / SLAB;
    const char* panel = weights + slab * group_bytes(bits) + row % GROUP / PANEL * panel_bytes(bits);
    const u32 g = row % PANEL, pair = column % SLAB / 8;
    if (bits == 16) return __uint_as_float((u32)((const u16*)(panel + swizzled(g, pair)))[column % 8] << 16);
    const u16* words = (const u16*)panel + (4 * g + column / 2 % 4) * bits;
    const u32 at_top = (u32)words[pair * bits / 16 * 2 + column % 2] >> pair * bits % 16 << (32 - bits);
    const u16* scales = (const u16*)(panel + values_bytes(bits));
    const float level =
        kind == E2M1 ? __uint_as_float(widen_pair<E2M1>(at_top >> 28, 0) << 16) : (int)at_top >> (32 - bits);
    return from_f16(scales[g / 2 * 4 + column % SLAB / BLOCK * 2 + g % 2]) * level;
}
