// The product of int8 activations with a packed int4 or int8 matrix, on int8 tensor cores.
//
// A thread block computes PANELS x 16 outputs for GROUPS x 8 rows. Its eight warps share out the blocks of inputs. A
// block's sum is an exact integer, each warp adds its blocks in order, and the warps' totals are added in order. That
// order depends on the matrix's width alone, so neither the other rows nor the tile shape can change a result's bits.
//
// product.py defines PANELS, GROUPS, AHEAD (int4 tiles in flight for each panel) and RESIDENT (thread blocks that
// should fit a multiprocessor together).

#include "quantized.cuh"
#include "product.cuh"

constexpr int WARPS = 8, ROWS = GROUPS * GROUP_ROWS;

// Lane 4g + t has, for each panel and group: output 2g of rows 2t and 2t + 1, then output 2g + 1 of the same rows.
using Totals = float[PANELS][GROUPS][4];

// Where a lane finds the activations of its first group of rows, in the current block.
struct LaneActivations {
    const uint4* values;  // inputs 16t to 16t + 15 of row g
    const float* scales;  // that of row 2t
    int next_scale;       // how far from it that of row 2t + 1 lies
    int rows;

    __device__ void advance(int blocks) { values += blocks * rows * (BLOCK / 16), scales += blocks * rows; }
};

// A tile as the first operands of its two instructions, with the scales of the lane's two outputs.
struct Operand {
    unsigned first[4], second[4];
    float2 scales;
};

// One lane's share of a tile, as it is loaded.
template <int BITS>
struct Fragment {
    uint4 words[BITS / 4];
    unsigned scales;

    // An int4 weight stays in the high half of its byte, where it counts 16 times. `multiply` divides that out.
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

__device__ inline void multiply_block(const Operand (&operands)[PANELS], const LaneActivations& activations, Totals& totals) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const uint4 values = activations.values[group * GROUP_ROWS * (BLOCK / 16)];
        const float* group_scales = activations.scales + group * GROUP_ROWS;
        const float row_scales[2] = {group_scales[0], group_scales[activations.next_scale]};
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            int sums[4] = {INTEGER_CARRIER_BITS, INTEGER_CARRIER_BITS, INTEGER_CARRIER_BITS, INTEGER_CARRIER_BITS};
            multiply_add(sums, operands[panel].first, values.x, values.y);
            multiply_add(sums, operands[panel].second, values.z, values.w);
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const float scale = (at < 2 ? operands[panel].scales.x : operands[panel].scales.y) * row_scales[at % 2];
                totals[panel][group][at] = fmaf(__int_as_float(sums[at]) - INTEGER_CARRIER, scale, totals[panel][group][at]);
            }
        }
    }
}

// This warp's share of the inputs. Weights go straight to registers, some blocks before their use, with no barrier.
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
            // An int8 output has one scale, which stays in the fragment.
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
            // An int8 operand is its fragment, so fetching early would take twice the registers.
            if (BITS == 8 && step + DEPTH < left) fetch(fragments[step], step + DEPTH);
            activations.advance(1);
        }
    }
    if constexpr (BITS == 4) {
#pragma unroll
        for (int at = 0; at < PANELS * GROUPS * 4; ++at) totals[at / 4 / GROUPS][at / 4 % GROUPS][at % 4] *= 1.0f / 16;
    }
}

// Add up the warps' totals of one panel. Thread 8r + g gets outputs 2g and 2g + 1 of row r.
__device__ inline float2 add_warps(const float (&totals)[GROUPS][4]) {
    __shared__ float2 parts[WARPS][ROWS][PANEL / 2 + 2];  // the spare two keep a warp's stores in different banks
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

// The grid is (tiles of rows, tiles of outputs). Rows come first, so that a second tile of them finds the weights in L2.
//
// - `second`, if it has outputs, is a further matrix whose results follow those of `first` in each row.
// - With a `gate`, even outputs are the gate and odd ones the up projection, and each pair gives one result.
// - With `expert_groups`, GROUPS is 1, `first` stacks the experts' matrices, and each thread block serves one group.
//   There is a result for each choice. The activations are by choice too if `reads_choices`, and else by row.
// - Tiles of rows that end before `*first_scored` are skipped.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) product(
    const unsigned* __restrict__ quantized, const uint4* __restrict__ first, const uint4* __restrict__ second,
    const float* __restrict__ bias, const ExpertGroup* __restrict__ expert_groups, const int* __restrict__ first_scored,
    float* __restrict__ results, int rows, int blocks, int first_outputs, int first_bits, int second_outputs,
    int second_bits, int gate, int reads_choices, float cap
) {
    const ExpertGroup* group = GROUPS == 1 && expert_groups ? expert_groups + blockIdx.x : nullptr;
    const int own_rows = blockIdx.x * ROWS;
    if (group ? group->count == 0 : first_scored && own_rows + ROWS <= *first_scored) return;

    // A last tile that would reach past the rows repeats some: its own last one, or with several groups, which need
    // rows >= ROWS, those of the tile before. So a lane's rows lie a fixed step apart, which saves registers.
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
    if ((is_second ? second_bits : first_bits) == 4) multiply<4>(matrix, stacked_panel, blocks, activations, totals);
    else multiply<8>(matrix, stacked_panel, blocks, activations, totals);

    const int index = threadIdx.x / 8, width = first_outputs + second_outputs;
    const bool has_row = group ? index < group->count : index < ROWS && first_row + index >= own_rows && first_row + index < rows;
    const long long row = group && has_row ? group->choices[index] : first_row + index;
    const int end = first_output < first_outputs ? first_outputs : width;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        if (panel) __syncthreads();
        const float2 pair = add_warps(totals[panel]);
        const int output = first_output + panel * PANEL + threadIdx.x % 8 * 2;
        if (has_row && output < end) store_pair(pair, results, row, width, output, end, bias, gate, cap);
    }
}
