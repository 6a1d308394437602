// Reads one row's offers from all shards as if they were one: their headers combined, and their lists merged.
#pragma once

#include <utility>

#include "messages.hpp"
#include "summaries.hpp"

namespace sampling {

class Offers {
public:
    void open(const Arguments& arguments, const Row& row) { arguments_ = &arguments, row_ = &row; }

    // All but the lengths.
    [[gnu::noinline]] const OfferHeader& combine_headers() {
        all_ = {};
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            receive(*arguments_, arguments_->offers, *row_, shard, &theirs_, sizeof(OfferHeader));
            all_.has_nan |= theirs_.has_nan, all_.overflows |= theirs_.overflows;
            all_.best = std::max(all_.best, theirs_.best), all_.raw_best = std::max(all_.raw_best, theirs_.raw_best);
            all_.floor = std::max(all_.floor, theirs_.floor);
        }
        return all_;
    }

    // Tells the weighing the combined headers' bests, so that every shard rounds its weights against the row's.
    void write_plan() {
        plan_.best = std::max(key_order(all_.best), kMinusInfinity);
        plan_.raw_best = std::max(key_order(all_.raw_best), kMinusInfinity);
        write(arguments_->state, row_->slot(), arguments_->plan_offset, &plan_, offsetof(RowPlan, is_hashed));
        wait_for_writes();
    }

    // `next` then gives the keys of all shards' lists in the order of the ranking, and kNoKey after the last.
    void start(OfferList list) {
        list_ = list;
        merge_batch(kHighestKey);
    }

    Key next() {
        if (next_ == kBatch) merge_batch(batch_[kBatch - 1]);
        return next_ < count_ ? batch_[next_++] : kNoKey;
    }

    // A word of the body of the offer from the shard that holds this token.
    uint32_t body_word(uint32_t token, uint32_t place) {
        return read_word(arguments_->offers, page_of_owner(token), arguments_->offer_body_offset / 4 + place, word_);
    }

    [[gnu::noinline]] Order raw_order_of(Key candidate) {
        const uint32_t token = key_token(candidate);
        keys_.open(arguments_->offers, page_of_owner(token), arguments_->offer_body_offset, kMostCandidates);
        uint32_t place = 0;
        while (keys_[place] != candidate) place++;
        return body_word(token, offsetof(OfferedCandidates, raw) / 4 + place);
    }

private:
    static constexpr uint32_t kBatch = kMostCandidates;

    uint32_t page_of_owner(uint32_t token) const {
        return page_from(*arguments_, *row_, token / arguments_->shard_width);
    }

    // Takes the first keys under `below`. Nothing is kept for each shard, so neither the number of shards nor the
    // length of a list has a limit.
    [[gnu::noinline]] void merge_batch(Key below) {
        const Arguments& arguments = *arguments_;
        Key *merged = rooms_[0], *spare = rooms_[1];
        uint32_t count = 0;
        for (uint32_t shard = 0; shard < arguments.shards; shard++) {
            receive(arguments, arguments.offers, *row_, shard, &theirs_, sizeof(OfferHeader));
            const uint32_t length = theirs_.lengths[list_];
            keys_.open(arguments.offers, page_from(arguments, *row_, shard), offset_of(arguments, list_), length);
            uint32_t place = below == kHighestKey ? 0 : first_under(below, length), old = 0, taken = 0;
            while (taken < kBatch && (place < length || old < count)) {
                const Key key = place < length ? keys_[place] : kNoKey;
                if (old < count && merged[old] > key) spare[taken++] = merged[old++];
                else spare[taken++] = key, place++;
            }
            std::swap(merged, spare), count = taken;
        }
        batch_ = merged, count_ = count, next_ = 0;
    }

    uint32_t first_under(Key below, uint32_t length) {
        uint32_t low = 0;
        for (uint32_t high = length; low < high;) {
            const uint32_t middle = (low + high) / 2;
            if (keys_[middle] < below) high = middle;
            else low = middle + 1;
        }
        return low;
    }

    const Arguments* arguments_;
    const Row* row_;
    const Key* batch_;
    OfferList list_;
    uint32_t count_, next_;
    OfferHeader all_, theirs_;
    AlignedPlan plan_;
    Window<uint32_t, 16> word_;
    Window<Key, kBatch> keys_;
    Key rooms_[2][kBatch];
};

}  // namespace sampling
