// The normalizations that are not fused into a product. Each block is one warp, and works in place.
#pragma once
#include "step.cuh"

struct NormHeadsArgs {
    const Step* step;
    float* qkv;
    const float *query_scale, *key_scale;
    u32 heads, head_dim, stride;
    float epsilon;
};

struct LayerNormArgs {
    const Step* step;
    float* values;
    u16* narrow;  // A copy in BF16, for the next product.
    const float *scale, *shift;
    u32 width, stride;
    float epsilon;
};

// One over the root of the mean square around `centre`.
__device__ inline float inverse_spread(const float* values, u32 count, float centre, float epsilon) {
    float squares = 0.0f;
    for (u32 index = threadIdx.x; index < count; index += WARP) {
        squares += (values[index] - centre) * (values[index] - centre);
    }
    return rsqrtf(warp_sum(squares) / count + epsilon);
}

// One block for each row, and each head of queries or keys.
KERNEL(norm_heads, NormHeadsArgs, WARP, 2) {
    if (blockIdx.x >= args.step->rows[0]) return;
    float* head = args.qkv + (u64)blockIdx.x * args.stride + blockIdx.y * args.head_dim;
    const float* scale = blockIdx.y < args.heads ? args.query_scale : args.key_scale;
    const float factor = inverse_spread(head, args.head_dim, 0.0f, args.epsilon);
    for (u32 index = threadIdx.x; index < args.head_dim; index += WARP) head[index] *= factor * scale[index];
}

// One block for each row.
KERNEL(layer_norm, LayerNormArgs, WARP, 2) {
    if (blockIdx.x >= args.step->rows[0]) return;
    const u64 start = (u64)blockIdx.x * args.stride;
    float *row = args.values + start, sum = 0.0f;
    for (u32 index = threadIdx.x; index < args.width; index += WARP) sum += row[index];
    const float centre = warp_sum(sum) / args.width, factor = inverse_spread(row, args.width, centre, args.epsilon);
    for (u32 index = threadIdx.x; index < args.width; index += WARP) {
        row[index] = (row[index] - centre) * factor * args.scale[index] + args.shift[index];
        args.narrow[start + index] = to_bf16(row[index]);
    }
}
