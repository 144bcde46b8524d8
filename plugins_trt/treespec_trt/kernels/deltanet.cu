// Gated DeltaNet for a tree of tokens, in three launches. A row is a token.
// 1. `prepare` computes all that needs no state: the convolution, the normalized queries and keys, and the gates.
// 2. `walk` takes the state through the tree, as walk_plan.cu has planned. It only reads the committed state.
// 3. `gated_norm` normalizes each head's output, gates it, and quantizes it for the next matmul.
//
// The first two also write each token's row of the log, from which replay.cu commits a path. A token's state is always
// its parent's after one `StateTile::update`, whether that ran in this walk, from the log or in a commit. So a token
// gets the same bits in any tree, in a prompt and alone.
//
// deltanet.py defines THREADS, GATE_ROWS and GATE_OUTPUTS, and what state_tile.cuh needs.

#include "quantized.cuh"
#include "ancestors.cuh"
#include "state_tile.cuh"
#include "walk_plan.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int PACKED_WIDTH = CHANNELS + VALUE_WIDTH;  // the convolution's input, and then the norm's gate

// What `prepare` leaves for `walk` about one row.
struct alignas(16) Prepared {
    float channels[CHANNELS];      // queries, keys and values
    float gates[VALUE_HEADS][4];  // decay and beta, padded to one chunk of 16 bytes
};

__device__ inline float silu(float value) { return value * sigmoid(value); }
__device__ inline float softplus(float value) { return fmaxf(value, 0) + log1pf(expf(-fabsf(value))); }

// Returns one of the products of GATE_ROWS rows of `inputs` with GATE_OUTPUTS rows of `matrix`: thread t gets that of row
// t / GATE_OUTPUTS with output t % GATE_OUTPUTS. Rows and outputs past the end give numbers that must not be used.
__device__ inline float multiply_gates(const float4* inputs, int rows, const float4* matrix, int outputs, int quads) {
    __shared__ float parts[WARPS][GATE_ROWS * GATE_OUTPUTS];
    float sums[GATE_ROWS][GATE_OUTPUTS] = {};
    for (int quad = threadIdx.x; quad < quads; quad += THREADS) {
        float4 weights[GATE_OUTPUTS];
#pragma unroll
        for (int output = 0; output < GATE_OUTPUTS; ++output) weights[output] = matrix[min(output, outputs - 1) * quads + quad];
#pragma unroll
        for (int row = 0; row < GATE_ROWS; ++row) {
            const float4 x = inputs[min(row, rows - 1) * quads + quad];
#pragma unroll
            for (int output = 0; output < GATE_OUTPUTS; ++output) {
                const float4 w = weights[output];
                sums[row][output] = fmaf(x.w, w.w, fmaf(x.z, w.z, fmaf(x.y, w.y, fmaf(x.x, w.x, sums[row][output]))));
            }
        }
    }
    const bool has_inputs = threadIdx.x / 32 * 32 < quads;
#pragma unroll
    for (int at = 0; at < GATE_ROWS * GATE_OUTPUTS; ++at) {
        const float sum = has_inputs && at / GATE_OUTPUTS < rows ? warp_sum(sums[at / GATE_OUTPUTS][at % GATE_OUTPUTS]) : 0;
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32][at] = sum;
    }
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const auto& part : parts) total += part[threadIdx.x % (GATE_ROWS * GATE_OUTPUTS)];
    return total;
}

