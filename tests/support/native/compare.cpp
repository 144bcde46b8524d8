// Compares each ISA variant that this CPU can run with a reference in double precision, and prints the worst errors. If
// a token's result depends on the other tokens of its batch, even in one bit, the error is infinite.
//
// Every array has exactly the size that it needs, so that a sanitizer notices an overrun. The program needs no Python,
// so it also runs under an emulator.

#include <stdio.h>

#include "launchers.h"
#include "packing.h"

uint32_t state = 1;
uint32_t draw() { return (state = state * 1664525 + 1013904223) >> 8; }
float uniform() { return draw() / float(1 << 23) - 1; }

template <typename Item>
struct Array {
    Item* items;
    explicit Array(size_t count) : items(static_cast<Item*>(calloc(count, sizeof(Item)))) {}
    ~Array() { free(items); }
    operator Item*() const { return items; }
};

double matmul_error(const Kernels& kernels, int format, int rows, int inputs, int outputs, bool gated) {
    const auto [bits, block, has_minima, is_mxfp4] = FORMATS[format];
    Array<uint8_t> integers(outputs * inputs * bits / 8), packed(blocks_for(outputs, PANEL) * FORMATS[format].panel_bytes(inputs));
    Array<_Float16> scales(outputs * inputs / block), minima(outputs * inputs / block);
    Array<float> activations(rows * inputs), results(rows * outputs);
    Array<uint8_t> quantized(rows * quantized_bytes(inputs));
    // Whole numbers with a 127 in each block are quantized exactly. The first row and the first output hold extreme
    // values, to give the largest possible sums.
    for (int at = 0; at < rows * inputs; ++at) activations[at] = at < inputs || at % block == 5 ? 127 : int(draw() % 255) - 127;
    // For int8, some variants also need each pair's sum to be within 127.
    for (int at = 0; bits == 8 && at < rows * inputs; at += 2) {
        const float sum = activations[at] + activations[at + 1];
        activations[at] -= sum - fmaxf(-127, fminf(sum, 127));
    }
    for (int at = 0; at < outputs * inputs * bits / 8; ++at) integers[at] = at < inputs * bits / 8 ? (has_minima ? 0 : is_mxfp4 ? 0xFF : bits == 4 ? 0x88 : 0x80) : draw();
    Array<uint8_t> exponents(outputs * inputs / block);
    for (int at = 0; at < outputs * inputs / block; ++at) {
        exponents[at] = 112 + draw() % 4;
        scales[at] = _Float16(3 * uniform() / (bits == 4 ? 8000 : 128000));
        if (has_minima) minima[at] = _Float16((uniform() - 7) * scales[at]);
    }
    pack_panels(format, integers, is_mxfp4 ? exponents.items : reinterpret_cast<uint8_t*>(scales.items), reinterpret_cast<uint8_t*>(minima.items), outputs, inputs, block, packed);
    const QuantizedMatMul job = {rows, inputs, outputs, format, activations, packed, gated ? packed.items : nullptr, quantized, results, outputs};
    for (int row = 0; row < rows; ++row) kernels.quantize_row(job, row);
    kernels.multiply_panels(job, 0, job.panels());
    Array<float> alone(outputs);
    const QuantizedMatMul last = {1, inputs, outputs, format, activations + (rows - 1) * inputs, packed, job.gate, quantized, alone, outputs};
    kernels.quantize_row(last, 0);
    kernels.multiply_panels(last, 0, last.panels());
    if (memcmp(alone, results + (rows - 1) * outputs, sizeof(float) * outputs)) return HUGE_VAL;
    double worst = 0;
    for (int row = 0; row < rows; ++row) {
        for (int output = 0; output < outputs; ++output) {
            double sum = 0;
            for (int input = 0, at = output * inputs; input < inputs; ++input, ++at) {
                const int nibble = integers[at * bits / 8] >> at % 2 * 4 & 15;
                const int integer = bits == 8 ? int8_t(integers[at]) : has_minima ? nibble : (nibble ^ 8) - 8;
                const double e2m1 = (nibble & 8 ? -1 : 1) * (nibble & 6 ? ldexp(1 + nibble % 2 / 2.0, nibble / 2 % 4 - 1) : nibble % 2 / 2.0);
                const double weight = is_mxfp4 ? ldexp(e2m1, exponents[at / block] - 127) : integer * double(scales[at / block]) + double(minima[at / block]);
                sum += weight * activations[row * inputs + input];
            }
            const double expected = gated ? sum * sum / (1 + exp(-sum)) : sum, error = fabs(results[row * outputs + output] - expected) / (1 + fabs(expected));
            if (!(error <= worst)) worst = error == error ? error : HUGE_VAL;
        }
    }
    return worst;
}

