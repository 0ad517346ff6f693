// Plain C++ in place of CUDA's built-ins and of the arithmetic in `intrinsics.cuh`.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels.h"
#include "threads.h"

using std::max, std::min;

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

static bool IS_HOPPER;

template <typename To, typename From>
static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
static float2 make_float2(float x, float y) { return {x, y}; }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
static float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
static unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
static float rsqrtf(float value) { return 1.0f / sqrtf(value); }
static void sincospif(float turns, float* sine, float* cosine) {
    *sine = sin(turns * M_PI), *cosine = cos(turns * M_PI);
}
static unsigned atomicAdd(unsigned* sum, unsigned more) { return __atomic_fetch_add(sum, more, __ATOMIC_RELAXED); }
static unsigned atomicInc(unsigned* count, unsigned last) {
    return std::exchange(*count, *count >= last ? 0 : *count + 1);
}
static void atomicAdd(unsigned long long* sum, unsigned long long more) { *sum += more; }
static void __threadfence() {}
static void __syncwarp() { threads::exchange("", 0); }
static void __syncthreads() { threads::wait_for(threads::Waits::Block); }

template <typename T>
static T __ldcg(const T* address) {
    return *address;
}

template <typename T>
static T __shfl_sync(unsigned lanes, T value, int lane) {
    if (lanes != 0xffffffff) threads::fail("only whole warps may shuffle");
    memcpy(&value, threads::exchange(&value, sizeof value).words[lane], sizeof value);
    return value;
}

template <typename T>
static T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

static unsigned short to_f16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

static unsigned short to_bf16(float value) {
    const unsigned bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float from_f16(unsigned short bits) { return _cvtsh_ss(bits); }

static unsigned add_bf16x2(unsigned a, unsigned b) {
    const unsigned low = to_bf16(__uint_as_float(a << 16) + __uint_as_float(b << 16));
    const unsigned high = to_bf16(__uint_as_float(a & 0xffff0000) + __uint_as_float(b & 0xffff0000));
    return high << 16 | low;
}

static unsigned multiply_bf16x2(unsigned a, unsigned b) {
    const auto product = [](unsigned a, unsigned b) {
        return to_bf16((double)__uint_as_float(a) * __uint_as_float(b));
    };
    return product(a & 0xffff0000, b & 0xffff0000) << 16 | product(a << 16, b << 16);
}

static __m128 widen_f16x2(unsigned pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
static unsigned narrow_f16x2(__m128 pair) { return _mm_cvtsi128_si32(_mm_cvtps_ph(pair, _MM_FROUND_TO_NEAREST_INT)); }
static unsigned subtract_f16x2(unsigned a, unsigned b) { return narrow_f16x2(widen_f16x2(a) - widen_f16x2(b)); }
static unsigned multiply_f16x2(unsigned a, unsigned b) { return narrow_f16x2(widen_f16x2(a) * widen_f16x2(b)); }

// Each of the four low nibbles of `choices` picks a byte by its three low bits.
static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const auto byte = [&](int at) {
        return (((uint64_t)high << 32 | low) >> (choices >> 4 * at & 7) * 8 & 0xff) << 8 * at;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

static unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flip) { return (bits & mask) ^ flip; }

static unsigned to_bf16x2(float low, float high) { return to_bf16(high) << 16 | to_bf16(low); }
static unsigned to_f16x2(float low, float high) { return to_f16(high) << 16 | to_f16(low); }
static float power_of_two(float exponent) { return exponent < -126.0f ? 0.0f : exp2f(exponent); }
static float reciprocal(float value) { return 1.0f / value; }
static void meet() { __syncthreads(); }
static void fence_before_copies() {}
static void pin(float&) {}

// Here one kernel ends before the next begins, so only the rules for starting early are checked.
static void wait_for_previous_kernel() { threads::fibers[threadIdx.x].is_early = false; }
static void let_next_kernel_start() {}

static char* shared_memory() { return threads::shared; }
static unsigned shared_memory_bytes() { return threads::shared_bytes; }
static unsigned shared_address(const void* pointer) { return (const char*)pointer - threads::shared; }

static void check_shared(const char* start, unsigned bytes) {
    if ((uintptr_t)start % 16 != 0) raise_fault(716);
    if (start < threads::shared || start + bytes > threads::shared + threads::shared_bytes) raise_fault(700);
}

// As in the PTX manual's "Warp-level matrix load instruction: ldmatrix".
template <bool IS_TRANSPOSED>
static uint4 ldmatrix(const char* row) {
    check_shared(row, 16);
    const threads::Exchange& warp = threads::exchange(row, 16);
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto of = [&](unsigned matrix) {
        const auto at = [&](unsigned row) { return warp.words[8 * matrix + row][g / 2] >> g % 2 * 16 & 0xffff; };
        return IS_TRANSPOSED ? at(2 * t + 1) << 16 | at(2 * t) : warp.words[8 * matrix + g][t];
    };
    return {of(0), of(1), of(2), of(3)};
}

static uint4 load_matrices(const char* row) { return ldmatrix<false>(row); }
static uint4 load_transposed(const char* row) { return ldmatrix<true>(row); }

// The fragments lie as in the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type". In vectors,
// because most of the tests' time on this driver is spent here.
template <bool IS_BF16>
static void multiply_fragments(threads::Exchange& warp) {
    alignas(32) float values[32][12], right[16][8];
    for (int at = 0; at < 32 * 12 / 8; at++) {
        const __m128i bits = _mm_loadu_si128((const __m128i*)warp.words + at);
        ((__m256*)values)[at] =
            IS_BF16 ? (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16) : _mm256_cvtph_ps(bits);
    }
    for (int lane = 0; lane < 32; lane++) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) right[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = values[lane][8 + i];
    }
    for (int row = 0; row < 16; row++) {
        __m256 products = {};
#pragma GCC unroll 16
        for (int depth = 0; depth < 16; depth++) {
            const float left = values[row % 8 * 4 + depth % 8 / 2][row / 8 * 2 + depth / 8 * 4 + depth % 2];
            products += left * _mm256_load_ps(right[depth]);
        }
        _mm256_storeu_ps(warp.product[row], products);
    }
}

// The sum rounds unlike a chain of FMAs, as on a GPU: the 16 products are added up first, and their sum with the
// accumulator is cut towards zero.
// A kernel that computed a row in one way here and in another there would show.
template <bool IS_BF16>
static void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    const unsigned mine[6] = {a.x, a.y, a.z, a.w, b0, b1}, lane = threadIdx.x % 32;
    threads::Exchange& warp = threads::exchange(mine, sizeof mine);
    if (!std::exchange(warp.has_product, true)) multiply_fragments<IS_BF16>(warp);
    const float *upper = &warp.product[lane / 4][lane % 4 * 2], *lower = &warp.product[lane / 4 + 8][lane % 4 * 2];
    const __m256d exact =
        _mm256_cvtps_pd(_mm_loadu_ps(sums)) + _mm256_cvtps_pd(__m128{upper[0], upper[1], lower[0], lower[1]});
    _mm_storeu_ps(sums, _mm256_cvtpd_ps((__m256d)((__m256i)exact & _mm256_set1_epi64x(~0ull << 29))));
}

static void mma_bf16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) { mma<true>(sums, a, b0, b1); }
static void mma_f16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) { mma<false>(sums, a, b0, b1); }
