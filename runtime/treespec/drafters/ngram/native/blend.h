// Blending the n-gram prediction at a node with a neural drafter's prediction and with the sampler's noise.
//
// The blend is a second log-linear model. It has few weights, so a few rounds teach it how far a neural drafter can be
// trusted. Its output is mixed with the plain n-gram prediction, in a ratio that follows how well each has done
// recently. That mixture silences a useless neural drafter at once.
#pragma once
#include "sources.h"

constexpr int CHILDREN = 16;  // this and DEAD are as in core/beam_search.py
constexpr double DEAD = -1e9;

// What a neural drafter says about a node: nothing, a prediction given the node's path, or one given its depth alone.
enum Source { NO_DRAFTER, CONDITIONAL, MARGINAL };

// The Gumbel noise that the sampler will add to each logit, as in core/gumbel.py.
struct Noise {
    uint64_t seed;
    int position;
    double scale;  // 0 while decoding is greedy

    static constexpr uint64_t GOLDEN_GAMMA = 0x9E3779B97F4A7C15;

    static uint64_t scramble(uint64_t bits) {
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    double at(int depth, int token) const {
        const uint64_t key = scramble(scramble(seed) + (position + depth + 1) * GOLDEN_GAMMA);
        return scale * -log(-log(((scramble(token * GOLDEN_GAMMA + key) >> 12) + 0.5) * 0x1p-52));
    }
};

// The next tokens that a neural drafter lists for one node.
struct NeuralPrediction {
    Source source = NO_DRAFTER;
    int size = 0;
    const int* ids;
    const float* log_probs;
};

// As in core/beam_search.py. It can also hold the `TreePredictions` of drafters/base.py, with a beam for each node.
struct BeamSearchResult {
    const int* ids;
    const float* log_probs;
    const int* chosen;  // null for marginals
    const int* tree;    // for `TreePredictions`, [2, beams]: the nodes' tokens and their parents. Otherwise null
    int depths, beams, children;

    // Returns whether the result covers a node. `beam` is -1 for a node whose path the search did not follow.
    bool prediction_for(NeuralPrediction& neural, int depth, int beam) const {
        const bool follows_paths = chosen || tree;
        if ((!tree && depth >= depths) || (follows_paths && beam < 0)) return false;
        const int first = ((tree ? 0 : depth * beams) + (follows_paths ? beam : 0)) * children;
        neural = {follows_paths ? CONDITIONAL : MARGINAL, children < CHILDREN ? children : CHILDREN, ids + first, log_probs + first};
        return true;
    }

    // Returns the beam that continues `beam` with `token`, or -1.
    int beam_after(int depth, int beam, int token) const {
        for (int next = beam + 1; tree && beam >= 0 && next < beams; ++next) {
            if (tree[next] == token && tree[beams + next] == beam) return next;
        }
        if (!chosen || beam < 0 || depth + 1 >= depths) return -1;
        int child = beam * children;
        while (child < (beam + 1) * children && ids[depth * beams * children + child] != token) ++child;
        for (int next = 0; next < beams && child < (beam + 1) * children; ++next) {
            if (chosen[depth * beams + next] == child) return next;
        }
        return -1;
    }
};

constexpr int FEATURES = 7, GROUPS = 6, NGRAM_CANDIDATES = 10;

// A group of weights for each Source, greedy and then sampled. docs/internals/decoding.md says how they were fitted.
// A candidate's features are: the neural drafter's log-probability, the same times the depth, and its probability; the
// n-gram log-probability and probability; the noise; and whether the candidate is OTHER.
constexpr double INITIAL_WEIGHTS[GROUPS][FEATURES] = {
    {0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0},
    {0.0, 0.0, 0.0, 1.0, 0.0, 0.4, 0.0},
    {1.1, -0.4, 0.7, 0.2, 0.6, 0.0, -1.3},
    {0.8, -0.2, 1.4, 0.3, 0.2, 0.6, 0.1},
    {1.2, -0.6, 0.3, 0.5, 0.3, 0.0, -1.1},
    {0.6, 0.0, 0.9, 0.6, 0.0, 0.4, -0.5},
};

// The blend's prediction at one node, with what learning needs of it.
struct Blended {
    static constexpr int MAX_CANDIDATES = NGRAM_CANDIDATES + CHILDREN + 1;
    int group, size;  // a size of 0 means that there was nothing to blend
    Candidate candidates[MAX_CANDIDATES];  // with the mixture's probabilities. OTHER is the last
    double features[MAX_CANDIDATES][FEATURES];
    double own[MAX_CANDIDATES], alone[MAX_CANDIDATES];  // the two parts of the mixture: the blend's, and the n-gram one
};

class Blend {
public:
    Blend() {
        memcpy(weights_, INITIAL_WEIGHTS, sizeof weights_);
        for (auto& group : accumulators_) {
            for (double& accumulator : group) accumulator = FIRST_ACCUMULATOR;
        }
        for (double& log_odds : log_odds_) log_odds = FIRST_LOG_ODDS;
    }

