// What the quantized matmul and the fp32 matmul share: finding an expert's rows, and the epilogue. A row is a token.
#pragma once
#include "common.cuh"

constexpr int GROUP_ROWS = 8;  // the number of columns in the tensor cores' second operand

// Up to eight rows that chose the same expert. A *choice* is a pair of a row and one of its experts. Its index is row *
// chosen + rank, where `rank` counts that row's experts from the best.
struct ExpertGroup {
    int expert;
    int count;  // 0 in an unused group
    int rows[GROUP_ROWS];
    int choices[GROUP_ROWS];

    // Returns the row of the activations for a member of the group. An index past the last member gives the last one's.
    __device__ int source(int index, bool by_choice) const { return (by_choice ? choices : rows)[min(index, count - 1)]; }
};

enum Gate { NO_GATE, SILU, GELU, SWIGLU_OAI };

// Finishes and stores the results for `output` and `output + 1`, in a row of `width` outputs. It adds the bias, if
// there is one. With a gate, the pair is the gate and the up projection, and gives one result, and `cap` is the
// limit of SWIGLU_OAI. Without one, both get the soft cap, and the second is stored only if it is before `end`.
__device__ inline void store_pair(
    float2 pair, float* results, long long row, int width, int output, int end, const float* bias, int gate, float cap
) {
    const auto capped = [=](float value) { return cap > 0 ? cap * tanhf(value / cap) : value; };
    if (bias) pair = {pair.x + bias[output], pair.y + bias[min(output + 1, end - 1)]};
    if (gate == SWIGLU_OAI) {  // unlike fminf, the comparisons keep a NaN
        const float x = pair.x > cap ? cap : pair.x, up = pair.y > cap ? cap : pair.y < -cap ? -cap : pair.y;
        results[(row * width + output) / 2] = x * sigmoid(1.702f * x) * (up + 1);
    } else if (gate) {
        results[(row * width + output) / 2] = (gate == GELU ? gelu(pair.x) : pair.x * sigmoid(pair.x)) * pair.y;
    } else {
        results[row * width + output] = capped(pair.x);
        if (output + 1 < end) results[row * width + output + 1] = capped(pair.y);
    }
}
