// Hopper's asynchronous matmuls, which four warps compute together from shared memory.
#pragma once

#define SUMS_1(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_4(n) SUMS_1(n), SUMS_1(n + 1), SUMS_1(n + 2), SUMS_1(n + 3)
#define SUMS_8(n) SUMS_4(n), SUMS_4(n + 4)
#define SUMS_12(n) SUMS_8(n), SUMS_4(n + 8)
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 8)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 16)
#define NAMES_4 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_8 NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_12 NAMES_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_16 NAMES_12 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_32                                                                                   \
    NAMES_16                                                                                       \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// Adds 64 rows of `a` times the rows of `b`, over a depth of 16, in BF16. Each warp has 16 of the rows, and holds their
// sums as `mma` does. Both operands are descriptors of shared memory.
#define DEFINE_WGMMA(panels, columns, operands)                                                          \
    __device__ inline void wgmma(float (&sums)[panels][4], unsigned long long a, unsigned long long b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" NAMES_##panels   \
                     "}, " operands ", 1, 1, 1, 0, 0;"                                                   \
                     : SUMS_##panels(0)                                                                  \
                     : "l"(a), "l"(b));                                                                  \
    }
DEFINE_WGMMA(4, 32, "%16, %17")
DEFINE_WGMMA(8, 64, "%32, %33")
DEFINE_WGMMA(16, 128, "%64, %65")
DEFINE_WGMMA(32, 256, "%128, %129")

// The same in F16, with `a` in registers as `mma` takes it. If IS_TRANSPOSED, the rows of `b` run along the depth.
#define DEFINE_WGMMA_F16(panels, columns, a_names, b_name, transposed_name)                          \
    template <bool IS_TRANSPOSED>                                                                    \
    __device__ inline void wgmma_f16(float (&sums)[panels][4], uint4 a, unsigned long long b) {      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##panels \
                     "}, {" a_names "}, " b_name ", 1, 1, 1, " transposed_name ";"                   \
                     : SUMS_##panels(0)                                                              \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)IS_TRANSPOSED));     \
    }
DEFINE_WGMMA_F16(4, 32, "%16, %17, %18, %19", "%20", "%21")
DEFINE_WGMMA_F16(8, 64, "%32, %33, %34, %35", "%36", "%37")
DEFINE_WGMMA_F16(12, 96, "%48, %49, %50, %51", "%52", "%53")
DEFINE_WGMMA_F16(16, 128, "%64, %65, %66, %67", "%68", "%69")

__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// For all but the latest PENDING commits.
template <int PENDING>
__device__ inline void wait_for_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
