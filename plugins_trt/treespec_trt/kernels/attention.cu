// Flash attention for a tree of tokens, in three launches. A row is a token.
// 1. `rotate_and_store` applies the rotary embedding, and writes the new keys and values to the KV cache.
// 2. `attend` computes a partial result for each query over each *part* of the cache, as in flash decoding.
// 3. `merge` combines each query's partial results.
//
// A *query* is one head of one token. The queries that share a KV head are stored together, as [rows, GROUP], so that
// one read of that head's keys and values serves them all. The cache is fp16, and is moved in *chunks* of eight
// numbers.
//
// A token gets the same bits whether it is in a tree, in a prompt or alone. The difficulty is that in a tree its
// ancestors lie in other slots than they would in plain decoding, and floating-point sums depend on their order. So the
// order is made to depend on the keys' positions only:
// - The token's last RECENT positions, whose slots depend on the tree, are gathered in order of position, and form a
//   part of their own.
// - Older keys are read in place. In a tree of depth RECENT or less, the slot of each such key equals its position.
//   Tile t of the cache always belongs to the part, or *split*, t % splits, and a masked key adds exactly zero.
//
// In a deeper tree the results are still right, up to rounding. If tokens also attend to later tokens, RECENT is 0 and
// the splits cover all the keys.
//
// In a shared pass, a thread block works for one sequence, and does just what it would do if that sequence were alone.
// `spans` and `layout` then have SEQUENCES entries. Other passes are compiled with SEQUENCES of 1, and take only the
// cache's offset from `spans`, which may be null.
//
// With a RING, slot i is stored at i % RING. Only the addresses change, so the bits are those of a whole cache.
//
// attention.py defines HEADS, KV_HEADS, HEAD_DIM, SCALE, SOFTCAP, WINDOW, ROTARY_PAIRS, FREQUENCIES, AMPLITUDE, RECENT,
// SKIPS_FIRST, HIDES_LATER, WINDOW_FROM_ROOT, COMMITTED_ONLY, VALUE_NORM, PACKED_HEADS, RING, SEQUENCES, TILE_KEYS,
// SLICES and THREADS. A SOFTCAP, WINDOW or RING of 0 turns that feature off.

#include "quantized.cuh"
#include "layout.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int CHUNKS = HEAD_DIM / 8;
constexpr int WARPS = THREADS / 32;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float MASKED = -1e30f;  // finite, so that a part whose keys are all masked gives no NaN

__device__ const float frequencies[ROTARY_PAIRS + 1] = {FREQUENCIES};

__device__ inline Span span_of(const Span* spans, int sequence, int rows) {
    if constexpr (SEQUENCES > 1) return spans[sequence];
    else return {spans ? spans->cache_offset : 0, 0, rows};
}

// A cache with all of a ring's slots can take any number of tokens. One with fewer never wraps around.
__device__ inline Extent extent_in_cache(const Layout* layout, int rows, int slots) {
    return extent_of(layout, rows, RING && slots == RING ? 1 << 30 : slots);
}

