// The beam search that turns a block drafter's logits into a draft tree.
//
// A block drafter predicts all depths at once, so its logits at one depth do not depend on the token chosen at the
// depth before. A small *correction head* adds that dependence, from the path's GRU state (Domino) or from its last
// token (a Markov head, as in DSpark). DFlash 2's selector is a Markov head with a gate for each depth, from
// `compute_gates`. At each depth, search.py launches `half_matmul` and `step_gru` if the head has a GRU, then
// `list_children`, and then `choose_beams`.
//
// search.py defines THREADS, BEAMS, CHILDREN, CANDIDATES and DEAD, the score that marks an unused beam or child. The
// head's inputs are fp16 [BEAMS, stride]. Like its matrices, they are padded with zeros to their stride.

#include "quantized.cuh"
#include "ranking.cuh"

// The search's arguments: the root's token, how many beams to keep, and how many children of each beam may compete.
struct Request {
    int root, beams, children;
};

// Chooses the next beams among the children of all beams, and gathers the correction head's inputs for them: the
// embedding of each beam's token, and its parent's state. A thread block handles one beam.
//
// `ids` and `log_probs` describe the children, [BEAMS, CHILDREN]. `earlier_scores` has their parents' scores, or is
// null if the root is the only parent. A null `ids` starts the search, and gives every beam the root's token and a
// state of zeros. The `states` are `states_stride` apart. A Markov head has no states, and a `parents_stride` of 0.
extern "C" __global__ void __launch_bounds__(THREADS) choose_beams(
    const Request* __restrict__ request, const int* __restrict__ ids, const float* __restrict__ log_probs,
    const float* __restrict__ earlier_scores, int* __restrict__ chosen, float* __restrict__ scores,
    const uint4* __restrict__ table, Half* __restrict__ embedded, const Half* __restrict__ states, Half* __restrict__ parents,
    int table_bits, int vocab, int table_width, int embedded_stride, int state_size, int states_stride, int parents_stride
) {
    __shared__ int child;
    const int beam = blockIdx.x;
    if (ids) {
        const auto path_key = [&](int at) {
            const float before = earlier_scores ? earlier_scores[at / CHILDREN] : at < CHILDREN ? 0 : DEAD;
            return key_of(log_probs[at] + (at % CHILDREN < request->children ? 0 : DEAD) + before, at);
        };
        select_largest<BEAMS * BEAMS * CHILDREN / THREADS>(BEAMS * CHILDREN, BEAMS, path_key, [&](int rank, Key key) {
            if (rank == beam) child = chosen[beam] = index_of(key), scores[beam] = value_of(key) + (beam < request->beams ? 0 : DEAD);
        });
    }
    const int token = ids ? ids[child] : request->root;
    for (int at = threadIdx.x; at < embedded_stride; at += THREADS) {
        embedded[beam * embedded_stride + at] = at < table_width ? to_half(Table{table, table_bits, vocab, table_width}.at(token, at)) : 0;
    }
    for (int at = threadIdx.x; at < parents_stride; at += THREADS) {
        parents[beam * parents_stride + at] = ids && at < state_size ? states[child / CHILDREN * states_stride + at] : 0;
    }
}

// Computes results [BEAMS, outputs] = inputs [BEAMS, width] x matrix [outputs, width]^T, in fp16 on tensor cores.
//
// A thread block computes 16 outputs, and its warps divide the inputs among them in steps of 32. A lane loads eight
// consecutive inputs of each operand, which is not the order that the tensor cores expect. But both operands are
// permuted alike, so the dot products are right.
extern "C" __global__ void __launch_bounds__(THREADS) half_matmul(
    const uint4* __restrict__ inputs, const uint4* __restrict__ matrix, float* __restrict__ results, int width
) {
    constexpr int WARPS = THREADS / 32;
    __shared__ float parts[WARPS][BEAMS][16 + 4];  // the padding avoids bank conflicts
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, chunks = width / 8;
    matrix += (16 * blockIdx.x + g) * chunks;
    float sums[BEAMS / 8][4] = {};
#pragma unroll 4
    for (int step = warp; step < width / 32; step += WARPS) {
        const uint4 upper = load_streaming(matrix + 4 * step + t), lower = load_streaming(matrix + 8 * chunks + 4 * step + t);
        const unsigned first[4] = {upper.x, lower.x, upper.y, lower.y}, second[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int group = 0; group < BEAMS / 8; ++group) {
            const uint4 values = inputs[(8 * group + g) * chunks + 4 * step + t];
            multiply_add(sums[group], first, values.x, values.y);
            multiply_add(sums[group], second, values.z, values.w);
        }
    }
#pragma unroll
    for (int at = 0; at < BEAMS / 2; ++at) parts[warp][at / 4 * 8 + 2 * t + at % 2][g + at % 4 / 2 * 8] = sums[at / 4][at % 4];
    __syncthreads();
    for (int at = threadIdx.x; at < BEAMS * 16; at += THREADS) {
        float sum = 0;
#pragma unroll
        for (const auto& part : parts) sum += part[at / 16][at % 16];
        results[(at / 16 * gridDim.x + blockIdx.x) * 16 + at % 16] = sum;
    }
}

