// The order in which linear attention visits the tokens of a tree, so that it needs few copies of the recurrent state.
#pragma once
#include "jobs.h"

// What `plan_walk` works out for one uncommitted token.
struct WalkNode {
    int size;           // of its subtree, counting only the tokens that are visited
    int largest_child;  // or -1 for a leaf
    int next_step, end_step;  // the part of its subtree's steps that no child has been given yet
    int level;                // where on the stack its state is kept
};

// Fills `walk.steps` depth first with the new tokens and their pending ancestors. `nodes` is scratch memory, and both
// arrays have room for all uncommitted tokens.
//
// A token's largest subtree comes last, and overwrites the token's state. Any other is at most half as large, and takes
// the next level of the stack. So the stack holds at most log2(tokens) + 1 states, and a chain needs one.
inline void plan_walk(const int32_t* parents, int pending, int count, WalkNode* nodes, Walk& walk) {
    for (int token = 0; token < count; ++token) nodes[token] = {0, -1};
    for (int token = count - 1; token >= 0; --token) {
        WalkNode& node = nodes[token];
        node.size += token >= pending || node.size;
        if (!node.size || parents[token] < 0) continue;
        WalkNode& parent = nodes[parents[token]];
        parent.size += node.size;
        if (parent.largest_child < 0 || node.size > nodes[parent.largest_child].size) parent.largest_child = token;
    }
    walk.count = walk.levels = 0;
    for (int token = 0; token < count; ++token) {
        WalkNode& node = nodes[token];
        if (!node.size) continue;
        int step = walk.count, from = -1;
        if (parents[token] < 0) {
            walk.count += node.size, node.level = 0;
        } else if (WalkNode& parent = nodes[parents[token]]; token == parent.largest_child) {
            step = parent.end_step - node.size, node.level = from = parent.level;
        } else {
            step = parent.next_step, parent.next_step += node.size, from = parent.level, node.level = from + 1;
        }
        node.next_step = step + 1, node.end_step = step + node.size;
        walk.steps[step] = {token, from, node.size > 1 ? node.level : -1};
        walk.levels = max_of(walk.levels, walk.steps[step].to + 1);
    }
}
