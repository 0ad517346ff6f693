// Weights in any quantized format, by a description that the host gives (`encoding.rs`).
//
// In each slab a group has its panels' codes, the codes' high bits if they have five or six, its scales, and its small
// integers. So a stage needs nothing from another slab. The factors of a group's rows follow its last slab.
//
// As in `weights.cuh`, the tensor cores multiply bare levels. A minimum is multiplied by the sum of its block's inputs.
#pragma once
#include "weights.cuh"

// From a code to its level. Each one has a loop of its own, and all else is decided at run time.
enum Coding : u32 { LINEAR_4, LINEAR_5, LINEAR_6, LINEAR_8, TABLE, E4M3 };
enum Offset : u32 { NO_OFFSET, MINIMUM, ZERO_POINT };

// Input features in one `mma`. A slab has four such quarters.
constexpr u32 QUARTER = 16;

// One kind of number in a group's slab, by row and then by quarter. Each serves `1 << shift` quarters.
struct Field {
    u32 first_bit, bits, shift;

    __device__ u32 bit_of(u32 quarter) const { return first_bit + (quarter >> shift) * bits; }
};

struct Encoding {
    u32 table[4];  // Sixteen signed bytes.
    u32 coding, offset, has_factor;
    u32 minus_zero;               // Twice in BF16: the opposite of 128 more than the code for zero.
    u32 slab_bytes, group_bytes;  // Of a group in one slab, and in all.
    Field scales;                 // E4M3, F16 or f32. A minimum in F16 follows its scale.
    Field integers;               // A sub-scale, six bits of one and six of a sub-minimum, or a zero point.

    __device__ const float* factors(const char* weights, u32 group) const {
        return (const float*)(weights + (u64)(group + 1) * group_bytes) - GROUP;
    }
};

template <u32 CODING>
struct Coded {
    static constexpr u32 LOW_BITS = CODING == LINEAR_8 || CODING == E4M3 ? 8 : 4;
    static constexpr bool HAS_MINIMUM = CODING == LINEAR_4 || CODING == LINEAR_5 || CODING == LINEAR_8;
    // Whether a scale may serve a single quarter.
    static constexpr bool IS_FINE = CODING == LINEAR_6 || CODING == TABLE;

    uint4 low;
    u32 high;
    float scale, minimum;

    // The place of lane 4g + t in a panel is 32 times the panel more. It has steps 2t and 2t + 1 of every eight of
    // row g.
    __device__ void load_codes(const char* slab, u32 place) {
        if constexpr (LOW_BITS == 8) {
            low = ((const uint4*)slab)[place];
        } else {
            const uint2 both = ((const uint2*)slab)[place];
            low.x = both.x, low.y = both.y;
        }
        const char* highs = slab + GROUP * SLAB / 2;
        if constexpr (CODING == LINEAR_5) high = __byte_perm(((const u16*)highs)[place], 0, 0x4140);
        if constexpr (CODING == LINEAR_6) high = ((const u32*)highs)[place];
    }

    // That place also has the scale and the minimum of the row's quarter t.
    __device__ void load_scale(const Encoding& encoding, const char* slab, u32 place) {
        const u32 scale_bit = encoding.scales.bit_of(place), first_bit = encoding.integers.bit_of(place);
        const u32 word = ((const u32*)slab)[scale_bit / 32] >> scale_bit % 32;
        const unsigned char* bytes = (const unsigned char*)slab;
        const bool has_integer = encoding.integers.bits > 0;
        u32 integer = bytes[first_bit / 8];
        scale = CODING == E4M3 ? __uint_as_float(word) : from_f16(word), minimum = 0.0f;
        if constexpr (CODING == TABLE) {
            if (encoding.scales.bits == 8) scale = __uint_as_float(widen_e4m3(word) << 16);
        }
        if constexpr (IS_FINE) scale *= has_integer ? (signed char)integer : 1;
        if constexpr (HAS_MINIMUM) {
            integer = (integer | bytes[first_bit / 8 + (encoding.integers.bits > 8)] << 8) >> first_bit % 8;
            const bool is_point = encoding.offset == ZERO_POINT;
            const int point = (int)(integer & 0xff) - (CODING == LINEAR_8 ? 128 : 0);
            minimum = is_point ? scale : encoding.offset == MINIMUM ? from_f16(word >> 16) : 0.0f;
            minimum *= is_point ? point : has_integer ? (int)(integer >> 6 & 63) : 1;
            scale *= has_integer && !is_point ? (int)(integer & 63) : 1;
        }
    }

    // With its exponent at the low end of BF16's, it is the value over 2^120 (0x7b80).
    __device__ static u32 widen_e4m3(u32 bits) {
        return multiply_bf16x2(mask_and_flip(bits << 4, 0x07f007f0, bits << 8 & 0x80008000), 0x7b807b80);
    }