// Advances each beam's GRU by one step, and writes `joined`: the drafter's hidden state for this depth, followed by the
// beam's new state. A thread block handles one beam. `token_gates` and `state_gates` are the results of the GRU's two
// matmuls. Each has `gates_stride` floats for a beam, in the order reset, update, new.
extern "C" __global__ void __launch_bounds__(THREADS) step_gru(
    const float* __restrict__ token_gates, const float* __restrict__ state_gates, const Half* __restrict__ parents,
    const float* __restrict__ hidden, Half* __restrict__ joined,
    int size, int gates_stride, int parents_stride, int hidden_size, int joined_stride
) {
    const int beam = blockIdx.x;
    token_gates += beam * gates_stride, state_gates += beam * gates_stride;
    for (int column = threadIdx.x; column < joined_stride; column += THREADS) {
        float value = column < hidden_size ? hidden[column] : 0;
        if (const int at = column - hidden_size; at >= 0 && at < size) {
            const float reset = sigmoid(token_gates[at] + state_gates[at]);
            const float update = sigmoid(token_gates[size + at] + state_gates[size + at]);
            const float new_state = tanhf(token_gates[2 * size + at] + reset * state_gates[2 * size + at]);
            value = new_state + update * (from_half(parents[beam * parents_stride + at]) - new_state);
        }
        joined[beam * joined_stride + column] = to_half(value);
    }
}

// Computes gates [depths, stride] = hidden [depths, width] x matrix [stride, width]^T, where the matrix is fp16. A warp
// computes one gate, and the grid is (depths, stride / warps).
extern "C" __global__ void __launch_bounds__(THREADS) compute_gates(
    const float4* __restrict__ hidden, const uint2* __restrict__ matrix, float* __restrict__ gates, int width, int stride
) {
    const int depth = blockIdx.x, output = (blockIdx.y * THREADS + threadIdx.x) / 32, quads = width / 4;
    float sum = 0;
#pragma unroll 8
    for (int quad = threadIdx.x % 32; quad < quads; quad += 32) {
        const float4 values = hidden[depth * quads + quad];
        const uint2 weights = matrix[output * quads + quad];
        const float2 low = unpack_halves(weights.x), high = unpack_halves(weights.y);
        sum += values.x * low.x + values.y * low.y + values.z * high.x + values.w * high.y;
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) gates[depth * stride + output] = sum;
}

// Lists each beam's best CHILDREN among this depth's `count` best tokens, which are at most CANDIDATES. If they are fewer
// than CHILDREN, the other children are DEAD. A thread block handles one beam.
//
// A candidate's logit is corrected by the dot product of its row of `readout` with the beam's features. The features
// are SiLU(`mixed`) for a GRU head, and `embedded` for a Markov head, times any `gates`. The probabilities are then
// normalized over the candidates. If `readout` is null, they are neither corrected nor normalized again.
extern "C" __global__ void __launch_bounds__(THREADS) list_children(
    const int* __restrict__ top_ids, const float* __restrict__ top_logits, const float* __restrict__ log_total,
    const uint4* __restrict__ readout, const float* __restrict__ mixed, const Half* __restrict__ embedded,
    const float* __restrict__ gates, int* __restrict__ ids, float* __restrict__ log_probs,
    int readout_bits, int vocab, int rank, int features_stride, int count
) {
    constexpr int THREADS_PER_CANDIDATE = THREADS / CANDIDATES;
    __shared__ Key keys[CANDIDATES];
    const int beam = blockIdx.x, candidate = threadIdx.x / THREADS_PER_CANDIDATE;
    float correction = 0;
    for (int at = threadIdx.x % THREADS_PER_CANDIDATE; at < rank && readout && candidate < count; at += THREADS_PER_CANDIDATE) {
        const int place = beam * features_stride + at;
        const float feature = mixed ? mixed[place] * sigmoid(mixed[place]) : from_half(embedded[place]);
        correction += feature * (gates ? gates[at] : 1) * Table{readout, readout_bits, vocab, rank}.at(top_ids[candidate], at);
    }
    correction = warp_sum<THREADS_PER_CANDIDATE>(correction);
    const float logit = candidate < count ? top_logits[candidate] - *log_total + correction : DEAD;
    const bool is_leader = threadIdx.x % THREADS_PER_CANDIDATE == 0;
    if (is_leader) keys[candidate] = key_of(logit, candidate);
    __syncthreads();
    float best = logit;
    for (const Key key : keys) best = fmaxf(best, value_of(key));
    const float total = block_sum<THREADS>(is_leader ? expf(logit - best) : 0);
    if (const int place = is_leader ? rank_among(keys, CANDIDATES, keys[candidate]) : CHILDREN; place < CHILDREN) {
        ids[beam * CHILDREN + place] = top_ids[min(candidate, count - 1)];
        log_probs[beam * CHILDREN + place] = readout && candidate < count ? logit - best - logf(total) : logit;
    }
}
