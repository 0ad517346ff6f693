// Products of BF16 activations with packed weights, with normalization and the gate fused in.
//
// A block computes one group of 32 weight rows (`layout.rs`). Its eight warps take the depth in interleaved steps of
// 32, and their sums are joined in the order of the warps. Nothing in that depends on the number of rows.
//
// RMS normalization is split across two products. The one that writes the residual stream also leaves it multiplied
// by the norm's scale, with partial sums of squares. The next one divides its results by the root of their mean.
#pragma once
#include "step.cuh"
#include "weights.cuh"

constexpr int PRODUCT_WARPS = 8;
constexpr int PRODUCT_THREADS = PRODUCT_WARPS * WARP;
constexpr int TILE_ROWS = 8;

enum Finish : u32 { STORE, GATE, GELU, ADD };

// Where a writer of the residual stream leaves it for the next product. All null if no RMS norm follows.
struct NormOutput {
    const float* scale;
    u16* scaled;
    float* squares;  // One for each row and group.
};

struct ProductArgs {
    const Step* step;
    Weights weights;
    const float* bias;  // May be null.
    const u16* from;
    const float* from_squares;  // Null unless `from` is to be normalized.
    void* to;                   // BF16 after an activation, or else f32.
    NormOutput norm;            // For ADD.
    u32 phase, finish, outputs, depth, to_stride;
    float epsilon;
};

struct EmbedArgs {
    const Step* step;
    Weights table;
    float* to;
    NormOutput norm;
    u32 depth, bits;
};

struct PositionArgs {
    const Step* step;
    Weights table;
    const float* bias;  // May be null.
    float* to;
    u32 depth, bits, first;
};

struct KeepArgs {
    const Step* step;
    const uint4* from;
    uint4* to;
    u32 row_vectors;
};

// Called by a whole warp, with one column of the group in each lane.
__device__ inline void write_stream(float* to, NormOutput norm, u32 row, u32 column, u32 width, float value) {
    const u64 groups = whole_groups(width), index = row * groups * GROUP + column;
    const bool is_padding = column >= width;
    value = is_padding ? 0.0f : value;
    to[index] = value;
    if (!norm.scale) return;
    norm.scaled[index] = to_bf16(is_padding ? 0.0f : value * norm.scale[column]);
    const float squares = warp_sum(value * value);
    if (column % GROUP == 0) norm.squares[index / GROUP] = squares;
}

// Called by a whole warp, with the sum for one of the group's weight rows in each lane.
__device__ inline void finish_row(const ProductArgs& args, u32 row, u32 group, float value) {
    const u32 lane = threadIdx.x % WARP, parts = whole_groups(args.depth);
    if (args.from_squares) {
        float squares = 0.0f;
        for (u32 part = lane; part < parts; part += WARP) squares += args.from_squares[row * parts + part];
        value *= rsqrtf(warp_sum(squares) / args.depth + args.epsilon);
    }
    if (args.bias) value += args.bias[group * GROUP + lane];
    const u64 start = (u64)row * args.to_stride;
    if (args.finish == GATE) {
        const float up = __shfl_xor_sync(ALL_LANES, value, GROUP / 2);
        const u32 column = group * (GROUP / 2) + lane;
        if (lane < GROUP / 2) ((u16*)args.to)[start + column] = to_bf16(value * up / (1.0f + expf(-value)));
    } else if (args.finish == GELU) {
        ((u16*)args.to)[start + group * GROUP + lane] = to_bf16(0.5f * value * (1.0f + erff(value * 0.70710678f)));
    } else if (args.finish == ADD) {
        float* stream = (float*)args.to;
        const u32 column = group * GROUP + lane;
        write_stream(stream, args.norm, row, column, args.outputs, stream[start + column] + value);
    } else {
        ((float*)args.to)[start + group * GROUP + lane] = value;
    }
}

