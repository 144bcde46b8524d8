// The rest of a family whose `dot_bytes` takes unsigned weights and signed activations, as they are stored.
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) { return dot_bytes(sums, weights, activations); }
inline Ints start_nibbles(const Quantized& row) { return -8 * row.sum; }
inline Ints start_bytes(const Quantized& row) { return -128 * row.sum; }
inline Ints finish_nibbles(Ints sums) { return sums; }
