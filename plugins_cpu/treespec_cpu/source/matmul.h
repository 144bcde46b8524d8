// The matmul of int8 activations with a packed int4, MXFP4 or int8 matrix. This file is compiled once for each ISA
// variant. A row is a token.
//
// The dot product over one block of inputs is an exact integer. It is scaled and added to a float total, block after
// block. That order is the same for every batch, so a row's result does not depend on the other rows.

constexpr int GROUP_INPUTS = 256;  // all rows go through their weights before the next ones are read; those fit in L1
constexpr int CHUNK_ROWS = 32;  // rows that are multiplied together; their totals fit in L1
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
template <int SIZE>
void quantize_blocks(const QuantizedMatMul& job, int row) {
    const float* activations = job.activations + size_t(row) * job.inputs;
    // The norm's factor is the same for the whole row, so it is folded into the scales.
    // So is the half that undoes the doubling of MXFP4's values.
    const BlockFormat& format = FORMATS[job.format];
    const float norm_factor = (job.norm ? inverse_rms(activations, job.inputs, job.epsilon) : 1) * (format.is_mxfp4 ? 0.5f : 1);
    for (int block = 0; block < job.inputs / SIZE; ++block) {
        float values[SIZE];
        UNROLLED for (int at = 0; at < SIZE; at += LANES) {
            const Floats some = load<Floats>(activations + block * SIZE + at);
            store(values + at, job.norm ? some * load<Floats>(job.norm + block * SIZE + at) : some);
        }
        auto& quantized = reinterpret_cast<QuantizedBlock<SIZE>*>(job.quantized)[size_t(block) * job.rows + row];
        // Non-negative floats compare like their bits, and a NaN's bits are the largest. So taking the maximum in
        // integers lets a NaN reach the scale, and from there the results.
        Ints magnitudes = 0, sums = 0;
        const auto include = [&](Floats some) { magnitudes = __builtin_elementwise_max(magnitudes, __builtin_bit_cast(Ints, some) & 0x7FFFFFFF); };
        for (int at = 0; at < SIZE; at += LANES) include(load<Floats>(values + at));
        for (int at = 0; LIMITS_PAIRS && format.bits == 8 && at < SIZE; at += 2 * LANES) {
            Vector<float, 2 * LANES> pairs;
            memcpy(&pairs, values + at, sizeof pairs);
            include(pairs.even + pairs.odd);
        }
        const float peak = __builtin_bit_cast(float, __builtin_reduce_max(magnitudes));
        const float factor = peak > 1e-30f ? 127 / peak : 0;
        for (int at = 0; at < SIZE; at += LANES) {
            const auto bytes = __builtin_convertvector(extract_integer(load<Floats>(values + at) * factor + ROUNDING_MAGIC), Vector<int8_t, LANES>);
            store(quantized.words + at / 4, bytes);
            sums += __builtin_convertvector(bytes, Ints);
        }
        const int sum = __builtin_reduce_add(sums), upper = __builtin_reduce_add(sums & ((lane_numbers() & 2) != 0));
        quantized.scale = peak / 127 * norm_factor, quantized.offset = -format.offset() * sum, quantized.scaled_sum = quantized.scale * sum;
        quantized.half_offsets[0] = int16_t(-format.offset() * (sum - upper)), quantized.half_offsets[1] = int16_t(-format.offset() * upper);
    }
}

void quantize_row(const QuantizedMatMul& job, int row) { (FORMATS[job.format].block == BLOCK ? quantize_blocks<BLOCK> : quantize_blocks<SMALL_BLOCK>)(job, row); }

// From here on, the template parameter F is an index into FORMATS.
template <int F>
using Activations = QuantizedBlock<FORMATS[F].block>;