// Returns the worst error over a prompt and then a binary tree. A sliding layer has sinks, and the
// smallest ring that holds its tokens. The rotary embedding is left to the Python tests.
double attention_error(const Kernels& kernels, int group, int head_dim, int committed, int nodes, int window) {
    const int slots = committed + nodes, width = (group + 2) * head_dim, words = blocks_for(max_of(committed, nodes), 32);
    Attention job = {0, group, 1, head_dim, blocks_for(window ? max_of(committed, min_of(window, committed) + nodes) : slots, TILE)};
    Array<_Float16> cache(2 * job.tiles * TILE * job.width());
    Array<float> packed(slots * width), attended(slots * group * head_dim);
    Array<int32_t> positions(slots);
    Array<uint32_t> mask(slots * words);
    for (int at = 0; at < slots * width; ++at) packed[at] = _Float16(2 * uniform());
    for (int slot = 0; slot < slots; ++slot) {
        const int node = slot - committed, index = node < 0 ? slot : node, parent = node < 0 ? slot - 1 : committed + (node - 1) / 2;
        positions[slot] = node > 0 ? positions[parent] + 1 : slot;
        if (index > 0) memcpy(mask + slot * words, mask + parent * words, 4 * words);
        mask[slot * words + index / 32] |= 1u << index % 32;
    }
    Array<float> sinks(group);
    for (int head = 0; head < group; ++head) sinks[head] = 6 * uniform();
    job.sinks = window ? sinks.items : nullptr, job.window = window, job.scale = 0.3f, job.mask_words = words, job.cache = cache, job.rotation = packed;
    for (int pass = 0; pass < 2; ++pass) {
        const int first = job.committed = pass * committed;
        job.rows = pass ? nodes : committed, job.positions = positions + first, job.mask = mask + first * words;
        job.packed = packed + first * width, job.attended = attended + first * group * head_dim;
        kernels.store_head(job, 0);
        for (int query = 0; query < job.rows * group; query += TASK_QUERIES) {
            const int count = min_of(TASK_QUERIES, job.rows * group - query);
            kernels.attend(job, 0, query, count, Array<float>(job.scratch_size(count)));
        }
    }
    // Compute the last node again as plain decoding would: its ancestors one by one, each in the slot of its position.
    Array<float> alone(group * head_dim);
    const uint32_t itself = 1;
    for (int node = 0; node < nodes; ++node) {
        if (!(mask[(slots - 1) * words + node / 32] >> node % 32 & 1)) continue;
        job.rows = 1, job.committed = positions[committed + node], job.positions = positions + committed + node;
        job.mask = &itself, job.packed = packed + (committed + node) * width, job.attended = alone;
        kernels.store_head(job, 0);
        kernels.attend(job, 0, 0, group, Array<float>(job.scratch_size(group)));
    }
    if (memcmp(alone, attended + (slots - 1) * group * head_dim, sizeof(float) * group * head_dim)) return HUGE_VAL;
    double worst = 0;
    for (int query = 0; query < slots * group; ++query) {
        const int row = query / group, first_uncommitted = row < committed ? 0 : committed;
        double total = window ? exp(sinks[query % group]) : 0, sums[MAX_HEAD_DIM] = {};
        for (int slot = 0; slot <= row; ++slot) {
            const int index = slot - first_uncommitted;
            if ((index >= 0 && !(mask[row * words + index / 32] >> index % 32 & 1)) || (window && positions[row] - positions[slot] >= window)) continue;
            double score = 0;
            for (int at = 0; at < head_dim; ++at) score += 0.3 * packed[row * width + query % group * head_dim + at] * packed[slot * width + group * head_dim + at];
            total += exp(score);
            for (int at = 0; at < head_dim; ++at) sums[at] += exp(score) * packed[(slot + 1) * width - head_dim + at];
        }
        for (int at = 0; at < head_dim; ++at) {
            const double error = fabs(attended[query * head_dim + at] - sums[at] / total);
            if (!(error <= worst)) worst = error == error ? error : HUGE_VAL;
        }
    }
    return worst;
}

