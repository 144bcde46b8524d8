// Tree attention over an fp16 KV cache. This file is compiled once for each ISA variant. A row is a token.
//
// A token's result must be the same to the bit whichever slots its ancestors occupy, since those depend on the shape of
// the tree. Floating-point addition depends on order, so there are two rules:
// - The weighted values are added slot by slot, in order. A masked slot adds exactly zero, so gaps change nothing.
// - The softmax's denominator is spread over SIMD lanes by slot, so it is summed in integers, where order is
//   irrelevant.

constexpr float MASKED = -1e30f, MIN_SCORE = -20;  // a score that is 20 below the largest gets a weight of zero
constexpr int TILES_AHEAD = 3;  // how far ahead the KV cache is prefetched

// Applies the rotary embedding to one head of `job.packed`, and multiplies it by `factor`.
inline void rotate(const Attention& job, int row, int head, float factor, float* rotated) {
    const float* source = job.packed + (size_t(row) * job.packed_heads() + head) * job.head_dim;
    const float *cosines = job.rotation + size_t(row) * 2 * job.pairs, *sines = cosines + job.pairs;
    for (int at = 0; at < job.pairs; ++at) {
        rotated[at] = factor * (source[at] * cosines[at] - source[at + job.pairs] * sines[at]);
        rotated[at + job.pairs] = factor * (source[at + job.pairs] * cosines[at] + source[at] * sines[at]);
    }
    for (int at = 2 * job.pairs; at < job.head_dim; ++at) rotated[at] = factor * source[at];
}

// Converts to fp16, and returns whether all values fit. One that does not is stored as the largest fp16, by which the
// runtime recognises the failure. An infinity in the cache would spoil even the tokens that do not attend to it.
inline bool narrow_to_fp16(const float* values, int count, _Float16* halves) {
    int overflows = 0;
    for (int at = 0; at < count; ++at) {
        overflows += fabsf(values[at]) > 65504;
        halves[at] = _Float16(fabsf(values[at]) > 65504 ? 65504 : values[at]);
    }
    return !overflows;
}

// Writes one KV head's new keys and values to the cache. Returns false if any of them overflows fp16.
bool store_head(const Attention& job, int head) {
    bool fits = true;
    float rotated[MAX_HEAD_DIM];
    _Float16 key[MAX_HEAD_DIM];
    // A key touches every cache line of its tile. Requesting them together is faster than waiting for each store.
    for (int at = 0; at < job.head_dim; ++at) __builtin_prefetch(job.tile(0, head, (job.committed + job.pending) / TILE) + at * TILE, 1);
    for (int row = 0; row < job.rows; ++row) {
        const int slot = job.committed + job.pending + row;
        const float* value = job.packed + (size_t(row + 1) * job.packed_heads() - job.kv_heads + head) * job.head_dim;
        _Float16* keys = job.tile(0, head, slot / TILE) + slot % TILE;
        rotate(job, row, job.heads + head, 1, rotated);
        fits &= narrow_to_fp16(rotated, job.head_dim, key);
        for (int at = 0; at < job.head_dim; ++at) keys[at * TILE] = key[at];
        fits &= narrow_to_fp16(value, job.head_dim, job.tile(1, head, slot / TILE) + slot % TILE * job.width());
    }
    return fits;
}

// A view of a float matrix whose rows are `stride` apart.
struct Rows {
    float* first;
    size_t stride;

    float* operator[](int row) const { return first + row * stride; }
};

