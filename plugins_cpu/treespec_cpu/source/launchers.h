// Dividing each operation into tasks for the kernels. The ONNX operators and programs both call these launchers.
//
// `Threads` has the methods `size`, `for_each` and `start_matmul` of `ThreadPool`.
#pragma once
#include "experts.h"
#include "isa_variants.h"
#include "tree_walk.h"

enum Failure { NO_FAILURE, OUT_OF_MEMORY, FP16_OVERFLOW };

// Up to this much input is prepared on one thread, since handing it out would take longer.
constexpr int MAX_SERIAL_ROWS = 8, MAX_SERIAL_BLOCKS = 64;
constexpr int LONG_CACHE = 128;  // from this many slots on, the queries of one KV head may be divided among threads

// An uninitialized heap array that begins at a cache line. `items` is null if there was no memory for it.
template <typename Item>
struct Scratch {
    void* memory;
    Item* items;
    explicit Scratch(size_t count) : memory(malloc(sizeof(Item) * count + 64)), items(reinterpret_cast<Item*>((uintptr_t(memory) + 63) & ~uintptr_t{63})) {}
    ~Scratch() { free(memory); }
};

template <typename Threads, typename Task>
void for_each_if(bool in_parallel, Threads& threads, int count, Task task) {
    if (in_parallel) return threads.for_each(count, task);
    for (int index = 0; index < count; ++index) task(index);
}

// Runs a matmul. In each row, a second matrix's outputs follow the first's. It may have another format, as the values'
// projection does beside that of the queries and keys. If their formats agree, the two share the quantized activations.
// If `is_wanted` has a flag for each panel, the others' results are not written.
template <typename Threads>
Failure launch_matmul(Threads& threads, const Kernels& kernels, QuantizedMatMul job, const PackedMatrix& further, const bool* is_wanted = nullptr) {
    if (!job.rows) return NO_FAILURE;
    const bool formats_differ = further.outputs && further.format != job.format;
    const size_t bytes = job.rows * quantized_bytes(job.inputs);
    const Scratch<uint8_t> quantized(bytes * (1 + formats_differ));
    if (!(job.quantized = quantized.items)) return OUT_OF_MEMORY;
    QuantizedMatMul second = job;
    second.matrix = further.packed, second.outputs = further.outputs, second.format = further.format, second.gate = nullptr;
    second.quantized += formats_differ * bytes, second.results += job.outputs, second.addend += job.addend ? job.outputs : 0;
    const bool is_large = int64_t{job.rows} * (job.inputs / BLOCK) > MAX_SERIAL_BLOCKS;
    for_each_if(is_large, threads, job.rows, [&](int row) {
        kernels.quantize_row(job, row);
        if (formats_differ) kernels.quantize_row(second, row);
    });
    threads.start_matmul();
    // A kernel may read two panels side by side, so a task gets two if that leaves every thread several tasks.
    const int size = job.rows <= 2 && !is_wanted && job.panels() >= 8 * threads.size() ? 2 : 1, own_tasks = blocks_for(job.panels(), size);
    threads.for_each(own_tasks + blocks_for(second.panels(), size), [&](int task) {
        const QuantizedMatMul& own = task < own_tasks ? job : second;
        const int begin = size * (task < own_tasks ? task : task - own_tasks);
        if (!is_wanted || is_wanted[task]) kernels.multiply_panels(own, begin, min_of(begin + size, own.panels()));
    });
    return NO_FAILURE;
}

// Fills `rotation` [rows, 2, pairs] with the cosines and sines of the rotary embedding at these positions.
template <typename Threads>
void launch_rotation(Threads& threads, int rows, const int32_t* positions, const float* frequencies, int pairs, float amplitude, float* rotation) {
    for_each_if(rows > MAX_SERIAL_ROWS, threads, rows, [&](int row) {
        for (int pair = 0; pair < pairs; ++pair) {
            const float angle = float(positions[row]) * frequencies[pair];
            rotation[size_t(2 * row) * pairs + pair] = amplitude * cosf(angle);
            rotation[size_t(2 * row + 1) * pairs + pair] = amplitude * sinf(angle);
        }
    });
}

