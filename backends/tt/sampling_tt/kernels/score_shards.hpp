// The kernel of `score` on a mesh, with one core for each row. Its four launches make the offer, tell the weighing the
// row's best, make the sums, and write the results. The given tokens stand in place of candidates and finalists.
#pragma once

#include "offers.hpp"
#include "score_results.hpp"
#include "top_offer.hpp"

namespace sampling::score_shards {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = arguments.first_row + worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            table_.read_header(row_, header_);
            reader_.open(arguments, header_.settings, row_, table_.columns, false);
            offers_.open(arguments, row_);
            results_.open(arguments, row_);
            if (arguments.sent_kind == Message::kOffer) send_offer();
            else if (arguments.sent_kind == Message::kSums) send_sums();
            else if (arguments.received_kind == Message::kSums) write_results();
            else offers_.combine_headers(), offers_.write_plan();
        }
    }

private:
    static constexpr uint32_t kFirstCount = sizeof(Totals) / 4;

    void send_offer() {
        const Arguments& arguments = *arguments_;
        offer_ = {};
        if (sorter_.sort_first(reader_, 1)) offer_.best = sorter_.list()[0];
        offer_.has_nan = sorter_.saw_nan();
        offer_.lengths[kTopList] = offer_top_list(arguments, row_, reader_, sorter_, arguments.max_logprobs);
        send(arguments, row_, 0, &offer_, sizeof(offer_));
        for (uint32_t column = 0; column < arguments.scored_count; column++) {
            const uint32_t token = results_.given_token(table_, column);
            if (!table_.columns.holds(token)) continue;
            send_word(arguments.offer_body_offset / 4 + column, key_order(reader_.fetcher.key_of(token)));
        }
    }

    void send_sums() {
        const Arguments& arguments = *arguments_;
        for (uint32_t column = 0; column < arguments.scored_count; column++) {
            const Key key = offered_key(column);
            if (key != kNoKey) send_word(kFirstCount + column, count_before(reader_, key, table_.columns));
        }
        totals_.total = reader_.summaries.weight();
        totals_.raw_total = depth_sum_of(arguments, row_, table_.columns, reader_.summaries);
        send(arguments, row_, 0, &totals_, sizeof(totals_));
    }

    void write_results() {
        const Arguments& arguments = *arguments_;
        const OfferHeader& all = offers_.combine_headers();
        Weight total = 0, depth_sum = 0;
        for (uint32_t shard = 0; shard < arguments.shards; shard++) {
            receive(arguments, arguments.received, row_, shard, &totals_, sizeof(totals_));
            total += totals_.total, depth_sum += totals_.raw_total;
        }
        const Logprobs logprobs(all.best, header_.settings.inverse_temperature, total);
        for (uint32_t column = 0; column < arguments.scored_count; column++) {
            const Key key = offered_key(column);
            if (logprobs.is_possible(key)) results_.write_token(column, logprobs.of(key), rank_at(column));
            else results_.write_token(column, kMinusInfinityBits, 0);
        }
        offers_.start(kTopList);
        for (Key key; results_.top.length() < arguments.max_logprobs && logprobs.is_possible(key = offers_.next());) {
            results_.top.add(key_token(key), logprobs.of(key));
        }
        results_.close(logprobs, all.has_nan, total, depth_sum);
    }

    // kNoKey if the given token is outside the vocabulary, or its logit is -inf.
    [[gnu::noinline]] Key offered_key(uint32_t column) {
        const uint32_t token = results_.given_token(table_, column);
        const Order order = token < arguments_->vocab_size ? offers_.body_word(token, column) : 0;
        return order ? make_key(order, token) : kNoKey;
    }

    uint32_t rank_at(uint32_t column) {
        uint32_t rank = 1;
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            rank += read_word(arguments_->received, page_from(*arguments_, row_, shard), kFirstCount + column, word_);
        }
        return rank;
    }

    void send_word(uint32_t place, uint32_t value) {
        writer_.write(0, arguments_->sent, own_page(*arguments_, row_), place, value);
        wait_for_writes();
    }

    const Arguments* arguments_;
    Row row_;
    RowTable table_;
    SlotHeader header_;
    OfferHeader offer_;
    Totals totals_;
    WordWriter<1> writer_;
    Window<uint32_t, 16> word_;
    ScoreWriter results_;
    Offers offers_;
    Sorter sorter_;
    RowReader reader_;
};

}  // namespace sampling::score_shards
