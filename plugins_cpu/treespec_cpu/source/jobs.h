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
// a block is one panel's weights for BLOCK or SMALL_BLOCK inputs. The inputs are a multiple of BLOCK in either case.
//
// A block holds PANEL fp16 scales, as many minima if the matrix has those, and then 32-bit words in the shape
// [2, steps, 16]: two halves of 16 outputs each, so that one step of one half is a cache line. A word holds one output's
// weights for four consecutive inputs, a byte each. In int4, the bytes' upper halves hold the next four inputs' weights.
// Weights without minima have an offset that makes them unsigned, and the others are unsigned already. MXFP4 keeps its
// nibbles as they are, and has one byte for a scale.
constexpr int PANEL = 32, BLOCK = 64, SMALL_BLOCK = 32;

struct BlockFormat {
    int bits, block, has_minima, is_mxfp4;

    constexpr int offset() const { return is_mxfp4 ? 12 : bits == 4 ? 8 : 128; }
    constexpr int header_bytes() const { return is_mxfp4 ? PANEL : 2 * PANEL * (1 + has_minima); }
    constexpr int block_bytes() const { return header_bytes() + PANEL * block * bits / 8; }
    constexpr size_t panel_bytes(int inputs) const { return size_t(inputs / block) * block_bytes(); }
    constexpr int word_offset(int step, int output) const { return output / 16 * 2 * block * bits + 64 * step + output % 16 * 4; }  // after the header
};

// The formats that the kernels are compiled for. No two have the same `block_bytes`.
constexpr BlockFormat FORMATS[] = {{8, BLOCK}, {4, BLOCK}, {4, BLOCK, true}, {4, SMALL_BLOCK}, {4, SMALL_BLOCK, true}, {4, SMALL_BLOCK, false, true}};
constexpr int FORMAT_COUNT = sizeof FORMATS / sizeof *FORMATS;

// Twice the value of each MXFP4 nibble, which is an integer, plus the format's offset.
alignas(16) constexpr uint8_t MXFP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct PackedMatrix {
    const uint8_t* packed;
    int outputs, format;  // an index into FORMATS
};

// The scale and the sums of a block of one row's activations, which are quantized to int8.
struct BlockSums {
    float scale;
    float scaled_sum;         // multiplies the weights' minima
    int32_t offset;           // cancels the weights' offset: minus that, times the sum
    int16_t half_offsets[2];  // the same for the first two bytes of every word, and for the last two
};

// Activations have blocks of the same size as the matrix that they are multiplied by.
template <int SIZE>
struct QuantizedBlock : BlockSums {
    int32_t words[SIZE / 4];
};

// Returns the bytes that hold one row's quantized activations, in blocks of either size.
constexpr size_t quantized_bytes(int inputs) { return inputs / SMALL_BLOCK * sizeof(QuantizedBlock<SMALL_BLOCK>); }

// A matmul with the operations around it fused in. The ONNX operator's name is "Product".
//
//     x = rms_norm(activations) * norm
//     results = (x @ matrix) * silu_or_gelu(x @ gate) + addend
//
// `norm`, `gate` and `addend` may each be null, which leaves that step out.
struct QuantizedMatMul {
    int rows, inputs, outputs, format;
    const float* activations;  // [rows, inputs]
    const uint8_t *matrix, *gate;
    uint8_t* quantized;  // scratch: QuantizedBlock [blocks, rows]
    float* results;      // [rows, stride]; only the first `outputs` columns are written
    int stride;
    const float *addend, *norm;  // [rows, stride] and [inputs]
    float epsilon;
    bool gelu;

    int panels() const { return blocks_for(outputs, PANEL); }
};

// A layer's KV cache is fp16 [2, kv_heads, tiles, TILE * width]. A tile is TILE slots, and `width` is head_dim rounded
// up to a multiple of TILE. A tile of keys is [width, TILE], and a tile of values is [TILE, width]. With these layouts
// each SIMD lane accumulates a result of its own in both matmuls, so no sum runs across lanes.
// A sliding layer's cache may be a ring, with fewer tiles than the text has. Tile i then lies in tile i % tiles.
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
    const float* packed;    // [rows, packed_heads(), head_dim]: queries, and any keys and values
    const float* rotation;  // [rows, 2, pairs]: cosines and sines
    int pairs;
    _Float16* cache;
    float* attended;  // [rows, heads, head_dim]
    float softcap;    // scaled scores become softcap * tanh(score / softcap); 0 turns this off
    bool causal;       // whatever the mask says, a token does not attend to later slots
    bool skips_first;  // only the token at position 0 attends to that position
    bool shares_kv;    // there are only queries, and another layer has written the cache
    bool committed_only, window_from_root;  // as in treespec's AttentionSpec
    const float* sinks;                     // [heads] or null: a further score in each softmax

    int packed_heads() const { return shares_kv ? heads : heads + 2 * kv_heads; }
    int width() const { return blocks_for(head_dim, TILE) * TILE; }
    int end() const { return committed_only ? committed : committed + pending + rows; }
    int group() const { return heads / kv_heads; }
    _Float16* tile(int is_values, int head, int index) const {
        return cache + ((size_t(is_values) * kv_heads + head) * tiles + index % tiles) * TILE * width();
    }
    // Returns the number of floats of scratch memory that `attend` needs for this many queries.
    size_t scratch_size(int queries) const { return size_t(queries) * (2 * width() + blocks_for(end(), TILE) * TILE + TILE); }
};

