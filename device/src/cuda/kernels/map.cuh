// The plain ops on rows that no other kernel takes in. Like a matmul, each may begin an RMS norm that follows it.
#pragma once
#include "activations.cuh"

enum Mapping : u32 { UNCHANGED, NORM, SCALE, MULTIPLY, SOFT_CAP };

struct MapArgs {
    const Step* step;
    const float* from;    // For NORM it is not `to`, since several blocks read each value.
    const float* by;      // A norm's scale, one factor, or rows of factors.
    const float* addend;  // May be null.
    float* to;
    void* narrow;  // A copy in BF16, or null.
    NormOutput norm;
    u32 phase, mapping, width;
    u32 by_width, first_column;
    float constant;  // The epsilon or the cap.
};

// For each piece of the row that this block's columns touch.
__device__ inline void find_norm_factors(const MapArgs& args, const float* row, u32 first_piece, float* factors) {
    const u32 warp = threadIdx.x / WARP, length = args.by_width;
    const auto factor = [&](float squares) { return rsqrtf(fmaf(squares, reciprocal(length), args.constant)); };
    if (length == args.width) {
        __shared__ float of_warp[ROW_THREADS / WARP];
        float squares = 0.0f;
#pragma unroll 4
        for (u32 column = 8 * threadIdx.x; column < length; column += 8 * ROW_THREADS) {
            const Octet octet = Octet::load(row + column);
#pragma unroll
            for (const float value : octet.values) squares = fmaf(value, value, squares);
        }
        squares = warp_sum(squares);
        if (threadIdx.x % WARP == 0) of_warp[warp] = squares;
        __syncthreads();
        if (threadIdx.x == 0) factors[0] = factor((of_warp[0] + of_warp[1]) + (of_warp[2] + of_warp[3]));
    } else {
        const u32 end = min(args.width, 8 * ROW_THREADS * (blockIdx.y + 1));
        for (u32 piece = first_piece + warp; piece * length < end; piece += ROW_THREADS / WARP) {
            const float* values = row + piece * length;
            float squares = 0.0f;
            for (u32 at = threadIdx.x % WARP; at < length; at += WARP) squares = fmaf(values[at], values[at], squares);
            squares = warp_sum(squares);
            if (threadIdx.x % WARP == 0) factors[piece - first_piece] = factor(squares);
        }
    }
    __syncthreads();
}

KERNEL(map_rows, MapArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[args.phase], column = own_column();
    if (row >= rows) return;
    const u32 stride = round_up(args.width, SLAB);
    const bool is_live = column < stride;
    const float* from = args.from + (u64)row * stride;
    Octet octet = is_live ? Octet::load(from + column) : Octet{};
    const Octet addend = is_live && args.addend ? Octet::load(args.addend + (u64)row * stride + column) : Octet{};
    if (args.mapping == NORM) {
        __shared__ float factors[8 * ROW_THREADS];
        const u32 first_piece = 8 * ROW_THREADS * blockIdx.y / args.by_width;
        find_norm_factors(args, from, first_piece, factors);
        octet = octet.each(column, args.width, [&](float value, u32 column) {
            return value * factors[column / args.by_width - first_piece] * args.by[column % args.by_width];
        });
    } else if (args.mapping == SCALE) {
        octet = octet.times(args.by[0]);
    } else if (args.mapping == MULTIPLY) {
        const float* by = args.by + (u64)row * round_up(args.by_width, SLAB);
        octet = octet.each(column, args.width, [&](float value, u32 column) {
            return value * by[args.by_width == 1 ? 0 : args.first_column + column];
        });
    } else if (args.mapping == SOFT_CAP) {
        // The sampler must still see a logit that is not finite.
        octet = octet.each(column, args.width,
                           [&](float value, u32) { return soft_capped(value, args.constant) + 0.0f * value; });
    }
    octet = octet.with(addend, [](float value, float addend) { return value + addend; });
    StreamWriter{args.to, args.norm, rows, column, args.width}.write(is_live, row, octet);
    if (is_live && args.narrow) Narrow(args.narrow, rows).at<uint4>(row, column) = octet.to_bf16();
}