// Rotates the queries and keys in `packed`, and writes the queries to `queries` and the keys and values to the cache.
// Queries and keys first get an RMS norm, if its weights are given. With VALUE_NORM, values get one without weights.
//
// `packed` is [rows, PACKED_HEADS, HEAD_DIM] in fp16 or fp32: the queries, and then any keys and values. Each cache is
// [KV_HEADS, slots, HEAD_DIM]. A warp handles one head of one row, so the grid is (rows, PACKED_HEADS / WARPS).
extern "C" __global__ void __launch_bounds__(THREADS) rotate_and_store(
    const void* __restrict__ packed, const float* __restrict__ query_weights, const float* __restrict__ key_weights,
    const Layout* __restrict__ layout, unsigned* __restrict__ queries, unsigned* __restrict__ keys,
    unsigned* __restrict__ values, const Span* __restrict__ spans, int rows, int slots, int is_fp16, float epsilon
) {
    constexpr int PAIRS = HEAD_DIM / 2;
    __shared__ float2 rotations[ROTARY_PAIRS + 1];  // cosines and sines
    __shared__ float numbers[WARPS][HEAD_DIM];
    const int row = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int sequence = 0;
#pragma unroll
    for (int later = 1; later < SEQUENCES; ++later) sequence += row >= spans[later].first_row;
    const Span span = span_of(spans, sequence, rows);
    if (row < span.first_row) return;
    layout += sequence;
    const Extent extent = extent_in_cache(layout, span.rows, slots);
    const int slot = extent.first_new + row - span.first_row;
    const int head = min(static_cast<int>(blockIdx.y) * WARPS + warp, PACKED_HEADS - 1);
    const bool is_value = head >= HEADS + KV_HEADS;

    float (&own)[HEAD_DIM] = numbers[warp];
    float squares = 0;
    for (int at = lane; at < HEAD_DIM; at += 32) {
        const int index = (row * PACKED_HEADS + head) * HEAD_DIM + at;
        own[at] = is_fp16 ? from_half(static_cast<const Half*>(packed)[index]) : static_cast<const float*>(packed)[index];
        squares += own[at] * own[at];
    }
    if (const float* weights = is_value ? nullptr : head < HEADS ? query_weights : key_weights; weights || (VALUE_NORM && is_value)) {
        const float factor = 1 / sqrtf(warp_sum(squares) / HEAD_DIM + epsilon);
        for (int at = lane; at < HEAD_DIM; at += 32) own[at] *= weights ? factor * weights[at] : factor;
    }
    for (int pair = threadIdx.x; pair < ROTARY_PAIRS; pair += THREADS) {
        float sine, cosine;
        sincosf(position_of(layout, extent, slot) * frequencies[pair], &sine, &cosine);
        rotations[pair] = float2{cosine * AMPLITUDE, sine * AMPLITUDE};
    }
    __syncthreads();
    if (blockIdx.y * WARPS + warp >= PACKED_HEADS) return;

    const auto rotated = [&](int at) {  // element i of a head is rotated together with element i + ROTARY_PAIRS
        if (is_value || at >= 2 * ROTARY_PAIRS) return own[at];
        if (at < ROTARY_PAIRS) return own[at] * rotations[at].x - own[at + ROTARY_PAIRS] * rotations[at].y;
        return own[at] * rotations[at - ROTARY_PAIRS].x + own[at - ROTARY_PAIRS] * rotations[at - ROTARY_PAIRS].y;
    };
    unsigned* destination = (is_value ? values : keys) + 4 * span.cache_offset +
                            (static_cast<long long>((head - HEADS) % KV_HEADS) * slots + stored_at(slot, RING)) * PAIRS;
    if constexpr (GROUP > 0) {
        if (head < HEADS) destination = queries + ((head / GROUP * rows + row) * GROUP + head % GROUP) * PAIRS;
    }
    for (int pair = lane; pair < PAIRS; pair += 32) destination[pair] = pack_halves(rotated(2 * pair), rotated(2 * pair + 1));
}

#if HEADS > 0

// A warp has no registers for the results of the widest heads. So SLICES neighbouring warps take the same 16 queries.
// Each of them computes all the scores, and its own SLICE_CHUNKS of the results.
constexpr int QUERY_WARPS = WARPS / SLICES, TILE_QUERIES = 16 * QUERY_WARPS, SLICE_CHUNKS = CHUNKS / SLICES;

// The keys or values of TILE_KEYS slots, in shared memory. The padding chunk in each row avoids bank conflicts.
using Tile = uint4[TILE_KEYS][CHUNKS + 1];

