// Each token's hash and noise (4.3), and upper bounds on the noise that are cheap to work out.
//
// Noise is in the units of a log-weight: base-2 logarithms with 24 bits of fraction. A lower hash has more noise.
#pragma once

#include <algorithm>

#include "fixed_point.hpp"

namespace sampling {

inline uint32_t rotate(uint32_t word, int by) { return word << by | word >> (32 - by); }

// MurmurHash3_x86_32 mixes each word by itself, combines it with the state by xor, and rotates the state by 13. A
// rotation distributes over xor, so this function takes the word's share of it, and Stream keeps its state rotated.
// What is left here depends on the token alone, and is worked out once for all rows.
inline uint32_t scramble(uint32_t word) { return rotate(rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13); }

// The hash's state after a request's seed and position, from which each token's hash follows.
class Stream {
public:
    Stream() = default;
    explicit Stream(uint32_t state) : state_(state) {}
    explicit Stream(const Progress& progress) : state_(0) {
        const uint32_t position = progress.prompt_length + progress.output_length - 1;  // 4.4
        const uint32_t words[] = {progress.seed_low, progress.seed_high, position};
        for (uint32_t word : words) state_ = rotate(absorb(scramble(word)), 13);
    }

    // The coarse hash is the hash without its last step. That step changes only the low 16 bits, and the bounds
    // below use only the high 16, so it is left to the few tokens whose noise is really worked out.
    uint32_t coarse_hash(uint32_t scrambled_token) const {
        uint32_t hash = absorb(scrambled_token) ^ 16;  // 16 bytes have been hashed.
        hash = (hash ^ hash >> 16) * 0x85EBCA6B;
        return (hash ^ hash >> 13) * 0xC2B2AE35;
    }

    uint32_t state() const { return state_; }

private:
    uint32_t absorb(uint32_t scrambled) const { return (state_ ^ scrambled) * 5 + 0xE6546B64; }

    uint32_t state_;
};

// -log2(-ln(1 - u)), where u is (hash + 0.5) / 2^32.
[[gnu::noinline]] inline int32_t noise_of(uint32_t coarse_hash) {
    const uint32_t hash = coarse_hash ^ coarse_hash >> 16;
    if (hash < 1u << 28) {
        // Most winners have a small u, whose precision 1 - u would lose. So -ln(1 - u) is taken as the product of u
        // and 1 + u / 2 + u^2 / 3 + ..., whose logarithms are added. They are scaled by 2^33 and 2^31, hence the 64.
        uint32_t series = 0;
#pragma GCC unroll 6
        for (uint32_t n = 7; n >= 2; n--) series = high_product(hash, ~0u / n + series);
        return (64 << 24) - (log2_of(2 * hash + 1) + 2) / 4 - (log2_of((1u << 31) + series / 2) + 2) / 4;
    }
    // `depth` is -log2(1 - u) with 26 bits of fraction. It stops at 24, since 4.3 caps u at 1 - 2^-24.
    const uint32_t rest = ~hash;
    const uint32_t depth = rest < 256   ? 24u << 26
                           : rest >> 31 ? (32u << 26) - log2_of(rest)
                                        : (33u << 26) - log2_of(2 * rest + 1);
    constexpr int32_t kMinusLog2Ln2 = fixed(0.5287663729448977, 24);
    return (26 << 24) + kMinusLog2Ln2 - static_cast<int32_t>((log2_of(depth) + 2) / 4);
}

// Added to the bound below, to cover the rounding in noise_of.
constexpr int32_t kNoiseSlack = 256;

// An upper bound on the noise of every token whose coarse hash is at least this one.
//
// -ln(1 - u) is at least u, so the noise is at most -log2(u). A hash with z leading zeros has u = (1 + f) / 2^(z + 1)
// for some fraction f, and log2(1 + f) is at least f. So the noise is at most z + 1 - f. If the high 16 bits are all
// zero, all that is known is that u is at least 2^-33.
inline int32_t noise_bound(uint32_t least_coarse_hash) {
    const uint32_t least = least_coarse_hash & 0xFFFF0000;
    if (!least) return 34 << 24;
    const int zeros = __builtin_clz(least);
    return ((zeros + 1) << 24) - (least << zeros << 1 >> 8) + kNoiseSlack;
}

// The other way round: every coarse hash above this limit has less noise than `needed`. Such a hash has fewer than
// `zeros` leading zeros, so its noise_bound is at most `zeros` plus the slack, and `zeros` is chosen to make that
// too little.
inline uint32_t hash_limit_for(int32_t needed) {
    const int32_t zeros = (needed - kNoiseSlack - 1) >> 24;
    return ~0u >> std::clamp<int32_t>(zeros, 0, 16);
}

}  // namespace sampling
