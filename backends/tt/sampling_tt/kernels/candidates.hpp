// A row's best tokens within one share of the vocabulary: a chip's shard, or a core's part of that.
#pragma once

#include "draw.hpp"

namespace sampling {

struct alignas(64) Candidates {
    static constexpr uint32_t kMost = 64;
    Key keys[kMost];  // sorted
    uint32_t count, has_nan;

    // Into `length` sorted keys with room behind them. Returns the new length.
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

inline bool is_shortlisted(const Arguments& arguments, const Settings& settings) {
    return arguments.parts > 1 && settings.top_k > 1 && settings.top_k <= Candidates::kMost;
}

}  // namespace sampling
