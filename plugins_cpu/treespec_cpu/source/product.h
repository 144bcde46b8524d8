// The product of int8 activations with a packed matrix. Included once for each processor family.
//
// A block's sum is an exact integer, and blocks are added up in order. So a row's result depends on that row alone.

constexpr int CHUNK_ROWS = 30;  // whose totals stay in the first-level cache
constexpr int AHEAD = 16384, LIFTED_AHEAD = 1024;  // bytes of weights
using Totals = float[CHUNK_ROWS * PANEL];

float dot_floats(const float* left, const float* right, int count) {
    Floats sums[2] = {};
    for (int at = 0; at < count; at += 2 * LANES) {
        UNROLLED for (int half = 0; half < 2; ++half) {
            sums[half] = multiply_add(load<Floats>(left + at + half * LANES), load<Floats>(right + at + half * LANES), sums[half]);
        }
    }
    float total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += sums[0][lane] + sums[1][lane];
    return total;
}

inline float inverse_rms(const float* values, int count, float epsilon) { return 1 / sqrtf(dot_floats(values, values, count) / count + epsilon); }

void quantize_row(const Product& job, int row) {
    const float* activations = job.activations + size_t(row) * job.inputs;
    const float norm_factor = job.norm ? inverse_rms(activations, job.inputs, job.epsilon) : 1;  // it goes into the scales
    for (int block = 0; block < job.inputs / BLOCK; ++block) {
        float values[BLOCK];
        UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
            const Floats some = load<Floats>(activations + block * BLOCK + at);
            store(values + at, job.norm ? some * load<Floats>(job.norm + block * BLOCK + at) : some);
        }
        Quantized& quantized = job.quantized[size_t(block) * job.rows + row];
        Ints magnitudes = 0, sums = 0;  // as integers they order alike, and a NaN is the largest, so it spreads
        for (int at = 0; at < BLOCK; at += LANES) magnitudes = __builtin_elementwise_max(magnitudes, load<Ints>(values + at) & 0x7FFFFFFF);
        const float peak = __builtin_bit_cast(float, __builtin_reduce_max(magnitudes));
        const float factor = peak > 1e-30f ? 127 / peak : 0;
        for (int at = 0; at < BLOCK; at += LANES) {
            const auto bytes = __builtin_convertvector(integer_in(load<Floats>(values + at) * factor + ROUNDER), Vector<int8_t, LANES>);
            store(quantized.words + at / 4, bytes);
            sums += __builtin_convertvector(bytes, Ints);
        }
        int halves[2] = {};
        for (int lane = 0; lane < LANES; ++lane) halves[lane / 2 % 2] += sums[lane];
        quantized.scale = peak / 127 * norm_factor, quantized.sum = halves[0] + halves[1];
        for (int half = 0; half < 2; ++half) quantized.half_offsets[half] = int16_t(-8 * halves[half]);
    }
}

// Adds one block's share to the totals [ROWS, PANEL] of WIDE vectors of outputs. Each weight is unpacked once.
template <int BITS, int ROWS>
__attribute__((always_inline)) inline void multiply_tile(const uint8_t* block, int first, const Quantized* rows, float* totals, Prefetcher& stream) {
    const int start = word_offset(BITS, 0, first) - word_offset(BITS, 0, 0);
    Ints sums[ROWS][WIDE];
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        UNROLLED for (Ints& sum : sums[row]) sum = BITS == 4 ? start_nibbles(rows[row]) : start_bytes(rows[row]);
    }
    _Pragma("unroll 4") for (int word = 0; word < BLOCK / 4; ++word) {
        Ints weights[WIDE];
        UNROLLED for (int column = 0; column < WIDE; ++column) {
            const int offset = word_offset(BITS, word * BITS / 8, column * LANES) + start;
            if (column * LANES % 16 == 0 && word * BITS % 8 == 0) stream.advance_and_lift(AHEAD - LIFTED_AHEAD);
            weights[column] = load<Ints>(block + offset);
            if (BITS == 4) weights[column] = weights[column] >> word % 2 * 4 & 0x0F0F0F0F;
        }
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            UNROLLED for (int column = 0; column < WIDE; ++column) {
                Ints& sum = sums[row][column];
                sum = (BITS == 4 ? dot_nibbles : dot_bytes)(sum, weights[column], rows[row].words[word]);
            }
        }
    }
    UNROLLED for (int column = 0; column < WIDE; ++column) {
        const Floats scales = load_halves(block + 2 * (first + column * LANES));
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            float* total = totals + row * PANEL + first + column * LANES;
            const Floats sum = __builtin_convertvector(BITS == 4 ? finish_nibbles(sums[row][column]) : sums[row][column], Floats);
            store(total, multiply_add(sum, scales * rows[row].scale, load<Floats>(total)));
        }
    }
}

