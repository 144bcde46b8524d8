// What the ONNX operators share: their attributes, reading their inputs, and running tasks on ONNX Runtime's threads.
#pragma once
#include "launchers.h"
#include "onnxruntime.h"

#define TRY(call) \
    if (ort::Status* status = (call)) return status
#define REQUIRE(condition, message) \
    if (!(condition)) return node.api->invalid(message)

namespace {

constexpr int64_t MAX_AXIS_SIZE = 1 << 24;  // so that every size fits an int

// One ONNX node's attributes. Each operator uses only some of the fields.
struct Node {
    const ort::Api* api;
    bool supported[ISA_VARIANT_COUNT];  // cached, since CPUID is slow in a virtual machine
    int64_t outputs, second_outputs, heads, head_dim, window, causal, skips_first, shares_kv, committed_only, window_from_root, gelu, activation;
    float epsilon, amplitude, scale, softcap, limit;
    Routing routing;
};

struct Tensor {
    bool is_given;  // false for an optional input that was left out
    void* data;
    size_t rank;
    int64_t sizes[4];
};

// Reads all inputs of a node. The first input of every operator is an index into ISA_VARIANTS, which selects `kernels`.
template <size_t COUNT>
ort::Status* read_inputs(const Node& node, ort::Context* context, Tensor (&tensors)[COUNT], const Kernels*& kernels) {
    for (size_t index = 0; index < COUNT; ++index) {
        const ort::Value* value;
        ort::Description* description;
        Tensor& tensor = tensors[index] = {};
        TRY(node.api->input(context, index, &value));
        if (!(tensor.is_given = value)) continue;
        TRY(node.api->data(value, &tensor.data));
        TRY(node.api->describe(value, &description));
        ort::Status* failure = node.api->rank(description, &tensor.rank);
        if (!failure) failure = node.api->sizes(description, tensor.sizes, tensor.rank < 4 ? tensor.rank : 4);
        node.api->release(description);
        TRY(failure);
        for (int64_t size : tensor.sizes) REQUIRE(size <= MAX_AXIS_SIZE, "an input is too large");
    }
    REQUIRE(tensors[0].rank == 1 && tensors[0].sizes[0] == 1, "kernels must be [1]");
    const int variant = *static_cast<const int32_t*>(tensors[0].data);
    REQUIRE(0 <= variant && variant < ISA_VARIANT_COUNT && node.supported[variant], "this processor cannot run those kernels");
    kernels = ISA_VARIANTS[variant];
    return nullptr;
}

ort::Status* make_output(const Node& node, ort::Context* context, int64_t rows, int64_t width, float*& data) {
    const int64_t sizes[] = {1, rows, width};
    ort::Value* value;
    TRY(node.api->output(context, 0, sizes, 3, &value));
    return node.api->data(value, reinterpret_cast<void**>(&data));
}

// ONNX Runtime's thread pool, as the launchers take it.
struct Threads {
    const Node& node;
    ort::Context* context;
    ort::Status* status = nullptr;

    int size() const { return 6; }  // a guess, which only decides how finely work is divided
    void start_matmul() {}

    template <typename Task>
    void for_each(int count, Task task) {
        if (count && !status) status = node.api->parallel_for(context, [](void* task, size_t index) { (*static_cast<Task*>(task))(int(index)); }, count, &task);
    }

    // Returns the node's status, given what its launcher has returned.
    ort::Status* report(Failure failure) const {
        if (status) return status;
        REQUIRE(failure != OUT_OF_MEMORY, "out of memory");
        REQUIRE(failure != FP16_OVERFLOW, "keys or values overflow fp16");
        return nullptr;
    }
};

// Describes a packed matrix, after checking its shape. The size of a block tells its format.
ort::Status* read_matrix(const Node& node, const Tensor& packed, int inputs, int outputs, PackedMatrix& matrix) {
    matrix = {static_cast<const uint8_t*>(packed.data), outputs, FORMAT_COUNT - 1};
    while (matrix.format && FORMATS[matrix.format].block_bytes() != packed.sizes[2]) --matrix.format;
    const BlockFormat& format = FORMATS[matrix.format];
    const bool fits = packed.sizes[0] == blocks_for(outputs, PANEL) && packed.sizes[1] == inputs / format.block && packed.sizes[2] == format.block_bytes();
    REQUIRE(packed.rank == 3 && fits, "the packed matrix does not fit the inputs and outputs");
    return nullptr;
}

}  // namespace
