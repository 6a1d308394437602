// The last kernel of `score`, with one core for each row (6.5).
#pragma once

#include "logprobs.hpp"

namespace sampling::score {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = arguments.first_row + worker; number < arguments.rows; number += arguments.workers) {
            score_row(table_[number]);
        }
    }

private:
    void score_row(const Row& row) {
        const Arguments& arguments = *arguments_;
        const SlotSettings& settings = header_.settings;
        RowReader& reader = ranking_.row;
        table_.read_header(row, header_);
        reader.open(arguments, settings, row, table_.columns, false);
        const Key best = ranking_.sorter.sort_first(reader, 1) ? ranking_.sorter.list()[0] : kNoKey;
        const Logprobs logprobs(
            ranking_, {best, kLowestKey, settings.log_weight_scale, settings.inverse_temperature, true});
        for (uint32_t column = 0; column < arguments.scored_count; column++) score_token(row, column, logprobs);
        top_.open(arguments, row.number);
        logprobs.list_first(ranking_, arguments.max_logprobs, top_);
        top_.close();
        const Status status = best == kNoKey ? Status::kEmpty : reader.summaries.has_nan() ? Status::kNan : Status::kOk;
        writer_.write(0, arguments.status, 0, row.number, status);
        writer_.write(1, arguments.entropy, 0, row.number, logprobs.is_certain ? 0 : entropy(row, logprobs));
        wait_for_writes();
    }

    void score_token(const Row& row, uint32_t column, const Logprobs& logprobs) {
        const Arguments& arguments = *arguments_;
        Numbers tokens = arguments.scored;
        tokens.by.offset = column;
        const uint32_t token = table_.word_of(row, tokens);
        const Key key = token < arguments.vocab_size ? ranking_.row.fetcher.key_of(token) : kNoKey;
        const bool is_possible = key != kNoKey && (!logprobs.is_certain || key == logprobs.distribution.best);
        const uint32_t page = tokens.has_page_per_row ? row.number : 0;
        const uint32_t place = tokens.has_page_per_row ? column : row.number;
        writer_.write(0, arguments.logprobs, page, place, is_possible ? logprobs.of(key) : kMinusInfinityBits);
        writer_.write(1, arguments.ranks, page, place, is_possible ? rank_of(ranking_.row, key) : 0);
        wait_for_writes();
    }

    // The logarithm of the total weight, plus the tokens' mean depth in nats.
    uint32_t entropy(const Row& row, const Logprobs& logprobs) {
        Summaries& summaries = ranking_.row.summaries;
        const Real total = real_of_weight(summaries.weight());
        summaries.open(*arguments_, row.slot(), table_.columns, SummarySet::kRawBests);
        const Real mean_depth = real_of_weight(summaries.weight()) * reciprocal(total);
        return float32_of(logprobs.log_total + mean_depth * make_real(kLn2Q32 >> 2, -30), kInfinityBits);
    }

    static Real real_of_weight(Weight weight) {
        const int shift = weight >> 31 ? 33 - __builtin_clzll(weight) : 0;
        return make_real(weight >> shift, shift - kWeightBits);
    }

    const Arguments* arguments_;
    RowTable table_;
    SlotHeader header_;
    WordWriter<2> writer_;
    TopList top_;
    Ranking ranking_;
};

}  // namespace sampling::score
