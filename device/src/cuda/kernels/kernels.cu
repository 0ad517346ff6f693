// The whole forward pass. `scripts/compile-kernels` turns this into the code that the binary embeds.
//
// It is compiled without contraction into fused multiply-adds: the compiler could otherwise round one instance of a
// template unlike another, and a token would depend on the size of its batch.

#ifndef KERNEL
#include "intrinsics.cuh"
#endif

#include "attention.cuh"
#include "checksum.cuh"
#include "delta_net.cuh"
#include "embed.cuh"
#include "experts.cuh"
#include "map.cuh"
#include "matmul.cuh"
#include "norm.cuh"
#include "sample.cuh"
#include "store_kv.cuh"
