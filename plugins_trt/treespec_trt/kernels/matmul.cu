// The matmul of int8 activations with a packed int4 or int8 matrix, on int8 tensor cores. A row is a token.
// quantized.cuh describes the layouts, and the terms *block*, *panel* and *tile*.
//
// With few rows, the time goes into reading the weights. So each weight is loaded once, straight into registers, and
// well before it is needed. A thread block computes PANELS x 16 outputs for GROUPS x 8 rows, and its eight warps divide
// the blocks of inputs among them.
//
// The dot product over one block is an exact integer. Each warp scales and adds its blocks in order, and then the
// warps' totals are added in order. That order depends only on the number of inputs, so a result has the same bits
// whatever the other rows, PANELS and GROUPS are.
//
// matmul.py defines PANELS, GROUPS, AHEAD (how many int4 tiles of each panel are being loaded at a time) and RESIDENT
// (how many thread blocks should fit on a multiprocessor). In the comments, a lane's number is 4g + t.

#include "quantized.cuh"
#include "matmul.cuh"

constexpr int WARPS = 8, ROWS = GROUPS * GROUP_ROWS;
constexpr float SKIPPED_RESULT = -1e30f;

// A lane's running sums. For each panel and group of rows, it has output 2g of rows 2t and 2t + 1, and then output 2g +
// 1 of those rows.
using Totals = float[PANELS][GROUPS][4];

// Where a lane finds the activations of its first group of rows, in the current block.
struct LaneActivations {
    const uint4* values;  // inputs 16t to 16t + 15 of row g
    const float* scales;  // the scale of row 2t
    int next_scale;       // the offset from there to the scale of row 2t + 1
    int rows;

    __device__ void advance(int blocks) { values += blocks * rows * (BLOCK / 16), scales += blocks * rows; }
};

// A tile of weights as the first operands of two mma instructions, with the scales of this lane's two outputs.
struct Operand {
    unsigned first[4], second[4];
    float2 scales;
};

// One lane's share of a tile of weights, as it is in memory.
template <int BITS>
struct Fragment {
    uint4 words[BITS / 4];
    unsigned scales;

    // An int4 weight is put in the high half of a byte, which keeps its sign and multiplies it by 16. `multiply`
    // divides the totals by 16 at the end.
    __device__ Operand unpack() const {
        if constexpr (BITS == 4) {
            constexpr unsigned HIGH = 0xF0F0F0F0;
            const uint4 both = words[0];
            return {{both.x << 4 & HIGH, both.z << 4 & HIGH, both.x & HIGH, both.z & HIGH},
                    {both.y << 4 & HIGH, both.w << 4 & HIGH, both.y & HIGH, both.w & HIGH}, unpack_halves(scales)};
        } else {
            const uint4 even = words[0], odd = words[1];
            return {{even.x, odd.x, even.y, odd.y}, {even.z, odd.z, even.w, odd.w}, unpack_halves(scales)};
        }
    }
};

// Adds one block of inputs to the totals. Each integer sum starts at ROUNDING_MAGIC_BITS, so that one float subtraction
// converts it to a float.
__device__ inline void multiply_block(const Operand (&operands)[PANELS], const LaneActivations& activations, Totals& totals) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const uint4 values = activations.values[group * GROUP_ROWS * (BLOCK / 16)];
        const float* group_scales = activations.scales + group * GROUP_ROWS;
        const float row_scales[2] = {group_scales[0], group_scales[activations.next_scale]};
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            int sums[4] = {ROUNDING_MAGIC_BITS, ROUNDING_MAGIC_BITS, ROUNDING_MAGIC_BITS, ROUNDING_MAGIC_BITS};
            multiply_add(sums, operands[panel].first, values.x, values.y);
            multiply_add(sums, operands[panel].second, values.z, values.w);
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const float scale = (at < 2 ? operands[panel].scales.x : operands[panel].scales.y) * row_scales[at % 2];
                totals[panel][group][at] = fmaf(__int_as_float(sums[at]) - ROUNDING_MAGIC, scale, totals[panel][group][at]);
            }
        }
    }
}