template <int BITS, int ROWS = TALL>
__attribute__((always_inline)) inline void multiply_block(const uint8_t* block, const Quantized* rows, int count, float* totals, Prefetcher& stream) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_block<BITS, ROWS - 1>(block, rows, count, totals, stream);
    }
    stream.advance_and_lift(AHEAD - LIFTED_AHEAD);  // for the line of scales
    _Pragma("nounroll") for (int first = 0; first < PANEL; first += WIDE * LANES) multiply_tile<BITS, ROWS>(block, first, rows, totals, stream);
}

// Block by block for all the rows, so that the weights stream in at an even pace while the arithmetic goes on.
template <int BITS>
void multiply_rows(const Product& job, const uint8_t* matrix, int panel, int first_row, int rows, float* totals) {
    const int blocks = job.inputs / BLOCK, sweeps = blocks_for(rows, TALL), height = blocks_for(rows, sweeps);
    const uint8_t* block = matrix + size_t(panel) * blocks * block_bytes(BITS);
    const Prefetcher start(block, AHEAD, sweeps);
    memset(totals, 0, sizeof(float) * rows * PANEL);
    for (int index = 0; index < blocks; ++index, block += block_bytes(BITS)) {
        const Quantized* quantized = job.quantized + size_t(index) * job.rows + first_row;
        Prefetcher stream = start;
        stream.next += size_t(index) * block_bytes(BITS);
        for (int row = 0; row < rows; row += height) {
            multiply_block<BITS>(block, quantized + row, least(height, rows - row), totals + row * PANEL, stream);
        }
    }
}

inline void write_results(const Product& job, const float* totals, size_t place, int count) {
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        store(job.results + place + at, load<Floats>(totals + at) + (job.addend ? load<Floats>(job.addend + place + at) : 0.0f));
    }
    for (; at < count; ++at) job.results[place + at] = totals[at] + (job.addend ? job.addend[place + at] : 0);
}

void multiply_panel(const Product& job, int panel) {
    const auto multiply = job.bits == 4 ? multiply_rows<4> : multiply_rows<8>;
    alignas(64) Totals totals, gates;
    for (int first = 0; first < job.rows; first += CHUNK_ROWS) {
        const int rows = least(CHUNK_ROWS, job.rows - first), output = panel * PANEL;
        multiply(job, job.matrix, panel, first, rows, totals);
        if (job.gate) multiply(job, job.gate, panel, first, rows, gates);
        for (int at = 0; job.gate && at < rows * PANEL; at += LANES) {
            const Floats gate = load<Floats>(gates + at), argument = job.gelu ? gate * (1.59576912f + 0.0713548163f * gate * gate) : gate;
            store(totals + at, load<Floats>(totals + at) * (gate / (1.0f + exponential(-bounded(argument, 80)))));  // a tanh is a scaled sigmoid
        }
        for (int row = 0; row < rows; ++row) {
            write_results(job, totals + row * PANEL, size_t(first + row) * job.stride + output, least(PANEL, job.outputs - output));
        }
    }
}
