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

    // Of keys that enter in the order of the ranking, this is true for those on the staircase.
    bool takes_lead(Key key) { return enter(key), winner == key; }

    // Whether a token with at most this logit, and at least this coarse hash, can still win.
    bool can_win(Order best, uint32_t least_hash) const { return log_weights(best) + noise_bound(least_hash) >= score; }

    // The highest coarse hash with which a token whose logit is at most `best` can still win.
    uint32_t hash_limit(Order best) const { return hash_limit_for(score - log_weights(best)); }
};

// Runs a race over a whole row, from its summaries.
class RowRacer {
public:
    void open(const Arguments& arguments, uint32_t slot, Span columns) {
        read(arguments.state, slot, arguments.plan_offset, &plan_, sizeof(RowPlan));
        wait_for_reads();
        hashes_.open(arguments, slot, columns, SummarySet::kLeastHashes);
    }

    // The winner among the keys from `floor` up. `best` is the first of them. If they are few, all are scored.
    [[gnu::noinline]] Key winner_from(
        RowReader& row, Key floor, Key best, const LogWeights& log_weights, const Progress& progress) {
        Race race{log_weights, Stream(progress)};
        row_ = &row, race_ = &race, floor_ = floor;
        race.enter(best);
        if (plan_.is_hashed && !row.summaries.few_reach(key_order(floor))) {
            race_by_bounds();
        } else {
            for (row.start(floor); const uint32_t count = row.next();) {
                for (uint32_t i = 0; i < count; i++) race.enter(row.key(i));
            }
        }
        return race.winner;
    }

private:
    static constexpr int32_t kRuledOut = INT32_MIN, kRareNoise = (12 << 24) + 2 * kNoiseSlack;

    // The most promising block goes first, since its score rules out nearly all the others.
    void race_by_bounds() {
        const uint32_t promising = bound_blocks();
        row_->fetcher.clear();
        light_ = kMinusInfinity, light_limit_ = 0;
        request_contenders(promising);
        race_requested();
        // Most chunks are so light that they would need a rare hash, so one limit rules out nearly all of them.
        const int32_t light_depth = kRareNoise - race_->score;
        light_ = light_depth > 0 ? key_order(race_->log_weights.min_p_floor(light_depth)) - 1 : kPlusInfinity;
        light_limit_ = race_->hash_limit(light_);
        bounds_[promising] = kRuledOut;
        for (uint32_t block = 0; block < row_->summaries.block_count(); block++) {
            if (bounds_[block] >= race_->score) request_contenders(block);
        }
        race_requested();
    }

    // Works out the upper bound on each block's scores, and returns the block most likely to hold the winner.
    uint32_t bound_blocks() {
        const LogWeights log_weights = race_->log_weights;
        const Order least = key_order(floor_);
        uint32_t promising = 0;
        int32_t highest = INT32_MIN;
        row_->summaries.for_each_block([&](uint32_t block, const Record& record) {
            bounds_[block] = kRuledOut;
            if (record.block.best < least) return;
            const int32_t log_weight = log_weights(record.block.best), noise = noise_bound(hashes_[block].block.best);
            bounds_[block] = log_weight + noise;
            // Where a hash starts with 16 zeros, its bound is 34 but its noise is usually near 17.
            const int32_t likely = log_weight + std::min<int32_t>(noise, 17 << 24);
            if (likely > highest) highest = likely, promising = block;
        });
        return promising;
    }

    // Requests the chunks of a block whose least hash is within the limit for their best logit.
    [[gnu::noinline]] void request_contenders(uint32_t block) {
        const Record &bests = row_->summaries[block], &hashes = hashes_[block];
        const uint32_t first = row_->summaries.first_chunk(block), count = row_->summaries.chunks_in(block);
        const Order light = light_;
        const uint32_t light_limit = light_limit_;
        if (hashes.block.best > light_limit) {
            for_each_reaching(bests.chunks, count, light + 1, [&](uint32_t i) {
                request(first + i, bests.chunks[i], hashes.chunks[i]);
            });
            return;
        }
#pragma GCC unroll 4
        for (uint32_t i = 0; i < count; i++) {
            if (__builtin_expect(bests.chunks[i] > light || hashes.chunks[i] <= light_limit, 0)) {
                request(first + i, bests.chunks[i], hashes.chunks[i]);
            }
        }
    }

    [[gnu::noinline]] void request(uint32_t chunk, Order best, uint32_t least_hash) {
        if (best < key_order(floor_) || !race_->can_win(best, least_hash)) return;
        RowFetcher& fetcher = row_->fetcher;
        if (!fetcher.has_room_for(1)) race_requested();
        requested_[fetcher.count()] = {best, least_hash};
        fetcher.request(chunk, best, floor_);
    }

    // The score may have risen since a chunk was requested, so it is judged afresh. If it has no rare hash, its light
    // tokens need not even be hashed.
    [[gnu::noinline]] void race_requested() {
        RowFetcher& fetcher = row_->fetcher;
        const Stream stream = race_->stream;
        wait_for_reads();
        for (uint32_t place = 0; place < fetcher.count(); place++) {
            const auto [best, least_hash] = requested_[place];
            if (!race_->can_win(best, least_hash)) continue;
            const uint32_t limit = race_->hash_limit(best);
            const Key floor = least_hash > light_limit_ ? std::max(floor_, floor_at(light_)) : floor_;
            const auto can_win = [&](uint32_t token) { return stream.coarse_hash(scramble(token)) <= limit; };
            fetcher.for_each_key(place, floor, can_win, [&](Key key) { race_->enter(key); });
        }
        fetcher.clear();
    }

    RowReader* row_;
    Race* race_;
    Key floor_;
    Order light_;
    uint32_t light_limit_;  // for the chunks whose best is at most `light_`
    struct {
        Order best;
        uint32_t least_hash;
    } requested_[RowFetcher::kMostChunks];
    AlignedPlan plan_;
    int32_t bounds_[kMostBlocks];
    Summaries hashes_;
};

}  // namespace sampling
