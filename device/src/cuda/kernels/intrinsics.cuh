// All that the kernels take from PTX. The software driver defines the same names in plain C++.
#pragma once

// A kernel takes one struct, which `launch.rs` mirrors. Its registers must leave room for `blocks` on a multiprocessor.
#define KERNEL(name, Args, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Args args)

// mma.m16n8k16, with f32 sums. For lane 4g + t: `a` holds rows g, g + 8, g, g + 8 at depths 2t, 2t, 2t + 8, 2t + 8;
// `b0` and `b1` hold column g at depths 2t and 2t + 8; `sums` holds rows g, g, g + 8, g + 8 at columns 2t, 2t + 1.
#define DEFINE_MMA(name, type)                                                         \
    __device__ inline void name(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) { \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                     ".f32 "                                                           \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));      \
    }
DEFINE_MMA(mma_bf16, "bf16")
DEFINE_MMA(mma_f16, "f16")

__device__ inline unsigned short to_bf16(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline unsigned short to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline float from_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// As a * 1 + b, since `add` takes BF16 only from sm_90 on.
__device__ inline unsigned add_bf16x2(unsigned a, unsigned b) {
    unsigned sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80), "r"(b));
    return sum;
}

// (bits & mask) ^ flip, in one instruction. Its table is the same function of 0xf0, 0xcc and 0xaa.
__device__ inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flip) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flip), "n"((0xf0 & 0xcc) ^ 0xaa));
    return result;
}

// For weights, which are read once a step and would push the activations out of L1.
__device__ inline uint4 load_once(const uint4* address) {
    uint4 value;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
        : "l"(__cvta_generic_to_global(address)));
    return value;
}

__device__ inline uint2 load_once(const uint2* address) {
    uint2 value;
    asm("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
        : "=r"(value.x), "=r"(value.y)
        : "l"(__cvta_generic_to_global(address)));
    return value;
}
