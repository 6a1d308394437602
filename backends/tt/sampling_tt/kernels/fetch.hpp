// Fetches chosen chunks of one row from the logits again, and turns their tokens into keys.
#pragma once

#include <functional>

#include "adjust.hpp"
#include "tiles.hpp"

namespace sampling {

template <typename Word, typename Compare>
[[gnu::always_inline]] inline uint32_t lanes_where(TileLine line, Compare compare, uint32_t threshold) {
    uint32_t lanes = 0;
#pragma GCC unroll 32
    for (uint32_t lane = 0; lane < kChunk; lane++) {
        if (__builtin_expect(compare(line.at<Word>(index_of_lane(lane)), threshold), 0)) {
            lanes |= 1u << lane;
            asm("" : "+r"(lanes));  // Keeps the branch: a load and a jump not taken are the cheapest test.
        }
    }
    return lanes;
}

// A bit for each of the 16 lanes from `first` on whose logit may be at least `least`. They share an exponent, so above
// zero one threshold on the stored bytes serves them all. It would not where a tiny exponent wraps round.
[[gnu::noinline]] inline uint32_t bfloat8_lanes_reaching(const TileLine& line, Order least, uint32_t first) {
    const uint32_t exponent = line.exponents[first], bits = bits_of(least), field = bits >> 23;
    const bool has_threshold = least > kZero && exponent > 6;
    if (has_threshold && exponent < field) return 0;
    const uint32_t shift = has_threshold ? exponent - field : 7;
    const int32_t threshold = shift > 6 ? 0 : ((bits >> 17 & 0x3F) | 0x40) >> shift;
    uint32_t lanes = 0;
    for (uint32_t lane = first; lane < first + 16; lane++) {
        const bool reaches =
            has_threshold ? line.at<int8_t>(index_of_lane(lane)) >= threshold : order_of(line[lane]) >= least;
        lanes |= uint32_t{reaches} << lane;
    }
    return lanes;
}

// A bit for each lane whose raw logit may be at least `least`. It compares the logits' bits as they are stored.
// Above zero, floats order as signed integers do. At or below zero, a float is at least `least` if its bits, as an
// unsigned integer, are at most those of `least` with the sign set. NaNs, and bfloat16 logits just under `least`,
// may pass too. That is harmless, since the caller compares each token's key with the floor.
[[gnu::noinline]] inline uint32_t lanes_reaching(const TileLine& line, Order least) {
    const uint32_t bits = bits_of(least);
    if (line.format == kBfloat16) {
        return least > kZero ? lanes_where<int16_t>(line, std::greater_equal<int32_t>(), bits >> 16)
                             : lanes_where<uint16_t>(line, std::less_equal<uint32_t>(), (bits | kSignBit) >> 16);
    }
    if (line.format == kFloat32) {
        return least > kZero ? lanes_where<int32_t>(line, std::greater_equal<int32_t>(), bits)
                             : lanes_where<uint32_t>(line, std::less_equal<uint32_t>(), bits | kSignBit);
    }
    return bfloat8_lanes_reaching(line, least, 0) | bfloat8_lanes_reaching(line, least, 16);
}

// Chunks are fetched in batches, so that they share one wait for DRAM: clear the batch, request chunks, call
// wait_for_reads, and then look at each of them by its place in the batch.
// It keeps `AdjusterSize` words of each of the slot's arrays in this core's memory.
template <uint32_t AdjusterSize>
class ChunkFetcher {
public:
    static constexpr uint32_t kMostChunks = 20;

