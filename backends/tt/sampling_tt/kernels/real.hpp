// Floating point in integers. Wormhole's RISC-V cores have no FPU, Blackhole's flushes denormals, and kernels
// are built with -ffast-math, so no kernel holds a float.
#pragma once

#include <cstdint>

namespace sampling {

constexpr uint32_t kSignBit = 0x80000000;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kMinusInfinityBits = kSignBit | kInfinityBits;

// An Order is an unsigned number that compares as its float32 does.
using Order = uint32_t;
constexpr Order kNothing = ~kMinusInfinityBits;
constexpr Order kZero = kSignBit;
constexpr Order kInfinite = kSignBit | kInfinityBits;

inline bool is_nan(uint32_t bits) { return (bits & ~kSignBit) > kInfinityBits; }

// A NaN counts as -inf (2.2), and -0.0 as 0.0.
inline Order order_of(uint32_t bits) {
    if (is_nan(bits)) return kNothing;
    return bits > kSignBit ? ~bits : bits | kSignBit;
}

inline uint32_t bits_of(Order order) { return order >= kZero ? order ^ kSignBit : ~order; }

// A Key is greater for the token that ranks first: higher logit, then lower id.
using Key = uint64_t;
constexpr Key kLowestKey = Key{kNothing + 1} << 32;
constexpr Key kHighestKey = ~Key{0};

inline Key make_key(Order order, uint32_t token) { return Key{order} << 32 | ~token; }
inline Order key_order(Key key) { return key >> 32; }
inline uint32_t key_token(Key key) { return ~static_cast<uint32_t>(key); }

// mantissa * 2^exponent. The mantissa is 0, or has 30 bits; the exponent never overflows.
struct Real {
    int32_t mantissa, exponent;
};

inline Real make_real(int32_t mantissa, int32_t exponent) {
    if (mantissa == 0) return {0, -1024};
    const int shift = __builtin_clz(mantissa < 0 ? 0u - mantissa : mantissa) - 2;
    return {shift < 0 ? mantissa >> -shift : mantissa * (1 << shift), exponent - shift};
}

// Of a finite float32.
inline Real real_of(uint32_t bits) {
    const int32_t field = bits >> 23 & 0xFF, magnitude = (bits & 0x7FFFFF) | (field ? 0x800000 : 0);
    return make_real(bits & kSignBit ? -magnitude : magnitude, (field ? field : 1) - 150);
}

inline Real operator-(Real a) { return {-a.mantissa, a.exponent}; }

inline Real operator*(Real a, Real b) {
    return make_real(int64_t{a.mantissa} * b.mantissa >> 29, a.exponent + b.exponent + 29);
}

inline Real operator+(Real a, Real b) {
    const Real large = a.exponent >= b.exponent ? a : b, small = a.exponent >= b.exponent ? b : a;
    const int32_t gap = large.exponent - small.exponent;
    return gap > 30 ? large : make_real(large.mantissa + (small.mantissa >> gap), large.exponent);
}

// The nearest float32, with `too_large` for a magnitude that overflows.
inline uint32_t float32_of(Real value, uint32_t too_large) {
    const uint32_t sign = value.mantissa < 0 ? kSignBit : 0;
    const uint32_t magnitude = sign ? 0u - value.mantissa : value.mantissa;
    const int32_t field = value.exponent + 29 + 127;
    if (field > 254) return sign | too_large;
    const int32_t dropped = field > 0 ? 6 : 7 - field;
    if (dropped > 31) return sign;
    const uint32_t rounded = (magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    // The leading bit, and any carry out of the rounding, add themselves to the exponent's field.
    const uint32_t bits = (field > 0 ? static_cast<uint32_t>(field - 1) << 23 : 0) + rounded;
    return sign | (bits >= kInfinityBits ? too_large : bits);
}

}  // namespace sampling
