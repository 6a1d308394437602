// Counts and weighs the tokens of a row from a floor up, for top-p, ranks and logprobs.
#pragma once

#include "reader.hpp"
#include "weights.hpp"

namespace sampling {

// Remembers recent weights, since a long row of bfloat16 logits has only a few hundred distinct ones. An entry is
// used only for the very logit that it was computed from. Clear the cache whenever the LogWeights change.
class WeightCache {
public:
    void clear() {
        for (Order& order : orders_) order = kNone;
    }

    Weight of(Order order, const LogWeights& log_weights) {
        const uint32_t place = (order >> 16) % kSize;
        if (orders_[place] != order) orders_[place] = order, weights_[place] = weight_of(log_weights(order));
        return weights_[place];
    }

private:
    static constexpr uint32_t kSize = 512;
    Order orders_[kSize];
    Weight weights_[kSize];
};

inline uint32_t count_from(RowReader& row, Key floor) {
    uint32_t total = 0;
    for (row.start(floor); const uint32_t count = row.next();) total += count;
    return total;
}

// A caller who only asks whether the total reaches `enough` lets this stop as soon as it does.
[[gnu::noinline]] inline Weight weight_from(
    RowReader& row, WeightCache& cache, Key floor, const LogWeights& log_weights, Weight enough = ~Weight{0}) {
    Weight total = 0;
    cache.clear();
    for (row.start(floor); const uint32_t count = total < enough ? row.next() : 0;) {
        for (uint32_t i = 0; i < count; i++) total += cache.of(key_order(row.key(i)), log_weights);
    }
    return total;
}

// The whole row's weight, if the scan weighed it. No logit is read: the scan summed each block's weights relative to
// the block's own best, so each sum only has to be multiplied by the weight of that best.
[[gnu::noinline]] inline Weight row_weight(Summaries& summaries, const LogWeights& log_weights) {
    Weight total = 0;
    summaries.for_each_block([&](uint32_t, const BlockSummary& block) {
        const uint32_t depth = -log_weights(block.best);
        const uint32_t shift = kBlockWeightBits + 31 - kWeightBits + (depth >> 24);
        if (shift < 64) total += Weight{block.weight} * fractional_power(depth) >> shift;
    });
    return total;
}

}  // namespace sampling
