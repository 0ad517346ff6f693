// How activations lie in memory. Every width is padded with zeros to whole slabs.
//
// The residual stream and other `f32` values are plain rows. Those in BF16, which matmuls read, lie as shared memory
// wants them, so that a tile's share of a slab is one copy: [slab][row][64 columns], swizzled.
#pragma once
#include "step.cuh"

// Columns of input features.
constexpr u32 SLAB = 64;
constexpr u32 SLAB_ROW_BYTES = 2 * SLAB;
// Weight rows, and the columns that share a sum of squares.
constexpr u32 GROUP = 32;

__device__ inline u32 round_up(u32 count, u32 unit) { return (count + unit - 1) / unit * unit; }

// Where a row's eight columns from `8 * octet` lie in a slab. This is the 128-byte swizzle of `wgmma`, and it puts the
// same octet of eight rows in different banks.
__device__ inline u32 swizzled(u32 row, u32 octet) { return row * SLAB_ROW_BYTES + (octet ^ row % 8) * 16; }

// BF16 activations. A slab has the step's own rows, rounded up to eight.
struct Narrow {
    char* start;
    u32 height;

    __device__ Narrow(const void* start, u32 rows) : start((char*)start), height(round_up(rows, 8)) {}

    template <typename T>
    __device__ T& at(u32 row, u32 column) const {
        return *(T*)(start + (u64)(column / SLAB) * height * SLAB_ROW_BYTES + swizzled(row, column / 8 % 8) +
                     column % 8 * 2);
    }
};

// Eight neighbouring values of a row.
struct Octet {
    float values[8];

    __device__ static Octet load(const float* from) {
        const float4 low = ((const float4*)from)[0], high = ((const float4*)from)[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }

    // From a vector of weights, which may be null, and is padded only to a group.
    __device__ static Octet of_vector(const float* vector, u32 column, u32 width) {
        return vector && column < width ? load(vector + column) : Octet{};
    }

    __device__ static Octet of_bf16(uint4 pairs) {
        const auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
        const auto high = [](u32 pair) { return __uint_as_float(pair & 0xffff0000); };
        return {{low(pairs.x), high(pairs.x), low(pairs.y), high(pairs.y), low(pairs.z), high(pairs.z), low(pairs.w),
                 high(pairs.w)}};
    }

    __device__ static Octet of_unaligned(const float* values, u32 column, u32 width) {
        return Octet{}.each(column, width, [&](float, u32 column) { return values[column]; });
    }

    __device__ void store(float* to) const {
        ((float4*)to)[0] = make_float4(values[0], values[1], values[2], values[3]);
        ((float4*)to)[1] = make_float4(values[4], values[5], values[6], values[7]);
    }

    __device__ uint4 to_bf16() const {
        return make_uint4(to_bf16x2(values[0], values[1]), to_bf16x2(values[2], values[3]),
                          to_bf16x2(values[4], values[5]), to_bf16x2(values[6], values[7]));
    }

    template <typename Combine>
    __device__ Octet with(const Octet& other, Combine combine) const {
        Octet result;
#pragma unroll
        for (int index = 0; index < 8; index++) result.values[index] = combine(values[index], other.values[index]);
        return result;
    }

    __device__ Octet times(float factor) const {
        return with({}, [&](float value, float) { return value * factor; });
    }

    // Changes each value, given its column. The padding from `width` on becomes zero.
    template <typename Change>
    __device__ Octet each(u32 column, u32 width, Change change) const {
        Octet result;
#pragma unroll
        for (int index = 0; index < 8; index++) {
            result.values[index] = column + index < width ? change(values[index], column + index) : 0.0f;
        }
        return result;
    }
};

// Kernels that work along rows have one block for each row and 1,024 columns, and one thread for each octet.
constexpr int ROW_THREADS = 128;
__device__ inline u32 own_column() { return 8 * (blockIdx.y * ROW_THREADS + threadIdx.x); }

// RMS normalization is split across two kernels. The one that writes the residual stream also leaves it multiplied by
// the norm's scale, with partial sums of squares. The next matmul divides its results by the root of their mean.
// All null if no RMS norm follows.
struct NormOutput {
    const float* scale;
    void* scaled;
    float* squares;  // One for each row and group.
};

// Padded with zeros, which nothing overwrites, so that they can be read four at a time.
__device__ inline u32 squares_in_row(u32 width) { return round_up(width, 4 * GROUP) / GROUP; }

// One thread's octet of the residual stream, in any row. The lanes of a quad have one group.
struct StreamWriter {
    float* stream;
    NormOutput norm;
    u32 rows, column, width;
    Octet scale = Octet::of_vector(norm.scale, column, width);

    __device__ float* at(u32 row) const { return stream + (u64)row * round_up(width, SLAB) + column; }

    // Whole warps call it, also with lanes that have nothing to write.
    __device__ void write(bool is_live, u32 row, const Octet& octet) const {
        if (is_live) octet.store(at(row));
        if (!norm.scale) return;
        float squares = 0.0f;
#pragma unroll
        for (const float value : octet.values) squares = fmaf(value, value, squares);
        squares = quad_sum(squares);
        if (!is_live) return;
        const Octet scaled = octet.with(scale, [](float value, float scale) { return value * scale; });
        Narrow(norm.scaled, rows).at<uint4>(row, column) = scaled.to_bf16();
        if (column % GROUP == 0) norm.squares[row * squares_in_row(width) + column / GROUP] = squares;
    }
};

// What a row's products must be multiplied by. A quad of lanes works it out together.
__device__ inline float norm_factor(const float* squares, u32 row, u32 width, float epsilon) {
    const float4* parts = (const float4*)(squares + row * squares_in_row(width));
    float sum = 0.0f;
#pragma unroll 8
    for (u32 index = threadIdx.x % 4; index < squares_in_row(width) / 4; index += 4) {
        const float4 part = parts[index];
        sum += (part.x + part.y) + (part.z + part.w);
    }
    return rsqrtf(fmaf(quad_sum(sum), reciprocal(width), epsilon));
}
