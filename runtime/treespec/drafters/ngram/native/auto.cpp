// `--tree auto` at a GPU's pace. It is the twin of auto.py and calibration.py, and tests hold it to the same trees.

#include "blend.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

constexpr int MOST_NODES = 128;

// The index of the first of the largest values, or -1 if none is 0 or more.
inline int first_largest(const double* values, int size) {
    int first = -1;
    double largest = -1;
    for (int index = 0; index < size; ++index) {
        first = values[index] > largest ? index : first;
        largest = values[index] > largest ? values[index] : largest;
    }
    return first;
}

// What one node's evidence says of the next token.
struct Forecast {
    int size;
    Share candidates[Evidence::MOST_CANDIDATES];  // with their probabilities, in the order of the evidence, OTHER among them
    // The probabilities of the blend's candidates, or else of those. OTHER and the children that the tree has are -1.
    double waiting[Evidence::MOST_CANDIDATES];
    int next;  // the index of the likeliest of them, or -1
    Evidence evidence;
    Guesses guesses;  // valid during `propose`
    Blended blended;

    const Share* children() const { return blended.size ? blended.candidates : candidates; }
    int child_count() const { return blended.size ? blended.size : size; }

    // Most nodes get one child or none, so choosing them one at a time is cheaper than sorting them.
    void list_children() {
        for (int index = 0; index < child_count(); ++index) waiting[index] = children()[index].token == OTHER ? -1 : children()[index].share;
        next = first_largest(waiting, child_count());
    }

    void take_child() {
        waiting[next] = -1;
        next = first_largest(waiting, child_count());
    }

    // As the flags of Source in tree.py.
    int sources_of(int token) const {
        int sources = 0;
        for (int index = 0; index < evidence.size; ++index) {
            const auto [suggested, kind] = evidence.items[index];
            const int source = (kind >= kinds::MATCHES) + (kind >= kinds::LIVE_ROWS) + 2 * (kind >= kinds::WARM_ROWS);
            sources |= -(suggested == token) & source;
        }
        for (int rank = 0; rank < guesses.size; ++rank) sources |= 8 * (guesses.ids[rank] == token && guesses.log_probs[rank] > DEAD / 2);
        return sources;
    }
};

struct Drafter {
    LiveRows live_rows;
    RowTable<WarmRow> warm_rows;
    Matches matches;
    List<Context> prompt_contexts;
    double weights[kinds::COUNT], experience[kinds::COUNT];
    Blend blend;
    Forecast forecasts[MOST_NODES];  // for each node of the tree last proposed
    int forecast_count = 0;

    Drafter(int live_keys, const double* blend_weights) : live_rows(live_keys), blend(blend_weights) {}

    void prefetch(const Context& context) const { matches.prefetch(context), live_rows.prefetch(context), warm_rows.prefetch(context); }

    void predict(Forecast& forecast, const Context& context, const Guesses& guesses, int depth, const Noise& noise) {
        Evidence& evidence = forecast.evidence;
        forecast.guesses = guesses;
        evidence.size = forecast.blended.size = 0;
        matches.add_evidence(evidence, context);
        live_rows.add_evidence(evidence, context);
        warm_rows.add_evidence(evidence, context);
        evidence.add(OTHER, kinds::NOTHING);
        weigh(forecast);
        if (guesses.source != NO_NETWORK || noise.scale > 0) {
            Share falling[Evidence::MOST_CANDIDATES];
            memcpy(falling, forecast.candidates, forecast.size * sizeof(Share));
            sort_falling(falling, forecast.size);
            blend.predict(forecast.blended, falling, forecast.size, guesses, depth, noise);
        }
        forecast.list_children();
    }

    // Finds the evidence's candidates, adds the evidence that a candidate is in the text, and takes the softmax.
    void weigh(Forecast& forecast) {
        Evidence& evidence = forecast.evidence;
        Share* candidates = forecast.candidates;
        Numbering numbering;
        double scores[Evidence::MOST_CANDIDATES] = {}, total = 0;
        int items = evidence.size;
        for (int index = 0; index < items; ++index) {
            const auto [token, kind] = evidence.items[index];
            const int number = numbering.number_of(token);
            candidates[number].token = token, scores[number] += weights[kind];
        }
        const int size = forecast.size = numbering.size;
        for (int index = 0; index < size; ++index) {
            const int is_in_text = matches.holds(candidates[index].token);
            const double added[] = {0, weights[kinds::IN_TEXT]};
            evidence.items[items] = {candidates[index].token, kinds::IN_TEXT};  // which counts only if `items` grows
            items += is_in_text, scores[index] += added[is_in_text];
        }
        evidence.size = items;
        for (int index = 0; index < size; ++index) total += candidates[index].share = exp(scores[index]);
        for (int index = 0; index < size; ++index) candidates[index].share *= 1 / total;
    }

