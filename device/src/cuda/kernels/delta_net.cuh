// The gated delta net, in three kernels. Only `recur` goes token by token, and it does so in prefill too, because the
// parallel form sums in another order.
//
// A slot of state is a run of lines of 32 vectors of 16 bytes, over its pages. A layer has its matrices there, in the
// order of the lanes that hold them, and then the convolution's last inputs, the oldest first. A save writes every
// vector, and takes its checksum on the way.
#pragma once
#include "activations.cuh"
#include "checksum.cuh"
#include "pipeline.cuh"

constexpr u32 DELTA_WARPS = 4;
// The columns of a head's matrix do not depend on each other, so a block takes a strip of them.
constexpr u32 STRIP = 32;
constexpr u32 STAGE_TOKENS = 8;
constexpr u32 LINE_FLOATS = 4 * WARP;

// One token's inputs to the recurrence, for one key head and for one strip. Their padding is zero.
template <int KEYS>
struct alignas(16) KeyInputs {
    float query[KEYS], key[KEYS];
};

struct alignas(16) StripInputs {
    float values[STRIP], decay, strength;
};

struct DeltaArgs {
    const Step* step;
    const float *qkvz, *ba;
    const float *convolution, *decay, *decay_bias, *scale;
    void* key_inputs;           // [key head][row]
    StripInputs* strip_inputs;  // [strip][row]
    float* results;             // [row][strip][column]
    void* to;
    uint4* kv;  // Page 0.
    u64* checksums;
    u32 page_lines, matrices_line, history_line;
    u32 key_heads, value_heads, key_dim, value_dim, taps;
    float epsilon;

    __device__ u32 strips_in_head() const { return (value_dim + STRIP - 1) / STRIP; }
    __device__ u32 strips() const { return value_heads * strips_in_head(); }
    __device__ u32 channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
    __device__ const float* row_of_qkvz(u32 row) const {
        return qkvz + (u64)row * round_up(channels() + value_heads * value_dim, SLAB);
    }

    __device__ uint4* line(u32 slot_at, u32 line) const {
        return kv + ((u64)step->at<u32>(slot_at)[line / page_lines] * page_lines + line % page_lines) * WARP;
    }

    // Gives this lane's part of the checksum.
    __device__ u64 save_line(u32 slot_at, u32 index, const float (&values)[4]) const {
        const uint4 words = make_uint4(__float_as_uint(values[0]), __float_as_uint(values[1]),
                                       __float_as_uint(values[2]), __float_as_uint(values[3]));
        line(slot_at, index)[threadIdx.x % WARP] = words;
        return weigh_vector(words, index * WARP + threadIdx.x % WARP);
    }

    __device__ void add_to_checksum(u32 save, u64 part) const {
        const u64 sum = warp_sum(part);
        if (threadIdx.x % WARP == 0) atomicAdd(&checksums[step->rows[0] * step->page_groups + save], sum);
    }
};

// The convolution's inputs up to one row, from the step or from the state before it.
struct History {
    const DeltaArgs& args;
    u32 row;
    StateRow place = args.step->at<StateRow>(args.step->state_rows_at)[row];
    u32 lines_in_tap = (args.channels() + LINE_FLOATS - 1) / LINE_FLOATS;

    // Null for a zero. Callers find several places before they load any, so that the loads' waits overlap.
    __device__ const float* place_of(u32 tap, u32 channel) const {
        const u32 back = args.taps - 1 - tap, earlier_rows = row - place.first_row;
        if (back <= earlier_rows) return args.row_of_qkvz(row - back) + channel;
        if (place.from_at == NONE) return nullptr;
        const u32 line = args.history_line + (tap + earlier_rows) * lines_in_tap + channel / LINE_FLOATS;
        return (const float*)args.line(place.from_at, line) + channel % LINE_FLOATS;
    }

