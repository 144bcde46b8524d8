// A program: a forward pass as a list of operations that are launched directly, without ONNX Runtime. ../program.py
// mirrors these structures, and their maker checks all sizes. Activations are float [rows, width], and a row is a token.
#pragma once
#include "launchers.h"
#include "thread_pool.h"

// One sequence's recurrent state and logs, as in `LinearAttention` but with a first axis for the layers.
struct RecurrentState {
    float *state, *conv_state, *log;
    float *last_hidden, *hidden_log;  // [hidden] and [log_rows, hidden], for an MTP head
    const int32_t* accepted;
    LinearSizes sizes;
    int log_rows, accepted_count;
    int replayed_layers;  // these have had the accepted tokens already, if only from a pass that then failed

    LinearAttention layer(size_t index) const {
        const size_t state_size = size_t(sizes.key_dim) * sizes.value_width(), conv_size = size_t(sizes.conv_kernel - 1) * sizes.conv_width();
        return {sizes, state + index * state_size, conv_state + index * conv_size, log + index * log_rows * sizes.log_width(), accepted, int(index) < replayed_layers ? 0 : accepted_count};
    }
};

struct LayerCache {
    _Float16* tiles;
    int64_t count;
};

// One sequence's share of a pass. The fields are as in `Attention`.
struct Batch {
    int rows, committed, pending, mask_words;
    const int32_t* positions;
    const uint32_t* mask;
    const LayerCache* caches;  // the target model's, and then those of any block drafter or MTP head
    const int32_t* parents;  // these two are null if the model has no recurrent state
    RecurrentState* recurrent;
};

// What changes from one pass to the next. The batches' rows follow each other in the activations, and only the
// operations that read a `Batch` tell them apart.
struct Pass {
    const Batch* batches;
    int count, rows;  // `rows` is the sum over the batches
};

// As in `QuantizedMatMul`. `further` has no outputs if there is no second matrix.
struct MatMul {
    const float *activations, *norm, *addend;
    float* results;
    PackedMatrix matrix, further;
    const uint8_t* gate;
    int inputs, gelu;
    float epsilon;

    size_t bytes() const { return blocks_for(matrix.outputs, PANEL) * FORMATS[matrix.format].panel_bytes(inputs); }

    Failure launch(ThreadPool& threads, const Kernels& kernels, int rows, const bool* is_wanted = nullptr) const {
        const int stride = matrix.outputs + further.outputs;
        const QuantizedMatMul job = {rows, inputs, matrix.outputs, matrix.format, activations, matrix.packed, gate, nullptr, results, stride, addend, norm, epsilon, gelu != 0};
        return launch_matmul(threads, kernels, job, further, is_wanted);
    }
};

// The cosines and sines of a rotary embedding, which all its layers share.
struct Rotation {
    const float* frequencies;
    float* results;
    int pairs;
    float amplitude;

    void launch(ThreadPool& threads, const Pass& pass) const {
        size_t row = 0;
        for (const Batch* batch = pass.batches; batch < pass.batches + pass.count; row += batch++->rows) {
            launch_rotation(threads, batch->rows, batch->positions + batch->pending, frequencies, pairs, amplitude, results + row * 2 * pairs);
        }
    }
};

// As in `Attention`. `cache` is an index into each batch's caches.
struct TreeAttention {
    const float *packed, *rotation, *sinks;
    float* results;
    int cache, heads, kv_heads, head_dim, window, pairs, causal, skips_first, shares_kv, committed_only, window_from_root;
    float scale, softcap;

    Failure launch(ThreadPool& threads, const Kernels& kernels, const Pass& pass) const {
        size_t row = 0;
        for (const Batch* batch = pass.batches; batch < pass.batches + pass.count; row += batch++->rows) {
            const LayerCache& own = batch->caches[cache];
            Attention job = {batch->rows, heads, kv_heads, head_dim, int(own.count), batch->committed, batch->pending, window, scale, batch->positions, batch->mask, batch->mask_words, packed, rotation, pairs, own.tiles, results, softcap, causal != 0, skips_first != 0, shares_kv != 0, committed_only != 0, window_from_root != 0, sinks};
            job.packed += row * job.packed_heads() * head_dim, job.rotation += row * 2 * pairs, job.attended += row * heads * head_dim;
            if (const Failure failure = launch_attention(threads, kernels, job)) return failure;
        }
        return NO_FAILURE;
    }
};

