// The library as ONNX Runtime and Python see it. docs/cpu.md describes its nodes.

#include "attention_node.h"
#include "experts_node.h"
#include "packing.h"
#include "product_node.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

namespace {

struct Definition : ort::Operator {
    const char* own_name;
    size_t required, count;  // of inputs
    ort::Type types[7];
    ort::Status* (*read_attributes)(Node&, const ort::Info*);
};

constexpr const Definition& defined(const ort::Operator* base) { return *static_cast<const Definition*>(base); }

ort::Status* create(const ort::Operator* definition, const ort::Api* api, const ort::Info* info, void** state) {
    Node node = {api};
    for (int family = 0; family < FAMILY_COUNT; ++family) node.supported[family] = FAMILIES[family]->is_supported();
    TRY(defined(definition).read_attributes(node, info));
    REQUIRE(*state = malloc(sizeof node), "out of memory");
    memcpy(*state, &node, sizeof node);
    return nullptr;
}

constexpr ort::Operator computing(ort::Status* (*compute)(void*, ort::Context*)) {
    ort::Operator base = {ort::VERSION};
    base.name = [](const ort::Operator* self) { return defined(self).own_name; };
    base.provider = [](const ort::Operator*) { return "CPUExecutionProvider"; };
    base.input_type = [](const ort::Operator* self, size_t index) { return defined(self).types[index]; };
    base.input_count = [](const ort::Operator* self) { return defined(self).count; };
    base.output_type = [](const ort::Operator*, size_t) { return ort::FLOAT; };
    base.output_count = [](const ort::Operator*) { return size_t{1}; };
    base.input_characteristic = [](const ort::Operator* self, size_t index) { return int(index >= defined(self).required); };
    base.output_characteristic = base.input_memory = [](const ort::Operator*, size_t) { return 0; };
    base.first_version = base.last_version = [](const ort::Operator*) { return 1; };
    base.create = create, base.compute = compute, base.destroy = [](void* node) { free(node); };
    return base;
}

constexpr Definition DEFINITIONS[] = {
    {computing(multiply), "Product", 3, 7, {ort::INT32, ort::FLOAT, ort::UINT8, ort::FLOAT, ort::UINT8, ort::UINT8, ort::FLOAT}, read_product},
    {computing(mix), "Experts", 5, 6, {ort::INT32, ort::FLOAT, ort::FLOAT, ort::UINT8, ort::UINT8, ort::FLOAT}, read_routing},
    {computing(attend), "TreeAttention", 6, 6, {ort::INT32, ort::FLOAT, ort::FLOAT16, ort::INT32, ort::INT32, ort::FLOAT}, read_attention},
};

}  // namespace

// The domain must outlive the session, and nothing says when that ends. It is a hundred bytes, which are never freed.
EXPORTED ort::Status* RegisterCustomOps(ort::Options* options, const ort::ApiBase* base) {
    const ort::Api* api = base->api(ort::VERSION);
    ort::Domain* domain;
    TRY(api->create_domain("treespec.cpu", &domain));
    for (const Definition& definition : DEFINITIONS) TRY(api->add_operator(domain, &definition));
    return api->add_domain(options, domain);
}

// Null past the last family, and empty for one that this processor cannot run.
EXPORTED const char* kernels_name(int family) {
    return family >= FAMILY_COUNT ? nullptr : FAMILIES[family]->is_supported() ? FAMILIES[family]->name : "";
}

EXPORTED void pack(int bits, const uint8_t* integers, const uint16_t* scales, int outputs, int inputs, int span, uint8_t* packed) {
    (bits == 4 ? pack_panels<4> : pack_panels<8>)(integers, scales, outputs, inputs, span, packed);
}
