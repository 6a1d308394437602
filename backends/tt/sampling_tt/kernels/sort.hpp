// Sorts a row's first few tokens into a list, for greedy rows, top-k and top-n logprobs.
//
// It guesses a floor from the summaries, collects the keys that reach it, and sorts those. If at least k keys reach
// a floor, the row's first k are among them, however that floor was chosen. If fewer do, it tries a lower one.
// So a poor guess costs time, but cannot change the result.
#pragma once

#include <algorithm>
#include <functional>

#include "reader.hpp"

namespace sampling {

class Sorter {
public:
    // Sorts the first `count` keys that are less than `below` into list(), and returns how many there are. `count`
    // is at most kMostSorted. A caller who knows that the first floor was too high starts at a later `attempt`.
    [[gnu::noinline]] uint32_t sort_first(
        RowReader& row, uint32_t count, Key below = kHighestKey, uint32_t attempt = 0) {
        for (;; attempt++) {
            const Key floor = guess_floor(row, count, attempt);
            const uint32_t found = collect(row, floor, below, count, {});
            if (found >= count || floor == kLowestKey) return sort_collected(found, count);
        }
    }

    // One part's share of sort_first's first attempt. All parts guess the same floor, so if they find `count` keys
    // between them, the best of those are the row's first.
    uint32_t sort_part(RowReader& row, uint32_t count, Part part) {
        return sort_collected(collect(row, guess_floor(row, count, 0), kHighestKey, count, part), count);
    }

    Key* list() { return list_; }

private:
    // The k-th highest of the blocks' bests is reached by at least k tokens, one in each of those blocks. Where the
    // bests are only upper bounds, penalties may have lowered some of those tokens, so half as many again are taken.
    // Each further attempt takes a little over twice as many blocks, and the last takes the whole row.
    Key guess_floor(RowReader& row, uint32_t count, uint32_t attempt) {
        const uint32_t first_rank = row.fetcher.may_be_below_summaries() ? count + count / 2 : count;
        const uint32_t rank = ((first_rank + 4) << attempt) - 4, blocks = row.summaries.block_count();
        if (rank > blocks) return kLowestKey;
        row.summaries.for_each_block([&](uint32_t i, const BlockSummary& block) { block_bests_[i] = block.best; });
        std::nth_element(block_bests_, block_bests_ + rank - 1, block_bests_ + blocks, std::greater<Order>());
        return std::max(floor_at(block_bests_[rank - 1]), kLowestKey);
    }

    // Gathers keys in the list, unsorted. Whenever it holds twice as many as are wanted, only the best `wanted`
    // stay, and the last of them becomes the floor: no key under that can be among the first any more.
    uint32_t collect(RowReader& row, Key floor, Key below, uint32_t wanted, Part part) {
        uint32_t found = 0;
        for (row.start(floor, part); const uint32_t count = row.next();) {
            for (uint32_t i = 0; i < count; i++) {
                if (row.key(i) < below) list_[found++] = row.key(i);
            }
            if (found >= 2 * wanted) {
                std::nth_element(list_, list_ + wanted - 1, list_ + found, std::greater<Key>());
                found = wanted;
                row.raise_floor(list_[wanted - 1]);
            }
        }
        return found;
    }

    uint32_t sort_collected(uint32_t found, uint32_t wanted) {
        std::sort(list_, list_ + found, std::greater<Key>());
        return std::min(found, wanted);
    }

    Key list_[2 * kMostSorted + RowReader::kMostKeys];
    Order block_bests_[kMostBlocks];
};

}  // namespace sampling