// Convolves KEY_DIM channels of a token from `first` on, and normalizes them if they are a query or a key. One warp
// calls it. `packed` begins with the first row of the token's sequence.
__device__ inline void convolve(
    const Token& token, int first, const float* packed, const float* weights, const float* conv_state, float* log, Prepared& prepared
) {
    constexpr int PER_LANE = (KEY_DIM + 31) / 32;
    const float* window[TAPS];  // the inputs of the token and of its nearest ancestors, oldest first
    int index = token.index, committed = TAPS - 1;
#pragma unroll
    for (int tap = TAPS - 1; tap >= 0; --tap) {
        if (index == COMMITTED) window[tap] = conv_state + --committed * CHANNELS;
        else if (index < token.sequence.pending) window[tap] = log + index * LOG_WIDTH;
        else window[tap] = packed + (index - token.sequence.pending) * PACKED_WIDTH;
        if (tap) index = token.ancestor_before(index);
    }
    const int lane = threadIdx.x % 32, end = min(first + KEY_DIM, CHANNELS);
    float own[PER_LANE], results[PER_LANE], squares = 0;
#pragma unroll
    for (int at = 0; at < PER_LANE; ++at) {
        const int channel = min(first + 32 * at + lane, end - 1);
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(weights[tap * CHANNELS + channel], own[at] = window[tap][channel], sum);
        results[at] = first + 32 * at + lane < end ? silu(sum) : 0;
        squares += results[at] * results[at];
    }
    const bool is_query = first < KEY_WIDTH, is_value = first >= 2 * KEY_WIDTH;
    const float factor = is_value ? 1 : 1 / (sqrtf(warp_sum(squares) + 1e-6f) * (is_query ? sqrtf(KEY_DIM) : 1));
    float* logged = log + token.index * LOG_WIDTH;
#pragma unroll
    for (int at = 0; at < PER_LANE; ++at) {
        const int channel = first + 32 * at + lane;
        if (channel >= end) break;
        logged[channel] = own[at];
        prepared.channels[channel] = results[at] * factor;
        if (!is_query && !is_value) logged[LOG_KEYS + channel - KEY_WIDTH] = results[at] * factor;
    }
}

// The first thread blocks compute the gates, each GATE_OUTPUTS of them for GATE_ROWS rows. In the others, a warp
// convolves one head of one row. `inputs` is [rows, hidden], and `decay_and_beta` is [2 * VALUE_HEADS, hidden].
extern "C" __global__ void __launch_bounds__(THREADS) prepare(
    const float4* __restrict__ inputs, const float* __restrict__ packed, const float* __restrict__ conv,
    const float4* __restrict__ decay_and_beta, const float* __restrict__ a_log, const float* __restrict__ dt_bias,
    const float* __restrict__ conv_state, float* log, Prepared* __restrict__ prepared, const Layout* __restrict__ layout,
    const MaskRow* __restrict__ masks, const Span* __restrict__ spans, int rows, int sequences, int hidden
) {
    constexpr int GATE_BLOCKS = (2 * VALUE_HEADS + GATE_OUTPUTS - 1) / GATE_OUTPUTS, HEADS = (CHANNELS + KEY_DIM - 1) / KEY_DIM;
    const int block = blockIdx.x, gate_blocks = (rows + GATE_ROWS - 1) / GATE_ROWS * GATE_BLOCKS;
    if (block >= gate_blocks) {
        const int task = (block - gate_blocks) * WARPS + threadIdx.x / 32, row = task / HEADS;
        if (row >= rows) return;
        const Token token = token_at(layout, masks, spans, sequences, rows, row);
        if (token.is_padding()) return;
        const Sequence sequence = token.sequence;
        packed += sequence.first_row * PACKED_WIDTH;
        return convolve(token, task % HEADS * KEY_DIM, packed, conv, conv_state + sequence.offset, log + sequence.offset, prepared[row]);
    }
    int row = block / GATE_BLOCKS * GATE_ROWS, output = block % GATE_BLOCKS * GATE_OUTPUTS;
    const int quads = hidden / 4;
    const float product = multiply_gates(inputs + row * quads, rows - row, decay_and_beta + output * quads, 2 * VALUE_HEADS - output, quads);
    row += threadIdx.x / GATE_OUTPUTS, output += threadIdx.x % GATE_OUTPUTS;
    if (threadIdx.x >= GATE_ROWS * GATE_OUTPUTS || row >= rows || output >= 2 * VALUE_HEADS) return;
    const Token token = token_at(layout, masks, spans, sequences, rows, row);
    if (token.is_padding()) return;
    if (output < VALUE_HEADS) {
        const float log_decay = -expf(a_log[output]) * softplus(product + dt_bias[output]);
        log[token.sequence.offset + token.index * LOG_WIDTH + LOG_DECAYS + output] = log_decay;
        prepared[row].gates[output][0] = expf(log_decay);
    } else {
        prepared[row].gates[output - VALUE_HEADS][1] = sigmoid(product);
    }
}

