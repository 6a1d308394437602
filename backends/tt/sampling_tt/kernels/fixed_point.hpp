// Powers of two and logarithms in fixed point. Each looks up the top five bits of its argument in a table, and covers
// the small remainder with a few terms of a series. A name that ends in Q31 has 31 bits of fraction.
#pragma once

#include <cstdint>

namespace sampling {

constexpr double kLn2 = 0.6931471805599453;

constexpr uint32_t fixed(double value, int fraction_bits) {
    return static_cast<uint32_t>(value * (uint64_t{1} << fraction_bits) + 0.5);
}

constexpr uint32_t kLn2Q32 = fixed(kLn2, 32), kLog2EQ31 = fixed(1 / kLn2, 31);

// The compiler works these out from the series for exp and atanh, so no floating point is left at run time.
struct Tables {
    uint32_t power[32];       // 2^(-i / 32), with 31 bits of fraction
    uint32_t reciprocal[32];  // 1 / (1 + i / 32), with 31 bits of fraction, rounded up
    uint32_t log2[32];        // log2(1 + i / 32), with 32 bits of fraction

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

// The product of `a` and the fraction b / 2^32, which is a single instruction.
inline uint32_t high_product(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

// 2^-f with 31 bits of fraction, where f is the 24-bit fraction of `depth`. The whole part is the caller's to shift by.
inline uint32_t fractional_power(uint32_t depth) {
    // The remainder's factor is exp(-x), taken as 1 - x + x^2 / 2 - x^3 / 6.
    const uint32_t x = high_product(depth << 13 >> 5, kLn2Q32), square = high_product(x, x);
    const uint32_t base = kTables.power[depth >> 19 & 31];
    return base - high_product(base, x - square / 2 + high_product(high_product(square, x), ~0u / 6));
}

// The logarithm of a positive integer, with 26 bits of fraction.
[[gnu::noinline]] inline uint32_t log2_of(uint32_t value) {
    const int zeros = __builtin_clz(value);
    const uint32_t mantissa = value << zeros, i = mantissa >> 26 & 31;
    // Dividing by the table's point leaves 1 + x, whose 1 overflows out of the word. The reciprocal is rounded up so
    // that x is never negative. Then ln(1 + x) is taken as x - x^2 / 2 + x^3 / 3 - x^4 / 4.
    const uint32_t x = uint64_t{mantissa} * kTables.reciprocal[i] >> 30;
    const uint32_t ln = x - high_product(high_product(x, x), (1u << 31) - high_product(x, ~0u / 3 - x / 4));
    return ((31 - zeros) << 26) + ((kTables.log2[i] / 2 + high_product(ln, kLog2EQ31) + 16) >> 5);
}

}  // namespace sampling
