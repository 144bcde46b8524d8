// The plan by which every Gated DeltaNet layer walks a batch's tree. walk_plan.cu writes it, and deltanet.cu follows it.
#pragma once

constexpr int SAVED_STATES = 2;  // the states that a walk can keep in registers, besides the one that it works on

// The places of a state, other than the saved ones, which are numbered from 0.
constexpr int NOWHERE = -1;  // it has to be rebuilt, from the committed state and the log
constexpr int IN_HAND = -2;  // it is the one that the walk works on

// One token's turn. A sequence has a step for each of its rows, and those of its padding come last.
struct alignas(16) Step {
    int row;           // of the batch, or -1 for padding
    int parent_in;     // where the state after the token's parent is
    int save_to;       // where to save that state for the token's siblings, or NOWHERE
    int has_children;  // if not, the parent's state stays in hand

    __device__ bool moves_no_state() const { return row >= 0 && parent_in == IN_HAND && save_to == NOWHERE; }
};
