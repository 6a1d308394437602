// Reads the summaries that the scan left of one row: for each chunk and each block, its best logit and least hash.
#pragma once

#include <algorithm>

#include "keys.hpp"
#include "layout.hpp"

namespace sampling {

constexpr uint32_t kMostBlocks = (1 << 20) / kBlock;  // those of the largest vocabulary

class Summaries {
public:
    void open(const Arguments& arguments, uint32_t slot, Span columns, bool of_raw) {
        block_count_ = columns.blocks();
        const uint32_t chunks = block_count_ * kBlockChunks;
        blocks_.open(arguments.state, slot, blocks_offset(arguments, of_raw), block_count_);
        bests_.open(arguments.state, slot, bests_offset(arguments, of_raw), chunks);
        hashes_.open(arguments.state, slot, hashes_offset(arguments), chunks);
    }

    uint32_t block_count() const { return block_count_; }
    const BlockSummary& block(uint32_t index) { return blocks_[index]; }

    // The chunks of a block lie side by side in memory, so the address of its first reaches them all.
    const Order& chunk_best(uint32_t chunk) { return bests_[chunk]; }
    const uint32_t& chunk_least_hash(uint32_t chunk) { return hashes_[chunk]; }

    // Calls `see` with each block's number and summary.
    template <typename See>
    void for_each_block(See see) {
        for (uint32_t first = 0; first < block_count_; first += kBlockWindow) {
            const BlockSummary* blocks = &blocks_[first];
            const uint32_t count = std::min(kBlockWindow, block_count_ - first);
#pragma GCC unroll 4
            for (uint32_t i = 0; i < count; i++) see(first + i, blocks[i]);
        }
    }

    // Goes from `block` in steps of `stride` to the first block whose best is at least `least`. If there is none,
    // the result is block_count() or more.
    [[gnu::always_inline]] uint32_t next_block_reaching(Order least, uint32_t block, uint32_t stride) {
        while (block < block_count_) {
            const uint32_t in_window = std::min(block_count_ - block, kBlockWindow - block % kBlockWindow);
            const BlockSummary* blocks = &blocks_[block];
            uint32_t ahead = 0;
            while (ahead < in_window && blocks[ahead].best < least) ahead += stride;
            block += ahead;
            if (ahead < in_window) break;
        }
        return block;
    }

    bool has_nan() {
        uint32_t found = 0;
        for_each_block([&](uint32_t, const BlockSummary& block) { found |= block.has_nan; });
        return found;
    }

private:
    static constexpr uint32_t kBlockWindow = 256;

    uint32_t block_count_;
    Window<BlockSummary, kBlockWindow> blocks_;
    Window<Order, 1024> bests_, hashes_;
};

}  // namespace sampling
