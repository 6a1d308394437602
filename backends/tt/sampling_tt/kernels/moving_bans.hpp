// Bans the stop ids and the last tokens of bad words that are due (specification, 2.6).
//
// They share one bitset with the lasting bans. The sampler makes sure that none of them has a lasting ban, so it is
// safe to allow them all, and then to ban those that are due.
#pragma once

#include "ring.hpp"

namespace sampling {

class MovingBans {
public:
    [[gnu::noinline]] void update(const OpenSlot& slot) {
        const Arguments& arguments = *slot.arguments;
        const SlotSettings& settings = slot.header->settings;
        const uint32_t output_length = slot.header->progress.output_length;
        shard_ = slot.shard;
        allowed_.open(arguments.state, slot.number, array_offset(arguments, Array::kAllowed), arguments.array_pitch);
        stop_ids_.open(arguments.state, slot.number, kStopIdsOffset, kMaxStopIds);
        read_long(arguments.state, slot.number, kBadWordsOffset, bad_words_, 4 * settings.bad_words_size);
        const uint32_t known = std::min({output_length, settings.bad_words_size, kMaxBadWordTokens});
        const uint32_t* const newest = slot.read_newest(known, newest_);
        const uint32_t* const end = bad_words_ + settings.bad_words_size;

        for (Phrase word{bad_words_}; word.words != end; word = word.next()) allow(word.last(), true);
        for (uint32_t i = 0; i < settings.stop_id_count; i++) allow(stop_ids_[i], output_length >= settings.min_tokens);
        for (Phrase word{bad_words_}; word.words != end; word = word.next()) {
            if (word.stands_before(newest, known, word.length() - 1)) allow(word.last(), false);
        }
    }

private:
    [[gnu::noinline]] void allow(uint32_t token, bool allowed) {
        if (!shard_.holds(token)) return;
        const uint32_t chunk = (token - shard_.first) / kChunk, bit = 1u << token % kChunk;
        allowed_.set(chunk, allowed ? allowed_[chunk] | bit : allowed_[chunk] & ~bit);
    }

    Span shard_;
    Window<uint32_t, 128> allowed_, stop_ids_;
    alignas(64) uint32_t bad_words_[kBadWordsRoom];
    Stretch<kMaxBadWordTokens> newest_;
};

}  // namespace sampling
