// Tree attention in three launches: rotate and store, attend to parts of the cache, and merge the parts.
//
// attention.py defines HEADS, KV_HEADS, HEAD_DIM, SCALE, SOFTCAP, WINDOW, ROTARY_PAIRS, FREQUENCIES, AMPLITUDE, NEAR,
// TILE_KEYS and THREADS. A SOFTCAP or WINDOW of 0 is none. The cache is fp16, moved in chunks of eight numbers.
//
// A *query* is one row's one head. All queries of a KV head lie together, [rows, GROUP], so that one pass over the
// head's keys and values serves the whole group.
//
// A row gets the same bits in a tree, in a prompt's chunk and alone, because the order of its sums depends only on the
// positions of its keys:
// - Its last NEAR positions, whose slots depend on the tree, are gathered in the order of position into one part.
// - Older keys are read where they lie. Tile t of the cache always belongs to split t % splits, and a key that the row
//   does not see there adds an exact zero. In a tree of depth NEAR or less, each such key's slot is its position.
// A deeper tree is still right, up to rounding. Where rows see later rows too, NEAR is 0 and the splits cover everything.

#include "quantized.cuh"
#include "layout.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int CHUNKS = HEAD_DIM / 8;
constexpr int WARPS = THREADS / 32;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float HIDDEN = -1e30f;  // finite, so that a part with no visible key makes no NaN

__device__ const float frequencies[ROTARY_PAIRS + 1] = {FREQUENCIES};

// A warp for each head of `packed`, [rows, HEADS + 2 * KV_HEADS, HEAD_DIM] in fp16 or fp32. The grid is (rows, heads /
// WARPS), and the caches are [KV_HEADS, slots, HEAD_DIM]. Queries and keys get an RMS norm if it has weights.
extern "C" __global__ void __launch_bounds__(THREADS) rotate_and_store(
    const void* __restrict__ packed, const float* __restrict__ query_weights, const float* __restrict__ key_weights,
    const Layout* __restrict__ layout, unsigned* __restrict__ queries, unsigned* __restrict__ keys,
    unsigned* __restrict__ values, int rows, int slots, int is_fp16, float epsilon
) {
    constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS, PAIRS = HEAD_DIM / 2;
    __shared__ float2 turns[ROTARY_PAIRS + 1];  // cosines and sines
    __shared__ float numbers[WARPS][HEAD_DIM];
    const Extent extent = extent_of(layout, rows, slots);
    const int row = blockIdx.x, slot = extent.first_new + row, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int head = min(static_cast<int>(blockIdx.y) * WARPS + warp, ALL_HEADS - 1);
    const bool is_value = head >= HEADS + KV_HEADS;

    float (&own)[HEAD_DIM] = numbers[warp];
    float squares = 0;
    for (int at = lane; at < HEAD_DIM; at += 32) {
        const int index = (row * ALL_HEADS + head) * HEAD_DIM + at;
        own[at] = is_fp16 ? from_half(static_cast<const Half*>(packed)[index]) : static_cast<const float*>(packed)[index];
        squares += own[at] * own[at];
    }
    if (const float* weights = is_value ? nullptr : head < HEADS ? query_weights : key_weights) {
        const float factor = 1 / sqrtf(warp_sum(squares) / HEAD_DIM + epsilon);
        for (int at = lane; at < HEAD_DIM; at += 32) own[at] *= factor * weights[at];
    }
    for (int pair = threadIdx.x; pair < ROTARY_PAIRS; pair += THREADS) {
        float sine, cosine;
        sincosf(position_of(layout, extent, slot) * frequencies[pair], &sine, &cosine);
        turns[pair] = float2{cosine * AMPLITUDE, sine * AMPLITUDE};
    }
    __syncthreads();
    if (blockIdx.y * WARPS + warp >= ALL_HEADS) return;

    const auto rotated = [&](int at) {  // number i of a head turns with number i + ROTARY_PAIRS
        if (is_value || at >= 2 * ROTARY_PAIRS) return own[at];
        if (at < ROTARY_PAIRS) return own[at] * turns[at].x - own[at + ROTARY_PAIRS] * turns[at].y;
        return own[at] * turns[at - ROTARY_PAIRS].x + own[at - ROTARY_PAIRS] * turns[at - ROTARY_PAIRS].y;
    };
    unsigned* destination = (is_value ? values : keys) + (static_cast<long long>((head - HEADS) % KV_HEADS) * slots + slot) * PAIRS;
    if constexpr (GROUP > 0) {
        if (head < HEADS) destination = queries + ((head / GROUP * rows + row) * GROUP + head % GROUP) * PAIRS;
    }
    for (int pair = lane; pair < PAIRS; pair += 32) destination[pair] = pack_halves(rotated(2 * pair), rotated(2 * pair + 1));
}

#if HEADS > 0

