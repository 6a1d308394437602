// The last kernel of `score` on one chip, with one core for each row (6.5).
#pragma once

#include "score_results.hpp"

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
        RowReader& reader = ranking_.row;
        table_.read_header(row, header_);
        reader.open(arguments, header_.settings, row, table_.columns, false);
        const Key best = ranking_.sorter.sort_first(reader, 1) ? ranking_.sorter.list()[0] : kNoKey;
        const bool has_nan = ranking_.sorter.saw_nan();
        const Weight total = reader.summaries.weight();
        const Logprobs logprobs(best, header_.settings.inverse_temperature, total);
        results_.open(arguments, row);
        for (uint32_t column = 0; column < arguments.scored_count; column++) {
            const uint32_t token = results_.given_token(table_, column);
            const Key key = token < arguments.vocab_size ? reader.fetcher.key_of(token) : kNoKey;
            const uint32_t rank = logprobs.is_possible(key) ? 1 + count_before(reader, key, table_.columns) : 0;
            results_.write_token(column, rank ? logprobs.of(key) : kMinusInfinityBits, rank);
        }
        logprobs.list_first(ranking_, kLowestKey, arguments.max_logprobs, results_.top);
        results_.close(logprobs, has_nan, total, depth_sum_of(arguments, row, table_.columns, reader.summaries));
    }

    const Arguments* arguments_;
    RowTable table_;
    SlotHeader header_;
    ScoreWriter results_;
    Ranking ranking_;
};

}  // namespace sampling::score