constexpr int STAGED_STEPS = 8;  // the steps whose inputs are loaded together

// The part of a row's `Prepared` that one tile needs, in shared memory.
struct alignas(16) Staged {
    float query[KEY_DIM], key[KEY_DIM], values[TILE_COLUMNS], gates[4];
};

// Starts loading the inputs of STAGED_STEPS steps, or of `count` if those are fewer.
__device__ inline void start_staging(Staged* staged, const Step* steps, int count, const Prepared* prepared, TilePlace place) {
    constexpr int CHUNKS = sizeof(Staged) / 16;
#pragma unroll 1
    for (int index = threadIdx.x; index < min(count, STAGED_STEPS) * CHUNKS; index += TILE_THREADS) {
        const int row = steps[index / CHUNKS].row, at = index % CHUNKS * 4;
        if (row < 0) break;
        const float* channels = prepared[row].channels;
        const float* from = at < 2 * KEY_DIM ? channels + at / KEY_DIM * KEY_WIDTH + place.key_head * KEY_DIM + at % KEY_DIM
                          : at < 2 * KEY_DIM + TILE_COLUMNS ? channels + 2 * KEY_WIDTH + blockIdx.x * TILE_COLUMNS + at - 2 * KEY_DIM
                          : prepared[row].gates[place.head];
        start_copy(reinterpret_cast<uint4*>(staged) + index, reinterpret_cast<const uint4*>(from), true);
    }
}

// Takes a tile of the committed state through a token's uncommitted ancestors, which are all in the log by now.
__device__ inline void replay_ancestors(StateTile& tile, const Token& token, const float* log, TilePlace place) {
#pragma unroll 1
    for (int word = 0; 32 * word < token.index; ++word) {
        for (unsigned bits = token.mask->words[word]; bits; bits &= bits - 1) {
            const int ancestor = 32 * word + __ffs(bits) - 1;
            if (ancestor < token.index) tile.replay(log + ancestor * LOG_WIDTH, place);
        }
    }
}

// Computes a token's deltas and its output from its parent's state S, and updates `tile` if the token has children. The
// output is the new state's product with the query, which equals decay * S^T query + delta * dot(key, query). In that
// form it does not wait for the update, and a leaf needs none.
__device__ inline void take_step(StateTile& tile, const Staged& inputs, bool has_children, float* deltas, float* outputs, TilePlace place) {
    const float decay = inputs.gates[0], beta = inputs.gates[1], *values = inputs.values + place.column % TILE_COLUMNS;
    const Slice key = Slice::of<true>(inputs.key, place), query = Slice::of<true>(inputs.query, place);
    const float2 recalled = tile.times(key), read = tile.times(query);
    const float overlap = key.dot(query);
    const float2 delta = {beta * (values[0] - decay * recalled.x), beta * (values[1] - decay * recalled.y)};
    const float2 output = {fmaf(overlap, delta.x, decay * read.x), fmaf(overlap, delta.y, decay * read.y)};
    if (has_children) tile.update(decay, key, delta);
    if (place.lane == 0) {
        deltas[place.column] = delta.x, deltas[place.column + 1] = delta.y;
        *reinterpret_cast<float2*>(outputs + place.column) = output;
    }
}