// Returns how many queries one task takes. A task normally has all queries of a KV head, up to TASK_QUERIES. If there
// are few KV heads and the cache is long, the queries are divided further, so that no thread is idle.
inline int task_size(const Attention& job, int queries, int threads) {
    const bool is_even = job.kv_heads % threads == 0 || job.end() < LONG_CACHE;
    const int wanted = is_even ? 1 : min_of(blocks_for(3 * threads, job.kv_heads), queries / MAX_SERIAL_ROWS);
    return max_of(blocks_for(queries, max_of(max_of(wanted, 1), blocks_for(queries, TASK_QUERIES))), 1);
}

template <typename Threads>
Failure launch_attention(Threads& threads, const Kernels& kernels, const Attention& job) {
    const int queries = job.rows * job.group(), size = task_size(job, queries, threads.size()), parts = blocks_for(queries, size);
    int failure = NO_FAILURE;
    const auto store_head = [&](int head) {
        if (!kernels.store_head(job, head)) __atomic_store_n(&failure, FP16_OVERFLOW, __ATOMIC_RELAXED);
    };
    // A task that has all the queries of its KV head also writes that head's keys and values, so that they are still in
    // the CPU's cache when it reads them. Otherwise they must be written before any task starts.
    if (parts != 1 && !job.shares_kv) threads.for_each(job.kv_heads, store_head);
    threads.for_each(job.kv_heads * parts, [&](int task) {
        const int head = task / parts, first = task % parts * size, count = min_of(size, queries - first);
        const Scratch<float> scratch(job.scratch_size(count));
        if (!scratch.items) return __atomic_store_n(&failure, OUT_OF_MEMORY, __ATOMIC_RELAXED);
        if (parts == 1 && !job.shares_kv) store_head(head);
        kernels.attend(job, head, first, count, scratch.items);
    });
    return Failure(failure);
}

// Replays the accepted tokens and then runs the batch, with a task for each key head. So the state comes from memory
// once for both. The replay is complete even if this fails.
template <typename Threads>
Failure launch_linear_attention(Threads& threads, const Kernels& kernels, const LinearAttention& job) {
    const Scratch<WalkNode> nodes(job.pending + job.rows);
    const Scratch<WalkStep> steps(job.pending + job.rows);
    Walk walk = {steps.items};
    const bool has_plan = nodes.items && steps.items;
    if (has_plan) plan_walk(job.parents, job.pending, job.pending + job.rows, nodes.items, walk);
    int failure = NO_FAILURE;
    threads.for_each(job.sizes.key_heads, [&](int key_head) {
        if (job.accepted_count) kernels.replay_head(job, key_head);
        const Scratch<float> scratch(job.scratch_size(walk.levels));
        if (!has_plan || !scratch.items) return __atomic_store_n(&failure, OUT_OF_MEMORY, __ATOMIC_RELAXED);
        kernels.walk_head(job, walk, key_head, scratch.items);
    });
    return Failure(failure);
}

// Computes results [rows, outputs] = activations [rows, inputs] x matrix [outputs, inputs], all in floats.
template <typename Threads>
void launch_float_matmul(Threads& threads, const Kernels& kernels, const float* activations, const float* matrix, int rows, int inputs, int outputs, float* results) {
    constexpr int TASK_OUTPUTS = 8;
    threads.for_each(blocks_for(outputs, TASK_OUTPUTS), [&](int task) {
        for (size_t row = 0; row < size_t(rows); ++row) {
            for (size_t output = task * TASK_OUTPUTS; output < size_t(min_of((task + 1) * TASK_OUTPUTS, outputs)); ++output) {
                results[row * outputs + output] = kernels.dot_floats(activations + row * inputs, matrix + output * inputs, inputs);
            }
        }
    });
}