// Multiplies this warp's share of the blocks. `fragments` is a ring of DEPTH tiles for each panel, each of which is
// loaded DEPTH steps before its use. The loop needs no shared memory and no barrier.
template <int BITS>
__device__ inline void multiply(const uint4* matrix, int first_panel, int blocks, LaneActivations activations, Totals& totals) {
    constexpr int DEPTH = BITS == 4 ? AHEAD : (AHEAD + 1) / 2, SCALES_STEP = BITS == 4 ? PANEL / 2 : 0;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, stride = panel_chunks(BITS, blocks);
    const int begin = warp * blocks / WARPS, end = (warp + 1) * blocks / WARPS;
    matrix += static_cast<long long>(first_panel) * stride;
    const uint4* tiles = matrix + begin * tile_chunks(BITS) + lane;
    const unsigned* scales = reinterpret_cast<const unsigned*>(matrix + blocks * tile_chunks(BITS)) + begin * SCALES_STEP + lane / 4;
    activations.advance(begin);

    Fragment<BITS> fragments[DEPTH][PANELS];
    const auto fetch = [&](Fragment<BITS> (&into)[PANELS], int ahead) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
            for (int half = 0; half < BITS / 4; ++half) {
                into[panel].words[half] = load_streaming(tiles + panel * stride + ahead * tile_chunks(BITS) + 32 * half);
            }
            // In int8 an output has a single scale, so each fragment loads it only once.
            if (BITS == 4 || ahead < DEPTH) into[panel].scales = scales[4 * panel * stride + ahead * SCALES_STEP];
        }
    };
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
        if (begin + step < end) fetch(fragments[step], step);
    }
#pragma unroll 1
    for (int left = end - begin; left > 0; left -= DEPTH, tiles += DEPTH * tile_chunks(BITS), scales += DEPTH * SCALES_STEP) {
#pragma unroll
        for (int step = 0; step < DEPTH; ++step) {
            if (step >= left) break;
            Operand operands[PANELS];
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel) operands[panel] = fragments[step][panel].unpack();
            if (BITS == 4 && step + DEPTH < left) fetch(fragments[step], step + DEPTH);
            multiply_block(operands, activations, totals);
            // An int8 fragment is used as the operand without unpacking, so refilling it earlier would take twice the
            // registers.
            if (BITS == 8 && step + DEPTH < left) fetch(fragments[step], step + DEPTH);
            activations.advance(1);
        }
    }
    if constexpr (BITS == 4) {
#pragma unroll
        for (int at = 0; at < PANELS * GROUPS * 4; ++at) totals[at / 4 / GROUPS][at / 4 % GROUPS][at % 4] *= 1.0f / 16;
    }
}

// Adds up the warps' totals for one panel. Thread 8r + g gets outputs 2g and 2g + 1 of row r.
__device__ inline float2 sum_over_warps(const float (&totals)[GROUPS][4]) {
    __shared__ float2 parts[WARPS][ROWS][PANEL / 2 + 2];  // the padding avoids bank conflicts
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
        for (int at = 0; at < 2; ++at) {
            parts[threadIdx.x / 32][group * GROUP_ROWS + lane % 4 * 2 + at][lane / 4] = float2{totals[group][at], totals[group][at + 2]};
        }
    }
    __syncthreads();
    float2 sum = {0, 0};
    if (threadIdx.x >= ROWS * 8) return sum;
#pragma unroll
    for (const auto& part : parts) sum = {sum.x + part[threadIdx.x / 8][threadIdx.x % 8].x, sum.y + part[threadIdx.x / 8][threadIdx.x % 8].y};
    return sum;
}