// Starts loading slot `slot_of(key)` into each row of the tile, or zeros if that slot is negative. Unused slots and
// those before the window must not be read: they may hold a NaN, which would survive even a weight of zero.
template <typename SlotOf>
__device__ inline void start_loading(Tile& tile, const uint4* head, SlotOf slot_of) {
    constexpr int STEPS = TILE_KEYS * CHUNKS / THREADS;
// The widest heads have too few registers to unroll fully.
#pragma unroll(HEAD_DIM > 128 ? 4 : STEPS)
    for (int step = 0; step < STEPS; ++step) {
        const int index = step * THREADS + threadIdx.x, key = index / CHUNKS, chunk = index % CHUNKS, slot = slot_of(key);
        start_copy(&tile[key][chunk], head + stored_at(max(slot, 0), RING) * CHUNKS + chunk, slot >= 0);
    }
}

// The tensors of one KV head of one sequence. `softmaxes`, [queries, parts], and `means`, [queries, parts, HEAD_DIM],
// receive the partial results.
struct Head {
    const unsigned* queries;
    const uint4 *keys, *values;
    const Layout* layout;
    const MaskRow* mask_bits;
    float2* softmaxes;
    unsigned* means;
    Extent extent;
    int rows, parts;

    __device__ bool is_attended(int row, int slot) const {
        if (COMMITTED_ONLY && slot >= extent.committed) return false;
        if (!attends_to(layout, mask_bits, extent, row, slot, WINDOW, WINDOW_FROM_ROOT)) return false;
        if (HIDES_LATER && distance_to(layout, extent, row, slot) < 0) return false;
        return !SKIPS_FIRST || position_of(layout, extent, slot) > 0 || distance_to(layout, extent, row, slot) == 0;
    }
};

// One warp's online softmax for 16 queries, over tiles of KEYS keys. For each tile, call `score`, `apply_mask` if it is
// needed, `update_softmax` and `add_values`. As the tensor cores require, lane 4g + t works on the queries g and g + 8,
// which the index `half` tells apart.
template <int KEYS>
struct WarpAttention {
    // Queries stay in registers if they fit. Wider ones would spill, so they are read again from L1 for each tile.
    static constexpr bool HOLDS_QUERIES = HEAD_DIM <= 128;
    const unsigned* queries[2];
    unsigned held[HOLDS_QUERIES ? HEAD_DIM / 16 : 1][4];
    float scores[KEYS / 8][4];  // multiplied by log2(e), so that the softmax can use powers of two
    float output[SLICE_CHUNKS][4] = {};
    float best[2] = {MASKED, MASKED};  // the largest score so far
    float total[2] = {};  // this lane's share of the softmax's denominator
    const int lane = threadIdx.x % 32, first_chunk = threadIdx.x / 32 % SLICES * SLICE_CHUNKS, own, end;

    // Takes the queries from `first` on, but none from `end` on. Lanes past the end repeat the last query, and store
    // nothing.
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

