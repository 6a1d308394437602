// Writes a slot's list of repeats: the tokens that DRY penalises or an n-gram bans next (specification, 2.7 and 2.8).
//
// Every match gives an entry, and sorting brings a token's entries together, with the one that counts last. A long
// window may have more repeats than this core has room for. They are then listed in rounds, from the lowest token up.
#pragma once

#include <functional>

#include "matches.hpp"
#include "shell_sort.hpp"

namespace sampling {

class RepeatWriter {
public:
    [[gnu::noinline]] void update(const OpenSlot& slot) {
        const Arguments& arguments = *slot.arguments;
        const SlotSettings& settings = slot.header->settings;
        slot_ = &slot, flags_ = settings.flags;
        breakers_.open(arguments.state, slot.number, arguments.breakers_offset, Span{0, arguments.vocab_size}.chunks());
        exempt_.open(arguments.state, slot.number, array_offset(arguments, Array::kExempt), arguments.array_pitch);
        matches_.open(slot);
        uint32_t listed = 0;
        for (round_ = slot.shard; round_.count;) {
            end_ = entries_;
            if (settings.dry_window) collect(settings.dry_window, settings.dry_allowed_length, false);
            if (settings.ngram_window) collect(settings.ngram_window, settings.ngram_size - 1, true);
            tidy();
            const uint32_t count = end_ - entries_, next = round_.first + round_.count;
            const uint32_t offset = arguments.repeats_offset + 4 * (kFirstRepeat + listed);
            write_long(arguments.state, slot.number, offset, entries_, 4 * count);
            wait_for_writes();
            listed += count, round_ = {next, slot.shard.first + slot.shard.count - next};
        }
        writer_.write(0, arguments.state, slot.number, arguments.repeats_offset / 4, listed);
        wait_for_writes();
    }

private:
    // Every round but the last lists exactly this many, so each write starts at a multiple of 16 bytes.
    static constexpr uint32_t kRoundEntries = 4096;

    [[gnu::noinline]] void collect(uint32_t window, uint32_t least, bool bans) {
        least_ = least, bans_ = bans, unbroken_ = 0, is_broken_ = false;
        // In a loop, match after match has the same token behind it.
        uint32_t last_token = kNone, last_length = 0;
        matches_.for_each_match(window, least, bans ? least : kMaxMatch, [&](uint32_t token, uint32_t length) {
            if (token != last_token || length > last_length) add(last_token = token, last_length = length);
        });
    }

    [[gnu::noinline]] void add(uint32_t token, uint32_t length) {
        if (!round_.holds(token)) return;
        if (length > unbroken_) length = cut_at_break(length);
        if (length < least_) return;
        *end_++ = (token - slot_->shard.first) << kRepeatShift | (bans_ ? kBannedRepeat : length);
        if (end_ == entries_ + 2 * kRoundEntries) tidy();
    }

    // No match goes back past the last placeholder, and none of DRY's past the last breaker. Looking a breaker up takes
    // a read, so only those tokens are looked at that a match covers.
    [[gnu::noinline]] uint32_t cut_at_break(uint32_t length) {
        while (unbroken_ < length && !is_broken_) {
            const uint32_t token = matches_.token_at(unbroken_);
            is_broken_ = token == kNone || (!bans_ && is_breaker(token));
            unbroken_ += !is_broken_;
        }
        return unbroken_;
    }

    // Leaves one entry for each token, and ends the round at the first token that it has no room for.
    [[gnu::noinline]] void tidy() {
        const uint32_t first = slot_->shard.first;
        shell_sort(entries_, end_ - entries_, std::less<uint32_t>());
        uint32_t* kept = entries_;
        for (const uint32_t* entry = entries_; entry != end_; entry++) {
            const uint32_t local = *entry >> kRepeatShift;
            if ((*entry & kBannedRepeat) == kBannedRepeat ? is_exempt(local) : is_breaker(first + local)) continue;
            if (kept != entries_ && kept[-1] >> kRepeatShift == local) kept--;
            if (kept == entries_ + kRoundEntries) {
                round_.count = first + local - round_.first;
                break;
            }
            *kept++ = *entry;
        }
        end_ = kept;
    }

    using Bitset = Window<uint32_t, 64>;
    static bool has(Bitset& bitset, uint32_t bit) { return bitset[bit / kChunk] >> bit % kChunk & 1; }
    bool is_breaker(uint32_t token) { return flags_ & Flag::kBreakers && has(breakers_, token); }
    bool is_exempt(uint32_t local) { return flags_ & Flag::kExemptions && has(exempt_, local); }

    const OpenSlot* slot_;
    Span round_;  // the tokens that are being listed
    uint32_t flags_, least_, *end_;
    uint32_t unbroken_;  // So many of the newest tokens are known to break no match.
    bool bans_, is_broken_;
    WordWriter<1> writer_;
    Bitset breakers_, exempt_;
    MatchFinder matches_;
    alignas(16) uint32_t entries_[2 * kRoundEntries];
};

}  // namespace sampling
