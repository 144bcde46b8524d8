// What a backend does around a pass: moving an accepted path into place, and spelling the mask out for standard graphs.

#include "common.cuh"
#include "layout.cuh"

// Slot `first + i` receives slot `sources[i]`. The sources rise, and none lies before its destination.
struct Moves {
    int first;
    int count;
    int sources[REACH];
};

// The cache of all layers is [planes, slots, chunks of 16 bytes]. A thread takes one chunk of one plane through the
// moves in order, so it never overwrites a source that is still needed.
extern "C" __global__ void compact(uint4* cache, const Moves* moves, int planes, int slots, int chunks) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= planes * chunks) return;
    uint4* column = cache + static_cast<long long>(index / chunks) * slots * chunks + index % chunks;
    const int first = moves->first, count = moves->count;
    for (int move = 0; move < count; ++move) column[(first + move) * chunks] = column[moves->sources[move] * chunks];
}

// The additive mask [group * rows, slots] of an attention whose heads are folded into its rows. A thread writes two
// slots of one row for each head of the group. Hidden is finite, so that a hidden stretch of keys cannot make a NaN.
extern "C" __global__ void expand_mask(
    void* mask, const Layout* layout, const Visible* visible, int rows, int slots, int group, int window, int is_fp16
) {
    const int row = blockIdx.y, pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (2 * pair >= slots) return;
    const Extent extent = extent_of(layout, rows, slots);
    const float hidden = is_fp16 ? -65504.0f : -1e30f;
    const float even = sees(layout, visible, extent, row, 2 * pair, window) ? 0.0f : hidden;
    const float odd = sees(layout, visible, extent, row, 2 * pair + 1, window) ? 0.0f : hidden;
    for (int head = 0; head < group; ++head) {
        const long long index = static_cast<long long>(head * rows + row) * (slots / 2) + pair;
        if (is_fp16) {
            static_cast<unsigned*>(mask)[index] = pack_halves(even, odd);
        } else {
            static_cast<float2*>(mask)[index] = float2{even, odd};
        }
    }
}
