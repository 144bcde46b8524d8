// Finds a row's sequence, and its ancestors among that sequence's uncommitted tokens. A row is a token.
//
// The attention mask must describe a forest, so a token's ancestors are the bits below its own, and its parent is the
// highest of them. A row that lacks its own bit is padding. `sequences` is 1, or in a shared pass the number of spans.
#pragma once
#include "common.cuh"
#include "layout.cuh"

constexpr int COMMITTED = -1;  // stands for the last committed token, which is the parent of every root

struct Sequence {
    long long offset;  // in floats, from the state and the logs whose addresses the kernel is given
    int first_row, rows, pending;
};

__device__ inline long long offset_of(const Span* spans, int sequence) { return spans ? 4 * spans[sequence].cache_offset : 0; }

__device__ inline Sequence sequence_at(const Layout* layout, const Span* spans, int sequences, int rows, int sequence) {
    const int first_row = sequences > 1 ? spans[sequence].first_row : 0;
    if (sequences > 1) rows = spans[sequence].rows;
    return {offset_of(spans, sequence), first_row, rows, min(max(layout[sequence].pending, 0), MAX_BATCH_TOKENS - rows)};
}

struct Token {
    Sequence sequence;
    const MaskRow* mask;
    int index;  // among the sequence's uncommitted tokens, and so its row of the logs

    __device__ Token(Sequence sequence, const MaskRow* masks, int row)
        : sequence(sequence), mask(masks + row), index(row < sequence.first_row ? -1 : sequence.pending + row - sequence.first_row) {}

    __device__ bool is_padding() const { return index < 0 || !(mask->words[index / 32] >> index % 32 & 1); }

    // Returns the nearest ancestor whose index is below `bound`, or COMMITTED.
    __device__ int ancestor_before(int bound) const {
        for (int word = (bound + 31) / 32 - 1; word >= 0; --word) {
            const unsigned below = bound - 32 * word < 32 ? (1u << bound % 32) - 1 : ~0u;
            if (const unsigned bits = mask->words[word] & below) return 32 * word + 31 - __clz(bits);
        }
        return COMMITTED;
    }

    __device__ int parent() const { return ancestor_before(index); }
};

__device__ inline Token token_at(const Layout* layout, const MaskRow* masks, const Span* spans, int sequences, int rows, int row) {
    int sequence = 0;
    for (int later = 1; later < sequences; ++later) sequence += row >= spans[later].first_row;
    return Token(sequence_at(layout, spans, sequences, rows, sequence), masks, row);
}
