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

// How many of the tokens in `columns` rank before a key. A forced token's raw logit may be -inf. All lower ids then
// come before it, and those of the higher ones that are above -inf.
inline uint32_t count_before(RowReader& row, Key key, Span columns) {
    const bool is_impossible = key < kLowestKey;
    const uint32_t end = columns.first + columns.count;
    uint32_t before = is_impossible ? std::clamp(key_token(key), columns.first, end) - columns.first : 0;
    for (row.start(key + 1); const uint32_t count = row.next();) {
        before += count;
        for (uint32_t i = 0; is_impossible && i < count; i++) before -= key_token(row.key(i)) < key_token(key);
    }
    return before;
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

// Usually a few heavy keys weigh as much as top-p's limit, and then it keeps no other. This gives their floor, or else
// `floor` as it is.
[[gnu::noinline]] inline Key floor_of_heavy_keys(
    RowReader& row, WeightCache& cache, Key floor, const LogWeights& log_weights, Weight limit) {
    for (const uint32_t depth : {6 << 24, 9 << 24, 12 << 24}) {
        const Key tried = log_weights.min_p_floor(depth);
        if (tried <= floor || !row.summaries.few_reach(key_order(tried))) break;
        if (weight_from(row, cache, tried, log_weights, limit) >= limit) return tried;
    }
    return floor;
}

}  // namespace sampling