// As in `LinearAttention`. `layer` counts only the layers of this kind.
struct GatedDeltaNet {
    const float *activations, *packed;
    float* results;
    LinearWeights weights;
    int layer, hidden;
    float epsilon;

    Failure launch(ThreadPool& threads, const Kernels& kernels, const Pass& pass) const {
        size_t row = 0;
        for (const Batch* batch = pass.batches; batch < pass.batches + pass.count; row += batch++->rows) {
            LinearAttention job = batch->recurrent->layer(layer);
            job.rows = batch->rows, job.pending = batch->pending, job.parents = batch->parents;
            job.weights = weights, job.hidden = hidden, job.epsilon = epsilon;
            job.activations = activations + row * hidden, job.packed = packed + row * job.sizes.packed_width();
            job.results = results + row * job.sizes.value_width();
            batch->recurrent->replayed_layers = max_of(batch->recurrent->replayed_layers, layer + 1);
            if (const Failure failure = launch_linear_attention(threads, kernels, job)) return failure;
        }
        return NO_FAILURE;
    }
};

// Writes each token's row of the log of hidden states, or else reads its parent's.
struct HiddenLog {
    float* values;
    int width, reads;

    void launch(const Pass& pass) const {
        float* own = values;
        for (const Batch* batch = pass.batches; batch < pass.batches + pass.count; ++batch) {
            const auto logged = [&](int token) { return token < 0 ? batch->recurrent->last_hidden : batch->recurrent->hidden_log + size_t(token) * width; };
            for (int token = batch->pending; token < batch->pending + batch->rows; ++token, own += width) {
                memcpy(reads ? own : logged(token), reads ? logged(batch->parents[token]) : own, sizeof(float) * width);
            }
        }
    }
};

// values *= sigmoid(gates), in place. With `weights`, a row has one gate: the dot product of those and its `gates`.
struct SigmoidGate {
    float* values;
    const float *gates, *weights;
    int width;

    void gate_row(const Kernels& kernels, size_t row) const {
        if (!weights) return kernels.apply_gates(values + row * width, gates + row * width, width);
        const float factor = 1 / (1 + expf(-kernels.dot_floats(gates + row * width, weights, width)));
        for (int at = 0; at < width; ++at) values[row * width + at] *= factor;
    }
};

// Gemma 4's per-layer embedding: gates = gelu(gates) * (norm(projected) + sqrt(width) * embeddings) / sqrt(2), in place.
struct PerLayerGate {
    float* gates;                         // [rows, width]
    const float *projected, *embeddings;  // the layer's own columns, in rows that are `stride` apart
    const float* weights;
    int width, stride;
    float epsilon;

    void gate_row(const Kernels& kernels, size_t row) const {
        float normed[MAX_PER_LAYER_WIDTH], pairs[2 * MAX_PER_LAYER_WIDTH];
        kernels.normalize(projected + row * stride, weights, width, epsilon, normed);
        for (int at = 0; at < width; ++at) {
            pairs[2 * at] = gates[row * width + at];
            pairs[2 * at + 1] = (normed[at] + sqrtf(float(width)) * embeddings[row * stride + at]) * sqrtf(0.5f);
        }
        kernels.activate_pairs(pairs, nullptr, width, GELU, 0, gates + row * width);
    }
};

// DFlash 2's convolution along a block, which is the pass's only batch. A tap is `base` plus the row's own `kernels`.
struct BlockConv {
    const float *values, *base;  // [rows, width] and [taps, width]
    const float* kernels;        // [taps, width / group_size] in each row, and the rows are twice that apart
    float* results;
    int width, taps, group_size;

