// Everything between two matmuls, in one kernel: the residual addition, the RMS norm, and quantization to int8. A row
// is a token. norm.py defines THREADS.

#include "quantized.cuh"

__device__ inline float4 scaled(float4 values, float factor, float4 weights) {
    return {values.x * factor * weights.x, values.y * factor * weights.y, values.z * factor * weights.z, values.w * factor * weights.w};
}

template <typename Load>
__device__ inline float inverse_rms(Load load, int width, float epsilon) {
    float squares = 0;
#pragma unroll 4
    for (int quad = threadIdx.x; quad < width / 4; quad += THREADS) {
        const float4 values = load(quad);
        squares += values.x * values.x + values.y * values.y + values.z * values.z + values.w * values.w;
    }
    return 1 / sqrtf(block_sum<THREADS>(squares) / width + epsilon);
}

//     sums      = (inputs + rms_norm(updates, update_weights)) * scalar
//     normed    = rms_norm(sums, weights)
//     quantized = int8(normed)
//
// Any pointer but `inputs` may be null, which leaves its step out. A row of `normed` and of `quantized` has
// `output_width` numbers, and is written from `first_column` on. The grid is (rows, pieces of a row). Each piece
// computes the norms over the whole row, so several pieces are worthwhile only without a norm.
extern "C" __global__ void __launch_bounds__(THREADS) normalize(
    const float4* __restrict__ inputs, const float4* __restrict__ updates, const float4* __restrict__ update_weights,
    const float4* __restrict__ weights, const float* __restrict__ scalar, float4* __restrict__ sums,
    float4* __restrict__ normed, unsigned* __restrict__ quantized, int width, int output_width, int first_column, float epsilon
) {
    const int row = blockIdx.x, quads = width / 4, start = row * quads;
    const auto update_at = [&](int quad) { return updates[start + quad]; };
    const float update_factor = update_weights ? inverse_rms(update_at, width, epsilon) : 1, scale = scalar ? *scalar : 1;
    const auto sum_at = [&](int quad) {
        const float4 input = inputs[start + quad];
        if (!updates) return input;
        const float4 update = update_weights ? scaled(update_at(quad), update_factor, update_weights[quad]) : update_at(quad);
        return float4{(input.x + update.x) * scale, (input.y + update.y) * scale, (input.z + update.z) * scale, (input.w + update.w) * scale};
    };
    const float factor = weights ? inverse_rms(sum_at, width, epsilon) : 1;

    // All lanes must take part in the shuffles, so lanes past the end repeat the last four numbers and store nothing.
    const int lane = threadIdx.x % 32;
    for (int first = blockIdx.y * THREADS + threadIdx.x - lane; first < quads; first += gridDim.y * THREADS) {
        const bool wanted = first + lane < quads;
        const int quad = min(first + lane, quads - 1);
        const float4 sum = sum_at(quad), result = weights ? scaled(sum, factor, weights[quad]) : sum;
        if (sums && wanted) sums[start + quad] = sum;
        if (normed && wanted) normed[(row * output_width + first_column) / 4 + quad] = result;
        if (quantized) quantize_four(result, quantized, row, first_column + 4 * quad, gridDim.x, output_width / BLOCK, wanted);
    }
}

// Gemma 4's input to a layer's third step, from that layer's `width` columns of `projected` and of `embeddings`:
//     results = gelu(gates) * (rms_norm(projected, weights) + sqrt(width) * embeddings) / sqrt(2)
//
// Rows of those two are `stride` numbers apart. A thread block handles one row, and either output may be null.
extern "C" __global__ void __launch_bounds__(THREADS) per_layer_gate(
    const float4* __restrict__ gates, const float4* __restrict__ projected, const float4* __restrict__ embeddings,
    const float4* __restrict__ weights, float4* __restrict__ results, unsigned* __restrict__ quantized,
    int width, int stride, float epsilon
) {
    const int row = blockIdx.x, quads = width / 4, lane = threadIdx.x % 32;
    projected += row * (stride / 4), embeddings += row * (stride / 4);
    const float factor = inverse_rms([&](int quad) { return projected[quad]; }, width, epsilon), root = sqrtf(width);
    const auto gated = [=](float gate, float normed, float embedding) { return gelu(gate) * (normed + root * embedding) * 0.707106781f; };
    for (int first = threadIdx.x - lane; first < quads; first += THREADS) {
        const int quad = min(first + lane, quads - 1);
        const float4 gate = gates[row * quads + quad], normed = scaled(projected[quad], factor, weights[quad]), own = embeddings[quad];
        const float4 result = {gated(gate.x, normed.x, own.x), gated(gate.y, normed.y, own.y), gated(gate.z, normed.z, own.z), gated(gate.w, normed.w, own.w)};
        store_four(result, results, quantized, row, quad, gridDim.x, quads, first + lane < quads);
    }
}