constexpr int MAX_PER_LAYER_WIDTH = 1024;
constexpr int MAX_CONV_KERNEL = 8, MAX_STATE_COLUMNS = 64;

// The sizes of a Gated DeltaNet layer. `key_dim` and `value_dim` are multiples of 16.
struct LinearSizes {
    int key_heads, value_heads, key_dim, value_dim, conv_kernel;

    int group() const { return value_heads / key_heads; }
    int key_width() const { return key_heads * key_dim; }
    int value_width() const { return value_heads * value_dim; }
    int conv_width() const { return 2 * key_width() + value_width(); }
    int packed_width() const { return conv_width() + value_width(); }
    int log_width() const { return conv_width() + key_width() + value_width() + value_heads; }

    struct Channels {
        int first, count;
    };
    // Returns the convolution's channels for one key head's queries (part 0), keys (1) or values (2).
    Channels channels(int part, int key_head) const {
        const int count = part < 2 ? key_dim : group() * value_dim;
        return {part * key_width() + key_head * count, count};
    }
};

struct LinearWeights {
    const float *conv, *decay_and_beta;        // [conv_kernel, conv_width] and [2 * value_heads, hidden]
    const float *a_log, *dt_bias, *state_norm;  // [value_heads], [value_heads] and [value_dim]
};

// One layer's linear attention for one batch. An uncommitted token is known by its row of the log, where the pending
// ones come first. The tokens -1, -2, ... are the last committed ones.
struct LinearAttention {
    LinearSizes sizes;
    float *state, *conv_state;  // [value_heads, key_dim, value_dim] and [conv_kernel - 1, conv_width]
    float* log;                 // a row holds the convolution's input, the keys, the deltas and the log-decays
    const int32_t* accepted;    // the tokens of the last pass that the state still lacks
    int accepted_count;
    // A replay needs none of the rest.
    int rows, pending;
    const int32_t* parents;  // [pending + rows]
    LinearWeights weights;
    const float *activations, *packed;  // [rows, hidden], and the convolution's input followed by the norm's gate
    float* results;                     // [rows, value_width]
    int hidden;
    float epsilon;

    float* state_of(int head) const { return state + size_t(head) * sizes.key_dim * sizes.value_dim; }
    float* conv_input(int token) const {
        return token < 0 ? conv_state + size_t(sizes.conv_kernel - 1 + token) * sizes.conv_width() : log + size_t(token) * sizes.log_width();
    }
    float* key(int token, int key_head) const { return conv_input(token) + sizes.conv_width() + key_head * sizes.key_dim; }
    float* delta(int token, int head) const { return key(token, sizes.key_heads) + head * sizes.value_dim; }
    float* log_decays(int token) const { return delta(token, sizes.value_heads); }
    float* output(int row, int head) const { return results + size_t(row) * sizes.value_width() + head * sizes.value_dim; }
    // Returns the number of floats of scratch memory that `walk_head` needs for a stack of this many levels.
    size_t scratch_size(int levels) const { return size_t(levels) * sizes.key_dim * MAX_STATE_COLUMNS + size_t(rows) * (sizes.key_dim + sizes.group() + 1); }
};

// One token of a walk, and the levels of the stack that hold its parent's state and its own.
struct WalkStep {
    int token;
    int from;  // -1 is the committed state
    int to;    // -1 if no later step needs it
};

struct Walk {
    WalkStep* steps;
    int count, levels;
};

enum Activation { SILU, GELU, SWIGLU_OAI };

// The entry points of one ISA variant.
struct Kernels {
    const char* name;
    bool (*is_supported)();
    void (*quantize_row)(const QuantizedMatMul&, int row);
    void (*multiply_panels)(const QuantizedMatMul&, int begin, int end);
    float (*dot_floats)(const float*, const float*, int count);  // `count` is a multiple of BLOCK
    void (*normalize)(const float* values, const float* weights, int count, float epsilon, float* results);
    void (*apply_gates)(float* values, const float* gates, int count);
    void (*activate_pairs)(const float* pairs, const float* biases, int count, Activation, float limit, float* results);
    bool (*store_head)(const Attention&, int head);  // returns false if fp16 overflows
    void (*attend)(const Attention&, int head, int first_query, int queries, float* scratch);
    void (*replay_head)(const LinearAttention&, int key_head);
    void (*walk_head)(const LinearAttention&, const Walk&, int key_head, float* scratch);
    void (*cap_logits)(float* logits, int count, float softcap);
    void (*find_top)(const float* logits, int count, int top, int32_t* ids, float* values);
    float (*logsumexp)(const float* logits, int count, float peak);
};