    void convolve_row(size_t row) const {
        const size_t groups = width / group_size;
        float* sums = static_cast<float*>(memset(results + row * width, 0, sizeof(float) * width));
        for (size_t tap = 0; tap < size_t(taps) && tap <= row; ++tap) {
            for (size_t group = 0, at = 0; group < groups; ++group) {
                const float own = kernels[(2 * row * taps + tap) * groups + group];
                for (; at < (group + 1) * group_size; ++at) sums[at] += (base[tap * width + at] + own) * values[(row - tap) * width + at];
            }
        }
    }
};

// The RMS norm of `groups` consecutive stretches of `size` numbers in each row. It may work in place.
struct Norm {
    const float *activations, *weights;
    float* results;
    int stride, groups, size;
    float epsilon;
};

// results = (left + right) * factor, on `width` columns. A null `right` makes it a copy, and a `right_stride` of 0 adds a bias.
struct Add {
    const float *left, *right;
    float* results;
    int width, right_stride, results_stride;
    float factor;

    void add_row(size_t row) const {
        for (int at = 0; at < width; ++at) results[row * results_stride + at] = (left[row * width + at] + (right ? right[row * right_stride + at] : 0)) * factor;
    }
};

struct Operation {
    enum { MATMUL, ROTATION, TREE_ATTENTION, EXPERTS, NORM, ADD, GATED_DELTA_NET, HIDDEN_LOG, SIGMOID_GATE, BLOCK_CONV, PER_LAYER_GATE } kind;
    const void* arguments;

    template <typename Arguments>
    const Arguments& as() const { return *static_cast<const Arguments*>(arguments); }
};

inline Failure launch(ThreadPool& threads, const Kernels& kernels, const Operation& operation, const Pass& pass) {
    const bool is_large = pass.rows > MAX_SERIAL_ROWS;
    switch (operation.kind) {
        case Operation::MATMUL: return operation.as<MatMul>().launch(threads, kernels, pass.rows);
        case Operation::TREE_ATTENTION: return operation.as<TreeAttention>().launch(threads, kernels, pass);
        case Operation::EXPERTS: return launch_experts(threads, kernels, operation.as<Experts>(), pass.rows);
        case Operation::GATED_DELTA_NET: return operation.as<GatedDeltaNet>().launch(threads, kernels, pass);
        case Operation::HIDDEN_LOG: operation.as<HiddenLog>().launch(pass); break;
        case Operation::SIGMOID_GATE: for_each_if(is_large, threads, pass.rows, [&](int row) { operation.as<SigmoidGate>().gate_row(kernels, row); }); break;
        case Operation::PER_LAYER_GATE: for_each_if(is_large, threads, pass.rows, [&](int row) { operation.as<PerLayerGate>().gate_row(kernels, row); }); break;
        case Operation::BLOCK_CONV: threads.for_each(pass.rows, [&](int row) { operation.as<BlockConv>().convolve_row(row); }); break;
        case Operation::ROTATION: operation.as<Rotation>().launch(threads, pass); break;
        case Operation::NORM: {
            const Norm& norm = operation.as<Norm>();
            for_each_if(is_large, threads, pass.rows, [&](size_t row) {
                for (size_t group = 0, at = row * norm.stride; group < size_t(norm.groups); ++group, at += norm.size) {
                    kernels.normalize(norm.activations + at, norm.weights, norm.size, norm.epsilon, norm.results + at);
                }
            });
            break;
        }
        case Operation::ADD: for_each_if(is_large, threads, pass.rows, [&](int row) { operation.as<Add>().add_row(row); });
    }
    return NO_FAILURE;
}

inline Failure run_operations(ThreadPool& threads, const Kernels& kernels, const Operation* operations, int count, const Pass& pass, const MatMul& head) {
    for (int index = 0, next = 0; index < count; ++index) {
        while (next < count && (next <= index || operations[next].kind != Operation::MATMUL)) ++next;
        const MatMul& later = next < count ? operations[next].as<MatMul>() : head;
        threads.expect(later.matrix.packed, later.bytes());
        if (const Failure failure = launch(threads, kernels, operations[index], pass)) return failure;
    }
    return NO_FAILURE;
}
