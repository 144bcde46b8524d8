// A tile of a Gated DeltaNet state in registers, and the one update that prefill, trees and the replay all use.
//
// A value head's state S is [KEY_DIM, VALUE_DIM]. Its columns never mix, so a thread block holds TILE_COLUMNS of them.
// A thread holds two columns, and COLUMN_LANES neighbouring lanes divide the rows of those among them, four at a time.
//
// deltanet.py defines KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, TAPS, TILE_COLUMNS and COLUMN_LANES.
#pragma once
#include "common.cuh"

constexpr int KEY_WIDTH = KEY_HEADS * KEY_DIM, VALUE_WIDTH = VALUE_HEADS * VALUE_DIM, CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH;
constexpr int TILE_THREADS = TILE_COLUMNS / 2 * COLUMN_LANES, QUADS = KEY_DIM / 4 / COLUMN_LANES;

// A token's row of the log has the convolution's input, the normalized keys, the deltas, and each head's log-decay.
constexpr int LOG_KEYS = CHANNELS, LOG_DELTAS = LOG_KEYS + KEY_WIDTH, LOG_DECAYS = LOG_DELTAS + VALUE_WIDTH;
constexpr int LOG_WIDTH = LOG_DECAYS + VALUE_HEADS;

// The part of the state that this thread holds. The grid's first dimension is the tile.
struct TilePlace {
    int lane = threadIdx.x % COLUMN_LANES;
    int column = blockIdx.x * TILE_COLUMNS + threadIdx.x / COLUMN_LANES * 2;  // among those of all heads
    int head = blockIdx.x * TILE_COLUMNS / VALUE_DIM;
    int key_head = head / (VALUE_HEADS / KEY_HEADS);

    __device__ int row(int at) const { return (at / 4 * COLUMN_LANES + lane) * 4 + at % 4; }
    __device__ int in_state(int at) const { return (head * KEY_DIM + row(at)) * VALUE_DIM + column % VALUE_DIM; }
};

// The numbers of a key or a query that belong to this thread's rows.
struct Slice {
    float numbers[4 * QUADS];

    template <bool IS_ALIGNED>
    __device__ static Slice of(const float* vector, TilePlace place) {
        Slice slice;
#pragma unroll
        for (int at = 0; at < 4 * QUADS; at += 4) {
            const float* from = vector + place.row(at);
            const float4 quad = IS_ALIGNED ? *reinterpret_cast<const float4*>(from) : float4{from[0], from[1], from[2], from[3]};
            slice.numbers[at] = quad.x, slice.numbers[at + 1] = quad.y, slice.numbers[at + 2] = quad.z, slice.numbers[at + 3] = quad.w;
        }
        return slice;
    }

    // Returns the product of the two whole vectors. The whole warp must call it.
    __device__ float dot(const Slice& other) const {
        float sum = 0;
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) sum = fmaf(numbers[at], other.numbers[at], sum);
        return warp_sum<COLUMN_LANES>(sum);
    }
};

struct StateTile {
    float2 pairs[4 * QUADS];

    __device__ void load(const float* state, TilePlace place) {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) pairs[at] = *reinterpret_cast<const float2*>(state + place.in_state(at));
    }

    __device__ void store(float* state, TilePlace place) const {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) *reinterpret_cast<float2*>(state + place.in_state(at)) = pairs[at];
    }

    // Returns this thread's two columns of S^T vector. The whole warp must call it.
    __device__ float2 times(const Slice& vector) const {
        float2 sums[2] = {};  // two, so that a multiply-add need not wait for the one before it
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) {
            float2& sum = sums[at % 2];
            sum = {fmaf(pairs[at].x, vector.numbers[at], sum.x), fmaf(pairs[at].y, vector.numbers[at], sum.y)};
        }
        return {warp_sum<COLUMN_LANES>(sums[0].x + sums[1].x), warp_sum<COLUMN_LANES>(sums[0].y + sums[1].y)};
    }

    // S = decay * S + outer(key, delta).
    __device__ void update(float decay, const Slice& key, float2 delta) {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) {
            pairs[at] = {fmaf(key.numbers[at], delta.x, decay * pairs[at].x), fmaf(key.numbers[at], delta.y, decay * pairs[at].y)};
        }
    }

    // Repeats the update of the token with this row of the log.
    __device__ void replay(const float* logged, TilePlace place) {
        const Slice key = Slice::of<LOG_WIDTH % 4 == 0>(logged + LOG_KEYS + place.key_head * KEY_DIM, place);
        const float* deltas = logged + LOG_DELTAS + place.column;
        update(expf(logged[LOG_DECAYS + place.head]), key, {deltas[0], deltas[1]});
    }
};
