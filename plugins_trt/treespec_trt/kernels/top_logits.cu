// Finds each token's largest logits and the logsumexp of all its logits, so that the host need not read them all. A row
// is a token. `top_parts` does this within each part of a row, and `top_merge` combines the parts.
//
// top_logits.py defines THREADS, PART (the number of logits in a part), MAX_PARTS and MAX_TOP. Rows before
// `*first_scored` are skipped. `first_scored` and `temperature` may be null. A row's temperature is at `row *
// temperature_step`, so a step of 0 gives all rows the same.

#include "ranking.cuh"

// The grid is (parts, rows). `keys` is [rows, top, parts], so each row begins with the largest key of every part.
// `sums` is [rows, parts], and gets each part's sum of exponentials, relative to that part's largest logit.
extern "C" __global__ void __launch_bounds__(THREADS) top_parts(
    const float* __restrict__ logits, const int* __restrict__ first_scored, const float* __restrict__ temperature,
    Key* __restrict__ keys, float* __restrict__ sums, int width, int top, int temperature_step
) {
    __shared__ float best;
    const int part = blockIdx.x, parts = gridDim.x, row = blockIdx.y, first = part * PART, count = min(PART, width - first);
    if (first_scored && row < *first_scored) return;
    logits += static_cast<long long>(row) * width + first;
    keys += row * top * parts + part;
    for (int rank = count + threadIdx.x; rank < top; rank += THREADS) keys[rank * parts] = 0;
    select_largest<MAX_TOP * PART / THREADS>(
        count, top, [&](int at) { return key_of(logits[at], first + at); },
        [&](int rank, Key key) {
            keys[rank * parts] = key;
            if (rank == 0) best = value_of(key);
        });
    const float inverse_temperature = temperature ? 1 / temperature[row * temperature_step] : 1;
    float sum = 0;
#pragma unroll 4
    for (int at = threadIdx.x; at < count; at += THREADS) sum += expf((logits[at] - best) * inverse_temperature);
    sum = block_sum<THREADS>(sum);
    if (threadIdx.x == 0) sums[row * parts + part] = sum;
}

// A thread block handles one row. `token_ids`, unless it is null, has the id to give for each logit.
extern "C" __global__ void __launch_bounds__(THREADS) top_merge(
    const Key* __restrict__ keys, const float* __restrict__ sums, const int* __restrict__ first_scored,
    const float* __restrict__ temperature, const float* __restrict__ token_ids, int* __restrict__ top_ids,
    float* __restrict__ top_logits, float* __restrict__ logsumexps, int parts, int top, int temperature_step
) {
    __shared__ float best;
    const int row = blockIdx.x;
    if (first_scored && row < *first_scored) return;
    keys += row * top * parts;
    select_largest<MAX_TOP * MAX_TOP * MAX_PARTS / THREADS>(
        top * parts, top, [&](int at) { return keys[at]; },
        [&](int rank, Key key) {
            top_ids[row * top + rank] = token_ids ? static_cast<int>(token_ids[index_of(key)]) : index_of(key);
            top_logits[row * top + rank] = value_of(key);
            if (rank == 0) best = value_of(key);
        });
    const float divisor = temperature ? temperature[row * temperature_step] : 1;
    const int part = threadIdx.x;
    const float total = block_sum<THREADS>(part < parts ? sums[row * parts + part] * expf((value_of(keys[part]) - best) / divisor) : 0);
    if (threadIdx.x == 0) logsumexps[row] = best / divisor + logf(total);
}
