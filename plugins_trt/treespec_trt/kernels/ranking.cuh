// Top-k selection within a thread block. Ties go to the lower index, whatever the order in which the threads run.
#pragma once
#include "common.cuh"

// A float and its index, packed into an integer that sorts by the float, and then by the lower index. Even NaNs get
// distinct keys, so ranks are always a permutation. No number gets the key 0, which therefore marks an empty entry.
using Key = unsigned long long;

__device__ inline Key key_of(float value, int index) {
    const int bits = __float_as_int(value + 0.0f);  // adding zero turns -0 into 0
    return static_cast<Key>(static_cast<unsigned>(bits < 0 ? ~bits : bits | 0x80000000)) << 32 | ~static_cast<unsigned>(index);
}

__device__ inline int index_of(Key key) { return ~static_cast<unsigned>(key); }

__device__ inline float value_of(Key key) {
    const int bits = static_cast<int>(key >> 32);
    return __int_as_float(bits < 0 ? bits & 0x7FFFFFFF : ~bits);
}

// Returns how many of the keys are larger than `key`.
__device__ inline int rank_among(const Key* keys, int count, Key key) {
    int rank = 0;
#pragma unroll 8
    for (int at = 0; at < count; ++at) rank += keys[at] > key;
    return rank;
}

// Calls `take(rank, key)` once for each of the `wanted` largest keys among `key_at(0)` to `key_at(count - 1)`, ignoring
// zeros. The whole thread block must call it.
//
// Each thread first finds the largest of its own keys. The `wanted`-th largest of those maxima is a threshold that at
// least `wanted` keys reach, and usually few more. Only these candidates are then ranked against each other. CAPACITY
// must be at least wanted * ceil(count / THREADS), which is the most candidates that there can be.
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
