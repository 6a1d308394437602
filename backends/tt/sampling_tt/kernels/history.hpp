// Appends tokens to a slot, and works out what its history then holds against the next step (specification, section 7).
// Every chip keeps the length and the ring; only the chip whose shard holds a token counts it.
#pragma once

#include "moving_bans.hpp"
#include "repeats.hpp"
#include "thinking.hpp"

namespace sampling {

class History {
public:
    void open(const Arguments& arguments, uint32_t slot, Span shard, SlotHeader& header) {
        slot_ = {&arguments, slot, shard, &header};
        seen_.open(arguments.state, slot, array_offset(arguments, Array::kSeen), arguments.array_pitch);
        counts_.open(arguments.state, slot, array_offset(arguments, Array::kCounts), arguments.array_pitch * kChunk);
    }

    [[gnu::noinline]] void append(uint32_t token) {
        const Arguments& arguments = *slot_.arguments;
        Progress& progress = slot_.header->progress;
        const uint32_t place = arguments.ring_offset / 4 + progress.length % arguments.ring_length;
        writer_.write(0, arguments.state, slot_.number, place, token);
        wait_for_writes();
        progress.length++, progress.output_length++;
        if (arguments.markers.page_size) thinking_.follow(slot_, token);
        if (!slot_.shard.holds(token)) return;
        const uint32_t local = token - slot_.shard.first, chunk = local / kChunk;
        if (!seen_[chunk]) {
            // Admission does not clear the counts of chunks that the request has not seen, so their first token does.
            for (uint32_t& word : zeros_) word = 0;
            const uint32_t offset = array_offset(arguments, Array::kCounts);
            write(arguments.state, slot_.number, offset + chunk * sizeof(zeros_), zeros_, sizeof(zeros_));
            wait_for_writes();
        }
        seen_.set(chunk, seen_[chunk] | 1u << local % kChunk);
        counts_.set(local, counts_[local] + 2);  // The lowest bit stands for the prompt.
    }

    // The token's seen bit may stay, since a count of 0 brings no penalty.
    void take_back(uint32_t token) {
        slot_.header->progress.length--, slot_.header->progress.output_length--;
        const uint32_t local = token - slot_.shard.first;
        if (slot_.shard.holds(token)) counts_.set(local, counts_[local] - 2);
    }

    // Brings all that follows from the history up to date, and stores the progress.
    [[gnu::noinline]] void close() {
        const SlotSettings& settings = slot_.header->settings;
        Progress& progress = slot_.header->progress;
        if (settings.stop_id_count || settings.bad_words_size) bans_.update(slot_);
        if (settings.flags & Flag::kRepeats) repeats_.update(slot_);
        if (settings.flags & Flag::kBudget) progress.forced = thinking_.forced_token(slot_);
        constexpr uint32_t kUnchanged = offsetof(Progress, output_length);
        write(
            slot_.arguments->state, slot_.number, kProgressOffset + kUnchanged, &progress.output_length,
            sizeof(Progress) - kUnchanged);
        wait_for_writes();
    }

private:
    OpenSlot slot_;
    WordWriter<1> writer_;
    alignas(16) uint32_t zeros_[kChunk];
    Window<uint32_t, 16> seen_;
    Window<uint32_t, kChunk> counts_;
    Thinking thinking_;
    MovingBans bans_;
    RepeatWriter repeats_;
};

}  // namespace sampling
