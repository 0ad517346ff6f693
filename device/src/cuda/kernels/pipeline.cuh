// A ring of stages in shared memory, which asynchronous copies fill while the block computes.
//
// Hopper's copy engine takes a whole piece from one thread. Elsewhere all threads copy 16 bytes at a time.
#pragma once
#include "step.cuh"

constexpr u32 STAGES_MAX = 32;
// The barriers are at its start, and the rest is the kernel's own. Its size keeps the stages aligned for `wgmma`.
constexpr u32 HEADER_BYTES = 1024;
constexpr u32 BARRIERS_BYTES = 2 * STAGES_MAX * sizeof(u64);

// It has as many stages as fit the launch's shared memory, after the header and RESERVED_BYTES. The copies are made by
// the last COPY_THREADS threads: the whole block, or a warp that does nothing else.
template <int COPY_THREADS, u32 STAGE_BYTES, u32 RESERVED_BYTES = 0>
struct Pipeline {
    // A place in the ring, and which of a barrier's two phases belongs to this time round.
    struct Cursor {
        u32 stage = 0, parity = 0;
    };

    const u32 stages = min((shared_memory_bytes() - HEADER_BYTES - RESERVED_BYTES) / STAGE_BYTES, STAGES_MAX);
    Cursor filling, reading, releasing;

    __device__ explicit Pipeline(u32 reading_warps) {
        if (threadIdx.x < stages) {
            init_barrier(full(threadIdx.x), IS_HOPPER ? 1 : COPY_THREADS);
            init_barrier(free(threadIdx.x), reading_warps);
        }
        __syncthreads();
    }

    __device__ static u64* full(u32 stage) { return (u64*)shared_memory() + stage; }
    __device__ static u64* free(u32 stage) { return full(STAGES_MAX + stage); }
    __device__ static char* reserved() { return shared_memory() + HEADER_BYTES; }
    __device__ static char* memory(u32 stage) { return reserved() + RESERVED_BYTES + stage * STAGE_BYTES; }

    __device__ u32 advance(Cursor& cursor) const {
        const u32 stage = cursor.stage;
        if (++cursor.stage == stages) cursor = {0, cursor.parity ^ 1};
        return stage;
    }

    // Whether this one of the COPY_THREADS has a part in `copy`.
    __device__ static bool copies() { return !IS_HOPPER || threadIdx.x % COPY_THREADS == 0; }

    __device__ static void copy(u32 stage, u32 offset, const char* from, u32 bytes) {
        char* to = memory(stage) + offset;
        if (IS_HOPPER) {
            copy_in_bulk(to, from, bytes, full(stage));
        } else {
            const u32 own = threadIdx.x % COPY_THREADS * 16;
            to += own, from += own;
#pragma unroll 2
            for (u32 at = 0; at < bytes; at += 16 * COPY_THREADS) {
                if (bytes % (16 * COPY_THREADS) == 0 || at + own < bytes) copy_16_bytes(to + at, from + at);
            }
        }
    }

    // Ends the copies into the stage `filling`, which were `bytes` in all.
    __device__ void commit(u32 bytes) {
        const u32 stage = advance(filling);
        if (copies()) IS_HOPPER ? arrive_expecting(full(stage), bytes) : arrive_after_copies(full(stage));
    }

    // Waits for the oldest stage.
    __device__ const char* take() {
        wait_for_phase(full(reading.stage), reading.parity);
        return memory(advance(reading));
    }

    // Either this, or the next two, must lie between a stage's last use and the next copy into it. Threads' own loads
    // need a fence. `wgmma` reads in the way that copies write, and needs none.
    __device__ static void release_together(bool has_loaded) {
        if (has_loaded) fence_before_copies();
        __syncthreads();
    }

    __device__ void release(bool has_loaded) {
        const u32 stage = advance(releasing);
        if (has_loaded) fence_before_copies();
        __syncwarp();
        if (threadIdx.x % WARP == 0) arrive(free(stage));
    }

    __device__ void wait_for_release() const { wait_for_phase(free(filling.stage), filling.parity ^ 1); }
};
