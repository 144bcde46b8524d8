// The Product node. It checks every shape and length.
#pragma once
#include "node.h"

namespace {

// Inputs: kernels, activations, a packed matrix, and optionally norm, a packed gate, a further packed matrix, and addend.
ort::Status* multiply(void* state, ort::Context* context) {
    const Node& node = *static_cast<Node*>(state);
    Tensor inputs[7];
    const Kernels* kernels;
    TRY(read_inputs(node, context, inputs, kernels));
    const auto& [_, activations, matrix, norm, gate, further_matrix, addend] = inputs;
    REQUIRE(activations.rank == 3 && activations.sizes[0] == 1, "activations must be [1, rows, inputs]");
    Product job = {int(activations.sizes[1]), int(activations.sizes[2]), int(node.outputs)};
    job.activations = static_cast<const float*>(activations.data), job.stride = int(node.outputs + node.further_outputs);
    job.norm = static_cast<const float*>(norm.data), job.epsilon = node.epsilon, job.addend = static_cast<const float*>(addend.data);
    job.gelu = node.gelu;
    REQUIRE(job.inputs > 0 && job.inputs % BLOCK == 0, "the inputs must be a multiple of 64");
    REQUIRE(!norm.is_given || (norm.rank == 1 && norm.sizes[0] == job.inputs), "norm must be [inputs]");
    const bool adds_up = addend.rank == 3 && addend.sizes[0] == 1 && addend.sizes[1] == job.rows && addend.sizes[2] == job.stride;
    REQUIRE(!addend.is_given || adds_up, "addend must have the output's shape");
    TRY(take_matrix(node, matrix, job));
    REQUIRE(!gate.is_given || (gate.rank == 3 && !memcmp(gate.sizes, matrix.sizes, sizeof gate.sizes)), "the gate does not fit the matrix");
    TRY(make_output(node, context, job.rows, job.stride, job.results));
    const Scratch<Quantized> quantized(size_t(job.rows) * (job.inputs / BLOCK));
    REQUIRE(job.quantized = quantized.items, "out of memory");

    Product further = job;  // its outputs follow the first matrix's in each row
    further.outputs = int(node.further_outputs), job.gate = static_cast<const uint8_t*>(gate.data);
    if (further_matrix.is_given || further.outputs) TRY(take_matrix(node, further_matrix, further));
    if (!job.rows) return nullptr;
    further.results += job.outputs, further.addend += job.addend ? job.outputs : 0;

    const bool is_large = int64_t{job.rows} * (job.inputs / BLOCK) > FEW_BLOCKS;
    TRY(for_each(node, context, job.rows, is_large, [&](int row) { kernels->quantize_row(job, row); }));
    return for_each(node, context, job.panels() + further.panels(), true, [&](int task) {
        task < job.panels() ? kernels->multiply_panel(job, task) : kernels->multiply_panel(further, task - job.panels());
    });
}

ort::Status* read_product(Node& node, const ort::Info* info) {
    const ort::Api& api = *node.api;
    TRY(api.attribute(info, "columns", &node.outputs));
    TRY(api.attribute(info, "further_columns", &node.further_outputs));
    TRY(api.attribute(info, "epsilon", &node.epsilon));
    api.release(api.attribute(info, "gelu", &node.gelu));  // optional
    REQUIRE(0 < node.outputs && node.outputs <= LARGEST_SIZE, "columns is out of range");
    REQUIRE(0 <= node.further_outputs && node.further_outputs <= LARGEST_SIZE, "further_columns is out of range");
    return nullptr;
}

}  // namespace
