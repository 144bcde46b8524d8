// The matmul of int8 activations with a packed int4 or int8 matrix, on int8 tensor cores. A row is a token.
// quantized.cuh describes the layouts, and the terms *block*, *format*, *coefficients*, *panel* and *tile*.
//
// With few rows, the time goes into reading the weights. So each weight is loaded once, straight into registers, and
// well before it is needed. A thread block computes PANELS x 16 outputs for GROUPS x 8 rows, and its eight warps divide
// the blocks of inputs among them.
//
// The dot product over the inputs that share a scale is an exact integer. Each warp scales and adds its blocks in
// order, and then the warps' totals are added in order. That order depends only on the number of inputs, so a result
// has the same bits whatever the other rows, PANELS and GROUPS are.
//
// matmul.py defines PANELS, GROUPS, AHEAD (how many int4 tiles of each panel are being loaded at a time) and RESIDENT
// (how many thread blocks should fit on a multiprocessor). A kernel has int4 and int8 without flags. A GENERAL one also
// has blocks of 32 and minima, which take more registers, and one with ONLY_MXFP4 has just that format. In the
// comments, a lane's number is 4g + t.

#include "quantized.cuh"
#include "matmul.cuh"

constexpr int WARPS = 8, ROWS = GROUPS * GROUP_ROWS;

// A lane's running sums. For each panel and group of rows, it has output 2g of rows 2t and 2t + 1, and then output 2g +
// 1 of those rows.
using Totals = float[PANELS][GROUPS][4];

// Where a lane finds the activations of its first group of rows, in the current block.
struct LaneActivations {
    const uint4* values;  // places 16t to 16t + 15 of row g
    const float* scales;  // the scale of row 2t
    int next_scale;       // the offset from there to the scale of row 2t + 1
    int rows;

    __device__ void advance(int blocks) { values += blocks * rows * (BLOCK / 16), scales += blocks * rows; }
};

// A tile of weights as the first operands of two mma instructions, one for each half of the block, with the
// coefficients of this lane's two outputs.
template <int FORMAT>
struct Operand {
    unsigned first[4], second[4];
    float2 coefficients[coefficients_in_block(FORMAT)];
};

// Turns the four MXFP4 codes in the low half of a word into bytes that hold twice their values, which are integers.
__device__ inline unsigned doubled_values(unsigned codes) {
    const unsigned positive = __byte_perm(0x03020100, 0x0C080604, codes & 0x7777);
    const unsigned negative = __byte_perm(0xFDFEFF00, 0xF4F8FAFC, codes & 0x7777);
    return __byte_perm(positive, negative, 0x3210 | (codes >> 1 & 0x4444));
}

// Returns 2^(e - 127) for the lowest byte e. For 0 that is a subnormal float, and for 255 it is infinite.
__device__ inline float scale_of(unsigned bytes) { return __int_as_float(max(static_cast<int>(bytes & 255) << 23, 1 << 22)); }

// One lane's share of a tile of weights, as it is in memory.
template <int FORMAT>
struct Fragment {
    static constexpr int TERMS = coefficients_in_block(FORMAT);
    uint4 words[bits_of(FORMAT) / 4];
    // Coefficient t % TERMS of outputs 2g and 2g + 1. Four lanes need the same ones, and exchange them only when they
    // are used. If each held them all, fewer tiles could be loaded ahead. In MXFP4 it holds all four of their scales.
    unsigned coefficient;

    // A signed int4 weight is put in the high half of a byte, which keeps its sign and multiplies it by 16. `multiply`
    // divides the totals by 16 at the end.
    __device__ Operand<FORMAT> unpack() const {
        constexpr unsigned HIGH = 0xF0F0F0F0, LOW = 0x0F0F0F0F;
        const uint4 both = words[0];
        Operand<FORMAT> operand;
        if constexpr (FORMAT == 8) {
            const uint4 even = words[0], odd = words[1];
            operand = {{even.x, odd.x, even.y, odd.y}, {even.z, odd.z, even.w, odd.w}};
        } else if constexpr (FORMAT == MXFP4) {
            operand = {{doubled_values(both.x), doubled_values(both.z), doubled_values(both.x >> 16), doubled_values(both.z >> 16)},
                       {doubled_values(both.y), doubled_values(both.w), doubled_values(both.y >> 16), doubled_values(both.w >> 16)},
                       {{scale_of(coefficient), scale_of(coefficient >> 16)}, {scale_of(coefficient >> 8), scale_of(coefficient >> 24)}}};
        } else if constexpr (FORMAT & MINIMA) {
            operand = {{both.x & LOW, both.z & LOW, both.x >> 4 & LOW, both.z >> 4 & LOW},
                       {both.y & LOW, both.w & LOW, both.y >> 4 & LOW, both.w >> 4 & LOW}};
        } else {
            operand = {{both.x << 4 & HIGH, both.z << 4 & HIGH, both.x & HIGH, both.z & HIGH},
                       {both.y << 4 & HIGH, both.w << 4 & HIGH, both.y & HIGH, both.w & HIGH}};
        }
#pragma unroll
        for (int term = 0; term < TERMS && FORMAT != MXFP4; ++term) {
            operand.coefficients[term] = unpack_halves(TERMS == 1 ? coefficient : from_lane_of_four(coefficient, term));
        }
        return operand;
    }
};

