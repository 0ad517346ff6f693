// Matmuls of BF16 activations with packed weights, for one row or for thousands.
//
// Every sum runs through all input features in order, 16 steps to an instruction, in one accumulator. Nothing in that
// depends on the tile, so the host picks whichever is fastest for a step (`tiles.rs`). A single row needs no split of
// the input features to be fast, because the copies run far ahead of the sums.
#pragma once
#include "finish.cuh"
#include "pipeline.cuh"

enum Instruction { MMA, WGMMA };

// A block computes ROWS x OUTPUTS with ROW_WARPS x OUTPUT_WARPS warps. A stage holds SLABS of input features.
template <Instruction INSTRUCTION, int KIND, int ROWS, int OUTPUTS, int ROW_WARPS, int OUTPUT_WARPS, int SLABS>
struct Matmul {
    static constexpr int BITS = bits_of(KIND);
    static constexpr int THREADS = ROW_WARPS * OUTPUT_WARPS * WARP, GROUPS = OUTPUTS / GROUP;
    // A warp's share, in fragments of 16 rows and in panels.
    static constexpr int FRAGMENTS = (ROWS / ROW_WARPS + 15) / 16, PANELS = OUTPUTS / OUTPUT_WARPS / PANEL;
    // One more warp makes the copies, so that the others never wait for each other. Tall tiles of `mma` cannot spare
    // its registers. `tiles.rs` agrees.
    static constexpr bool HAS_COPY_WARP = INSTRUCTION == WGMMA || ROWS < 128;
    static constexpr u32 GROUP_BYTES = KIND == ENCODED ? ENCODED_BYTES_MAX : group_bytes(BITS);
    static constexpr u32 INPUTS_BYTES = SLABS * ROWS * SLAB_ROW_BYTES;
    // A group's slabs stay together, to be one copy, unless `wgmma` needs a slab's groups together.
    static constexpr int SLABS_IN_COPY = INSTRUCTION == WGMMA && GROUPS > 1 ? 1 : SLABS;

    using Sums = float[FRAGMENTS][PANELS][4];

    __device__ static u32 first_row_of_warp() { return threadIdx.x / WARP % ROW_WARPS * (ROWS / ROW_WARPS); }
    __device__ static u32 first_panel_of_warp() { return threadIdx.x / WARP / ROW_WARPS * PANELS; }

    // In a stage, after the activations.
    __device__ static u32 weights_at(u32 group, u32 slab) {
        return INPUTS_BYTES + (SLABS_IN_COPY == 1 ? slab * GROUPS + group : group * SLABS + slab) * GROUP_BYTES;
    }

    // A tile of eight rows has each of them twice in its fragment.
    __device__ static void load_inputs(uint4 (&to)[FRAGMENTS][2], const char* stage, u32 slab, int block, u32 height) {
        const u32 lane = threadIdx.x % WARP;
        const char* rows = stage + (slab * height + first_row_of_warp()) * SLAB_ROW_BYTES;
#pragma unroll
        for (int index = 0; index < 2 * FRAGMENTS; index++) {
            const u32 within = swizzled(lane % min(ROWS, 16), 4 * block + index % 2 * 2 + lane / 16);
            to[index / 2][index % 2] = load_matrices(rows + index / 2 * 16 * SLAB_ROW_BYTES + within);
        }
    }