    __device__ float convolved(u32 channel) const {
        constexpr u32 BATCH = 4;
        float sum = 0.0f;
#pragma unroll 1
        for (u32 first = 0; first < args.taps; first += BATCH) {
            const float *places[BATCH], *weights = args.convolution + channel * args.taps + first;
#pragma unroll
            for (u32 at = 0; at < BATCH; at++)
                places[at] = first + at < args.taps ? place_of(first + at, channel) : nullptr;
            float2 pairs[BATCH];
#pragma unroll
            for (u32 at = 0; at < BATCH; at++)
                pairs[at] = make_float2(places[at] ? *places[at] : 0.0f, places[at] ? weights[at] : 0.0f);
#pragma unroll
            for (const float2 pair : pairs) sum = fmaf(pair.x, pair.y, sum);
        }
        return sum * sigmoid(sum);
    }

    // The row's warps take the lines in turn.
    __device__ void save(u32 warp, u32 warps) const {
        const u32 to_at = args.step->at<Save>(args.step->saves_at)[place.save].to_at;
        u64 sum = 0;
#pragma unroll 1
        for (u32 line = warp; line < (args.taps - 1) * lines_in_tap; line += warps) {
            const u32 first = line % lines_in_tap * LINE_FLOATS + threadIdx.x % WARP * 4;
            const float* inputs = place_of(line / lines_in_tap + 1, first);
            float values[4];
#pragma unroll
            for (u32 at = 0; at < 4; at++) values[at] = inputs && first + at < args.channels() ? inputs[at] : 0.0f;
            sum += args.save_line(to_at, args.history_line + line, values);
        }
        args.add_to_checksum(place.save, sum);
    }
};

// For each row, a block takes a head of queries, a head of keys, or four strips of values.
template <int KEYS>
__device__ inline void convolve(const DeltaArgs& args) {
    constexpr u32 THREADS = DELTA_WARPS * WARP, PARTS = (KEYS + THREADS - 1) / THREADS;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[0], warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= rows) return;
    const History history{args, row};
    if (blockIdx.y < 2 * args.key_heads) {
        __shared__ float of_warp[DELTA_WARPS];
        float values[PARTS], squares = 0.0f;
#pragma unroll
        for (u32 part = 0; part < PARTS; part++) {
            const u32 dimension = part * THREADS + threadIdx.x;
            values[part] = dimension < args.key_dim ? history.convolved(blockIdx.y * args.key_dim + dimension) : 0.0f;
            squares = fmaf(values[part], values[part], squares);
        }
        squares = warp_sum(squares);
        if (lane == 0) of_warp[warp] = squares;
        __syncthreads();
        const bool is_query = blockIdx.y < args.key_heads;
        const float factor = rsqrtf((of_warp[0] + of_warp[1]) + (of_warp[2] + of_warp[3]) + 1e-6f) *
                             (is_query ? rsqrtf((float)args.key_dim) : 1.0f);
        KeyInputs<KEYS>& to = ((KeyInputs<KEYS>*)args.key_inputs)[blockIdx.y % args.key_heads * rows + row];
#pragma unroll
        for (u32 part = 0; part < PARTS; part++) {
            const u32 dimension = part * THREADS + threadIdx.x;
            if (dimension < KEYS) (is_query ? to.query : to.key)[dimension] = values[part] * factor;
        }
    } else if (const u32 strip = (blockIdx.y - 2 * args.key_heads) * DELTA_WARPS + warp; strip < args.strips()) {
        const u32 head = strip / args.strips_in_head(), dimension = strip % args.strips_in_head() * STRIP + lane;
        const u32 channel = 2 * args.key_heads * args.key_dim + head * args.value_dim + dimension;
        const float* ba = args.ba + (u64)row * round_up(2 * args.value_heads, SLAB);
        const float strength = sigmoid(ba[head]), a = ba[args.value_heads + head] + args.decay_bias[head];
        const float softplus = fmaxf(a, 0.0f) + log1pf(power_of_two(-LOG2_E * fabsf(a)));
        const float decay = power_of_two(LOG2_E * args.decay[head] * softplus);
        StripInputs& to = args.strip_inputs[strip * rows + row];
        to.values[lane] = dimension < args.value_dim ? history.convolved(channel) : 0.0f;
        if (lane == 0) to.decay = decay, to.strength = strength;
    }
    if (history.place.save != NONE) history.save(blockIdx.y * DELTA_WARPS + warp, gridDim.y * DELTA_WARPS);
}