    void learn(const Forecast& forecast, int written) {
        if (forecast.blended.size) blend.learn(forecast.blended, written);
        Numbering numbering;
        for (int index = 0; index < forecast.size; ++index) numbering.number_of(forecast.candidates[index].token);
        const int outcome = numbering.find(written) < 0 ? OTHER : written;
        for (int index = 0; index < forecast.evidence.size; ++index) {
            const auto [token, kind] = forecast.evidence.items[index];
            const double error = (token == outcome) - forecast.candidates[numbering.find(token)].share;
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
        WarmRow& row = drafter->warm_rows[keys[key]] = {};
        const int first_kind = kinds::of_rows(kinds::WARM_ROWS, 0, counts[key]);
        for (int index = key * WIDTH; index < (key + 1) * WIDTH; ++index) {
            if (tokens[index] >= 0) row.items[row.size++] = {tokens[index], first_kind + kinds::of_share(shares[index])};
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
        drafter->prompt_contexts.append() = drafter->matches.context;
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

struct Limits {
    int nodes, depth, branches;
    double floor;
    Noise noise;
};

struct Tree {
    int tokens[MOST_NODES], parents[MOST_NODES], depths[MOST_NODES], sources[MOST_NODES];
    double probabilities[MOST_NODES];
};

// Fills the tree, and returns its size.
EXPORTED int propose(Drafter* drafter, const Limits* limits, const Lattice* lattices, int lattice_count, Tree* tree) {
    int *tokens = tree->tokens, *parents = tree->parents, *depths = tree->depths, *sources = tree->sources;
    double* probabilities = tree->probabilities;
    int lanes[MOST_NODES];
    Context contexts[MOST_NODES];
    double offers[MOST_NODES];  // the probability of the path to each node's next child, or -1
    const auto offer_child_of = [&](int node) {
        const Forecast& forecast = drafter->forecasts[node];
        offers[node] = depths[node] < limits->depth && forecast.next >= 0 ? forecast.waiting[forecast.next] * probabilities[node] : -1;
    };
    lanes[0] = 0, contexts[0] = drafter->matches.context;
    tokens[0] = contexts[0].tokens[0] - 1, parents[0] = -1, depths[0] = 0, probabilities[0] = 1, sources[0] = 0;
    for (int size = 1;; ++size) {
        Guesses guesses;
        for (int index = 0; index < lattice_count; ++index) {
            if (lattices[index].guesses_for(guesses, depths[size - 1], lanes[size - 1])) break;
        }
        drafter->predict(drafter->forecasts[size - 1], contexts[size - 1], guesses, depths[size - 1], limits->noise);
        offer_child_of(size - 1);
        const int parent = first_largest(offers, size);
        if (size > limits->nodes || size == MOST_NODES || parent < 0 || offers[parent] < limits->floor) return drafter->forecast_count = size;
        Forecast& forecast = drafter->forecasts[parent];
        tokens[size] = forecast.children()[forecast.next].token;
        drafter->prefetch(contexts[size] = contexts[parent].extended(tokens[size]));
        forecast.take_child();
        lanes[size] = lattice_count ? lattices[0].lane_after(depths[parent], lanes[parent], tokens[size]) : -1;
        parents[size] = parent, depths[size] = depths[parent] + 1, probabilities[size] = offers[parent];
        sources[size] = forecast.sources_of(tokens[size]);
        if (limits->branches) offer_child_of(parent);
        else offers[parent] = -1;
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
    Context contexts[MOST_NODES];
    contexts[0] = drafter->matches.context;
    for (int node = 1; node < rows; ++node) contexts[node] = contexts[tree[rows + node]].extended(tree[node]);
    const auto add = [&](int node) { drafter->live_rows.add(contexts[node], ids + node * width, logits + node * width, width); };
    for (int node = rows - 1; node >= 0; --node) {
        if (!on_path[node]) add(node);
    }
    for (int step = 0; step < steps; ++step) add(walk[step]);
}
