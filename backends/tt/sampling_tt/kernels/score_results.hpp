// Reads the tokens that `score` is given for one row, and writes that row's results (6.5).
#pragma once

#include "logprobs.hpp"

namespace sampling {

// What the weighing has summed over the row, or over this chip's shard of it. A scored row has no raw summaries, so
// their room holds the sums of weights times depths. This leaves `summaries` open on those.
inline Weight depth_sum_of(const Arguments& arguments, const Row& row, Span columns, Summaries& summaries) {
    summaries.open(arguments, row.slot(), columns, SummarySet::kRawBests);
    return summaries.weight();
}

class ScoreWriter {
public:
    void open(const Arguments& arguments, const Row& row) {
        arguments_ = &arguments, row_ = &row;
        top.open(arguments, row.number);
    }

    uint32_t given_token(RowTable& table, uint32_t column) const {
        Numbers tokens = arguments_->scored;
        tokens.by.offset = column;
        return table.word_of(*row_, tokens);
    }

    void write_token(uint32_t column, uint32_t logprob, uint32_t rank) {
        const bool has_page = arguments_->scored.has_page_per_row;
        const uint32_t page = has_page ? row_->number : 0, place = has_page ? column : row_->number;
        writer_.write(0, arguments_->logprobs, page, place, logprob);
        writer_.write(1, arguments_->ranks, page, place, rank);
        wait_for_writes();
    }

    void close(const Logprobs& logprobs, bool has_nan, Weight total, Weight depth_sum) {
        top.close();
        const Status status = logprobs.best == kNoKey ? Status::kEmpty : has_nan ? Status::kNan : Status::kOk;
        const uint32_t entropy = logprobs.is_certain ? 0 : entropy_of(logprobs, total, depth_sum);
        writer_.write(0, arguments_->status, 0, row_->number, status);
        writer_.write(1, arguments_->entropy, 0, row_->number, entropy);
        wait_for_writes();
    }

private:
    // The logarithm of the total weight, plus the tokens' mean depth in nats.
    static uint32_t entropy_of(const Logprobs& logprobs, Weight total, Weight depth_sum) {
        const Real mean_depth = real_of_weight(depth_sum) * reciprocal(real_of_weight(total));
        return float32_of(logprobs.log_total + mean_depth * make_real(kLn2Q32 >> 2, -30), kInfinityBits);
    }

    static Real real_of_weight(Weight weight) {
        const int shift = weight >> 31 ? 33 - __builtin_clzll(weight) : 0;
        return make_real(weight >> shift, shift - kWeightBits);
    }

    const Arguments* arguments_;
    const Row* row_;
    WordWriter<2> writer_;

public:
    TopList top;
};

}  // namespace sampling
