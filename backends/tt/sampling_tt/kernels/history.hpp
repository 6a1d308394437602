// Appends tokens to a slot, and updates the bans that depend on them (specification, section 7).
// Every chip keeps the length and the tail; only the chip whose shard holds a token counts it.
#pragma once

#include "layout.hpp"

namespace sampling {

class History {
public:
    void open(const Arguments& arguments, uint32_t slot, Span shard, SlotHeader& header) {
        arguments_ = &arguments, slot_ = slot, shard_ = shard, header_ = &header;
        tail_.open(arguments.state, slot, kTailOffset, kTailLength);
        seen_.open(arguments.state, slot, array_offset(arguments, Array::kSeen), arguments.array_pitch);
        counts_.open(arguments.state, slot, array_offset(arguments, Array::kCounts), arguments.array_pitch * kChunk);
    }

    [[gnu::noinline]] void append(uint32_t token) {
        tail_.set(header_->progress.output_length++ % kTailLength, token);
        if (!shard_.holds(token)) return;
        const uint32_t local = token - shard_.first, chunk = local / kChunk;
        if (!seen_[chunk]) {
            // Admission does not clear the counts of chunks that the request has not seen, so their first token does.
            for (uint32_t& word : zeros_) word = 0;
            const uint32_t offset = array_offset(*arguments_, Array::kCounts);
            write(arguments_->state, slot_, offset + chunk * sizeof(zeros_), zeros_, sizeof(zeros_));
            wait_for_writes();
        }
        seen_.set(chunk, seen_[chunk] | 1u << local % kChunk);
        counts_.set(local, counts_[local] + 2);  // The lowest bit stands for the prompt.
    }

    // The token's seen bit may stay, since a count of 0 brings no penalty. The tail is long enough to need no repair.
    void take_back(uint32_t token) {
        header_->progress.output_length--;
        if (shard_.holds(token)) counts_.set(token - shard_.first, counts_[token - shard_.first] - 2);
    }

    // Stores the new length, and brings the bans up to date.
    [[gnu::noinline]] void close() {
        const uint32_t offset = kProgressOffset + offsetof(Progress, output_length);
        write(arguments_->state, slot_, offset, &header_->progress.output_length, 4);
        wait_for_writes();
        if (header_->settings.stop_id_count || header_->settings.bad_word_count) update_bans();
    }

private:
    // Stop ids and the last tokens of bad words share one bitset with the lasting bans. The sampler makes sure that
    // none of them has a lasting ban, so it is safe to allow them all, and then to ban those that are due.
    void update_bans() {
        const SlotSettings& settings = header_->settings;
        const Buffer& state = arguments_->state;
        allowed_.open(state, slot_, array_offset(*arguments_, Array::kAllowed), arguments_->array_pitch);
        stop_ids_.open(state, slot_, kStopIdsOffset, kMaxStopIds);
        bad_words_.open(state, slot_, kBadWordsOffset, kMaxBadWords * kBadWordLength);
        const auto word = [&](uint32_t i) { return &bad_words_[i * kBadWordLength]; };
        const bool too_short = header_->progress.output_length < settings.min_tokens;

        for (uint32_t i = 0; i < settings.bad_word_count; i++) allow(word(i)[kBadWordLength - 1], true);
        for (uint32_t i = 0; i < settings.stop_id_count; i++) allow(stop_ids_[i], !too_short);
        for (uint32_t i = 0; i < settings.bad_word_count; i++) {
            if (output_leads_to(word(i))) allow(word(i)[kBadWordLength - 1], false);
        }
    }

    // Whether the output ends with all of a bad word but its last token.
    bool output_leads_to(const uint32_t* word) {
        const uint32_t length = header_->progress.output_length;
        for (uint32_t back = 1; back < kBadWordLength && word[kBadWordLength - 1 - back] != kNone; back++) {
            if (back > length || tail_[(length - back) % kTailLength] != word[kBadWordLength - 1 - back]) return false;
        }
        return true;
    }

    [[gnu::noinline]] void allow(uint32_t token, bool allowed) {
        if (!shard_.holds(token)) return;
        const uint32_t chunk = (token - shard_.first) / kChunk, bit = 1u << token % kChunk;
        allowed_.set(chunk, allowed ? allowed_[chunk] | bit : allowed_[chunk] & ~bit);
    }

    const Arguments* arguments_;
    SlotHeader* header_;
    uint32_t slot_;
    Span shard_;
    alignas(16) uint32_t zeros_[kChunk];
    Window<uint32_t, kTailLength> tail_, stop_ids_, bad_words_, allowed_, seen_;
    Window<uint32_t, kChunk> counts_;
};

}  // namespace sampling
