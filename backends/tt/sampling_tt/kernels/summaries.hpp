// Reads the summaries of one row: for each block and each chunk, its best logit or its least hash.
#pragma once

#include "keys.hpp"
#include "layout.hpp"
#include "weights.hpp"

namespace sampling {

// One block's summaries in one set. In a slot, it ends after as many chunks as a block has.
struct alignas(16) Record {
    BlockSummary block;
    uint32_t chunks[kMostBlockChunks];

    Weight weight() const { return Weight{block.weight_high} << 32 | block.weight_low; }
    void set_weight(Weight weight) { block.weight_low = weight, block.weight_high = weight >> 32; }
};

// Calls `see` with the place of each of a record's first `count` bests that is at least `least`. Few are, so it looks
// at four at a time. A record is filled up to a multiple of four with -inf, which `least` must be above.
template <typename See>
[[gnu::always_inline]] inline void for_each_reaching(const Order* bests, uint32_t count, Order least, See see) {
#pragma GCC unroll 2
    for (const Order *four = bests, *const end = bests + count; four < end; four += 4) {
        if (__builtin_expect(four[0] < least && four[1] < least && four[2] < least && four[3] < least, 1)) continue;
#pragma GCC unroll 4
        for (uint32_t i = 0; i < 4; i++) {
            if (four[i] >= least) see(four - bests + i);
        }
    }
}

struct alignas(64) AlignedPlan : RowPlan {};

class Summaries {
public:
    void open(const Arguments& arguments, uint32_t slot, Span columns, SummarySet set) {
        arguments_ = &arguments, slot_ = slot, set_ = set, pitch_ = arguments.record_bytes;
        chunk_count_ = columns.chunks();
        block_count_ = (chunk_count_ + arguments.block_chunks - 1) / arguments.block_chunks;
        first_held_ = held_ = 0, reached_by_few_ = kNone;
    }

    uint32_t block_count() const { return block_count_; }
    uint32_t first_chunk(uint32_t block) const { return block * arguments_->block_chunks; }
    uint32_t chunks_in(uint32_t block) const {
        return std::min(arguments_->block_chunks, chunk_count_ - first_chunk(block));
    }

    // The record stays until one far from it is asked for. All fit at once up to a vocabulary of about 150,000.
    [[gnu::always_inline]] const Record& operator[](uint32_t block) {
        if (block - first_held_ >= held_) load(block);
        return *reinterpret_cast<const Record*>(bytes_ + (block - first_held_) * pitch_);
    }

    // Calls `see` with each block's number and record.
    template <typename See>
    [[gnu::always_inline]] void for_each_block(See see) {
        for (uint32_t block = 0, pitch = pitch_; block < block_count_;) {
            const auto* record = reinterpret_cast<const uint8_t*>(&(*this)[block]);
#pragma GCC unroll 4
            for (const uint32_t end = first_held_ + held_; block != end; block++, record += pitch) {
                see(block, *reinterpret_cast<const Record*>(record));
            }
        }
    }

    // Passes `skipped` of the blocks from `block` on whose best is at least `least`, and gives the next such block. If
    // there is none, it gives block_count().
    [[gnu::always_inline]] uint32_t next_block_reaching(Order least, uint32_t block, uint32_t skipped) {
        while (block < block_count_) {
            const auto* record = reinterpret_cast<const uint8_t*>(&(*this)[block]);
            for (const uint32_t end = first_held_ + held_, pitch = pitch_; block != end; block++, record += pitch) {
                if (reinterpret_cast<const Record*>(record)->block.best >= least && !skipped--) return block;
            }
        }
        return block;
    }

    Order best() {
        Order best = kMinusInfinity;
        for_each_block([&](uint32_t, const Record& record) { best = std::max(best, record.block.best); });
        return best;
    }

    bool has_nan() {
        uint32_t found = 0;
        for_each_block([&](uint32_t, const Record& record) { found |= record.block.has_nan; });
        return found;
    }

    // Whether so few chunks have a best of at least `least` that it is quickest to look at all of them.
    [[gnu::noinline]] bool few_reach(Order least) {
        if (least >= reached_by_few_) return true;
        uint32_t count = 0;
        for (uint32_t block = 0; block < block_count_ && count <= kFewChunks; block++) {
            const Record& record = (*this)[block];
            if (record.block.best < least) continue;
            for_each_reaching(record.chunks, chunks_in(block), least, [&](uint32_t) { count++; });
        }
        if (count <= kFewChunks) reached_by_few_ = least;
        return count <= kFewChunks;
    }

    // The whole row's weight, if it was weighed.
    Weight weight() {
        Weight total = 0;
        for_each_block([&](uint32_t, const Record& record) { total += record.weight(); });
        return total;
    }

private:
    static constexpr uint32_t kBytes = 21 * 1024, kFewChunks = 96;

    // Four records take a multiple of 64 bytes, so a read can start at every fourth.
    [[gnu::noinline]] void load(uint32_t block) {
        const uint32_t room = kBytes / pitch_ / 4 * 4;
        first_held_ = block / room * room, held_ = std::min(room, block_count_ - first_held_);
        read_long(arguments_->state, slot_, record_offset(*arguments_, set_, first_held_), bytes_, held_ * pitch_);
        wait_for_reads();
    }

    const Arguments* arguments_;
    SummarySet set_;
    Order reached_by_few_;
    uint32_t slot_, pitch_, chunk_count_, block_count_, first_held_, held_;
    alignas(64) uint8_t bytes_[kBytes + sizeof(Record)];
};

}  // namespace sampling
