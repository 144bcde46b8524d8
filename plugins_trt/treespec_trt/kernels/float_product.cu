// The product with an fp32 matrix, on plain cores: for a router, and for a matrix too odd in width to be quantised.
//
// float_product.py defines THREADS and ROWS, which a warp multiplies by one output's weights.

#include "common.cuh"

__device__ inline float dot(float left, float right) { return left * right; }
__device__ inline float dot(float4 left, float4 right) { return left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w; }

// Add this lane's share of the products of `count` rows with `weights`. All are `length` vectors long.
template <typename Vector>
__device__ inline void accumulate(const float* inputs, const float* weights, int length, int count, float (&sums)[ROWS]) {
#pragma unroll 4
    for (int at = threadIdx.x % 32; at < length; at += 32) {
        const Vector own = reinterpret_cast<const Vector*>(weights)[at];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            if (row < count) sums[row] += dot(reinterpret_cast<const Vector*>(inputs)[row * length + at], own);
        }
    }
}

// results [rows, outputs] = inputs [rows, width] x matrix [outputs, width], plus `bias` unless that is null.
// The grid is (groups of rows, outputs / warps).
extern "C" __global__ void __launch_bounds__(THREADS) float_product(
    const float* __restrict__ inputs, const float* __restrict__ matrix, const float* __restrict__ bias,
    float* __restrict__ results, int rows, int width, int outputs
) {
    const int first_row = blockIdx.x * ROWS, count = min(ROWS, rows - first_row), output = (blockIdx.y * THREADS + threadIdx.x) / 32;
    if (output >= outputs) return;
    inputs += first_row * width, matrix += static_cast<long long>(output) * width;
    float sums[ROWS] = {};
    if (width % 4 == 0) accumulate<float4>(inputs, matrix, width / 4, count, sums);
    else accumulate<float>(inputs, matrix, width, count, sums);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        if (row >= count) break;
        const float sum = warp_sum(sums[row]);
        if (threadIdx.x % 32 == 0) results[(first_row + row) * outputs + output] = bias ? sum + bias[output] : sum;
    }
}
