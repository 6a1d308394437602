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
    int32_t score = kHopeless;

    // No token with a higher coarse hash can win, if its logit is at most `bound`.
    [[gnu::noinline]] uint32_t hash_limit(Order bound) const {
        const int32_t zeros = (score - leads(bound) - 257) >> 24;  // the inverse of noise_ceiling
        return ~0u >> std::clamp<int32_t>(zeros, 0, 16);
    }

    [[gnu::noinline]] void enter(Key key) {
        const uint32_t hash = stream.coarse_hash(scramble(key_token(key)));
        if (noise_ceiling(hash) < score) return;
        const int32_t lead = leads(key_order(key));
        if (lead + noise_ceiling(hash) < score) return;
        const int32_t own = lead + noise_of(hash);
        if (own > score || (own == score && key_token(key) < key_token(winner))) winner = key, score = own;
    }
};

// Remembers recent weights: a long row of bfloat16 logits has only a few hundred distinct ones.
class WeightMemo {
public:
    void clear() {
        for (Order& order : orders_) order = kNone;
    }

    Weight of(Order order, const Leads& leads) {
        const uint32_t place = (order >> 16) % kSize;
        if (orders_[place] != order) orders_[place] = order, weights_[place] = weight_of(leads(order));
        return weights_[place];
    }

private:
    static constexpr uint32_t kSize = 512;
    Order orders_[kSize];
    Weight weights_[kSize];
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

inline Source source_of(const Arguments& arguments, Span columns, uint32_t row, uint32_t entry, bool of_raw) {
    const Tiles& tiles = of_raw && arguments.raw.buffer.page_size ? arguments.raw : arguments.logits;
    const bool adjust = !of_raw && arguments.adjust, has_hashes = !of_raw && entry & kScanHashes;
    const bool bounds_only = adjust && !(entry & kScanAdjusts) && !arguments.masked;
    return {tiles, row, entry >> kSlotShift, columns, of_raw, adjust, has_hashes, bounds_only};
}

// Every `stride`-th group. Parts interleave, since a vocabulary's likely tokens crowd at its start.
struct Part {
    uint32_t first = 0, stride = 1;
};

class Ranking {
public:
    static constexpr uint32_t kMostSorted = 1024;

    void open(const Arguments& arguments, const Settings& settings, const Source& source) {
        const uint32_t offset = Line::offset(source.tiles.line(source.row), source.tiles.is_float32());
        logits_ = source.tiles.buffer, first_page_ = source.tiles.page(source.row, 0), span_ = source.span;
        is_float32_ = source.tiles.is_float32(), fetch_offset_ = offset & ~63u, line_offset_ = offset % 64;
        has_hashes_ = source.has_hashes, bounds_only_ = source.bounds_only, group_count_ = span_.groups();
        const uint32_t chunks = group_count_ * kGroupChunks;
        groups_.open(arguments.state, source.slot, arguments.groups_offset(source.of_raw), group_count_);
        bests_.open(arguments.state, source.slot, arguments.bests_offset(source.of_raw), chunks);
        hashes_.open(arguments.state, source.slot, arguments.hashes_offset(), chunks);
        adjuster_.open(arguments, settings, source.slot, source.row, span_, source.adjust);
    }

    bool has_nan() {
        uint32_t found = 0;
        for_each_group([&](uint32_t, const GroupSummary& group) { found |= group.has_nan; });
        return found;
    }

    // Of a token that nothing adjusts.
    Key key_of(uint32_t token) {
        start(kLowestKey, nullptr);
        queue((token - span_.first) / kChunk, kInfinite);
        wait_for_reads();
        return make_key(order_of(fetched_line(0)[token % kChunk]), token);
    }

    // Sorts the first `count` <= kMostSorted tokens below `ceiling` into `sorted()`, and returns how many there are.
    [[gnu::noinline]] uint32_t sort_first(uint32_t count, Key ceiling = kHighestKey, uint32_t attempt = 0) {
        for (;; attempt++) {
            const Key floor = guess_floor(count, attempt);
            const uint32_t found = collect(floor, ceiling, count, {});
            if (found >= count || floor == kLowestKey) return sort_collected(found, count);
        }
    }

    // A part's share of sort_first's first attempt. All parts have the same floor, so if they find `count`
    // tokens between them, the best of those are the row's.
    uint32_t sort_part(uint32_t count, Part part) {
        return sort_collected(collect(guess_floor(count, 0), kHighestKey, count, part), count);
    }

