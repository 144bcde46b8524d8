// SIMD helpers. This file is compiled once for each ISA variant, after the variant defines LANES and `multiply_add`.

template <typename Value>
inline Value load(const void* from) {
    Value value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <typename Value>
inline void store(void* to, Value value) {
    memcpy(to, &value, sizeof value);
}

inline Ints lane_numbers() {
    Ints numbers;
    UNROLLED for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
    return numbers;
}

// `count` is a multiple of LANES. The `memset` that Zig links in is several times slower.
__attribute__((no_builtin("memset"))) inline void clear(float* values, int count) {
    for (int at = 0; at < count; at += LANES) store(values + at, Floats(0));
}

inline Floats load_halves(const void* from) { return __builtin_convertvector(load<Vector<_Float16, LANES>>(from), Floats); }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline float largest(Floats values) {
    float best = values[0];
    for (int lane = 1; lane < LANES; ++lane) best = values[lane] > best ? values[lane] : best;
    return best;
}

inline float sum_of(Floats values) {
    float total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += values[lane];
    return total;
}

inline Floats clamp(Floats values, float limit) { return -larger(-larger(values, -limit), -limit); }

// Adding this to a float below 2^22 in magnitude rounds it to an integer, and leaves that in the sum's lowest bits.
constexpr float ROUNDING_MAGIC = 0x1.8p23f;
inline Ints extract_integer(Floats sum) { return __builtin_bit_cast(Ints, sum) - __builtin_bit_cast(int32_t, ROUNDING_MAGIC); }

// Returns e^x to a few parts in ten million, for |x| <= 80. It splits x into n ln 2 + rest, and returns 2^n times a
// Taylor series for e^rest.
inline Floats exponential(Floats x) {
    const Floats sum = multiply_add(x, 1.44269504f, ROUNDING_MAGIC), twos = sum - ROUNDING_MAGIC;
    const Floats rest = multiply_add(twos, -1.42860677e-6f, multiply_add(twos, -0.693145752f, x));
    Floats series = 1.0f / 720;
    for (float factor : Series{1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}.factors) series = multiply_add(series, rest, factor);
    return series * __builtin_bit_cast(Floats, (__builtin_bit_cast(Vector<uint32_t, LANES>, sum) + 127) << 23);
}

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-clamp(x, 80))); }

// Multiplies each value by its gate's sigmoid. `count` is a multiple of LANES.
void apply_gates(float* values, const float* gates, int count) {
    for (int at = 0; at < count; at += LANES) store(values + at, load<Floats>(values + at) * sigmoid(load<Floats>(gates + at)));
}

// SiLU is x * sigmoid(x), and GELU's tanh approximation is x * sigmoid(a cubic in x).
inline Floats activate(Floats x, Activation activation) {
    const Floats argument = activation == GELU ? x * (1.59576912f + 0.0713548163f * x * x) : activation == SWIGLU_OAI ? 1.702f * x : x;
    return x / (1.0f + exponential(-clamp(argument, 80)));
}

// Computes a gated MLP's activations from `count` pairs of a gate and an up value, a multiple of LANES. `biases` are
// paired alike, or null. Only SWIGLU_OAI has a `limit`.
void activate_pairs(const float* pairs, const float* biases, int count, Activation activation, float limit, float* results) {
    for (int at = 0; at < count; at += LANES) {
        Vector<float, 2 * LANES> both, added = 0;
        memcpy(&both, pairs + 2 * at, sizeof both);
        if (biases) memcpy(&added, biases + 2 * at, sizeof added);
        Floats gate = both.even + added.even, up = both.odd + added.odd;
        if (activation == SWIGLU_OAI) gate = gate > limit ? limit : gate, up = clamp(up, limit) + 1.0f;
        store(results + at, activate(gate, activation) * up);
    }
}

// Returns limit * tanh(x / limit).
inline Floats soft_cap(Floats x, float limit) { return limit - 2 * limit / (1.0f + exponential(clamp(x * (2 / limit), 80))); }
