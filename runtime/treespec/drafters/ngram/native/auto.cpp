// The n-gram drafter of `--tree auto`: matches in the text, recycled logits and any neural drafter's predictions, all in
// one tree.
//
// The expected number of tokens in a round is the sum of the nodes' path probabilities. The tree grows best first, which
// maximises that sum at every size, so any prefix of it is the best tree of its size. features.h explains where the
// probabilities come from. tests/support/reference_auto has the same algorithm in Python, and must give the same trees.

#include "blend.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

constexpr int MAX_NODES = 128;

// AdaGrad's settings. Capping the accumulator keeps the step from shrinking to nothing, so that the weights can follow
// a change of text.
constexpr double STEP = 0.3, MAX_ACCUMULATOR = 30, MAX_WEIGHT = 20, NEGLIGIBLE_ERROR = 0.002;

// Returns the index of the first of the largest values, or -1 if all are negative.
inline int first_largest(const double* values, int size) {
    int first = -1;
    double largest = -1;
    for (int index = 0; index < size; ++index) {
        first = values[index] > largest ? index : first;
        largest = values[index] > largest ? values[index] : largest;
    }
    return first;
}

// The distribution of the token after one node, and the evidence from which it was estimated.
struct Prediction {
    int size;
    Candidate candidates[Evidence::MAX_CANDIDATES];  // the n-gram distribution, in the order of the evidence
    // The probability of each of `children`. It is -1 for OTHER, and for those that are in the tree already.
    double waiting[Evidence::MAX_CANDIDATES];
    int next;  // the index of the likeliest waiting child, or -1
    Evidence evidence;
    NeuralPrediction neural;  // it points into the caller's arrays, so it is valid only while the tree grows
    Blended blended;

    const Candidate* children() const { return blended.size ? blended.candidates : candidates; }
    int child_count() const { return blended.size ? blended.size : size; }

    // Most nodes get one child or none, so choosing them one at a time is cheaper than sorting them.
    void list_children() {
        for (int index = 0; index < child_count(); ++index) {
            waiting[index] = children()[index].token == OTHER ? -1 : children()[index].probability;
        }
        next = first_largest(waiting, child_count());
    }

    void take_child() {
        waiting[next] = -1;
        next = first_largest(waiting, child_count());
    }

    // Returns the sources that suggested a token, as the flags of `Source` in core/tree.py.
    int sources_of(int token) const {
        int sources = 0;
        for (int index = 0; index < evidence.size; ++index) {
            const auto [suggested, feature] = evidence.items[index];
            const int source = (feature >= features::MATCHES) + (feature >= features::RECYCLED) + 2 * (feature >= features::WARM);
            sources |= -(suggested == token) & source;
        }
        for (int rank = 0; rank < neural.size; ++rank) sources |= 8 * (neural.ids[rank] == token && neural.log_probs[rank] > DEAD / 2);
        return sources;
    }
};

// What the drafter knows of one sequence.
struct Text {
    Matches matches;
    List<Context> prompt_contexts;  // the context that ends at each token of the prompt
};

// What the drafter has learned, which all of a model's sequences share.
struct Tables {
    RecycledLogits recycled;
    NgramTable<WarmAverage> warm;
    double weights[features::COUNT], accumulators[features::COUNT];
    Blend blend;

    explicit Tables(int max_ngrams) : recycled(max_ngrams) {}

    void predict(
        Prediction& prediction, Matches& matches, const Context& context, const NeuralPrediction& neural, int depth, const Noise& noise
    ) {
        Evidence& evidence = prediction.evidence;
        prediction.neural = neural;
        evidence.size = prediction.blended.size = 0;
        matches.add_evidence(evidence, context);
        recycled.add_evidence(evidence, context);
        warm.add_evidence(evidence, context);
        evidence.add(OTHER, features::OTHER_BIAS);
        weigh(prediction, matches);
        if (neural.source != NO_DRAFTER || noise.scale > 0) {
            Candidate sorted[Evidence::MAX_CANDIDATES];
            memcpy(sorted, prediction.candidates, prediction.size * sizeof(Candidate));
            sort_descending(sorted, prediction.size);
            blend.predict(prediction.blended, sorted, prediction.size, neural, depth, noise);
        }
        prediction.list_children();
    }

