// Routed experts. A step's rows are copied into the order of their experts, two matmuls run over that, and each row
// adds up its results. The routes never leave the GPU, so a graph can replay the step.
//
// Atomics decide where a row lies among its expert's rows. No bit depends on that.
#pragma once
#include "finish.cuh"

struct Route {
    u32 expert;
    u32 rank;  // Among that expert's rows.
    float weight;
};

struct ExpertsArgs {
    const Step* step;
    const float* logits;
    const float* scales;  // May be null.
    Route* routes;        // [row][chosen], in the order of the experts.
    u32* counts;          // Each expert's rows, and then the rows that have been routed. Zero between launches.
    u32* starts;          // Each expert's first sorted row, which is a multiple of eight, and then the end.
    Share* shares[2];     // For each of the two matmuls.
    const void* from;
    const float* from_squares;  // Null unless `from` is to be normalized.
    void* sorted;
    float* sorted_squares;
    const float* results;  // One for each sorted row.
    float* to;
    NormOutput norm;
    u32 phase, count, chosen, normalizes, from_width, to_width;
    u32 tile_rows[2], share_counts[2];

    __device__ u32 sorted_row(const Route& route) const { return starts[route.expert] + route.rank; }
};

// Higher for a higher logit, and on a tie for the lower id. Even logits that are no numbers have an order.
__device__ inline u64 preference(float logit, u32 expert) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
}

// Over the lanes before this one.
__device__ inline u32 sum_before(u32 value) {
    const u32 lane = threadIdx.x % WARP;
    u32 sum = value;
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 other = __shfl_sync(ALL_LANES, sum, (lane - distance) % WARP);
        if (lane >= distance) sum += other;
    }
    return sum - value;
}

// Gives each expert its place among the sorted rows, and each block of the matmuls its share. A lane takes a run of
// experts. Other multiprocessors counted, so the loads go past L1.
__device__ inline void deal_rows(const ExpertsArgs& args) {
    const u32 each = (args.count + WARP - 1) / WARP, first = threadIdx.x * each, end = min(first + each, args.count);
    u32 rows = 0, tiles[2] = {};
#pragma unroll 4
    for (u32 expert = first; expert < end; expert++) {
        const u32 count = __ldcg(args.counts + expert);
        rows += round_up(count, 8);
#pragma unroll
        for (int matmul = 0; matmul < 2; matmul++)
            tiles[matmul] += (count + args.tile_rows[matmul] - 1) / args.tile_rows[matmul];
    }
    const u32 all_rows = warp_sum(rows);
    u32 start = sum_before(rows), next[2] = {sum_before(tiles[0]), sum_before(tiles[1])};
    if (threadIdx.x == 0) args.starts[args.count] = all_rows;
    for (u32 expert = first; expert < end && rows > 0; expert++) {
        const u32 count = __ldcg(args.counts + expert);
        if (count == 0) continue;
        args.counts[expert] = 0, args.starts[expert] = start;
#pragma unroll
        for (int matmul = 0; matmul < 2; matmul++) {
#pragma unroll 1
            for (u32 done = 0; done < count; done += args.tile_rows[matmul]) {
                args.shares[matmul][next[matmul]++] = {expert, start + done, min(count - done, args.tile_rows[matmul]),
                                                       all_rows};
            }
        }
        start += round_up(count, 8);
    }
#pragma unroll
    for (int matmul = 0; matmul < 2; matmul++) {
#pragma unroll 1
        for (u32 unused = warp_sum(tiles[matmul]) + threadIdx.x; unused < args.share_counts[matmul]; unused += WARP) {
            args.shares[matmul][unused] = {};
        }
    }
}

// One warp for each row, and one lane for each of its choices. The warp that ends last deals the rows.
KERNEL(route, ExpertsArgs, WARP, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[args.phase], lane = threadIdx.x;
    if (row >= rows) return;
    const float* logits = args.logits + (u64)row * round_up(args.count, SLAB);
    u32 own = 0;
    u64 last = 0;
#pragma unroll 1
    for (u32 choice = 0; choice < args.chosen; choice++) {
        u64 best = 0;
#pragma unroll 4
        for (u32 expert = lane; expert < args.count; expert += WARP) {
            const u64 candidate = preference(logits[expert], expert);
            if ((choice == 0 || candidate < last) && candidate > best) best = candidate;
        }
        last = warp_max(best);
        if (lane == choice) own = ~(u32)last;
    }

    const float largest = __shfl_sync(ALL_LANES, logits[own], 0);
    const auto weigh = [&](u32 expert) { return power_of_two((logits[expert] - largest) * LOG2_E); };
    float total = args.normalizes && lane < args.chosen ? weigh(own) : 0.0f;
    for (u32 expert = lane; expert < args.count && !args.normalizes; expert += WARP) total += weigh(expert);
    const float weight = weigh(own) * reciprocal(warp_sum(total)) * (args.scales ? args.scales[own] : 1.0f);
    u32 place = 0;
    for (u32 choice = 0; choice < args.chosen; choice++) place += __shfl_sync(ALL_LANES, own, choice) < own;
    if (lane < args.chosen) args.routes[row * args.chosen + place] = {own, atomicAdd(&args.counts[own], 1u), weight};

    __threadfence();
    __syncwarp();
    u32 earlier = 0;
    if (lane == 0) earlier = atomicInc(&args.counts[args.count], rows - 1);
    if (__shfl_sync(ALL_LANES, earlier, 0) != rows - 1) return;
    __threadfence();
    deal_rows(args);
}

// One block for each route.
KERNEL(sort_rows, ExpertsArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[args.phase];
    if (row >= rows) return;
    const u32 sorted_row = args.sorted_row(args.routes[row * args.chosen + blockIdx.y]);
    const Narrow from(args.from, rows), to(args.sorted, args.starts[args.count]);
    for (u32 column = 8 * threadIdx.x; column < round_up(args.from_width, SLAB); column += 8 * ROW_THREADS) {
        to.at<uint4>(sorted_row, column) = from.at<uint4>(row, column);
    }
    const u32 squares = args.from_squares ? squares_in_row(args.from_width) : 0;
    for (u32 at = threadIdx.x; at < squares; at += ROW_THREADS) {
        args.sorted_squares[sorted_row * squares + at] = args.from_squares[row * squares + at];
    }
}

KERNEL(add_experts, ExpertsArgs, ROW_THREADS, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[args.phase], stride = round_up(args.to_width, SLAB);
    if (row >= rows) return;
    const StreamWriter writer{args.to, args.norm, rows, own_column(), args.to_width};
    const bool is_live = own_column() < stride;
    Octet total = is_live ? Octet::load(writer.at(row)) : Octet{};
#pragma unroll 4
    for (u32 choice = 0; choice < (is_live ? args.chosen : 0); choice++) {
        const Route route = args.routes[row * args.chosen + choice];
        const Octet result = Octet::load(args.results + (u64)args.sorted_row(route) * stride + own_column());
        total = total.with(result, [&](float sum, float value) { return fmaf(value, route.weight, sum); });
    }
    writer.write(is_live, row, total);
}
