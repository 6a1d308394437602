// The settings of a row of `score` or `draw`. A kernel works them out, since the parameters lie on the chip.
// _patches.py and _state.py do the same for a request on the host. Real parameters come as the bits of a float32.
#pragma once

#include <algorithm>

#include "fixed_point.hpp"
#include "real.hpp"

namespace sampling {

constexpr uint32_t kOneBits = 0x3F800000, kLeastTemperatureBits = 0x3727C5AC;  // 1 and 1e-5

struct RowParams {
    uint32_t temperature;
    int32_t top_k;
    uint32_t top_p, min_p;
};

// `value` is positive.
inline Factor factor_of(Real value) { return {static_cast<uint32_t>(value.mantissa) << 2, value.exponent - 2}; }

// With no filter. A temperature that is under 1e-5, or not finite, counts as 1 (6.5).
inline SlotSettings settings_at(uint32_t temperature) {
    if (temperature < kLeastTemperatureBits || temperature >= kInfinityBits) temperature = kOneBits;
    SlotSettings settings{};
    settings.inverse_temperature = reciprocal(real_of(temperature));
    settings.log_weight_scale = factor_of(settings.inverse_temperature * make_real(kLog2EQ31 >> 2, -29));
    settings.min_p_depth = settings.logprobs = kNone;
    return settings;
}

// -log2(min_p), with 24 bits of fraction. `min_p` is positive.
inline uint32_t depth_of(uint32_t min_p) {
    const Real value = real_of(min_p);
    const uint32_t whole = static_cast<uint32_t>(-29 - value.exponent) << 24;
    return whole - std::min(whole, (log2_of(value.mantissa) - (29u << 26) + 2) >> 2);
}

// Fills `settings`, and returns the row's ScanMode, or kNone if section 1 refuses one of its parameters (4.6).
inline uint32_t settings_to_draw(const Arguments& arguments, RowParams given, SlotSettings& settings) {
    // A positive float's bits order as its value does. Every negative one lies above them all, so -0.0 is mended.
    for (uint32_t* bits : {&given.temperature, &given.top_p, &given.min_p}) *bits = *bits == kSignBit ? 0 : *bits;
    if (given.temperature >= kInfinityBits || given.top_k < -1) return kNone;
    if (given.top_p > kOneBits || given.min_p > kOneBits) return kNone;
    settings = settings_at(given.temperature);
    if (given.temperature < kLeastTemperatureBits || given.top_k == 1 || given.top_p == 0) {
        settings.flags = Flag::kGreedy;
        return 0;
    }
    if (arguments.min_p_after_top_p) settings.flags = Flag::kMinPAfterTopP;
    if (static_cast<uint32_t>(given.top_k) < arguments.vocab_size) settings.top_k = given.top_k;
    if (given.min_p) settings.min_p_depth = depth_of(given.min_p);
    const bool has_top_p = given.top_p != kOneBits;
    if (has_top_p) settings.top_p_cut = factor_of(real_of(given.top_p) * make_real((1 << 20) - 1, -20));
    const bool weighs = has_top_p && !settings.top_k && (!given.min_p || arguments.min_p_after_top_p);
    const uint32_t mode = weighs ? ScanMode::kAdjusts | ScanMode::kWeights : 0;
    return settings.top_k && settings.top_k <= kMostSorted ? mode : mode | ScanMode::kHashes;
}

}  // namespace sampling
