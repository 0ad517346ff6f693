// Checksums of parts of KV pages: each 32-bit word times an odd weight for its place in the page, summed modulo 2^64.
//
// A change to one word always shows. The sum is linear, so the checksums of two runs of positions add up to that of
// both, and no order of the additions can change it.
//
// All that it knows of a page is that it consists of lines of PAGE_TOKENS vectors of 16 bytes, one for each position.
#pragma once
#include "step.cuh"

constexpr int CHECKSUM_THREADS = 256;
constexpr int CHECKSUM_LOADS = 8;
constexpr int CHECKSUM_ROUNDS = 4;
constexpr int CHECKSUM_BLOCK_VECTORS = CHECKSUM_THREADS * CHECKSUM_LOADS * CHECKSUM_ROUNDS;

struct PagePart {
    u32 page;
    unsigned char first, count;  // Positions within the page.
    u16 width_log2;              // Neighbouring threads share a line: the least power of two that covers `count`.
    u32 lines;                   // From the start of the page.
    u32 lines_before;            // In the earlier pages of a slot of recurrent state, or zero.
    u64 sum;                     // Zero beforehand.
};

struct ChecksumArgs {
    PagePart* parts;
    const uint4* kv;
    u32 page_lines;
};

__device__ inline u64 weigh_vector(uint4 words, u32 place) {
    u32 seed = (place + 1) * 0x9e3779b1u;
    seed ^= seed >> 15;
    return (u64)words.x * (seed * 0x85ebca6bu | 1) + (u64)words.y * (seed * 0xc2b2ae35u | 1) +
           (u64)words.z * (seed * 0x27d4eb2fu | 1) + (u64)words.w * (seed * 0x165667b1u | 1);
}

// The grid is [blocks for the widest part, parts].
KERNEL(checksum, ChecksumArgs, CHECKSUM_THREADS, 4) {
    __shared__ u64 warp_sums[CHECKSUM_THREADS / WARP];
    const PagePart* part = args.parts + blockIdx.y;
    const u32 shift = part->width_log2, offset = threadIdx.x & ((1 << shift) - 1), position = part->first + offset;
    const u32 first_line = blockIdx.x * CHECKSUM_BLOCK_VECTORS >> shift, stride = CHECKSUM_THREADS >> shift;
    if (first_line >= part->lines) return;
    const uint4* page = args.kv + (u64)part->page * args.page_lines * PAGE_TOKENS;
    const u32 end = offset < part->count ? min(part->lines, first_line + (CHECKSUM_BLOCK_VECTORS >> shift)) : 0;

    const u32 lines_before = part->lines_before;
    u64 sum = 0;
#pragma unroll 1
    for (u32 line = first_line + (threadIdx.x >> shift); line < end; line += CHECKSUM_LOADS * stride) {
        uint4 words[CHECKSUM_LOADS];
#pragma unroll
        for (int i = 0; i < CHECKSUM_LOADS; i++) {
            const u32 at = line + i * stride;
            words[i] = at < end ? page[at * PAGE_TOKENS + position] : make_uint4(0, 0, 0, 0);
        }
#pragma unroll
        for (int i = 0; i < CHECKSUM_LOADS; i++)
            sum += weigh_vector(words[i], (lines_before + line + i * stride) * PAGE_TOKENS + position);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int warp = 1; warp < CHECKSUM_THREADS / WARP; warp++) sum += warp_sums[warp];
    atomicAdd(&args.parts[blockIdx.y].sum, sum);
}
