// From a row of logits to a token, in one block.
//
// Weights are integers, so that their sums, even those made with atomics, do not depend on the order of the threads.
#pragma once
#include "step.cuh"

constexpr int SAMPLE_THREADS = 1024;
constexpr int SAMPLE_WARPS = SAMPLE_THREADS / WARP;
constexpr int TOP_LOGPROBS_MAX = 20;
constexpr float LARGEST_FLOAT = 3.402823466e38f;
// The weight of the likeliest token.
constexpr float FULL_WEIGHT = 2147483648.0f;
// Colder than this, the result is the likeliest token anyway.
constexpr float TEMPERATURE_MIN = 1e-5f;

struct Scored {
    u32 token;
    float logprob;
};

// The chosen token, which is NONE if the logits were unusable, and then the likeliest ones.
struct Choice {
    Scored tokens[1 + TOP_LOGPROBS_MAX];
};

struct SampleArgs {
    const Step* step;
    const float* logits;
    u32* scratch;  // As large as the logits.
    u64* results;  // The step's checksums, and right after them the choices, so that one copy takes both.
    u32 vocabulary, stride;
};

// Visits this thread's tokens in order. Their loads go out in batches, or each would wait for the one before.
template <typename T, typename Visit>
__device__ inline void each_token(const T* values, u32 vocabulary, Visit visit) {
    constexpr int BATCH = 16;
    for (u32 first = threadIdx.x; first < vocabulary; first += BATCH * SAMPLE_THREADS) {
        T batch[BATCH];
#pragma unroll
        for (int index = 0; index < BATCH; index++) {
            batch[index] = first + index * SAMPLE_THREADS < vocabulary ? values[first + index * SAMPLE_THREADS] : T();
        }
#pragma unroll
        for (int index = 0; index < BATCH; index++) {
            if (first + index * SAMPLE_THREADS < vocabulary) visit(first + index * SAMPLE_THREADS, batch[index]);
        }
    }
}

// In two halves, because on shared memory only a 32-bit addition is one instruction.
__device__ inline void add_atomically(u64* sum, u32 more) {
    if (atomicAdd((u32*)sum, more) + more < more) atomicAdd((u32*)sum + 1, 1u);
}

// The block's largest value or its sum, for every thread.
template <bool IS_SUM>
__device__ inline u64 block_reduce(u64 value) {
    __shared__ u64 of_warp[SAMPLE_WARPS];
    for (int round = 0; round < 2; round++) {
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const u64 other = __shfl_xor_sync(ALL_LANES, value, distance);
            value = IS_SUM ? value + other : max(value, other);
        }
        if (round == 0 && threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        if (round == 0) value = of_warp[threadIdx.x % WARP];
    }
    return value;
}

// Orders tokens by logit, and equals by the lower id. NaN and both infinities rank above all numbers.
__device__ inline u64 rank(float logit, u32 token) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    const u32 order = !(fabsf(logit) <= LARGEST_FLOAT) ? NONE : bits >> 31 ? ~bits : bits | 1u << 31;
    return (u64)order << 32 | ~token;
}

__device__ inline u32 token_of(u64 rank) { return ~(u32)rank; }

// The highest rank up to `ceiling`, or zero.
__device__ inline u64 best(const float* logits, u32 vocabulary, u64 ceiling) {
    u64 highest = 0;
    each_token(logits, vocabulary, [&](u32 token, float logit) {
        const u64 mine = rank(logit, token);
        highest = mine <= ceiling ? max(highest, mine) : highest;
    });
    return block_reduce<false>(highest);
}

__device__ inline u32 weigh(float logit, float peak, float coldness) {
    return (u32)(expf((logit - peak) * coldness) * FULL_WEIGHT);
}

// A forbidden token gets minus infinity.
__device__ inline void adjust(const Step* step, const Output& output, const float* logits, float* adjusted,
                              u32 vocabulary) {
    each_token(logits, vocabulary, [&](u32 token, float logit) {
        const bool is_allowed =
            output.allowed_at == NONE || step->at<u32>(output.allowed_at)[token / 32] >> token % 32 & 1;
        adjusted[token] = is_allowed ? logit : __uint_as_float(0xff800000);
    });
    __syncthreads();
    const LogitAdjustment* all = step->at<LogitAdjustment>(output.adjustments_at);
    for (u32 first = threadIdx.x; first < output.adjustment_count; first += SAMPLE_THREADS) {
        // The thread with a token's first adjustment applies all of them.
        const u32 token = all[first].token;
        if ((first > 0 && all[first - 1].token == token) || adjusted[token] < -LARGEST_FLOAT) continue;
        float logit = adjusted[token];
        for (u32 index = first; index < output.adjustment_count && all[index].token == token; index++) {
            logit = (logit > 0.0f ? logit / all[index].penalty : logit * all[index].penalty) + all[index].bias;
            logit = fminf(fmaxf(logit, -LARGEST_FLOAT), LARGEST_FLOAT);
        }
        adjusted[token] = logit;
    }
    __syncthreads();
}

