// The kernels that every GPU backend runs around a forward pass. They commit an accepted path by moving it within the
// KV cache, copy slots between caches, and expand the attention mask for graphs of standard ONNX operators. A row is a
// token.

#include "common.cuh"
#include "layout.cuh"

// Slot `sources[i]` is to be copied to slot `first + i`. The sources are ascending, and none is before its destination.
struct Moves {
    int first;
    int count;
    int sources[MAX_BATCH_TOKENS];
};

// Carries out the moves in all layers. The cache is [planes, slots, chunks of 16 bytes], where a plane is the keys or
// the values of one KV head in one layer. A thread makes all the moves for one chunk of one plane, in order, so it
// never overwrites a source that is still needed. The grid's second dimension is the sequence. `spans` may be null.
extern "C" __global__ void compact(uint4* cache, const Moves* moves, const Span* spans, int planes, int slots, int chunks, int ring) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= planes * chunks) return;
    if (spans) cache += spans[blockIdx.y].cache_offset;
    moves += blockIdx.y;
    uint4* column = cache + static_cast<long long>(index / chunks) * slots * chunks + index % chunks;
    const int first = moves->first, count = moves->count;
    for (int move = 0; move < count; ++move) {
        column[stored_at(first + move, ring) * chunks] = column[stored_at(moves->sources[move], ring) * chunks];
    }
}

// Copies `width` chunks in each plane, where a plane is `pitch` chunks long. The grid is (pieces of the width, planes).
extern "C" __global__ void copy_slots(uint4* destination, const uint4* source, int pitch, int width) {
    const int chunk = blockIdx.x * blockDim.x + threadIdx.x;
    const long long index = static_cast<long long>(blockIdx.y) * pitch + chunk;
    if (chunk < width) destination[index] = source[index];
}

// Writes the additive attention mask, [group * rows, slots], for a graph that folds each group of query heads into the
// rows. A thread writes two slots of one row, for every head of the group. The value for a masked slot is finite, so
// that a run of masked keys cannot give a NaN.
extern "C" __global__ void expand_mask(
    void* mask, const Layout* layout, const MaskRow* mask_bits, int rows, int slots, int group, int window,
    int hides_later, int skips_first, int window_from_root, int committed_only, int is_fp16
) {
    const int row = blockIdx.y, pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (2 * pair >= slots) return;
    const Extent extent = extent_of(layout, rows, slots);
    const float masked = is_fp16 ? -65504.0f : -1e30f;
    const int own_slot = extent.first_new + row;
    const auto value_at = [&](int slot) {
        const bool is_hidden = (hides_later && slot > own_slot) || (skips_first && slot == 0 && own_slot != 0) ||
                               (committed_only && slot >= extent.committed);
        return !is_hidden && attends_to(layout, mask_bits, extent, row, slot, window, window_from_root) ? 0.0f : masked;
    };
    const float even = value_at(2 * pair), odd = value_at(2 * pair + 1);
    for (int head = 0; head < group; ++head) {
        const long long index = static_cast<long long>(head * rows + row) * (slots / 2) + pair;
        if (is_fp16) {
            static_cast<unsigned*>(mask)[index] = pack_halves(even, odd);
        } else {
            static_cast<float2*>(mask)[index] = float2{even, odd};
        }
    }
}
