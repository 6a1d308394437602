// Floating point in integers. Wormhole's RISC-V cores have no FPU, Blackhole's flushes denormals, and kernels
// are built with -ffast-math, so no kernel holds a float.
#pragma once

#include "keys.hpp"

namespace sampling {

// A Real is mantissa * 2^exponent. Its mantissa has 30 bits, six more than a float32's, and its exponent is too wide to
// overflow. So a clause of section 2 is worked out in Reals, and rounded to float32 once.
inline Real make_real(int32_t mantissa, int32_t exponent) {
    if (mantissa == 0) return {0, kZeroExponent};
    const int shift = __builtin_clz(mantissa < 0 ? 0u - mantissa : mantissa) - 2;
    return {shift < 0 ? mantissa >> -shift : mantissa * (1 << shift), exponent - shift};
}

// `bits` are those of a finite float32.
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

// By long division. `value` is positive.
inline Real reciprocal(Real value) {
    uint32_t quotient = 0, rest = 1u << 29;
    for (uint32_t bit = 0; bit < 31; bit++, rest *= 2) {
        const bool fits = rest >= static_cast<uint32_t>(value.mantissa);
        quotient = 2 * quotient + fits, rest -= fits * value.mantissa;
    }
    return make_real(quotient, -value.exponent - 59);
}

// The bits of the nearest float32, with ties to even. A magnitude that overflows becomes `too_large`.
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
