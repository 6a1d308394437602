// Puts a shard's first tokens into its offer. The first n of the row are among the first n of each shard.
#pragma once

#include "messages.hpp"
#include "sort.hpp"

namespace sampling {

// Returns how many there are. A list longer than the sorter's is made in rounds.
[[gnu::noinline]] inline uint32_t offer_top_list(
    const Arguments& arguments, const Row& row, RowReader& reader, Sorter& sorter, uint32_t wanted) {
    uint32_t length = 0;
    for (Key last = kHighestKey; length < wanted; last = sorter.list()[kMostSorted - 1]) {
        const uint32_t count = sorter.sort_first(reader, std::min(wanted - length, kMostSorted), last);
        send(arguments, row, offset_of(arguments, kTopList) + length * sizeof(Key), sorter.list(), count * sizeof(Key));
        length += count;
        if (count < kMostSorted) break;
    }
    return length;
}

}  // namespace sampling
