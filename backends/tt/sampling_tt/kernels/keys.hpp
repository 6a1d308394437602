// Compares logits and ranks tokens with integer instructions alone (specification, section 3).
#pragma once

#include <cstdint>

namespace sampling {

constexpr uint32_t kSignBit = 0x80000000;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kMinusInfinityBits = kSignBit | kInfinityBits;

inline bool is_nan(uint32_t bits) { return (bits & ~kSignBit) > kInfinityBits; }

// An Order is a float32, recoded so that it compares correctly as an unsigned integer. A float's bits grow with
// its magnitude, so a positive one only needs its top bit set, and a negative one needs negating as an integer.
using Order = uint32_t;
constexpr Order kMinusInfinity = 0 - kMinusInfinityBits;
constexpr Order kZero = kSignBit;
constexpr Order kPlusInfinity = kSignBit | kInfinityBits;

// A NaN counts as -inf (2.2), and -0.0 as 0.0.
inline Order order_of(uint32_t bits) {
    if (is_nan(bits)) return kMinusInfinity;
    return bits >= kSignBit ? 0 - bits : bits | kSignBit;
}

inline uint32_t bits_of(Order order) { return order >= kZero ? order ^ kSignBit : 0 - order; }

// A Key is a token's Order above its inverted id. So the greater key ranks first: the higher logit and, of equal
// logits, the lower id. No two tokens have the same key.
//
// Every filter keeps the start of that ranking, so what it keeps is given by one key, its floor: the tokens whose
// key is at least the floor. `key + 1` is the floor of all tokens that rank before `key`.
using Key = uint64_t;
constexpr Key kNoKey = 0;
constexpr Key kLowestKey = Key{kMinusInfinity + 1} << 32;  // as a floor, it keeps every token above -inf
constexpr Key kHighestKey = ~Key{0};

inline Key make_key(Order order, uint32_t token) { return Key{order} << 32 | ~token; }
inline Order key_order(Key key) { return key >> 32; }
inline uint32_t key_token(Key key) { return ~static_cast<uint32_t>(key); }

// The floor that keeps every token whose logit is at least this one.
inline Key floor_at(Order order) { return Key{order} << 32; }

}  // namespace sampling
