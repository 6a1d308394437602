// Looks chunks up in a slot's list of repeats, which _layout.py describes and repeats.hpp writes.
// Chunks are mostly asked for in ascending order, and few have a repeat, so most need no search.
#pragma once

#include "layout.hpp"

namespace sampling {

class RepeatList {
public:
    [[gnu::noinline]] void open(const Arguments& arguments, uint32_t slot) {
        const uint32_t room = (arguments.ring_offset - arguments.repeats_offset) / 4;
        words_.open(arguments.state, slot, arguments.repeats_offset, room);
        end_ = kFirstRepeat + words_[0], passed_ = 0;
        move_to(kFirstRepeat);
    }

    // The first chunk from this one on that has a repeat. If there is none, it lies past every vocabulary.
    uint32_t next_chunk(uint32_t chunk) {
        if (chunk < passed_ || chunk_of(entry_) < chunk) search(chunk);
        return chunk_of(entry_);
    }

    // A bit for each of the chunk's repeats.
    [[gnu::noinline]] uint32_t lanes(uint32_t chunk) {
        if (next_chunk(chunk) != chunk) return 0;
        uint32_t found = 0;
        for (passed_ = chunk + 1; chunk_of(entry_) == chunk; move_to(place_ + 1)) {
            const uint32_t lane = (entry_ >> kRepeatShift) % kChunk;
            found |= 1u << lane, lengths_[lane] = entry_ & kBannedRepeat;
        }
        return found;
    }

    // The L of a repeat in the chunk whose lanes were last asked for, or kBannedRepeat.
    uint32_t length(uint32_t lane) const { return lengths_[lane]; }

private:
    static uint32_t chunk_of(uint32_t entry) { return (entry >> kRepeatShift) / kChunk; }

    void move_to(uint32_t place) { place_ = place, entry_ = place < end_ ? words_[place] : kNone; }

    [[gnu::noinline]] void search(uint32_t chunk) {
        uint32_t low = chunk < passed_ ? kFirstRepeat : place_ + 1, high = chunk < passed_ ? place_ : end_;
        while (low < high) {
            const uint32_t middle = (low + high) / 2;
            if (chunk_of(words_[middle]) < chunk) low = middle + 1;
            else high = middle;
        }
        passed_ = chunk;
        move_to(low);
    }

    // `entry_` lies at `place_`, and is the first whose chunk is at least `passed_`.
    uint32_t end_, passed_, place_, entry_;
    uint8_t lengths_[kChunk];
    Window<uint32_t, 64> words_;
};

}  // namespace sampling
