// `--tree auto` at a GPU's pace. It is the twin of auto.py and calibration.py, and tests hold it to the same trees.

#include "blend.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

inline void* operator new(size_t, void* place) { return place; }

constexpr int MOST_NODES = 128;

struct Forecast {
    Evidence evidence;
    int size;
    Share candidates[Evidence::MOST_CANDIDATES];  // with their probabilities, falling, OTHER among them
    Guesses guesses;  // valid during `propose`
    Blended blended;
    Share children[Evidence::MOST_CANDIDATES];  // those candidates or the blend's, falling, without OTHER
    int child_count, offered;  // the tree may take that child next

    void list_children() {
        const Share* shares = blended.size ? blended.candidates : candidates;
        child_count = offered = 0;
        for (int index = 0; index < (blended.size ? blended.size : size); ++index) {
            if (shares[index].token != OTHER) children[child_count++] = shares[index];
        }
        sort_falling(children, child_count);
    }

    // As the flags of Source in tree.py.
    int sources_of(int token) const {
        int sources = 0;
        for (int index = 0; index < evidence.size; ++index) {
            const auto [suggested, kind] = evidence.items[index];
            if (suggested == token && kind >= kinds::MATCHES) sources |= kind < kinds::LIVE_ROWS ? 1 : kind < kinds::WARM_ROWS ? 2 : 4;
        }
        for (int rank = 0; rank < guesses.size; ++rank) sources |= 8 * (guesses.ids[rank] == token && guesses.log_probs[rank] > DEAD / 2);
        return sources;
    }
};

struct Drafter {
    LiveRows live_rows;
    Map<Average<WIDTH>> warm_rows;
    Matches matches;
    List<Context> prompt_contexts;
    double weights[kinds::COUNT], experience[kinds::COUNT];
    Blend blend;
    Forecast forecasts[MOST_NODES];  // for each node of the tree last proposed
    int forecast_count = 0;

    Drafter(int live_keys, const double* blend_weights) : live_rows(live_keys), blend(blend_weights) {}

    void predict(Forecast& forecast, const Context& context, const Guesses& guesses, int depth, const Noise& noise) {
        Evidence& evidence = forecast.evidence;
        forecast.guesses = guesses;
        evidence.size = forecast.size = forecast.blended.size = 0;
        matches.add_evidence(evidence, context);
        live_rows.add_evidence(evidence, context);
        add_row_evidence(evidence, warm_rows, kinds::WARM_ROWS, context);
        int scored = 0;
        const auto score = [&] {
            for (; scored < evidence.size; ++scored) {
                const auto [token, kind] = evidence.items[scored];
                entry_of(forecast.candidates, forecast.size, token).share += weights[kind];
            }
        };
        score();
        for (int index = 0; index < forecast.size; ++index) {
            if (matches.holds(forecast.candidates[index].token)) evidence.add(forecast.candidates[index].token, kinds::IN_TEXT);
        }
        evidence.add(OTHER, kinds::NOTHING);
        score();

        double total = 0;
        for (int index = 0; index < forecast.size; ++index) {
            total += forecast.candidates[index].share = exp(forecast.candidates[index].share);
        }
        for (int index = 0; index < forecast.size; ++index) forecast.candidates[index].share *= 1 / total;
        sort_falling(forecast.candidates, forecast.size);
        if (guesses.source != NO_NETWORK || noise.scale > 0) {
            blend.predict(forecast.blended, forecast.candidates, forecast.size, guesses, depth, noise);
        }
        forecast.list_children();
    }

    void learn(Forecast& forecast, int written) {
        if (forecast.blended.size) blend.learn(forecast.blended, written);
        int outcome = OTHER;
        for (int index = 0; index < forecast.size; ++index) {
            if (forecast.candidates[index].token == written) outcome = written;
        }
        for (int index = 0; index < forecast.evidence.size; ++index) {
            const auto [token, kind] = forecast.evidence.items[index];
            const double error = (token == outcome) - entry_of(forecast.candidates, forecast.size, token).share;
            if (fabs(error) <= 0.002) continue;
            experience[kind] = fmin(experience[kind] + error * error, 30);
            const double weight = weights[kind] + 0.3 * error / sqrt(experience[kind]);
            if (fabs(weight) < 20) weights[kind] = weight;
        }
    }
};

