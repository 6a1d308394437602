// Works out tokens' logprobs, and the top-n list (specification, section 6).
#pragma once

#include "ranking.hpp"
#include "real.hpp"
#include "results.hpp"

namespace sampling {

// Gives the logprobs of a softmax, as the bits of float32s.
struct Logprobs {
    // `best_key` is kNoKey if the softmax has no tokens. Unless it is finite, the total weight does not matter.
    Logprobs(Key best_key, Real given_inverse_temperature, Weight total)
        : best(best_key),
          inverse_temperature(given_inverse_temperature),
          is_certain(is_certain_with(best_key)),
          log_total(is_certain ? Real{} : log_of(total)) {}

    static bool is_certain_with(Key best) { return key_order(best) == kPlusInfinity || best == kNoKey; }

    // Whether a key that no filter drops has a probability above 0.
    bool is_possible(Key key) const { return key != kNoKey && (!is_certain || key == best); }

    // A log-weight in fixed point has too small a range for this, so the gap to the best is taken as a Real.
    [[gnu::noinline]] uint32_t of(Key key) const {
        if (is_certain || key < kLowestKey) return key == best ? 0 : kMinusInfinityBits;
        const Real gap = real_of(bits_of(key_order(key))) + -real_of(bits_of(key_order(best)));
        return float32_of(gap * inverse_temperature + -log_total, kInfinityBits);
    }

    // A list longer than the sorter's is made in rounds, each of which goes on below the last key of the one before.
    [[gnu::noinline]] void list_first(Ranking& ranking, Key kept_from, uint32_t wanted, TopList& top) const {
        const Key floor = is_certain ? best : kept_from;
        const Key* list = ranking.sorter.list();
        for (Key last = kHighestKey; top.length() < wanted;) {
            const uint32_t asked = std::min(wanted - top.length(), kMostSorted);
            const uint32_t count = ranking.sorter.sort_first(ranking.row, asked, last);
            for (uint32_t i = 0; i < count && list[i] >= floor; i++) top.add(key_token(list[i]), of(list[i]));
            if (!count || (last = list[count - 1]) < floor) break;
        }
    }

    const Key best;
    const Real inverse_temperature;
    const bool is_certain;  // 6.4
    const Real log_total;   // the natural logarithm of the total weight

private:
    [[gnu::noinline]] static Real log_of(Weight total) {
        // The best token alone weighs 1, so the total has more than 32 bits, and log2_of gets the top 32.
        const int shift = 32 - __builtin_clzll(total);
        const int32_t log2 = log2_of(total >> shift) - ((kWeightBits - shift + 0u) << 26);
        return make_real(log2, -26) * make_real(kLn2Q32 >> 2, -30);
    }
};

}  // namespace sampling
