// Finds the kept token with the highest score, which is its log-weight plus its noise (4.2).
//
// Nearly all tokens are ruled out without being scored. A chunk's best logit bounds its log-weights, and its least
// hash bounds its noise, so their sum is an upper bound on its scores. The same holds for a block. Whatever has an
// upper bound under the best score so far can neither win nor tie, so the winner is the one that scoring every
// token would give.
#pragma once

#include <algorithm>

#include "noise.hpp"
#include "reader.hpp"
#include "weights.hpp"

namespace sampling {

// The best of the tokens that have been entered. The order in which they enter makes no difference.
struct Race {
    const LogWeights& log_weights;
    Stream stream;
    Key winner = kNoKey;
    int32_t score = kLeastLogWeight;

    [[gnu::noinline]] void enter(Key key) {
        // The two cheap tests spare most tokens the logarithms of their noise. No log-weight is above 0.
        const uint32_t hash = stream.coarse_hash(scramble(key_token(key)));
        if (noise_bound(hash) < score) return;
        const int32_t log_weight = log_weights(key_order(key));
        if (log_weight + noise_bound(hash) < score) return;
        const int32_t own = log_weight + noise_of(hash);
        if (own > score || (own == score && key_token(key) < key_token(winner))) winner = key, score = own;
    }

    // The highest coarse hash with which a token whose logit is at most `best` can still win.
    [[gnu::noinline]] uint32_t hash_limit(Order best) const { return hash_limit_for(score - log_weights(best)); }
};

// Runs a race over a whole row, from its summaries.
class RowRacer {
public:
    // The winner among the keys from `floor` up. `best` is the first of them.
    [[gnu::noinline]] Key winner_from(
        RowReader& row, Key floor, Key best, const LogWeights& log_weights, const Progress& progress) {
        Race race{log_weights, Stream(progress)};
        row_ = &row, race_ = &race, floor_ = floor;
        race.enter(best);
        // The most promising block goes first, since its score rules out nearly all the others.
        const uint32_t promising = bound_blocks();
        race_blocks(promising, promising + 1);
        bounds_[promising] = kRuledOut;
        race_blocks(0, row.summaries.block_count());
        return race.winner;
    }

private:
    static constexpr int32_t kRuledOut = INT32_MIN;

    // Works out the upper bound on each block's scores, and returns the block most likely to hold the winner.
    uint32_t bound_blocks() {
        const LogWeights& log_weights = race_->log_weights;
        const Order least = key_order(floor_);
        uint32_t promising = 0;
        int32_t highest = INT32_MIN;
        row_->summaries.for_each_block([&](uint32_t index, const BlockSummary& block) {
            bounds_[index] = kRuledOut;
            if (block.best < least) return;
            const int32_t log_weight = log_weights(block.best), noise = noise_bound(block.least_hash);
            bounds_[index] = log_weight + noise;
            // Where a hash starts with 16 zeros, its bound is 34 but its noise is usually near 17.
            const int32_t likely = log_weight + std::min<int32_t>(noise, 17 << 24);
            if (likely > highest) highest = likely, promising = index;
        });
        return promising;
    }

    [[gnu::noinline]] void race_blocks(uint32_t block, uint32_t end) {
        ChunkFetcher& fetcher = row_->fetcher;
        while (block < end) {
            for (fetcher.clear(); block < end && fetcher.has_room_for_a_block(); block++) {
                if (bounds_[block] >= race_->score) request_contenders(block);
            }
            wait_for_reads();
            for (uint32_t place = 0; place < fetcher.count(); place++) race_chunk(place);
        }
    }

    // Requests the chunks of a block whose least hash is within the limit for their best logit.
    [[gnu::noinline]] void request_contenders(uint32_t block) {
        Summaries& summaries = row_->summaries;
        const uint32_t first = block * kBlockChunks, block_limit = race_->hash_limit(summaries.block(block).best);
        const Order* bests = &summaries.chunk_best(first);
        const uint32_t* hashes = &summaries.chunk_least_hash(first);
        // A limit is slow to work out, and a lower logit never has a higher one. So a chunk is first tried against a
        // limit that is known already: that of a refused chunk with a best at least as high, or else the block's.
        Order refused_best = kMinusInfinity;
        uint32_t refused_limit = 0;
        for (uint32_t i = 0; i < kBlockChunks; i++) {
            if (bests[i] < key_order(floor_)) continue;
            if (hashes[i] > (bests[i] <= refused_best ? refused_limit : block_limit)) continue;
            const uint32_t limit = race_->hash_limit(bests[i]);
            if (hashes[i] <= limit) row_->fetcher.request(first + i, bests[i], floor_);
            else if (bests[i] > refused_best) refused_best = bests[i], refused_limit = limit;
        }
    }

    // The score may have risen since the chunk was requested, so its limit is worked out afresh.
    [[gnu::noinline]] void race_chunk(uint32_t place) {
        const uint32_t chunk = row_->fetcher.chunk_at(place);
        const uint32_t limit = race_->hash_limit(row_->summaries.chunk_best(chunk));
        if (row_->summaries.chunk_least_hash(chunk) > limit) return;
        const Stream stream = race_->stream;
        const auto can_win = [&](uint32_t token) { return stream.coarse_hash(scramble(token)) <= limit; };
        row_->fetcher.for_each_key(place, floor_, can_win, [&](Key key) { race_->enter(key); });
    }

    RowReader* row_;
    Race* race_;
    Key floor_;
    int32_t bounds_[kMostBlocks];
};

}  // namespace sampling
