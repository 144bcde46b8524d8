// Tree attention over an fp16 cache. Included once for each processor family.
//
// A row's result must not depend on the slots that its ancestors lie in. So every floating-point sum runs through the
// slots in order, where a hidden one adds exactly zero, and the softmax's total, which is spread over lanes, is an integer.

constexpr float HIDDEN = -1e30f, FAINTEST = -20;  // a score this far below the best has no weight
constexpr int TILES_AHEAD = 3;

inline void rotate(const Attention& job, int row, int head, float factor, float* rotated) {
    const float* source = job.packed + (size_t(row) * (job.heads + 2 * job.kv_heads) + head) * job.head_dim;
    const float *cosines = job.rotation + size_t(row) * 2 * job.pairs, *sines = cosines + job.pairs;
    for (int at = 0; at < job.pairs; ++at) {
        rotated[at] = factor * (source[at] * cosines[at] - source[at + job.pairs] * sines[at]);
        rotated[at + job.pairs] = factor * (source[at + job.pairs] * cosines[at] + source[at] * sines[at]);
    }
    for (int at = 2 * job.pairs; at < job.head_dim; ++at) rotated[at] = factor * source[at];
}

// Converts to fp16, and returns whether all values fit. One that does not is stored as the largest fp16, by which the
// runtime recognises the failure. An infinity in the cache would spoil even the tokens that do not attend to it.
inline bool narrow(const float* values, int count, _Float16* halves) {
    int overflows = 0;
    for (int at = 0; at < count; ++at) {
        overflows += fabsf(values[at]) > 65504;
        halves[at] = _Float16(fabsf(values[at]) > 65504 ? 65504 : values[at]);
    }
    return !overflows;
}

bool store_head(const Attention& job, int head) {
    bool fits = true;
    float rotated[MOST_HEAD_DIM];
    _Float16 key[MOST_HEAD_DIM];
    for (int row = 0; row < job.rows; ++row) {
        const int slot = job.committed + job.pending + row;
        const float* value = job.packed + (size_t(row + 1) * (job.heads + 2 * job.kv_heads) - job.kv_heads + head) * job.head_dim;
        _Float16* keys = job.tile(0, head, slot / TILE) + slot % TILE;
        rotate(job, row, job.heads + head, 1, rotated);
        fits &= narrow(rotated, job.head_dim, key);
        for (int at = 0; at < job.head_dim; ++at) keys[at * TILE] = key[at];
        fits &= narrow(value, job.head_dim, job.tile(1, head, slot / TILE) + slot % TILE * job.width());
    }
    return fits;
}

// Rows of floats, `stride` apart.
struct Rows {
    float* first;
    size_t stride;

    float* operator[](int row) const { return first + row * stride; }
};

// sums [count, columns] = or += left [count, depth] x right [depth, columns]
template <bool ADDS, int ROWS = TALL_FLOATS>
inline void multiply_floats(Rows left, int count, const _Float16* right, int depth, int columns, Rows sums, Prefetcher& stream) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_floats<ADDS, ROWS - 1>(left, count, right, depth, columns, sums, stream);
    }
    for (int first = 0; first < columns; first += 2 * LANES) {
        Floats tile[ROWS][2];
        UNROLLED for (int at = 0; at < 2 * ROWS; ++at) tile[at / 2][at % 2] = ADDS ? load<Floats>(sums[at / 2] + first + at % 2 * LANES) : 0;
        for (int step = 0; step < depth; ++step) {
            const _Float16* halves = right + step * columns + first;
            if (first % TILE == 0) stream.advance();
            const Floats factors[2] = {load_halves(halves), load_halves(halves + LANES)};
            UNROLLED for (int at = 0; at < 2 * ROWS; ++at) {
                tile[at / 2][at % 2] = multiply_add(left[at / 2][step], factors[at % 2], tile[at / 2][at % 2]);
            }
        }
        UNROLLED for (int at = 0; at < 2 * ROWS; ++at) store(sums[at / 2] + first + at % 2 * LANES, tile[at / 2][at % 2]);
    }
}

template <bool ADDS>
void multiply_by_tile(Rows left, int count, const _Float16* right, int depth, int columns, Rows sums, const _Float16* later_tile) {
    const int sweeps = blocks_for(count, TALL_FLOATS), height = blocks_for(count, sweeps);
    Prefetcher stream(later_tile, 0, sweeps);
    for (int row = 0; row < count; row += height) {
        multiply_floats<ADDS>({left[row], left.stride}, least(height, count - row), right, depth, columns, {sums[row], sums.stride}, stream);
    }
}

// The first position that a row's window holds.
inline int window_start(const Attention& job, int row) { return job.window ? most(job.positions[job.pending + row] - job.window + 1, 0) : 0; }

