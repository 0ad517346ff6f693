// The kernels that only fetch or move rows.
#pragma once
#include "weights.cuh"

constexpr int ROW_THREADS = 128;

struct EmbedArgs {
    const Step* step;
    const char* table;
    float* to;
    NormOutput norm;
    u64* checksums;  // One for each row, to be cleared for `store_kv`.
    u32 in_features, bits;
};

struct PositionArgs {
    const Step* step;
    const char* table;
    const float* bias;  // May be null.
    float* to;
    u32 in_features, bits, first;
};

struct KeepArgs {
    const Step* step;
    const void* from;
    void* to;
    u32 stride, is_narrow;
};

// Each of these has one block for each row and 1,024 columns, and one thread for each octet.
__device__ inline u32 own_column() { return 8 * (blockIdx.y * ROW_THREADS + threadIdx.x); }

__device__ inline Octet look_up(const char* table, u32 bits, u32 in_features, u32 row) {
    Octet octet = {};
    if (own_column() < in_features) {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            octet.values[index] = weight_at(table, bits, in_features, row, own_column() + index);
        }
    }
    return octet;
}

// It reads the packed matrix, which may also be the output head.
KERNEL(embed, EmbedArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[0];
    if (row >= rows) return;
    if (own_column() == 0) args.checksums[row] = 0;
    const Octet octet =
        look_up(args.table, args.bits, args.in_features, args.step->at<Row>(args.step->rows_at)[row].token);
    const StreamWriter writer{args.to, args.norm, rows, own_column(), args.in_features};
    writer.write(own_column() < round_up(args.in_features, SLAB), row, octet);
}

KERNEL(add_position, PositionArgs, ROW_THREADS, 2) {
    wait_for_previous_kernel();
    const u32 row = blockIdx.x;
    if (row >= args.step->rows[0] || own_column() >= args.in_features) return;
    const u32 position = args.first + args.step->at<Row>(args.step->rows_at)[row].position;
    const auto add = [](float left, float right) { return left + right; };
    const Octet bias = Octet::of_vector(args.bias, own_column(), args.in_features);
    float* to = args.to + (u64)row * round_up(args.in_features, SLAB) + own_column();
    Octet::load(to).with(look_up(args.table, args.bits, args.in_features, position).with(bias, add), add).store(to);
}

// Its rows are the outputs.
KERNEL(keep, KeepArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 to = blockIdx.x, column = own_column();
    if (to >= args.step->rows[1] || column >= args.stride) return;
    const u32 from = args.step->at<Output>(args.step->outputs_at)[to].row;
    if (args.is_narrow) {
        const uint4 octet = Narrow(args.from, args.step->rows[0]).at<uint4>(from, column);
        Narrow(args.to, args.step->rows[1]).at<uint4>(to, column) = octet;
    } else {
        const Octet octet = Octet::load((const float*)args.from + (u64)from * args.stride + column);
        octet.store((float*)args.to + (u64)to * args.stride + column);
    }
}