    // Lists the evidence's candidates, gives those that occur in the text the feature IN_TEXT, and takes the softmax.
    void weigh(Prediction& prediction, const Matches& matches) {
        Evidence& evidence = prediction.evidence;
        Candidate* candidates = prediction.candidates;
        Numbering numbering;
        double scores[Evidence::MAX_CANDIDATES] = {}, total = 0;
        int items = evidence.size;
        for (int index = 0; index < items; ++index) {
            const auto [token, feature] = evidence.items[index];
            const int number = numbering.number_of(token);
            candidates[number].token = token, scores[number] += weights[feature];
        }
        const int size = prediction.size = numbering.size;
        for (int index = 0; index < size; ++index) {
            // To avoid a branch, the item is always written. It is kept only if `items` then grows.
            const int is_in_text = matches.holds(candidates[index].token);
            const double added[] = {0, weights[features::IN_TEXT]};
            evidence.items[items] = {candidates[index].token, features::IN_TEXT};
            items += is_in_text, scores[index] += added[is_in_text];
        }
        evidence.size = items;
        for (int index = 0; index < size; ++index) total += candidates[index].probability = exp(scores[index]);
        for (int index = 0; index < size; ++index) candidates[index].probability *= 1 / total;
    }

    // Takes one AdaGrad step towards the token that the model wrote.
    void learn(const Prediction& prediction, int written) {
        if (prediction.blended.size) blend.learn(prediction.blended, written);
        Numbering numbering;
        for (int index = 0; index < prediction.size; ++index) numbering.number_of(prediction.candidates[index].token);
        const int outcome = numbering.find(written) < 0 ? OTHER : written;
        for (int index = 0; index < prediction.evidence.size; ++index) {
            const auto [token, feature] = prediction.evidence.items[index];
            const double error = (token == outcome) - prediction.candidates[numbering.find(token)].probability;
            if (fabs(error) <= NEGLIGIBLE_ERROR) continue;
            accumulators[feature] = fmin(accumulators[feature] + error * error, MAX_ACCUMULATOR);
            const double weight = weights[feature] + STEP * error / sqrt(accumulators[feature]);
            if (fabs(weight) < MAX_WEIGHT) weights[feature] = weight;
        }
    }
};

struct Limits {
    int nodes, depth, branches;
    double min_probability;
    Noise noise;
};

// A tree, and the prediction that was made at each of its nodes. The caller owns its memory.
struct Draft {
    int tokens[MAX_NODES], parents[MAX_NODES], depths[MAX_NODES], sources[MAX_NODES];
    double probabilities[MAX_NODES];
    Prediction predictions[MAX_NODES];
};

EXPORTED int treespec_feature_count() { return features::COUNT; }
EXPORTED int treespec_draft_size() { return sizeof(Draft); }

// `calibration` is [2, features::COUNT], the weights and their accumulators, or null for the initial ones. The other
// arrays are those of `WarmTable` in warm_table.py.
EXPORTED Tables* treespec_create_tables(
    int max_ngrams, const double* calibration, int key_count, const uint64_t* keys, const int* counts, const int* tokens,
    const float* probabilities
) {
    Tables* tables = new (allocated(malloc(sizeof(Tables)))) Tables(max_ngrams);
    for (int feature = 0; feature < features::COUNT; ++feature) {
        tables->weights[feature] = calibration ? calibration[feature] : features::initial_weight(feature);
        tables->accumulators[feature] = calibration ? calibration[features::COUNT + feature] : 1;
    }
    for (int key = 0; key < key_count; ++key) {
        WarmAverage& average = tables->warm[keys[key]] = {};
        const int first_feature = features::of_average(features::WARM, 0, counts[key]);
        for (int index = key * WIDTH; index < (key + 1) * WIDTH; ++index) {
            if (tokens[index] >= 0) average.items[average.size++] = {tokens[index], first_feature + features::bucket_of(probabilities[index])};
        }
    }
    return tables;
}

EXPORTED void treespec_read_calibration(const Tables* tables, double* calibration) {
    memcpy(calibration, tables->weights, sizeof tables->weights);
    memcpy(calibration + features::COUNT, tables->accumulators, sizeof tables->accumulators);
}

EXPORTED void treespec_destroy_tables(Tables* tables) {
    tables->~Tables();
    free(tables);
}

EXPORTED Text* treespec_create_text(const int* prompt, int count) {
    Text* text = new (allocated(malloc(sizeof(Text)))) Text;
    for (int position = 0; position < count; ++position) {
        text->matches.append(prompt[position], false);
        text->prompt_contexts.append() = text->matches.context;
    }
    return text;
}

