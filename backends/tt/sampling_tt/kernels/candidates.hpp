// The tokens that may be drawn from one core's part of a row.
#pragma once

#include <algorithm>

#include "keys.hpp"

namespace sampling {

struct alignas(64) Candidates {
    Key keys[kMostCandidates + 1];  // sorted, and ended by kNoKey
    uint32_t count, has_nan;

    void take(const Key* list, uint32_t length, bool row_has_nan) {
        for (uint32_t i = 0; i < length; i++) keys[i] = list[i];
        keys[count = length] = kNoKey, has_nan = row_has_nan;
    }
};
static_assert(sizeof(Candidates) == 4 * kCandidateWords);

// Merges the first `wanted` keys of several parts into `list`, and returns how many there are. A part that has run
// out offers kNoKey, which loses to every other.
inline uint32_t merge_first(const Candidates* parts, uint32_t part_count, Key* list, uint32_t wanted) {
    static_assert(kMostParts == 4);
    const auto keys_of = [&](uint32_t part) { return part < part_count ? parts[part].keys : &kNoKey; };
    const Key *a = keys_of(0), *b = keys_of(1), *c = keys_of(2), *d = keys_of(3);
    for (uint32_t count = 0; count < wanted; count++) {
        const Key first = std::max(*a, *b), second = std::max(*c, *d);
        if (first == second) return count;
        if (first > second) list[count] = first, *a == first ? a++ : b++;
        else list[count] = second, *c == second ? c++ : d++;
    }
    return wanted;
}

// Whether the shortlist kernel looks for this row's top-k.
inline bool is_shortlisted(const SlotSettings& settings) {
    return settings.flags & Flag::kGreedy || (settings.top_k && settings.top_k <= kMostCandidates);
}

// Where in the slot it leaves the candidates of one part.
inline uint32_t shortlist_offset(const Arguments& arguments, uint32_t part) {
    return arguments.shortlists_offset + part * sizeof(Candidates);
}

}  // namespace sampling