    // The levels of one of the slab's eight eights, in BF16.
    __device__ u32 pair(const Encoding& encoding, u32 index) const {
        if constexpr (LOW_BITS == 8) {
            const u32 word = index < 2 ? low.x : index < 4 ? low.y : index < 6 ? low.z : low.w;
            return CODING == E4M3 ? widen_e4m3(word >> index % 2 * 8) : widen_pair<8>(word, index % 2);
        } else if constexpr (CODING == TABLE) {
            // Four codes at once, in each half of the table. Their top bits then choose between the halves.
            const u32 codes = (index < 4 ? low.x : low.y) >> index % 4 / 2 * 16;
            const u32 lower = __byte_perm(encoding.table[0], encoding.table[1], codes & 0x7777);
            const u32 upper = __byte_perm(encoding.table[2], encoding.table[3], codes & 0x7777);
            return widen_pair<8>(__byte_perm(lower, upper, mask_and_flip(codes >> 1, 0x4444, 0x3210)), index % 2);
        } else {
            u32 bits = mask_and_flip((index < 4 ? low.x : low.y) >> index % 4 * 4, 0x000f000f, 0x43004300);
            constexpr u32 HIGH_BITS = CODING == LINEAR_6 ? 2 : 1, MASK = CODING == LINEAR_6 ? 0x00300030 : 0x00100010;
            if constexpr (CODING != LINEAR_4) {
                const u32 at = index * HIGH_BITS;
                bits = mask_and_flip(at < 4 ? high << (4 - at) : high >> (at - 4), MASK, bits);
            }
            return add_bf16x2(bits, encoding.minus_zero);
        }
    }

    // Each lane has worked out one scale of the panel's 32. It needs those of rows 2t and 2t + 1.
    __device__ static float2 of_own_rows(float value, u32 quarter) {
        const u32 first = threadIdx.x % 4 * 8 + quarter;
        return make_float2(__shfl_sync(ALL_LANES, value, first), __shfl_sync(ALL_LANES, value, first + 4));
    }

    // For one of the slab's two blocks of input features.
    template <int FRAGMENTS, int PANELS>
    __device__ static void multiply(float (&sums)[FRAGMENTS][PANELS][4], const uint4 (&inputs)[FRAGMENTS][2],
                                    const Coded (&panels)[PANELS], const Encoding& encoding, int block) {
        const auto add = [&](int panel, const float (&terms)[FRAGMENTS][4], float2 by) {
#pragma unroll
            for (int index = 0; index < 4 * FRAGMENTS; index++) {
                float& sum = sums[index / 4][panel][index % 4];
                sum = fmaf(terms[index / 4][index % 4], index % 2 ? by.y : by.x, sum);
            }
        };
        // By weights of -1 (0xbf80).
        float minus_totals[FRAGMENTS][4] = {};
#pragma unroll
        for (int index = 0; index < 2 * FRAGMENTS * HAS_MINIMUM; index++) {
            mma_bf16(minus_totals[index / 2], inputs[index / 2][index % 2], 0xbf80bf80, 0xbf80bf80);
        }
        constexpr int QUARTERS = IS_FINE ? 1 : 2;
#pragma unroll
        for (int turn = 0; turn < PANELS * 2 / QUARTERS; turn++) {
            const int panel = turn * QUARTERS / 2, first = turn * QUARTERS % 2;
            const Coded& own = panels[panel];
            float unscaled[FRAGMENTS][4] = {};
#pragma unroll
            for (int half = first; half < first + QUARTERS; half++) {
                const u32 low = own.pair(encoding, 4 * block + 2 * half);
                const u32 high = own.pair(encoding, 4 * block + 2 * half + 1);
#pragma unroll
                for (int at = 0; at < FRAGMENTS; at++) mma_bf16(unscaled[at], inputs[at][half], low, high);
            }
            add(panel, unscaled, of_own_rows(own.scale, 2 * block + first));
            if constexpr (HAS_MINIMUM) add(panel, minus_totals, of_own_rows(own.minimum, 2 * block));
        }
    }
};

// Calls `use` with an empty `Coded` of the right type.
template <typename Use>
__device__ inline void with_coding(const Encoding& encoding, Use use) {
    switch (encoding.coding) {
        case LINEAR_4: return use(Coded<LINEAR_4>{});
        case LINEAR_5: return use(Coded<LINEAR_5>{});
        case LINEAR_6: return use(Coded<LINEAR_6>{});
        case LINEAR_8: return use(Coded<LINEAR_8>{});
        case TABLE: return use(Coded<TABLE>{});
        default: return use(Coded<E4M3>{});
    }
}

// Eight weights of a row.
__device__ inline Octet encoded_octet(const char* weights, const Encoding& encoding, u32 row, u32 column) {
    const char* slab = weights + (u64)(row / GROUP) * encoding.group_bytes + column / SLAB * encoding.slab_bytes;
    Octet octet;
    with_coding(encoding, [&](auto coded) {
        coded.load_scale(encoding, slab, row % GROUP * 4 + column % SLAB / QUARTER);
#pragma unroll
        for (u32 t = 0; t < 4; t++) {
            coded.load_codes(slab, row % GROUP * 4 + t);
            const u32 pair = coded.pair(encoding, column % SLAB / 8);
            octet.values[2 * t] = fmaf(__uint_as_float(pair << 16), coded.scale, -coded.minimum);
            octet.values[2 * t + 1] = fmaf(__uint_as_float(pair & 0xffff0000), coded.scale, -coded.minimum);
        }
    });
    return encoding.has_factor ? octet.times(encoding.factors(weights, row / GROUP)[row % GROUP]) : octet;
}
