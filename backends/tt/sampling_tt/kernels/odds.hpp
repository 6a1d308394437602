// Weights and noise in fixed point (specification, sections 3 and 4).
//
// A lead is (logit - best) / temperature, in powers of two with 24 bits of fraction. It is a difference of two
// integers that each depend on one logit, so which token wins does not depend on what `best` is. That lets each
// shard pick its own winner, and it makes sums independent of their order (4.5).
#pragma once

#include "layout.hpp"

namespace sampling {

using Weight = uint64_t;  // 40 bits of fraction
constexpr int kWeightBits = 40;
constexpr int32_t kHopeless = -(64 << 24);  // a lead that weighs nothing, and that no noise makes up for

constexpr double kLn2 = 0.6931471805599453;

constexpr uint32_t fixed(double value, int fraction_bits) {
    return static_cast<uint32_t>(value * (uint64_t{1} << fraction_bits) + 0.5);
}

// Worked out by the compiler, from their series.
struct Tables {
    uint32_t power[32];       // 2^(-i / 32), with 31 bits of fraction
    uint32_t reciprocal[32];  // 1 / (1 + i / 32), with 31, rounded up
    uint32_t log2[32];        // log2(1 + i / 32), with 32

    constexpr Tables() : power{}, reciprocal{}, log2{} {
        for (int i = 0; i < 32; i++) {
            const double ratio = i / (64.0 + i);
            double exp = 0, term = 1, atanh = 0, odd_power = ratio;
            for (int n = 1; n < 24; n++) {
                exp += term, term *= -kLn2 * i / 32 / n;
                atanh += odd_power / (2 * n - 1), odd_power *= ratio * ratio;
            }
            power[i] = fixed(exp, 31);
            reciprocal[i] = ((uint64_t{1} << 36) + 31 + i) / (32 + i);
            log2[i] = fixed(2 * atanh / kLn2, 32);
        }
    }
};
inline constexpr Tables kTables;
constexpr uint32_t kLn2Q32 = fixed(kLn2, 32), kLog2EQ31 = fixed(1 / kLn2, 31);

inline uint32_t high_product(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

// 2^-f for the fraction f of `depth`, with 31 bits of fraction.
inline uint32_t fractional_power(uint32_t depth) {
    const uint32_t x = high_product(depth << 13 >> 5, kLn2Q32), square = high_product(x, x);
    const uint32_t base = kTables.power[depth >> 19 & 31];
    return base - high_product(base, x - square / 2 + high_product(high_product(square, x), ~0u / 6));
}

inline Weight weight_of(int32_t lead) {
    const uint32_t depth = -lead;
    return depth >> 24 > kWeightBits ? 0 : Weight{fractional_power(depth)} << (kWeightBits - 31) >> (depth >> 24);
}

// With 26 bits of fraction. `value` is not 0.
[[gnu::noinline]] inline uint32_t log2_of(uint32_t value) {
    const int zeros = __builtin_clz(value);
    const uint32_t mantissa = value << zeros, i = mantissa >> 26 & 31;
    const uint32_t x = uint64_t{mantissa} * kTables.reciprocal[i] >> 30;  // the leading 1 falls off
    const uint32_t ln = x - high_product(high_product(x, x), (1u << 31) - high_product(x, ~0u / 3 - x / 4));
    return ((31 - zeros) << 26) + ((kTables.log2[i] / 2 + high_product(ln, kLog2EQ31) + 16) >> 5);
}

class Leads {
public:
    // `best` is finite.
    Leads(Factor scale, Order best) : scale_(scale), best_(best), scaled_best_(scaled(best)) {}

    // Of a logit no higher than the best.
    [[gnu::noinline]] int64_t unclamped(Order order) const {
        if (order == best_) return 0;
        const int64_t own = scaled(order);
        return own == kHuge || scaled_best_ == kHuge || order == kNothing ? -kHuge : own - scaled_best_;
    }

    // Of a logit, or of a bound on one, which may be above the best.
    int32_t operator()(Order order) const {
        if (order > best_) return 0;
        const int64_t lead = unclamped(order);
        return lead < kHopeless ? kHopeless : lead;
    }

    // The lowest key that min-p keeps.
    Key min_p_floor(uint32_t depth) const {
        if (depth == kNone) return kLowestKey;
        Order low = kNothing + 1, high = best_;
        while (low < high) {
            const Order middle = low + (high - low) / 2;
            if (unclamped(middle) >= -int64_t{depth}) high = middle;
            else low = middle + 1;
        }
        return Key{low} << 32;
    }

private:
    // Neighbouring logits that scale to this much are thousands of powers of two apart.
    static constexpr int64_t kHuge = int64_t{1} << 61;

    int64_t scaled(Order order) const {
        const uint32_t bits = bits_of(order), field = bits >> 23 & 0xFF;
        const uint32_t mantissa = (bits & 0x7FFFFF) | (field ? 0x800000 : 0);
        const int32_t drop = 126 - static_cast<int32_t>(field ? field : 1) - scale_.exponent;
        if (drop < -4) return kHuge;
        // Ordinary logits need only the product's high word, which spares a 64-bit shift.
        const int64_t magnitude = drop > 55    ? 0
                                  : drop >= 24 ? high_product(mantissa << 8, scale_.mantissa) >> (drop - 24)
                                               : uint64_t{mantissa} * scale_.mantissa << 4 >> (drop + 4);
        return bits & kSignBit ? -magnitude : magnitude;
    }

    Factor scale_;
    Order best_;
    int64_t scaled_best_;
};

// 3.3 keeps a token while the weight before it is under this, so always the first.
inline Weight top_p_limit(Weight total, Factor cut) {
    const Weight scaled = (total >> 32) * cut.mantissa + high_product(total, cut.mantissa);
    const int32_t drop = -32 - cut.exponent;
    const Weight limit = drop > 63 ? 0 : scaled >> drop;
    return limit ? limit : 1;
}

inline uint32_t rotate(uint32_t word, int by) { return word << by | word >> (32 - by); }

// MurmurHash3_x86_32, cut so that the scan can share the part that depends on the token among all rows.
inline uint32_t scramble(uint32_t word) { return rotate(rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13); }

class Stream {
public:
    Stream() = default;
    explicit Stream(const Progress& progress) : state_(0) {
        const uint32_t position = progress.prompt_length + progress.output_length - 1;  // 4.4
        const uint32_t words[] = {progress.seed_low, progress.seed_high, position};
        for (uint32_t word : words) state_ = rotate(absorb(scramble(word)), 13);
    }

    // The hash of 4.3 less its last step, which changes only the low 16 bits.
    uint32_t coarse_hash(uint32_t scrambled_token) const {
        uint32_t hash = absorb(scrambled_token) ^ 16;
        hash = (hash ^ hash >> 16) * 0x85EBCA6B;
        return (hash ^ hash >> 13) * 0xC2B2AE35;
    }

private:
    uint32_t absorb(uint32_t scrambled) const { return (state_ ^ scrambled) * 5 + 0xE6546B64; }

    uint32_t state_;
};

// 4.3, in a lead's units.
[[gnu::noinline]] inline int32_t noise_of(uint32_t coarse_hash) {
    const uint32_t hash = coarse_hash ^ coarse_hash >> 16;
    if (hash < 1u << 28) {
        // Winners are here. -log(1 - u) is u * (1 + u / 2 + u^2 / 3 + ...), which keeps u's relative precision.
        uint32_t series = 0;
#pragma GCC unroll 6
        for (uint32_t n = 7; n >= 2; n--) series = high_product(hash, ~0u / n + series);
        return (64 << 24) - (log2_of(2 * hash + 1) + 2) / 4 - (log2_of((1u << 31) + series / 2) + 2) / 4;
    }
    const uint32_t rest = ~hash;
    const uint32_t depth = rest < 256      ? 24u << 26
                           : rest >> 31 ? (32u << 26) - log2_of(rest)
                                           : (33u << 26) - log2_of(2 * rest + 1);
    constexpr int32_t kMinusLog2Ln2 = fixed(0.5287663729448977, 24);
    return (26 << 24) + kMinusLog2Ln2 - static_cast<int32_t>((log2_of(depth) + 2) / 4);
}

// More than the noise of any token whose coarse hash is at least this: the noise is under -log2(u), and
// log2(1 + f) is at least f.
inline int32_t noise_ceiling(uint32_t least_coarse_hash) {
    const uint32_t least = least_coarse_hash & 0xFFFF0000;
    if (!least) return 34 << 24;
    const int zeros = __builtin_clz(least);
    return ((zeros + 1) << 24) - (least << zeros << 1 >> 8) + 256;
}

}  // namespace sampling
