// The matmul of int8 activations with a packed int4 or int8 matrix. This file is compiled once for each ISA variant. A
// row is a token.
//
// The dot product over one block of 64 inputs is an exact integer. It is scaled and added to a float total, block after
// block. That order is the same for every batch, so a row's result does not depend on the other rows.

constexpr int GROUP_BLOCKS = 4;  // blocks that all rows go through before the next ones are read; they fit in L1
constexpr int CHUNK_ROWS = 32;  // rows that are multiplied together; their totals fit in L1
constexpr int L2_AHEAD = 16384, L1_AHEAD = 4096;  // how many bytes ahead the weights are prefetched into each cache
using Totals = float[CHUNK_ROWS * PANEL];

float dot_floats(const float* left, const float* right, int count) {
    Floats sums[2] = {};
    for (int at = 0; at < count; at += 2 * LANES) {
        UNROLLED for (int half = 0; half < 2; ++half) {
            sums[half] = multiply_add(load<Floats>(left + at + half * LANES), load<Floats>(right + at + half * LANES), sums[half]);
        }
    }
    return sum_of(sums[0] + sums[1]);
}

inline float inverse_rms(const float* values, int count, float epsilon) { return 1 / sqrtf(dot_floats(values, values, count) / count + epsilon); }

// Applies the RMS norm to any number of values.
void normalize(const float* values, const float* weights, int count, float epsilon, float* results) {
    const int whole = count / BLOCK * BLOCK;
    float squares = dot_floats(values, values, whole);
    for (int at = whole; at < count; ++at) squares += values[at] * values[at];
    const float factor = 1 / sqrtf(squares / count + epsilon);
    for (int at = 0; at < count; ++at) results[at] = values[at] * factor * weights[at];
}

// Applies the RMS norm to one row, if the job has one, and quantizes the row to int8 with a scale for each block.
void quantize_row(const QuantizedMatMul& job, int row) {
    const float* activations = job.activations + size_t(row) * job.inputs;
    // The norm's factor is the same for the whole row, so it is folded into the scales.
    const float norm_factor = job.norm ? inverse_rms(activations, job.inputs, job.epsilon) : 1;
    for (int block = 0; block < job.inputs / BLOCK; ++block) {
        float values[BLOCK];
        UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
            const Floats some = load<Floats>(activations + block * BLOCK + at);
            store(values + at, job.norm ? some * load<Floats>(job.norm + block * BLOCK + at) : some);
        }
        QuantizedBlock& quantized = job.quantized[size_t(block) * job.rows + row];
        // Non-negative floats compare like their bits, and a NaN's bits are the largest. So taking the maximum in
        // integers lets a NaN reach the scale, and from there the results.
        Ints magnitudes = 0, sums = 0;
        for (int at = 0; at < BLOCK; at += LANES) magnitudes = __builtin_elementwise_max(magnitudes, load<Ints>(values + at) & 0x7FFFFFFF);
        const float peak = __builtin_bit_cast(float, __builtin_reduce_max(magnitudes));
        const float factor = peak > 1e-30f ? 127 / peak : 0;
        for (int at = 0; at < BLOCK; at += LANES) {
            const auto bytes = __builtin_convertvector(extract_integer(load<Floats>(values + at) * factor + ROUNDING_MAGIC), Vector<int8_t, LANES>);
            store(quantized.words + at / 4, bytes);
            sums += __builtin_convertvector(bytes, Ints);
        }
        const int sum = __builtin_reduce_add(sums), upper = __builtin_reduce_add(sums & ((lane_numbers() & 2) != 0));
        quantized.scale = peak / 127 * norm_factor, quantized.sum = sum;
        quantized.half_offsets[0] = int16_t(-8 * (sum - upper)), quantized.half_offsets[1] = int16_t(-8 * upper);
    }
}

// Loads the weights of LANES outputs for the four inputs of one word, a byte each. `block` is at the tile's first output.
template <int BITS>
__attribute__((always_inline)) inline Ints load_weights(const uint8_t* block, int word, int column, Prefetcher& prefetcher) {
    if (column * LANES % 16 == 0 && word * BITS % 8 == 0) prefetcher.advance_and_promote(L2_AHEAD - L1_AHEAD);
    const Ints weights = load<Ints>(block + word_offset(BITS, word * BITS / 8, column * LANES));
    return BITS == 4 ? weights >> word % 2 * 4 & 0x0F0F0F0F : weights;
}

// Adds one block's integer dot products to `sums`. Each weight is unpacked once for all the rows.
template <int BITS, int ROWS>
__attribute__((always_inline)) inline void dot_tile(const uint8_t* block, const QuantizedBlock* rows, Ints (&sums)[ROWS][TILE_VECTORS], Prefetcher& prefetcher) {
#ifdef DOT_TILE_IN_PAIRS
    if constexpr (ROWS > 1) return dot_tile_in_pairs(rows, sums, [&](int word, int column) { return load_weights<BITS>(block, word, column, prefetcher); });
#endif
    _Pragma("unroll 4") for (int word = 0; word < BLOCK / 4; ++word) {
        Ints weights[TILE_VECTORS];
        UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) weights[column] = load_weights<BITS>(block, word, column, prefetcher);
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
                Ints& sum = sums[row][column];
                sum = (BITS == 4 ? dot_nibbles : dot_bytes)(sum, weights[column], rows[row].words[word]);
            }
        }
    }
}