    void open(const Arguments& arguments, const SlotSettings& settings, const Row& row, Span columns, bool of_raw) {
        const Tiles& tiles = of_raw && arguments.raw.buffer.page_size ? arguments.raw : arguments.logits;
        const bool adjust = !of_raw && arguments.adjust;
        const uint32_t line = row.index(tiles.by);
        logits_ = tiles.buffer, first_page_ = first_page_of(tiles, line), first_token_ = columns.first;
        has_upper_bounds_ = adjust && !(row.entry & ScanMode::kAdjusts);
        // One read takes both halves of the line, along with the other rows' lines that lie between them. It must
        // start at a multiple of 64 bytes, and in bfloat8_b at the exponents.
        const Format format = format_of(tiles);
        const uint32_t offset = TileLine::offset(line, format), logit_bytes = format / (kTile * kTile);
        read_offset_ = format == kBfloat8 ? 0 : offset & ~63u;
        read_bytes_ = offset + (index_of_lane(kChunk - 1) + 1) * logit_bytes - read_offset_;
        first_line_ = {fetched_[0] + (offset - read_offset_), fetched_[0] + index_of_line(line) / 16, format};
        adjuster.open(arguments, settings, row, columns, adjust);
    }

    void clear() { count_ = 0; }
    uint32_t count() const { return count_; }
    bool has_room_for(uint32_t chunks) const { return count_ + chunks <= kMostChunks; }

    // Whether a penalty or a bias may have taken a chunk's best logit below its summary.
    bool may_be_below_summaries() const { return has_upper_bounds_ && adjuster.changes_logits(); }

    // Skips the chunk if even its highest possible key, `best` at its first token, is under the floor. Where many
    // logits tie with the floor's, that spares all chunks after the floor's token.
    void request(uint32_t chunk, Order best, Key floor) {
        if (make_key(best, first_token_ + chunk * kChunk) < floor) return;
        const uint32_t place = count_++;
        chunks_[place] = chunk;
        read_inline(logits_, first_page_ + chunk, read_offset_, fetched_[place], read_bytes_);
    }

    // Calls `see` with the key of each token of a fetched chunk that reaches the floor and that `wants` accepts.
    // Adjusting a logit is slow, so tokens are first ruled out by their raw logits. A token that a penalty or a
    // bias may raise is not ruled out that way.
    template <typename Wants, typename See>
    [[gnu::always_inline]] void for_each_key(uint32_t place, Key floor, Wants wants, See see) {
        const uint32_t chunk = chunks_[place], first = first_token_ + chunk * kChunk;
        const TileLine line = line_at(place);
        const uint32_t reaching = floor == kLowestKey ? ~0u : lanes_reaching(line, key_order(floor));
        const ChunkMasks masks = adjuster.masks(chunk);
        const uint32_t may_rise = has_upper_bounds_ ? 0 : masks.seen | masks.biased;
        for (uint32_t lanes = (reaching | may_rise) & masks.allowed; lanes; lanes &= lanes - 1) {
            const uint32_t lane = __builtin_ctz(lanes);
            if (!wants(first + lane)) continue;
            const Key key = make_key(adjuster.adjusted(line[lane], chunk, lane, masks), first + lane);
            if (key >= floor) see(key);
        }
    }

    // Fetches one token, in a batch of its own. Its key is kNoKey if its logit is -inf.
    [[gnu::noinline]] Key key_of(uint32_t token) {
        clear();
        request((token - first_token_) / kChunk, kPlusInfinity, kLowestKey);
        wait_for_reads();
        Key found = kNoKey;
        for_each_key(0, kLowestKey, [&](uint32_t each) { return each == token; }, [&](Key key) { found = key; });
        return found;
    }

    TileLine line_at(uint32_t place) const {
        const uint32_t ahead = place * sizeof(fetched_[0]);
        return {first_line_.start + ahead, first_line_.exponents + ahead, first_line_.format};
    }

private:
    // Small members come first, where a load reaches them in one instruction.
    Buffer logits_;
    TileLine first_line_;
    uint32_t first_page_, first_token_, read_offset_, read_bytes_, count_;
    // The scan summarised the logits without their penalties and biases, none of which raises one. A summary's best is
    // then only an upper bound on the adjusted logits, which is still enough to rule a chunk out.
    bool has_upper_bounds_;
    uint32_t chunks_[kMostChunks];

public:
    Adjuster<AdjusterSize> adjuster;

private:
    alignas(64) uint8_t fetched_[kMostChunks][1024 + 64];
};

}  // namespace sampling