    uint32_t count_from(Key floor) {
        uint32_t total = 0;
        for (start(floor, nullptr); const uint32_t count = next();) total += count;
        return total;
    }

    // Stops early once it has reached `enough`.
    [[gnu::noinline]] Weight weight_from(Key floor, const Leads& leads, Weight enough = ~Weight{0}) {
        Weight total = 0;
        weights_.clear();
        for (start(floor, nullptr); const uint32_t count = total < enough ? next() : 0;) {
            for (uint32_t i = 0; i < count; i++) total += weights_.of(key_order(keys_[i]), leads);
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
        weights_.clear();
        while (low < high) {
            const int shift = std::max(0, 64 - __builtin_clzll(high - low) - kBinBits);
            for (Bin& bin : bins_) bin = {0, kHighestKey, 0};
            for (start(low, nullptr); const uint32_t count = next();) {
                for (uint32_t i = 0; i < count; i++) {
                    const Key key = keys_[i];
                    if (key > high) continue;
                    Bin& bin = bins_[(high - key) >> shift];
                    bin.amount += leads ? weights_.of(key_order(key), *leads) : 1;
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
            const int32_t lead = race.leads(group.best), noise = noise_ceiling(group.least_hash);
            ceilings_[index] = lead + noise;
            // A coarse hash of 0 bounds the noise only loosely.
            const int32_t likely = lead + std::min<int32_t>(noise, 17 << 24);
            if (likely > highest && group.best >= key_order(floor)) highest = likely, likeliest = index;
        });
        start(floor, &race);
        next_group_ = likeliest, end_group_ = likeliest + 1;
        enter_all();
        ceilings_[likeliest] = INT32_MIN;
        start(floor, &race);
        enter_all();
    }

    Key* sorted() { return sorted_; }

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

    // If k groups each hold a logit of at least x, so does the k-th token. Bounds promise less.
    Key guess_floor(uint32_t count, uint32_t attempt) {
        const uint32_t first_rank = bounds_only_ && adjuster_.changes_logits() ? count + count / 2 : count;
        const uint32_t rank = ((first_rank + 4) << attempt) - 4;
        if (rank > group_count_) return kLowestKey;
        for_each_group([&](uint32_t index, const GroupSummary& group) { group_bests_[index] = group.best; });
        std::nth_element(group_bests_, group_bests_ + rank - 1, group_bests_ + group_count_, std::greater<Order>());
        return std::max(Key{group_bests_[rank - 1]} << 32, kLowestKey);
    }

    // Gathers keys in `sorted()`. Whenever there are twice as many as wanted, the better half raises the floor.
    uint32_t collect(Key floor, Key ceiling, uint32_t wanted, Part part) {
        uint32_t found = 0;
        for (start(floor, nullptr, part); const uint32_t count = next();) {
            for (uint32_t i = 0; i < count; i++) {
                if (keys_[i] < ceiling) sorted_[found++] = keys_[i];
            }
            if (found >= 2 * wanted) {
                std::nth_element(sorted_, sorted_ + wanted - 1, sorted_ + found, std::greater<Key>());
                found = wanted, floor_ = sorted_[wanted - 1];
            }
        }
        return found;
    }

    uint32_t sort_collected(uint32_t found, uint32_t wanted) {
        std::sort(sorted_, sorted_ + found, std::greater<Key>());
        return std::min(found, wanted);
    }

    void start(Key floor, const Race* race, Part part = {}) {
        floor_ = std::max(floor, kLowestKey), race_ = race;
        next_group_ = part.first, group_stride_ = part.stride, end_group_ = group_count_, taken_ = queued_ = 0;
    }

    // Puts the keys from the floor up of the next few chunks into keys_, and returns how many; 0 at the end.
    [[gnu::noinline]] uint32_t next() {
        Key* out = keys_;
        while (out == keys_ && (taken_ < queued_ || refill())) {
            // A race takes one chunk at a time, so that each score rules out more of the next.
            do out = add_keys(taken_++, out);
            while (taken_ < queued_ && out < keys_ + kChunk && !race_);
        }
        return out - keys_;
    }

    [[gnu::always_inline]] Key* add_keys(uint32_t place, Key* out) {
        const uint32_t chunk = queue_[place], first = span_.first + chunk * kChunk;
        const Line line = fetched_line(place);
        const Marks marks = adjuster_.marks(chunk);
        const uint32_t may_rise = bounds_only_ ? 0 : marks.seen | marks.biased;
        uint32_t lanes = (reaching_lanes(line) | may_rise) & marks.allowed;
        if (race_) lanes = contending_lanes(lanes, chunk);
        for (const Key floor = floor_; lanes; lanes &= lanes - 1) {
            const uint32_t lane = __builtin_ctz(lanes);
            const Key key = make_key(adjuster_.adjusted(line[lane], chunk, lane, marks), first + lane);
            if (key >= floor) *out++ = key;
        }
        return out;
    }

    [[gnu::noinline]] uint32_t contending_lanes(uint32_t lanes, uint32_t chunk) {
        const uint32_t limit = race_->hash_limit(bests_[chunk]), first = span_.first + chunk * kChunk;
        if (hashes_[chunk] > limit) return 0;
        const Stream stream = race_->stream;
        for (uint32_t rest = lanes; rest; rest &= rest - 1) {
            if (stream.coarse_hash(scramble(first + __builtin_ctz(rest))) > limit) lanes ^= rest & -rest;
        }
        return lanes;
    }

    // Reads many chunks at once, so that the wait for DRAM is shared.
    [[gnu::noinline]] bool refill() {
        const Order least = key_order(floor_);
        taken_ = queued_ = 0;
        while (next_group_ < end_group_ && queued_ <= kQueue - kGroupChunks) {
            const uint32_t end = std::min(end_group_, (next_group_ / kSummaryWindow + 1) * kSummaryWindow);
            const GroupSummary* groups = &groups_[next_group_];
            uint32_t ahead = 0;
            while (ahead < end - next_group_ && groups[ahead].best < least) ahead += group_stride_;
            next_group_ += ahead;
            if (next_group_ >= end) continue;
            if (race_) queue_contenders(next_group_, groups[ahead].best);
            else queue_reaching(next_group_, least);
            next_group_ += group_stride_;
        }
        wait_for_reads();
        return queued_;
    }

    [[gnu::always_inline]] void queue_reaching(uint32_t group, Order least) {
        const Order* bests = &bests_[group * kGroupChunks];
#pragma GCC unroll 16
        for (uint32_t i = 0; i < kGroupChunks; i++) {
            if (__builtin_expect(bests[i] >= least, 0)) queue(group * kGroupChunks + i, bests[i]);
        }
    }

    [[gnu::noinline]] void queue_contenders(uint32_t group, Order group_best) {
        if (ceilings_[group] < race_->score) return;
        const uint32_t first = group * kGroupChunks, limit = race_->hash_limit(group_best);
        const Order* bests = &bests_[first];
        const uint32_t* hashes = &hashes_[first];
        // A lower logit never has a higher limit, so one refusal spares working out the limits below it.
        Order refused = kNothing;
        uint32_t refused_limit = 0;
        for (uint32_t i = 0; i < kGroupChunks; i++) {
            if (bests[i] < key_order(floor_) || hashes[i] > (bests[i] <= refused ? refused_limit : limit)) continue;
            const uint32_t own_limit = race_->hash_limit(bests[i]);
            if (hashes[i] <= own_limit) queue(first + i, bests[i]);
            else if (bests[i] > refused) refused = bests[i], refused_limit = own_limit;
        }
    }

    // One read takes both halves of the line, and the lines between them.
    [[gnu::noinline]] void queue(uint32_t chunk, Order best) {
        if (make_key(best, span_.first + chunk * kChunk) < floor_) return;
        const uint32_t place = queued_++;
        queue_[place] = chunk;
        read(logits_, first_page_ + chunk, fetch_offset_, fetched_[place], Line::face_size(is_float32_) + 64);
    }

    Line fetched_line(uint32_t place) const { return {fetched_[place] + line_offset_, is_float32_}; }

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

    // Small members come first, where a load reaches them in one instruction.
    Buffer logits_;
    const Race* race_;
    Span span_;
    Key floor_;
    uint32_t first_page_, fetch_offset_, line_offset_, group_count_;
    uint32_t next_group_, group_stride_, end_group_, taken_, queued_;
    bool is_float32_, has_hashes_, bounds_only_;
    uint32_t queue_[kQueue];
    Key keys_[2 * kChunk];
    Adjuster<1024> adjuster_;
    Window<GroupSummary, kSummaryWindow> groups_;
    Window<Order, 1024> bests_, hashes_;
    WeightMemo weights_;
    Key sorted_[2 * kMostSorted + 2 * kChunk];
    union {
        Order group_bests_[kMostGroups];
        int32_t ceilings_[kMostGroups];
        Bin bins_[1 << kBinBits];
    };
    alignas(64) uint8_t fetched_[kQueue][1024 + 64];
};

}  // namespace sampling
