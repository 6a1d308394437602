// Applies a request's biases, penalties and bans to single logits (specification, section 2).
#pragma once

#include "real.hpp"
#include "repeat_list.hpp"
#include "rows.hpp"

namespace sampling {

// Which tokens of a chunk section 2 touches, with a bit for each lane. Most are allowed, and not marked.
struct ChunkMasks {
    uint32_t allowed, seen, biased, repeats;

    uint32_t marked() const { return seen | biased | repeats; }
};

// One request's adjustments. It keeps `Size` words of each of the slot's arrays in this core's memory.
template <uint32_t Size>
class Adjuster {
public:
    // If `adjust` is false, the logits stay as they are, and only padding is not allowed.
    void open(const Arguments& arguments, const SlotSettings& settings, const Row& row, Span span, bool adjust) {
        settings_ = &settings, span_ = span, last_count_ = 0;
        flags_ = adjust ? uint32_t{settings.flags} : 0;
        grammar_words_ = adjust && arguments.masked ? arguments.grammar.length : kNone;
        const auto open_array = [&](auto& window, Array array, uint32_t length) {
            window.open(arguments.state, row.slot(), array_offset(arguments, array), length);
        };
        if (flags_ & Flag::kBans) open_array(allowed_, Array::kAllowed, arguments.array_pitch);
        if (flags_ & (Flag::kRepetition | Flag::kCountPenalties)) {
            open_array(seen_, Array::kSeen, arguments.array_pitch);
            open_array(counts_, Array::kCounts, arguments.array_pitch * kChunk);
        }
        if (flags_ & Flag::kBiased) {
            open_array(has_bias_, Array::kHasBias, arguments.array_pitch);
            bias_starts_.open(
                arguments.state, row.slot(), arguments.bias_starts_offset, arguments.array_pitch / kBiasGroup);
            open_array(bias_values_, Array::kBiasValues, arguments.bias_room);
        }
        if (flags_ & Flag::kRepeats) {
            repeats_.open(arguments, row.slot());
            losses_.open(arguments.state, row.slot(), kLossesOffset, kMaxMatch);
        }
        if (grammar_words_ != kNone) {
            const Words& grammar = arguments.grammar;
            grammar_.open(grammar.buffer, row.index(grammar.by), 0, grammar.length);
        }
    }

    bool changes_logits() const {
        return flags_ & (Flag::kRepetition | Flag::kCountPenalties | Flag::kBiased | Flag::kRepeats);
    }

    ChunkMasks masks(uint32_t chunk) {
        uint32_t allowed = span_.lanes(chunk);
        if (!allowed) return {0, 0, 0, 0};
        if (flags_ & Flag::kBans) allowed &= allowed_[chunk];
        if (grammar_words_ != kNone) {
            const uint32_t word = span_.first / kChunk + chunk;
            allowed &= word < grammar_words_ ? grammar_[word] : 0;
        }
        return marks(chunk, allowed);
    }

    // The same, for a caller who knows which tokens are allowed.
    ChunkMasks marks(uint32_t chunk, uint32_t allowed = ~0u) {
        return {allowed, flags_ & (Flag::kRepetition | Flag::kCountPenalties) ? seen_[chunk] : 0,
                flags_ & Flag::kBiased ? has_bias_[chunk] : 0, flags_ & Flag::kRepeats ? repeats_.lanes(chunk) : 0};
    }

    // The adjusted logit of a token that `masks` allows. `bits` are its raw logit. No other chunk's masks may have been
    // asked for since these.
    Order adjusted(uint32_t bits, uint32_t chunk, uint32_t lane, const ChunkMasks& masks) {
        return order_of(masks.marked() >> lane & 1 ? adjust(bits, chunk, lane, masks) : bits);
    }

private:
    // Applies 2.3 to 2.5 in the order of the conventions, and then 2.7. Each result is rounded to float32, and stays
    // finite. Only 2.8 touches an infinite logit.
    [[gnu::noinline]] uint32_t adjust(uint32_t bits, uint32_t chunk, uint32_t lane, const ChunkMasks& masks) {
        const uint32_t repeat_length = masks.repeats >> lane & 1 ? repeats_.length(lane) : 0;
        if (repeat_length == kBannedRepeat) return kMinusInfinityBits;
        if ((bits & kInfinityBits) == kInfinityBits) return bits;
        const uint32_t history = masks.seen >> lane & 1 ? counts_[chunk * kChunk + lane] : 0;
        const uint32_t bias = masks.biased >> lane & 1 ? bias_of(chunk, masks.biased & ((1u << lane) - 1)) : 0;
        const bool recurs = history && flags_ & Flag::kRepetition;
        if (bias && !(flags_ & Flag::kBiasAfterPenalties)) bits = add(bits, real_of(bias));
        if (recurs && !(flags_ & Flag::kRepetitionAfterCounts)) bits = apply_repetition(bits);
        // The lowest bit of `history` stands for the prompt, and the rest is the count in the output.
        if (history > 1 && flags_ & Flag::kCountPenalties) {
            if (history >> 1 != last_count_) {
                last_count_ = history >> 1;
                last_penalty_ = -(settings_->frequency * make_real(last_count_, 0) + settings_->presence);
            }
            bits = add(bits, last_penalty_);
        }
        if (recurs && flags_ & Flag::kRepetitionAfterCounts) bits = apply_repetition(bits);
        if (bias && flags_ & Flag::kBiasAfterPenalties) bits = add(bits, real_of(bias));
        return repeat_length ? add(bits, -losses_[repeat_length - 1]) : bits;
    }

    // Biases are stored without gaps, so a token's place among them is the number of biased tokens before it. `earlier`
    // has those of its own chunk.
    uint32_t bias_of(uint32_t chunk, uint32_t earlier) {
        uint32_t place = bias_starts_[chunk / kBiasGroup];
        for (const uint32_t *word = &has_bias_[chunk], *const first = word - chunk % kBiasGroup;; earlier = *--word) {
            if (earlier) place += __builtin_popcount(earlier);
            if (word == first) return bias_values_[place];
        }
    }

    [[gnu::noinline]] static uint32_t add(uint32_t bits, Real term) {
        return float32_of(real_of(bits) + term, kInfinityBits - 1);
    }

    [[gnu::noinline]] uint32_t apply_repetition(uint32_t bits) const {
        const Real factor = bits & kSignBit ? settings_->repetition : settings_->inverse_repetition;
        return float32_of(real_of(bits) * factor, kInfinityBits - 1);
    }

    const SlotSettings* settings_;
    Span span_;
    uint32_t flags_;
    uint32_t last_count_;  // Most tokens have the same count as the last one, and so the same penalty.
    Real last_penalty_;
    uint32_t grammar_words_;  // kNone if there is no bitmask
    Window<uint32_t, Size> seen_, allowed_, has_bias_, bias_starts_, bias_values_, grammar_;
    Window<uint32_t, kChunk> counts_;
    Window<Real, 16> losses_;
    RepeatList repeats_;
};

}  // namespace sampling