// Loads the weights of LANES outputs for the four inputs of one word, a byte each. `words` is at the tile's first output.
template <int F, int PANELS>
__attribute__((always_inline)) inline Ints load_weights(const uint8_t* words, int word, int column, WeightPrefetcher<PANELS>& prefetcher) {
    constexpr int BITS = FORMATS[F].bits;
    if (column * LANES % 16 == 0 && word * BITS % 8 == 0) prefetcher.advance();
    const Ints weights = load<Ints>(words + FORMATS[F].word_offset(word * BITS / 8, column * LANES));
    const Ints nibbles = weights >> word % 2 * 4 & 0x0F0F0F0F;
    return BITS == 8 ? weights : FORMATS[F].is_mxfp4 ? look_up_mxfp4(nibbles) : nibbles;
}

// Loads the scales of LANES outputs from a block's header. An MXFP4 scale is the exponent of a float.
template <int F>
inline Floats load_scales(const uint8_t* header, int first) {
    if (!FORMATS[F].is_mxfp4) return load_halves(header + 2 * first);
    return __builtin_bit_cast(Floats, __builtin_convertvector(load<Vector<uint8_t, LANES>>(header + first), Ints) << 23);
}

// Adds one block's integer dot products to `sums`. Each weight is unpacked once for all the rows.
template <int F, int ROWS, int PANELS>
__attribute__((always_inline)) inline void dot_tile(const uint8_t* words, const Activations<F>* rows, Ints (&sums)[ROWS][TILE_VECTORS], WeightPrefetcher<PANELS>& prefetcher) {
#ifdef DOT_TILE_IN_PAIRS
    if constexpr (ROWS > 1) return dot_tile_in_pairs(rows, sums, [&](int word, int column) { return load_weights<F>(words, word, column, prefetcher); });
#endif
    _Pragma("unroll 8") for (int word = 0; word < FORMATS[F].block / 4; ++word) {
        Ints weights[TILE_VECTORS];
        UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) weights[column] = load_weights<F>(words, word, column, prefetcher);
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
                Ints& sum = sums[row][column];
                sum = (FORMATS[F].bits == 4 ? dot_nibbles : dot_bytes)(sum, weights[column], rows[row].words[word]);
            }
        }
    }
}

// Adds one block's contribution to `totals` [ROWS, PANEL], for TILE_VECTORS vectors of outputs from `first` on.
template <int F, int ROWS, int PANELS>
__attribute__((always_inline)) inline void multiply_tile(const uint8_t* block, int first, const Activations<F>* rows, float* totals, WeightPrefetcher<PANELS>& prefetcher) {
    constexpr BlockFormat FORMAT = FORMATS[F];
    Ints sums[ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        UNROLLED for (Ints& sum : sums[row]) sum = FORMAT.bits == 4 ? start_nibbles(rows[row]) : start_bytes(rows[row]);
    }
    dot_tile<F>(block + FORMAT.header_bytes() + FORMAT.word_offset(0, first), rows, sums, prefetcher);
    asm volatile("" ::: "memory");  // the sums need all registers, so what follows must not be loaded before this
    UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
        const Floats scales = load_scales<F>(block, first + column * LANES);
        // The sums are those of the integers less 8, which the minima make up for.
        const Floats minima = FORMAT.has_minima ? multiply_add(scales, 8.0f, load_halves(block + 2 * (PANEL + first + column * LANES))) : 0.0f;
        UNROLLED for (int row = 0; row < ROWS; ++row) {
            const Floats sum = __builtin_convertvector(FORMAT.bits == 4 ? finish_nibbles(sums[row][column]) : sums[row][column], Floats);
            float* place = totals + row * PANEL + first + column * LANES;
            Floats total = load<Floats>(place);
            if (FORMAT.has_minima) total = multiply_add(minima, rows[row].scaled_sum, total);
            store(place, multiply_add(sum, scales * rows[row].scale, total));
        }
    }
}

