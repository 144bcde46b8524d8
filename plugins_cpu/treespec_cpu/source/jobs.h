// What the kernels are asked to do, and the layouts that they share whatever the processor.
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

constexpr int blocks_for(int64_t count, int size) { return int((count + size - 1) / size); }
constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }

// A packed matrix is [panels, blocks, bytes]: PANEL outputs by BLOCK inputs at a time, in the order of their use. A
// block is PANEL fp16 scales and then [2, steps, 16] words, so that a step of 16 outputs is one cache line. A word holds
// four consecutive inputs' weights, a byte each and offset to be unsigned. In int4, their upper halves hold the next four.
constexpr int PANEL = 32, BLOCK = 64;
constexpr int block_bytes(int bits) { return PANEL * (BLOCK * bits / 8 + 2); }
constexpr int word_offset(int bits, int step, int output) { return 2 * PANEL + output / 16 * 2 * BLOCK * bits + 64 * step + output % 16 * 4; }

// BLOCK inputs of one row in int8, with the sums that take the weights' offset out again.
struct Quantized {
    int32_t words[BLOCK / 4];
    float scale;
    int32_t sum;
    int16_t half_offsets[2];  // -8 times the sum of each word's first two bytes, and of its last two
};

// results = activations x matrix, times silu or gelu(activations x gate), plus addend. With a norm, the activations are first
// divided by their root mean square and multiplied by it. The gate, the addend and the norm may be null.
struct Product {
    int rows, inputs, outputs, bits;
    const float* activations;  // [rows, inputs]
    const uint8_t *matrix, *gate;
    Quantized* quantized;  // scratch: [inputs / BLOCK, rows]
    float* results;        // [rows, stride], of which it writes the first `outputs`
    int stride;
    const float *addend, *norm;  // like the results, and [inputs]
    float epsilon;
    bool gelu;

    int panels() const { return blocks_for(outputs, PANEL); }
};

// A cache is fp16 [2, kv_heads, tiles, TILE * width], where the width is the head's size rounded up to TILE. A tile of
// keys is [width, TILE] and one of values [TILE, width], so that in both products a vector holds separate sums.
constexpr int TILE = 32;
constexpr int TASK_QUERIES = 64;  // of one key head, that read the cache together
constexpr int MOST_HEAD_DIM = 512, MOST_SLOTS = 1 << 19;  // beyond which the softmax's total could overflow

// The slots are those of the GPU plugin: committed tokens, pending rows, then this pass's. The last two are open.
struct Attention {
    int rows, heads, kv_heads, head_dim, tiles;
    int committed, pending, window;  // a window of 0 is none
    float scale;
    const int32_t* positions;  // [pending + rows]
    const uint32_t* visible;   // [rows, mask_words]: a bit for each open slot
    int mask_words;
    const float* packed;    // [rows, heads + 2 * kv_heads, head_dim]
    const float* rotation;  // [rows, 2, pairs]: cosines and sines
    int pairs;
    _Float16* cache;
    float* attended;  // [rows, heads, head_dim]
    float softcap;    // scaled scores become softcap * tanh(score / softcap); 0 is none

    int width() const { return blocks_for(head_dim, TILE) * TILE; }
    int end() const { return committed + pending + rows; }
    int group() const { return heads / kv_heads; }
    _Float16* tile(int is_values, int head, int index) const {
        return cache + ((size_t(is_values) * kv_heads + head) * tiles + index) * TILE * width();
    }
    // In floats, for that many queries.
    size_t scratch_size(int queries) const { return size_t(queries) * (2 * width() + blocks_for(end(), TILE) * TILE + TILE); }
};

// One processor family's build of the kernels.
struct Kernels {
    const char* name;
    bool (*is_supported)();
    void (*quantize_row)(const Product&, int row);
    void (*multiply_panel)(const Product&, int panel);
    float (*dot_floats)(const float*, const float*, int count);  // a multiple of BLOCK
    bool (*store_head)(const Attention&, int head);  // false if fp16 overflows
    void (*attend)(const Attention&, int head, int first_query, int queries, float* scratch);
};
