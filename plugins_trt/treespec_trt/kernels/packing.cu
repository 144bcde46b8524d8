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
// of 2 interleaves two matrices. A thread moves one block of one row. `minima` is read only if the format has them.
extern "C" __global__ void repack(
    const unsigned* __restrict__ integers, const Half* __restrict__ scales, const Half* __restrict__ minima,
    uint4* __restrict__ packed, int count, int blocks, int format, int first_output, int step
) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x, row = index / blocks, block = index % blocks;
    if (row >= count) return;
    const int output = first_output + row * step, pair = output % PANEL / 2, odd = output % 2;
    uint4* panel = packed + static_cast<long long>(output / PANEL) * panel_chunks(format, blocks);
    uint4* lanes = panel + block * tile_chunks(format) + 4 * pair;
    Half* coefficients = reinterpret_cast<Half*>(panel + blocks * tile_chunks(format));
    // Lane t gets the t-th eight inputs of each half of the block, as `place_in_block` says.
    if (format == 8) {
        const uint2* eights = reinterpret_cast<const uint2*>(integers) + 8 * index;
        for (int t = 0; t < 4; ++t) lanes[32 * odd + t] = uint4{eights[t].x, eights[t].y, eights[4 + t].x, eights[4 + t].y};
        if (block == 0) coefficients[output % PANEL] = scales[row];
        return;
    }
    const unsigned* eights = integers + 8 * index;
    for (int t = 0; t < 4; ++t) {
        const uint2 words = {eights[t], eights[4 + t]};
        reinterpret_cast<uint2*>(lanes + t)[odd] = format == MXFP4 ? words : uint2{reorder_nibbles(words.x), reorder_nibbles(words.y)};
    }
    if (format == MXFP4) {  // a block's two bytes move together
        coefficients[block * PANEL + output % PANEL] = scales[index];
        return;
    }
    const int parts = scales_in_block(format);
    coefficients += (block * PANEL + 2 * pair) * coefficients_in_block(format) + odd;
    for (int part = 0; part < parts; ++part) {
        coefficients[2 * part] = scales[index * parts + part];
        if (format & MINIMA) coefficients[2 * (parts + part)] = minima[index * parts + part];
    }
}

// Writes each token's embedding, times `scale`. The grid is (tokens, pieces of an embedding).
extern "C" __global__ void embed(
    const int* __restrict__ tokens, const uint4* __restrict__ table, float* __restrict__ embeddings,
    int bits, int vocab, int width, float scale
) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width) embeddings[row * width + column] = Table{table, bits, vocab, width}.at(tokens[row], column) * scale;
}
