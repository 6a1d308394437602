// One row's tokens in rank order. The scan's summaries decide which few chunks are read again.
#pragma once

#include <algorithm>
#include <functional>

#include "adjust.hpp"
#include "odds.hpp"

namespace sampling {

// The race of 4.2.
struct Race {
    const Leads& leads;
    Stream stream;
    Key winner = 0;
    int32_t score = INT32_MIN;

    bool may_win(Order bound, uint32_t least_hash) const { return leads(bound) + noise_ceiling(least_hash) >= score; }

    [[gnu::noinline]] void enter(Key key) {
        const uint32_t hash = stream.coarse_hash(scramble(key_token(key)));
        if (noise_ceiling(hash) < score) return;
        const int32_t lead = leads(key_order(key));
        if (lead + noise_ceiling(hash) < score) return;
        const int32_t own = lead + noise_of(hash);
        if (own > score || (own == score && key_token(key) < key_token(winner))) winner = key, score = own;
    }
};

struct Source {
    const Tiles& tiles;
    uint32_t row, slot;
    Span span;
    bool of_raw;
    bool adjust;
    bool has_hashes;
    bool bounds_only;  // the summaries are of raw logits, which no adjustment raises
};

class Ranking {
public:
    static constexpr uint32_t kMostSorted = 1024;

    void open(const Arguments& arguments, const Settings& settings, const Source& source) {
        tiles_ = &source.tiles, row_ = source.row, span_ = source.span;
        has_hashes_ = source.has_hashes, bounds_only_ = source.bounds_only, group_count_ = span_.groups();
        const uint32_t chunks = group_count_ * kGroupChunks;
        groups_.open(arguments.state, source.slot, arguments.groups_offset(source.of_raw), group_count_);
        bests_.open(arguments.state, source.slot, arguments.bests_offset(source.of_raw), chunks);
        hashes_.open(arguments.state, source.slot, arguments.hashes_offset(), chunks);
        adjuster_.open(arguments, settings, source.slot, row_, span_, source.adjust);
    }

    bool has_nan() {
        uint32_t found = 0;
        for_each_group([&](uint32_t, const GroupSummary& group) { found |= group.has_nan; });
        return found;
    }

    // Of a token that nothing adjusts.
    Key key_of(uint32_t token) {
        fetch((token - span_.first) / kChunk, 0);
        wait_for_reads();
        return make_key(order_of(fetched_line(0)[token % kChunk]), token);
    }

    // Sorts the first `count` <= kMostSorted tokens below `ceiling` into `sorted`, and returns how many there are.
    [[gnu::noinline]] uint32_t sort_first(uint32_t count, Key ceiling = kHighestKey) {
        // If k groups each hold a logit of at least x, so does the k-th token. Bounds promise less.
        uint32_t groups = bounds_only_ && adjuster_.changes_logits() ? count + count / 2 : count;
        for (;; groups = 2 * groups + 4) {
            const Key floor = group_floor(groups);
            const uint32_t found = collect(floor, ceiling, count);
            if (found < count && floor > kLowestKey) continue;
            std::sort(sorted, sorted + found, std::greater<Key>());
            return std::min(found, count);
        }
    }

    uint32_t count_from(Key floor) {
        uint32_t total = 0;
        for (start(floor, nullptr); const uint32_t count = next();) total += count;
        return total;
    }

    // Stops early once it has reached `enough`.
    [[gnu::noinline]] Weight weight_from(Key floor, const Leads& leads, Weight enough = ~Weight{0}) {
        Weight total = 0;
        for (start(floor, nullptr); const uint32_t count = total < enough ? next() : 0;) {
            for (uint32_t i = 0; i < count; i++) total += weight_of(leads(key_order(keys_[i])));
        }
        return total;
    }

    // From the scan's weights.
    [[gnu::noinline]] Weight whole_weight(const Leads& leads) {
        Weight total = 0;
        for_each_group([&](uint32_t, const GroupSummary& group) {
            const uint32_t depth = -leads(group.best), drop = 22 + 31 - kWeightBits + (depth >> 24);
            if (drop < 64) total += Weight{group.weight} * fractional_power(depth) >> drop;
        });
        return total;
    }

