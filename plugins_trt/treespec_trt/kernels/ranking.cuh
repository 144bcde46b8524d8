// Finding the largest of many numbers. Ties go to the lower index, whatever the order in which threads run.
#pragma once
#include "common.cuh"

// A number and its index, as an integer that orders like the pair. Even NaNs get distinct keys, so that ranks are
// always a permutation. No real key is 0.
using Key = unsigned long long;

__device__ inline Key key_of(float value, int index) {
    const int bits = __float_as_int(value + 0.0f);  // which turns -0 into 0
    return static_cast<Key>(static_cast<unsigned>(bits < 0 ? ~bits : bits | 0x80000000)) << 32 | ~static_cast<unsigned>(index);
}

__device__ inline int index_of(Key key) { return ~static_cast<unsigned>(key); }

__device__ inline float value_of(Key key) {
    const int bits = static_cast<int>(key >> 32);
    return __int_as_float(bits < 0 ? bits & 0x7FFFFFFF : ~bits);
}

// How many of the keys are larger.
__device__ inline int rank_among(const Key* keys, int count, Key key) {
    int rank = 0;
#pragma unroll 8
    for (int at = 0; at < count; ++at) rank += keys[at] > key;
    return rank;
}

// Call `take(rank, key)` once for each of the `wanted` largest of `key_at(0)` to `key_at(count - 1)`, zeros aside.
//
// The whole thread block must call it. At least `wanted` keys reach the `wanted`-th largest of the threads' own maxima,
// and usually few more do, so only those are ranked. CAPACITY must be at least wanted * ceil(count / THREADS).
template <int CAPACITY, typename KeyAt, typename Take>
__device__ inline void select_largest(int count, int wanted, KeyAt key_at, Take take) {
    __shared__ Key maxima[THREADS], candidates[CAPACITY], threshold;
    __shared__ int found;
    Key own = 0;
#pragma unroll 4
    for (int at = threadIdx.x; at < count; at += THREADS) {
        const Key key = key_at(at);
        own = key > own ? key : own;
    }
    maxima[threadIdx.x] = own;
    if (threadIdx.x == 0) threshold = 1, found = 0;
    __syncthreads();
    if (own && rank_among(maxima, THREADS, own) == wanted - 1) threshold = own;
    __syncthreads();
    for (int at = threadIdx.x; at < count && own >= threshold; at += THREADS) {
        if (const Key key = key_at(at); key >= threshold) candidates[atomicAdd(&found, 1)] = key;
    }
    __syncthreads();
    for (int at = threadIdx.x; at < found; at += THREADS) {
        if (const int rank = rank_among(candidates, found, candidates[at]); rank < wanted) take(rank, candidates[at]);
    }
    __syncthreads();
}
