// The scan's inner loops. They touch only this core's memory, so its three compute processors can share them.
#pragma once

#include <algorithm>

#include "adjust.hpp"
#include "odds.hpp"

namespace sampling::scan {

// Calls `see` with each logit as the top bits of a word. A bfloat16's word may have its neighbour below.
template <bool IsFloat32, typename See>
[[gnu::always_inline]] inline void for_each_word(Line line, See see) {
    constexpr uint32_t kHalf = IsFloat32 ? 16 : 8, kFace = 16 * kHalf;
#pragma GCC unroll 32
    for (uint32_t i = 0; i < 2 * kHalf; i++) {
        const uint32_t word = line.at<uint32_t>(i / kHalf * kFace + i % kHalf);
        see(word);
        if (!IsFloat32) see(word << 16);
    }
}

// Writes the best of each of `count` chunks, and returns the best of all; kNone everywhere if there is a NaN.
// Positive floats order as signed integers do, and negative ones as the reverse of unsigned ones.
// The empty asm statements keep the compiler from reordering the comparisons, which spills every word to the stack.
template <bool IsFloat32>
[[gnu::noinline]] Order quick_bests(Line line, uint32_t count, Order* bests) {
    constexpr uint32_t kOwnBits = IsFloat32 ? ~0u : 0xFFFF0000;
    uint32_t tile_size = IsFloat32 ? 4096 : 2048, most_negative = 0;
    asm("" : "+r"(tile_size));
    Order best = kNothing;
    for (Order *out = bests, *end = out + count; out != end; out++, line.start += tile_size) {
        int32_t highest = INT32_MIN;
        for_each_word<IsFloat32>(line, [&](uint32_t word) {
            highest = std::max(highest, static_cast<int32_t>(word));
            most_negative = std::max(most_negative, word);
            asm("" : "+r"(highest), "+r"(most_negative));
        });
        *out = (highest & kOwnBits) | kSignBit;
        if (__builtin_expect(highest < 0, 0)) {
            uint32_t least_negative = ~0u;
            asm("" : "+r"(line.start));
            for_each_word<IsFloat32>(line, [&](uint32_t word) {
                least_negative = std::min(least_negative, word);
                asm("" : "+r"(least_negative));
            });
            *out = order_of(least_negative & kOwnBits);
        }
        best = std::max(best, *out);
    }
    if (best <= kInfinite && (most_negative & kOwnBits) <= kMinusInfinityBits) return best;
    for (uint32_t i = 0; i < count; i++) bests[i] = kNone;
    return kNone;
}

struct alignas(64) Summary {
    Order bests[kGroupChunks];
    uint32_t hashes[kGroupChunks];
    GroupSummary group;
};

// One row of an item.
struct Chore {
    Line line;
    uint32_t chunks;
    const uint32_t* scrambled_tokens;  // null: the row needs no hashes
    Stream stream;
    Summary* summary;

    void run() const {
        if (scrambled_tokens) hash();
        summary->group.best = (line.is_float32 ? quick_bests<true> : quick_bests<false>)(line, chunks, summary->bests);
    }

    [[gnu::noinline]] void hash() const {
        const Stream own = stream;
        const uint32_t* tokens = scrambled_tokens;
        uint32_t group_least = ~0u;
        for (uint32_t *out = summary->hashes, *end = out + chunks; out != end; out++, tokens += kChunk) {
            uint32_t least = ~0u;
#pragma GCC unroll 32
            for (uint32_t lane = 0; lane < kChunk; lane++) least = std::min(least, own.coarse_hash(tokens[lane]));
            group_least = std::min(group_least, *out = least);
        }
        summary->group.least_hash = group_least;
    }
};

// One data-movement processor's chores. It keeps every fourth, and each helper takes its own share of the rest.
class Board {
public:
    static constexpr uint32_t kPlaces = 32, kHelpers = 3;

    void open(bool helped) {
        helped_ = helped;
        if (!helped) return;
        for (uint32_t place = 0; place < kPlaces; place++) waiting_[place] = false;
        publish(closed_, false);
        invite_helpers(this);
    }

    void close() { publish(closed_, true); }

    void post(uint32_t place, const Chore& chore) {
        chores_[place] = chore;
        if (is_helpers(place)) publish(waiting_[place], true);
    }

    void complete(uint32_t place) {
        if (!is_helpers(place)) return chores_[place].run();
        while (waiting_[place]) let_helpers_work();
        order_memory();
    }

    // Does the helper's first waiting chore, if it has one. Returns whether there may be more.
    bool help(uint32_t helper) {
        order_memory();
        for (uint32_t place = helper + 1; place < kPlaces; place += kHelpers + 1) {
            if (!waiting_[place]) continue;
            order_memory();
            chores_[place].run();
            publish(waiting_[place], false);
            break;
        }
        return !closed_;
    }

private:
    bool is_helpers(uint32_t place) const { return helped_ && place % (kHelpers + 1); }

    static void publish(volatile uint32_t& flag, bool value) {
        order_memory();
        flag = value;
    }

    bool helped_;
    volatile uint32_t closed_, waiting_[kPlaces];
    Chore chores_[kPlaces];
};

}  // namespace sampling::scan
