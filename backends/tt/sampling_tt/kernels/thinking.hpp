// Follows a request into and out of its thoughts, and finds the token that its budget forces (specification, 2.10).
// A thought may start further back than the ring reaches, so every append looks for the markers, budget or not.
#pragma once

#include "ring.hpp"

namespace sampling {

class Thinking {
public:
    // Call this once `token` is in the ring.
    [[gnu::noinline]] void follow(const OpenSlot& slot, uint32_t token) {
        Progress& progress = slot.header->progress;
        const Phrase start = read_markers(slot), end = start.next();
        if (token != start.last() && token != end.last()) return;
        const uint32_t known = std::min(progress.length, kMaxMarkerLength);
        const uint32_t* const newest = slot.read_newest(known, newest_);
        if (end.stands_before(newest, known, end.length())) progress.thought_start = kNone;
        else if (start.stands_before(newest, known, start.length())) progress.thought_start = progress.length;
    }

    // kNone if the request is free.
    [[gnu::noinline]] uint32_t forced_token(const OpenSlot& slot) {
        const Progress& progress = slot.header->progress;
        const uint32_t spent = progress.length - progress.thought_start;
        if (progress.thought_start == kNone || spent < slot.header->settings.thinking_budget) return kNone;
        const Phrase forced_end = read_markers(slot).next().next();
        const uint32_t known = std::min(spent, forced_end.length() - 1);
        const uint32_t* const newest = slot.read_newest(known, newest_);
        uint32_t emitted = known;
        while (!forced_end.stands_before(newest, known, emitted)) emitted--;
        return forced_end[emitted];
    }

private:
    Phrase read_markers(const OpenSlot& slot) {
        read(slot.arguments->markers, 0, 0, markers_, slot.arguments->markers.page_size);
        wait_for_reads();
        return {markers_};
    }

    alignas(64) uint32_t markers_[kMarkersRoom];
    Stretch<kMaxMarkerLength> newest_;
};

}  // namespace sampling