    // Computes the scores of the queries against the tile's keys from `first_key` on.
    __device__ void score(const Tile& keys, int first_key) {
        float dots[KEYS / 8][4] = {};
#pragma unroll(HOLDS_QUERIES ? HEAD_DIM / 16 : 4)
        for (int step = 0; step < HEAD_DIM / 16; ++step) {
            unsigned (&operand)[4] = held[HOLDS_QUERIES ? step : 0];
            if constexpr (!HOLDS_QUERIES) load_queries(operand, step);
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                unsigned pairs[4];
                load_matrices(pairs, &keys[first_key + key + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
                multiply_add(dots[key / 8], operand, pairs[0], pairs[1]);
                multiply_add(dots[key / 8 + 1], operand, pairs[2], pairs[3]);
            }
        }
#pragma unroll
        for (int at = 0; at < KEYS / 2; ++at) scores[at / 4][at % 4] = scaled(dots[at / 4][at % 4]);
    }

    __device__ static float scaled(float dot) {
        if constexpr (SOFTCAP > 0) return SOFTCAP * LOG2_E * tanhf(dot * (SCALE / (SOFTCAP > 0 ? SOFTCAP : 1)));
        else return dot * (SCALE * LOG2_E);
    }

    // Masks each score for which `is_attended(half, key)` is false.
    template <typename Predicate>
    __device__ void apply_mask(Predicate is_attended) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 8) {
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                if (!is_attended(at / 2, key + lane % 4 * 2 + at % 2)) scores[key / 8][at] = MASKED;
            }
        }
    }

    // Turns the scores into weights, and rescales the running sums to the new largest score.
    __device__ void update_softmax() {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float new_best = best[half];
#pragma unroll
            for (auto& four : scores) new_best = fmaxf(new_best, fmaxf(four[2 * half], four[2 * half + 1]));
            new_best = fmaxf(new_best, from_lane_xor(new_best, 1));
            new_best = fmaxf(new_best, from_lane_xor(new_best, 2));
            const float rescale = power_of_two(best[half] - new_best);
            const float shift = new_best == MASKED ? 0.0f : new_best;
            best[half] = new_best;
            total[half] *= rescale;
#pragma unroll
            for (int at = 2 * half; at < 2 * half + 2; ++at) {
#pragma unroll
                for (auto& four : output) four[at] *= rescale;
#pragma unroll
                for (auto& four : scores) total[half] += four[at] = power_of_two(four[at] - shift);
            }
        }
    }

    // Adds the weighted values to the output.
    __device__ void add_values(const Tile& values, int first_key) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const float (&low)[4] = scores[key / 8], (&high)[4] = scores[key / 8 + 1];
            const unsigned weights[4] = {pack_halves(low[0], low[1]), pack_halves(low[2], low[3]),
                                         pack_halves(high[0], high[1]), pack_halves(high[2], high[3])};
#pragma unroll
            for (int chunk = 0; chunk < SLICE_CHUNKS; chunk += 2) {
                unsigned pairs[4];
                load_transposed_matrices(pairs, &values[first_key + key + lane % 16][first_chunk + chunk + lane / 16]);
                multiply_add(output[chunk], weights, pairs[0], pairs[1]);
                multiply_add(output[chunk + 1], weights, pairs[2], pairs[3]);
            }
        }
    }

    // Writes the partial result: the largest score, the total weight and, unless that is zero, the weighted mean of the
    // values.
    __device__ void store(const Head& head, int part) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float weight = warp_sum<4>(total[half]), inverse_weight = 1 / weight;
            const int place = query(half) * head.parts + part;
            if (own + 8 * half >= end) continue;
            if (lane % 4 == 0 && first_chunk == 0) head.softmaxes[place] = float2{best[half], weight};
            if (weight == 0) continue;
#pragma unroll
            for (int chunk = 0; chunk < SLICE_CHUNKS; ++chunk) {
                head.means[place * (HEAD_DIM / 2) + 4 * (first_chunk + chunk) + lane % 4] =
                    pack_halves(output[chunk][2 * half] * inverse_weight, output[chunk][2 * half + 1] * inverse_weight);
            }
        }
    }
};

