// The containers that the drafter needs, for plain data only. They stand in for the C++ standard library, which the
// install would have to compile first, at a cost of minutes.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

inline void* operator new(size_t, void* place) { return place; }

inline void* allocated(void* memory) {
    if (!memory) abort();
    return memory;
}

template <typename Item>
class List {
public:
    List() = default;
    List(const List&) = delete;
    ~List() { free(items_); }

    int size() const { return size_; }
    Item& operator[](int index) { return items_[index]; }

    Item& append() {
        if (size_ == room_) items_ = static_cast<Item*>(allocated(realloc(items_, (room_ = 2 * room_ + 64) * sizeof(Item))));
        return *new (items_ + size_++) Item;
    }

    void drop_first(int count) { memmove(items_, items_ + count, (size_ -= count) * sizeof(Item)); }

private:
    Item* items_ = nullptr;
    int size_ = 0, room_ = 0;
};

// A hash map that keeps its entries in the order of their insertion. Adding a key may move the values.
template <typename Value>
class Map {
public:
    Map() = default;
    Map(const Map&) = delete;
    ~Map() { free(slots_); }

    int size() const { return entries_.size(); }

    Value* find(uint64_t key) {
        const int entry = slot_of(key).entry;
        return entry ? &entries_[entry - 1].value : nullptr;
    }

    // A new value is default-initialised, so that a large one need not be filled with zeros.
    Value& operator[](uint64_t key) {
        if (2 * size() >= slot_count_) double_slots();
        Slot& slot = slot_of(key);
        if (!slot.entry) {
            entries_.append().key = key;
            slot = {hash_of(key), size()};
        }
        return entries_[slot.entry - 1].value;
    }

    // Starts to load the key's slot, so that several look-ups wait for memory together.
    void prefetch(uint64_t key) const { __builtin_prefetch(slots_ + (hash_of(key) & (slot_count_ - 1))); }

    void drop_oldest(int count) {
        if (count == 0) return;
        entries_.drop_first(count);
        free(slots_);
        slots_ = empty_slots(slot_count_);
        for (int entry = 0; entry < size(); ++entry) slot_of(entries_[entry].key) = {hash_of(entries_[entry].key), entry + 1};
    }

private:
    struct Entry {
        uint64_t key;
        Value value;
    };

    struct Slot {
        uint32_t hash;  // so that a look-up need not read the entries of other keys
        int entry;  // counted from 1, or 0 in an empty slot
    };

    static uint32_t hash_of(uint64_t key) { return (key ^ key >> 32) * 0x9E3779B97F4A7C15 >> 32; }
    static Slot* empty_slots(int count) { return static_cast<Slot*>(allocated(calloc(count, sizeof(Slot)))); }

    // The slot that holds the key's entry, or else the empty one where it belongs.
    Slot& slot_of(uint64_t key) {
        const uint32_t hash = hash_of(key);
        for (uint32_t index = hash;; ++index) {
            Slot& slot = slots_[index & (slot_count_ - 1)];
            if (!slot.entry || (slot.hash == hash && entries_[slot.entry - 1].key == key)) return slot;
        }
    }

    void double_slots() {
        Slot* doubled = empty_slots(2 * slot_count_);
        for (const Slot* slot = slots_; slot < slots_ + slot_count_; ++slot) {
            uint32_t index = slot->hash;
            while (slot->entry && doubled[index & (2 * slot_count_ - 1)].entry) ++index;
            if (slot->entry) doubled[index & (2 * slot_count_ - 1)] = *slot;
        }
        free(slots_);
        slots_ = doubled, slot_count_ *= 2;
    }

    List<Entry> entries_;
    int slot_count_ = 1024;
    Slot* slots_ = empty_slots(slot_count_);
};

// Gives up to 62 distinct tokens the numbers 0, 1, ... in the order in which they first appear. A branch on whether a
// token is new would be mispredicted half the time, so the code branches only on a hash collision.
class Numbering {
public:
    int size = 0;

    int number_of(int token) {
        uint8_t& slot = slot_of(token);
        const int is_new = !slot, number = slot | (-is_new & (size + 1));
        tokens_[number] = token, size += is_new, slot = number;
        return number - 1;
    }

    // -1 for a token that has no number.
    int find(int token) { return slot_of(token) - 1; }

private:
    uint8_t& slot_of(int token) {
        tokens_[0] = token;  // so that an empty slot ends the search as the token's own does
        uint32_t index = token * 0x9E3779B9 >> 22;
        while (tokens_[slots_[index]] != token) index = (index + 1) % sizeof slots_;
        return slots_[index];
    }

    uint8_t slots_[1024] = {};  // a token's number plus one, or 0
    int tokens_[64];  // indexed by a slot's value
};
