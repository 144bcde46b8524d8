// The features from which the drafter estimates the probability of a next token.
//
// A source of candidates does not state probabilities. It only attaches features to tokens, such as "followed the last
// four tokens before" or "has half the probability in an average of three recycled distributions". Each feature has a
// weight. A candidate's score is the sum of its features' weights, and a softmax over the candidates and OTHER gives
// the probabilities. A bundle's warm table stores a weight for each feature, so their numbering is part of its format.
#pragma once
#include <math.h>

constexpr int OTHER = -1;  // stands for all the tokens that no source has suggested
constexpr int WIDTH = 10;  // the number of tokens that are kept of each distribution

namespace features {

// The patterns by which the end of the text is matched against earlier text. The first SUFFIXES are plain suffixes.
// The others end one token back, so that a copied passage can go on after a changed word.
constexpr int SUFFIXES = 7, PATTERNS = 9;
constexpr int PATTERN_LENGTHS[PATTERNS] = {16, 10, 6, 4, 3, 2, 1, 4, 2};
constexpr int FOLLOWERS = 3;  // the number of next tokens that are kept for each match
constexpr int ORDERS = 4;     // distributions are keyed by the last three, two, one and zero tokens
constexpr double PROBABILITY_EDGES[] = {0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9};  // of the buckets
constexpr int PER_MATCH = (FOLLOWERS + 1) * 4, PER_COUNT = 10, PER_ORDER = 4 * PER_COUNT;

// The features, or the first of each range of them.
constexpr int IN_TEXT = 0;         // the token occurs somewhere in the text
constexpr int OTHER_BIAS = 1;      // OTHER always has this one
constexpr int OTHER_BY_MATCH = 2;  // and this one plus the index of the longest matching suffix, or plus SUFFIXES
constexpr int MATCHES = OTHER_BY_MATCH + SUFFIXES + 1;
constexpr int RECYCLED = MATCHES + PATTERNS * PER_MATCH;
constexpr int WARM = RECYCLED + ORDERS * PER_ORDER;
constexpr int COUNT = WARM + ORDERS * PER_ORDER;

// `rank` is 0 for the only follower of a match, and else counts from 1, the most recent first.
inline int of_match(int pattern, int rank, bool repeated, bool written_by_model) {
    return MATCHES + pattern * PER_MATCH + rank * 4 + repeated * 2 + written_by_model;
}

// The feature of the least likely bucket in an average of `count` distributions. `table` is RECYCLED or WARM.
inline int of_average(int table, int order_index, int count) {
    return table + order_index * PER_ORDER + ((count >= 2) + (count >= 4) + (count >= 16)) * PER_COUNT;
}

// What a token's probability adds to the feature that `of_average` gives.
inline int bucket_of(double probability) {
    int edges = 0;
    for (double edge : PROBABILITY_EDGES) edges += probability >= edge;
    return edges;
}

// The weight before any learning: longer matches and higher probabilities count for more.
inline double initial_weight(int feature) {
    if (feature >= RECYCLED) return -0.5 + 0.2 * ((feature - RECYCLED) % PER_COUNT);
    if (feature < MATCHES) return feature == OTHER_BIAS ? 2 : 0;
    const int pattern = (feature - MATCHES) / PER_MATCH;
    return pattern < SUFFIXES ? sqrt(PATTERN_LENGTHS[pattern]) - 0.5 : 0;
}

}  // namespace features

// All the features that the sources have attached to candidates at one node.
struct Evidence {
    static constexpr int MAX_CANDIDATES = 2 * features::FOLLOWERS + 4 * WIDTH + 1;
    int size = 0;
    struct Item { int token, feature; } items[2 * MAX_CANDIDATES + 1];

    void add(int token, int feature) { items[size++] = {token, feature}; }
};
