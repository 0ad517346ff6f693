// The kernels that only fetch or move rows.
#pragma once
#include "encoded.cuh"

struct EmbedArgs {
    const Step* step;
    const char* table;
    float* to;
    NormOutput norm;
    u64* checksums;  // To be cleared, unless it is null.
    u32 in_features, kind;
    float factor;
    Encoding encoding;
};

struct PositionArgs {
    const Step* step;
    const char* table;
    const float* bias;  // May be null.
    float* to;
    u32 in_features, kind, first;
    Encoding encoding;
};

// From one form to another, or from all rows to those with an output.
struct CopyArgs {
    const Step* step;
    const void* from;
    void* to;
    u32 stride, is_from_narrow, is_to_narrow, from_phase, to_phase;
};

// Codes in the padding may stand for anything.
template <typename Args>
__device__ inline Octet look_up(const Args& args, u32 row) {
    if (own_column() >= args.in_features) return {};
    const bool is_encoded = args.kind == ENCODED;
    Octet octet = is_encoded ? encoded_octet(args.table, args.encoding, row, own_column()) : Octet{};
    if (!is_encoded) {
#pragma unroll
        for (int index = 0; index < 8; index++) {
            octet.values[index] = weight_at(args.table, args.kind, args.in_features, row, own_column() + index);
        }
    }
    return octet.each(own_column(), args.in_features, [](float value, u32) { return value; });
}

// It reads the packed matrix, which may also be the output head.
KERNEL(embed, EmbedArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[0];
    if (row >= rows) return;
    if (args.checksums && blockIdx.y == 0) {
        for (u32 at = row + threadIdx.x * rows; at < args.step->checksums; at += ROW_THREADS * rows)
            args.checksums[at] = 0;
    }
    const Octet octet = look_up(args, args.step->row(row).token).times(args.factor);
    const StreamWriter writer{args.to, args.norm, rows, own_column(), args.in_features};
    writer.write(own_column() < round_up(args.in_features, SLAB), row, octet);
}

KERNEL(add_position, PositionArgs, ROW_THREADS, 2) {
    wait_for_previous_kernel();
    const u32 row = blockIdx.x;
    if (row >= args.step->rows[0] || own_column() >= args.in_features) return;
    const u32 position = args.first + args.step->row(row).position;
    const auto add = [](float left, float right) { return left + right; };
    const Octet bias = Octet::of_vector(args.bias, own_column(), args.in_features);
    float* to = args.to + (u64)row * round_up(args.in_features, SLAB) + own_column();
    Octet::load(to).with(look_up(args, position).with(bias, add), add).store(to);
}

KERNEL(copy_rows, CopyArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 to = blockIdx.x, column = own_column(), rows = args.step->rows[args.to_phase];
    if (to >= rows || column >= args.stride) return;
    const u32 from = args.from_phase < args.to_phase ? args.step->at<Output>(args.step->outputs_at)[to].row : to;
    const Octet octet =
        args.is_from_narrow
            ? Octet::of_bf16(Narrow(args.from, args.step->rows[args.from_phase]).at<uint4>(from, column))
            : Octet::load((const float*)args.from + (u64)from * args.stride + column);
    if (args.is_to_narrow) {
        Narrow(args.to, rows).at<uint4>(to, column) = octet.to_bf16();
    } else {
        octet.store((float*)args.to + (u64)to * args.stride + column);
    }
}
