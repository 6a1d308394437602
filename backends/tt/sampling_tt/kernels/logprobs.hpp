// Works out tokens' logprobs, and the top-n list (specification, section 6).
#pragma once

#include "ranking.hpp"
#include "real.hpp"
#include "results.hpp"

namespace sampling {

// The softmax over the keys from `floor` up.
struct Distribution {
    Key best, floor;  // `best` is kNoKey if there are no such keys
    Factor log_weight_scale;
    Real inverse_temperature;
    bool is_weighed;  // the vector unit summed the row's weights, and the floor keeps all of it
};

// Gives the logprobs of a distribution, as the bits of float32s.
struct Logprobs {
    Logprobs(Ranking& ranking, const Distribution& given)
        : distribution(given),
          is_certain(key_order(given.best) == kPlusInfinity || given.best == kNoKey),
          log_total(is_certain ? Real{} : log_total_weight(ranking, given)) {}

    // A log-weight in fixed point has too small a range for this, so the gap to the best is taken as a Real.
    [[gnu::noinline]] uint32_t of(Key key) const {
        if (is_certain || key < kLowestKey) return key == distribution.best ? 0 : kMinusInfinityBits;
        const Real gap = real_of(bits_of(key_order(key))) + -real_of(bits_of(key_order(distribution.best)));
        return float32_of(gap * distribution.inverse_temperature + -log_total, kInfinityBits);
    }

    // A list longer than the sorter's is made in rounds, each of which goes on below the last key of the one before.
    [[gnu::noinline]] void list_first(Ranking& ranking, uint32_t wanted, TopList& top) const {
        const Key floor = is_certain ? distribution.best : distribution.floor;
        const Key* list = ranking.sorter.list();
        for (Key last = kHighestKey; top.length() < wanted;) {
            const uint32_t asked = std::min(wanted - top.length(), kMostSorted);
            const uint32_t count = ranking.sorter.sort_first(ranking.row, asked, last);
            for (uint32_t i = 0; i < count && list[i] >= floor; i++) top.add(key_token(list[i]), of(list[i]));
            if (!count || (last = list[count - 1]) < floor) break;
        }
    }

    const Distribution distribution;
    const bool is_certain;  // 6.4
    const Real log_total;   // the natural logarithm of the distribution's total weight

private:
    [[gnu::noinline]] static Real log_total_weight(Ranking& ranking, const Distribution& distribution) {
        const LogWeights log_weights(distribution.log_weight_scale, key_order(distribution.best));
        const Weight total = distribution.is_weighed
                                 ? ranking.row.summaries.weight()
                                 : weight_from(ranking.row, ranking.weights, distribution.floor, log_weights);
        // The best token alone weighs 1, so the total has more than 32 bits, and log2_of gets the top 32.
        const int shift = 32 - __builtin_clzll(total);
        const int32_t log2 = log2_of(total >> shift) - ((kWeightBits - shift + 0u) << 26);
        return make_real(log2, -26) * make_real(kLn2Q32 >> 2, -30);
    }
};

}  // namespace sampling