// The spare chunk puts the eight rows of a matrix in different banks of shared memory.
using Tile = uint4[TILE_KEYS][CHUNKS + 1];

// Start loading the slot `slot_of(key)` into each row of the tile, or zeros where that is negative. An unused slot may
// hold anything, and even a weight of zero would let a NaN through.
template <typename SlotOf>
__device__ inline void start_loading(Tile& tile, const uint4* head, SlotOf slot_of) {
    constexpr int STEPS = TILE_KEYS * CHUNKS / THREADS;
#pragma unroll(COPIES_TAKE_REGISTERS && HEAD_DIM > 128 ? 4 : STEPS)  // the widest heads have no registers for more
    for (int step = 0; step < STEPS; ++step) {
        const int index = step * THREADS + threadIdx.x, key = index / CHUNKS, chunk = index % CHUNKS, slot = slot_of(key);
        start_copy(&tile[key][chunk], head + max(slot, 0) * CHUNKS + chunk, slot >= 0);
    }
}

// What the thread blocks of one KV head work on. `softmaxes` is [queries, parts], and `means` [queries, parts, HEAD_DIM].
struct Head {
    const unsigned* queries;
    const uint4 *keys, *values;
    const Layout* layout;
    const Visible* visible;
    float2* softmaxes;
    unsigned* means;
    Extent extent;
    int rows, parts;
};

// Sixteen queries of one warp, with their running softmax. Lane 4g + t works on queries g and g + 8: its two *halves*.
template <int KEYS>
struct WarpAttention {
    static constexpr bool HOLDS_QUERIES = HEAD_DIM <= 128;  // wider ones would spill, so each tile rereads them from L1
    const unsigned* queries[2];
    unsigned held[HOLDS_QUERIES ? HEAD_DIM / 16 : 1][4];
    float scores[KEYS / 8][4];  // in base 2
    float output[HEAD_DIM / 8][4] = {};
    float best[2] = {HIDDEN, HIDDEN};
    float total[2] = {};  // this lane's share
    const int lane = threadIdx.x % 32, own, end;

    // Its queries are those from `first` on, up to `end`. Lanes past the end repeat the last one, and store nothing.
    __device__ WarpAttention(const Head& head, int first, int end) : own(first + lane / 4), end(end) {
#pragma unroll
        for (int half = 0; half < 2; ++half) queries[half] = head.queries + query(half) * (HEAD_DIM / 2);
        if constexpr (HOLDS_QUERIES) {
#pragma unroll
            for (int step = 0; step < HEAD_DIM / 16; ++step) load_queries(held[step], step);
        }
    }

    __device__ int query(int half) const { return min(own + 8 * half, end - 1); }

    __device__ void load_queries(unsigned (&pairs)[4], int step) const {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) pairs[pair] = queries[pair % 2][8 * step + pair / 2 * 4 + lane % 4];
    }

    __device__ void score(const Tile& keys, int first_key) {
        float products[KEYS / 8][4] = {};
#pragma unroll(HOLDS_QUERIES ? HEAD_DIM / 16 : 4)
        for (int step = 0; step < HEAD_DIM / 16; ++step) {
            unsigned (&operand)[4] = held[HOLDS_QUERIES ? step : 0];
            if constexpr (!HOLDS_QUERIES) load_queries(operand, step);
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                unsigned pairs[4];
                load_matrices(pairs, &keys[first_key + key + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
                multiply_add(products[key / 8], operand, pairs[0], pairs[1]);
                multiply_add(products[key / 8 + 1], operand, pairs[2], pairs[3]);
            }
        }
#pragma unroll
        for (int at = 0; at < KEYS / 2; ++at) scores[at / 4][at % 4] = scaled(products[at / 4][at % 4]);
    }

    __device__ static float scaled(float product) {
        if constexpr (SOFTCAP > 0) return SOFTCAP * LOG2_E * tanhf(product * (SCALE / (SOFTCAP > 0 ? SOFTCAP : 1)));
        else return product * (SCALE * LOG2_E);
    }

    template <typename Sees>
    __device__ void hide(Sees is_seen) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 8) {
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                if (!is_seen(at / 2, key + lane % 4 * 2 + at % 2)) scores[key / 8][at] = HIDDEN;
            }
        }
    }

    // Turn the scores into weights, and rescale what was gathered so far to the new best score.
    __device__ void weigh() {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float new_best = best[half];
#pragma unroll
            for (auto& four : scores) new_best = fmaxf(new_best, fmaxf(four[2 * half], four[2 * half + 1]));
            new_best = fmaxf(new_best, from_lane_xor(new_best, 1));
            new_best = fmaxf(new_best, from_lane_xor(new_best, 2));
            const float shrink = power_of_two(best[half] - new_best);
            const float shift = new_best == HIDDEN ? 0.0f : new_best;
            best[half] = new_best;
            total[half] *= shrink;
#pragma unroll
            for (int at = 2 * half; at < 2 * half + 2; ++at) {
#pragma unroll
                for (auto& four : output) four[at] *= shrink;
#pragma unroll
                for (auto& four : scores) total[half] += four[at] = power_of_two(four[at] - shift);
            }
        }
    }

    __device__ void gather(const Tile& values, int first_key) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const float (&low)[4] = scores[key / 8], (&high)[4] = scores[key / 8 + 1];
            const unsigned weights[4] = {pack_halves(low[0], low[1]), pack_halves(low[2], low[3]),
                                         pack_halves(high[0], high[1]), pack_halves(high[2], high[3])};
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
                unsigned pairs[4];
                load_transposed_matrices(pairs, &values[first_key + key + lane % 16][chunk + lane / 16]);
                multiply_add(output[chunk], weights, pairs[0], pairs[1]);
                multiply_add(output[chunk + 1], weights, pairs[2], pairs[3]);
            }
        }
    }

    // A part is its best score and total weight, and its weighted mean of the values if that total is above zero.
    __device__ void store(const Head& head, int part) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float weight = warp_sum<4>(total[half]), share = 1 / weight;
            const int place = query(half) * head.parts + part;
            if (own + 8 * half >= end) continue;
            if (lane % 4 == 0) head.softmaxes[place] = float2{best[half], weight};
            if (weight == 0) continue;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                head.means[place * (HEAD_DIM / 2) + 4 * chunk + lane % 4] =
                    pack_halves(output[chunk][2 * half] * share, output[chunk][2 * half + 1] * share);
            }
        }
    }
};