// Computes the partial results of one split, for TILE_QUERIES queries, beginning at `first_query`.
__device__ inline void attend_to_split(const Head& head, Tile& key_tile, Tile& value_tile, int first_query, int split, int splits) {
    const Extent extent = head.extent;
    const int count = head.rows * GROUP, last_row = (min(first_query + TILE_QUERIES, count) - 1) / GROUP;
    // With few queries only one warp has work. Which warp that is rotates with the split, to use all the tensor cores.
    first_query += (threadIdx.x / 32 / SLICES + split) % QUERY_WARPS * 16;
    const bool has_queries = first_query < count;  // a warp without queries still helps to load the tiles

    const int oldest = WINDOW ? max(extent.committed - WINDOW + 1, 0) : 0, oldest_tile = oldest / TILE_KEYS, step = splits * TILE_KEYS;
    const int begin = (oldest_tile + (split + splits - oldest_tile % splits) % splits) * TILE_KEYS;
    // A token's ancestors are in earlier slots, so the loop can end before the last token's recent ones.
    const int end = RECENT ? extent.first_new + last_row + 1 - RECENT : COMMITTED_ONLY ? extent.committed : extent.end;
    const auto slots_from = [&](int first) {
        return [=](int key) { return (!WINDOW || first + key >= oldest) && first + key < end ? first + key : -1; };
    };
    if (begin < end) start_loading(key_tile, head.keys, slots_from(begin));

    WarpAttention<TILE_KEYS> state(head, first_query, count);
    // Loads overlap the arithmetic: the values arrive while the keys are in use, and the next keys while the values
    // are.
    for (int slot = begin; slot < end; slot += step) {
        finish_copies();
        __syncthreads();
        start_loading(value_tile, head.values, slots_from(slot));
        if (has_queries) {
            state.score(key_tile, 0);
            // Most tiles need no mask, because their keys are committed, not recent, and within every token's window.
            if (slot + TILE_KEYS + RECENT > extent.committed || (WINDOW && slot < extent.committed + MAX_BATCH_TOKENS - WINDOW) ||
                (SKIPS_FIRST && slot == 0)) {
                state.apply_mask([&](int half, int key) {
                    const int row = state.query(half) / GROUP;
                    return head.is_attended(row, slot + key) && (!RECENT || distance_to(head.layout, extent, row, slot + key) >= RECENT);
                });
            }
            state.update_softmax();
        }
        finish_copies();
        __syncthreads();
        if (slot + step < end) start_loading(key_tile, head.keys, slots_from(slot + step));
        if (has_queries) state.add_values(value_tile, 0);
    }
    if (has_queries) state.store(head, split);
}

// In the part for the recent positions, a *task* is up to 16 queries of one token. A thread block has TASKS of them.
constexpr int TASKS = RECENT && TILE_KEYS > RECENT ? TILE_KEYS / (RECENT ? RECENT : 1) : 1, ROW_TASKS = (GROUP + 15) / 16;

#if RECENT > 0

// Computes the partial results over each token's last RECENT positions. A tile holds the gathered keys of all the
// thread block's tasks, each of which gets SLICES warps. With the widest heads, a single task takes two tiles.
__device__ inline void attend_to_recent(const Head& head, Tile& key_tile, Tile& value_tile, int block) {
    constexpr int KEYS = TILE_KEYS / TASKS;  // of one task in one tile
    // `slots` lists each task's slots in order of position, or -1 where there is no key to attend to.
    __shared__ int slots[TASKS * RECENT];
    const Extent extent = head.extent;
    const auto row_of = [&](int task) { return (block * TASKS + task) / ROW_TASKS; };
    if (threadIdx.x < TASKS * RECENT) slots[threadIdx.x] = -1;
    __syncthreads();
    for (int task = 0; task < TASKS && row_of(task) < head.rows; ++task) {
        for (int slot = max(extent.committed - RECENT, 0) + threadIdx.x; slot < extent.end; slot += THREADS) {
            const unsigned distance = distance_to(head.layout, extent, row_of(task), slot);
            if (distance < RECENT && head.is_attended(row_of(task), slot)) {
                slots[(task + 1) * RECENT - 1 - distance] = slot;
            }
        }
    }

    const int task = (threadIdx.x / 32 / SLICES + block * TASKS) % QUERY_WARPS, row = min(row_of(task), head.rows - 1);
    const bool has_queries = task < TASKS && row_of(task) < head.rows;
    WarpAttention<KEYS> state(head, row * GROUP + (block * TASKS + task) % ROW_TASKS * 16, (row + 1) * GROUP);
#pragma unroll 1
    for (int first = 0; first < RECENT; first += KEYS) {
        __syncthreads();
        start_loading(key_tile, head.keys, [&](int key) { return slots[first + key]; });
        start_loading(value_tile, head.values, [&](int key) { return slots[first + key]; });
        finish_copies();
        __syncthreads();
        if (!has_queries) continue;
        state.score(key_tile, task * KEYS);
        state.apply_mask([&](int, int key) { return slots[first + task * KEYS + key] >= 0; });
        state.update_softmax();
        state.add_values(value_tile, task * KEYS);
    }
    if (has_queries) state.store(head, head.parts - 1);
}