// Computes left [count, depth] x right [depth, columns], and stores it in `sums` or adds it to them. `count` is at most
// ROWS. The template recurses until ROWS equals `count`, so that the loops unroll and the sums stay in registers.
template <bool ACCUMULATES, int ROWS = FLOAT_TILE_ROWS>
inline void multiply_floats(Rows left, int count, const _Float16* right, int depth, int columns, Rows sums, Prefetcher& prefetcher) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_floats<ACCUMULATES, ROWS - 1>(left, count, right, depth, columns, sums, prefetcher);
    }
    for (int first = 0; first < columns; first += 2 * LANES) {
        Floats tile[ROWS][2];
        UNROLLED for (int at = 0; at < 2 * ROWS; ++at) tile[at / 2][at % 2] = ACCUMULATES ? load<Floats>(sums[at / 2] + first + at % 2 * LANES) : 0;
        for (int step = 0; step < depth; ++step) {
            const _Float16* halves = right + step * columns + first;
            if (first % TILE == 0) prefetcher.advance();
            const Floats factors[2] = {load_halves(halves), load_halves(halves + LANES)};
            UNROLLED for (int at = 0; at < 2 * ROWS; ++at) {
                tile[at / 2][at % 2] = multiply_add(left[at / 2][step], factors[at % 2], tile[at / 2][at % 2]);
            }
        }
        UNROLLED for (int at = 0; at < 2 * ROWS; ++at) store(sums[at / 2] + first + at % 2 * LANES, tile[at / 2][at % 2]);
    }
}

// Multiplies any number of rows by one tile of the cache, a few rows at a time, while prefetching `later_tile`.
template <bool ACCUMULATES>
void multiply_by_tile(Rows left, int count, const _Float16* right, int depth, int columns, Rows sums, const _Float16* later_tile) {
    const int sweeps = blocks_for(count, FLOAT_TILE_ROWS), height = blocks_for(count, sweeps);
    Prefetcher prefetcher(later_tile, 0, sweeps);
    for (int row = 0; row < count; row += height) {
        multiply_floats<ACCUMULATES>({left[row], left.stride}, min_of(height, count - row), right, depth, columns, {sums[row], sums.stride}, prefetcher);
    }
}

// Returns the first position that a token attends to.
inline int window_start(const Attention& job, int row) {
    const int position = job.window_from_root ? job.committed : job.positions[job.pending + row];
    return max_of(job.window ? position - job.window + 1 : 0, job.skips_first && position);
}

// Returns a bit for each slot of a tile, which is set if the token attends to it: the slot is in use, within the
// token's window, and not excluded by the attention mask.
inline uint32_t visible_slots(const Attention& job, int row, int tile) {
    const auto below = [&](int slot) { return uint32_t((uint64_t{1} << min_of(max_of(slot - tile * TILE, 0), TILE)) - 1); };
    const int start = window_start(job, row), first = tile * TILE - job.committed;  // `first` indexes the mask
    const uint32_t* mask = job.mask + size_t(row) * job.mask_words;
    uint32_t uncommitted = first <= -TILE ? 0 : first < 0 ? mask[0] << -first : mask[first / 32] >> first % 32;
    if (first > 0 && first % 32 && first / 32 + 1 < job.mask_words) uncommitted |= mask[first / 32 + 1] << (32 - first % 32);
    uncommitted &= below(job.causal && !job.committed_only ? job.committed + job.pending + row + 1 : job.end());
    for (int bit = 0; start && bit < TILE; ++bit) {
        if (uncommitted >> bit & 1 && job.positions[first + bit] < start) uncommitted ^= 1u << bit;
    }
    return (below(job.committed) & ~below(start)) | uncommitted;
}

// Soft-caps and masks one query's scores for a tile, and raises `peaks` to them.
inline void finish_scores(float* scores, float softcap, uint32_t visible, float* peaks) {
    const Ints lanes = 1 << lane_numbers();
    Floats best = load<Floats>(peaks);
    UNROLLED for (int at = 0; at < TILE; at += LANES) {
        Floats some = load<Floats>(scores + at);
        if (softcap) store(scores + at, some = soft_cap(some, softcap));
        if (~visible) store(scores + at, some = (lanes & int(visible >> at)) != 0 ? some : MASKED);
        best = larger(best, some);
    }
    store(peaks, best);
}

// The softmax's denominator for one query, in fixed point. Each lane has the sums of the high and the low 14 bits.
struct Denominator {
    Vector<uint32_t, LANES> upper, lower;

    void add(Floats weights) {
        const auto fixed = __builtin_bit_cast(Vector<uint32_t, LANES>, __builtin_convertvector(larger(weights, 0.0f) * 0x1p28f, Ints));
        upper += fixed >> 14, lower += fixed & 0x3FFF;
    }