EXPORTED void treespec_extend_text(Text* text, const int* tokens, int count) {
    for (int index = 0; index < count; ++index) text->matches.append(tokens[index], true);
}

EXPORTED void treespec_destroy_text(Text* text) {
    text->~Text();
    free(text);
}

// Recycles the logits of the prompt's tokens from position `start` on. `ids` and `logits` are [rows, width].
EXPORTED void treespec_observe_prompt(Tables* tables, Text* text, int start, const int* ids, const float* logits, int rows, int width) {
    for (int row = 0; row < rows; ++row) {
        tables->recycled.add(text->prompt_contexts[start + row], ids + row * width, logits + row * width, width);
    }
}

// Grows a tree in `draft`, and returns its size. It changes neither the tables nor the text.
EXPORTED int treespec_propose(
    Tables* tables, Text* text, const Limits* limits, const BeamSearchResult* results, int result_count, Draft* draft
) {
    int *tokens = draft->tokens, *parents = draft->parents, *depths = draft->depths, *sources = draft->sources;
    double* probabilities = draft->probabilities;
    int beams[MAX_NODES];  // the beam of the first result that follows each node's path, or -1
    Context contexts[MAX_NODES];
    double offers[MAX_NODES];  // the path probability of each node's best waiting child, or -1
    const auto offer_child_of = [&](int node) {
        const Prediction& prediction = draft->predictions[node];
        offers[node] = depths[node] < limits->depth && prediction.next >= 0 ? prediction.waiting[prediction.next] * probabilities[node] : -1;
    };
    beams[0] = 0, contexts[0] = text->matches.context;
    tokens[0] = contexts[0].tokens[0] - 1, parents[0] = -1, depths[0] = 0, probabilities[0] = 1, sources[0] = 0;
    for (int size = 1;; ++size) {
        const int newest = size - 1;
        NeuralPrediction neural;
        for (int index = 0; index < result_count; ++index) {
            if (results[index].prediction_for(neural, depths[newest], beams[newest])) break;
        }
        tables->predict(draft->predictions[newest], text->matches, contexts[newest], neural, depths[newest], limits->noise);
        offer_child_of(newest);

        const int parent = first_largest(offers, size);
        if (size > limits->nodes || size == MAX_NODES || parent < 0 || offers[parent] < limits->min_probability) return size;
        Prediction& prediction = draft->predictions[parent];
        tokens[size] = prediction.children()[prediction.next].token;
        const Context& context = contexts[size] = contexts[parent].extended(tokens[size]);
        text->matches.prefetch(context), tables->recycled.prefetch(context), tables->warm.prefetch(context);
        prediction.take_child();
        beams[size] = result_count ? results[0].beam_after(depths[parent], beams[parent], tokens[size]) : -1;
        parents[size] = parent, depths[size] = depths[parent] + 1, probabilities[size] = offers[parent];
        sources[size] = prediction.sources_of(tokens[size]);
        if (limits->branches) offer_child_of(parent);
        else offers[parent] = -1;
    }
}

// Learns from a round. The first `predicted` nodes of the verified tree are those of `draft`. `tree` is [2, rows], the
// tokens and their parents. `accepted` is [2, steps], the path's nodes and the token that was sampled at each.
EXPORTED void treespec_observe(
    Tables* tables, Text* text, const Draft* draft, int predicted, const int* tree, const int* accepted, int steps,
    const int* ids, const float* logits, int rows, int width
) {
    bool on_path[MAX_NODES] = {};
    for (int step = 0; step < steps; ++step) {
        on_path[accepted[step]] = true;
        if (accepted[step] < predicted) tables->learn(draft->predictions[accepted[step]], accepted[steps + step]);
    }
    Context contexts[MAX_NODES];
    contexts[0] = text->matches.context;
    for (int node = 1; node < rows; ++node) contexts[node] = contexts[tree[rows + node]].extended(tree[node]);
    // The logits of rejected nodes are recycled too. The accepted ones go in last, where an average weighs them most.
    const auto recycle = [&](int node) { tables->recycled.add(contexts[node], ids + node * width, logits + node * width, width); };
    for (int node = rows - 1; node >= 0; --node) {
        if (!on_path[node]) recycle(node);
    }
    for (int step = 0; step < steps; ++step) recycle(accepted[step]);
}
