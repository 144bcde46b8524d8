// The kernels around the matmuls of a mixture of experts: `route` chooses each token's experts, `group_by_expert` sorts
// the choices for the matmuls, and `combine` adds up the experts' results. A row is a token, and its result does not
// depend on the other rows.
//
// experts.py defines THREADS and MAX_EXPERTS.

#include "ranking.cuh"
#include "matmul.cuh"

// Excludes the experts outside the `kept` best groups, by setting their keys to 0. A group is scored by the sum of its
// two best experts. These are the router's groups, as in DeepSeek-V3, and have nothing to do with ExpertGroup.
__device__ inline void keep_best_groups(Key* keys, int experts, int groups, int kept) {
    __shared__ Key group_keys[MAX_EXPERTS / 2];
    const int size = experts / groups;
    for (int group = threadIdx.x; group < groups; group += THREADS) {
        Key best = 0, second = 0;
        for (int at = group * size; at < (group + 1) * size; ++at) {
            if (keys[at] > best) second = best, best = keys[at];
            else if (keys[at] > second) second = keys[at];
        }
        group_keys[group] = key_of(value_of(best) + value_of(second), group);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        if (rank_among(group_keys, groups, group_keys[expert / size]) >= kept) keys[expert] = 0;
    }
    __syncthreads();
}

// Writes each row's chosen experts, best first, and their weights. Both are [rows, chosen]. A thread block handles one
// row. `bias` may be null. It affects which experts are chosen, but not their weights. `expert_scales` may be
// null too, and multiplies the weights after they are normalized.
extern "C" __global__ void __launch_bounds__(THREADS) route(
    const float* __restrict__ logits, const float* __restrict__ bias, const float* __restrict__ expert_scales,
    int* __restrict__ choices, float* __restrict__ weights, int experts, int chosen, int groups, int kept_groups,
    int is_sigmoid, int normalizes, float scale
) {
    __shared__ float scores[MAX_EXPERTS], chosen_scores[MAX_EXPERTS];
    __shared__ Key keys[MAX_EXPERTS];
    logits += blockIdx.x * experts, choices += blockIdx.x * chosen, weights += blockIdx.x * chosen;
    float peak = logits[0], total = 0;
    for (int expert = 1; expert < experts && !is_sigmoid; ++expert) peak = fmaxf(peak, logits[expert]);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        total += scores[expert] = is_sigmoid ? sigmoid(logits[expert]) : expf(logits[expert] - peak);
    }
    total = is_sigmoid ? 1 : block_sum<THREADS>(total);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        scores[expert] /= total;
        keys[expert] = key_of(scores[expert] + (bias ? bias[expert] : 0), expert);
    }
    __syncthreads();
    if (kept_groups < groups) keep_best_groups(keys, experts, groups, kept_groups);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        const int rank = rank_among(keys, experts, keys[expert]);
        if (rank < chosen) choices[rank] = expert, chosen_scores[rank] = scores[expert];
    }
    __syncthreads();
    float chosen_total = 1e-20f;
    for (int rank = 0; rank < chosen; ++rank) chosen_total += chosen_scores[rank];
    for (int rank = threadIdx.x; rank < chosen; rank += THREADS) {
        weights[rank] = chosen_scores[rank] * (scale / (normalizes ? chosen_total : 1)) * (expert_scales ? expert_scales[choices[rank]] : 1);
    }
}

// Sorts the choices into ExpertGroups, and marks the rest of the `capacity` groups as empty. It runs as one thread
// block. The groups of one expert are neighbours, so that all but the first find that expert's weights in L2.
extern "C" __global__ void __launch_bounds__(THREADS) group_by_expert(
    const int* __restrict__ choices, ExpertGroup* __restrict__ groups, int rows, int chosen, int experts, int capacity
) {
    __shared__ int counts[MAX_EXPERTS], first_groups[MAX_EXPERTS], placed[MAX_EXPERTS];
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) counts[expert] = placed[expert] = 0;
    for (int group = threadIdx.x; group < capacity; group += THREADS) groups[group].count = 0;
    __syncthreads();
    for (int choice = threadIdx.x; choice < rows * chosen; choice += THREADS) atomicAdd(&counts[choices[choice]], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        int first = 0;
        for (int earlier = 0; earlier < expert; ++earlier) first += (counts[earlier] + GROUP_ROWS - 1) / GROUP_ROWS;
        first_groups[expert] = first;
    }
    __syncthreads();
    // The order of an expert's rows depends on the threads' timing. That changes no result, since rows are independent.
    for (int choice = threadIdx.x; choice < rows * chosen; choice += THREADS) {
        const int expert = choices[choice], place = atomicAdd(&placed[expert], 1);
        ExpertGroup& group = groups[first_groups[expert] + place / GROUP_ROWS];
        group.rows[place % GROUP_ROWS] = choice / chosen, group.choices[place % GROUP_ROWS] = choice;
        if (place % GROUP_ROWS == 0) group.expert = expert, group.count = min(counts[expert] - place, GROUP_ROWS);
    }
}

// Adds up each row's weighted results in the order of its choices, and then adds `shared`, the result of the shared
// expert, unless that is null. With a `shared_gate`, that result is multiplied by sigmoid(dot(inputs, shared_gate)). The
// grid is (rows, pieces of a row).
extern "C" __global__ void __launch_bounds__(THREADS) combine(
    const float* __restrict__ results, const float* __restrict__ weights, const float* __restrict__ shared,
    const float* __restrict__ inputs, const float* __restrict__ shared_gate, float* __restrict__ mixed, int chosen, int width
) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    float gate = 1;
    if (shared_gate) {
        float dot = 0;
        for (int at = threadIdx.x; at < width; at += THREADS) dot = fmaf(inputs[row * width + at], shared_gate[at], dot);
        gate = sigmoid(block_sum<THREADS>(dot));
    }
    if (column >= width) return;
    float sum = 0;
    for (int choice = row * chosen; choice < (row + 1) * chosen; ++choice) sum += weights[choice] * results[choice * width + column];
    mixed[row * width + column] = shared ? sum + gate * shared[row * width + column] : sum;
}
