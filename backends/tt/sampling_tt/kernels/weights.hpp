// Tokens' weights, in fixed point (specification, section 3).
//
// A log-weight is log2 of a token's weight, (logit - best) * log2(e) / temperature, with 24 bits of fraction. It is
// never above 0, and its negation is called a depth. Each logit is scaled and rounded by itself, and only then is the
// best subtracted. Another best therefore shifts all log-weights by exactly the same amount, and the same token wins
// the race. That lets a shard find its own staircase before it knows the best of the whole row.
//
// Weights are integers too, so a sum of them does not depend on the order of its terms (4.5).
#pragma once

#include <algorithm>

#include "fixed_point.hpp"
#include "keys.hpp"

namespace sampling {

using Weight = uint64_t;
constexpr int kWeightBits = 40;  // of fraction

// Lower log-weights are raised to this one. That changes nothing: it weighs 0, and no noise makes up for it.
constexpr int32_t kLeastLogWeight = -(64 << 24);

// The scale for a temperature of 1.
constexpr Factor kRawLogWeightScale{kLog2EQ31, -31};

inline Weight weight_of(int32_t log_weight) {
    const uint32_t depth = -log_weight;
    if (depth >> 24 > kWeightBits) return 0;
    // The power has 31 bits of fraction. Most weights are light enough for one word, which is far quicker to shift.
    const uint32_t power = fractional_power(depth), shift = (depth >> 24) - (kWeightBits - 31);
    return shift < 32 ? power >> shift : Weight{power} << -shift;
}

// Gives the log-weight of any logit, for one temperature and one best logit.
class LogWeights {
public:
    // `best` is finite.
    [[gnu::noinline]] LogWeights(Factor scale, Order best) : scale_(scale), best_(best), scaled_best_(scaled(best)) {
        const bool is_ordinary = -kOrdinary < scaled_best_ && scaled_best_ < kOrdinary;
        top_field_ = is_ordinary ? 100 - scale.exponent : -1;
    }

    // `order` may be an upper bound from a summary, and so may lie above the best. No real logit does, so that gives 0.
    //
    // Nearly every logit scales to less than kOrdinary, and then this does in one word what `scaled` does in two.
    [[gnu::always_inline]] int32_t operator()(Order order) const {
        const uint32_t bits = bits_of(order), field = bits << 1 >> 24, shift = top_field_ - field;
        if (__builtin_expect(shift >= 30 || field - 1 >= 254, 0)) return clamped(order);
        const int32_t magnitude = high_product(bits << 8 | kSignBit, scale_.mantissa) >> 2 >> shift;
        const int32_t own = order < kZero ? -magnitude : magnitude;
        return std::clamp<int32_t>(own - static_cast<int32_t>(scaled_best_), kLeastLogWeight, 0);
    }

    // A tiny min-p lies below kLeastLogWeight, and needs the unclamped log-weight.
    bool passes_min_p(Order order, uint32_t min_p_depth) const {
        const bool is_tiny = min_p_depth >= -kLeastLogWeight;
        return (is_tiny ? unclamped(order) : (*this)(order)) >= -int64_t{min_p_depth};
    }

    // Found by bisection with passes_min_p itself, so the floor and that test agree on every logit.
    [[gnu::noinline]] Key min_p_floor(uint32_t min_p_depth) const {
        if (min_p_depth == kNone) return kLowestKey;
        Order low = kMinusInfinity + 1, high = best_;
        while (low < high) {
            const Order middle = low + (high - low) / 2;
            if (passes_min_p(middle, min_p_depth)) high = middle;
            else low = middle + 1;
        }
        return floor_at(low);
    }

private:
    // Stands for a scaled logit too large to hold. Out there, even neighbouring floats differ in weight by thousands
    // of powers of two, so every logit but the best itself weighs nothing.
    static constexpr int64_t kHuge = int64_t{1} << 61;

    static constexpr int64_t kOrdinary = 1 << 30;

    [[gnu::noinline]] int32_t clamped(Order order) const {
        return order > best_ ? 0 : std::max<int64_t>(unclamped(order), kLeastLogWeight);
    }

    // `order` is no higher than the best.
    [[gnu::noinline]] int64_t unclamped(Order order) const {
        if (order == best_) return 0;
        const int64_t own = scaled(order);
        return own == kHuge || scaled_best_ == kHuge || order == kMinusInfinity ? -kHuge : own - scaled_best_;
    }

    // The logit times the scale, with 24 bits of fraction, rounded towards 0.
    int64_t scaled(Order order) const {
        const uint32_t bits = bits_of(order), field = bits >> 23 & 0xFF;
        const uint32_t mantissa = (bits & 0x7FFFFF) | (field ? 0x800000 : 0);
        const int32_t shift = 126 - static_cast<int32_t>(field ? field : 1) - scale_.exponent;
        if (shift < -4) return kHuge;
        // Ordinary logits need only the product's high word, which spares a 64-bit shift.
        const int64_t magnitude = shift > 55    ? 0
                                  : shift >= 24 ? high_product(mantissa << 8, scale_.mantissa) >> (shift - 24)
                                                : uint64_t{mantissa} * scale_.mantissa << 4 >> (shift + 4);
        return bits & kSignBit ? -magnitude : magnitude;
    }

    Factor scale_;
    Order best_;
    int64_t scaled_best_;
    int32_t top_field_;  // the highest exponent field of a logit that scales to less than kOrdinary
};

// Top-p keeps a token while the weight before it is under this (3.3). It is at least 1, so the first always stays.
inline Weight top_p_limit(Weight total, Factor cut) {
    const Weight scaled = (total >> 32) * cut.mantissa + high_product(total, cut.mantissa);
    const int32_t shift = -32 - cut.exponent;
    const Weight limit = shift > 63 ? 0 : scaled >> shift;
    return limit ? limit : 1;
}

}  // namespace sampling
