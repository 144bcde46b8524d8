// What the operators share: their attributes, reading their inputs, and dividing work among ONNX Runtime's threads.
#pragma once
#include "experts.h"
#include "isa_variants.h"
#include "onnxruntime.h"

#define TRY(call) \
    if (ort::Status* status = (call)) return status
#define REQUIRE(condition, message) \
    if (!(condition)) return node.api->invalid(message)

namespace {

constexpr int64_t MAX_AXIS_SIZE = 1 << 24;  // so that every size fits an int
// Up to this much input is prepared on one thread, since waking the others would take longer.
constexpr int MAX_SERIAL_ROWS = 8, MAX_SERIAL_BLOCKS = 256;
// Work is divided into at least about MIN_TASKS tasks. Attention does so only from LONG_CACHE slots on.
constexpr int MIN_TASKS = 6, LONG_CACHE = 128;

// One ONNX node's attributes. Each operator uses only some of the fields.
struct Node {
    const ort::Api* api;
    bool supported[ISA_VARIANT_COUNT];  // cached, since CPUID is slow in a virtual machine
    int64_t outputs, second_outputs, heads, head_dim, window, gelu;
    float epsilon, amplitude, scale, softcap;
    Routing routing;
};

struct Tensor {
    bool is_given;  // false for an optional input that was left out
    void* data;
    size_t rank;
    int64_t sizes[4];
};

// An uninitialized heap array. `items` is null if there was no memory for it.
template <typename Item>
struct Scratch {
    Item* items;
    explicit Scratch(size_t count) : items(static_cast<Item*>(malloc(sizeof(Item) * (count + 1)))) {}
    ~Scratch() { free(items); }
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

// Calls `task(index)` for each index below `count`, on ONNX Runtime's threads if `in_parallel` is set.
template <typename Task>
ort::Status* for_each(const Node& node, ort::Context* context, int count, bool in_parallel, Task task) {
    if (in_parallel) return node.api->parallel_for(context, [](void* task, size_t index) { (*static_cast<Task*>(task))(int(index)); }, count, &task);
    for (int index = 0; index < count; ++index) task(index);
    return nullptr;
}

// Points `job` at a packed matrix, after checking its shape. The size of a block tells int4 from int8.
ort::Status* bind_matrix(const Node& node, const Tensor& packed, QuantizedMatMul& job) {
    job.bits = packed.sizes[2] == block_bytes(4) ? 4 : 8, job.matrix = static_cast<const uint8_t*>(packed.data);
    const bool fits = packed.sizes[0] == job.panels() && packed.sizes[1] == job.inputs / BLOCK && packed.sizes[2] == block_bytes(job.bits);
    REQUIRE(packed.rank == 3 && fits, "the packed matrix does not fit the inputs and outputs");
    return nullptr;
}

}  // namespace
