// The sources of evidence: twins of contexts.py, kinds.py, matches.py, recycled.py and warm.py, which explain them.
#pragma once
#include <math.h>

#include "containers.h"

constexpr int OTHER = -1, WIDTH = 10, MAX_TOKENS = (1 << 21) - 1;

namespace kinds {

constexpr int SUFFIXES = 7, PATTERNS = 9, FOLLOWERS = 3, ORDERS = 4;
constexpr int PATTERN_LENGTHS[PATTERNS] = {16, 10, 6, 4, 3, 2, 1, 4, 2};  // the last two are gapped
constexpr double SHARE_EDGES[] = {0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9};
constexpr int PER_MATCH = (FOLLOWERS + 1) * 4, PER_COUNT = 10, PER_ORDER = 4 * PER_COUNT;
constexpr int IN_TEXT = 0, NOTHING = 1, NOTHING_BY_MATCH = 2, MATCHES = NOTHING_BY_MATCH + SUFFIXES + 1;
constexpr int LIVE_ROWS = MATCHES + PATTERNS * PER_MATCH, WARM_ROWS = LIVE_ROWS + ORDERS * PER_ORDER;
constexpr int COUNT = WARM_ROWS + ORDERS * PER_ORDER;

inline int of_rows(int table, int order_index, int rows) {
    return table + order_index * PER_ORDER + ((rows >= 2) + (rows >= 4) + (rows >= 16)) * PER_COUNT;
}

// What a share adds to the kind that `of_rows` gives.
inline int of_share(double share) {
    int edges = 0;
    for (double edge : SHARE_EDGES) edges += share >= edge;
    return edges;
}

}  // namespace kinds

struct Evidence {
    static constexpr int MOST_CANDIDATES = 2 * kinds::FOLLOWERS + 4 * WIDTH + 1;
    int size = 0;
    struct Item { int token, kind; } items[2 * MOST_CANDIDATES + 1];

    void add(int token, int kind) { items[size++] = {token, kind}; }
};

struct Context {
    uint32_t tokens[16];  // each plus one, the newest first

    Context extended(int token) const {
        Context longer;
        longer.tokens[0] = token + 1;
        memcpy(longer.tokens + 1, tokens, sizeof tokens - sizeof *tokens);
        return longer;
    }

    uint64_t row_key(int order_index) const {
        uint64_t key = 0;
        for (int back = 0; back < kinds::ORDERS - 1 - order_index; ++back) key |= uint64_t{tokens[back]} << 21 * back;
        return key;
    }

    // A hash, where Python has the tokens themselves. A collision could only spoil a guess.
    uint64_t match_key(int pattern) const {
        const uint32_t* first = tokens + (pattern >= kinds::SUFFIXES);
        uint64_t key = (pattern + uint64_t{1}) << 32;
        for (int back = 0; back < kinds::PATTERN_LENGTHS[pattern]; ++back) {
            key = (key ^ key >> 29 ^ first[back]) * 0xBF58476D1CE4E5B9;
        }
        return key;
    }
};

class Matches {
public:
    Context context = {};

    void clear() {
        context = {};
        followers_.drop_oldest(followers_.size());
        memset(tokens_, 0, sizeof tokens_);
    }

    bool holds(int token) const { return tokens_[(token & MAX_TOKENS) / 64] >> (token & 63) & 1; }

    void append(int token, bool written) {
        uint64_t keys[kinds::PATTERNS];
        for (int pattern = 0; pattern < kinds::PATTERNS; ++pattern) followers_.prefetch(keys[pattern] = context.match_key(pattern));
        for (uint64_t key : keys) {
            Followers& stored = followers_[key];
            Followers updated = {1, {{token, false, written}}};
            for (int rank = 0; rank < stored.size; ++rank) {
                if (stored.items[rank].token == token) updated.items[0].repeated = true;
                else if (updated.size < kinds::FOLLOWERS) updated.items[updated.size++] = stored.items[rank];
            }
            stored = updated;
        }
        tokens_[(token & MAX_TOKENS) / 64] |= uint64_t{1} << (token & 63);
        context = context.extended(token);
    }

    // For the shortest matches, which most look-ups end with.
    void prefetch(const Context& of) const {
        for (int pattern = 0; pattern < kinds::PATTERNS; ++pattern) {
            if (kinds::PATTERN_LENGTHS[pattern] <= 3) followers_.prefetch(of.match_key(pattern));
        }
    }

    void add_evidence(Evidence& evidence, const Context& of) {
        const int longest = add_longest(evidence, of, 0, kinds::SUFFIXES);
        add_longest(evidence, of, kinds::SUFFIXES, kinds::PATTERNS);
        evidence.add(OTHER, kinds::NOTHING_BY_MATCH + longest);
    }

private:
    struct Followers {
        int size = 0;
        struct { int token; bool repeated, written; } items[kinds::FOLLOWERS];  // the most recent first
    };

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
            evidence.add(token, kinds::MATCHES + longest * kinds::PER_MATCH + rank * 4 + repeated * 2 + written);
        }
        return longest;
    }

    Map<Followers> followers_;
    uint64_t tokens_[MAX_TOKENS / 64 + 1] = {};  // a bit for each
};

