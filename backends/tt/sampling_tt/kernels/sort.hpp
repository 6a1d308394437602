// Sorts a row's first few tokens into a list, for greedy rows, top-k and top-n logprobs.
//
// It guesses a floor from the summaries, collects the keys that reach it, and sorts those. If at least k keys reach
// a floor, the row's first k are among them, however that floor was chosen. If fewer do, it tries a lower one.
// So a poor guess costs time, but cannot change the result. Nothing here recurses, since the stack is tiny.
#pragma once

#include <functional>
#include <utility>

#include "reader.hpp"
#include "shell_sort.hpp"

namespace sampling {

// The value that would stand at `place` if the values were sorted from the highest down. It reorders them.
inline Order value_at_place(Order* values, uint32_t count, uint32_t place) {
    Order *low = values, *high = values + count - 1, *const wanted = values + place;
    while (low < high) {
        const Order pivot = *wanted;
        Order *left = low, *right = high;
        do {
            // The empty asm statements keep each loop to a load, a step and a branch.
            while (*left > pivot) asm("" : "+r"(++left));
            while (*right < pivot) asm("" : "+r"(--right));
            if (left <= right) std::swap(*left++, *right--);
        } while (left <= right);
        if (right < wanted) low = left;
        if (wanted < left) high = right;
    }
    return *wanted;
}

class Sorter {
public:
    // Sorts the first `count` keys that are less than `below` into list(), and returns how many there are. `count`
    // is at most kMostSorted. A caller who knows that the first floor was too high starts at a later `attempt`.
    [[gnu::noinline]] uint32_t sort_first(
        RowReader& row, uint32_t count, Key below = kHighestKey, uint32_t attempt = 0) {
        for (;; attempt++) {
            const Key floor = guess_floor(row, count, attempt);
            const uint32_t found = collect(row, floor, below, count, {});
            if (found == count || floor == kLowestKey) return sort_collected(found);
        }
    }

    // One part's share of sort_first's first attempt. All parts guess the same floor, so if they find `count` keys
    // between them, the best of those are the row's first.
    uint32_t sort_part(RowReader& row, uint32_t count, Part part) {
        return sort_collected(collect(row, guess_floor(row, count, 0), kHighestKey, count, part));
    }

    Key* list() { return list_; }

    // Whether the row that was last sorted has a NaN. Sorting looks at every block anyway.
    bool saw_nan() const { return saw_nan_; }

private:
    // The r-th highest of the blocks' bests is reached by at least r tokens, one in each of those blocks. Where the
    // bests are only upper bounds, penalties may have lowered some of those tokens, so half as many again are aimed at.
    // Some blocks then hold several, so it takes fewer blocks than tokens. Each further attempt aims at over twice as
    // many, and the last takes the whole row.
    [[gnu::noinline]] Key guess_floor(RowReader& row, uint32_t count, uint32_t attempt) {
        const uint32_t blocks = row.summaries.block_count(), spare = count / 2 + 8;
        const uint32_t tokens = ((count + (row.fetcher.may_be_below_summaries() ? spare : 0) + 4) << attempt) - 4;
        const uint32_t rank = std::max(count + attempt, 2 * tokens * blocks / (2 * blocks + tokens));
        Order* bests = block_bests_;
        uint32_t nans = 0;
        row.summaries.for_each_block(
            [&](uint32_t, const Record& record) { *bests++ = record.block.best, nans |= record.block.has_nan; });
        saw_nan_ = nans;
        if (rank > blocks) return kLowestKey;
        return std::max(floor_at(value_at_place(block_bests_, blocks, rank - 1)), kLowestKey);
    }

    // Gathers up to `wanted` keys in the list. Once it is full, it is kept as a heap with its lowest key on top, which
    // is then the floor: no key under that can be among the first any more.
    [[gnu::noinline]] uint32_t collect(RowReader& row, Key floor, Key below, uint32_t wanted, Part part) {
        uint32_t found = 0;
        for (row.start(floor, part); const uint32_t count = row.next();) {
            for (uint32_t i = 0; i < count; i++) {
                const Key key = row.key(i);
                if (key >= below) continue;
                if (found < wanted) {
                    list_[found++] = key;
                    if (found == wanted) make_heap(found);
                } else if (key > list_[0]) {
                    sink(0, key, wanted);
                }
            }
            if (found == wanted) row.raise_floor(list_[0]);
        }
        return found;
    }

    [[gnu::noinline]] uint32_t sort_collected(uint32_t found) {
        shell_sort(list_, found, std::greater<Key>());
        return found;
    }

    void make_heap(uint32_t size) {
        for (uint32_t place = size / 2; place--;) sink(place, list_[place], size);
    }

    // Puts `key` at `place` of the heap, or as far below it as it belongs.
    [[gnu::noinline]] void sink(uint32_t place, Key key, uint32_t size) {
        for (uint32_t child; (child = 2 * place + 1) < size; place = child) {
            child += child + 1 < size && list_[child + 1] < list_[child];
            if (key < list_[child]) break;
            list_[place] = list_[child];
        }
        list_[place] = key;
    }

    bool saw_nan_;
    alignas(16) Key list_[kMostSorted];  // A shard writes it straight into its offer.
    Order block_bests_[kMostBlocks];
};

}  // namespace sampling
