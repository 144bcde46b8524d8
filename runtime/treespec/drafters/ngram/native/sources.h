// The three sources of candidate tokens: matches in the text, recycled logits, and the bundle's warm table.
#pragma once
#include "containers.h"
#include "features.h"

constexpr int MAX_TOKENS = (1 << 21) - 1;

// The last tokens of the text, or of a path through a draft.
struct Context {
    uint32_t tokens[16];  // the newest first. Each is stored plus one, so that 0 means no token

    Context extended(int token) const {
        Context longer;
        longer.tokens[0] = token + 1;
        memcpy(longer.tokens + 1, tokens, sizeof tokens - sizeof *tokens);
        return longer;
    }

    // Packs the last three tokens, or fewer for a higher index, as `ngram_keys` in warm_table.py does.
    uint64_t ngram_key(int order_index) const {
        uint64_t key = 0;
        for (int back = 0; back < features::ORDERS - 1 - order_index; ++back) key |= uint64_t{tokens[back]} << 21 * back;
        return key;
    }

    // Hashes the tokens that a pattern covers. A collision can do no worse than suggest a wrong token.
    uint64_t match_key(int pattern) const {
        const uint32_t* first = tokens + (pattern >= features::SUFFIXES);
        uint64_t key = (pattern + uint64_t{1}) << 32;
        for (int back = 0; back < features::PATTERN_LENGTHS[pattern]; ++back) {
            key = (key ^ key >> 29 ^ first[back]) * 0xBF58476D1CE4E5B9;
        }
        return key;
    }
};

// An index of the text: for each pattern, the tokens that followed its earlier occurrences.
class Matches {
public:
    Context context = {};

    bool holds(int token) const { return tokens_[(token & MAX_TOKENS) / 64] >> (token & 63) & 1; }

    // `written` is true for the model's own tokens, and false for the prompt's.
    void append(int token, bool written) {
        uint64_t keys[features::PATTERNS];
        for (int pattern = 0; pattern < features::PATTERNS; ++pattern) followers_.prefetch(keys[pattern] = context.match_key(pattern));
        for (uint64_t key : keys) {
            Followers& stored = followers_[key];
            Followers updated = {1, {{token, false, written}}};
            for (int rank = 0; rank < stored.size; ++rank) {
                if (stored.items[rank].token == token) updated.items[0].repeated = true;
                else if (updated.size < features::FOLLOWERS) updated.items[updated.size++] = stored.items[rank];
            }
            stored = updated;
        }
        tokens_[(token & MAX_TOKENS) / 64] |= uint64_t{1} << (token & 63);
        context = context.extended(token);
    }

    // Prefetches only the shortest patterns, since most look-ups get no further.
    void prefetch(const Context& of) const {
        for (int pattern = 0; pattern < features::PATTERNS; ++pattern) {
            if (features::PATTERN_LENGTHS[pattern] <= 3) followers_.prefetch(of.match_key(pattern));
        }
    }

    // Adds the followers of the longest matching suffix, and of the longest matching gapped pattern.
    void add_evidence(Evidence& evidence, const Context& of) {
        const int longest = add_longest(evidence, of, 0, features::SUFFIXES);
        add_longest(evidence, of, features::SUFFIXES, features::PATTERNS);
        evidence.add(OTHER, features::OTHER_BY_MATCH + longest);
    }

private:
    struct Followers {
        int size = 0;
        struct { int token; bool repeated, written; } items[features::FOLLOWERS];  // the most recent first
    };

    // Tries the patterns from `longest - 1` down to `first`, which is from short to long. Returns the last that matched.
    int add_longest(Evidence& evidence, const Context& of, int first, int longest) {
        const Followers* followers = nullptr;
        for (; longest > first; --longest) {
            const Followers* found = followers_.find(of.match_key(longest - 1));
            if (!found) break;
            followers = found;
        }
        for (int index = 0; followers && index < followers->size; ++index) {
            const auto [token, repeated, written] = followers->items[index];
            const int rank = index + (followers->size > 1);
            evidence.add(token, features::of_match(longest, rank, repeated, written));
        }
        return longest;
    }

    Map<Followers> followers_;
    uint64_t tokens_[MAX_TOKENS / 64 + 1] = {};  // a bit for each token that occurs in the text
};

struct Candidate {
    int token;
    double probability;
};

// The sort is stable, so of equally likely tokens the one that was suggested first wins.
inline void sort_descending(Candidate* candidates, int size) {
    for (int sorted = 1; sorted < size; ++sorted) {
        const Candidate moving = candidates[sorted];
        int place = sorted;
        for (; place > 0 && candidates[place - 1].probability < moving.probability; --place) candidates[place] = candidates[place - 1];
        candidates[place] = moving;
    }
}