struct Share {
    int token;
    double share;
};

// Stable, so that ties fall as they do in Python.
inline void sort_falling(Share* shares, int size) {
    for (int sorted = 1; sorted < size; ++sorted) {
        const Share moving = shares[sorted];
        int place = sorted;
        for (; place > 0 && shares[place - 1].share < moving.share; --place) shares[place] = shares[place - 1];
        shares[place] = moving;
    }
}

// Takes the largest of two falling lists, which each end in a share of -1. Of equals, the first list's comes first.
inline void merge_falling(Share* merged, int size, const Share* first, const Share* second) {
    for (int index = 0; index < size; ++index) {
        // Shares compare as their bits do. With integers there is no branch to mispredict, and a NaN stays above -1.
        int64_t first_bits, second_bits;
        memcpy(&first_bits, &first->share, sizeof first_bits), memcpy(&second_bits, &second->share, sizeof second_bits);
        const int takes_second = second_bits > first_bits;
        const Share* heads[] = {first, second};
        merged[index] = *heads[takes_second];
        first += 1 - takes_second, second += takes_second;
    }
}

// A running average of rows.
struct Average {
    static constexpr int MEMORY = 3, KEPT = MEMORY * WIDTH;
    int count = 0, size = 0;
    Share shares[KEPT];  // falling

    // `row` is falling, and `ranks` numbers its tokens.
    void add(const Share* row, int width, Numbering& ranks) {
        const double weight = 1.0 / (++count < MEMORY ? count : MEMORY);
        double added[1 + WIDTH] = {};  // by rank plus one, so that a token which the row lacks adds 0
        for (int rank = 0; rank < width; ++rank) added[1 + rank] = row[rank].share * weight;
        // The tokens that it has, and then those that are new to it. Each list ends in a share of -1.
        Share lists[KEPT + WIDTH + 2];
        const int old_size = size;
        int known = 0, end = old_size + 1;  // `known` has a bit for each of `added`
        for (int index = 0; index < old_size; ++index) {
            const int place = 1 + ranks.find(shares[index].token);
            lists[index] = {shares[index].token, shares[index].share * (1 - weight) + added[place]};
            known |= 1 << place;
        }
        for (int rank = 0; rank < width; ++rank) {
            lists[end] = {row[rank].token, added[1 + rank]};
            end += !(known >> (1 + rank) & 1);
        }
        lists[old_size].share = lists[end].share = -1;
        if (known > 1) sort_falling(lists, old_size);
        merge_falling(shares, size = end - 1 < KEPT ? end - 1 : KEPT, lists, lists + old_size + 1);
    }

    void add_evidence(Evidence& evidence, int order_index) const {
        const int first_kind = kinds::of_rows(kinds::LIVE_ROWS, order_index, count);
        for (int index = 0; index < size && index < WIDTH; ++index) {
            evidence.add(shares[index].token, first_kind + kinds::of_share(shares[index].share));
        }
    }
};

// An average of the warm table. It never changes, so its evidence is worked out once.
struct WarmRow {
    int size = 0;
    Evidence::Item items[WIDTH];  // with the kinds of order index 0

    void add_evidence(Evidence& evidence, int order_index) const {
        for (int index = 0; index < size; ++index) evidence.add(items[index].token, items[index].kind + order_index * kinds::PER_ORDER);
    }
};

// Rows of either kind, by the last three, two, one and no tokens.
template <typename Row>
struct RowTable : Map<Row> {
    void prefetch(const Context& of) const {
        for (int order_index = 0; order_index < kinds::ORDERS - 1; ++order_index) Map<Row>::prefetch(of.row_key(order_index));
    }

    void add_evidence(Evidence& evidence, const Context& of) {
        for (int order_index = 0, consulted = 0; order_index < kinds::ORDERS && consulted < 2; ++order_index) {
            if (const Row* row = this->find(of.row_key(order_index))) row->add_evidence(evidence, order_index), ++consulted;
        }
    }
};

class LiveRows : public RowTable<Average> {
public:
    explicit LiveRows(int capacity) : capacity_(capacity) {}

    // `ids` and `logits` are a row's best, falling.
    void add(const Context& context, const int* ids, const float* logits, int width) {
        Share row[WIDTH];
        Numbering ranks;
        double total = 0;
        width = width < WIDTH ? width : WIDTH;
        for (int rank = 0; rank < width; ++rank) {
            ranks.number_of(row[rank].token = ids[rank]);
            total += row[rank].share = exp(double{logits[rank]} - logits[0]);
        }
        for (int rank = 0; rank < width; ++rank) row[rank].share /= total;
        for (int order_index = 0; order_index < kinds::ORDERS; ++order_index) (*this)[context.row_key(order_index)].add(row, width, ranks);
        if (size() > capacity_) drop_oldest(size() / 2);
    }

private:
    const int capacity_;
};
