// The tokens that may be drawn from one share of a row: from a chip's shard, or from a core's part of that.
#pragma once

#include "keys.hpp"

namespace sampling {

struct alignas(64) Candidates {
    Key keys[kMostCandidates];  // sorted
    uint32_t count, has_nan;

    // Merges these into a sorted list of `length` keys, and returns its new length. The list is filled from its new
    // end backwards, so no key is overwritten before it has moved.
    uint32_t merge_into(Key* list, uint32_t length) const {
        Key *old = list + length, *out = old + count;
        for (const Key* own = keys + count; own != keys;) {
            const Key key = *--own;
            while (old != list && old[-1] < key) *--out = *--old;
            *--out = key;
        }
        return length + count;
    }
};
static_assert(sizeof(Candidates) == 4 * kCandidateWords);

// Whether the shortlist kernel looks for this row's top-k.
inline bool is_shortlisted(const Arguments& arguments, const SlotSettings& settings) {
    return arguments.parts > 1 && settings.top_k > 1 && settings.top_k <= kMostCandidates;
}

// Where in the slot it leaves the candidates of one part.
inline uint32_t shortlist_offset(const Arguments& arguments, uint32_t part) {
    return arguments.shortlists_offset + part * sizeof(Candidates);
}

}  // namespace sampling
