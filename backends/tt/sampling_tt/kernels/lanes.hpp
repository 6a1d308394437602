// How the vector unit finds a tile's lines in the matrix unit's registers, and reduces each line to one lane.
//
// A vector covers four lines, which are a group, and every other column of one face. So a group's logits are four
// vectors, and each line has eight lanes in each. A register's place counts vectors from the present group's first.
#pragma once

#include "keys.hpp"

namespace sampling::vector {

using namespace sfpi;
using sfpi::DataLayout;

constexpr bool kIs32Bit = DST_ACCUM_MODE;
constexpr int kTileVectors = 32, kRightFace = 8;

// Where a group starts in its tile.
constexpr int group_start(int group) { return group / 4 * 16 + group % 4 * 2; }

// Where one of a group's four vectors lies after that start, and the first of its columns.
constexpr int part_start(int part) { return part / 2 * kRightFace + part % 2; }
constexpr int first_column(int part) { return part / 2 * 16 + part % 2; }

sfpi_inline vFloat load_logits(int place) {
    constexpr DataLayout kLayout = kIs32Bit ? DataLayout::F32 : DataLayout::F16b;
    return dst_reg[Register::kLogitTile * kTileVectors + place].mode<kLayout>();
}

sfpi_inline void store_logits(int place, vFloat logits) {
    constexpr DataLayout kLayout = kIs32Bit ? DataLayout::F32 : DataLayout::F16b;
    dst_reg[Register::kLogitTile * kTileVectors + place].mode<kLayout>() = logits;
}

// In 16 bits, a word's halves lie in neighbouring columns, which are two vectors. They come in as if they were
// bfloat16, which keeps their bits, and spares the unpacker a change of format for every tile.
sfpi_inline vUInt load_words(int tile, int place) {
    const int at = tile * kTileVectors + place;
    if constexpr (kIs32Bit) return dst_reg[at].mode<DataLayout::U32>();
    const vFloat low = dst_reg[at].mode<DataLayout::F16b>(), high = dst_reg[at + 1].mode<DataLayout::F16b>();
    return as<vUInt>(low) >> 16 | as<vUInt>(high);
}

sfpi_inline void store_words(int tile, int place, vUInt words) {
    const int at = tile * kTileVectors + place;
    if constexpr (kIs32Bit) {
        dst_reg[at].mode<DataLayout::U32>() = words;
    } else {
        dst_reg[at].mode<DataLayout::U16>() = words;
        dst_reg[at + 1].mode<DataLayout::U16>() = words >> 16;
    }
}

// One instruction moves on by at most three vectors.
sfpi_inline void skip_face() {
    dst_reg += 3;
    dst_reg += 3;
    dst_reg += 2;
}

// Calls `work` at each group whose bit is set. It is a loop, since the instruction caches are tiny.
template <typename Work>
sfpi_inline void for_each_group(uint32_t groups, Work work) {
#pragma GCC unroll 0
    for (uint32_t half = 0; half < 2; half++) {
#pragma GCC unroll 0
        for (uint32_t rest = (groups >> 4 * half & 15) | 16; rest > 1; rest >>= 1) {
            if (rest & 1) work();
            dst_reg += 2;
        }
        skip_face();
    }
    ckernel::math::clear_dst_reg_addr();
}

// The vector unit compares a float's sign and magnitude as integers. So this is exact for denormals too, and a NaN
// lies beyond the infinity of its sign.
struct Highest {
    sfpi_inline vUInt operator()(vUInt a, vUInt b) const { return as<vUInt>(max(as<vFloat>(a), as<vFloat>(b))); }
};

struct Lowest {
    sfpi_inline vUInt operator()(vUInt a, vUInt b) const { return as<vUInt>(min(as<vFloat>(a), as<vFloat>(b))); }
};

struct Sum {
    sfpi_inline vUInt operator()(vUInt a, vUInt b) const { return a + b; }
};

// Each lane gets the one `Distance` before it, going round the line's eight lanes.
template <int Distance>
sfpi_inline vUInt rotated(vUInt lanes) {
#pragma GCC unroll 4
    for (int step = 0; step < Distance; step++) lanes = subvec_shflror1(lanes);
    return lanes;
}

// Takes `other` in the lanes whose number has the bit `Bit`. vConstTileId is twice that number.
template <int Bit>
sfpi_inline vUInt by_lane(vUInt lanes, vUInt other) {
    v_if(vInt(vConstTileId) << (30 - __builtin_ctz(Bit)) < 0) lanes = other;
    v_endif;
    return lanes;
}

// Reduces the lines of `Count` groups, from `First` on, into one vector. `lanes_of` gives a group's eight lanes a line.
//
// Each level combines lanes in pairs, after which half of them are spare, so two vectors can go on as one. In the end,
// lane j of the vector's line i has the result of group j's line i: see VectorTile::result_of.
template <typename Combine, int First = 0, int Count = 8, typename LanesOf>
sfpi_inline vUInt reduce_groups(LanesOf lanes_of) {
    if constexpr (Count == 1) {
        return lanes_of(group_start(First));
    } else {
        constexpr int kHalf = Count / 2;
        const vUInt first = reduce_groups<Combine, First, kHalf>(lanes_of);
        const vUInt second = reduce_groups<Combine, First + kHalf, kHalf>(lanes_of);
        // A rotation takes two cycles, so the two vectors take turns.
        vUInt first_moved = first, second_moved = second;
#pragma GCC unroll 4
        for (int step = 0; step < kHalf; step++) {
            first_moved = rotated<1>(first_moved), second_moved = rotated<1>(second_moved);
        }
        const vUInt combined = Combine()(first, first_moved);
        return by_lane<kHalf>(combined, Combine()(second, second_moved));
    }
}

}  // namespace sampling::vector