// Attend from 16 queries a warp, beginning at `first_query`, to one split's tiles of the cache.
__device__ inline void attend_to_split(const Head& head, Tile& key_tile, Tile& value_tile, int first_query, int split, int splits) {
    const Extent extent = head.extent;
    const int count = head.rows * GROUP, last_row = (min(first_query + 16 * WARPS, count) - 1) / GROUP;
    // With few queries only one warp works. Which one changes with the split, to spread them over the tensor cores.
    first_query += (threadIdx.x / 32 + split) % WARPS * 16;
    const bool has_queries = first_query < count;  // a warp without any still helps to load

    const int oldest_tile = WINDOW ? max(extent.committed - WINDOW + 1, 0) / TILE_KEYS : 0, step = splits * TILE_KEYS;
    const int begin = (oldest_tile + (split + splits - oldest_tile % splits) % splits) * TILE_KEYS;
    const int end = NEAR ? extent.first_new + last_row + 1 - NEAR : extent.end;  // a row's ancestors lie before it
    const auto slots_from = [&](int first) { return [=](int key) { return first + key < end ? first + key : -1; }; };
    if (begin < end) start_loading(key_tile, head.keys, slots_from(begin));

    WarpAttention<TILE_KEYS> state(head, first_query, count);
    // The values arrive while the keys are in use, and the next keys while the values are.
    for (int slot = begin; slot < end; slot += step) {
        finish_copies();
        __syncthreads();
        start_loading(value_tile, head.values, slots_from(slot));
        if (has_queries) {
            state.score(key_tile, 0);
            // Most tiles are committed, not near and within every row's window, and need no mask.
            if (slot + TILE_KEYS + NEAR > extent.committed || (WINDOW && slot < extent.committed + REACH - WINDOW)) {
                state.hide([&](int half, int key) {
                    const int row = state.query(half) / GROUP;
                    return sees(head.layout, head.visible, extent, row, slot + key, WINDOW) &&
                           (!NEAR || distance_to(head.layout, extent, row, slot + key) >= NEAR);
                });
            }
            state.weigh();
        }
        finish_copies();
        __syncthreads();
        if (slot + step < end) start_loading(key_tile, head.keys, slots_from(slot + step));
        if (has_queries) state.gather(value_tile, 0);
    }
    if (has_queries) state.store(head, split);
}

#if NEAR > 0

