// Finds where the newest tokens of a history also stand earlier in a window, and which token follows them there.
//
// A token's *distance* is the number of tokens after it. The search goes back through the window a stretch at a time,
// and stops only at copies of the newest token. There it measures the match by the Z algorithm: within an earlier
// match, the history repeats its own end, so what was measured there need not be compared again. However the window
// repeats itself, the work is linear in its length.
//
// In a loop, match after match has the full length. The search then only follows the loop back to where it began.
// Each match on the way is a copy of the one a period later, with the same token behind it, so it adds nothing.
#pragma once

#include <utility>

#include "ring.hpp"

namespace sampling {

class MatchFinder {
public:
    // Reads the tokens that are looked for.
    void open(const OpenSlot& slot) {
        slot_ = &slot;
        newest_ = slot.read_newest(std::min(slot.header->progress.length, kMaxMatch), newest_room_) - 1;
    }

    uint32_t token_at(uint32_t distance) const { return *(newest_ - distance); }

    // Calls `see` with the token behind each match of at least `least` tokens, and with its length, counted up to
    // `most`. Placeholders match each other here. It may leave out a call that would be the same as an earlier one.
    template <typename See>
    [[gnu::always_inline]] void for_each_match(uint32_t window, uint32_t least, uint32_t most, See see) {
        const uint32_t length = slot_->header->progress.length;
        window = std::min(window, length);
        // The match that reaches furthest back covers the distances from `box_start` up to `box_end`.
        uint32_t box_start = 0, box_end = 0;
        for (uint32_t done = 0; done + least < window; done += kStretch) {
            const uint32_t count = std::min(window - done, kStretch + kMaxMatch);
            // The token at a distance d lies at `origin[done - d]`, and the first match ends one before the origin.
            const uint32_t* const origin = slot_->read_ring(length - done, count, stretch_.words + kSearched) - 1;
            const uint32_t* const stop = origin - 1 - std::min(window - least - done, kStretch);
            if (!least) {
                for (const uint32_t* end = origin - 1; end != stop; end--) see(end[1], 0);
                continue;
            }
            const uint32_t* const newest = newest_;
            const uint32_t wanted = *newest;
            const uint32_t* last_full = nullptr;
            for (const uint32_t* end = origin - 1; (end = find_back(end, stop, wanted)) > stop; end--) {
                const uint32_t distance = done + (origin - end);
                uint32_t matched = distance < box_end ? matched_[distance - box_start] : 1;
                if (distance + matched >= box_end) {
                    const uint32_t limit = std::min(most, window - distance);
                    matched = distance < box_end ? box_end - distance : 1;
                    matched += count_equal(end - matched, newest - matched, limit - matched);
                    box_start = distance, box_end = distance + matched;
                }
                if (distance < kMaxMatch) matched_[distance] = matched;
                if (matched < least) continue;
                see(end[1], matched);
                // No nearer match may be passed over, since `matched_` needs them all.
                if (matched < most || distance < kMaxMatch) continue;
                const uint32_t* const later = std::exchange(last_full, end);
                if (later) end -= count_many_equal(end - most, later - most, count - (origin - end) - most);
            }
        }
    }

private:
    static constexpr uint32_t kStretch = 2048, kSearched = 16;

    // The last copy of `token` from `from` down, or at most `stop` if there is none above that. It looks at kSearched
    // words at a time, so it may read as many under `stop`.
    [[gnu::always_inline]] static const uint32_t* find_back(
        const uint32_t* from, const uint32_t* stop, uint32_t token) {
        for (; from > stop; from -= kSearched) {
#pragma GCC unroll 16
            for (uint32_t i = 0; i < kSearched; i++) {
                if (__builtin_expect(*(from - i) == token, 0)) return from - i;
            }
        }
        return from;
    }

    // For how many words, up to `most`, the two are equal from there down.
    [[gnu::always_inline]] static uint32_t count_equal(const uint32_t* first, const uint32_t* second, uint32_t most) {
        const uint32_t *next = first, *const stop = first - most;
        while (next != stop && *next == *second) next--, second--;
        return first - next;
    }

    [[gnu::noinline]] static uint32_t count_many_equal(const uint32_t* first, const uint32_t* second, uint32_t most) {
        uint32_t equal = 0;
        for (; equal + kSearched <= most; equal += kSearched, first -= kSearched, second -= kSearched) {
#pragma GCC unroll 16
            for (uint32_t i = 0; i < kSearched; i++) {
                if (__builtin_expect(*(first - i) != *(second - i), 0)) return equal + i;
            }
        }
        return equal + count_equal(first, second, most - equal);
    }

    const OpenSlot* slot_;
    const uint32_t* newest_;
    uint8_t matched_[kMaxMatch];  // by distance, for those that have a copy of the newest token
    Stretch<kMaxMatch> newest_room_;
    Stretch<kSearched + kStretch + kMaxMatch> stretch_;
};

}  // namespace sampling
