// What becomes of a matmul's sums: the norm's factor, the bias, and then an activation or the residual stream.
#pragma once
#include "encoded.cuh"

// PLAIN_GATE is the usual SwiGLU: to BF16, and with no bias or factor.
enum Finish : u32 { STORE, PLAIN_GATE, GATE, GELU, SWISH, SIGMOID, ADD };

// SiLU, GELU by tanh and their kin are all `x / (1 + 2^(x (linear + cubic x^2)))`, which needs no branch.
struct Swish {
    float linear, cubic;
    float limit, up_shift;  // For a gate.

    __device__ float share(float x) const { return reciprocal(1.0f + power_of_two(x * fmaf(cubic * x, x, linear))); }

    __device__ float gated(float gate, float up) const {
        gate = fminf(gate, limit);
        return gate * (fminf(fmaxf(up, -limit), limit) + up_shift) * share(gate);
    }
};

// The rows of one block. They are all one expert's, if there are experts.
struct alignas(16) Share {
    u32 expert, first_row, rows, all_rows;
};

struct MatmulArgs {
    const Step* step;
    const char* weights;
    const float* bias;  // May be null.
    const void* from;
    const float* from_squares;  // Null unless `from` is to be normalized.
    void* to;
    NormOutput norm;      // For ADD.
    const Share* shares;  // For experts, one for each block along the rows. Otherwise null.
    Swish swish;
    u32 phase, finish, is_narrow, outputs, groups, in_features;
    float epsilon, factor;
    u32 ahead_bytes;
    u32 to_stride;      // Of rows in f32, where it may fill only a part.
    Encoding encoding;  // For ENCODED weights.
};

// A block's sums in shared memory. Eight more floats in a row put a warp's writes in different banks.
template <int OUTPUTS>
using SumsRow = float[OUTPUTS + 8];

// By Abramowitz and Stegun's formula 7.1.26 for erf, whose error is far below that of BF16.
__device__ inline float gelu(float value) {
    const float x = fabsf(value) * 0.70710678f, t = reciprocal(fmaf(0.3275911f, x, 1.0f));
    const float series =
        t * fmaf(t, fmaf(t, fmaf(t, fmaf(t, 1.061405429f, -1.453152027f), 1.421413741f), -0.284496736f), 0.254829592f);
    const float tail = 0.5f * series * power_of_two(-LOG2_E * x * x);
    return value * (value < 0.0f ? tail : 1.0f - tail);
}

// Each thread keeps to one octet of columns.
template <int ROWS, int OUTPUTS, int THREADS>
__device__ inline void finish(const MatmulArgs& args, const SumsRow<OUTPUTS>* sums, const float* factors,
                              const Share& share) {
    const u32 first_row = share.first_row, rows = share.rows, all_rows = share.all_rows;
    const u32 stride = round_up(args.outputs, SLAB);
    const auto biases = [&](u32 count) {
        return args.bias ? args.bias + share.expert * round_up(count, GROUP) : nullptr;
    };
    const auto store = [&](u32 row, u32 column, const Octet& octet) {
        const Octet scaled = octet.times(args.factor);
        if (args.is_narrow) {
            Narrow(args.to, all_rows).at<uint4>(first_row + row, column) = scaled.to_bf16();
        } else {
            scaled.store((float*)args.to + (u64)(first_row + row) * args.to_stride + column);
        }
    };
    const auto biased = [&](u32 row, u32 first, const Octet& bias) {
        const float factor = factors[row];
        return Octet::load(&sums[row][first]).with(bias, [&](float sum, float bias) {
            return fmaf(sum, factor, bias);
        });
    };
    if (args.finish == PLAIN_GATE || args.finish == GATE) {
        // A group has 16 gate rows, and then their up rows.
        constexpr u32 OCTETS = OUTPUTS / 16;
        const u32 octet = threadIdx.x % OCTETS, column = blockIdx.y * OUTPUTS / 2 + 8 * octet;
        const u32 gates = octet / 2 * GROUP + octet % 2 * 8;
        if (args.finish == PLAIN_GATE) {
#pragma unroll 1
            for (u32 row = threadIdx.x / OCTETS; row < rows && column < stride; row += THREADS / OCTETS) {
                const auto load = [&](u32 first) { return Octet::load(&sums[row][first]).times(factors[row]); };
                const auto activate = [](float gate, float up) { return gate * up * sigmoid(gate); };
                Narrow(args.to, all_rows).at<uint4>(first_row + row, column) =
                    load(gates).with(load(gates + GROUP / 2), activate).to_bf16();
            }
            return;
        }
        Octet gate_bias = {}, up_bias = {};
        if (const float* bias = biases(2 * args.outputs)) {
            gate_bias = Octet::of_unaligned(bias, column, args.outputs);
            up_bias = Octet::of_unaligned(bias + args.outputs, column, args.outputs);
        }
#pragma unroll 1
        for (u32 row = threadIdx.x / OCTETS; row < rows && column < stride; row += THREADS / OCTETS) {
            const auto activate = [&](float gate, float up) { return args.swish.gated(gate, up); };
            store(row, column, biased(row, gates, gate_bias).with(biased(row, gates + GROUP / 2, up_bias), activate));
        }
        return;
    }

    constexpr u32 OCTETS = OUTPUTS / 8, ROWS_AT_ONCE = THREADS / OCTETS;
    const u32 octet = threadIdx.x % OCTETS, column = blockIdx.y * OUTPUTS + 8 * octet;
    const Octet bias = Octet::of_vector(biases(args.outputs), column, args.outputs);
    if (args.finish != ADD) {
#pragma unroll 1
        for (u32 row = threadIdx.x / OCTETS; row < rows && column < stride; row += ROWS_AT_ONCE) {
            Octet result = biased(row, 8 * octet, bias);
            if (args.finish == GELU) {
                result = result.each(column, args.outputs, [](float value, u32) { return gelu(value); });
            } else if (args.finish != STORE) {
                result = result.each(column, args.outputs, [&](float value, u32) {
                    return (args.finish == SWISH ? value : 1.0f) * args.swish.share(value);
                });
            }
            store(row, column, result);
        }
        return;
    }

    // Several rows' loads go out together, since the compiler may not move one past a store.
    constexpr u32 BATCH = ROWS >= 4 * ROWS_AT_ONCE ? 4 : 1;
    const StreamWriter writer{(float*)args.to, args.norm, all_rows, column, args.outputs};
#pragma unroll 1
    for (u32 first = 0; first < rows; first += BATCH * ROWS_AT_ONCE) {
        Octet totals[BATCH] = {};
        const auto row_of = [&](u32 index) { return first + index * ROWS_AT_ONCE + threadIdx.x / OCTETS; };
        const auto is_live = [&](u32 index) { return row_of(index) < rows && column < stride; };
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
            if (is_live(index)) totals[index] = Octet::load(writer.at(first_row + row_of(index)));
        }
#pragma unroll
        for (u32 index = 0; index < BATCH; index++) {
            const auto add = [&](float before, float more) { return fmaf(more, args.factor, before); };
            if (is_live(index)) totals[index] = totals[index].with(biased(row_of(index), 8 * octet, bias), add);
            writer.write(is_live(index), first_row + row_of(index), totals[index]);
        }
    }
}
