// The ONNX operator "Product", a quantized matmul. It validates its inputs, and calls the launcher.
#pragma once
#include "node.h"

namespace {

ort::Status* multiply(void* state, ort::Context* context) {
    const Node& node = *static_cast<Node*>(state);
    Tensor inputs[7];
    const Kernels* kernels;
    TRY(read_inputs(node, context, inputs, kernels));
    const auto& [_, activations, matrix, norm, gate, second_matrix, addend] = inputs;
    REQUIRE(activations.rank == 3 && activations.sizes[0] == 1, "activations must be [1, rows, inputs]");
    QuantizedMatMul job = {int(activations.sizes[1]), int(activations.sizes[2]), int(node.outputs)};
    job.activations = static_cast<const float*>(activations.data), job.stride = int(node.outputs + node.second_outputs);
    job.norm = static_cast<const float*>(norm.data), job.epsilon = node.epsilon, job.addend = static_cast<const float*>(addend.data);
    job.gelu = node.gelu;
    REQUIRE(job.inputs > 0 && job.inputs % BLOCK == 0, "the inputs must be a multiple of 64");
    REQUIRE(!norm.is_given || (norm.rank == 1 && norm.sizes[0] == job.inputs), "norm must be [inputs]");
    const bool addend_fits = addend.rank == 3 && addend.sizes[0] == 1 && addend.sizes[1] == job.rows && addend.sizes[2] == job.stride;
    REQUIRE(!addend.is_given || addend_fits, "addend must have the output's shape");
    PackedMatrix first, further = {};
    TRY(read_matrix(node, matrix, job.inputs, job.outputs, first));
    REQUIRE(!gate.is_given || (gate.rank == 3 && !memcmp(gate.sizes, matrix.sizes, sizeof gate.sizes)), "the gate does not fit the matrix");
    if (second_matrix.is_given || node.second_outputs) TRY(read_matrix(node, second_matrix, job.inputs, int(node.second_outputs), further));
    job.matrix = first.packed, job.format = first.format, job.gate = static_cast<const uint8_t*>(gate.data);
    TRY(make_output(node, context, job.rows, job.stride, job.results));
    Threads threads = {node, context};
    return threads.report(launch_matmul(threads, *kernels, job, further));
}

ort::Status* read_matmul(Node& node, const ort::Info* info) {
    const ort::Api& api = *node.api;
    TRY(api.attribute(info, "columns", &node.outputs));
    TRY(api.attribute(info, "further_columns", &node.second_outputs));
    TRY(api.attribute(info, "epsilon", &node.epsilon));
    api.release(api.attribute(info, "gelu", &node.gelu));  // optional
    REQUIRE(0 < node.outputs && node.outputs <= MAX_AXIS_SIZE, "columns is out of range");
    REQUIRE(0 <= node.second_outputs && node.second_outputs <= MAX_AXIS_SIZE, "further_columns is out of range");
    return nullptr;
}

}  // namespace
