// What the vector unit does in each kind of job. jobs.hpp says what they give.
#pragma once

#include "lanes.hpp"

namespace sampling::vector {

// The sums so far, and the least hashes, lie in the constants' tile, in the columns between the constants' own.
constexpr int kFirstSum = 1, kSecondSum = kRightFace + 1;

constexpr uint32_t kMantissaBits = 0x7FFFFF;

// These are the bits of 1.5 * 2^23, plus the exponent's field of 2^kPartBits. Adding that float to one under 2^22
// rounds it to a whole number, which the sum's bits then hold on top of these.
constexpr uint32_t kRounder = 0x4B400000 + 127 + kPartBits;

inline void set_up(bool finds_bests) {
    _llk_math_eltwise_unary_sfpu_init_<SfpuType::unused>();
    if (finds_bests) vConstIntPrgm0 = kMantissaBits, vConstIntPrgm1 = kInfinityBits | kMantissaBits;
}

template <typename Work>
sfpi_inline void on_vector_unit(Work work) {
    _llk_math_eltwise_sfpu_start_(0);
    work();
    _llk_math_eltwise_sfpu_done_();
}

// Makes -inf of every logit whose bit is 0. A NaN stays one, since a banned NaN still counts for the status.
[[gnu::noinline]] inline void apply_masks(uint32_t groups) {
    for_each_group(groups, [] {
        vUInt masks = load_words(Register::kMaskTile, 0);
        masks = by_lane<1>(masks, rotated<1>(masks));
        const vUInt own_bits = by_lane<2>(masks, rotated<2>(masks)) >> as<vUInt>(vInt(vConstTileId) & 14);
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++) {
            v_if(as<vInt>(own_bits << (31 - first_column(part))) >= 0) {
                const vFloat minus_infinity = as<vFloat>(vUInt(kMinusInfinityBits));
                store_logits(part_start(part), min(setsgn(load_logits(part_start(part)), 1), minus_infinity));
            }
            v_endif;
        }
    });
}

// A positive NaN wins the maximum by itself. A negative one wins the minimum, and is then carried over: of all floats
// with the sign set, only a NaN's bits overflow when a full mantissa is added to them.
[[gnu::noinline]] inline void store_bests(uint32_t result) {
    const vUInt best = reduce_groups<Highest>([](int start) {
        const auto [left_low, left_high] = min_max(load_logits(start), load_logits(start + 1));
        const auto [right_low, right_high] =
            min_max(load_logits(start + kRightFace), load_logits(start + kRightFace + 1));
        vUInt highest = as<vUInt>(max(left_high, right_high));
        const vInt lowest = as<vInt>(setsgn(min(left_low, right_low), 1));
        v_if(lowest + vConstIntPrgm0 >= 0) highest = as<vUInt>(vInt(vConstIntPrgm1));
        v_endif;
        return highest;
    });
    vUInt order = as<vUInt>(setsgn(as<vFloat>(best), 1));
    v_if(as<vInt>(best) < 0) order = as<vUInt>(-as<vInt>(best));
    v_endif;
    store_words(Register::kResultTile, 2 * result, order);
}

inline void find_bests(Job job, uint32_t result) {
    on_vector_unit([&] {
        if (job.is_masked) apply_masks(job.groups);
        store_bests(result);
    });
}

#ifdef ARCH_BLACKHOLE
// The multiplier gives the low or the high 23 bits of the product of its operands' low 23 bits. A product takes two
// cycles, so all four start before any is used. `factor` holds Factor, and `top` its top 9 bits.
template <uint32_t Factor>
sfpi_inline vUInt times(vUInt value, vUInt factor, vUInt top) {
    const vUInt carried = fractional_mul(value, factor, FractionalHalf::High);
    const vUInt by_value_top = fractional_mul(value >> 23, factor), by_factor_top = fractional_mul(value, top);
    const vUInt low = fractional_mul(value, factor);
    return ((carried + by_value_top + by_factor_top) << 23) + low;
}
#else
// Wormhole has no multiplier, so this shifts and adds. A run of ones costs one addition and one subtraction.
template <uint32_t Factor>
sfpi_inline vUInt times(vUInt value, vUInt factor, vUInt top) {
    constexpr int kZeros = __builtin_ctz(Factor);
    if constexpr (Factor == 1) return value;
    else if constexpr (kZeros) return times<(Factor >> kZeros)>(value, factor, top) << kZeros;
    else if constexpr (Factor % 4 == 3 && Factor > 3) return times<Factor + 1>(value, factor, top) - value;
    else return times<Factor - 1>(value, factor, top) + value;
}
#endif

constexpr uint32_t kFirstFactor = 0x85EBCA6B, kSecondFactor = 0xC2B2AE35;