// `calibration` is [2, kinds::COUNT]. The warm table's `tokens` and `shares` are [key_count, WIDTH].
EXPORTED Drafter* create(
    int live_keys, const double* calibration, const double* blend_weights, int key_count, const uint64_t* keys,
    const int* counts, const int* tokens, const float* shares
) {
    Drafter* drafter = new (allocated(malloc(sizeof(Drafter)))) Drafter(live_keys, blend_weights);
    memcpy(drafter->weights, calibration, sizeof drafter->weights);
    memcpy(drafter->experience, calibration + kinds::COUNT, sizeof drafter->experience);
    for (int key = 0; key < key_count; ++key) {
        Average<WIDTH>& average = drafter->warm_rows[keys[key]] = {counts[key], 0, {}};
        for (int index = key * WIDTH; index < (key + 1) * WIDTH; ++index) {
            if (tokens[index] >= 0) average.shares[average.size++] = {tokens[index], shares[index]};
        }
    }
    return drafter;
}

EXPORTED void destroy(Drafter* drafter) {
    drafter->~Drafter();
    free(drafter);
}

EXPORTED void begin(Drafter* drafter, const int* prompt, int count) {
    drafter->matches.clear();
    drafter->prompt_contexts.clear();
    drafter->forecast_count = 0;
    for (int position = 0; position < count; ++position) {
        drafter->matches.append(prompt[position], false);
        drafter->prompt_contexts.append(drafter->matches.context);
    }
}

// `ids` and `logits` are [rows, width], here and in `observe`.
EXPORTED void observe_prompt(Drafter* drafter, int start, const int* ids, const float* logits, int rows, int width) {
    for (int row = 0; row < rows; ++row) {
        drafter->live_rows.add(drafter->prompt_contexts[start + row], ids + row * width, logits + row * width, width);
    }
}

EXPORTED void extend(Drafter* drafter, const int* tokens, int count) {
    for (int index = 0; index < count; ++index) drafter->matches.append(tokens[index], true);
}

// Fills the tree's five arrays, and returns its size.
EXPORTED int propose(
    Drafter* drafter, int nodes, int depth, double floor, int branches, const Noise* noise, const Lattice* lattices,
    int lattice_count, int* tokens, int* parents, int* depths, double* probabilities, int* sources
) {
    int lanes[MOST_NODES] = {0};
    Context contexts[MOST_NODES] = {drafter->matches.context};
    tokens[0] = contexts[0].tokens[0] - 1, parents[0] = -1, depths[0] = 0, probabilities[0] = 1, sources[0] = 0;
    for (int size = 1;; ++size) {
        Guesses guesses;
        for (int index = 0; index < lattice_count; ++index) {
            if (lattices[index].guesses_for(guesses, depths[size - 1], lanes[size - 1])) break;
        }
        drafter->predict(drafter->forecasts[size - 1], contexts[size - 1], guesses, depths[size - 1], *noise);
        int parent = -1;
        double best = -1;
        for (int node = branches ? 0 : size - 1; node < size; ++node) {
            const Forecast& forecast = drafter->forecasts[node];
            if (depths[node] >= depth || forecast.offered == forecast.child_count) continue;
            const double probability = forecast.children[forecast.offered].share * probabilities[node];
            if (probability > best) best = probability, parent = node;
        }
        if (size > nodes || size == MOST_NODES || parent < 0 || best < floor) return drafter->forecast_count = size;
        Forecast& forecast = drafter->forecasts[parent];
        tokens[size] = forecast.children[forecast.offered++].token;
        lanes[size] = lattice_count ? lattices[0].lane_after(depths[parent], lanes[parent], tokens[size]) : -1;
        parents[size] = parent, depths[size] = depths[parent] + 1, probabilities[size] = best;
        sources[size] = forecast.sources_of(tokens[size]);
        contexts[size] = contexts[parent].extended(tokens[size]);
    }
}

// `tree` is [2, rows]: tokens and parents. `walk` is [2, steps]: the path's nodes and the token that each chose.
EXPORTED void observe(
    Drafter* drafter, const int* tree, const int* walk, int steps, const int* ids, const float* logits, int rows, int width
) {
    bool on_path[MOST_NODES] = {};
    for (int step = 0; step < steps; ++step) {
        on_path[walk[step]] = true;
        if (walk[step] < drafter->forecast_count) drafter->learn(drafter->forecasts[walk[step]], walk[steps + step]);
    }
    drafter->forecast_count = 0;
    Context contexts[MOST_NODES] = {drafter->matches.context};
    for (int node = 1; node < rows; ++node) contexts[node] = contexts[tree[rows + node]].extended(tree[node]);
    const auto add = [&](int node) { drafter->live_rows.add(contexts[node], ids + node * width, logits + node * width, width); };
    for (int node = rows - 1; node >= 0; --node) {
        if (!on_path[node]) add(node);
    }
    for (int step = 0; step < steps; ++step) add(walk[step]);
}
