// Converts a matrix from the layout of weights.bin to that of quantized.cuh, and looks up embeddings in a packed table.

#include "quantized.cuh"

// Reorders eight int4 weights, of which the first is in the lowest bits, into the order that a packed word has.
__device__ inline unsigned reorder_nibbles(unsigned word) {
    unsigned result = 0;
#pragma unroll
    for (int input = 0; input < 8; ++input) result |= (word >> 4 * input & 15) << (input % 4 * 8 + input / 4 * 4);
    return result;
}

// Packs `count` rows of a stored matrix. Row r becomes output `first_output + r * step` of the packed matrix, so a step
// of 2 interleaves two matrices. A thread moves one block of one row.
extern "C" __global__ void repack(
    const uint4* __restrict__ integers, const Half* __restrict__ scales, uint4* __restrict__ packed,
    int count, int blocks, int bits, int first_output, int step
) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x, row = index / blocks, block = index % blocks;
    if (row >= count) return;
    const int output = first_output + row * step, pair = output % PANEL / 2, odd = output % 2;
    uint4* panel = packed + static_cast<long long>(output / PANEL) * panel_chunks(bits, blocks);
    uint4* lanes = panel + block * tile_chunks(bits) + 4 * pair;
    Half* panel_scales = reinterpret_cast<Half*>(panel + blocks * tile_chunks(bits)) + output % PANEL;
    for (int lane = 0; lane < 4; ++lane) {
        if (bits == 8) {
            lanes[32 * odd + lane] = integers[4 * index + lane];
        } else {
            const uint2 words = reinterpret_cast<const uint2*>(integers)[4 * index + lane];
            reinterpret_cast<uint2*>(lanes + lane)[odd] = uint2{reorder_nibbles(words.x), reorder_nibbles(words.y)};
        }
    }
    if (bits == 4) panel_scales[block * PANEL] = scales[index];
    else if (block == 0) *panel_scales = scales[row];
}

// Writes each token's embedding, times `scale`. The grid is (tokens, pieces of an embedding).
extern "C" __global__ void embed(
    const int* __restrict__ tokens, const uint4* __restrict__ table, float* __restrict__ embeddings,
    int bits, int vocab, int width, float scale
) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width) embeddings[row * width + column] = Table{table, bits, vocab, width}.at(tokens[row], column) * scale;
}