// Multiplies the rows of each span by that span's expert. `all` has a row for each sorted choice, the stacked matrices
// of all experts, and the `outputs` of one expert. `prepare_row(place, expert)` writes a row's activations just before
// they are quantized.
template <typename Threads, typename Source>
void multiply_by_experts(Threads& threads, const Kernels& kernels, const QuantizedMatMul& all, const ExpertSpan* spans, int used, Source prepare_row) {
    const int pieces = min_of(blocks_for(12 * threads.size(), max_of(used, 1)), all.panels());
    const auto job_of = [&](const ExpertSpan& span) {
        QuantizedMatMul job = all;
        job.rows = span.count, job.matrix += size_t(span.expert) * all.panels() * FORMATS[all.format].panel_bytes(all.inputs);
        job.activations += size_t(span.first) * all.inputs, job.results += size_t(span.first) * all.outputs;
        return job.quantized += span.first * quantized_bytes(all.inputs), job;
    };
    threads.for_each(used, [&](int index) {
        for (int row = 0; row < spans[index].count; ++row) prepare_row(spans[index].first + row, spans[index].expert), kernels.quantize_row(job_of(spans[index]), row);
    });
    threads.for_each(used * pieces, [&](int task) {
        const QuantizedMatMul job = job_of(spans[task / pieces]);
        kernels.multiply_panels(job, task % pieces * job.panels() / pieces, (task % pieces + 1) * job.panels() / pieces);
    });
}

// Runs a mixture of experts, reading each chosen expert's weights once.
template <typename Threads>
Failure launch_experts(Threads& threads, const Kernels& kernels, const Experts& job, int rows) {
    const int hidden = job.hidden, width = job.width, experts = int(job.routing.experts), chosen = int(job.routing.chosen), places = rows * chosen;
    const Scratch<Choice> choices(places);
    const Scratch<int> row_at(places);
    const Scratch<float> scores(size_t(rows) * experts);
    // These have a row for each choice. `hidden_rows` holds first the experts' inputs and then their outputs.
    const Scratch<float> hidden_rows(size_t(places) * hidden), gate_up(size_t(places) * 2 * width), gated(size_t(places) * width);
    const Scratch<uint8_t> quantized(places * quantized_bytes(max_of(hidden, width)));
    if (!choices.items || !row_at.items || !scores.items || !hidden_rows.items || !gate_up.items || !gated.items || !quantized.items) return OUT_OF_MEMORY;
    const QuantizedMatMul up = {places, hidden, 2 * width, job.gate_up.format, hidden_rows.items, job.gate_up.packed, nullptr, quantized.items, gate_up.items, 2 * width};
    const QuantizedMatMul down = {places, width, hidden, job.down.format, gated.items, job.down.packed, nullptr, quantized.items, hidden_rows.items, hidden};

    launch_float_matmul(threads, kernels, job.router_activations ? job.router_activations : job.activations, job.router, rows, hidden, experts, scores.items);
    for_each_if(rows > 1, threads, rows, [&](size_t row) {
        float* own = scores.items + row * experts;
        for (int expert = 0; job.router_bias && expert < experts; ++expert) own[expert] += job.router_bias[expert];
        choose_experts(job.routing, own, job.bias, choices.items + row * chosen);
    });
    ExpertSpan spans[MAX_EXPERTS];
    const int used = sort_choices(choices.items, places, spans);
    for (int at = 0; at < places; ++at) row_at.items[choices.items[at].place] = at / chosen;
    multiply_by_experts(threads, kernels, up, spans, used, [&](size_t place, size_t) {
        memcpy(hidden_rows.items + place * hidden, job.activations + size_t(row_at.items[place]) * hidden, sizeof(float) * hidden);
    });
    multiply_by_experts(threads, kernels, down, spans, used, [&](size_t place, size_t expert) {
        const float* biases = job.gate_up_bias ? job.gate_up_bias + expert * 2 * width : nullptr;
        kernels.activate_pairs(gate_up.items + place * 2 * width, biases, width, job.activation, job.limit, gated.items + place * width);
    });
    for_each_if(rows > MAX_SERIAL_ROWS, threads, rows, [&](size_t row) {
        float* sums = static_cast<float*>(memset(job.results + row * hidden, 0, sizeof(float) * hidden));
        for (int rank = 0; rank < chosen; ++rank) {
            const Choice choice = choices.items[row * chosen + rank];
            const float weight = job.scales ? choice.weight * job.scales[choice.expert] : choice.weight;
            for (int at = 0; at < hidden; ++at) sums[at] += weight * hidden_rows.items[size_t(choice.place) * hidden + at];
            for (int at = 0; job.down_bias && at < hidden; ++at) sums[at] += weight * job.down_bias[size_t(choice.expert) * hidden + at];
        }
    });
    return NO_FAILURE;
}
