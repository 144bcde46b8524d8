// Commits an accepted path to a sequence's recurrent state, by repeating its tokens' updates from the log. Every GPU
// backend runs it before a forward pass, as it does `compact`.

#include "ancestors.cuh"
#include "state_tile.cuh"

struct Path {
    int count;
    int rows[MAX_BATCH_TOKENS];  // of the log, root first
};

// Moves a channel's window on by the path's tokens. It goes oldest first, so it overwrites nothing that it still needs.
__device__ inline void advance_window(float* window, const float* log, const Path& path) {
    for (int tap = 0; tap < TAPS - 1; ++tap) {
        const int token = path.count + tap - (TAPS - 1);
        window[tap * CHANNELS] = token < 0 ? window[(path.count + tap) * CHANNELS] : log[path.rows[token] * LOG_WIDTH];
    }
}

// The grid is (tiles, layers), with one more layer for `last_hidden` if `hidden` is not 0. Strides are in floats, from
// one layer to the next. `spans` may be null.
extern "C" __global__ void __launch_bounds__(TILE_THREADS) replay(
    float* __restrict__ states, float* __restrict__ conv_states, const float* __restrict__ logs,
    float* __restrict__ last_hidden, const float* __restrict__ hidden_log, const Path* __restrict__ paths,
    const Span* __restrict__ spans, int state_stride, int conv_stride, int log_stride, int layers, int hidden, int sequences
) {
    const int thread = blockIdx.x * TILE_THREADS + threadIdx.x, threads = gridDim.x * TILE_THREADS;
    const long long layer = blockIdx.y;
    const TilePlace place;
    for (int sequence = 0; sequence < sequences; ++sequence) {
        const Path& path = paths[sequence];
        if (path.count == 0) continue;
        const long long offset = offset_of(spans, sequence);
        if (layer == layers) {
            const float* last = hidden_log + offset + path.rows[path.count - 1] * hidden;
            for (int at = thread; at < hidden; at += threads) last_hidden[offset + at] = last[at];
            continue;
        }
        float* state = states + offset + layer * state_stride;
        const float* log = logs + offset + layer * log_stride;
        StateTile tile;
        tile.load(state, place);
#pragma unroll 2
        for (int token = 0; token < path.count; ++token) tile.replay(log + path.rows[token] * LOG_WIDTH, place);
        tile.store(state, place);
        for (int channel = thread; channel < CHANNELS; channel += threads) {
            advance_window(conv_states + offset + layer * conv_stride + channel, log + channel, path);
        }
    }
}