    // The lowest key, from `low` up, with less than `target` before it: by weight, or without `leads` by count.
    // Each pass narrows the keys to one of kBins ranges, from its lowest real key to its highest.
    [[gnu::noinline]] Key cutoff(Key low, Key high, uint64_t target, const Leads* leads) {
        while (low < high) {
            const int shift = std::max(0, 64 - __builtin_clzll(high - low) - kBinBits);
            for (Bin& bin : bins_) bin = {0, kHighestKey, 0};
            for (start(low, nullptr); const uint32_t count = next();) {
                for (uint32_t i = 0; i < count; i++) {
                    const Key key = keys_[i];
                    if (key > high) continue;
                    Bin& bin = bins_[(high - key) >> shift];
                    bin.amount += leads ? weight_of((*leads)(key_order(key))) : 1;
                    bin.low = std::min(bin.low, key), bin.high = std::max(bin.high, key);
                }
            }
            const Bin* bin = bins_;
            for (; bin != std::end(bins_) && bin->amount < target; bin++) target -= bin->amount;
            if (bin == std::end(bins_)) break;
            low = bin->low, high = bin->high;
        }
        return low;
    }

    // Enters every token from `floor` up that can still win.
    [[gnu::noinline]] void run_race(Key floor, Race& race) {
        const auto enter_all = [&] {
            while (const uint32_t count = next()) {
                for (uint32_t i = 0; i < count; i++) race.enter(keys_[i]);
            }
        };
        if (!has_hashes_) {
            start(floor, nullptr);
            return enter_all();
        }
        // The likeliest group goes first, since its score rules out nearly all others.
        uint32_t likeliest = 0;
        int32_t highest = INT32_MIN;
        for_each_group([&](uint32_t index, const GroupSummary& group) {
            const int32_t ceiling = race.leads(group.best) + noise_ceiling(group.least_hash);
            ceilings_[index] = ceiling;
            if (ceiling > highest && group.best >= key_order(floor)) highest = ceiling, likeliest = index;
        });
        start(floor, &race);
        next_group_ = likeliest, end_group_ = likeliest + 1;
        enter_all();
        ceilings_[likeliest] = INT32_MIN;
        start(floor, &race);
        enter_all();
    }

    Key sorted[2 * kMostSorted + kChunk];

private:
    static constexpr uint32_t kQueue = 2 * kGroupChunks, kSummaryWindow = 256, kMostGroups = (1 << 20) / kGroup;
    static constexpr int kBinBits = 8;

    struct Bin {
        uint64_t amount;
        Key low, high;
    };

    template <typename See>
    void for_each_group(See see) {
        for (uint32_t first = 0; first < group_count_; first += kSummaryWindow) {
            const GroupSummary* groups = &groups_[first];
            const uint32_t count = std::min(kSummaryWindow, group_count_ - first);
#pragma GCC unroll 4
            for (uint32_t i = 0; i < count; i++) see(first + i, groups[i]);
        }
    }

    // The best logit of the group that comes `rank`-th by that measure.
    Key group_floor(uint32_t rank) {
        if (rank > group_count_) return kLowestKey;
        for_each_group([&](uint32_t index, const GroupSummary& group) { group_bests_[index] = group.best; });
        std::nth_element(group_bests_, group_bests_ + rank - 1, group_bests_ + group_count_, std::greater<Order>());
        return std::max(Key{group_bests_[rank - 1]} << 32, kLowestKey);
    }

    // Gathers keys in `sorted`. Whenever there are twice as many as wanted, the better half raises the floor.
    uint32_t collect(Key floor, Key ceiling, uint32_t wanted) {
        uint32_t found = 0;
        for (start(floor, nullptr); const uint32_t count = next();) {
            for (uint32_t i = 0; i < count; i++) {
                if (keys_[i] < ceiling) sorted[found++] = keys_[i];
            }
            if (found >= 2 * wanted) {
                std::nth_element(sorted, sorted + wanted - 1, sorted + found, std::greater<Key>());
                found = wanted, floor_ = sorted[wanted - 1];
            }
        }
        return found;
    }

    void start(Key floor, const Race* race) {
        floor_ = std::max(floor, kLowestKey), race_ = race;
        next_group_ = taken_ = queued_ = 0, end_group_ = group_count_;
    }

