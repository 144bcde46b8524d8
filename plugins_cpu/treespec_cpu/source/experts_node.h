// The ONNX operator "Experts". It validates its inputs, and calls the launcher. A row is a token.
#pragma once
#include "node.h"

namespace {

// Computes the operator. Its inputs are `kernels`, the activations, the router, the packed gate_up and down matrices of
// all experts, and then the optional arrays of `Experts`, in their order there.
ort::Status* mix_experts(void* state, ort::Context* context) {
    const Node& node = *static_cast<Node*>(state);
    Tensor inputs[11];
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
    const Tensor& router_activations = inputs[6];
    const bool is_alike = router_activations.rank == 3 && !memcmp(router_activations.sizes, activations.sizes, sizeof activations.sizes);
    REQUIRE(!router_activations.is_given || is_alike, "the router's activations must have the shape of the experts'");
    const int64_t lengths[] = {experts, experts, int64_t{experts} * 2 * width, int64_t{experts} * hidden};
    for (int at = 0; at < 4; ++at) REQUIRE(!inputs[7 + at].is_given || (inputs[7 + at].rank == 1 && inputs[7 + at].sizes[0] == lengths[at]), "the scales or a bias do not fit the experts");
    const auto floats = [](const Tensor& tensor) { return static_cast<const float*>(tensor.data); };
    Experts job = {floats(activations), floats(router), floats(bias), nullptr, {}, {}, hidden, width, node.routing, Activation(node.activation), node.limit, floats(inputs[6]), floats(inputs[7]), floats(inputs[8]), floats(inputs[9]), floats(inputs[10])};
    TRY(read_matrix(node, inputs[3], hidden, experts * 2 * width, job.gate_up));
    TRY(read_matrix(node, inputs[4], width, experts * hidden, job.down));
    TRY(make_output(node, context, rows, hidden, job.results));
    Threads threads = {node, context};
    return threads.report(launch_experts(threads, *kernels, job, rows));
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
    api.release(api.attribute(info, "activation", &node.activation));  // these two are optional
    api.release(api.attribute(info, "limit", &node.limit));
    REQUIRE(SILU <= node.activation && node.activation <= SWIGLU_OAI, "activation is out of range");
    REQUIRE(0 < node.outputs && node.outputs <= MAX_AXIS_SIZE && node.outputs % BLOCK == 0, "width is out of range");
    REQUIRE(0 < experts && experts <= MAX_EXPERTS && 0 < kept_groups && kept_groups <= groups, "experts or kept_groups is out of range");
    REQUIRE(experts % groups == 0 && (groups == 1 || experts > groups), "groups is out of range");
    REQUIRE(0 < chosen && chosen <= experts / groups * kept_groups, "chosen is out of range");
    return nullptr;
}

}  // namespace
