// Routing for a mixture of experts: choosing each token's experts, and sorting those choices by expert. A token's
// choice depends on that token alone.
#pragma once
#include "jobs.h"

constexpr int MAX_EXPERTS = 1024;

struct Routing {
    int64_t experts, chosen, groups, kept_groups;  // `chosen` is the number of experts for each token
    int64_t sigmoid;     // whether the scores are sigmoids rather than a softmax
    int64_t normalizes;  // whether the chosen experts' weights are scaled to a sum of one
    float scale;
};

// A mixture of experts, each a gated MLP. In `gate_up`, the rows of an expert's gate and up matrices alternate.
struct Experts {
    const float *activations, *router, *bias;  // [rows, hidden], [experts, hidden], and [experts] or null
    float* results;                            // [rows, hidden]
    PackedMatrix gate_up, down;                // those of all experts, one after another
    int hidden, width;
    Routing routing;
    Activation activation;
    float limit;  // of SWIGLU_OAI
    // Each of the rest may be null.
    const float* router_activations;  // what the router reads in place of `activations`
    const float* scales;              // [experts]: they multiply the chosen experts' weights
    const float *router_bias, *gate_up_bias, *down_bias;  // a number for each row of those matrices
};

// One of the experts that one token has chosen.
struct Choice {
    int expert;
    float weight;
    int place;  // its index among all tokens' choices, after they are sorted by expert
};

// Returns the index of the largest value in [first, last) that is not excluded. Ties go to the lower index. The result
// is a valid index even if the values are NaN.
inline int argmax_except(const float* values, const bool* excluded, int first, int last) {
    int best = -1;
    for (int at = first; at < last; ++at) best = !excluded[at] && (best < 0 || values[at] > values[best]) ? at : best;
    return best;
}

// Chooses one token's experts and their weights. `scores` holds the router's logits, and is overwritten. `bias` may be
// null. It affects which experts are chosen, but not their weights.
inline void choose_experts(const Routing& routing, float* scores, const float* bias, Choice* choices) {
    const int experts = int(routing.experts), groups = int(routing.groups), size = experts / groups;
    bool excluded[MAX_EXPERTS] = {}, kept[MAX_EXPERTS] = {};
    float biased[MAX_EXPERTS], group_scores[MAX_EXPERTS], total = 0;
    const float peak = scores[argmax_except(scores, excluded, 0, experts)];
    for (int at = 0; at < experts; ++at) total += scores[at] = routing.sigmoid ? 1 / (1 + expf(-scores[at])) : expf(scores[at] - peak);
    for (int at = 0; at < experts; ++at) biased[at] = (scores[at] /= routing.sigmoid ? 1 : total) + (bias ? bias[at] : 0);

    if (routing.kept_groups < groups) {  // keep only the best groups, each scored by its two best experts
        for (int group = 0, first = 0; group < groups; ++group, first += size) {
            const int best = argmax_except(biased, excluded, first, first + size);
            excluded[best] = true;
            group_scores[group] = biased[best] + biased[argmax_except(biased, excluded, first, first + size)];
        }
        for (int rank = 0; rank < routing.kept_groups; ++rank) kept[argmax_except(group_scores, kept, 0, groups)] = true;
        for (int at = 0; at < experts; ++at) excluded[at] = !kept[at / size];
    }
    total = 1e-20f;
    for (int rank = 0; rank < routing.chosen; ++rank) {
        const int expert = argmax_except(biased, excluded, 0, experts);
        choices[rank] = {expert, scores[expert]}, excluded[expert] = true, total += scores[expert];
    }
    for (int rank = 0; rank < routing.chosen; ++rank) choices[rank].weight *= routing.scale / (routing.normalizes ? total : 1);
}

// The range that one expert's choices occupy after sorting.
struct ExpertSpan {
    int expert, first, count;
};

// Sets each choice's `place` by a counting sort. Writes a span for each expert that any token chose, and returns the
// number of spans.
inline int sort_choices(Choice* choices, int count, ExpertSpan* spans) {
    int counts[MAX_EXPERTS] = {}, firsts[MAX_EXPERTS], used = 0;
    for (int at = 0; at < count; ++at) choices[at].place = counts[choices[at].expert]++;
    for (int expert = 0, first = 0; expert < MAX_EXPERTS; first += counts[expert++]) {
        firsts[expert] = first;
        if (counts[expert]) spans[used++] = {expert, first, counts[expert]};
    }
    for (int at = 0; at < count; ++at) choices[at].place += firsts[choices[at].expert];
    return used;
}
