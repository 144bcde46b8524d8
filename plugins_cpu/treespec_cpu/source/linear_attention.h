// Gated DeltaNet over a tree. This file is compiled once for each ISA variant. A row is a token.
//
// With the state S [key_dim, value_dim] of a token's parent, one value head computes
//
//     u = beta * (v - decay * k @ S)        o = decay * q @ S + dot(q, k) * u        S' = decay * S + outer(k, u)
//
// where o equals q @ S'. So a leaf never needs S'. `update_state` is the only code that makes one, in a walk and in a
// replay alike, and no sum runs across lanes. A token therefore has the same bits in a prompt, alone and in any tree.

constexpr int STATE_VECTORS = 4;  // of columns that go through a walk together. Their eight sums fit in registers
static_assert(STATE_VECTORS * LANES <= MAX_STATE_COLUMNS);

// Returns exp(log_decay). A decay too small to matter is zero, so that it does not fill the state with slow denormals.
inline float decay_of(float log_decay) { return log_decay < -30 ? 0 : exponential(Floats(log_decay))[0]; }

inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Writes decay * from + outer(key, delta) for a block of the state. It may work in place.
inline void update_state(Rows from, Rows to, int rows, int columns, float decay, const float* key, const float* delta) {
    for (int row = 0; row < rows; ++row) {
        const Floats factor = key[row];
        _Pragma("unroll 4") for (int at = 0; at < columns; at += LANES) {
            store(to[row] + at, multiply_add(factor, load<Floats>(delta + at), decay * load<Floats>(from[row] + at)));
        }
    }
}

// One token's inputs and outputs for a few columns of one value head.
struct DeltaRule {
    const float *query, *key;
    float decay, beta, query_key;
    float *delta, *output;  // `delta` holds the value at first
};

// Computes u and o for `columns` columns of the state, which is at most VECTORS * LANES.
template <int VECTORS = STATE_VECTORS>
inline void apply_delta_rule(Rows state, int key_dim, int columns, const DeltaRule& token) {
    if constexpr (VECTORS > 1) {
        if (columns < VECTORS * LANES) return apply_delta_rule<VECTORS - 1>(state, key_dim, columns, token);
    }
    Floats by_key[VECTORS] = {}, by_query[VECTORS] = {};
    for (int row = 0; row < key_dim; ++row) {
        UNROLLED for (int at = 0; at < VECTORS; ++at) {
            const Floats some = load<Floats>(state[row] + at * LANES);
            by_key[at] = multiply_add(token.key[row], some, by_key[at]);
            by_query[at] = multiply_add(token.query[row], some, by_query[at]);
        }
    }
    UNROLLED for (int at = 0; at < VECTORS; ++at) {
        const Floats delta = token.beta * (load<Floats>(token.delta + at * LANES) - token.decay * by_key[at]);
        store(token.delta + at * LANES, delta);
        store(token.output + at * LANES, multiply_add(token.query_key, delta, token.decay * by_query[at]));
    }
}

// Applies the accepted tokens to the state of one key head's value heads, and to its channels of the convolution.
void replay_head(const LinearAttention& job, int key_head) {
    constexpr int ROWS = 8;  // of the state, which all the tokens update while they are in L1
    const LinearSizes& sizes = job.sizes;
    for (int head = key_head * sizes.group(); head < (key_head + 1) * sizes.group(); ++head) {
        for (int first = 0; first < sizes.key_dim; first += ROWS) {
            const Rows block = {job.state_of(head) + first * sizes.value_dim, size_t(sizes.value_dim)};
            Prefetcher prefetcher(block.first, WeightPrefetcher<1>::L1_AHEAD, 1);
            for (int line = 0; line < ROWS * sizes.value_dim / 16; ++line) prefetcher.advance();
            for (const int32_t* token = job.accepted; token < job.accepted + job.accepted_count; ++token) {
                const float decay = decay_of(job.log_decays(*token)[head]);
                update_state(block, block, ROWS, sizes.value_dim, decay, job.key(*token, key_head) + first, job.delta(*token, head));
            }
        }
    }
    for (int part = 0; part < 3; ++part) {
        const auto [first, count] = sizes.channels(part, key_head);
        for (int tap = 0, kept = sizes.conv_kernel - 1; tap < kept; ++tap) {
            const int later = tap + job.accepted_count;
            const float* source = later < kept ? job.conv_input(later - kept) : job.conv_input(job.accepted[later - kept]);
            memcpy(job.conv_input(tap - kept) + first, source + first, sizeof(float) * count);
        }
    }
}