inline void hide(const Attention& job, int row, int first, int last, float* scores) {
    const int start = window_start(job, row), open_slots = job.pending + job.rows;
    for (int slot = first; slot < least(start, job.committed); ++slot) scores[slot] = HIDDEN;
    for (int word = 0; word * 32 < open_slots; ++word) {
        const uint32_t bits = job.visible[size_t(row) * job.mask_words + word];
        for (int open = word * 32; open < least(word * 32 + 32, open_slots); ++open) {
            const bool sees = (bits >> open % 32 & 1) & (job.positions[open] >= start);
            scores[job.committed + open] = sees ? scores[job.committed + open] : HIDDEN;
        }
    }
    for (int slot = job.end(); slot < last; ++slot) scores[slot] = HIDDEN;
}

inline void cap(float* scores, int count, float softcap) {
    for (int at = 0; at < count; at += LANES) {
        const Floats doubled = bounded(load<Floats>(scores + at) * (2 / softcap), 80);
        store(scores + at, softcap - 2 * softcap / (1.0f + exponential(doubled)));
    }
}

// Turns scores into weights, of which the largest is 1, and returns their total.
inline float weigh(float* scores, int count) {
    Floats best = HIDDEN;
    for (int at = 0; at < count; at += LANES) best = larger(best, load<Floats>(scores + at));
    const float peak = largest(best);
    Vector<uint32_t, LANES> upper = 0, lower = 0;  // of the total in fixed point
    for (int at = 0; at < count; at += LANES) {
        const Floats score = load<Floats>(scores + at) - peak;
        const Floats weights = score < FAINTEST ? 0.0f : exponential(score);
        store(scores + at, weights);
        const auto fixed = __builtin_bit_cast(Vector<uint32_t, LANES>, __builtin_convertvector(larger(weights, 0.0f) * 0x1p28f, Ints));
        upper += fixed >> 14, lower += fixed & 0x3FFF;
    }
    uint64_t total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += (uint64_t{upper[lane]} << 14) + lower[lane];
    return float(total) * 0x1p-28f;
}

// A key head's queries go row by row, and within a row through the heads of its group.
void attend(const Attention& job, int head, int first_query, int count, float* scratch) {
    const int group = job.group(), width = job.width(), last_tile = blocks_for(job.end(), TILE);
    const Rows queries = {scratch, size_t(width)}, sums = {queries[count], size_t(width)};
    const Rows scores = {sums[count], size_t(last_tile) * TILE + TILE / 2};  // a power of two would crowd the cache's sets
    int first_tile = job.committed / TILE;
    for (int query = 0; query < count; ++query) {
        const int row = (first_query + query) / group;
        rotate(job, row, head * group + (first_query + query) % group, job.scale, queries[query]);
        first_tile = least(first_tile, window_start(job, row) / TILE);
    }
    // The tiles are one stream: the keys, the values, and then the keys of the head that this thread is likely to get next.
    const auto after = [&, tiles = last_tile - first_tile](int is_values, int tile) {
        const int step = is_values * tiles + tile - first_tile + TILES_AHEAD;
        return job.tile(step / tiles % 2, least(head + step / tiles / 2, job.kv_heads - 1), first_tile + step % tiles);
    };
    for (int tile = first_tile; tile < last_tile; ++tile) {
        const Rows own_scores = {scores.first + tile * TILE, scores.stride};
        multiply_by_tile<false>(queries, count, job.tile(0, head, tile), job.head_dim, TILE, own_scores, after(0, tile));
    }
    float totals[TASK_QUERIES];
    for (int query = 0; query < count; ++query) {
        if (job.softcap) cap(scores[query] + first_tile * TILE, (last_tile - first_tile) * TILE, job.softcap);
        hide(job, (first_query + query) / group, first_tile * TILE, last_tile * TILE, scores[query]);
        totals[query] = weigh(scores[query] + first_tile * TILE, (last_tile - first_tile) * TILE);
    }
    memset(sums.first, 0, sizeof(float) * count * width);
    for (int tile = first_tile; tile < last_tile; ++tile) {
        multiply_by_tile<true>({scores.first + tile * TILE, scores.stride}, count, job.tile(1, head, tile), TILE, width, sums, after(1, tile));
    }
    for (int query = 0; query < count; ++query) {
        const int row = (first_query + query) / group, own_head = head * group + (first_query + query) % group;
        float* attended = job.attended + (size_t(row) * job.heads + own_head) * job.head_dim;
        for (int at = 0; at < job.head_dim; ++at) attended[at] = sums[query][at] * (1 / totals[query]);
    }
}
