// Twins of blend.py, lattice.py and noise.py, which explain them.
#pragma once
#include "evidence.h"

constexpr int CHILDREN = 16;
constexpr double DEAD = -1e9;
enum Source { NO_NETWORK, CONDITIONAL, MARGINAL };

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

// What a network lists after one node.
struct Guesses {
    Source source = NO_NETWORK;
    int size = 0;
    const int* ids;
    const float* log_probs;
};

struct Lattice {
    const int* ids;
    const float* log_probs;
    const int* chosen;  // null for marginals
    int depths, lanes, children;

    // A lane of -1 is none.
    bool guesses_for(Guesses& guesses, int depth, int lane) const {
        if (depth >= depths || (chosen && lane < 0)) return false;
        const int first = (depth * lanes + (chosen ? lane : 0)) * children;
        guesses = {chosen ? CONDITIONAL : MARGINAL, children < CHILDREN ? children : CHILDREN, ids + first, log_probs + first};
        return true;
    }

    int lane_after(int depth, int lane, int token) const {
        if (!chosen || lane < 0 || depth + 1 >= depths) return -1;
        int child = lane * children;
        while (child < (lane + 1) * children && ids[depth * lanes * children + child] != token) ++child;
        for (int next = 0; next < lanes && child < (lane + 1) * children; ++next) {
            if (chosen[depth * lanes + next] == child) return next;
        }
        return -1;
    }
};

constexpr int FEATURES = 7, GROUPS = 6, FORECAST_CANDIDATES = 10;

struct Blended {
    static constexpr int MOST_CANDIDATES = FORECAST_CANDIDATES + CHILDREN + 1;
    int group, size;  // a size of 0 is no blend
    Share candidates[MOST_CANDIDATES];  // OTHER is the last
    double features[MOST_CANDIDATES][FEATURES], own[MOST_CANDIDATES], alone[MOST_CANDIDATES];
};

class Blend {
public:
    explicit Blend(const double* weights) {
        memcpy(weights_, weights, sizeof weights_);
        for (auto& group : experience_) {
            for (double& experience : group) experience = 10;
        }
        for (double& belief : belief_) belief = 2;
    }

    // `forecast` is falling.
    void predict(Blended& blended, const Share* forecast, int size, const Guesses& guesses, int depth, const Noise& noise) {
        double ours[Blended::MOST_CANDIDATES], theirs[Blended::MOST_CANDIDATES], log_theirs[Blended::MOST_CANDIDATES];
        int& count = blended.size = 0;
        const auto add = [&](int token, double share) { blended.candidates[count].token = token, ours[count] = share, theirs[count++] = -1; };
        int rest = 0;
        for (; rest < size && count < FORECAST_CANDIDATES; ++rest) {
            if (forecast[rest].token != OTHER) add(forecast[rest].token, forecast[rest].share);
        }
        double guessed = 0, foreseen = 0;
        for (int rank = 0; rank < guesses.size; ++rank) {
            if (!(guesses.log_probs[rank] > DEAD / 2)) continue;
            int index = 0, later = rest;
            while (index < count && blended.candidates[index].token != guesses.ids[rank]) ++index;
            if (index == count) {
                while (later < size && forecast[later].token != guesses.ids[rank]) ++later;
                add(guesses.ids[rank], later < size ? forecast[later].share : -1);
            }
            guessed += theirs[index] = exp(log_theirs[index] = guesses.log_probs[rank]);
        }
        for (int index = 0; index < count; ++index) foreseen += fmax(ours[index], 0);
        const double unguessed = fmax(1 - guessed, 0), unforeseen = fmax(1 - foreseen, 0), deepness = fmin(depth, 8) / 8;
        const double log_unlisted_theirs = log(unguessed * UNLISTED), log_unlisted_ours = log(unforeseen * UNLISTED);
        add(OTHER, unforeseen);
        log_theirs[count - 1] = log(theirs[count - 1] = unguessed);

        const double* weights = weights_[blended.group = 2 * guesses.source + (noise.scale > 0)];
        double best = -HUGE_VAL, total = 0;
        for (int index = 0; index < count; ++index) {
            const int token = blended.candidates[index].token;
            const bool lacking = theirs[index] < 0, unforeseen_token = ours[index] < 0;
            const double network = guesses.source != NO_NETWORK, their_log = fmax(lacking ? log_unlisted_theirs : log_theirs[index], LEAST_LOG);
            const double features[FEATURES] = {
                network * their_log,
                network * their_log * deepness,
                network * (lacking ? unguessed * UNLISTED : theirs[index]),
                fmax(unforeseen_token ? log_unlisted_ours : log(ours[index]), LEAST_LOG),
                unforeseen_token ? unforeseen * UNLISTED : ours[index],
                noise.scale > 0 && token != OTHER ? noise.at(depth, token) : 0,
                double(token == OTHER),
            };
            double& score = blended.candidates[index].share = 0;
            for (int feature = 0; feature < FEATURES; ++feature) score += weights[feature] * (blended.features[index][feature] = features[feature]);
            best = fmax(best, score);
        }
        for (int index = 0; index < count; ++index) total += blended.candidates[index].share = exp(blended.candidates[index].share - best);
        const double share = share_of(blended.group);
        for (int index = 0; index < count; ++index) {
            blended.own[index] = blended.candidates[index].share * (1 / total), blended.alone[index] = fmax(ours[index], 0);
            blended.candidates[index].share = share * blended.own[index] + (1 - share) * blended.alone[index];
        }
    }

    void learn(const Blended& blended, int written) {
        int outcome = 0;
        while (outcome < blended.size - 1 && blended.candidates[outcome].token != written) ++outcome;
        const double alone = blended.alone[outcome] ? blended.alone[outcome] : blended.alone[blended.size - 1] * UNLISTED;
        const double lead = fmax(log(blended.own[outcome]), LEAST_LOG) - fmax(log(alone), LEAST_LOG);
        belief_[blended.group] = fmin(fmax(belief_[blended.group] + 0.5 * lead, -3), 3);
        for (int feature = 0; feature < FEATURES; ++feature) {
            double expected = 0;
            for (int index = 0; index < blended.size; ++index) expected += blended.own[index] * blended.features[index][feature];
            const double error = blended.features[outcome][feature] - expected;
            double& experience = experience_[blended.group][feature];
            experience = fmin(experience + error * error, 100);
            const double weight = weights_[blended.group][feature] + 0.2 * share_of(blended.group) * error / sqrt(experience);
            if (fabs(weight) < 10) weights_[blended.group][feature] = weight;
        }
    }

private:
    double share_of(int group) const { return 1 / (1 + exp(-belief_[group])); }

    static constexpr double LEAST_LOG = -10, UNLISTED = 0.05;
    double weights_[GROUPS][FEATURES], experience_[GROUPS][FEATURES], belief_[GROUPS];
};