// Computes a lane's four dot products over a whole block, or with two PARTS over each of its halves. Each integer sum
// starts at ROUNDING_MAGIC_BITS, so that one float subtraction converts it to a float.
template <int PARTS>
__device__ inline void dot_products(const unsigned (&first)[4], const unsigned (&second)[4], uint4 values, float (*dots)[4]) {
    int sums[PARTS][4];
#pragma unroll
    for (int at = 0; at < PARTS * 4; ++at) sums[at / 4][at % 4] = ROUNDING_MAGIC_BITS;
    multiply_add(sums[0], first, values.x, values.y);
    multiply_add(sums[PARTS - 1], second, values.z, values.w);
#pragma unroll
    for (int at = 0; at < PARTS * 4; ++at) dots[at / 4][at % 4] = __int_as_float(sums[at / 4][at % 4]) - ROUNDING_MAGIC;
}

// Adds one block of inputs to the totals.
template <int FORMAT>
__device__ inline void multiply_block(const Operand<FORMAT> (&operands)[PANELS], const LaneActivations& activations, Totals& totals) {
    constexpr int PARTS = scales_in_block(FORMAT), TERMS = coefficients_in_block(FORMAT);
    constexpr unsigned ONE = 0x01010101;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const uint4 values = activations.values[group * GROUP_ROWS * (BLOCK / 16)];
        const float* group_scales = activations.scales + group * GROUP_ROWS;
        const float row_scales[2] = {group_scales[0], group_scales[activations.next_scale]};
        // Each coefficient multiplies one of these. A minimum's is the sum of the activations: their dot product with
        // ones, which leaves it in the lanes that need it.
        float dots[TERMS][4];
        if constexpr (FORMAT & MINIMA) dot_products<PARTS>({ONE, ONE, ONE, ONE}, {ONE, ONE, ONE, ONE}, values, dots + PARTS);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            const Operand<FORMAT>& operand = operands[panel];
            dot_products<PARTS>(operand.first, operand.second, values, dots);
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const auto coefficient = [&](int term) { return at < 2 ? operand.coefficients[term].x : operand.coefficients[term].y; };
                float& total = totals[panel][group][at];
                // MXFP4's largest scales would overflow if they met a dot product before the row's scale.
                if constexpr (TERMS == 1 || FORMAT == MXFP4) {
#pragma unroll
                    for (int term = 0; term < TERMS; ++term) total = fmaf(dots[term][at], coefficient(term) * row_scales[at % 2], total);
                } else {
                    float sum = dots[0][at] * coefficient(0);
#pragma unroll
                    for (int term = 1; term < TERMS; ++term) sum = fmaf(dots[term][term < PARTS ? at : at % 2], coefficient(term), sum);
                    total = fmaf(sum, row_scales[at % 2], total);
                }
            }
        }
    }
}

