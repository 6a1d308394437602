// Reads chunks of logits out of tiles, and adjusts them (specification, section 2).
#pragma once

#include "layout.hpp"

namespace sampling {

// One row of a tile: 16 logits in one face, and 16 in the face to its right.
struct Line {
    const uint8_t* start;
    bool is_float32;

    static uint32_t face_size(bool is_float32) { return is_float32 ? 1024 : 512; }
    static uint32_t offset(uint32_t line, bool is_float32) {
        return (line & 16) * face_size(is_float32) / 8 + (line & 15) * face_size(is_float32) / 16;
    }

    // As the bits of a float32.
    uint32_t operator[](uint32_t lane) const {
        const uint32_t index = (lane & 16) * 16 + (lane & 15);
        return is_float32 ? at<uint32_t>(index) : uint32_t{at<uint16_t>(index)} << 16;
    }

    template <typename Word>
    Word at(uint32_t index) const {
        using Aliasing [[gnu::may_alias]] = Word;
        return reinterpret_cast<const Aliasing*>(start)[index];
    }
};

// What section 2 does to a chunk, as a bit for each token.
struct Marks {
    uint32_t allowed, seen, biased;
};

// One request's adjustments. It keeps `Size` words of each of its bitsets at hand.
template <uint32_t Size>
class Adjuster {
public:
    // Unless `adjust`, only padding is taken out.
    void open(const Arguments& arguments, const Settings& settings, uint32_t slot, uint32_t row, Span span, bool adjust) {
        settings_ = &settings, span_ = span;
        flags_ = adjust ? settings.flags : 0;
        grammar_words_ = adjust && arguments.masked ? arguments.grammar.length : kNone;
        const auto open_array = [&](auto& window, Array array, uint32_t length) {
            window.open(arguments.state, slot, arguments.array_offset(array), length);
        };
        if (flags_ & kBans) open_array(allowed_, kAllowed, arguments.array_pitch);
        if (flags_ & (kRepetition | kCountPenalties)) {
            open_array(seen_, kSeen, arguments.array_pitch);
            open_array(counts_, kCounts, arguments.array_pitch * kChunk);
        }
        if (flags_ & kBiased) {
            open_array(has_bias_, kHasBias, arguments.array_pitch);
            open_array(bias_start_, kBiasStart, arguments.array_pitch);
            open_array(bias_values_, kBiasValues, arguments.max_biased_ids);
        }
        if (grammar_words_ != kNone) {
            const Words& grammar = arguments.grammar;
            grammar_.open(grammar.buffer, row * grammar.page_stride + grammar.page_offset, 0, grammar.length);
        }
    }

    bool changes_logits() const { return flags_ & (kRepetition | kCountPenalties | kBiased); }

    Marks marks(uint32_t chunk) {
        uint32_t allowed = span_.lanes(chunk);
        if (!allowed) return {0, 0, 0};
        if (flags_ & kBans) allowed &= allowed_[chunk];
        if (grammar_words_ != kNone) {
            const uint32_t word = span_.first / kChunk + chunk;
            allowed &= word < grammar_words_ ? grammar_[word] : 0;
        }
        return {allowed, flags_ & (kRepetition | kCountPenalties) ? seen_[chunk] : 0,
                flags_ & kBiased ? has_bias_[chunk] : 0};
    }

    // Of a token that `marks` allows.
    Order adjusted(uint32_t bits, uint32_t chunk, uint32_t lane, const Marks& marks) {
        return order_of((marks.seen | marks.biased) >> lane & 1 ? adjust(bits, chunk, lane, marks) : bits);
    }

private:
    // 2.3 to 2.5. Each clause's result is rounded to float32, and saturates.
    [[gnu::noinline]] uint32_t adjust(uint32_t bits, uint32_t chunk, uint32_t lane, const Marks& marks) {
        if ((bits & kInfinityBits) == kInfinityBits) return bits;
        const uint32_t history = marks.seen >> lane & 1 ? counts_[chunk * kChunk + lane] : 0;
        const uint32_t earlier = marks.biased & ((1u << lane) - 1);
        const uint32_t bias =
            marks.biased >> lane & 1 ? bias_values_[bias_start_[chunk] + __builtin_popcount(earlier)] : 0;
        const bool repeats = history && flags_ & kRepetition;
        if (bias && !(flags_ & kBiasAfterPenalties)) bits = add(bits, real_of(bias));
        if (repeats && !(flags_ & kRepetitionAfterCounts)) bits = repeat(bits);
        if (history > 1 && flags_ & kCountPenalties) {
            bits = add(bits, -(settings_->frequency * make_real(history >> 1, 0) + settings_->presence));
        }
        if (repeats && flags_ & kRepetitionAfterCounts) bits = repeat(bits);
        if (bias && flags_ & kBiasAfterPenalties) bits = add(bits, real_of(bias));
        return bits;
    }

    [[gnu::noinline]] static uint32_t add(uint32_t bits, Real term) {
        return float32_of(real_of(bits) + term, kInfinityBits - 1);
    }

    [[gnu::noinline]] uint32_t repeat(uint32_t bits) const {
        const Real factor = bits & kSignBit ? settings_->repetition : settings_->inverse_repetition;
        return float32_of(real_of(bits) * factor, kInfinityBits - 1);
    }

    const Settings* settings_;
    Span span_;
    uint32_t flags_, grammar_words_;
    Window<uint32_t, Size> seen_, allowed_, has_bias_, bias_start_, bias_values_, grammar_;
    Window<uint32_t, kChunk> counts_;
};

inline void read_header(const Arguments& arguments, uint32_t slot, Header& header) {
    read(arguments.state, slot, 0, &header, sizeof(Header));
    wait_for_reads();
}

// The work of the scan and of `apply_penalties` comes in items: one group of tiles, for a few rows of one band.
class Item {
public:
    bool open(const Arguments& arguments, Span columns, uint32_t index) {
        const uint32_t groups = arguments.item_groups;
        group = index % groups, first_row = index / groups * arguments.rows_per_item;
        end_row = first_row + arguments.rows_per_item < arguments.rows ? first_row + arguments.rows_per_item
                                                                        : arguments.rows;
        const uint32_t first = group * kGroupChunks, rest = columns.chunks() > first ? columns.chunks() - first : 0;
        chunks = rest < kGroupChunks ? rest : kGroupChunks;
        return first_row < arguments.rows;
    }

    void load(const Tiles& tiles) {
        source_ = &tiles;
        const uint32_t size = tiles.buffer.page_size, first = tiles.page(first_row, group * kGroupChunks);
        for (uint32_t i = 0; i < chunks; i++) read(tiles.buffer, first + i, 0, tiles_ + i * size, size);
        wait_for_reads();
    }

    Line line(uint32_t row, uint32_t tile) const {
        const bool wide = source_->is_float32();
        return {tiles_ + tile * source_->buffer.page_size + Line::offset(source_->line(row), wide), wide};
    }

    uint32_t group, first_row, end_row;
    uint32_t chunks;  // those of the group that are not all padding

private:
    const Tiles* source_;
    alignas(64) uint8_t tiles_[kGroupChunks * 4096];
};

}  // namespace sampling
