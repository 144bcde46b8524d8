// Steps between two matmuls that treat each column apart. A row is a token, and a thread computes four numbers. Both
// grids are (rows, pieces of a row), and either of `results` and `quantized` may be null.

#include "quantized.cuh"

// results = values * sigmoid(gates)
extern "C" __global__ void sigmoid_gate(
    const float4* __restrict__ values, const float4* __restrict__ gates, float4* __restrict__ results,
    unsigned* __restrict__ quantized, int quads
) {
    const int row = blockIdx.x, thread = blockIdx.y * blockDim.x + threadIdx.x, quad = min(thread, quads - 1);
    const float4 value = values[row * quads + quad], gate = gates[row * quads + quad];
    const float4 result = {value.x * sigmoid(gate.x), value.y * sigmoid(gate.y), value.z * sigmoid(gate.z), value.w * sigmoid(gate.w)};
    store_four(result, results, quantized, row, quad, gridDim.x, quads, thread == quad);
}

// DFlash 2's convolution along a block, with zeros before it:
//     results[i] = sum((base[side, t] + kernels[i, side, t, each column's group]) * values[i - t] for each tap t)
extern "C" __global__ void block_conv(
    const float* __restrict__ values, const float* __restrict__ kernels, const float* __restrict__ base,
    float4* __restrict__ results, unsigned* __restrict__ quantized, int width, int taps, int group_size, int side
) {
    const int row = blockIdx.x, thread = blockIdx.y * blockDim.x + threadIdx.x, quad = min(thread, width / 4 - 1);
    const int groups = width / group_size;
    base += side * taps * width, kernels += (2 * row + side) * taps * groups;
    float sums[4] = {};
    for (int tap = 0; tap < min(taps, row + 1); ++tap) {
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const int column = 4 * quad + at;
            const float weight = base[tap * width + column] + kernels[tap * groups + column / group_size];
            sums[at] = fmaf(weight, values[(row - tap) * width + column], sums[at]);
        }
    }
    store_four({sums[0], sums[1], sums[2], sums[3]}, results, quantized, row, quad, gridDim.x, width / 4, thread == quad);
}
