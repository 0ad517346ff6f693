// All that the kernels take from PTX. The software driver defines the same names in plain C++.
#pragma once

// A kernel takes one struct, which `launch.rs` mirrors. Its registers must leave room for `blocks` on a multiprocessor.
#define KERNEL(name, Args, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Args args)

#define IS_HOPPER (__CUDA_ARCH__ == 900)
#if IS_HOPPER
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define ON_HOPPER(...)
#endif

// mma.m16n8k16, with f32 sums. For lane 4g + t: `a` holds rows g, g + 8, g, g + 8 at depths 2t, 2t, 2t + 8, 2t + 8;
// `b0` and `b1` hold column g at depths 2t and 2t + 8; `sums` holds rows g, g, g + 8, g + 8 at columns 2t, 2t + 1.
#define DEFINE_MMA(name, type)                                                         \
    __device__ inline void name(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
            ".f32 "                                                                    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));               \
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

// As a * b - 0. It keeps subnormal inputs.
__device__ inline unsigned multiply_bf16x2(unsigned a, unsigned b) {
    unsigned product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
    return product;
}

__device__ inline unsigned subtract_f16x2(unsigned a, unsigned b) {
    unsigned difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

__device__ inline unsigned multiply_f16x2(unsigned a, unsigned b) {
    unsigned product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

// (bits & mask) ^ flip, in one instruction. Its table is the same function of 0xf0, 0xcc and 0xaa.
__device__ inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flip) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flip), "n"((0xf0 & 0xcc) ^ 0xaa));
    return result;
}

// The second value goes into the upper half.
__device__ inline unsigned to_bf16x2(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

__device__ inline unsigned to_f16x2(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Exactly 1 at zero, and 0 at minus infinity.
__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float reciprocal(float value) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
    return inverse;
}

// On Hopper a kernel starts while the one before it still runs. Until it has waited for that one it may read only the
// weights and the step, and write nothing. Every block must wait, or the next kernel's wait would not cover both.
__device__ inline void wait_for_previous_kernel() { ON_HOPPER("griddepcontrol.wait;" :: : "memory"); }
__device__ inline void let_next_kernel_start() { ON_HOPPER("griddepcontrol.launch_dependents;"); }

// What the launch asked for.
__device__ inline char* shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

__device__ inline unsigned shared_memory_bytes() {
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
}

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r points to row r of matrix m. Lane 4g + t gets columns 2t and 2t + 1
// of each matrix's row g or, transposed, rows 2t and 2t + 1 of its column g.
#define DEFINE_LOAD(name, modifier)                                                                 \
    __device__ inline uint4 name(const char* row) {                                                 \
        uint4 loaded;                                                                               \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)               \
                     : "r"(shared_address(row)));                                                   \
        return loaded;                                                                              \
    }
DEFINE_LOAD(load_matrices, "")
DEFINE_LOAD(load_transposed, ".trans")

// Like `__syncthreads`, but the block's warps may reach it at different places in the code.
__device__ inline void meet() { asm volatile("barrier.sync 1;" ::: "memory"); }

// Bulk copies go another way to shared memory than a thread's own accesses, and no barrier alone orders the two.
__device__ inline void fence_before_copies() { ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }

// An mbarrier. A phase ends when it has had its arrivals, and the bytes that they announced.
__device__ inline void init_barrier(unsigned long long* barrier, unsigned arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
    fence_before_copies();
}

__device__ inline void arrive(unsigned long long* barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
                 : "memory");
}

__device__ inline void wait_for_phase(unsigned long long* barrier, unsigned parity) {
#if IS_HOPPER
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
    for (unsigned is_over = 0; !is_over;) {
        asm volatile("{ .reg .pred p; mbarrier." POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(is_over)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
    }
}

__device__ inline void copy_16_bytes(char* to, const char* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Arrives once all of this thread's `copy_16_bytes` are done.
__device__ inline void arrive_after_copies(unsigned long long* barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ inline void copy_in_bulk(char* to, const char* from, unsigned bytes, unsigned long long* barrier) {
    ON_HOPPER("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                  shared_address(to)),
              "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

__device__ inline void arrive_expecting(unsigned long long* barrier, unsigned bytes) {
    ON_HOPPER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
              "r"(bytes) : "memory");
}

__device__ inline void prefetch_to_l2(const char* from, unsigned bytes) {
    ON_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The compiler must have the value in a register here, and may assume nothing about it afterwards.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#if IS_HOPPER
#include "wgmma.cuh"
#endif