// Adds one block's contribution to `totals`, for TILE_VECTORS vectors of outputs from `first` on.
template <int BITS, int ROWS>
__attribute__((always_inline)) inline void multiply_tile(const uint8_t* block, int first, const QuantizedBlock* rows, Floats (&totals)[ROWS][TILE_VECTORS], Prefetcher& prefetcher) {
    Ints sums[ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        UNROLLED for (Ints& sum : sums[row]) sum = BITS == 4 ? start_nibbles(rows[row]) : start_bytes(rows[row]);
    }
    dot_tile<BITS>(block + word_offset(BITS, 0, first) - word_offset(BITS, 0, 0), rows, sums, prefetcher);
    UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
        const Floats scales = load_halves(block + 2 * (first + column * LANES));
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            const Floats sum = __builtin_convertvector(BITS == 4 ? finish_nibbles(sums[row][column]) : sums[row][column], Floats);
            totals[row][column] = multiply_add(sum, scales * rows[row].scale, totals[row][column]);
        }
    }
}

// Multiplies `count` rows by consecutive blocks of one panel, whose activations are `stride` apart. The template recurses
// until ROWS equals `count`, so that the loops unroll and the totals stay in registers as far as they fit.
template <int BITS, int ROWS = TILE_ROWS>
void multiply_blocks(const uint8_t* block, int blocks, const QuantizedBlock* rows, int count, int stride, float* totals, Prefetcher& shared) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_blocks<BITS, ROWS - 1>(block, blocks, rows, count, stride, totals, shared);
    }
    Prefetcher prefetcher = shared;
    _Pragma("nounroll") for (int first = 0; first < PANEL; first += TILE_VECTORS * LANES) {
        Floats tile[ROWS][TILE_VECTORS];
        const auto place = [&](int at) { return totals + at / TILE_VECTORS * PANEL + first + at % TILE_VECTORS * LANES; };
        UNROLLED for (int at = 0; at < ROWS * TILE_VECTORS; ++at) tile[at / TILE_VECTORS][at % TILE_VECTORS] = load<Floats>(place(at));
        _Pragma("nounroll") for (int index = 0; index < blocks; ++index) {
            if (!first) prefetcher.advance_and_promote(L2_AHEAD - L1_AHEAD);  // for the cache line that holds the block's scales
            multiply_tile<BITS, ROWS>(block + index * block_bytes(BITS), first, rows + size_t(index) * stride, tile, prefetcher);
        }
        UNROLLED for (int at = 0; at < ROWS * TILE_VECTORS; ++at) store(place(at), tile[at / TILE_VECTORS][at % TILE_VECTORS]);
    }
    shared = prefetcher;
}

// Multiplies up to CHUNK_ROWS rows by one panel. The outer loop is over a few blocks at a time, so the weights are read
// from memory once, at an even pace, while the arithmetic for all the rows goes on.
template <int BITS>
void multiply_rows(const QuantizedMatMul& job, const uint8_t* matrix, int panel, int first_row, int rows, float* totals) {
    const int blocks = job.inputs / BLOCK, sweeps = blocks_for(rows, TILE_ROWS), height = blocks_for(rows, sweeps);
    clear(totals, rows * PANEL);
    for (int index = 0; index < blocks; index += GROUP_BLOCKS) {
        const uint8_t* block = matrix + (size_t(panel) * blocks + index) * block_bytes(BITS);
        const QuantizedBlock* quantized = job.quantized + size_t(index) * job.rows + first_row;
        Prefetcher prefetcher(block, L2_AHEAD, sweeps);
        for (int row = 0; row < rows; row += height) {
            multiply_blocks<BITS>(block, min_of(GROUP_BLOCKS, blocks - index), quantized + row, min_of(height, rows - row), job.rows, totals + row * PANEL, prefetcher);
        }
    }
}

inline void write_results(const QuantizedMatMul& job, const float* totals, size_t place, int count) {
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        store(job.results + place + at, load<Floats>(totals + at) + (job.addend ? load<Floats>(job.addend + place + at) : 0.0f));
    }
    for (; at < count; ++at) job.results[place + at] = totals[at] + (job.addend ? job.addend[place + at] : 0);
}

// Computes PANEL outputs of every row, with the gate and the addend. The rows must have been quantized.
void multiply_panel(const QuantizedMatMul& job, int panel) {
    const auto multiply = job.bits == 4 ? multiply_rows<4> : multiply_rows<8>;
    alignas(64) Totals totals, gates;
    for (int first = 0; first < job.rows; first += CHUNK_ROWS) {
        const int rows = min_of(CHUNK_ROWS, job.rows - first), output = panel * PANEL;
        multiply(job, job.matrix, panel, first, rows, totals);
        if (job.gate) multiply(job, job.gate, panel, first, rows, gates);
        for (int at = 0; job.gate && at < rows * PANEL; at += LANES) {
            // SiLU is x * sigmoid(x). GELU's tanh approximation is x * sigmoid(a cubic in x), so the two share the
            // sigmoid.
            const Floats gate = load<Floats>(gates + at), argument = job.gelu ? gate * (1.59576912f + 0.0713548163f * gate * gate) : gate;
            store(totals + at, load<Floats>(totals + at) * (gate / (1.0f + exponential(-clamp(argument, 80)))));
        }
        for (int row = 0; row < rows; ++row) {
            write_results(job, totals + row * PANEL, size_t(first + row) * job.stride + output, min_of(PANEL, job.outputs - output));
        }
    }
}
