// A step's first kernel, on every core: reads each logit once, and summarises each chunk and group.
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

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t index = worker; item_.open(arguments, table_.columns, index); index += arguments.workers) {
            if (!item_.chunks || !has_requests()) continue;
            scrambled_ = false;
            const bool separate_raw = arguments.raw.buffer.page_size;
            item_.load(arguments.logits);
            for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
                const uint32_t entry = table_.entry(row);
                if (entry == kNone) continue;
                summarise(row, entry, false);
                if (entry & kScanRaw && !separate_raw) summarise(row, entry, true);
            }
            if (separate_raw) {
                item_.load(arguments.raw);
                for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
                    if (table_.entry(row) != kNone) summarise(row, table_.entry(row), true);
                }
            }
            wait_for_writes();
        }
    }

private:
    struct alignas(64) Summary {
        Order bests[kGroupChunks];
        uint32_t hashes[kGroupChunks];
        GroupSummary group;
    };

    bool has_requests() {
        for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
            if (table_.entry(row) != kNone) return true;
        }
        return false;
    }

    void summarise(uint32_t row, uint32_t entry, bool of_raw) {
        const Arguments& arguments = *arguments_;
        const uint32_t slot = entry >> kSlotShift;
        const bool adjusts = !of_raw && arguments.adjust && (entry & kScanAdjusts || arguments.masked);
        const bool weighs = entry & (of_raw ? kScanRaw : kScanWeights), hashes = !of_raw && entry & kScanHashes;
        Summary& summary = summaries_[row % 32][of_raw];
        if (adjusts || weighs || hashes) read_header(arguments, slot, header_);

        const Line line = item_.line(row, 0);
        summary.group.best = (line.is_float32 ? quick_bests<true> : quick_bests<false>)(line, item_.chunks, summary.bests);
        const bool has_nan = summary.group.best == kNone;
        summary.group.has_nan = false;
        if (adjusts || weighs || has_nan || table_.columns.count < (item_.group + 1) * kGroup) {
            adjuster_.open(arguments, header_.settings, slot, row, table_.columns, adjusts);
            exact_bests(row, summary, weighs);
        }
        if (weighs) weigh(summary.group, of_raw ? Factor{kLog2EQ31, -31} : header_.settings.lead_scale);
        if (hashes) hash(summary);

        const uint32_t details = item_.group * sizeof(summary.bests);
        const uint32_t place = arguments.groups_offset(of_raw) + item_.group * sizeof(GroupSummary);
        write(arguments.state, slot, place, &summary.group, sizeof(GroupSummary));
        write(arguments.state, slot, arguments.bests_offset(of_raw) + details, summary.bests, sizeof(summary.bests));
        if (hashes) write(arguments.state, slot, arguments.hashes_offset() + details, summary.hashes, 64);
    }

    // Goes over the chunks that have a NaN, padding or adjustments again, token by token.
    [[gnu::noinline]] void exact_bests(uint32_t row, Summary& summary, bool keep_orders) {
        summary.group.best = kNothing;
        for (uint32_t i = 0; i < kGroupChunks; i++) {
            const uint32_t chunk = item_.group * kGroupChunks + i;
            const Marks marks = adjuster_.marks(chunk);
            Order& best = summary.bests[i];
            if (i >= item_.chunks) {
                best = kNothing;
                continue;
            }
            const Line line = item_.line(row, i);
            for (uint32_t lane = 0, rest = best == kNone ? table_.columns.lanes(chunk) : 0; rest; lane++, rest >>= 1) {
                summary.group.has_nan |= is_nan(line[lane]);
            }
            if (keep_orders || best == kNone || ~marks.allowed || marks.seen || marks.biased) {
                best = kNothing;
                lanes_[i] = marks.allowed;
                for (uint32_t lane = 0, rest = marks.allowed; rest; lane++, rest >>= 1) {
                    if (rest & 1) best = std::max(best, orders_[i][lane] = adjuster_.adjusted(line[lane], chunk, lane, marks));
                }
            }
            summary.group.best = std::max(summary.group.best, best);
        }
    }

    [[gnu::noinline]] void weigh(GroupSummary& group, Factor scale) {
        Weight total = 0;
        if (group.best != kNothing && group.best != kInfinite) {
            const Leads leads(scale, group.best);
            for (uint32_t i = 0; i < item_.chunks; i++) {
                for (uint32_t lane = 0, rest = lanes_[i]; rest; lane++, rest >>= 1) {
                    if (rest & 1) total += weight_of(leads(orders_[i][lane]));
                }
            }
        }
        group.weight = (total + (1 << 17)) >> 18;
    }

    [[gnu::noinline]] void hash(Summary& summary) {
        const uint32_t first = table_.columns.first + item_.group * kGroup;
        for (uint32_t i = 0; !scrambled_ && i < item_.chunks * kChunk; i++) tokens_[i] = scramble(first + i);
        scrambled_ = true;
        const Stream stream(header_.progress);
        uint32_t group_least = ~0u;
        for (uint32_t i = 0; i < item_.chunks; i++) {
            uint32_t least = ~0u;
#pragma GCC unroll 32
            for (uint32_t lane = 0; lane < kChunk; lane++) {
                least = std::min(least, stream.coarse_hash(tokens_[i * kChunk + lane]));
            }
            group_least = std::min(group_least, summary.hashes[i] = least);
        }
        summary.group.least_hash = group_least;
    }

    const Arguments* arguments_;
    bool scrambled_;
    RowTable table_;
    Header header_;
    Adjuster<kGroupChunks> adjuster_;
    uint32_t lanes_[kGroupChunks], tokens_[kGroup];
    Order orders_[kGroupChunks][kChunk];
    Summary summaries_[32][2];  // one for each write in flight
    Item item_;
};

}  // namespace sampling::scan