// Multiplies this warp's share of the blocks. `fragments` is a ring of DEPTH tiles for each panel, each of which is
// loaded DEPTH steps before its use. The loop needs no shared memory and no barrier.
template <int FORMAT>
__device__ inline void multiply(const uint4* matrix, int first_panel, int blocks, LaneActivations activations, Totals& totals) {
    constexpr int BITS = bits_of(FORMAT), HALVES = halves_in_block(FORMAT);
    constexpr int DEPTH = BITS == 4 ? AHEAD : (AHEAD + 1) / 2, SCALES_STEP = BITS == 4 ? HALVES * PANEL / 2 : 0;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, stride = panel_chunks(FORMAT, blocks);
    const int begin = warp * blocks / WARPS, end = (warp + 1) * blocks / WARPS;
    matrix += static_cast<long long>(first_panel) * stride;
    const uint4* tiles = matrix + begin * tile_chunks(BITS) + lane;
    const unsigned* scales = reinterpret_cast<const unsigned*>(matrix + blocks * tile_chunks(BITS)) + begin * SCALES_STEP + lane / 4 * HALVES + lane % HALVES;
    activations.advance(begin);

    Fragment<FORMAT> fragments[DEPTH][PANELS];
    const auto fetch = [&](Fragment<FORMAT> (&into)[PANELS], int ahead) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
            for (int half = 0; half < BITS / 4; ++half) {
                into[panel].words[half] = load_streaming(tiles + panel * stride + ahead * tile_chunks(BITS) + 32 * half);
            }
            // In int8 an output has a single scale, so each fragment loads it only once.
            if (BITS == 4 || ahead < DEPTH) into[panel].coefficient = scales[4 * panel * stride + ahead * SCALES_STEP];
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
            Operand<FORMAT> operands[PANELS];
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
    if constexpr (BITS == 4 && !(FORMAT & MINIMA)) {
#pragma unroll
        for (int at = 0; at < PANELS * GROUPS * 4; ++at) totals[at / 4 / GROUPS][at / 4 % GROUPS][at % 4] *= FORMAT == MXFP4 ? 0.5f : 1.0f / 16;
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
// - With `expert_groups`, GROUPS is 1, `first` and `bias` stack those of all experts, and a thread block handles one
//   ExpertGroup. The results have a row for each choice. So do the activations if `reads_choices` is set; otherwise
//   they have a row for each token.
// - `*first_scored` is the first row whose logits are needed. Tiles of rows that end before it are skipped.
// - `skipped` has a bit for each panel of `first`. A thread block whose panels are all marked reads no weights, and
//   gives SKIPPED_RESULT.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) matmul(
    const unsigned* __restrict__ quantized, const uint4* __restrict__ first, const uint4* __restrict__ second,
    const float* __restrict__ bias, const ExpertGroup* __restrict__ expert_groups, const int* __restrict__ first_scored,
    const unsigned* __restrict__ skipped, float* __restrict__ results, int rows, int blocks, int first_outputs,
    int first_format, int second_outputs, int second_format, int gate, int reads_choices, float cap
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
    const int format = is_second ? second_format : first_format;
    Totals totals = {};
    if (skipped && (~skipped[first_panel / 32] >> first_panel % 32) % (1 << PANELS) == 0) {
#pragma unroll
        for (int at = 0; at < PANELS * GROUPS * 4; ++at) totals[at / 4 / GROUPS][at / 4 % GROUPS][at % 4] = SKIPPED_RESULT / WARPS;
    } else if constexpr (ONLY_MXFP4) {
        multiply<MXFP4>(matrix, stacked_panel, blocks, activations, totals);
    } else if (format == 4) {
        multiply<4>(matrix, stacked_panel, blocks, activations, totals);
#if GENERAL
    } else if (format == (4 | BLOCK_32)) {
        multiply<4 | BLOCK_32>(matrix, stacked_panel, blocks, activations, totals);
    } else if (format == (4 | MINIMA)) {
        multiply<4 | MINIMA>(matrix, stacked_panel, blocks, activations, totals);
    } else if (format == (4 | BLOCK_32 | MINIMA)) {
        multiply<4 | BLOCK_32 | MINIMA>(matrix, stacked_panel, blocks, activations, totals);
#endif
    } else {
        multiply<8>(matrix, stacked_panel, blocks, activations, totals);
    }

    const int index = threadIdx.x / 8, width = first_outputs + second_outputs;
    const bool has_row = group ? index < group->count : index < ROWS && first_row + index >= own_rows && first_row + index < rows;
    const long long row = group && has_row ? group->choices[index] : first_row + index;
    const int end = first_output < first_outputs ? first_outputs : width;
    if (group && bias) bias += group->expert * first_outputs;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        if (panel) __syncthreads();
        const float2 pair = sum_over_warps(totals[panel]);
        const int output = first_output + panel * PANEL + threadIdx.x % 8 * 2;
        if (has_row && output < end) store_pair(pair, results, row, width, output, end, bias, gate, cap);
    }
}