struct OneThread {
    template <typename Task>
    void for_each(int count, Task task) {
        for (int index = 0; index < count; ++index) task(index);
    }
};

// Returns the worst error over a prompt and then a random forest, whose first half is pending when the second runs.
double linear_attention_error(const Kernels& kernels, LinearSizes sizes, int committed, int nodes) {
    const int tokens = committed + nodes, hidden = 64, heads = sizes.value_heads, taps = sizes.conv_kernel;
    const int key_dim = sizes.key_dim, value_dim = sizes.value_dim, width = sizes.value_width(), state_size = key_dim * width;
    Array<float> conv(taps * sizes.conv_width()), decay_and_beta(2 * heads * hidden), a_log(heads), dt_bias(heads), norm(value_dim);
    Array<float> activations(tokens * hidden), packed(tokens * sizes.packed_width()), results(tokens * width);
    const auto fill = [](float* values, int count, float scale, float offset = 0) {
        for (int at = 0; at < count; ++at) values[at] = offset + scale * uniform();
    };
    fill(conv, taps * sizes.conv_width(), 1), fill(decay_and_beta, 2 * heads * hidden, 0.3f), fill(a_log, heads, 2.5f, -2.5f);
    fill(dt_bias, heads, 1), fill(norm, value_dim, 0.5f, 1), fill(activations, tokens * hidden, 1), fill(packed, tokens * sizes.packed_width(), 2);
    Array<int32_t> chain(committed), accepted(committed), parents(nodes);
    for (int token = 0; token < committed; ++token) chain[token] = token - 1, accepted[token] = token;
    for (int node = 0; node < nodes; ++node) parents[node] = int(draw() % (node + 1)) - 1;
    const auto parent_of = [&](int token) { return token < committed ? token - 1 : committed + parents[token - committed]; };

    const auto run = [&](LinearAttention job, int first, int rows, int pending, const int32_t* own_parents, int replayed, float* outputs) {
        job.accepted = accepted, job.accepted_count = replayed, job.rows = rows, job.pending = pending, job.parents = own_parents;
        job.weights = {conv, decay_and_beta, a_log, dt_bias, norm}, job.hidden = hidden, job.epsilon = 1e-6f;
        job.activations = activations + first * hidden, job.packed = packed + first * sizes.packed_width(), job.results = outputs;
        OneThread thread;
        launch_linear_attention(thread, kernels, job);
    };
    Array<float> state(state_size), conv_state((taps - 1) * sizes.conv_width()), log(max_of(committed, nodes) * sizes.log_width());
    const LinearAttention together = {sizes, state, conv_state, log};
    run(together, 0, committed, 0, chain, 0, results);
    run(together, committed, nodes / 2, 0, parents, committed, results + committed * width);
    run(together, committed + nodes / 2, nodes - nodes / 2, nodes / 2, parents, 0, results + (committed + nodes / 2) * width);

    // Compute the last node again as plain decoding would: its ancestors one by one, from the start of the text.
    Array<float> own_state(state_size), own_conv_state((taps - 1) * sizes.conv_width()), own_log(sizes.log_width()), alone(width);
    Array<bool> is_on_path(tokens);
    for (int token = tokens - 1; token >= 0; token = parent_of(token)) is_on_path[token] = true;
    for (int token = 0; token < tokens; ++token) {
        if (is_on_path[token]) run({sizes, own_state, own_conv_state, own_log}, token, 1, 0, chain, token > 0, alone);
    }
    if (memcmp(alone, results + (tokens - 1) * width, sizeof(float) * width)) return HUGE_VAL;

    // The reference keeps a state for every token, and reads the output from the updated state.
    const auto silu = [](double x) { return x / (1 + exp(-x)); };
    Array<double> states(size_t(tokens + 1) * state_size), mixed(sizes.conv_width()), output(value_dim);
    double worst = 0;
    for (int token = 0; token < tokens; ++token) {
        for (int channel = 0; channel < sizes.conv_width(); ++channel) {
            double sum = 0;
            for (int tap = taps - 1, at = token; tap >= 0 && at >= 0; --tap, at = parent_of(at)) sum += conv[tap * sizes.conv_width() + channel] * double(packed[at * sizes.packed_width() + channel]);
            mixed[channel] = silu(sum);
        }
        for (double* head = mixed; head < mixed + 2 * sizes.key_width(); head += key_dim) {
            double squares = 1e-6;
            for (int at = 0; at < key_dim; ++at) squares += head[at] * head[at];
            for (int at = 0; at < key_dim; ++at) head[at] /= sqrt(squares);
        }
        for (int head = 0; head < heads; ++head) {
            const double *query = mixed + head / sizes.group() * key_dim, *key = query + sizes.key_width();
            const double* before = states + size_t(parent_of(token) + 1) * state_size + head * key_dim * value_dim;
            double *after = states + size_t(token + 1) * state_size + head * key_dim * value_dim, a = dt_bias[head], b = 0, squares = 0;
            for (int at = 0; at < hidden; ++at) {
                a += double(activations[token * hidden + at]) * decay_and_beta[head * hidden + at];
                b += double(activations[token * hidden + at]) * decay_and_beta[(heads + head) * hidden + at];
            }
            const double decay = exp(-exp(a_log[head]) * log1p(exp(a)));
            for (int column = 0; column < value_dim; ++column) {
                double delta = mixed[2 * sizes.key_width() + head * value_dim + column];
                for (int at = 0; at < key_dim; ++at) delta -= decay * before[at * value_dim + column] * key[at];
                output[column] = 0;
                for (int at = 0; at < key_dim; ++at) {
                    after[at * value_dim + column] = decay * before[at * value_dim + column] + key[at] * delta / (1 + exp(-b));
                    output[column] += after[at * value_dim + column] * query[at] / sqrt(key_dim);
                }
                squares += output[column] * output[column];
            }
            for (int column = 0; column < value_dim; ++column) {
                const double gate = silu(packed[token * sizes.packed_width() + sizes.conv_width() + head * value_dim + column]);
                const double expected = output[column] / sqrt(squares / value_dim + 1e-6) * norm[column] * gate;
                const double error = fabs(results[token * width + head * value_dim + column] - expected) / (1 + fabs(expected));
                if (!(error <= worst)) worst = error == error ? error : HUGE_VAL;
            }
        }
    }
    return worst;
}

int main() {
    for (const Kernels* kernels : ISA_VARIANTS) {
        if (!kernels->is_supported()) continue;
        double matmul = 0, attention = 0, linear_attention = 0;
        for (int rows = 1; rows < 70; rows += rows < 18 ? 1 : 13) {
            for (int kind = 0; kind < 2 * FORMAT_COUNT; ++kind) matmul = fmax(matmul, matmul_error(*kernels, kind / 2, rows, 64 + rows % 3 * 256, 1 + rows * 7, kind % 2));
            attention = fmax(attention, attention_error(*kernels, 1 + rows % 4, 8 + rows % 5 * 24, 1 + rows * 17 % 90, rows, rows % 3 ? 0 : 1 + rows));
            const LinearSizes sizes = {1 + rows % 2, (1 + rows % 2) * (1 + rows % 3), 16 + rows % 2 * 16, 16 + rows % 5 * 16, 2 + rows % 4};
            linear_attention = fmax(linear_attention, linear_attention_error(*kernels, sizes, 1 + rows * rows % 90, rows));
        }
        printf("%s %g %g %g\n", kernels->name, matmul, attention, linear_attention);
    }
}
