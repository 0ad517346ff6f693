// Packed weights (`layout.rs`), and how they become the operands of `mma`. BITS is 16 for BF16, or 8 or 4 for levels.
//
// A level is exact in BF16, but its product with a scale is not. So the tensor cores multiply the bare levels, and the
// scale is applied to the f32 sum of their block.
#pragma once
#include "step.cuh"

constexpr int GROUP = 32;

struct Weights {
    const uint4* values;
    const uint2* scales;  // Only for levels.
};

__device__ inline u32 whole_groups(u32 count) { return (count + GROUP - 1) / GROUP; }

// One lane's share of a slab, as it lies in memory.
template <int BITS>
struct Packed {
    uint4 vectors[BITS / 4];
    uint2 scales;

    __device__ void load(Weights weights, u32 slab, u32 lane) {
#pragma unroll
        for (int part = 0; part < BITS / 4; part++) {
            vectors[part] = load_once(weights.values + ((u64)slab * (BITS / 4) + part) * WARP + lane);
        }
        if constexpr (BITS < 16) scales = load_once(weights.scales + (u64)slab * 8 + lane / 4);
    }

    // One of its 16 pairs of weights or levels, in BF16.
    //
    // From 128 (0x4300) to 256, BF16 counts in ones. So seven bits that are put into its fraction are converted
    // already, and a subtraction, which is exact, takes the 128 away.
    __device__ u32 pair(int index) const {
        constexpr int PAIRS_IN_WORD = 16 / BITS;
        const int word = index / PAIRS_IN_WORD;
        const uint4 vector = vectors[word / 4];
        const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
        const u32 bits = words[word % 4] >> index % PAIRS_IN_WORD * BITS;
        if constexpr (BITS == 8) {
            // The sign bit is worth -128. It lands in the exponent, where it turns -128 (0xc300) into -256.
            return add_bf16x2(mask_and_flip(bits, 0x007f007f, 0x43004300), mask_and_flip(bits, 0x00800080, 0xc300c300));
        } else if constexpr (BITS == 4) {
            // To flip the sign bit adds 8, so this is 136 (0x4308) too much.
            return add_bf16x2(mask_and_flip(bits, 0x000f000f, 0x43084308), 0xc308c308);
        } else {
            return bits;
        }
    }
};

// The same, unpacked once for any number of tiles.
template <int BITS>
struct Operands {
    uint4 fragments[4];
    float scales[4];  // For lane 4g + t, those of weight rows g, g + 8, g + 16 and g + 24.

    __device__ explicit Operands(const Packed<BITS>& packed) {
#pragma unroll
        for (int part = 0; part < 4; part++) {
            fragments[part] = make_uint4(packed.pair(4 * part), packed.pair(4 * part + 1), packed.pair(4 * part + 2),
                                         packed.pair(4 * part + 3));
            if constexpr (BITS < 16) {
                scales[part] = from_f16((part < 2 ? packed.scales.x : packed.scales.y) >> part % 2 * 16);
            }
        }
    }

    // Adds the slab's product with a tile of activations to the sums of its two panels of 16 weight rows.
    __device__ void multiply(float (&sums)[2][4], uint4 input) const {
#pragma unroll
        for (int panel = 0; panel < 2; panel++) {
            float unscaled[4] = {};
            float (&target)[4] = BITS < 16 ? unscaled : sums[panel];
            mma_bf16(target, fragments[2 * panel], input.x, input.y);
            mma_bf16(target, fragments[2 * panel + 1], input.z, input.w);
            if constexpr (BITS < 16) {
#pragma unroll
                for (int index = 0; index < 4; index++) {
                    sums[panel][index] = fmaf(unscaled[index], scales[2 * panel + index / 2], sums[panel][index]);
                }
            }
        }
    }
};

// A single weight, exactly.
__device__ inline float weight_at(Weights weights, u32 bits, u32 depth, u32 row, u32 column) {
    const u64 slab = (u64)(row / GROUP) * whole_groups(depth) + column / GROUP;
    const u32 lane = row % 8 * 4 + column / 8 % 4;
    const u32 pair = row / 16 % 2 * 8 + column / 2 % 4 * 2 + row / 8 % 2, word = pair * bits / 16;
    const u16* vector = (const u16*)(weights.values + (slab * (bits / 4) + word / 4) * WARP + lane);
    const u32 at_top = (u32)vector[word % 4 * 2 + column % 2] >> pair * bits % 16 << (32 - bits);
    if (bits == 16) return __uint_as_float(at_top);
    const u16* scales = (const u16*)(weights.scales + slab * 8 + row % 8);
    return from_f16(scales[row / 8 % 4]) * ((int)at_top >> (32 - bits));
}
