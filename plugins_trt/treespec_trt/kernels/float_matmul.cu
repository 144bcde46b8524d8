// A matmul with an fp32 matrix, without tensor cores. It is for routers, and for matrices that export leaves
// unquantized because their width is not a multiple of 64. A row is a token. A warp computes two outputs for up to
// eight rows.

#include "matmul.cuh"

__device__ inline float dot(float left, float right) { return left * right; }
__device__ inline float dot(float4 left, float4 right) { return left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w; }

// Adds this lane's share of the dot products to `sums`. A row and an output's weights are each `length` vectors long.
template <typename Vector, typename RowAt>
__device__ inline void accumulate(RowAt row_at, int count, const float* even, const float* odd, int length, float2 (&sums)[GROUP_ROWS]) {
#pragma unroll 4
    for (int at = threadIdx.x % 32; at < length; at += 32) {
        const Vector weights[2] = {reinterpret_cast<const Vector*>(even)[at], reinterpret_cast<const Vector*>(odd)[at]};
#pragma unroll
        for (int index = 0; index < GROUP_ROWS; ++index) {
            if (index >= count) break;
            const Vector values = reinterpret_cast<const Vector*>(row_at(index))[at];
            sums[index] = {sums[index].x + dot(values, weights[0]), sums[index].y + dot(values, weights[1])};
        }
    }
}

// `inputs` is [rows, width], and `matrix` is [outputs, width], or a stack of such matrices for experts. The grid is
// (groups of eight rows, pairs of outputs / warps). The other arguments mean what they do for `matmul` in matmul.cu.
extern "C" __global__ void float_matmul(
    const float* __restrict__ inputs, const float* __restrict__ matrix, const float* __restrict__ bias,
    const ExpertGroup* __restrict__ expert_groups, float* __restrict__ results,
    int rows, int width, int outputs, int gate, int reads_choices, float cap
) {
    const ExpertGroup* group = expert_groups ? expert_groups + blockIdx.x : nullptr;
    const int first_row = blockIdx.x * GROUP_ROWS, count = group ? group->count : min(GROUP_ROWS, rows - first_row);
    const int output = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * 2;
    if (output >= outputs || count == 0) return;
    const float* even = matrix + static_cast<long long>((group ? group->expert * outputs : 0) + output) * width;
    const float* odd = output + 1 < outputs ? even + width : even;
    const auto row_at = [&](int index) { return inputs + (group ? group->source(index, reads_choices) : first_row + index) * width; };
    if (group && bias) bias += group->expert * outputs;
    float2 sums[GROUP_ROWS] = {};
    if (width % 4 == 0) accumulate<float4>(row_at, count, even, odd, width / 4, sums);
    else accumulate<float>(row_at, count, even, odd, width, sums);
#pragma unroll
    for (int index = 0; index < GROUP_ROWS; ++index) {
        if (index >= count) break;
        const float2 pair = {warp_sum(sums[index].x), warp_sum(sums[index].y)};
        const int row = group ? group->choices[index] : first_row + index;
        if (threadIdx.x % 32 == 0) store_pair(pair, results, row, outputs, output, outputs, bias, gate, cap);
    }
}
