// The log of final hidden states, from which an MTP head takes the state of each token's parent. A row is a token, and
// both grids are (rows, pieces of a row).

#include "ancestors.cuh"

extern "C" __global__ void log_hidden(
    const float4* __restrict__ hidden, float4* __restrict__ log, const Layout* __restrict__ layout,
    const MaskRow* __restrict__ masks, const Span* __restrict__ spans, int rows, int sequences, int quads
) {
    const int row = blockIdx.x, quad = blockIdx.y * blockDim.x + threadIdx.x;
    const Token token = token_at(layout, masks, spans, sequences, rows, row);
    if (quad < quads && !token.is_padding()) log[token.sequence.offset / 4 + token.index * quads + quad] = hidden[row * quads + quad];
}

// A root's parent is the last committed token, whose state is `last`. Padding gets zeros.
extern "C" __global__ void parent_hidden(
    const float4* __restrict__ last, const float4* __restrict__ log, float4* __restrict__ parents,
    const Layout* __restrict__ layout, const MaskRow* __restrict__ masks, const Span* __restrict__ spans,
    int rows, int sequences, int quads
) {
    const int row = blockIdx.x, quad = blockIdx.y * blockDim.x + threadIdx.x;
    if (quad >= quads) return;
    const Token token = token_at(layout, masks, spans, sequences, rows, row);
    float4 state = {0, 0, 0, 0};
    if (!token.is_padding()) {
        const int parent = token.parent();
        state = (parent == COMMITTED ? last : log + parent * quads)[token.sequence.offset / 4 + quad];
    }
    parents[row * quads + quad] = state;
}
