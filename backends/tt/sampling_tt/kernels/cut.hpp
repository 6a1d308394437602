// Finds where top-k or top-p ends in a row that is split over shards.
//
// Each round, every shard sends a histogram over the next bits of the Order, among its tokens that share the bits found
// so far. A token's *amount* is 1 for top-k, and its weight for top-p. The cut lies in the bin where the running total,
// from the highest bin down, reaches the target. All shards add up the same integers, so they find the same bin.
#pragma once

#include "measure.hpp"
#include "messages.hpp"

namespace sampling {

struct Cut {
    Message kind;  // which histograms it takes; kNothing if the row needs no cut
    uint32_t round;
    Order order;      // the bits found so far
    bool is_found;    // It stays false if the target is never reached, and then every token stays.
    uint64_t target;  // what is left of it below the bins that have been passed
    uint64_t kept;    // the amount in those bins, and in the end that of all tokens that stay
    uint64_t tie;     // the amount of one token at the cut
    uint64_t own_target;  // what the ties of lower shards leave of the target

    void open(Message of_kind, uint64_t with_target) { *this = {of_kind, 0, 0, false, with_target, 0, 0, 0}; }
    bool takes(Message message) const { return kind == message && round < kCutRounds; }
    uint32_t shift() const { return 32 - kCutBits * (round + 1); }

    // Of a cut that is found. Ties rank by id, which is the order in which the reader gives them.
    [[gnu::noinline]] Key own_floor(RowReader& reader) const {
        if (!own_target) return floor_at(order + 1);
        uint64_t reached = 0;
        for (reader.start(floor_at(order)); const uint32_t count = reader.next();) {
            for (uint32_t i = 0; i < count; i++) {
                if (key_order(reader.key(i)) == order && (reached += tie) >= own_target) return reader.key(i);
            }
        }
        return floor_at(order);
    }
};

class Histogram {
public:
    // Of the shard's keys from `floor` up.
    [[gnu::noinline]] void send_own(
        const Arguments& arguments, const Row& row, const Cut& cut, RowReader& reader, Key floor, WeightCache& cache,
        const LogWeights& log_weights) {
        const uint32_t shift = cut.shift();
        const bool weighs = cut.kind == Message::kTopPHistogram;
        std::fill_n(bins_, kBins, 0);
        cache.clear();
        for (reader.start(std::max(floor, floor_at(cut.order))); const uint32_t count = reader.next();) {
            for (uint32_t i = 0; i < count; i++) {
                const Order order = key_order(reader.key(i));
                const uint32_t bin = (order - cut.order) >> shift;
                if (bin < kBins) bins_[bin] += weighs ? cache.of(order, log_weights) : 1;
            }
        }
        for (uint32_t bin = 0; bin < kBins; bin++) words_[bin] = bins_[bin], words_[kBins + bin] = bins_[bin] >> 32;
        send(arguments, row, 0, words_, arguments.sent.page_size);
    }

    // Moves the cut on by one round.
    [[gnu::noinline]] void take_all(
        const Arguments& arguments, const Row& row, uint32_t own_shard, Cut& cut, const LogWeights& log_weights) {
        add_up(arguments, row, arguments.shards);
        uint32_t bin = kBins;
        for (; bin && bins_[bin - 1] < cut.target; bin--) cut.target -= bins_[bin - 1], cut.kept += bins_[bin - 1];
        if (!bin--) {
            cut.round = kCutRounds;
            return;
        }
        cut.order |= bin << cut.shift();
        if (++cut.round < kCutRounds) return;
        cut.is_found = true;
        cut.tie = cut.kind == Message::kTopPHistogram ? weight_of(log_weights(cut.order)) : 1;
        cut.kept += (cut.target + cut.tie - 1) / cut.tie * cut.tie;
        add_up(arguments, row, own_shard);
        cut.own_target = cut.target - std::min(cut.target, bins_[bin]);
    }

private:
    static constexpr uint32_t kBins = 1 << kCutBits;

    // The histograms of so many shards, from the first.
    [[gnu::noinline]] void add_up(const Arguments& arguments, const Row& row, uint32_t shards) {
        std::fill_n(bins_, kBins, 0);
        if (arguments.received_kind == Message::kTopKHistogram) std::fill_n(words_ + kBins, kBins, 0);
        for (uint32_t shard = 0; shard < shards; shard++) {
            receive(arguments, arguments.received, row, shard, words_, arguments.received.page_size);
            for (uint32_t bin = 0; bin < kBins; bin++) bins_[bin] += uint64_t{words_[kBins + bin]} << 32 | words_[bin];
        }
    }

    // A message has each bin's low word, and then each bin's high word. That of top-k ends after the low ones.
    alignas(64) uint32_t words_[2 * kBins];
    uint64_t bins_[kBins];
};

}  // namespace sampling
