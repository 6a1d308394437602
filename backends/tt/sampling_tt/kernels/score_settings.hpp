// The settings of a row of `score`, which the kernels work out themselves, since its temperature may lie on the chip.
#pragma once

#include "fixed_point.hpp"
#include "real.hpp"

namespace sampling {

// By long division. `value` is positive.
inline Real reciprocal(Real value) {
    uint32_t quotient = 0, rest = 1u << 29;
    for (uint32_t bit = 0; bit < 31; bit++, rest *= 2) {
        const bool fits = rest >= static_cast<uint32_t>(value.mantissa);
        quotient = 2 * quotient + fits, rest -= fits * value.mantissa;
    }
    return make_real(quotient, -value.exponent - 59);
}

// `temperature` holds a float32's bits. One that is under 1e-5, or not finite, counts as 1 (6.5).
inline SlotSettings score_settings(uint32_t temperature) {
    constexpr uint32_t kLeastTemperature = 0x3727C5AC, kOne = 0x3F800000;
    if (temperature < kLeastTemperature || temperature >= kInfinityBits) temperature = kOne;
    SlotSettings settings{};
    settings.inverse_temperature = reciprocal(real_of(temperature));
    const Real scale = settings.inverse_temperature * make_real(kLog2EQ31 >> 2, -29);
    settings.log_weight_scale = {static_cast<uint32_t>(scale.mantissa) << 2, scale.exponent - 2};
    settings.min_p_depth = kNone;
    return settings;
}

}  // namespace sampling
