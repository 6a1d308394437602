// Finds things in a slot.
//
// The constants, enums and structs that the host shares with the kernels (kChunk, Flag, SlotSettings, Arguments and
// so on) are declared and explained in _layout.py. The host turns that file into C++, and puts it in front of
// every kernel's source.
#pragma once

#include <algorithm>
#include <cstddef>

#include "io.hpp"

namespace sampling {

// The start of a slot, which a kernel reads in one piece.
struct SlotHeader {
    alignas(kPatchBytes) SlotSettings settings;
    alignas(kPatchBytes) Progress progress;

    // The token that 2.10 forces in this launch, or kNone.
    uint32_t forced(const Arguments& arguments) const {
        return settings.flags & Flag::kBudget && arguments.force ? progress.forced : kNone;
    }
};
static_assert(offsetof(SlotHeader, progress) == kProgressOffset && sizeof(SlotHeader) == kHeaderBytes);

inline uint32_t array_offset(const Arguments& arguments, Array array) {
    return kArraysOffset + 4 * array * arguments.array_pitch;
}

// Each block has a record in each set of summaries: its BlockSummary, and then a word for each of its chunks.
inline uint32_t record_offset(const Arguments& arguments, SummarySet set, uint32_t block) {
    return arguments.summaries_offset + set * arguments.summary_set_bytes + block * arguments.record_bytes;
}

// Consecutive tokens. Their chunks and blocks are numbered from the first of them.
struct Span {
    uint32_t first, count;

    uint32_t chunks() const { return (count + kChunk - 1) / kChunk; }
    bool holds(uint32_t token) const { return token - first < count; }

    // A lane is a token's place in its chunk. This has a bit for each lane that is not padding (2.1).
    uint32_t lanes(uint32_t chunk) const {
        const uint32_t start = chunk * kChunk;
        return start >= count ? 0 : count - start >= kChunk ? ~0u : (1u << (count - start)) - 1;
    }
};

}  // namespace sampling
