// The library's entry points for ONNX Runtime and for Python. docs/internals/cpu.md describes the operators.

#include "attention_node.h"
#include "experts_node.h"
#include "head.h"
#include "matmul_node.h"
#include "packing.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

namespace {

struct Definition : ort::Operator {
    const char* own_name;
    size_t required, count;  // the number of required inputs, and of all inputs
    ort::Type types[11];
    ort::Status* (*read_attributes)(Node&, const ort::Info*);
};

constexpr const Definition& definition_of(const ort::Operator* base) { return *static_cast<const Definition*>(base); }

ort::Status* create(const ort::Operator* definition, const ort::Api* api, const ort::Info* info, void** state) {
    Node node = {api};
    for (int variant = 0; variant < ISA_VARIANT_COUNT; ++variant) node.supported[variant] = ISA_VARIANTS[variant]->is_supported();
    TRY(definition_of(definition).read_attributes(node, info));
    REQUIRE(*state = malloc(sizeof node), "out of memory");
    memcpy(*state, &node, sizeof node);
    return nullptr;
}

constexpr ort::Operator make_operator(ort::Status* (*compute)(void*, ort::Context*)) {
    ort::Operator base = {ort::VERSION};
    base.name = [](const ort::Operator* self) { return definition_of(self).own_name; };
    base.provider = [](const ort::Operator*) { return "CPUExecutionProvider"; };
    base.input_type = [](const ort::Operator* self, size_t index) { return definition_of(self).types[index]; };
    base.input_count = [](const ort::Operator* self) { return definition_of(self).count; };
    base.output_type = [](const ort::Operator*, size_t) { return ort::FLOAT; };
    base.output_count = [](const ort::Operator*) { return size_t{1}; };
    base.input_characteristic = [](const ort::Operator* self, size_t index) { return int(index >= definition_of(self).required); };
    base.output_characteristic = base.input_memory = [](const ort::Operator*, size_t) { return 0; };
    base.first_version = base.last_version = [](const ort::Operator*) { return 1; };
    base.create = create, base.compute = compute, base.destroy = [](void* node) { free(node); };
    return base;
}

// Bundles store these names. "Product" is the quantized matmul.
constexpr Definition DEFINITIONS[] = {
    {make_operator(multiply), "Product", 3, 7, {ort::INT32, ort::FLOAT, ort::UINT8, ort::FLOAT, ort::UINT8, ort::UINT8, ort::FLOAT}, read_matmul},
    {make_operator(mix_experts), "Experts", 5, 11, {ort::INT32, ort::FLOAT, ort::FLOAT, ort::UINT8, ort::UINT8, ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::FLOAT}, read_routing},
    {make_operator(attend), "TreeAttention", 6, 7, {ort::INT32, ort::FLOAT, ort::FLOAT16, ort::INT32, ort::INT32, ort::FLOAT, ort::FLOAT}, read_attention},
};

}  // namespace

// Registers the operators with a session. The domain must outlive the session, and ONNX Runtime does not report when a
// session ends, so the domain's hundred bytes are never freed.
EXPORTED ort::Status* RegisterCustomOps(ort::Options* options, const ort::ApiBase* base) {
    const ort::Api* api = base->api(ort::VERSION);
    ort::Domain* domain;
    TRY(api->create_domain("treespec.cpu", &domain));
    for (const Definition& definition : DEFINITIONS) TRY(api->add_operator(domain, &definition));
    return api->add_domain(options, domain);
}

// Returns the name of an ISA variant, an empty string if this CPU cannot run it, or null if there is no such variant.
EXPORTED const char* kernels_name(int variant) {
    return variant >= ISA_VARIANT_COUNT ? nullptr : ISA_VARIANTS[variant]->is_supported() ? ISA_VARIANTS[variant]->name : "";
}

EXPORTED void pack(int format, const uint8_t* integers, const uint8_t* scales, const uint8_t* minima, int outputs, int inputs, int inputs_per_scale, uint8_t* packed) {
    pack_panels(format, integers, scales, minima, outputs, inputs, inputs_per_scale, packed);
}

// Moves the slots `start + path[index]` to `start + index`. `cache` is [layers, 2, kv_heads, tiles, TILE * width].
EXPORTED void compact_cache(_Float16* cache, int layers, int kv_heads, int tiles, int width, int start, const int32_t* path, int count) {
    for (int head = 0; head < 2 * layers * kv_heads; ++head, cache += size_t(tiles) * TILE * width) {
        const bool is_values = head / kv_heads % 2;
        const auto slot_at = [&](size_t slot) { return cache + slot / TILE % tiles * TILE * width + slot % TILE * (is_values ? width : 1); };
        // No source lies before its destination, so copying in order overwrites nothing that is still needed.
        for (int index = 0; index < count; ++index) {
            _Float16 *to = slot_at(start + index), *from = slot_at(start + path[index]);
            if (to == from) continue;
            if (is_values) memcpy(to, from, sizeof *to * width);
            else for (int at = 0; at < width * TILE; at += TILE) to[at] = from[at];
        }
    }
}

// Replays the accepted tokens now, on the caller's thread, in the layers that no pass has done it for.
EXPORTED void replay(int variant, RecurrentState* recurrent, int layers) {
    for (int& layer = recurrent->replayed_layers; layer < layers; ++layer) {
        for (int head = 0; head < recurrent->sizes.key_heads; ++head) ISA_VARIANTS[variant]->replay_head(recurrent->layer(layer), head);
    }
}

EXPORTED int thread_pool_size() { return sizeof(ThreadPool); }
EXPORTED void serve(ThreadPool* pool, int thread) { pool->serve(thread); }
EXPORTED double stalled_seconds(const ThreadPool* pool) { return 1e-6 * pool->stalled(); }
EXPORTED void dismiss(ThreadPool* pool) { pool->begin(1), pool->end(); }

// Runs a program and then its output head, on the caller's thread and on `threads - 1` others that are in `serve`.
EXPORTED Failure run_program(ThreadPool* pool, int threads, int variant, const Operation* operations, int count, const Pass* pass, const Head* head) {
    pool->begin(threads);
    Failure failure = run_operations(*pool, *ISA_VARIANTS[variant], operations, count, *pass, head->matmul);
    pool->expect(nullptr, 0);
    if (!failure) failure = head->launch(*pool, *ISA_VARIANTS[variant]);
    pool->end();
    return failure;
}