// The grid is (tiles of rows, tiles of outputs). The rows vary fastest, so that a second tile of rows finds the weights
// in L2.
//
// - If `second_outputs` is above zero, `second` is another matrix, whose results follow those of `first` in each row.
// - With a `gate`, even outputs are the gate and odd ones the up projection, and each pair gives one result.
// - With `expert_groups`, GROUPS is 1, `first` stacks the experts' matrices, and a thread block handles one
//   ExpertGroup. The results have a row for each choice. So do the activations if `reads_choices` is set; otherwise
//   they have a row for each token.
// - `*first_scored` is the first row whose logits are needed. Tiles of rows that end before it are skipped.
// - `skipped` has a bit for each panel of `first`. A thread block whose panels are all marked reads no weights, and
//   gives SKIPPED_RESULT. That is finite, so that the difference of two such logits is a number.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) matmul(
    const unsigned* __restrict__ quantized, const uint4* __restrict__ first, const uint4* __restrict__ second,
    const float* __restrict__ bias, const ExpertGroup* __restrict__ expert_groups, const int* __restrict__ first_scored,
    const unsigned* __restrict__ skipped, float* __restrict__ results, int rows, int blocks, int first_outputs,
    int first_bits, int second_outputs, int second_bits, int gate, int reads_choices, float cap
) {
    const ExpertGroup* group = GROUPS == 1 && expert_groups ? expert_groups + blockIdx.x : nullptr;
    const int own_rows = blockIdx.x * ROWS;
    if (group ? group->count == 0 : first_scored && own_rows + ROWS <= *first_scored) return;

    // If the last tile has too few rows, it computes some rows twice. With one group it repeats the last row. With
    // several groups, which requires rows >= ROWS, it moves back to overlap the tile before. A lane's rows then stay a
    // fixed distance apart, which saves registers.
    const int first_row = GROUPS == 1 ? own_rows : min(own_rows, rows - ROWS);
    const auto row_at = [&](int index) {
        if (group) return group->source(index, reads_choices);
        return GROUPS == 1 ? min(first_row + index, rows - 1) : first_row + index;
    };
    const int lane = threadIdx.x % 32;
    const float* scales = reinterpret_cast<const float*>(activation_scales(quantized, rows, blocks));
    const LaneActivations activations = {
        reinterpret_cast<const uint4*>(quantized) + row_at(lane / 4) * (BLOCK / 16) + lane % 4,
        scales + row_at(lane % 4 * 2),
        GROUPS == 1 ? row_at(lane % 4 * 2 + 1) - row_at(lane % 4 * 2) : 1,
        rows,
    };

    const int first_tiles = (first_outputs + PANELS * PANEL - 1) / (PANELS * PANEL);
    const bool is_second = blockIdx.y >= first_tiles;
    const int first_panel = (is_second ? blockIdx.y - first_tiles : blockIdx.y) * PANELS;
    const int stacked_panel = first_panel + (group ? group->expert * (first_outputs / PANEL) : 0);
    const uint4* matrix = is_second ? second : first;
    const int first_output = (is_second ? first_outputs : 0) + first_panel * PANEL;
    Totals totals = {};
    if (skipped && (~skipped[first_panel / 32] >> first_panel % 32) % (1 << PANELS) == 0) {
#pragma unroll
        for (int at = 0; at < PANELS * GROUPS * 4; ++at) totals[at / 4 / GROUPS][at / 4 % GROUPS][at % 4] = SKIPPED_RESULT / WARPS;
    } else if ((is_second ? second_bits : first_bits) == 4) {
        multiply<4>(matrix, stacked_panel, blocks, activations, totals);
    } else {
        multiply<8>(matrix, stacked_panel, blocks, activations, totals);
    }

    const int index = threadIdx.x / 8, width = first_outputs + second_outputs;
    const bool has_row = group ? index < group->count : index < ROWS && first_row + index >= own_rows && first_row + index < rows;
    const long long row = group && has_row ? group->choices[index] : first_row + index;
    const int end = first_output < first_outputs ? first_outputs : width;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        if (panel) __syncthreads();
        const float2 pair = sum_over_warps(totals[panel]);
        const int output = first_output + panel * PANEL + threadIdx.x % 8 * 2;
        if (has_row && output < end) store_pair(pair, results, row, width, output, end, bias, gate, cap);
    }
}
