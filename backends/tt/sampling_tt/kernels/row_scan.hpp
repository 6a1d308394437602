// The scan's inner loops. They touch only this core's memory, so its three compute processors can share them.
#pragma once

#include <algorithm>

#include "keys.hpp"
#include "noise.hpp"
#include "tiles.hpp"

namespace sampling::scan {

// Calls `see` with each logit of a line as the top bits of a word. Two bfloat16 logits are loaded at once, so the low
// half of a word may hold its neighbour. That can only decide between equal logits, and is masked off afterwards.
template <bool IsFloat32, typename See>
[[gnu::always_inline]] inline void for_each_word(TileLine line, See see) {
    constexpr uint32_t kHalf = IsFloat32 ? 16 : 8, kFace = 16 * kHalf;
#pragma GCC unroll 32
    for (uint32_t i = 0; i < 2 * kHalf; i++) {
        const uint32_t word = line.at<uint32_t>(i / kHalf * kFace + i % kHalf);
        see(word);
        if (!IsFloat32) see(word << 16);
    }
}

// Writes the best raw logit of each of `count` chunks, and returns the best of all. If there is a NaN, all of these
// are kNone, and the caller goes over the chunks again.
//
// Positive floats order as signed integers do, so the signed maximum is the best unless every logit is negative. Then
// it is the unsigned minimum. A positive NaN shows as a best above +inf, and a negative one as an unsigned maximum
// above the bits of -inf.
//
// The empty asm statements keep the compiler from reordering the comparisons, which spills every word to the stack.
template <bool IsFloat32>
[[gnu::noinline]] Order quick_bests(TileLine line, uint32_t count, Order* bests) {
    constexpr uint32_t kOwnBits = IsFloat32 ? ~0u : 0xFFFF0000;
    uint32_t tile_size = IsFloat32 ? 4096 : 2048, most_negative = 0;
    asm("" : "+r"(tile_size));
    Order best = kMinusInfinity;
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
    if (best <= kPlusInfinity && (most_negative & kOwnBits) <= kMinusInfinityBits) return best;
    for (uint32_t i = 0; i < count; i++) bests[i] = kNone;
    return kNone;
}

// One row's summaries of one block.
struct alignas(64) RowSummary {
    Order bests[kBlockChunks];
    uint32_t hashes[kBlockChunks];
    BlockSummary block;
};

// The inner loops for one row of a work item: they find each chunk's best logit and, if asked, its least hash.
struct RowScan {
    TileLine line;
    uint32_t chunks;
    const uint32_t* scrambled_tokens;  // null if the row needs no hashes
    Stream stream;
    RowSummary* summary;

    void run() const {
        if (scrambled_tokens) hash();
        summary->block.best = (line.is_float32 ? quick_bests<true> : quick_bests<false>)(line, chunks, summary->bests);
    }

    [[gnu::noinline]] void hash() const {
        const Stream own = stream;
        const uint32_t* tokens = scrambled_tokens;
        uint32_t block_least = ~0u;
        for (uint32_t *out = summary->hashes, *end = out + chunks; out != end; out++, tokens += kChunk) {
            uint32_t least = ~0u;
#pragma GCC unroll 32
            for (uint32_t lane = 0; lane < kChunk; lane++) least = std::min(least, own.coarse_hash(tokens[lane]));
            block_least = std::min(block_least, *out = least);
        }
        summary->block.least_hash = block_least;
    }
};

// The row scans of one data-movement processor. It runs every fourth itself, and each helper runs another fourth.
// A place always belongs to the same processor, so a flag for each place is all that they need to agree.
class RowScanQueue {
public:
    static constexpr uint32_t kPlaces = 32, kHelpers = 3;

    void open(bool has_helpers) {
        has_helpers_ = has_helpers;
        if (!has_helpers) return;
        for (uint32_t place = 0; place < kPlaces; place++) waiting_[place] = false;
        publish(closed_, false);
        invite_helpers(this);
    }

    void close() { publish(closed_, true); }

    void post(uint32_t place, const RowScan& row_scan) {
        row_scans_[place] = row_scan;
        if (goes_to_a_helper(place)) publish(waiting_[place], true);
    }

    // Runs the row scan at this place, or waits until its helper has.
    void complete(uint32_t place) {
        if (!goes_to_a_helper(place)) return row_scans_[place].run();
        while (waiting_[place]) let_helpers_work();
        order_memory();
    }

    // Runs the helper's first waiting row scan, if it has one. Returns whether there may be more.
    bool help(uint32_t helper) {
        order_memory();
        for (uint32_t place = helper + 1; place < kPlaces; place += kHelpers + 1) {
            if (!waiting_[place]) continue;
            order_memory();
            row_scans_[place].run();
            publish(waiting_[place], false);
            break;
        }
        return !closed_;
    }

private:
    bool goes_to_a_helper(uint32_t place) const { return has_helpers_ && place % (kHelpers + 1); }

    static void publish(volatile uint32_t& flag, bool value) {
        order_memory();
        flag = value;
    }

    bool has_helpers_;
    volatile uint32_t closed_, waiting_[kPlaces];
    RowScan row_scans_[kPlaces];
};

}  // namespace sampling::scan