    // `ngram` is the n-gram prediction, descending. The candidates are its best, the neural drafter's, and OTHER.
    void predict(Blended& blended, const Candidate* ngram, int size, const NeuralPrediction& neural, int depth, const Noise& noise) {
        double by_ngram[Blended::MAX_CANDIDATES], by_neural[Blended::MAX_CANDIDATES], log_by_neural[Blended::MAX_CANDIDATES];
        // In `by_ngram` and `by_neural`, -1 marks a candidate that this source does not list.
        int& count = blended.size = 0;
        const auto add = [&](int token, double probability) { blended.candidates[count].token = token, by_ngram[count] = probability, by_neural[count++] = -1; };
        int rest = 0;
        for (; rest < size && count < NGRAM_CANDIDATES; ++rest) {
            if (ngram[rest].token != OTHER) add(ngram[rest].token, ngram[rest].probability);
        }
        double neural_listed = 0, ngram_listed = 0;
        for (int rank = 0; rank < neural.size; ++rank) {
            if (!(neural.log_probs[rank] > DEAD / 2)) continue;
            int index = 0, later = rest;
            while (index < count && blended.candidates[index].token != neural.ids[rank]) ++index;
            if (index == count) {
                while (later < size && ngram[later].token != neural.ids[rank]) ++later;
                add(neural.ids[rank], later < size ? ngram[later].probability : -1);
            }
            neural_listed += by_neural[index] = exp(log_by_neural[index] = neural.log_probs[rank]);
        }
        for (int index = 0; index < count; ++index) ngram_listed += fmax(by_ngram[index], 0);
        const double neural_rest = fmax(1 - neural_listed, 0), ngram_rest = fmax(1 - ngram_listed, 0), relative_depth = fmin(depth, 8) / 8;
        const double log_unlisted_neural = log(neural_rest * UNLISTED), log_unlisted_ngram = log(ngram_rest * UNLISTED);
        add(OTHER, ngram_rest);
        log_by_neural[count - 1] = log(by_neural[count - 1] = neural_rest);

        const double* weights = weights_[blended.group = 2 * neural.source + (noise.scale > 0)];
        double best = -HUGE_VAL, total = 0;
        for (int index = 0; index < count; ++index) {
            const int token = blended.candidates[index].token;
            const bool lacks_neural = by_neural[index] < 0, lacks_ngram = by_ngram[index] < 0;
            const double has_neural = neural.source != NO_DRAFTER, neural_log = fmax(lacks_neural ? log_unlisted_neural : log_by_neural[index], MIN_LOG);
            const double features[FEATURES] = {
                has_neural * neural_log,
                has_neural * neural_log * relative_depth,
                has_neural * (lacks_neural ? neural_rest * UNLISTED : by_neural[index]),
                fmax(lacks_ngram ? log_unlisted_ngram : log(by_ngram[index]), MIN_LOG),
                lacks_ngram ? ngram_rest * UNLISTED : by_ngram[index],
                noise.scale > 0 && token != OTHER ? noise.at(depth, token) : 0,
                double(token == OTHER),
            };
            double& score = blended.candidates[index].probability = 0;
            for (int feature = 0; feature < FEATURES; ++feature) score += weights[feature] * (blended.features[index][feature] = features[feature]);
            best = fmax(best, score);
        }
        for (int index = 0; index < count; ++index) total += blended.candidates[index].probability = exp(blended.candidates[index].probability - best);
        const double share = share_of(blended.group);
        for (int index = 0; index < count; ++index) {
            blended.own[index] = blended.candidates[index].probability * (1 / total), blended.alone[index] = fmax(by_ngram[index], 0);
            blended.candidates[index].probability = share * blended.own[index] + (1 - share) * blended.alone[index];
        }
    }

    // Takes one AdaGrad step towards the token that the model wrote.
    void learn(const Blended& blended, int written) {
        int outcome = 0;
        while (outcome < blended.size - 1 && blended.candidates[outcome].token != written) ++outcome;
        const double alone = blended.alone[outcome] ? blended.alone[outcome] : blended.alone[blended.size - 1] * UNLISTED;
        const double lead = fmax(log(blended.own[outcome]), MIN_LOG) - fmax(log(alone), MIN_LOG);
        log_odds_[blended.group] = fmin(fmax(log_odds_[blended.group] + LOG_ODDS_STEP * lead, -MAX_LOG_ODDS), MAX_LOG_ODDS);
        for (int feature = 0; feature < FEATURES; ++feature) {
            double expected = 0;
            for (int index = 0; index < blended.size; ++index) expected += blended.own[index] * blended.features[index][feature];
            const double error = blended.features[outcome][feature] - expected;
            double& accumulator = accumulators_[blended.group][feature];
            accumulator = fmin(accumulator + error * error, MAX_ACCUMULATOR);
            // The step shrinks with the blend's share, so a silenced drafter is unchanged when it becomes useful again.
            const double weight = weights_[blended.group][feature] + STEP * share_of(blended.group) * error / sqrt(accumulator);
            if (fabs(weight) < MAX_WEIGHT) weights_[blended.group][feature] = weight;
        }
    }

private:
    double share_of(int group) const { return 1 / (1 + exp(-log_odds_[group])); }

    static constexpr double MIN_LOG = -10;  // log-probabilities are clamped here, so one source cannot veto the other
    static constexpr double UNLISTED = 0.05;  // a token that a source does not list gets this share of its remainder
    static constexpr double STEP = 0.2, FIRST_ACCUMULATOR = 10, MAX_ACCUMULATOR = 100, MAX_WEIGHT = 10;
    static constexpr double FIRST_LOG_ODDS = 2, MAX_LOG_ODDS = 3, LOG_ODDS_STEP = 0.5;  // of the blend, in the mixture
    double weights_[GROUPS][FEATURES], accumulators_[GROUPS][FEATURES], log_odds_[GROUPS];
};
