// Choosing each row's experts, and sorting the rows by them. A row's choice depends on that row alone.
#pragma once
#include "jobs.h"

constexpr int MOST_EXPERTS = 1024;

struct Routing {
    int64_t experts, chosen, groups, kept_groups;
    int64_t sigmoid;     // else the scores are a softmax
    int64_t normalises;  // the chosen scores, to a sum of one
    float scale;
};

struct Choice {
    int expert;
    float weight;
    int place;  // among all rows' choices, once they are sorted by expert
};

// The first of equals wins. So does a NaN, since something has to.
inline int best_free(const float* values, const bool* taken, int first, int last) {
    int best = -1;
    for (int at = first; at < last; ++at) best = !taken[at] && (best < 0 || values[at] > values[best]) ? at : best;
    return best;
}

// `scores` begin as the router's logits. The bias, which may be null, steers the choice and not the weights.
inline void choose_experts(const Routing& routing, float* scores, const float* bias, Choice* choices) {
    const int experts = int(routing.experts), groups = int(routing.groups), size = experts / groups;
    bool barred[MOST_EXPERTS] = {}, kept[MOST_EXPERTS] = {};
    float biased[MOST_EXPERTS], merits[MOST_EXPERTS], total = 0;
    const float peak = scores[best_free(scores, barred, 0, experts)];
    for (int at = 0; at < experts; ++at) total += scores[at] = routing.sigmoid ? 1 / (1 + expf(-scores[at])) : expf(scores[at] - peak);
    for (int at = 0; at < experts; ++at) biased[at] = (scores[at] /= routing.sigmoid ? 1 : total) + (bias ? bias[at] : 0);

    if (routing.kept_groups < groups) {  // a group's merit is the sum of its best two
        for (int group = 0, first = 0; group < groups; ++group, first += size) {
            const int best = best_free(biased, barred, first, first + size);
            barred[best] = true;
            merits[group] = biased[best] + biased[best_free(biased, barred, first, first + size)];
        }
        for (int rank = 0; rank < routing.kept_groups; ++rank) kept[best_free(merits, kept, 0, groups)] = true;
        for (int at = 0; at < experts; ++at) barred[at] = !kept[at / size];
    }
    total = 1e-20f;
    for (int rank = 0; rank < routing.chosen; ++rank) {
        const int expert = best_free(biased, barred, 0, experts);
        choices[rank] = {expert, scores[expert]}, barred[expert] = true, total += scores[expert];
    }
    for (int rank = 0; rank < routing.chosen; ++rank) choices[rank].weight *= routing.scale / (routing.normalises ? total : 1);
}

// The places of an expert's choices.
struct Share {
    int expert, first, count;
};

// Gives each choice its place. Returns the number of `shares`, one for each expert that was chosen at all.
inline int sort_choices(Choice* choices, int count, Share* shares) {
    int counts[MOST_EXPERTS] = {}, firsts[MOST_EXPERTS], used = 0;
    for (int at = 0; at < count; ++at) choices[at].place = counts[choices[at].expert]++;
    for (int expert = 0, first = 0; expert < MOST_EXPERTS; first += counts[expert++]) {
        firsts[expert] = first;
        if (counts[expert]) shares[used++] = {expert, first, counts[expert]};
    }
    for (int at = 0; at < count; ++at) choices[at].place += firsts[choices[at].expert];
    return used;
}
