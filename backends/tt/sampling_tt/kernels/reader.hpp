// Goes through all keys of one row from a floor up, reading as few of its logits as it can.
//
// A summary's best is at least every logit that it covers. So a block or chunk whose best is under the floor holds
// no key that reaches the floor, and skipping it loses nothing.
#pragma once

#include "fetch.hpp"
#include "summaries.hpp"

namespace sampling {

// A share of a row: every `stride`-th block. Parts interleave, since a vocabulary's likely tokens crowd at its start.
struct Part {
    uint32_t first = 0, stride = 1;
};

// Call `start`, and then `next` until it returns 0. The keys come in the order of their tokens, not by rank.
class RowReader {
public:
    static constexpr uint32_t kMostKeys = 2 * kChunk;  // from one call of `next`

    void open(const Arguments& arguments, const SlotSettings& settings, const RowSource& source) {
        summaries.open(arguments, source.slot, source.columns, source.of_raw);
        fetcher.open(arguments, settings, source);
    }

    void start(Key floor, Part part = {}) {
        floor_ = std::max(floor, kLowestKey), next_block_ = part.first, block_stride_ = part.stride;
        next_place_ = 0;
        fetcher.clear();
    }

    // From now on, only keys from this higher floor up are wanted.
    void raise_floor(Key floor) { floor_ = floor; }

    // Takes the keys of the next few chunks, and returns how many there are.
    [[gnu::noinline]] uint32_t next() {
        const auto any_token = [](uint32_t) { return true; };
        Key* out = keys_;
        while (out == keys_ && (next_place_ < fetcher.count() || fetch_batch())) {
            do fetcher.for_each_key(next_place_++, floor_, any_token, [&](Key key) { *out++ = key; });
            while (next_place_ < fetcher.count() && out < keys_ + kChunk);
        }
        return out - keys_;
    }

    // One of the keys that the last `next` took.
    Key key(uint32_t index) const { return keys_[index]; }

private:
    // Returns false if no chunk is left that may reach the floor.
    [[gnu::noinline]] bool fetch_batch() {
        const Order least = key_order(floor_);
        next_place_ = 0;
        for (fetcher.clear(); fetcher.has_room_for_a_block(); next_block_ += block_stride_) {
            next_block_ = summaries.next_block_reaching(least, next_block_, block_stride_);
            if (next_block_ >= summaries.block_count()) break;
            const uint32_t first = next_block_ * kBlockChunks;
            const Order* bests = &summaries.chunk_best(first);
#pragma GCC unroll 16
            for (uint32_t i = 0; i < kBlockChunks; i++) {
                if (__builtin_expect(bests[i] >= least, 0)) request(first + i, bests[i]);
            }
        }
        wait_for_reads();
        return fetcher.count();
    }

    // Not inlined, so that the unrolled loop above stays short.
    [[gnu::noinline]] void request(uint32_t chunk, Order best) { fetcher.request(chunk, best, floor_); }

    Key floor_;
    uint32_t next_block_, block_stride_, next_place_;
    Key keys_[kMostKeys];

public:
    // These are large, so they come last: a load reaches only the first 2 KiB of an object in one instruction.
    ChunkFetcher fetcher;
    Summaries summaries;
};

}  // namespace sampling