// Multiplies `count` rows by consecutive blocks of one panel, whose activations are `stride` apart. The template recurses
// until ROWS equals `count`, so that the loops unroll and the sums stay in registers.
template <int F, int ROWS, int PANELS>
void multiply_blocks(const uint8_t* block, int blocks, const Activations<F>* rows, int count, int stride, float* totals, WeightPrefetcher<PANELS>& shared) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_blocks<F, ROWS - 1>(block, blocks, rows, count, stride, totals, shared);
    }
    WeightPrefetcher<PANELS> prefetcher = shared;
    _Pragma("nounroll") for (int index = 0; index < blocks; ++index, block += FORMATS[F].block_bytes(), rows += stride) {
        for (int line = 0; line < blocks_for(FORMATS[F].header_bytes(), 64); ++line) prefetcher.advance();
        _Pragma("nounroll") for (int first = 0; first < PANEL; first += TILE_VECTORS * LANES) multiply_tile<F, ROWS>(block, first, rows, totals, prefetcher);
    }
    shared = prefetcher;
}

// Multiplies up to CHUNK_ROWS rows by one panel, or up to two rows by two consecutive panels. The outer loop is over a
// few blocks at a time, so the weights are read from memory once, at an even pace, while the arithmetic for all the rows
// goes on. The template recurses until F is the job's format.
template <int PANELS, int F = FORMAT_COUNT - 1>
void multiply_rows(const QuantizedMatMul& job, const uint8_t* matrix, int panel, int first_row, int rows, Totals* totals) {
    if constexpr (F > 0) {
        if (job.format < F) return multiply_rows<PANELS, F - 1>(job, matrix, panel, first_row, rows, totals);
    }
    constexpr int GROUP = (PANELS == 1 ? GROUP_INPUTS : BLOCK) / FORMATS[F].block, ROWS = PANELS == 1 ? TILE_ROWS : 2;
    const int blocks = job.inputs / FORMATS[F].block, sweeps = blocks_for(rows, TILE_ROWS), height = blocks_for(rows, sweeps);
    for (int own = 0; own < PANELS; ++own) clear(totals[own], rows * PANEL);
    for (int index = 0; index < blocks; index += GROUP) {
        const auto* quantized = reinterpret_cast<const Activations<F>*>(job.quantized) + size_t(index) * job.rows + first_row;
        for (int own = 0; own < PANELS; ++own) {
            const uint8_t* block = matrix + (size_t(panel + own) * blocks + index) * FORMATS[F].block_bytes();
            WeightPrefetcher<PANELS> prefetcher(block, sweeps);
            for (int row = 0; row < rows; row += height) {
                multiply_blocks<F, ROWS>(block, min_of(GROUP, blocks - index), quantized + row, min_of(height, rows - row), job.rows, totals[own] + row * PANEL, prefetcher);
            }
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

// Computes PANELS * PANEL outputs of every row, with the gate and the addend.
template <int PANELS>
void compute_outputs(const QuantizedMatMul& job, int panel) {
    alignas(64) Totals totals[PANELS], gates[PANELS];
    for (int first = 0; first < job.rows; first += CHUNK_ROWS) {
        const int rows = min_of(CHUNK_ROWS, job.rows - first);
        multiply_rows<PANELS>(job, job.matrix, panel, first, rows, totals);
        if (job.gate) multiply_rows<PANELS>(job, job.gate, panel, first, rows, gates);
        for (int own = 0, output = panel * PANEL; own < PANELS; ++own, output += PANEL) {
            for (int at = 0; job.gate && at < rows * PANEL; at += LANES) {
                store(totals[own] + at, load<Floats>(totals[own] + at) * activate(load<Floats>(gates[own] + at), job.gelu ? GELU : SILU));
            }
            for (int row = 0; row < rows; ++row) {
                write_results(job, totals[own] + row * PANEL, size_t(first + row) * job.stride + output, min_of(PANEL, job.outputs - output));
            }
        }
    }
}

// Computes the outputs of the panels in [begin, end). The rows must have been quantized.
void multiply_panels(const QuantizedMatMul& job, int begin, int end) {
    if constexpr (READS_TWO_PANELS) {
        // Two streams come from memory faster than one. That pays while only memory counts: for one row, or two in int8.
        for (; job.rows <= FORMATS[job.format].bits / 4 && begin + 1 < end; begin += 2) compute_outputs<2>(job, begin);
    }
    for (; begin < end; ++begin) compute_outputs<1>(job, begin);
}
