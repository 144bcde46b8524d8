// The kernels for a row of logits. This file is compiled once for each ISA variant.

// Loads the vector at `at`. Lanes past `count` get `padding`.
inline Floats load_padded(const float* values, int at, int count, float padding) {
    if (at + LANES <= count) return load<Floats>(values + at);
    Floats some = padding;
    for (int lane = 0; at + lane < count; ++lane) some[lane] = values[at + lane];
    return some;
}

void cap_logits(float* logits, int count, float softcap) {
    for (int at = 0; at < count; at += LANES) {
        const Floats some = load_padded(logits, at, count, 0), capped = some == some ? soft_cap(some, softcap) : some;
        memcpy(logits + at, &capped, sizeof(float) * min_of(LANES, count - at));
    }
}

// Writes the `top` largest logits and their ids, best first. If any logit is NaN, so is the first value.
void find_top(const float* logits, int count, int top, int32_t* ids, float* values) {
    for (int rank = 0; rank < top; ++rank) ids[rank] = rank, values[rank] = -HUGE_VALF;
    for (int first = 0; first < count; first += LANES) {
        if (__builtin_reduce_and(load_padded(logits, first, count, -HUGE_VALF) <= values[top - 1])) continue;
        for (int id = first; id < min_of(first + LANES, count); ++id) {
            const float logit = logits[id];
            if (logit != logit) return void(values[0] = logit);
            if (logit <= values[top - 1]) continue;
            int rank = top - 1;
            for (; rank > 0 && values[rank - 1] < logit; --rank) ids[rank] = ids[rank - 1], values[rank] = values[rank - 1];
            ids[rank] = id, values[rank] = logit;
        }
    }
}

// `peak` is the largest of the logits.
float logsumexp(const float* logits, int count, float peak) {
    Floats sums = 0;
    for (int at = 0; at < count; at += LANES) sums += exponential(larger(load_padded(logits, at, count, -HUGE_VALF) - peak, -80));
    return peak + logf(sum_of(sums));
}