// A block takes TILES tiles of eight rows. STEPS is how many steps' weights a warp has in flight.
template <int BITS, int TILES, int STEPS>
__device__ inline void product(const ProductArgs& args) {
    const u32 rows = args.step->rows[args.phase], first_row = blockIdx.x * TILES * TILE_ROWS, group = blockIdx.y;
    if (first_row >= rows) return;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, steps = whole_groups(args.depth);
    // Rows beyond the last one reach only their own unused sums. They hold leftovers or, if not even one tile is full,
    // repeat the last one: eight rows of activations are as many bytes as a block's weights in four bits.
    const uint4* inputs = (const uint4*)args.from + (u64)min(first_row + lane / 4, rows - 1) * steps * 4 + lane % 4;

    Packed<BITS> packed[STEPS];
    const auto fetch = [&](u32 first_step) {
#pragma unroll
        for (int ahead = 0; ahead < STEPS; ahead++) {
            packed[ahead].load(args.weights, group * steps + min(first_step + ahead * PRODUCT_WARPS, steps - 1), lane);
        }
    };

    // A round's weights are fetched at the end of the round before. Next to their use, the compiler would put off some
    // of the loads to save registers, and the warp would wait for memory twice.
    float sums[TILES][2][4] = {};
    fetch(warp);
#pragma unroll 1
    for (u32 first_step = warp; first_step < steps;) {
#pragma unroll
        for (int ahead = 0; ahead < STEPS; ahead++) {
            const u32 step = first_step + ahead * PRODUCT_WARPS;
            const Operands<BITS> operands(packed[ahead]);
            const uint4* input = inputs + step * 4;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                // Zeros past the end. With a branch here, each step would wait for its own activations in turn.
                operands.multiply(sums[tile], step < steps ? *input : make_uint4(0, 0, 0, 0));
                input += TILE_ROWS * steps * 4;
            }
        }
        first_step += STEPS * PRODUCT_WARPS;
        if (first_step < steps) fetch(first_step);
    }

    // Two buffers in turn need one barrier for each tile. Rows of 36 put a warp's writes in 32 different banks.
    __shared__ float partial[2][PRODUCT_WARPS][TILE_ROWS][GROUP + 4];
    static_assert(PRODUCT_WARPS == TILE_ROWS, "each warp finishes one row of a tile");
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            partial[tile % 2][warp][lane % 4 * 2 + index % 2][index / 2 * 8 + lane / 4] =
                sums[tile][index / 4][index % 4];
        }
        __syncthreads();
        float value = 0.0f;
        for (int source = 0; source < PRODUCT_WARPS; source++) value += partial[tile % 2][source][warp][lane];
        const u32 row = first_row + tile * TILE_ROWS + warp;
        if (row < rows) finish_row(args, row, group, value);
    }
}

KERNEL(product_bf16_8, ProductArgs, PRODUCT_THREADS, 2) { product<16, 1, 4>(args); }
KERNEL(product_bf16_16, ProductArgs, PRODUCT_THREADS, 2) { product<16, 2, 4>(args); }
KERNEL(product_bf16_32, ProductArgs, PRODUCT_THREADS, 2) { product<16, 4, 2>(args); }
KERNEL(product_bf16_64, ProductArgs, PRODUCT_THREADS, 2) { product<16, 8, 1>(args); }
KERNEL(product_q8_8, ProductArgs, PRODUCT_THREADS, 2) { product<8, 1, 4>(args); }
KERNEL(product_q8_16, ProductArgs, PRODUCT_THREADS, 2) { product<8, 2, 3>(args); }
KERNEL(product_q8_32, ProductArgs, PRODUCT_THREADS, 2) { product<8, 4, 2>(args); }
KERNEL(product_q8_64, ProductArgs, PRODUCT_THREADS, 2) { product<8, 8, 1>(args); }
KERNEL(product_q4_8, ProductArgs, PRODUCT_THREADS, 2) { product<4, 1, 8>(args); }
KERNEL(product_q4_16, ProductArgs, PRODUCT_THREADS, 2) { product<4, 2, 4>(args); }
KERNEL(product_q4_32, ProductArgs, PRODUCT_THREADS, 2) { product<4, 4, 2>(args); }
KERNEL(product_q4_64, ProductArgs, PRODUCT_THREADS, 2) { product<4, 8, 1>(args); }

// One block for each row, and one warp for each group of its columns. It reads the packed matrix, which may also be
// the output head.
KERNEL(embed, EmbedArgs, PRODUCT_THREADS, 2) {
    const u32 row = blockIdx.x, column = blockIdx.y * PRODUCT_THREADS + threadIdx.x, steps = whole_groups(args.depth);
    if (row >= args.step->rows[0] || column >= steps * GROUP) return;
    const u32 token = args.step->at<Row>(args.step->rows_at)[row].token;
    const float value = weight_at(args.table, args.bits, args.depth, token, column);
    write_stream(args.to, args.norm, row, column, args.depth, value);
}

// The same grid.
KERNEL(add_position, PositionArgs, PRODUCT_THREADS, 2) {
    const u32 row = blockIdx.x, column = blockIdx.y * PRODUCT_THREADS + threadIdx.x;
    if (row >= args.step->rows[0] || column >= args.depth) return;
    const u32 position = args.first + args.step->at<Row>(args.step->rows_at)[row].position;
    const float value = weight_at(args.table, args.bits, args.depth, position, column);
    args.to[(u64)row * whole_groups(args.depth) * GROUP + column] += value + (args.bias ? args.bias[column] : 0.0f);
}

// One block for each output.
KERNEL(keep, KeepArgs, PRODUCT_THREADS, 2) {
    if (blockIdx.x >= args.step->rows[1]) return;
    const u64 from = args.step->at<Output>(args.step->outputs_at)[blockIdx.x].row, to = blockIdx.x;
    for (u32 index = threadIdx.x; index < args.row_vectors; index += PRODUCT_THREADS) {
        args.to[to * args.row_vectors + index] = args.from[from * args.row_vectors + index];
    }
}