// Stream::coarse_hash. The hashes are halved, since the vector unit would read their top bit as a sign.
[[gnu::noinline]] inline void hash_tokens(uint32_t groups) {
    // A group can reach only its own vectors, so each first gets the four that hold the tile's tokens.
    const vUInt tokens[] = {
        load_words(Register::kMaskTile, 0), load_words(Register::kMaskTile, 2), load_words(Register::kMaskTile, 4),
        load_words(Register::kMaskTile, 6)};
    for_each_group(groups, [&] {
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++) store_words(Register::kLogitTile, part_start(part), tokens[part]);
    });
    const vUInt first_top = kFirstFactor >> 23, second_top = kSecondFactor >> 23;
    for_each_group(groups, [&] {
        const vUInt state = load_words(Register::kConstantTile, 0);
        vUInt least;
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++) {
            vUInt hash = load_words(Register::kLogitTile, part_start(part)) ^ state;
            hash = ((hash << 2) + hash + as<vUInt>(vInt(vConstIntPrgm2))) ^ 16;
            hash = times<kFirstFactor>(hash ^ hash >> 16, as<vUInt>(vInt(vConstIntPrgm0)), first_top);
            hash = times<kSecondFactor>(hash ^ hash >> 13, as<vUInt>(vInt(vConstIntPrgm1)), second_top) >> 1;
            least = part ? Lowest()(least, hash) : hash;
        }
        store_words(Register::kConstantTile, kFirstSum, least);
    });
}

[[gnu::noinline]] inline void zero_sums(uint32_t groups) {
    for_each_group(groups, [] {
        store_words(Register::kConstantTile, kFirstSum, 0);
        store_words(Register::kConstantTile, kSecondSum, 0);
    });
}

template <typename Combine>
[[gnu::noinline]] void reduce_sums(uint32_t result) {
    const auto lanes_of = [](int start) { return load_words(Register::kConstantTile, start + kFirstSum); };
    store_words(Register::kResultTile, 2 * result, reduce_groups<Combine>(lanes_of));
}

inline void hash(Job job, uint32_t result) {
    on_vector_unit([&] {
        if (!result) vConstIntPrgm0 = kFirstFactor, vConstIntPrgm1 = kSecondFactor, vConstIntPrgm2 = 0xE6546B64;
        hash_tokens(job.groups);
        reduce_sums<Lowest>(result);
    });
}

// A token's weight is 2^-depth. Its whole part goes straight into a float's exponent, and a polynomial gives the rest
// to 2e-7. The weight is then split into two whole numbers, whose sums are exact.
//
// Dropping the sign makes a NaN, and either infinity, the deepest of all. So they weigh nothing, whatever the matrix
// unit made of them on the way here.
template <bool TimesDepth>
[[gnu::noinline]] void weigh_tile(uint32_t groups) {
    for_each_group(groups, [] {
        vUInt coarse = load_words(Register::kConstantTile, kFirstSum);
        vUInt fine = load_words(Register::kConstantTile, kSecondSum);
        const vFloat minus_best = as<vFloat>(load_words(Register::kConstantTile, 0));
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++) {
            const vFloat gap = load_logits(part_start(part)) * 0.25f + minus_best;
            const vFloat scale = as<vFloat>(load_words(Register::kConstantTile, kRightFace));
            const vFloat depth = min(setsgn(gap * scale, 0), vFloat(64.0f));
            // The low bits of `whole` are the exponent's field for 2^(kPartBits - depth), with the depth rounded.
            const vFloat rounder = vConstFloatPrgm0, whole = rounder - depth, rest = (rounder - whole) - depth;
            vFloat weight = rest * 0x1.5bcp-10f + 0x1.3dp-7f;
            weight = (weight * rest + 0x1.c6b7c6p-5f) * rest + vConstFloatPrgm1;
            weight = ((weight * rest + vConstFloatPrgm2) * rest + 1.0f) * as<vFloat>(as<vUInt>(whole) << 23);
            if constexpr (TimesDepth) weight *= depth;
            const vFloat rounded = weight + rounder;
            coarse += as<vUInt>(rounded);
            fine += as<vUInt>(((rounder - rounded) + weight) * 0x1p20f + rounder);
        }
        const vUInt rounders = as<vUInt>(vInt(vConstIntPrgm0)) << 2;
        store_words(Register::kConstantTile, kFirstSum, coarse - rounders);
        store_words(Register::kConstantTile, kSecondSum, fine - rounders);
    });
}

inline void clear_sums(Job job) {
    on_vector_unit([&] {
        vConstIntPrgm0 = kRounder;
        vConstFloatPrgm1 = 0x1.ebf986p-3f, vConstFloatPrgm2 = 0x1.62e428p-1f;
        zero_sums(job.groups);
    });
}

inline void add_weights(Job job) {
    on_vector_unit([&] {
        if (job.is_masked) apply_masks(job.groups);
        if (job.kind == JobKind::kWeigh) weigh_tile<false>(job.groups);
        else weigh_tile<true>(job.groups);
    });
}

inline void give_sums() {
    on_vector_unit([] {
        reduce_sums<Sum>(0);
        // Seen from the right face, the second sums lie where the first ones did. Their result lands at kFineResult.
        skip_face();
        reduce_sums<Sum>(0);
    });
}

}  // namespace sampling::vector
