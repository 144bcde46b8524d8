// Where a pass's rows lie in the cache, and who sees whom. layout.py writes these and defines REACH.
//
// Slots hold the committed tokens, each in the slot of its position, then pending rows, then this pass's rows.
// The last two kinds are *open* slots. There are at most REACH, with positions in [committed, committed + REACH).
#pragma once

struct Layout {
    int committed;
    int pending;
    int positions[REACH];  // of the open slots
};

// For one row, a bit for each open slot. Every row sees every committed slot.
struct Visible {
    unsigned words[REACH / 32];
};

struct Extent {
    int committed, first_new, end;  // slots
};

// TensorRT's builder may run a kernel on arbitrary bytes, so the lengths are forced into the cache.
__device__ inline Extent extent_of(const Layout* layout, int rows, int slots) {
    const int committed = min(max(layout->committed, 0), slots - rows);
    const int pending = min(max(layout->pending, 0), min(REACH, slots - committed) - rows);
    return {committed, committed + pending, committed + pending + rows};
}

__device__ inline int position_of(const Layout* layout, Extent extent, int slot) {
    return slot < extent.committed ? slot : layout->positions[slot - extent.committed];
}

// How many positions a slot lies behind a row. A tree's node lies in a slot further out than its position.
__device__ inline int distance_to(const Layout* layout, Extent extent, int row, int slot) {
    return layout->positions[extent.first_new - extent.committed + row] - position_of(layout, extent, slot);
}

// A window of 0 is none.
__device__ inline bool sees(const Layout* layout, const Visible* visible, Extent extent, int row, int slot, int window) {
    if (slot >= extent.end) return false;
    const int open = slot - extent.committed;
    if (open >= 0 && !(visible[row].words[open / 32] >> open % 32 & 1)) return false;
    return window == 0 || distance_to(layout, extent, row, slot) < window;
}