// Writes each token's deltas to the log, and its output to `outputs`, which is [rows, VALUE_WIDTH]. The grid
// is (tiles, sequences). The launch bound keeps all 192 tiles of the largest model resident on 64 multiprocessors.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, TILE_THREADS > 128 ? 1 : 3) walk(
    const Prepared* __restrict__ prepared, const Step* __restrict__ plan, const float* __restrict__ state, float* log,
    float* __restrict__ outputs, const Layout* __restrict__ layout, const MaskRow* __restrict__ masks,
    const Span* __restrict__ spans, int rows, int sequences
) {
    __shared__ Step steps[MAX_BATCH_TOKENS];
    __shared__ Staged staged[2][STAGED_STEPS];  // one half is being loaded while the other is in use
    const Sequence sequence = sequence_at(layout, spans, sequences, rows, blockIdx.y);
    if (sequence.rows == 0) return;
    state += sequence.offset, log += sequence.offset;
    const TilePlace place;
    StateTile tile, saved[SAVED_STATES] = {};
    tile.load(state, place);
    for (int turn = threadIdx.x; turn < sequence.rows; turn += TILE_THREADS) steps[turn] = plan[sequence.first_row + turn];
    __syncthreads();
    start_staging(staged[0], steps, sequence.rows, prepared, place);

    // The outer loop moves states, and the inner one takes the steps that need no move. In a single loop the compiler
    // would turn the moves into selects, which every step would pay for.
    for (int turn = 0; turn < sequence.rows && steps[turn].row >= 0;) {
        const Step first = steps[turn];
        if (first.parent_in == NOWHERE) {
            __syncthreads();  // another lane has logged this thread's deltas
            tile.load(state, place);
            replay_ancestors(tile, Token(sequence, masks, first.row), log, place);
        }
#pragma unroll
        for (int at = 0; at < SAVED_STATES; ++at) {
            if (first.parent_in == at) tile = saved[at];
            if (first.save_to == at) saved[at] = tile;
        }
        do {
            const int half = turn / STAGED_STEPS % 2, row = steps[turn].row;
            if (const int next = turn + STAGED_STEPS; turn % STAGED_STEPS == 0) {
                finish_copies();
                __syncthreads();
                start_staging(staged[1 - half], steps + next, sequence.rows - next, prepared, place);
            }
            float* deltas = log + (sequence.pending + row - sequence.first_row) * LOG_WIDTH + LOG_DELTAS;
            take_step(tile, staged[half][turn % STAGED_STEPS], steps[turn].has_children, deltas, outputs + row * VALUE_WIDTH, place);
        } while (++turn < sequence.rows && steps[turn].moves_no_state());
    }
    finish_copies();
}

// Computes rms_norm(output) * weights * silu(gate) within each head, four numbers in each thread. Padding gets zeros.
// Either result may be null. The grid is (rows, pieces of a row).
extern "C" __global__ void __launch_bounds__(THREADS) gated_norm(
    const float4* __restrict__ outputs, const float4* __restrict__ packed, const float4* __restrict__ weights,
    float4* __restrict__ mixed, unsigned* __restrict__ quantized, const Layout* __restrict__ layout,
    const MaskRow* __restrict__ masks, const Span* __restrict__ spans, int rows, int sequences, float epsilon
) {
    constexpr int HEAD_QUADS = VALUE_DIM / 4, ROW_QUADS = VALUE_WIDTH / 4;
    const int row = blockIdx.x, thread = blockIdx.y * THREADS + threadIdx.x, quad = thread % ROW_QUADS;
    if (thread / 32 * 32 >= ROW_QUADS) return;
    float4 result = {0, 0, 0, 0};
    if (!token_at(layout, masks, spans, sequences, rows, row).is_padding()) {
        const float4* head = outputs + row * ROW_QUADS + quad / HEAD_QUADS * HEAD_QUADS;
        float squares = 0;
#pragma unroll
        for (int at = 0; at < HEAD_QUADS; at += 4) {  // four neighbouring lanes are always in one head
            const float4 each = head[at + quad % 4];
            squares += each.x * each.x + each.y * each.y + each.z * each.z + each.w * each.w;
        }
        const float factor = 1 / sqrtf(warp_sum<4>(squares) / VALUE_DIM + epsilon);
        const float4 own = head[quad % HEAD_QUADS], weight = weights[quad % HEAD_QUADS];
        const float4 gate = packed[(row * PACKED_WIDTH + CHANNELS) / 4 + quad];
        result = {own.x * factor * weight.x * silu(gate.x), own.y * factor * weight.y * silu(gate.y),
                  own.z * factor * weight.z * silu(gate.z), own.w * factor * weight.w * silu(gate.w)};
    }
    store_four(result, mixed, quantized, row, quad, rows, ROW_QUADS, thread == quad);
}
