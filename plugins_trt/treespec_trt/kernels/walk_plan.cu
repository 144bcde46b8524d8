// Plans the walk over a batch's tree, once for all Gated DeltaNet layers. A row is a token.
//
// The walk is depth first, and takes siblings in order of the size of their subtrees. Leaves leave their parent's state
// in hand, and the largest subtree may overwrite it, so few states have to be saved at any time.

#include "ancestors.cuh"
#include "walk_plan.cuh"

constexpr int NO_TOKEN = MAX_BATCH_TOKENS;  // also the parent of padding, which so comes last

// Follows which tokens' states a walk holds.
struct HeldStates {
    int in_hand = COMMITTED, saved[SAVED_STATES] = {NO_TOKEN, NO_TOKEN};

    __device__ Step take_step(int row, int index, int parent, bool has_children, bool has_later_sibling) {
        const int saved_in = saved[0] == parent ? 0 : saved[1] == parent ? 1 : NOWHERE;
        Step step = {row, in_hand == parent ? IN_HAND : saved_in, NOWHERE, has_children};
        if (!has_later_sibling && saved_in != NOWHERE) put(saved_in, NO_TOKEN);
        if (has_later_sibling && has_children && saved_in == NOWHERE) {
            // If both places are taken, the state nearer to the root gives way, as it is the cheaper one to rebuild.
            step.save_to = saved[0] == NO_TOKEN ? 0 : saved[1] == NO_TOKEN ? 1 : saved[1] < saved[0];
            put(step.save_to, parent);
        }
        in_hand = has_children ? index : parent;
        return step;
    }

    __device__ void put(int place, int token) { (place ? saved[1] : saved[0]) = token; }
};

// A thread block plans one sequence, and has a thread for each row that it may have.
extern "C" __global__ void __launch_bounds__(MAX_BATCH_TOKENS) plan_walk(
    const Layout* __restrict__ layout, const MaskRow* __restrict__ masks, const Span* __restrict__ spans,
    Step* __restrict__ steps, int rows, int sequences
) {
    // These are indexed by the sequence's own rows. A parent is an index among the uncommitted tokens.
    __shared__ int parents[MAX_BATCH_TOKENS], sizes[MAX_BATCH_TOKENS], rows_before[MAX_BATCH_TOKENS], order[MAX_BATCH_TOKENS];
    __shared__ bool has_later_sibling[MAX_BATCH_TOKENS];
    const Sequence sequence = sequence_at(layout, spans, sequences, rows, blockIdx.x);
    const int own = threadIdx.x, count = sequence.rows, pending = sequence.pending;
    const auto is_in_batch = [&](int parent) { return parent >= pending && parent != NO_TOKEN; };
    if (own < count) {
        const Token token(sequence, masks, sequence.first_row + own);
        parents[own] = token.is_padding() ? NO_TOKEN : token.parent(), sizes[own] = 1;
    }
    __syncthreads();
    for (int row = count - 1; own == 0 && row > 0; --row) {
        if (is_in_batch(parents[row])) sizes[parents[row] - pending] += sizes[row];
    }
    __syncthreads();
    if (own < count) {  // counts the rows of the subtrees that come between a row's parent and itself
        const int parent = parents[own];
        int before = 0;
        bool is_followed = false;
        for (int other = 0; other < count; ++other) {
            const bool is_smaller = sizes[other] < sizes[own] || (sizes[other] == sizes[own] && other < own);
            const bool is_earlier_root = !is_in_batch(parent) && !is_in_batch(parents[other]) && parents[other] < parent;
            if (is_earlier_root || (parents[other] == parent && is_smaller)) before += sizes[other];
            is_followed |= parents[other] == parent && other != own && !is_smaller;
        }
        rows_before[own] = before, has_later_sibling[own] = is_followed;
    }
    __syncthreads();
    if (own < count) {
        int turn = rows_before[own];
        for (int at = parents[own]; is_in_batch(at); at = parents[at - pending]) turn += 1 + rows_before[at - pending];
        order[turn] = own;
    }
    __syncthreads();
    HeldStates held;
    for (int turn = 0; own == 0 && turn < count; ++turn) {
        const int row = order[turn], batch_row = parents[row] == NO_TOKEN ? -1 : sequence.first_row + row;
        steps[sequence.first_row + turn] = held.take_step(batch_row, pending + row, parents[row], sizes[row] > 1, has_later_sibling[row]);
    }
}