    float total() const {
        uint64_t total = 0;
        for (int lane = 0; lane < LANES; ++lane) total += (uint64_t{upper[lane]} << 14) + lower[lane];
        return float(total) * 0x1p-28f;
    }
};

// Turns one query's scores for a tile into unnormalized softmax weights, of which the largest over all tiles is 1.
inline void exponentiate_scores(const float* scores, float peak, float* weights, Denominator& denominator) {
    UNROLLED for (int at = 0; at < TILE; at += LANES) {
        const Floats score = load<Floats>(scores + at) - peak, some = score < MIN_SCORE ? 0.0f : exponential(score);
        store(weights + at, some), denominator.add(some);
    }
}

// Computes attention for `count` queries of one KV head. A query is one head of one token. A KV head's queries are
// numbered token by token, and within a token by query head.
//
// The scores of a long text do not fit the CPU's cache. So they are stored tile by tile, written once and read once, in
// order: the first sweep also finds their maximum, and the second exponentiates them just before they are used.
void attend(const Attention& job, int head, int first_query, int count, float* scratch) {
    const int group = job.group(), width = job.width(), last_tile = blocks_for(job.end(), TILE);
    const Rows queries = {scratch, size_t(width)}, sums = {queries[count], size_t(width)}, weights = {sums[count], TILE};
    const auto scores_of = [&](size_t tile) { return Rows{weights[count] + tile * count * TILE, TILE}; };
    int first_tile = job.committed / TILE, latest_start = 0;
    float peaks[TASK_QUERIES][LANES];
    const auto head_of = [&](int query) { return head * group + (first_query + query) % group; };
    for (int query = 0; query < count; ++query) {
        const int row = (first_query + query) / group;
        rotate(job, row, head_of(query), job.scale, queries[query]);
        first_tile = min_of(first_tile, window_start(job, row) / TILE), latest_start = max_of(latest_start, window_start(job, row));
        store(peaks[query], Floats(job.sinks ? job.sinks[head_of(query)] : MASKED));
    }
    // Prefetching treats the tiles as one sequence: this head's keys, its values, and then the keys of the next head,
    // which this thread is likely to get next.
    const auto tile_to_prefetch = [&, tiles = last_tile - first_tile](int is_values, int tile) {
        const int step = is_values * tiles + tile - first_tile + TILES_AHEAD;
        return job.tile(step / tiles % 2, min_of(head + step / tiles / 2, job.kv_heads - 1), first_tile + step % tiles);
    };
    for (int tile = first_tile; tile < last_tile; ++tile) {
        const Rows scores = scores_of(tile);
        const bool is_all_visible = tile * TILE >= latest_start && (tile + 1) * TILE <= job.committed;
        multiply_by_tile<false>(queries, count, job.tile(0, head, tile), job.head_dim, TILE, scores, tile_to_prefetch(0, tile));
        for (int query = 0; query < count; ++query) {
            finish_scores(scores[query], job.softcap, is_all_visible ? ~0u : visible_slots(job, (first_query + query) / group, tile), peaks[query]);
        }
    }
    Denominator denominators[TASK_QUERIES];
    for (int query = 0; query < count; ++query) peaks[query][0] = largest(load<Floats>(peaks[query])), denominators[query] = {};
    clear(sums.first, count * width);
    for (int tile = first_tile; tile < last_tile; ++tile) {
        for (int query = 0; query < count; ++query) exponentiate_scores(scores_of(tile)[query], peaks[query][0], weights[query], denominators[query]);
        multiply_by_tile<true>(weights, count, job.tile(1, head, tile), TILE, width, sums, tile_to_prefetch(1, tile));
    }
    for (int query = 0; query < count; ++query) {
        float* attended = job.attended + (size_t((first_query + query) / group) * job.heads + head_of(query)) * job.head_dim;
        const float peak = peaks[query][0], sink = job.sinks ? expf(job.sinks[head_of(query)] - peak) : 0;
        const float factor = peak == MASKED ? 0 : 1 / (denominators[query].total() + sink);
        for (int at = 0; at < job.head_dim; ++at) attended[at] = sums[query][at] * factor;
    }
}
