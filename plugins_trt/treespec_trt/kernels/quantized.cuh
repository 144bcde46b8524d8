// The memory layouts of quantized activations and of packed weights. packing.py computes the same sizes. A row of the
// activations is a token.
#pragma once
#include "common.cuh"

constexpr int BLOCK = 64;  // a *block* is this many consecutive inputs, which share a scale

// This is 1.5 * 2^23. When an integer below 2^22 in magnitude is added to it, the sum's bits are ROUNDING_MAGIC_BITS
// plus that integer. This converts between floats and integers without the conversion instructions, which run at a
// quarter of the speed or less.
constexpr float ROUNDING_MAGIC = 12582912.0f;
constexpr int ROUNDING_MAGIC_BITS = 0x4B400000;

// Returns where an input lies in its block, for activations and weights alike. Every 16 places hold eight inputs of the
// block's first half and then eight of its second. So each of a block's two mma instructions sums over one half.
__device__ inline int place_in_block(int column) { return (column & 24) << 1 | (column & 32) >> 2 | (column & 7); }

// Activations are int8 [blocks, rows, BLOCK], followed by their float scales, [blocks, rows].
template <typename Word>
__device__ inline Word* activation_scales(Word* quantized, int rows, int blocks) {
    return quantized + blocks * rows * (BLOCK / 4);
}

// Quantizes four numbers of a row, from `column` on, and stores them if `wanted` is set. Sixteen neighbouring lanes
// hold one block between them, and the whole warp must call it. A NaN reaches the scale, and so the matmul's result.
__device__ inline void quantize_four(float4 values, unsigned* quantized, int row, int column, int rows, int blocks, bool wanted) {
    const float numbers[4] = {values.x, values.y, values.z, values.w};
    int largest = 0;  // non-negative floats compare like their bits, and a NaN's bits are the largest
#pragma unroll
    for (const float number : numbers) largest = max(largest, __float_as_int(number) & 0x7FFFFFFF);
#pragma unroll
    for (int distance = 1; distance < BLOCK / 4; distance *= 2) {
        largest = max(largest, __float_as_int(from_lane_xor(__int_as_float(largest), distance)));
    }
    if (!wanted) return;
    const float peak = __int_as_float(largest), factor = peak > 1e-30f ? 127 / peak : 0;
    unsigned word = 0;
#pragma unroll
    for (int at = 0; at < 4; ++at) word |= (__float_as_int(numbers[at] * factor + ROUNDING_MAGIC) & 0xFFu) << 8 * at;
    const int place = column / BLOCK * rows + row;
    quantized[place * (BLOCK / 4) + place_in_block(column) / 4] = word;
    if (column % BLOCK == 0) activation_scales(quantized, rows, blocks)[place] = __float_as_int(peak / 127);
}

// Stores four numbers of a row of `quads` such fours, as floats and quantized, unless the respective pointer is null or
// `wanted` is not set. The whole warp must call it.
__device__ inline void store_four(float4 values, float4* floats, unsigned* quantized, int row, int quad, int rows, int quads, bool wanted) {
    if (floats && wanted) floats[row * quads + quad] = values;
    if (quantized) quantize_four(values, quantized, row, 4 * quad, rows, 4 * quads / BLOCK, wanted);
}

// A matrix's *format* is its number of bits, plus flags that only int4 can have. packing.py's `Format` has the same values.
constexpr int BLOCK_32 = 64;  // each half of a block has a scale of its own
constexpr int MINIMA = 128;   // the integers are unsigned, and each scale has a minimum, which is added to its weights
// Each nibble is a sign and an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6. Each half of a block has a byte e, for a scale of
// 2^(e - 127).
constexpr int MXFP4 = 4 | BLOCK_32 | 256;

__device__ constexpr int bits_of(int format) { return format & (BLOCK_32 - 1); }
__device__ constexpr int scales_in_block(int format) { return format & BLOCK_32 ? 2 : 1; }

// *Coefficients* are the scales and any minima. This counts those of one output in one block.
__device__ constexpr int coefficients_in_block(int format) { return scales_in_block(format) * (format & MINIMA ? 2 : 1); }

// Counts the pairs of bytes that those take.
__device__ constexpr int halves_in_block(int format) { return format == MXFP4 ? 1 : coefficients_in_block(format); }

// A packed matrix is a sequence of *panels*, each with the weights of 16 outputs. A panel holds a *tile* of 16 x 64
// weights for each block of inputs, and then its coefficients, in fp16.
//
// A tile is in the order of the tensor cores' first operand, so a warp reads it with 16-byte loads and no shuffles.
// Lane 4g + t gets places 16t to 16t + 15 of outputs 2g and 2g + 1.
// - In int4, a lane makes one load: two words of the even output, then two of the odd one. Byte j of a word has place j
//   in its low half and place j + 4 in its high half. The coefficients are [blocks, g, scales and then minima, 2
//   outputs].
// - MXFP4 is like int4, but nibble j of a word has place j, and the coefficients are bytes: [blocks, 16 outputs, 2].
// - In int8, a lane makes two loads. The tile has 32 chunks of the even outputs, then 32 of the odd ones. The panel has
//   16 scales in all, one for each output.
constexpr int PANEL = 16;

// The result of an output that is not needed. It is finite, so that the difference of two such logits is a number.
constexpr float SKIPPED_RESULT = -1e30f;

// Sizes are in chunks of 16 bytes.
__device__ constexpr int tile_chunks(int format) { return 8 * bits_of(format); }

// The coefficients are padded, so that every panel begins on a 128-byte cache line.
__device__ inline int panel_chunks(int format, int blocks) {
    return blocks * tile_chunks(format) + ((format == 8 ? 1 : blocks * halves_in_block(format)) + 3) / 4 * 8;
}

// A matrix with a row for each token id, such as the embeddings. It is packed int8 or plain fp32.
struct Table {
    const uint4* data;
    int bits, tokens, width;

    // TensorRT's builder may run a kernel on arbitrary bytes, so the token id is clamped to the table.
    __device__ float at(int token, int column) const {
        const long long row = min(max(token, 0), tokens - 1);
        if (bits == 32) return reinterpret_cast<const float*>(data)[row * width + column];
        const int blocks = width / BLOCK, output = row % PANEL, place = place_in_block(column);
        const uint4* panel = data + row / PANEL * panel_chunks(8, blocks);
        const uint4* chunk = panel + column / BLOCK * tile_chunks(8) + output % 2 * 32 + output / 2 * 4 + place / 16;
        const Half scale = reinterpret_cast<const Half*>(panel + blocks * tile_chunks(8))[output];
        return reinterpret_cast<const signed char*>(chunk)[place % 16] * from_half(scale);
    }
};
