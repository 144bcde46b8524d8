// Where a batch's tokens lie in the KV cache, and which slots each of them attends to. A row is a token. layout.py
// writes these structures, and defines MAX_BATCH_TOKENS.
//
//     slots:  [ committed tokens | pending tokens of earlier passes | this batch's tokens | unused ]
//
// A committed token is in the slot of its position. The next two kinds are the *uncommitted* tokens. There are at most
// MAX_BATCH_TOKENS of them, with positions in [committed, committed + MAX_BATCH_TOKENS).
//
// In a *shared pass*, the batches of several sequences follow each other in the rows. Each sequence has a Span, a Layout
// and a KV cache of its own.
#pragma once

// One sequence's rows, and where its KV cache is. Spans are in the order of their rows, and unused ones have no rows and
// begin at the end. Rows before the first span are padding.
struct alignas(16) Span {
    // In chunks of 16 bytes, from the cache whose address the kernel is given. All caches have the same shape.
    long long cache_offset;
    int first_row, rows;
};

struct Layout {
    int committed;
    int pending;
    int positions[MAX_BATCH_TOKENS];  // of the uncommitted tokens
};

// One token's attention mask, with a bit for each uncommitted token. Every token attends to all committed ones.
struct MaskRow {
    unsigned words[MAX_BATCH_TOKENS / 32];
};

// The slots at which the pending tokens begin, this batch's tokens begin, and this batch's tokens end.
struct Extent {
    int committed, first_new, end;
};

// TensorRT's builder may run a kernel on arbitrary bytes, so the lengths are clamped to fit the cache.
__device__ inline Extent extent_of(const Layout* layout, int rows, int slots) {
    const int committed = min(max(layout->committed, 0), slots - rows);
    const int pending = min(max(layout->pending, 0), min(MAX_BATCH_TOKENS, slots - committed) - rows);
    return {committed, committed + pending, committed + pending + rows};
}

// Returns where a slot is stored, in a cache that is a ring of this many slots, or for 0 in a whole one.
__device__ inline int stored_at(unsigned slot, unsigned ring) { return ring ? slot % ring : slot; }

__device__ inline int position_of(const Layout* layout, Extent extent, int slot) {
    return slot < extent.committed ? slot : layout->positions[slot - extent.committed];
}

// Returns by how many positions the token in `slot` precedes a row. In a tree, a slot can be larger than its position.
__device__ inline int distance_to(const Layout* layout, Extent extent, int row, int slot) {
    return layout->positions[extent.first_new - extent.committed + row] - position_of(layout, extent, slot);
}

// Returns whether a row attends to a slot. A sliding window reaches both ways, and one of 0 means none. With
// `from_root`, it reaches back from the first uncommitted position, and has all later ones.
__device__ inline bool attends_to(
    const Layout* layout, const MaskRow* mask_bits, Extent extent, int row, int slot, int window, bool from_root
) {
    if (slot >= extent.end) return false;
    const int index = slot - extent.committed;
    if (index >= 0 && !(mask_bits[row].words[index / 32] >> index % 32 & 1)) return false;
    return window == 0 || (from_root ? extent.committed - position_of(layout, extent, slot) : abs(distance_to(layout, extent, row, slot))) < window;
}
