// The Experts operator: a mixture of experts that reads each chosen expert's weights once. A row is a token.
#pragma once
#include "node.h"

namespace {

// Multiplies the rows of each span by that span's expert. `all` has a row for each sorted choice, the stacked matrices
// of all experts, and the `outputs` of one expert. `prepare_row(place)` writes a row's activations just before they are
// quantized.
template <typename Source>
ort::Status* multiply_by_experts(const Node& node, ort::Context* context, const Kernels* kernels, const QuantizedMatMul& all, const ExpertSpan* spans, int used, Source prepare_row) {
    const int blocks = all.inputs / BLOCK, pieces = min_of(blocks_for(4 * MIN_TASKS, max_of(used, 1)), all.panels());
    const Scratch<QuantizedBlock> quantized(size_t(all.rows) * blocks);
    REQUIRE(quantized.items, "out of memory");
    const auto job_of = [&](const ExpertSpan& span) {
        QuantizedMatMul job = all;
        job.rows = span.count, job.stride = all.outputs, job.matrix += size_t(span.expert) * all.panels() * blocks * block_bytes(all.bits);
        job.activations += size_t(span.first) * all.inputs, job.results += size_t(span.first) * all.outputs;
        return job.quantized = quantized.items + size_t(span.first) * blocks, job;
    };
    TRY(for_each(node, context, used, true, [&](int index) {
        for (int row = 0; row < spans[index].count; ++row) prepare_row(spans[index].first + row), kernels->quantize_row(job_of(spans[index]), row);
    }));
    return for_each(node, context, used * pieces, true, [&](int task) {
        const QuantizedMatMul job = job_of(spans[task / pieces]);
        for (int panel = task % pieces * job.panels() / pieces; panel < (task % pieces + 1) * job.panels() / pieces; ++panel) kernels->multiply_panel(job, panel);
    });
}

// Computes the operator. Its inputs are `kernels`, the activations, the router, the packed gate_up and down matrices of
// all experts, and optionally the router's bias.
ort::Status* mix_experts(void* state, ort::Context* context) {
    const Node& node = *static_cast<Node*>(state);
    Tensor inputs[6];
    const Kernels* kernels;
    TRY(read_inputs(node, context, inputs, kernels));
    const Tensor &activations = inputs[1], &router = inputs[2], &bias = inputs[5];
    const int rows = int(activations.sizes[1]), hidden = int(activations.sizes[2]), width = int(node.outputs);
    const int experts = int(node.routing.experts), chosen = int(node.routing.chosen);
    REQUIRE(activations.rank == 3 && activations.sizes[0] == 1, "activations must be [1, rows, inputs]");
    REQUIRE(hidden > 0 && hidden % BLOCK == 0, "the inputs must be a multiple of 64");
    REQUIRE(router.rank == 2 && router.sizes[0] == experts && router.sizes[1] == hidden, "the router must be [experts, inputs]");
    REQUIRE(!bias.is_given || (bias.rank == 1 && bias.sizes[0] == experts), "the bias must be [experts]");
    REQUIRE(int64_t{max_of(experts, rows)} * max_of(chosen, max_of(hidden, 2 * width)) <= INT32_MAX, "an input is too large");
    const int places = rows * chosen;
    QuantizedMatMul up = {places, hidden, experts * 2 * width}, down = {places, width, experts * hidden};
    TRY(bind_matrix(node, inputs[3], up));
    TRY(bind_matrix(node, inputs[4], down));
    float* mixed;
    TRY(make_output(node, context, rows, hidden, mixed));
    const Scratch<Choice> choices(places);
    const Scratch<int> row_at(places);
    // These have a row for each choice. `hidden_rows` holds first the experts' inputs and then their outputs.
    const Scratch<float> hidden_rows(size_t(places) * hidden), gate_up(size_t(places) * 2 * width), gated(size_t(places) * width);
    REQUIRE(choices.items && row_at.items && hidden_rows.items && gate_up.items && gated.items, "out of memory");
    up.outputs = 2 * width, up.activations = hidden_rows.items, up.results = gate_up.items;
    down.outputs = hidden, down.activations = gated.items, down.results = hidden_rows.items;

    const auto row_of = [&](const Tensor& matrix, int row) { return static_cast<const float*>(matrix.data) + size_t(row) * hidden; };
    TRY(for_each(node, context, rows, rows > 1, [&](int row) {
        float scores[MAX_EXPERTS];
        for (int expert = 0; expert < experts; ++expert) scores[expert] = kernels->dot_floats(row_of(activations, row), row_of(router, expert), hidden);
        choose_experts(node.routing, scores, static_cast<const float*>(bias.data), choices.items + row * chosen);
    }));
    ExpertSpan spans[MAX_EXPERTS];
    const int used = sort_choices(choices.items, places, spans);
    for (int at = 0; at < places; ++at) row_at.items[choices.items[at].place] = at / chosen;
    TRY(multiply_by_experts(node, context, kernels, up, spans, used, [&](size_t place) {
        memcpy(hidden_rows.items + place * hidden, row_of(activations, row_at.items[place]), sizeof(float) * hidden);
    }));
    TRY(multiply_by_experts(node, context, kernels, down, spans, used, [&](size_t place) {
        for (size_t at = place * width; at < (place + 1) * width; ++at) {
            gated.items[at] = gate_up.items[2 * at] / (1 + expf(-gate_up.items[2 * at])) * gate_up.items[2 * at + 1];
        }
    }));
    return for_each(node, context, rows, rows > MAX_SERIAL_ROWS, [&](int row) {
        float* sums = static_cast<float*>(memset(mixed + size_t(row) * hidden, 0, sizeof(float) * hidden));
        for (int rank = 0; rank < chosen; ++rank) {
            const Choice choice = choices.items[row * chosen + rank];
            for (int at = 0; at < hidden; ++at) sums[at] += choice.weight * hidden_rows.items[size_t(choice.place) * hidden + at];
        }
    });
}

ort::Status* read_routing(Node& node, const ort::Info* info) {
    const ort::Api& api = *node.api;
    auto& [experts, chosen, groups, kept_groups, sigmoid, normalizes, scale] = node.routing;
    TRY(api.attribute(info, "width", &node.outputs));
    TRY(api.attribute(info, "experts", &experts));
    TRY(api.attribute(info, "chosen", &chosen));
    TRY(api.attribute(info, "groups", &groups));
    TRY(api.attribute(info, "kept_groups", &kept_groups));
    TRY(api.attribute(info, "sigmoid", &sigmoid));
    TRY(api.attribute(info, "normalises", &normalizes));
    TRY(api.attribute(info, "scale", &scale));
    REQUIRE(0 < node.outputs && node.outputs <= MAX_AXIS_SIZE && node.outputs % BLOCK == 0, "width is out of range");
    REQUIRE(0 < experts && experts <= MAX_EXPERTS && 0 < kept_groups && kept_groups <= groups, "experts or kept_groups is out of range");
    REQUIRE(experts % groups == 0 && (groups == 1 || experts > groups), "groups is out of range");
    REQUIRE(0 < chosen && chosen <= experts / groups * kept_groups, "chosen is out of range");
    return nullptr;
}

}  // namespace