// Merges the first `size` items of two descending lists, each of which ends in a probability of -1. Ties go to the first.
inline void merge_descending(Candidate* merged, int size, const Candidate* first, const Candidate* second) {
    for (int index = 0; index < size; ++index) {
        // Non-negative doubles compare as their bits do. Integers need no branch, and even a NaN stays above -1.
        int64_t first_bits, second_bits;
        memcpy(&first_bits, &first->probability, sizeof first_bits), memcpy(&second_bits, &second->probability, sizeof second_bits);
        const int takes_second = second_bits > first_bits;
        const Candidate* heads[] = {first, second};
        merged[index] = *heads[takes_second];
        first += 1 - takes_second, second += takes_second;
    }
}

// A moving average of the model's next-token distributions, which follows about the last MEMORY of them.
struct Average {
    static constexpr int MEMORY = 3, KEPT = MEMORY * WIDTH;
    int count = 0, size = 0;
    Candidate candidates[KEPT];  // descending

    // `row` is a distribution's top tokens, descending, and `ranks` gives each token's index in it.
    void add(const Candidate* row, int width, Numbering& ranks) {
        const double weight = 1.0 / (++count < MEMORY ? count : MEMORY);
        double added[1 + WIDTH] = {};  // by rank plus one, so that a token which the row lacks adds 0
        for (int rank = 0; rank < width; ++rank) added[1 + rank] = row[rank].probability * weight;
        // Two lists: the tokens that the average has, and then those that are new to it. Each list ends in a probability of -1.
        Candidate lists[KEPT + WIDTH + 2];
        const int old_size = size;
        int known = 0, end = old_size + 1;  // `known` has a bit for each entry of `added` that is no new token
        for (int index = 0; index < old_size; ++index) {
            const int place = 1 + ranks.find(candidates[index].token);
            lists[index] = {candidates[index].token, candidates[index].probability * (1 - weight) + added[place]};
            known |= 1 << place;
        }
        for (int rank = 0; rank < width; ++rank) {
            lists[end] = {row[rank].token, added[1 + rank]};
            end += !(known >> (1 + rank) & 1);
        }
        lists[old_size].probability = lists[end].probability = -1;
        if (known > 1) sort_descending(lists, old_size);
        merge_descending(candidates, size = end - 1 < KEPT ? end - 1 : KEPT, lists, lists + old_size + 1);
    }

    void add_evidence(Evidence& evidence, int order_index) const {
        const int first_feature = features::of_average(features::RECYCLED, order_index, count);
        for (int index = 0; index < size && index < WIDTH; ++index) {
            evidence.add(candidates[index].token, first_feature + features::bucket_of(candidates[index].probability));
        }
    }
};

// An average of the warm table. It never changes, so its evidence is worked out once.
struct WarmAverage {
    int size = 0;
    Evidence::Item items[WIDTH];  // with the features of order index 0

    void add_evidence(Evidence& evidence, int order_index) const {
        for (int index = 0; index < size; ++index) evidence.add(items[index].token, items[index].feature + order_index * features::PER_ORDER);
    }
};

// Averages of either kind, keyed by the last three, two, one and zero tokens.
template <typename Entry>
struct NgramTable : Map<Entry> {
    void prefetch(const Context& of) const {
        for (int order_index = 0; order_index < features::ORDERS - 1; ++order_index) Map<Entry>::prefetch(of.ngram_key(order_index));
    }

    // Uses the two longest n-grams that it knows. Shorter ones would add cost and no accuracy.
    void add_evidence(Evidence& evidence, const Context& of) {
        for (int order_index = 0, consulted = 0; order_index < features::ORDERS && consulted < 2; ++order_index) {
            if (const Entry* entry = this->find(of.ngram_key(order_index))) entry->add_evidence(evidence, order_index), ++consulted;
        }
    }
};

// What the model predicted after each n-gram, at any token that it has computed, rejected draft tokens included.
class RecycledLogits : public NgramTable<Average> {
public:
    explicit RecycledLogits(int capacity) : capacity_(capacity) {}

    // `ids` and `logits` are the top of one row, best first.
    void add(const Context& context, const int* ids, const float* logits, int width) {
        Candidate row[WIDTH];
        Numbering ranks;
        double total = 0;
        width = width < WIDTH ? width : WIDTH;
        for (int rank = 0; rank < width; ++rank) {
            ranks.number_of(row[rank].token = ids[rank]);
            total += row[rank].probability = exp(double{logits[rank]} - logits[0]);
        }
        for (int rank = 0; rank < width; ++rank) row[rank].probability /= total;
        for (int order_index = 0; order_index < features::ORDERS; ++order_index) (*this)[context.ngram_key(order_index)].add(row, width, ranks);
        if (size() > capacity_) drop_oldest(size() / 2);
    }

private:
    const int capacity_;
};
