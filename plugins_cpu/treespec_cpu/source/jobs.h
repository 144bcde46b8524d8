// The arguments of the kernels, and the memory layouts that all ISA variants share. A row is a token.
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

constexpr int blocks_for(int64_t count, int size) { return int((count + size - 1) / size); }
constexpr int min_of(int a, int b) { return a < b ? a : b; }
constexpr int max_of(int a, int b) { return a > b ? a : b; }

// A packed matrix is [panels, blocks, bytes], in the order in which the matmul reads it. A panel is PANEL outputs, and
// a block is one panel's weights for BLOCK inputs.
//
// A block holds PANEL fp16 scales, and then 32-bit words in the shape [2, steps, 16]: two halves of 16 outputs each, so
// that one step of one half is a cache line. A word holds one output's weights for four consecutive inputs, a byte
// each, with an offset that makes them unsigned. In int4, the bytes' upper halves hold the next four inputs' weights.
constexpr int PANEL = 32, BLOCK = 64;
constexpr int block_bytes(int bits) { return PANEL * (BLOCK * bits / 8 + 2); }
constexpr int word_offset(int bits, int step, int output) { return 2 * PANEL + output / 16 * 2 * BLOCK * bits + 64 * step + output % 16 * 4; }

struct PackedMatrix {
    const uint8_t* packed;
    int outputs, bits;
};

// BLOCK activations of one row, quantized to int8. The sums serve to cancel the weights' offset.
struct QuantizedBlock {
    int32_t words[BLOCK / 4];
    float scale;
    int32_t sum;
    int16_t half_offsets[2];  // -8 times the sum over the first two bytes of every word, and over the last two
};

// A matmul with the operations around it fused in. The ONNX operator's name is "Product".
//
//     x = rms_norm(activations) * norm
//     results = (x @ matrix) * silu_or_gelu(x @ gate) + addend
//
// `norm`, `gate` and `addend` may each be null, which leaves that step out.
struct QuantizedMatMul {
    int rows, inputs, outputs, bits;
    const float* activations;  // [rows, inputs]
    const uint8_t *matrix, *gate;
    QuantizedBlock* quantized;  // scratch: [inputs / BLOCK, rows]
    float* results;             // [rows, stride]; only the first `outputs` columns are written
    int stride;
    const float *addend, *norm;  // [rows, stride] and [inputs]
    float epsilon;
    bool gelu;

    int panels() const { return blocks_for(outputs, PANEL); }
};

// A layer's KV cache is fp16 [2, kv_heads, tiles, TILE * width]. A tile is TILE slots, and `width` is head_dim rounded
// up to a multiple of TILE. A tile of keys is [width, TILE], and a tile of values is [TILE, width]. With these layouts
// each SIMD lane accumulates a result of its own in both matmuls, so no sum runs across lanes.
constexpr int TILE = 32;
constexpr int TASK_QUERIES = 64;  // the most queries of one KV head that read the cache together
constexpr int MAX_HEAD_DIM = 512, MAX_SLOTS = 1 << 19;  // more slots could overflow the softmax's integer sum

// One layer's attention for one batch. The cache's slots hold the committed tokens, then the pending tokens of earlier
// forward passes, and then this batch's tokens, as on the GPU. The last two kinds are the uncommitted tokens. Every
// token attends to all committed tokens within its window, and `mask` says which uncommitted ones it attends to.
struct Attention {
    int rows, heads, kv_heads, head_dim, tiles;
    int committed, pending, window;  // a window of 0 means no sliding window
    float scale;
    const int32_t* positions;  // [pending + rows]
    const uint32_t* mask;   // [rows, mask_words]: a bit for each uncommitted token
    int mask_words;
    const float* packed;    // [rows, heads + 2 * kv_heads, head_dim]: queries, keys and values
    const float* rotation;  // [rows, 2, pairs]: cosines and sines
    int pairs;
    _Float16* cache;
    float* attended;  // [rows, heads, head_dim]
    float softcap;    // scaled scores become softcap * tanh(score / softcap); 0 turns this off

    int width() const { return blocks_for(head_dim, TILE) * TILE; }
    int end() const { return committed + pending + rows; }
    int group() const { return heads / kv_heads; }
    _Float16* tile(int is_values, int head, int index) const {
        return cache + ((size_t(is_values) * kv_heads + head) * tiles + index) * TILE * width();
    }
    // Returns the number of floats of scratch memory that `attend` needs for this many queries.
    size_t scratch_size(int queries) const { return size_t(queries) * (2 * width() + blocks_for(end(), TILE) * TILE + TILE); }
};

// The entry points of one ISA variant.
struct Kernels {
    const char* name;
    bool (*is_supported)();
    void (*quantize_row)(const QuantizedMatMul&, int row);
    void (*multiply_panel)(const QuantizedMatMul&, int panel);
    float (*dot_floats)(const float*, const float*, int count);  // `count` is a multiple of BLOCK
    void (*normalize)(const float* values, const float* weights, int count, float epsilon, float* results);
    bool (*store_head)(const Attention&, int head);  // returns false if fp16 overflows
    void (*attend)(const Attention&, int head, int first_query, int queries, float* scratch);
    void (*cap_logits)(float* logits, int count, float softcap);
    void (*find_top)(const float* logits, int count, int top, int32_t* ids, float* values);
    float (*logsumexp)(const float* logits, int count, float peak);
};