    __device__ static void load(Operands<KIND, FRAGMENTS, PANELS>& to, const char* stage, u32 slab, int block,
                                u32 height) {
        const u32 first = first_panel_of_warp();
        load_inputs(to.inputs, stage, slab, block, height);
        const char* panels = stage + weights_at(first / 4, slab) + first % 4 * panel_bytes(BITS);
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            const u32 offset = weights_at(panel / 4, 0) - INPUTS_BYTES + panel % 4 * panel_bytes(BITS);
            to.weights[panel].load(panels + offset, block);
        }
    }

    // The loads run ahead as far as registers allow, since the compiler keeps them in the order of the source.
    template <int COUNT>
    __device__ static void multiply_slabs(Sums& sums, const char* stage, u32 first_slab, u32 height) {
        constexpr int VECTORS = 2 * FRAGMENTS + PANELS, AHEAD = VECTORS <= 3 ? 3 : VECTORS <= 6 ? 1 : 0;
        Operands<KIND, FRAGMENTS, PANELS> operands[2 * COUNT];
#pragma unroll
        for (int block = 0; block < 2 * COUNT + AHEAD; block++) {
            if (block < 2 * COUNT) load(operands[block], stage, first_slab + block / 2, block % 2, height);
            if (block >= AHEAD) operands[block - AHEAD].multiply(sums);
        }
    }

    template <typename Panel, int COUNT>
    __device__ void multiply_encoded(Sums& sums, const char* stage, u32 first_slab) const {
        Panel panels[COUNT][PANELS];
#pragma unroll
        for (int index = 0; index < COUNT * PANELS; index++) {
            const u32 panel = first_panel_of_warp() + index % PANELS, place = panel % 4 * WARP + threadIdx.x % WARP;
            const char* slab = stage + weights_at(panel / 4, 0) + (first_slab + index / PANELS) * slab_bytes();
            Panel& own = panels[index / PANELS][index % PANELS];
            own.load_codes(slab, place), own.load_scale(args.encoding, slab, place);
        }
        constexpr int AHEAD = FRAGMENTS == 1 ? 2 : 0;
        uint4 inputs[2 * COUNT][FRAGMENTS][2];
#pragma unroll
        for (int next = 0; next < 2 * COUNT + AHEAD; next++) {
            const int block = next - AHEAD;
            if (next < 2 * COUNT) load_inputs(inputs[next], stage, first_slab + next / 2, next % 2, height);
            if (block >= 0) Panel::multiply(sums, inputs[block], panels[block / 2], args.encoding, block % 2);
        }
    }

    // Only the smallest share of a warp has so little to do in one slab that it must overlap several.
    __device__ void multiply_any_encoded(Sums& sums, const char* stage, u32 slabs) const {
        with_coding(args.encoding, [&](auto coded) {
            if constexpr (FRAGMENTS * PANELS == 1) {
                if (slabs == SLABS) return this->template multiply_encoded<decltype(coded), SLABS>(sums, stage, 0);
            }
#pragma unroll 1
            for (u32 slab = 0; slab < slabs; slab++)
                this->template multiply_encoded<decltype(coded), 1>(sums, stage, slab);
        });
    }

    __device__ void apply_weight_factors(Sums& sums) const {
#pragma unroll
        for (int own = 0; own < PANELS; own++) {
            const u32 panel = first_panel_of_warp() + own;
            const float* factors = args.encoding.factors(args.weights, first_group + min(panel / 4, groups - 1));
            const float2 pair = ((const float2*)factors)[panel % 4 * 4 + threadIdx.x % 4];
#pragma unroll
            for (int index = 0; index < 4 * FRAGMENTS; index++)
                sums[index / 4][own][index % 4] *= index % 2 ? pair.y : pair.x;
        }
    }

    // For rows of 128 bytes with the 128-byte swizzle: the address and the distance of eight rows, in units of 16
    // bytes.
    __device__ static u64 descriptor(const char* rows) {
        return 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(rows) & 0x3ffff) >> 4;
    }

    // With `wgmma` it returns when the stage before this one is no longer in use.
    __device__ static void multiply(Sums& sums, const char* stage, u32 slabs, u32 height) {
        if constexpr (INSTRUCTION == WGMMA) {
#ifdef DEFINE_WGMMA
            static_assert(BITS == 16 && ROWS == 16 * ROW_WARPS && ROW_WARPS % 4 == 0);
            begin_wgmmas();
            u32 slab = 0;
#pragma unroll 1
            do {
                const u64 inputs = descriptor(stage + (slab * height + first_row_of_warp() / 64 * 64) * SLAB_ROW_BYTES);
                const u64 weights = descriptor(stage + weights_at(first_panel_of_warp() / 4, slab));
#pragma unroll
                for (int step = 0; step < 4; step++) wgmma(sums[0], inputs + 2 * step, weights + 2 * step);
            } while (SLABS > 1 && ++slab < slabs);
            commit_wgmmas();
            wait_for_wgmmas<1>();
#endif
        } else if (SLABS == 1 || slabs == SLABS) {
            multiply_slabs<SLABS>(sums, stage, 0, height);
        } else {
#pragma unroll 1
            for (u32 slab = 0; slab < slabs; slab++) multiply_slabs<1>(sums, stage, slab, height);
        }
    }

    // Into the stages' memory, so that each thread can finish whole octets.
    __device__ static void hand_over(const Sums& sums, SumsRow<OUTPUTS>* to) {
        const u32 lane = threadIdx.x % WARP;
#pragma unroll
        for (int octet = 0; octet < ROWS / ROW_WARPS / 8; octet++) {
            float* row = &to[first_row_of_warp() + 8 * octet + lane / 4][first_panel_of_warp() * PANEL + lane % 4 * 2];
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                const float* pair = &sums[octet / 2][panel][octet % 2 * 2];
                *(float2*)(row + panel * PANEL) = make_float2(pair[0], pair[1]);
            }
        }
    }

    using Stages = Pipeline<HAS_COPY_WARP ? WARP : THREADS, INPUTS_BYTES + SLABS * GROUPS * GROUP_BYTES>;

    // An expert's share is known only once the kernels before have ended, so its weights cannot come early.
    __device__ static Share find_share(const MatmulArgs& args) {
        const u32 all_rows = args.step->rows[args.phase], first_row = blockIdx.x * ROWS;
        if (!args.shares || all_rows == 0) {
            return {0, first_row, min(all_rows - min(all_rows, first_row), (u32)ROWS), all_rows};
        }
        wait_for_previous_kernel();
        return args.shares[blockIdx.x];
    }

    // This block's part. Rows and groups beyond the last hold leftovers, which reach only their own unused sums.
    // Rows vary fastest in the grid, so that the blocks that read the same weights run together.
    const MatmulArgs& args;
    const Share share = find_share(args);
    const u32 all_rows = share.all_rows, first_row = share.first_row, rows = share.rows, height = round_up(rows, 8);
    const u32 first_group = share.expert * args.groups + blockIdx.y * GROUPS;
    const u32 groups = min(args.groups - blockIdx.y * GROUPS, (u32)GROUPS);
    const u32 all_slabs = round_up(args.in_features, SLAB) / SLAB, rounds = (all_slabs + SLABS - 1) / SLABS;

    __device__ u32 slabs_in(u32 round) const { return SLABS == 1 ? 1 : min(all_slabs - round * SLABS, (u32)SLABS); }

    // Of one group's weights. GROUP_BYTES is the room for them.
    __device__ u32 slab_bytes() const { return KIND == ENCODED ? args.encoding.slab_bytes : GROUP_BYTES; }

    __device__ const char* weights_of(u32 group, u32 slab) const {
        if (KIND == ENCODED)
            return args.weights + (u64)(first_group + group) * args.encoding.group_bytes + slab * slab_bytes();
        return args.weights + (u64)((first_group + group) * all_slabs + slab) * GROUP_BYTES;
    }

    __device__ void copy_weights(u32 round, u32 stage) const {
        if (!Stages::copies()) return;
        const u32 slabs = slabs_in(round), together = SLABS_IN_COPY == 1 ? 1 : slabs;
#pragma unroll 1
        for (u32 slab = 0; slab < slabs; slab += together) {
#pragma unroll
            for (u32 group = 0; group < GROUPS; group++) {
                const char* from = weights_of(group, round * SLABS + slab);
                if (group < groups) Stages::copy(stage, weights_at(group, slab), from, together * slab_bytes());
            }
        }
    }

    __device__ void copy_inputs_and_commit(Stages& pipeline, u32 round) const {
        const Narrow inputs(args.from, all_rows);
        // With all the step's rows, its slabs follow each other.
        const u32 slabs = slabs_in(round), together = height == inputs.height ? slabs : 1;
        const u32 inputs_bytes = height * SLAB_ROW_BYTES;
#pragma unroll 1
        for (u32 slab = 0; slab < slabs && Stages::copies(); slab += together) {
            const char* from =
                inputs.start + (u64)((round * SLABS + slab) * inputs.height + first_row) * SLAB_ROW_BYTES;
            Stages::copy(pipeline.filling.stage, slab * inputs_bytes, from, together * inputs_bytes);
        }
        pipeline.commit(slabs * (inputs_bytes + groups * slab_bytes()));
    }

    // The first weights come while the kernel before this one ends, so that memory is never idle.
    __device__ void fill_all(Stages& pipeline) const {
        const u32 first_rounds = min(pipeline.stages, rounds);
#pragma unroll 1
        for (u32 round = 0; round < first_rounds; round++) copy_weights(round, round);
        if (args.ahead_bytes && threadIdx.x % WARP < groups && first_rounds < rounds) {
            const u32 done = first_rounds * SLABS;
            prefetch_to_l2(weights_of(threadIdx.x % WARP, done),
                           min(args.ahead_bytes, (all_slabs - done) * slab_bytes()));
        }
        wait_for_previous_kernel();
        let_next_kernel_start();
#pragma unroll 1
        for (u32 round = 0; round < first_rounds; round++) copy_inputs_and_commit(pipeline, round);
    }

    __device__ void refill(Stages& pipeline, u32 round) const {
        copy_weights(round, pipeline.filling.stage);
        copy_inputs_and_commit(pipeline, round);
    }

    __device__ void find_factors(float* factors) const {
#pragma unroll 1
        for (u32 first = threadIdx.x / WARP * 8; first < rows; first += THREADS / 4) {
            const u32 row = first + threadIdx.x % WARP / 4, source = first_row + min(row, rows - 1);
            const float factor =
                args.from_squares ? norm_factor(args.from_squares, source, args.in_features, args.epsilon) : 1.0f;
            if (threadIdx.x % 4 == 0) factors[row] = factor;
        }
    }

    __device__ void add_up(Sums& sums, Stages& pipeline) const {
        if constexpr (INSTRUCTION == WGMMA) pin_all(sums[0]);
        u32 round = 0;
#pragma unroll 1
        do {
            if constexpr (KIND == ENCODED) {
                multiply_any_encoded(sums, pipeline.take(), slabs_in(round));
            } else {
                multiply(sums, pipeline.take(), slabs_in(round), height);
            }
            if (!HAS_COPY_WARP) {
                pipeline.release_together(true);
                if (round + pipeline.stages < rounds) refill(pipeline, round + pipeline.stages);
            } else if (INSTRUCTION == MMA || round > 0) {
                pipeline.release(INSTRUCTION == MMA);
            }
        } while (++round < rounds);
#ifdef DEFINE_WGMMA
        if constexpr (INSTRUCTION == WGMMA) wait_for_wgmmas<0>(), pin_all(sums[0]);
#endif
    }

    __device__ void run() const {
        if (rows == 0) return wait_for_previous_kernel();
        Stages pipeline(THREADS / WARP);
        if (HAS_COPY_WARP && threadIdx.x >= THREADS) {
            fill_all(pipeline);
#pragma unroll 1
            for (u32 round = pipeline.stages; round < rounds; round++)
                pipeline.wait_for_release(), refill(pipeline, round);
            // It stays for the two barriers below, and so outlives its copies.
            return meet(), meet();
        }
        HAS_COPY_WARP ? (wait_for_previous_kernel(), let_next_kernel_start()) : fill_all(pipeline);
        static_assert(BARRIERS_BYTES + ROWS * sizeof(float) <= HEADER_BYTES);
        float* factors = (float*)(shared_memory() + BARRIERS_BYTES);
        find_factors(factors);
        Sums sums = {};
        add_up(sums, pipeline);
        if (KIND == ENCODED && args.encoding.has_factor) apply_weight_factors(sums);
        const auto shared_sums = (SumsRow<OUTPUTS>*)Stages::memory(0);
        meet();
        hand_over(sums, shared_sums);
        meet();
        finish<ROWS, OUTPUTS, THREADS>(args, shared_sums, factors, share);
    }
};

// Two blocks fit a multiprocessor's registers, except of the tallest tiles.
#define MATMUL(instruction, kind, rows, outputs, row_warps, output_warps, slabs)                                    \
    KERNEL(matmul_##instruction##_##kind##_##rows##x##outputs##_##row_warps##x##output_warps##_##slabs, MatmulArgs, \
           (row_warps * output_warps + (instruction == WGMMA || rows < 128)) * WARP,                                \
           rows * outputs > 128 * 128 || (kind != 16 && (rows > 32 || outputs > 64)) ? 1 : 2) {                     \
        Matmul<instruction, kind, rows, outputs, row_warps, output_warps, slabs>{args}.run();                       \
    }

#include "tiles.cuh"