    // Puts the next chunk's keys from the floor up into keys_, and returns how many; 0 at the end.
    [[gnu::noinline]] uint32_t next() {
        while (taken_ < queued_ || refill()) {
            const uint32_t chunk = queue_[taken_], first = span_.first + chunk * kChunk;
            const Line line = fetched_line(taken_++);
            const Marks marks = adjuster_.marks(chunk);
            const uint32_t may_rise = bounds_only_ ? 0 : marks.seen | marks.biased;
            uint32_t count = 0;
            for (uint32_t lanes = (reaching_lanes(line) | may_rise) & marks.allowed; lanes; lanes &= lanes - 1) {
                const uint32_t lane = __builtin_ctz(lanes);
                const Key key = make_key(adjuster_.adjusted(line[lane], chunk, lane, marks), first + lane);
                if (key >= floor_) keys_[count++] = key;
            }
            if (count) return count;
        }
        return 0;
    }

    // Reads many chunks at once, so that the wait for DRAM is shared.
    [[gnu::noinline]] bool refill() {
        const Order least = key_order(floor_);
        uint32_t queued = 0, group = next_group_;
        for (; group < end_group_ && queued <= kQueue - kGroupChunks; group++) {
            if (groups_[group].best < least || (race_ && ceilings_[group] < race_->score)) continue;
            const Order* bests = &bests_[group * kGroupChunks];
#pragma GCC unroll 16
            for (uint32_t i = 0; i < kGroupChunks; i++) {
                if (__builtin_expect(bests[i] >= least, 0)) queued += offer(group * kGroupChunks + i, bests[i], queued);
            }
        }
        wait_for_reads();
        next_group_ = group, taken_ = 0, queued_ = queued;
        return queued;
    }

    [[gnu::noinline]] bool offer(uint32_t chunk, Order best, uint32_t place) {
        if (make_key(best, span_.first + chunk * kChunk) < floor_) return false;
        if (race_ && !race_->may_win(best, hashes_[chunk])) return false;
        fetch(chunk, place);
        return true;
    }

    // One read takes both halves of the line, and the lines between them.
    void fetch(uint32_t chunk, uint32_t place) {
        const bool wide = tiles_->is_float32();
        const uint32_t offset = Line::offset(tiles_->line(row_), wide) & ~63u;
        read(tiles_->buffer, tiles_->page(row_, chunk), offset, fetched_[place], Line::face_size(wide) + 64);
        queue_[place] = chunk;
    }

    Line fetched_line(uint32_t place) const {
        const bool wide = tiles_->is_float32();
        return {fetched_[place] + Line::offset(tiles_->line(row_), wide) % 64, wide};
    }

    // At least the lanes whose raw logit reaches the floor.
    uint32_t reaching_lanes(Line line) const {
        const uint32_t bits = bits_of(key_order(floor_));
        if (floor_ == kLowestKey) return ~0u;
        if (key_order(floor_) > kZero) {
            return line.is_float32 ? lanes_where<int32_t>(line, std::greater_equal<int32_t>(), bits)
                                   : lanes_where<int16_t>(line, std::greater_equal<int32_t>(), bits >> 16);
        }
        return line.is_float32 ? lanes_where<uint32_t>(line, std::less_equal<uint32_t>(), bits | kSignBit)
                               : lanes_where<uint16_t>(line, std::less_equal<uint32_t>(), (bits | kSignBit) >> 16);
    }

    template <typename Word, typename Compare>
    static uint32_t lanes_where(Line line, Compare compare, uint32_t threshold) {
        uint32_t lanes = 0;
#pragma GCC unroll 32
        for (uint32_t lane = 0; lane < kChunk; lane++) {
            if (__builtin_expect(compare(line.at<Word>((lane & 16) * 16 + (lane & 15)), threshold), 0)) {
                lanes |= 1u << lane;
                asm("" : "+r"(lanes));  // Keeps the branch: a load and a jump not taken are the cheapest test.
            }
        }
        return lanes;
    }

    const Tiles* tiles_;
    const Race* race_;
    Span span_;
    Key floor_;
    uint32_t row_, group_count_, next_group_, end_group_, taken_, queued_;
    bool has_hashes_, bounds_only_;
    uint32_t queue_[kQueue];
    Key keys_[kChunk];
    Window<GroupSummary, kSummaryWindow> groups_;
    Window<Order, 1024> bests_, hashes_;
    Adjuster<1024> adjuster_;
    union {
        Order group_bests_[kMostGroups];
        int32_t ceilings_[kMostGroups];
        Bin bins_[1 << kBinBits];
    };
    alignas(64) uint8_t fetched_[kQueue][1024 + 64];
};

}  // namespace sampling