// One thread's part of a strip. Eight lanes share two columns, and each has four of every 32 keys.
template <int KEYS>
struct StripState {
    static constexpr u32 PARTS = KEYS / 32;
    float values[2][PARTS][4];

    __device__ static u32 first_column() { return threadIdx.x / 8 * 2; }

    __device__ static u32 line(const DeltaArgs& args, u32 index) {
        return args.matrices_line + (blockIdx.y * DELTA_WARPS + threadIdx.x / WARP) * 2 * PARTS + index;
    }

    __device__ static float sum_over_keys(const float (&sums)[4]) {
        const float sum = quad_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
        return sum + __shfl_xor_sync(ALL_LANES, sum, 4);
    }

    __device__ void load(const DeltaArgs& args, u32 slot_at) {
#pragma unroll
        for (u32 index = 0; index < 2 * PARTS; index++) {
            const float4 loaded = ((const float4*)args.line(slot_at, line(args, index)))[threadIdx.x % WARP];
            float (&to)[4] = values[index / PARTS][index % PARTS];
            to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
        }
    }

    __device__ u64 save(const DeltaArgs& args, u32 slot_at) const {
        u64 sum = 0;
#pragma unroll
        for (u32 index = 0; index < 2 * PARTS; index++)
            sum += args.save_line(slot_at, line(args, index), values[index / PARTS][index % PARTS]);
        return sum;
    }

    // Takes in one token, and gives its result in the two columns.
    __device__ float2 advance(const KeyInputs<KEYS>& keys, const StripInputs& strip) {
        float key[PARTS][4], query[PARTS][4], results[2];
        const auto fetch = [](float (&to)[4], const float* from) {
            const float4 loaded = ((const float4*)from)[threadIdx.x % 8];
            to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
        };
#pragma unroll
        for (u32 part = 0; part < PARTS; part++)
            fetch(key[part], keys.key + 32 * part), fetch(query[part], keys.query + 32 * part);
        float changes[2];
#pragma unroll
        for (u32 column = 0; column < 2; column++) {
            float sums[4] = {};
#pragma unroll
            for (u32 at = 0; at < 4 * PARTS; at++) {
                float& value = values[column][at / 4][at % 4];
                value *= strip.decay, sums[at % 4] = fmaf(key[at / 4][at % 4], value, sums[at % 4]);
            }
            changes[column] = (strip.values[first_column() + column] - sum_over_keys(sums)) * strip.strength;
        }
#pragma unroll
        for (u32 column = 0; column < 2; column++) {
            float sums[4] = {};
#pragma unroll
            for (u32 at = 0; at < 4 * PARTS; at++) {
                float& value = values[column][at / 4][at % 4];
                value = fmaf(key[at / 4][at % 4], changes[column], value);
                sums[at % 4] = fmaf(query[at / 4][at % 4], value, sums[at % 4]);
            }
            results[column] = sum_over_keys(sums);
        }
        return make_float2(results[0], results[1]);
    }
};

