// Goes through all keys of one row from a floor up, reading as few of its logits as it can.
//
// A summary's best is at least every logit that it covers. So a block or chunk whose best is under the floor holds
// no key that reaches the floor, and skipping it loses nothing.
#pragma once

#include "fetch.hpp"
#include "summaries.hpp"

namespace sampling {

using RowFetcher = ChunkFetcher<512>;

// A share of a row: every `stride`-th of the blocks that reach the floor that all parts start with.
struct Part {
    uint32_t first = 0, stride = 1;
};

// Call `start`, and then `next` until it returns 0. The keys come in the order of their tokens, not by rank.
class RowReader {
public:
    static constexpr uint32_t kMostKeys = 2 * kChunk;  // from one call of `next`

    void open(const Arguments& arguments, const SlotSettings& settings, const Row& row, Span columns, bool of_raw) {
        summaries.open(arguments, row.slot(), columns, of_raw ? SummarySet::kRawBests : SummarySet::kBests);
        fetcher.open(arguments, settings, row, columns, of_raw);
    }

    void start(Key floor, Part part = {}) {
        floor_ = std::max(floor, kLowestKey), shared_least_ = key_order(floor_);
        next_block_ = 0, others_turns_ = part.first, stride_ = part.stride;
        next_place_ = 0, next_wanted_ = wanted_end_ = wanted_;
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
        fetcher.clear();
        while (fetcher.has_room_for(1) && (next_wanted_ != wanted_end_ || list_next_block(least))) {
            const auto [chunk, best] = *next_wanted_++;
            fetcher.request(chunk, best, floor_);
        }
        wait_for_reads();
        return fetcher.count();
    }

    // Lists the chunks that may reach the floor in the part's next block that has any.
    [[gnu::always_inline]] bool list_next_block(Order least) {
        for (;;) {
            const uint32_t block = summaries.next_block_reaching(shared_least_, next_block_, others_turns_);
            if ((next_block_ = block) >= summaries.block_count()) return false;
            next_block_++, others_turns_ = stride_ - 1;
            const Record& record = summaries[block];
            if (record.block.best < least) continue;
            const uint32_t first = summaries.first_chunk(block);
            Wanted* end = next_wanted_ = wanted_;
            for_each_reaching(record.chunks, summaries.chunks_in(block), least, [&](uint32_t i) {
                *end++ = {first + i, record.chunks[i]};
            });
            wanted_end_ = end;
            return true;
        }
    }

    struct Wanted {
        uint32_t chunk;
        Order best;
    };

    Key floor_;
    Order shared_least_;
    uint32_t next_block_, others_turns_, stride_, next_place_;
    Wanted *next_wanted_, *wanted_end_, wanted_[kMostBlockChunks];
    Key keys_[kMostKeys];

public:
    // These are large, so they come last: a load reaches only the first 2 KiB of an object in one instruction.
    RowFetcher fetcher;
    Summaries summaries;
};

}  // namespace sampling