#endif

__device__ inline int query_tiles_for(int rows) { return (rows * GROUP + TILE_QUERIES - 1) / TILE_QUERIES; }

// Returns how many thread blocks one KV head needs for a sequence's rows: one for each pair of a split and a tile of
// queries, followed by those for the recent positions.
__device__ inline int thread_blocks_for(int rows, int splits) {
    return query_tiles_for(rows) * splits + (RECENT ? (rows * ROW_TASKS + TASKS - 1) / TASKS : 0);
}

// The grid is (thread blocks for one KV head, KV_HEADS). The sequences take their thread blocks in order, and any that
// are left over do nothing. The spans and the caches' lengths are read on the GPU, so the grid does not depend on them,
// and one CUDA graph serves them all.
//
// The number of splits assumes at most two thread blocks on a multiprocessor. Without that launch bound, the compiler
// may spill registers to fit a third.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attend(
    const unsigned* __restrict__ queries, const uint4* __restrict__ keys, const uint4* __restrict__ values,
    const Layout* __restrict__ layout, const MaskRow* __restrict__ mask_bits, float2* __restrict__ softmaxes,
    unsigned* __restrict__ means, const Span* __restrict__ spans, int rows, int slots, int splits
) {
    __shared__ Tile key_tile, value_tile;
    int block = blockIdx.x, sequence = 0;
    if constexpr (SEQUENCES > 1) {
        for (int taken; block >= (taken = thread_blocks_for(spans[sequence].rows, splits)); block -= taken) {
            if (++sequence == SEQUENCES) return;
        }
    }
    const Span span = span_of(spans, sequence, rows);
    const int parts = splits + (RECENT > 0), first = (blockIdx.y * rows + span.first_row) * GROUP;
    const long long plane = span.cache_offset + static_cast<long long>(blockIdx.y) * slots * CHUNKS;
    const Head head = {
        queries + first * (HEAD_DIM / 2), keys + plane, values + plane, layout + sequence, mask_bits + span.first_row,
        softmaxes + first * parts, means + first * parts * (HEAD_DIM / 2), extent_in_cache(layout + sequence, span.rows, slots),
        span.rows, parts,
    };
    const int query_tiles = query_tiles_for(span.rows);
#if RECENT > 0
    if (block >= query_tiles * splits) return attend_to_recent(head, key_tile, value_tile, block - query_tiles * splits);
#endif
    attend_to_split(head, key_tile, value_tile, block % query_tiles * TILE_QUERIES, block / query_tiles, splits);
}

// Combines the partial results into `attended`, [rows, HEADS, HEAD_DIM], four numbers in each thread. `bits` is 32 or
// 16 for floats, or 8 for quantized activations. A token whose keys are all masked gets zeros, and so does a shared
// pass's padding. `sinks`, unless it is null, gives each head one more score, which has no value.
extern "C" __global__ void __launch_bounds__(THREADS) merge(
    const float2* __restrict__ softmaxes, const uint2* __restrict__ means, const float* __restrict__ sinks,
    unsigned* __restrict__ attended, const Span* __restrict__ spans, int rows, int parts, int bits
) {
    constexpr int QUADS = HEAD_DIM / 4, ROW_QUADS = HEADS * QUADS;
    const int thread = blockIdx.x * THREADS + threadIdx.x, index = min(thread, rows * ROW_QUADS - 1);
    const int row = index / ROW_QUADS, head = index / QUADS % HEADS;
    const int first_part = ((head / GROUP * rows + row) * GROUP + head % GROUP) * parts;
    if (SEQUENCES > 1 && row < spans->first_row) parts = 0;
    const float sink = sinks ? sinks[head] * LOG2_E : MASKED;
    float best = fmaxf(sink, MASKED);
#pragma unroll 4
    for (int part = first_part; part < first_part + parts; ++part) best = fmaxf(best, softmaxes[part].x);
    float total = sinks ? power_of_two(sink - best) : 0;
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