// One block for each span and strip. The state stays in registers from the span's first token to its last.
template <int KEYS>
__device__ inline void recur(const DeltaArgs& args) {
    constexpr u32 KEYS_BYTES = STAGE_TOKENS * sizeof(KeyInputs<KEYS>);
    const Step& step = *args.step;
    if (blockIdx.x >= step.state_spans) return wait_for_previous_kernel();
    Pipeline<DELTA_WARPS * WARP, KEYS_BYTES + STAGE_TOKENS * sizeof(StripInputs)> pipeline(DELTA_WARPS);
    const StateSpan span = step.at<StateSpan>(step.state_spans_at)[blockIdx.x];
    const u32 strip = blockIdx.y, rows = step.rows[0], end = span.first_row + span.rows;
    const u32 key_head = strip / args.strips_in_head() / (args.value_heads / args.key_heads);
    const Save* saves = step.at<Save>(step.saves_at);
    u32 save = span.first_save, saved_row = saves[save].row;
    wait_for_previous_kernel();
    let_next_kernel_start();

    const auto copy = [&](u32 first) {
        if (first >= end) return;
        const u32 tokens = min(end - first, STAGE_TOKENS);
        const u32 key_bytes = tokens * sizeof(KeyInputs<KEYS>), strip_bytes = tokens * sizeof(StripInputs);
        if (pipeline.copies()) {
            const auto keys = (const KeyInputs<KEYS>*)args.key_inputs + key_head * rows + first;
            pipeline.copy(pipeline.filling.stage, 0, (const char*)keys, key_bytes);
            pipeline.copy(pipeline.filling.stage, KEYS_BYTES, (const char*)(args.strip_inputs + strip * rows + first),
                          strip_bytes);
        }
        pipeline.commit(key_bytes + strip_bytes);
    };
#pragma unroll 1
    for (u32 stage = 0; stage < pipeline.stages; stage++) copy(span.first_row + stage * STAGE_TOKENS);
    StripState<KEYS> state = {};
    if (span.from_at != NONE) state.load(args, span.from_at);

#pragma unroll 1
    for (u32 first = span.first_row; first < end; first += STAGE_TOKENS) {
        const char* stage = pipeline.take();
#pragma unroll 1
        for (u32 row = first; row < min(end, first + STAGE_TOKENS); row++) {
            const float2 results = state.advance(((const KeyInputs<KEYS>*)stage)[row - first],
                                                 ((const StripInputs*)(stage + KEYS_BYTES))[row - first]);
            float* to = args.results + ((u64)row * gridDim.y + strip) * STRIP + state.first_column();
            if (threadIdx.x % 8 == 0) *(float2*)to = results;
            if (row == saved_row) {
                args.add_to_checksum(save, state.save(args, saves[save].to_at));
                saved_row = saves[++save].row;
            }
        }
        pipeline.release_together(true);
        copy(first + pipeline.stages * STAGE_TOKENS);
    }
}

#define DELTA_NET(keys)                                                                \
    KERNEL(convolve_##keys, DeltaArgs, DELTA_WARPS* WARP, 4) { convolve<keys>(args); } \
    KERNEL(recur_##keys, DeltaArgs, DELTA_WARPS* WARP, keys > 128 ? 2 : 4) { recur<keys>(args); }

DELTA_NET(32)
DELTA_NET(128)
DELTA_NET(256)

// One warp for each row and value head: its norm, times its gate.
KERNEL(gate_heads, DeltaArgs, WARP, 2) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 row = blockIdx.x, rows = args.step->rows[0], head = blockIdx.y, width = args.value_heads * args.value_dim;
    if (row >= rows) return;
    const float* results = args.results + ((u64)row * args.strips() + head * args.strips_in_head()) * STRIP;
    const float* gates = args.row_of_qkvz(row) + args.channels() + head * args.value_dim;
    float squares = 0.0f;
    for (u32 at = threadIdx.x; at < args.value_dim; at += WARP) squares = fmaf(results[at], results[at], squares);
    const float factor = rsqrtf(fmaf(warp_sum(squares), reciprocal(args.value_dim), args.epsilon));
    const Narrow to(args.to, rows);
    for (u32 at = threadIdx.x; at < args.value_dim; at += WARP) {
        const float gate = gates[at] * sigmoid(gates[at]);
        to.at<u16>(row, head * args.value_dim + at) = to_bf16(results[at] * factor * args.scale[at] * gate);
    }
    for (u32 at = width + threadIdx.x; at < round_up(width, SLAB) && head == 0; at += WARP) to.at<u16>(row, at) = 0;
}
