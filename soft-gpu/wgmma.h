// `wgmma.cuh` in plain C++. A product is put off until it is waited for, so that one whose operands change too soon
// shows.
#pragma once
#include <functional>
#include <vector>

#include "intrinsics.h"

#define DEFINE_WGMMA

struct PendingProduct {
    std::function<void()> compute;
    unsigned commits_since;
};

static std::vector<PendingProduct> pending_products[threads::MAX];

// Steps 2t and 2t + 1 of the first or the second eight, as in the PTX manual's "Matrix Descriptor Format". Only the
// 128-byte swizzle is modelled: bits 7 to 9 of an address flip bits 4 to 6.
static unsigned operand(unsigned long long descriptor, unsigned row, unsigned half) {
    if (descriptor >> 62 != 1) threads::fail("only the 128-byte swizzle is modelled");
    const unsigned start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    const unsigned plain = start + row / 8 * stride + row % 8 * 128 + 16 * half;
    const char* octet = threads::shared + (plain ^ (plain >> 3 & 0x70));
    check_shared(octet, 16);
    return ((const unsigned*)octet)[threadIdx.x % 4];
}

template <unsigned PANELS>
static void wgmma(float (&sums)[PANELS][4], unsigned long long a, unsigned long long b) {
    const auto compute = [&sums, a, b] {
        const unsigned g = threadIdx.x % 32 / 4, row = threadIdx.x / 32 % 4 * 16 + g;
        const uint4 left = {operand(a, row, 0), operand(a, row + 8, 0), operand(a, row, 1), operand(a, row + 8, 1)};
        for (unsigned panel = 0; panel < PANELS; panel++) {
            mma_bf16(sums[panel], left, operand(b, 8 * panel + g, 0), operand(b, 8 * panel + g, 1));
        }
    };
    pending_products[threadIdx.x].push_back({compute, 0});
}

// Without a swizzle an operand consists of blocks of 8 x 8 values. By the manual's canonical layouts, the leading
// offset leads to the next block along the depth and the stride to the next along the columns, transposed or not.
template <bool IS_TRANSPOSED, unsigned PANELS>
static void wgmma_f16(float (&sums)[PANELS][4], uint4 a, unsigned long long b) {
    if (b >> 62 != 0) threads::fail("in F16 only operands without a swizzle are modelled");
    const auto compute = [&sums, a, b] {
        const auto bytes = [&](unsigned shift) { return (b >> shift & 0x3fff) << 4; };
        const auto pair = [&](unsigned panel, unsigned half) {
            const char* block = threads::shared + bytes(0) + half * bytes(16) + panel * bytes(32);
            check_shared(block, 128);
            const unsigned g = threadIdx.x % 32 / 4, depth = threadIdx.x % 4 * 2;
            const auto values = (const unsigned short (*)[8])block;
            const auto at = [&](unsigned depth) -> unsigned {
                return IS_TRANSPOSED ? values[depth][g] : values[g][depth];
            };
            return at(depth + 1) << 16 | at(depth);
        };
        for (unsigned panel = 0; panel < PANELS; panel++) mma_f16(sums[panel], a, pair(panel, 0), pair(panel, 1));
    };
    pending_products[threadIdx.x].push_back({compute, 0});
}

static void begin_wgmmas() {}

static void commit_wgmmas() {
    for (PendingProduct& product : pending_products[threadIdx.x]) product.commits_since++;
}

// It rounds as `mma` does, which is what Hopper's tensor cores do.
template <unsigned PENDING>
static void wait_for_wgmmas() {
    std::vector<PendingProduct>& products = pending_products[threadIdx.x];
    for (; !products.empty() && products[0].commits_since > PENDING; products.erase(products.begin())) {
        products[0].compute();
    }
}