// Logs a token's input for one key head's queries (part 0), keys (1) or values (2), and writes their convolution's SiLU.
inline void convolve(const LinearAttention& job, int row, int part, int key_head, float* results) {
    const auto [first, count] = job.sizes.channels(part, key_head);
    const int taps = job.sizes.conv_kernel;
    memcpy(job.conv_input(job.pending + row) + first, job.packed + size_t(row) * job.sizes.packed_width() + first, sizeof(float) * count);
    const float* inputs[MAX_CONV_KERNEL];
    for (int tap = taps - 1, token = job.pending + row; tap >= 0; --tap, token = token < 0 ? token - 1 : job.parents[token]) {
        inputs[tap] = job.conv_input(token) + first;
    }
    for (int at = 0; at < count; at += LANES) {
        Floats sum = 0;
        for (int tap = 0; tap < taps; ++tap) {
            sum = multiply_add(load<Floats>(job.weights.conv + size_t(tap) * job.sizes.conv_width() + first + at), load<Floats>(inputs[tap] + at), sum);
        }
        store(results + at, sum * sigmoid(sum));
    }
}

// Returns the dot product of a head's numbers. `count` is a multiple of LANES.
inline float dot_head(const float* left, const float* right, int count) {
    Floats sums = 0;
    for (int at = 0; at < count; at += LANES) sums = multiply_add(load<Floats>(left + at), load<Floats>(right + at), sums);
    return sum_of(sums);
}

inline void scale_to_length(float* values, int count, float length) {
    const float factor = length / sqrtf(dot_head(values, values, count) + 1e-6f);
    for (int at = 0; at < count; at += LANES) store(values + at, load<Floats>(values + at) * factor);
}

// Runs the batch through one key head and its value heads. No other task touches their state or their part of the log.
void walk_head(const LinearAttention& job, const Walk& walk, int key_head, float* scratch) {
    const int key_dim = job.sizes.key_dim, value_dim = job.sizes.value_dim, group = job.sizes.group(), first_head = key_head * group;
    const auto stack = [&](int level) { return Rows{scratch + size_t(level) * key_dim * STATE_VECTORS * LANES, STATE_VECTORS * LANES}; };
    const Rows queries = {stack(walk.levels).first, size_t(key_dim)}, betas = {queries[job.rows], size_t(group)};
    float* query_keys = betas[job.rows];

    for (int row = 0, token = job.pending; row < job.rows; ++row, ++token) {
        float* key = job.key(token, key_head);
        convolve(job, row, 0, key_head, queries[row]), scale_to_length(queries[row], key_dim, 1 / sqrtf(key_dim));
        convolve(job, row, 1, key_head, key), scale_to_length(key, key_dim, 1);
        convolve(job, row, 2, key_head, job.delta(token, first_head));
        query_keys[row] = dot_head(queries[row], key, key_dim);
        const auto project = [&](size_t output) { return dot_floats(job.activations + size_t(row) * job.hidden, job.weights.decay_and_beta + output * job.hidden, job.hidden); };
        for (int head = first_head; head < first_head + group; ++head) {
            job.log_decays(token)[head] = -expf(job.weights.a_log[head]) * softplus(project(head) + job.weights.dt_bias[head]);
            betas[row][head - first_head] = sigmoid(project(job.sizes.value_heads + head))[0];
        }
    }

    for (int head = first_head; head < first_head + group; ++head) {
        // The state's columns never mix, so a few at a time go through the whole tree, with a stack that stays in cache.
        for (int first = 0; first < value_dim; first += STATE_VECTORS * LANES) {
            const int columns = min_of(STATE_VECTORS * LANES, value_dim - first);
            for (const WalkStep* step = walk.steps; step < walk.steps + walk.count; ++step) {
                const Rows from = step->from < 0 ? Rows{job.state_of(head) + first, size_t(value_dim)} : stack(step->from);
                const float decay = decay_of(job.log_decays(step->token)[head]), *key = job.key(step->token, key_head);
                float* delta = job.delta(step->token, head) + first;
                if (const int row = step->token - job.pending; row >= 0) {  // a pending token's delta is in the log
                    apply_delta_rule(from, key_dim, columns, {queries[row], key, decay, betas[row][head - first_head], query_keys[row], delta, job.output(row, head) + first});
                }
                if (step->to >= 0) update_state(from, stack(step->to), key_dim, columns, decay, key, delta);
            }
        }
        for (int row = 0; row < job.rows; ++row) {
            const float* gates = job.packed + size_t(row) * job.sizes.packed_width() + job.sizes.conv_width() + head * value_dim;
            float* output = job.output(row, head);
            const float factor = 1 / sqrtf(dot_head(output, output, value_dim) / value_dim + job.epsilon);
            for (int at = 0; at < value_dim; at += LANES) {
                const Floats gate = load<Floats>(gates + at);
                store(output + at, load<Floats>(output + at) * factor * load<Floats>(job.weights.state_norm + at) * (gate * sigmoid(gate)));
            }
        }
    }
}
