// What the quantised product and the fp32 one share: how they find a mixture's rows, and how they finish their results.
#pragma once
#include "common.cuh"

constexpr int GROUP_ROWS = 8;  // the columns of the tensor cores' second operand

// Up to eight rows that chose the same expert. A *choice* is row * chosen + rank, for a row's chosen experts by rank.
struct ExpertGroup {
    int expert;
    int count;  // 0 in a group that is not needed
    int rows[GROUP_ROWS];
    int choices[GROUP_ROWS];

    // Where a member's activations are. An index past the last member gives the last one's.
    __device__ int source(int index, bool by_choice) const { return (by_choice ? choices : rows)[min(index, count - 1)]; }
};

enum Gate { NO_GATE, SILU, GELU };

// Add the bias, if there is one, to the products for `output` and the next, cap them, and store those before `end` in
// a row of `width`. With a gate, the first is the gate and the second the up projection, and they give one result.
__device__ inline void store_pair(
    float2 pair, float* results, long long row, int width, int output, int end, const float* bias, int gate, float cap
) {
    const auto capped = [=](float value) { return cap > 0 ? cap * tanhf(value / cap) : value; };
    if (bias) pair = {pair.x + bias[output], pair.y + bias[min(output + 1, end - 1)]};
    if (gate) {  // GELU is in its tanh form, and a tanh is a scaled sigmoid
        const float opening = sigmoid(gate == GELU ? pair.x * (1.59576912f + 0.0713548163f * pair.x * pair.x) : pair.x);
        results[(row * width + output) / 2] = pair.x * opening * pair.y;
    } else {
        results[row * width + output] = capped(pair.x);
        if (output + 1 < end) results[row * width + output + 1] = capped(pair.y);
    }
}
