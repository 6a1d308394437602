// Fetches chosen chunks of one row from the logits again, and turns their tokens into keys.
#pragma once

#include <functional>

#include "adjust.hpp"
#include "tiles.hpp"

namespace sampling {

// One row of logits, and how the scan treated it.
struct RowSource {
    const Tiles& tiles;
    uint32_t row, slot;
    Span columns;
    bool of_raw;
    bool adjust;
    // The scan summarised the raw logits, because no adjustment of this request raises one. A summary's best is then
    // only an upper bound on the adjusted logits, which is still enough to rule a chunk out.
    bool has_upper_bounds;
};

inline RowSource source_of(const Arguments& arguments, Span columns, uint32_t row, uint32_t entry, bool of_raw) {
    const Tiles& tiles = of_raw && arguments.raw.buffer.page_size ? arguments.raw : arguments.logits;
    const bool adjust = !of_raw && arguments.adjust;
    const bool has_upper_bounds = adjust && !(entry & ScanMode::kAdjusts) && !arguments.masked;
    return {tiles, row, entry >> kSlotShift, columns, of_raw, adjust, has_upper_bounds};
}

template <typename Word, typename Compare>
[[gnu::always_inline]] inline uint32_t lanes_where(TileLine line, Compare compare, uint32_t threshold) {
    uint32_t lanes = 0;
#pragma GCC unroll 32
    for (uint32_t lane = 0; lane < kChunk; lane++) {
        if (__builtin_expect(compare(line.at<Word>(TileLine::index_of(lane)), threshold), 0)) {
            lanes |= 1u << lane;
            asm("" : "+r"(lanes));  // Keeps the branch: a load and a jump not taken are the cheapest test.
        }
    }
    return lanes;
}

// A bit for each lane whose raw logit may be at least `least`. It compares the logits' bits as they are stored.
// Above zero, floats order as signed integers do. At or below zero, a float is at least `least` if its bits, as an
// unsigned integer, are at most those of `least` with the sign set. NaNs, and bfloat16 logits just under `least`,
// may pass too. That is harmless, since the caller compares each token's key with the floor.
[[gnu::noinline]] inline uint32_t lanes_reaching(TileLine line, Order least) {
    const uint32_t bits = bits_of(least);
    if (least > kZero) {
        return line.is_float32 ? lanes_where<int32_t>(line, std::greater_equal<int32_t>(), bits)
                               : lanes_where<int16_t>(line, std::greater_equal<int32_t>(), bits >> 16);
    }
    return line.is_float32 ? lanes_where<uint32_t>(line, std::less_equal<uint32_t>(), bits | kSignBit)
                           : lanes_where<uint16_t>(line, std::less_equal<uint32_t>(), (bits | kSignBit) >> 16);
}

// Chunks are fetched in batches, so that they share one wait for DRAM: clear the batch, request chunks, call
// wait_for_reads, and then look at each of them by its place in the batch.
class ChunkFetcher {
public:
    void open(const Arguments& arguments, const SlotSettings& settings, const RowSource& source) {
        logits_ = source.tiles.buffer, first_page_ = page_of(source.tiles, source.row, 0);
        first_token_ = source.columns.first, has_upper_bounds_ = source.has_upper_bounds;
        is_float32_ = is_float32(source.tiles);
        // A read must start at a multiple of 64 bytes, and a line of bfloat16 may start halfway between two.
        const uint32_t offset = TileLine::offset(line_of(source.tiles, source.row), is_float32_);
        read_offset_ = offset & ~63u, line_offset_ = offset % 64;
        adjuster_.open(arguments, settings, source.slot, source.row, source.columns, source.adjust);
    }

    void clear() { count_ = 0; }
    uint32_t count() const { return count_; }
    bool has_room_for_a_block() const { return count_ <= kMostChunks - kBlockChunks; }
    uint32_t chunk_at(uint32_t place) const { return chunks_[place]; }

    // Whether a penalty or a bias may have taken a chunk's best logit below its summary.
    bool may_be_below_summaries() const { return has_upper_bounds_ && adjuster_.changes_logits(); }

    // Skips the chunk if even its highest possible key, `best` at its first token, is under the floor. Where many
    // logits tie with the floor's, that spares all chunks after the floor's token.
    void request(uint32_t chunk, Order best, Key floor) {
        if (make_key(best, first_token_ + chunk * kChunk) < floor) return;
        const uint32_t place = count_++;
        chunks_[place] = chunk;
        // One read takes both halves of the line, along with the other rows' lines that lie between them.
        read(logits_, first_page_ + chunk, read_offset_, fetched_[place], TileLine::face_size(is_float32_) + 64);
    }

    // Calls `see` with the key of each token of a fetched chunk that reaches the floor and that `wants` accepts.
    // Adjusting a logit is slow, so tokens are first ruled out by their raw logits. A token that a penalty or a
    // bias may raise is not ruled out that way.
    template <typename Wants, typename See>
    [[gnu::always_inline]] void for_each_key(uint32_t place, Key floor, Wants wants, See see) {
        const uint32_t chunk = chunks_[place], first = first_token_ + chunk * kChunk;
        const TileLine line = line_at(place);
        const ChunkMasks masks = adjuster_.masks(chunk);
        const uint32_t may_rise = has_upper_bounds_ ? 0 : masks.seen | masks.biased;
        const uint32_t reaching = floor == kLowestKey ? ~0u : lanes_reaching(line, key_order(floor));
        for (uint32_t lanes = (reaching | may_rise) & masks.allowed; lanes; lanes &= lanes - 1) {
            const uint32_t lane = __builtin_ctz(lanes);
            if (!wants(first + lane)) continue;
            const Key key = make_key(adjuster_.adjusted(line[lane], chunk, lane, masks), first + lane);
            if (key >= floor) see(key);
        }
    }

    // Fetches one token, in a batch of its own, and returns its key without any adjustment.
    Key raw_key_of(uint32_t token) {
        clear();
        request((token - first_token_) / kChunk, kPlusInfinity, kLowestKey);
        wait_for_reads();
        return make_key(order_of(line_at(0)[token % kChunk]), token);
    }

private:
    static constexpr uint32_t kMostChunks = 2 * kBlockChunks;

    TileLine line_at(uint32_t place) const { return {fetched_[place] + line_offset_, is_float32_}; }

    // Small members come first, where a load reaches them in one instruction.
    Buffer logits_;
    uint32_t first_page_, first_token_, read_offset_, line_offset_, count_;
    bool is_float32_, has_upper_bounds_;
    uint32_t chunks_[kMostChunks];
    Adjuster<1024> adjuster_;
    alignas(64) uint8_t fetched_[kMostChunks][1024 + 64];
};

}  // namespace sampling
