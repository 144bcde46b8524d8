// What surrounds the products of a mixture of experts. A row's result depends on that row alone.
//
// experts.py defines THREADS and MOST_EXPERTS.

#include "ranking.cuh"
#include "product.cuh"

// Bar the experts outside the `kept` best groups, by setting their keys to 0. A group's merit is the sum of its best two.
__device__ inline void keep_best_groups(Key* merits, int experts, int groups, int kept) {
    __shared__ Key group_merits[MOST_EXPERTS / 2];
    const int size = experts / groups;
    for (int group = threadIdx.x; group < groups; group += THREADS) {
        Key best = 0, second = 0;
        for (int at = group * size; at < (group + 1) * size; ++at) {
            if (merits[at] > best) second = best, best = merits[at];
            else if (merits[at] > second) second = merits[at];
        }
        group_merits[group] = key_of(value_of(best) + value_of(second), group);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        if (rank_among(group_merits, groups, group_merits[expert / size]) >= kept) merits[expert] = 0;
    }
    __syncthreads();
}

// Choose each row's experts, best first, and their weights: both [rows, chosen]. A thread block for each row.
// The scores are a softmax, or sigmoids. The bias, which may be null, steers the choice and not the weights.
extern "C" __global__ void __launch_bounds__(THREADS) route(
    const float* __restrict__ logits, const float* __restrict__ bias, int* __restrict__ choices, float* __restrict__ weights,
    int experts, int chosen, int groups, int kept_groups, int is_sigmoid, int normalizes, float scale
) {
    __shared__ float scores[MOST_EXPERTS], chosen_scores[MOST_EXPERTS];
    __shared__ Key merits[MOST_EXPERTS];
    logits += blockIdx.x * experts, choices += blockIdx.x * chosen, weights += blockIdx.x * chosen;
    float peak = logits[0], total = 0;
    for (int expert = 1; expert < experts && !is_sigmoid; ++expert) peak = fmaxf(peak, logits[expert]);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        total += scores[expert] = is_sigmoid ? sigmoid(logits[expert]) : expf(logits[expert] - peak);
    }
    total = is_sigmoid ? 1 : block_sum<THREADS>(total);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        scores[expert] /= total;
        merits[expert] = key_of(scores[expert] + (bias ? bias[expert] : 0), expert);
    }
    __syncthreads();
    if (kept_groups < groups) keep_best_groups(merits, experts, groups, kept_groups);
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        const int rank = rank_among(merits, experts, merits[expert]);
        if (rank < chosen) choices[rank] = expert, chosen_scores[rank] = scores[expert];
    }
    __syncthreads();
    float chosen_total = 1e-20f;
    for (int rank = 0; rank < chosen; ++rank) chosen_total += chosen_scores[rank];
    for (int rank = threadIdx.x; rank < chosen; rank += THREADS) {
        weights[rank] = chosen_scores[rank] * (scale / (normalizes ? chosen_total : 1));
    }
}

// Sort the choices by expert into groups, and mark the rest of the `capacity` groups as empty. One thread block.
// An expert's groups are neighbours, so that its later ones find its weights in L2.
extern "C" __global__ void __launch_bounds__(THREADS) group_by_expert(
    const int* __restrict__ choices, ExpertGroup* __restrict__ groups, int rows, int chosen, int experts, int capacity
) {
    __shared__ int counts[MOST_EXPERTS], first_groups[MOST_EXPERTS], placed[MOST_EXPERTS];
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
    // The order within an expert depends on the threads' timing. No result does, since each row is computed alone.
    for (int choice = threadIdx.x; choice < rows * chosen; choice += THREADS) {
        const int expert = choices[choice], place = atomicAdd(&placed[expert], 1);
        ExpertGroup& group = groups[first_groups[expert] + place / GROUP_ROWS];
        group.rows[place % GROUP_ROWS] = choice / chosen, group.choices[place % GROUP_ROWS] = choice;
        if (place % GROUP_ROWS == 0) group.expert = expert, group.count = min(counts[expert] - place, GROUP_ROWS);
    }
}

// Add up each row's weighted results in the order of its choices, and then `shared`, which may be null.
// The grid is (rows, pieces of a row).
extern "C" __global__ void __launch_bounds__(THREADS) combine(
    const float* __restrict__ results, const float* __restrict__ weights, const float* __restrict__ shared,
    float* __restrict__ mixed, int chosen, int width
) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    for (int choice = row * chosen; choice < (row + 1) * chosen; ++choice) sum += weights[choice] * results[choice * width + column];
    mixed[row * width + column] = shared ? sum + shared[row * width + column] : sum;
}
