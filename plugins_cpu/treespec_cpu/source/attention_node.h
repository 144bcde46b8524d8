// The ONNX operator "TreeAttention". It validates its inputs, and calls the launchers.
#pragma once
#include "node.h"

namespace {

// Validates the inputs and fills in `job`. The input that the ONNX graph calls `visible` is the attention mask.
ort::Status* describe_attention(const Node& node, const Tensor (&inputs)[7], Attention& job) {
    const auto& [_, packed, cache, layout, mask, frequencies, sinks] = inputs;
    job = {int(packed.sizes[1]), int(node.heads), int(cache.sizes[1]), int(node.head_dim), int(cache.sizes[2])};
    REQUIRE(cache.rank == 4 && cache.sizes[0] == 2 && cache.sizes[3] == TILE * job.width(), "the KV cache does not fit head_dim");
    REQUIRE(job.kv_heads > 0 && job.heads % job.kv_heads == 0, "the number of KV heads must divide the number of query heads");
    const int64_t width = (node.heads + (node.shares_kv ? 0 : 2 * cache.sizes[1])) * node.head_dim;
    REQUIRE(!sinks.is_given || (sinks.rank == 1 && sinks.sizes[0] == job.heads), "sinks must be [heads]");
    REQUIRE(packed.rank == 3 && packed.sizes[0] == 1 && packed.sizes[2] == width, "packed must be [1, rows, (heads + 2 kv_heads) head_dim]");
    REQUIRE(frequencies.rank == 1 && 2 * frequencies.sizes[0] <= job.head_dim, "there are too many frequencies: the limit is head_dim / 2");
    REQUIRE(layout.rank == 1 && layout.sizes[0] >= 2, "the layout must begin with two lengths: committed and pending");
    const int32_t* lengths = static_cast<const int32_t*>(layout.data);
    const int64_t uncommitted = int64_t{lengths[1]} + job.rows, kept = node.window ? min_of(lengths[0], int(node.window)) : lengths[0];
    const bool fits = job.tiles > 0 && kept + uncommitted <= job.tiles * TILE && lengths[0] + uncommitted <= MAX_SLOTS;
    REQUIRE(lengths[0] >= 0 && lengths[1] >= 0 && fits, "the tokens do not fit the cache");
    REQUIRE(layout.sizes[0] >= 2 + uncommitted, "the layout lacks positions: it needs one for each uncommitted token");
    REQUIRE(mask.rank == 2 && mask.sizes[0] == job.rows && 32 * mask.sizes[1] >= uncommitted, "visible lacks bits: each token needs one for each uncommitted token");
    REQUIRE(int64_t{job.rows} * job.heads <= MAX_AXIS_SIZE, "there are too many queries");
    job.committed = lengths[0], job.pending = lengths[1], job.positions = lengths + 2;
    for (int index = 0; index < uncommitted; ++index) REQUIRE(0 <= job.positions[index] && job.positions[index] <= MAX_AXIS_SIZE, "a position is out of range");
    job.window = int(node.window), job.scale = node.scale, job.softcap = node.softcap, job.pairs = int(frequencies.sizes[0]);
    job.causal = node.causal, job.skips_first = node.skips_first, job.shares_kv = node.shares_kv;
    job.committed_only = node.committed_only, job.window_from_root = node.window_from_root, job.sinks = static_cast<const float*>(sinks.data);
    job.mask = static_cast<const uint32_t*>(mask.data), job.mask_words = int(mask.sizes[1]);
    job.packed = static_cast<const float*>(packed.data), job.cache = static_cast<_Float16*>(cache.data);
    return nullptr;
}

ort::Status* attend(void* state, ort::Context* context) {
    const Node& node = *static_cast<Node*>(state);
    Tensor inputs[7];
    const Kernels* kernels;
    Attention job;
    TRY(read_inputs(node, context, inputs, kernels));
    TRY(describe_attention(node, inputs, job));
    TRY(make_output(node, context, job.rows, job.heads * job.head_dim, job.attended));
    const Scratch<float> rotation(size_t(job.rows) * 2 * job.pairs);
    REQUIRE(job.rotation = rotation.items, "out of memory");
    Threads threads = {node, context};
    launch_rotation(threads, job.rows, job.positions + job.pending, static_cast<const float*>(inputs[5].data), job.pairs, node.amplitude, rotation.items);
    return threads.report(launch_attention(threads, *kernels, job));
}

ort::Status* read_attention(Node& node, const ort::Info* info) {
    const ort::Api& api = *node.api;
    TRY(api.attribute(info, "heads", &node.heads));
    TRY(api.attribute(info, "head_dim", &node.head_dim));
    TRY(api.attribute(info, "window", &node.window));
    TRY(api.attribute(info, "amplitude", &node.amplitude));
    TRY(api.attribute(info, "scale", &node.scale));
    api.release(api.attribute(info, "softcap", &node.softcap));  // these are optional
    api.release(api.attribute(info, "causal", &node.causal));
    api.release(api.attribute(info, "skips_first", &node.skips_first));
    api.release(api.attribute(info, "shares_kv", &node.shares_kv));
    api.release(api.attribute(info, "committed_only", &node.committed_only));
    api.release(api.attribute(info, "window_from_root", &node.window_from_root));
    REQUIRE(node.shares_kv || !node.committed_only, "committed_only needs shares_kv");
    REQUIRE(node.softcap >= 0, "softcap cannot be negative");
    REQUIRE(0 <= node.heads && node.heads <= 4096 && 0 < node.head_dim && node.head_dim <= MAX_HEAD_DIM, "heads or head_dim is out of range");
    REQUIRE(0 <= node.window && node.window <= MAX_AXIS_SIZE, "the window is out of range");
    return nullptr;
}

}  // namespace
