// The part of ONNX Runtime's C API that the operators use. ONNX Runtime's wheels have no header. But the API is a table
// of function pointers that is only ever appended to, so it is enough to know each function's index in the table.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace ort {

constexpr uint32_t VERSION = 17;
enum Type { FLOAT = 1, UINT8 = 2, INT32 = 6, FLOAT16 = 10 };

struct Status;  // a null pointer means success
struct Options;
struct Domain;
struct Info;
struct Context;
struct Value;
struct Description;

struct Api {
    template <typename Result = Status*, typename... Arguments>
    Result call(int index, Arguments... arguments) const {
        return reinterpret_cast<Result (*const*)(Arguments...)>(this)[index](arguments...);
    }

    Status* invalid(const char* message) const { return call(0, 2, message); }
    Status* create_domain(const char* name, Domain** domain) const { return call(26, name, domain); }
    Status* add_operator(Domain* domain, const void* definition) const { return call(27, domain, definition); }
    Status* add_domain(Options* options, Domain* domain) const { return call(28, options, domain); }
    Status* data(const Value* value, void** data) const { return call(51, value, data); }
    Status* rank(const Description* description, size_t* rank) const { return call(61, description, rank); }
    Status* sizes(const Description* description, int64_t* sizes, size_t rank) const { return call(62, description, sizes, rank); }
    Status* describe(const Value* value, Description** description) const { return call(65, value, description); }
    Status* attribute(const Info* info, const char* name, float* value) const { return call(85, info, name, value); }
    Status* attribute(const Info* info, const char* name, int64_t* value) const { return call(86, info, name, value); }
    Status* input(const Context* context, size_t index, const Value** value) const { return call(90, context, index, value); }
    Status* output(Context* context, size_t index, const int64_t* sizes, size_t rank, Value** value) const {
        return call(91, context, index, sizes, rank, value);
    }
    void release(Status* status) const { call<void>(93, status); }
    void release(Description* description) const { call<void>(99, description); }
    Status* parallel_for(const Context* context, void (*task)(void*, size_t), size_t count, void* data) const {
        return call(274, context, task, count, size_t{0}, data);
    }
};

struct ApiBase {
    const Api* (*api)(uint32_t version);
};

// The layout of OrtCustomOp.
struct Operator {
    uint32_t version;
    void* old_create;
    const char* (*name)(const Operator*);
    const char* (*provider)(const Operator*);
    Type (*input_type)(const Operator*, size_t index);
    size_t (*input_count)(const Operator*);
    Type (*output_type)(const Operator*, size_t index);
    size_t (*output_count)(const Operator*);
    void* old_compute;
    void (*destroy)(void* node);
    int (*input_characteristic)(const Operator*, size_t index);  // 0 means required, and 1 optional
    int (*output_characteristic)(const Operator*, size_t index);
    int (*input_memory)(const Operator*, size_t index);  // 0 means the provider's default memory
    void* for_variadic_operators[4];
    Status* (*create)(const Operator*, const Api*, const Info*, void** node);
    Status* (*compute)(void* node, Context*);
    void* infer_shapes;
    int (*first_version)(const Operator*);
    int (*last_version)(const Operator*);
};

}  // namespace ort