// The largest weight at which the tokens that weigh at least as much reach `target`, in number or in mass. It finds
// one byte at a time. Tokens whose byte is zero are most of them, and need no counting.
__device__ inline u32 threshold(const u32* weights, u32 vocabulary, bool by_mass, u64 target) {
    __shared__ u64 bins[256];
    u32 found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256) bins[threadIdx.x] = 0;
        __syncthreads();
        each_token(weights, vocabulary, [&](u32, u32 weight) {
            const u32 byte = (weight ^ found) >> shift;
            if (byte > 0 && byte < 256) add_atomically(&bins[byte], by_mass ? weight : 1);
        });
        __syncthreads();
        u32 byte = 255;
        for (; byte > 0 && bins[byte] < target; byte--) target -= bins[byte];
        found |= byte << shift;
        __syncthreads();
    }
    return found;
}

// Of this thread's tokens.
__device__ inline u64 own_mass(const u32* weights, u32 vocabulary, u32 floor) {
    u64 mass = 0;
    each_token(weights, vocabulary, [&](u32, u32 weight) { mass += weight >= floor ? weight : 0; });
    return mass;
}

// As in sampling/src/noise.rs, but rounded to f32. It keeps its precision near zero, where unlikely tokens win.
__device__ inline float uniform(const Output& output, u32 token) {
    u64 word = ((u64)output.noise_key[1] << 32 | output.noise_key[0]) + token * 0x9e3779b97f4a7c15ull;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9ull;
    word = (word ^ word >> 27) * 0x94d049bb133111ebull;
    return ((float)((word ^ word >> 31) >> 12) + 0.5f) * (1.0f / (1ull << 52));
}

// Tokens that tie with the last one to pass a filter pass too.
__device__ inline u32 draw(const Output& output, const u32* weights, u32 vocabulary, u32 likeliest) {
    u32 floor = output.params.top_k > 0 && output.params.top_k < vocabulary
                    ? threshold(weights, vocabulary, false, output.params.top_k)
                    : 0;
    if (output.params.top_p < 1.0f) {
        const u64 target =
            (u64)((double)output.params.top_p * block_reduce<true>(own_mass(weights, vocabulary, floor)));
        floor = max(floor, threshold(weights, vocabulary, true, max(target, 1ull)));
    }
    floor = max(floor, (u32)(output.params.min_p * FULL_WEIGHT));

    // Gumbel-max: the least exponential noise for its weight wins. The likeliest token passes every filter, so all
    // threads start from it. The noise exceeds its uniform number, so few tokens need the logarithm.
    u32 winner = likeliest;
    float least = -log1pf(-uniform(output, likeliest)) * (1.0f / FULL_WEIGHT);
    each_token(weights, vocabulary, [&](u32 token, u32 weight) {
        if (weight < max(floor, 1u)) return;
        const float number = uniform(output, token);
        if (number >= least * weight) return;
        const float score = -log1pf(-number) * reciprocal(weight);
        if (score < least) winner = token, least = score;
    });
    return token_of(block_reduce<false>((u64)~__float_as_uint(least) << 32 | ~winner));
}

__device__ inline u32 choose(const SampleArgs& args, const Output& output, const float* logits, u32 likeliest) {
    if (output.given != NONE) return output.given;
    const u32 vocabulary = args.vocabulary;
    u32* scratch = args.scratch + (u64)blockIdx.x * args.stride;
    if (output.adjustment_count > 0 || output.allowed_at != NONE) {
        adjust(args.step, output, logits, (float*)scratch, vocabulary);
        logits = (const float*)scratch;
        const u64 highest = best(logits, vocabulary, rank(LARGEST_FLOAT, 0));
        if (highest == 0) return NONE;
        likeliest = token_of(highest);
    }
    if (output.params.temperature < TEMPERATURE_MIN) return likeliest;
    const float peak = logits[likeliest];
    // Nobody may overwrite the peak before everybody has read it.
    __syncthreads();
    const float coldness = 1.0f / output.params.temperature;
    each_token(logits, vocabulary, [&](u32 token, float logit) { scratch[token] = weigh(logit, peak, coldness); });
    return draw(output, scratch, vocabulary, likeliest);
}

// One block for each output.
KERNEL(sample, SampleArgs, SAMPLE_THREADS, 1) {
    wait_for_previous_kernel();
    if (blockIdx.x >= args.step->rows[1]) return;
    const Output output = args.step->at<Output>(args.step->outputs_at)[blockIdx.x];
    const float* logits = args.logits + (u64)blockIdx.x * args.stride;
    const u32 vocabulary = args.vocabulary;
    Scored* scored = ((Choice*)(args.results + args.step->checksums))[blockIdx.x].tokens;

    u64 highest = best(logits, vocabulary, ~0ull);
    const u32 chosen = highest >> 32 == NONE ? NONE : choose(args, output, logits, token_of(highest));
    if (threadIdx.x == 0) scored[0].token = chosen;
    if (chosen == NONE || output.logprobs == NONE) return;

    const float peak = logits[token_of(highest)];
    u64 mass = 0;
    each_token(logits, vocabulary, [&](u32, float logit) { mass += weigh(logit, peak, 1.0f); });
    const float log_total = logf((float)block_reduce<true>(mass) / FULL_WEIGHT);
    if (threadIdx.x == 0) scored[0].logprob = logits[chosen] - peak - log_total;
    for (u32 place = 1; place <= output.logprobs; place++) {
        if (place > 1) highest = best(logits, vocabulary, highest - 1);
        if (threadIdx.x == 0) scored[place] = {token_of(highest), logits[token_of(highest)] - peak - log_total};
    }
}
