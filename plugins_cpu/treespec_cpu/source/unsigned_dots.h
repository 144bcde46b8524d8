// Completes an ISA variant whose `dot_bytes` multiplies unsigned weights by signed activations, as both are stored.
constexpr bool LIMITS_PAIRS = false;
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) { return dot_bytes(sums, weights, activations); }
inline Ints start_nibbles(const BlockSums& row) { return row.offset; }
inline Ints start_bytes(const BlockSums& row) { return row.offset; }
inline Ints finish_nibbles(Ints sums) { return sums; }