// Attend to the rows' last NEAR positions. A *task* is up to 16 queries of one row, and a tile has room for several.
__device__ inline void attend_to_near(const Head& head, Tile& key_tile, Tile& value_tile, int block) {
    constexpr int TASKS = TILE_KEYS / NEAR, ROW_TASKS = (GROUP + 15) / 16;
    __shared__ int slots[TILE_KEYS];  // for each task, by rising position; -1 where the row sees nothing
    const Extent extent = head.extent;
    const auto row_of = [&](int task) { return (block * TASKS + task) / ROW_TASKS; };
    if (threadIdx.x < TILE_KEYS) slots[threadIdx.x] = -1;
    __syncthreads();
    for (int task = 0; task < TASKS && row_of(task) < head.rows; ++task) {
        for (int slot = max(extent.committed - NEAR, 0) + threadIdx.x; slot < extent.end; slot += THREADS) {
            const unsigned distance = distance_to(head.layout, extent, row_of(task), slot);
            if (distance < NEAR && sees(head.layout, head.visible, extent, row_of(task), slot, WINDOW)) {
                slots[(task + 1) * NEAR - 1 - distance] = slot;
            }
        }
    }
    __syncthreads();
    start_loading(key_tile, head.keys, [&](int key) { return slots[key]; });
    start_loading(value_tile, head.values, [&](int key) { return slots[key]; });
    finish_copies();
    __syncthreads();

    const int task = (threadIdx.x / 32 + block * TASKS) % WARPS, row = row_of(task);
    if (task >= TASKS || row >= head.rows) return;
    WarpAttention<NEAR> state(head, row * GROUP + (block * TASKS + task) % ROW_TASKS * 16, (row + 1) * GROUP);
    state.score(key_tile, task * NEAR);
    state.hide([&](int, int key) { return slots[task * NEAR + key] >= 0; });
    state.weigh();
    state.gather(value_tile, task * NEAR);
    state.store(head, head.parts - 1);
}

#endif

// The grid is (thread blocks of a head, KV_HEADS): one for each split and tile of queries, and then those of the near
// part. It is the same at every length, as a CUDA graph needs, since the lengths are read on the device.
// The splits count on two resident thread blocks at most. Without that bound, the compiler may spill to fit a third.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attend(
    const unsigned* __restrict__ queries, const uint4* __restrict__ keys, const uint4* __restrict__ values,
    const Layout* __restrict__ layout, const Visible* __restrict__ visible, float2* __restrict__ softmaxes,
    unsigned* __restrict__ means, int rows, int slots, int splits
) {
    __shared__ Tile key_tile, value_tile;
    const int count = rows * GROUP, parts = splits + (NEAR > 0), first = blockIdx.y * count;
    const long long plane = static_cast<long long>(blockIdx.y) * slots * CHUNKS;
    const Head head = {
        queries + first * (HEAD_DIM / 2), keys + plane, values + plane, layout, visible, softmaxes + first * parts,
        means + first * parts * (HEAD_DIM / 2), extent_of(layout, rows, slots), rows, parts,
    };
    const int block = blockIdx.x, query_tiles = (count + 16 * WARPS - 1) / (16 * WARPS);
#if NEAR > 0
    if (block >= query_tiles * splits) return attend_to_near(head, key_tile, value_tile, block - query_tiles * splits);
#endif
    attend_to_split(head, key_tile, value_tile, block % query_tiles * 16 * WARPS, block / query_tiles, splits);
}

// A thread writes four numbers of `attended`, [rows, HEADS, HEAD_DIM], in `bits`: as floats, or with 8 quantised.
// A row that sees nothing gets zeros.
extern "C" __global__ void __launch_bounds__(THREADS) merge(
    const float2* __restrict__ softmaxes, const uint2* __restrict__ means, unsigned* __restrict__ attended,
    int rows, int parts, int bits
) {
    constexpr int QUADS = HEAD_DIM / 4, ROW_QUADS = HEADS * QUADS;
    const int thread = blockIdx.x * THREADS + threadIdx.x, index = min(thread, rows * ROW_QUADS - 1);
    const int row = index / ROW_QUADS, head = index / QUADS % HEADS;
    const int first_part = ((head / GROUP * rows + row) * GROUP + head % GROUP) * parts;
    float best = HIDDEN, total = 0;
#pragma unroll 4
    for (int part = first_part; part < first_part + parts; ++part) best = fmaxf(best, softmaxes[part].x);
    float4 sum = {0, 0, 0, 0};
#pragma unroll 4
    for (int part = first_part; part < first_part + parts; ++part) {
        const float2 softmax = softmaxes[part];
        const uint2 mean = softmax.y == 0 ? uint2{0, 0} : means[part * QUADS + index % QUADS];
        const float2 low = unpack_halves(mean.x), high = unpack_halves(mean.y);
        const float weight = softmax.y * power_of_two(softmax.x - best);
        total += weight;
        sum = {fmaf(weight, low.x, sum.x), fmaf(weight, low.y, sum.y), fmaf(weight, high.x, sum.z), fmaf(weight, high.y, sum.w)};
    }
    const float scale = total == 0 ? 0.0f : 1 / total;
    sum = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
    if (bits == 8) quantize_four(sum, attended, row, 4 * (index % ROW_QUADS), rows, HEADS * HEAD_DIM / BLOCK, thread == index);
    if (bits == 32 && thread == index) reinterpret_cast<float4*>(attended)[index] = sum;
    if (bits == 16 && thread == index) reinterpret_cast<uint2*>(attended)[index] = uint2{pack_halves(sum.x, sum.y), pack_halves(sum.z, sum.w)};
}

#endif
