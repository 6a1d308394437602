// Finds the floor of a top-k or top-p that keeps too many tokens to sort.
//
// Each pass divides a range of keys into bins, and adds up the tokens or the weight in each. Going through the bins
// from the highest, the cutoff lies in the one where the running total reaches the target, and the next pass
// divides that bin. The totals are integers and no two keys are equal, so this ends at exactly one key.
#pragma once

#include <algorithm>
#include <iterator>

#include "measure.hpp"

namespace sampling {

class CutoffFinder {
public:
    // The k-th key, or kLowestKey if the row has fewer. `best` is the first.
    Key top_k_floor(RowReader& row, Key best, uint32_t k) { return find(row, kLowestKey, best, k, nullptr, nullptr); }

    // The last key, from `floor` up, that has less weight than `limit` before it (3.3).
    Key top_p_floor(
        RowReader& row, WeightCache& cache, Key floor, Key best, Weight limit, const LogWeights& log_weights) {
        cache.clear();
        return find(row, floor, best, limit, &cache, &log_weights);
    }

private:
    static constexpr int kBinBits = 8;

    struct Bin {
        uint64_t amount;
        // The lowest and highest key that fell into the bin. They are usually far closer than its edges.
        Key low, high;
    };

    // Without `log_weights`, each token counts as 1.
    [[gnu::noinline]] Key find(
        RowReader& row, Key low, Key high, uint64_t target, WeightCache* cache, const LogWeights* log_weights) {
        while (low < high) {
            const int shift = std::max(0, 64 - __builtin_clzll(high - low) - kBinBits);
            for (Bin& bin : bins_) bin = {0, kHighestKey, kNoKey};
            for (row.start(low); const uint32_t count = row.next();) {
                for (uint32_t i = 0; i < count; i++) {
                    const Key key = row.key(i);
                    if (key > high) continue;  // An earlier pass has taken it off the target.
                    Bin& bin = bins_[(high - key) >> shift];
                    bin.amount += log_weights ? cache->of(key_order(key), *log_weights) : 1;
                    bin.low = std::min(bin.low, key), bin.high = std::max(bin.high, key);
                }
            }
            const Bin* bin = bins_;
            for (; bin != std::end(bins_) && bin->amount < target; bin++) target -= bin->amount;
            if (bin == std::end(bins_)) break;  // The target is never reached, so every token stays.
            low = bin->low, high = bin->high;
        }
        return low;
    }

    Bin bins_[1 << kBinBits];
};

}  // namespace sampling
