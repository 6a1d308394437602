// A step's last kernel on whole rows, with one core for each: it draws the token, reports on it, and appends it.
// Each row branches on its own settings, so one recorded launch serves every mix of parameters.
#pragma once

#include <new>

#include "history.hpp"
#include "logprobs.hpp"
#include "open_row.hpp"

namespace sampling::finish {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = arguments.first_row + worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            results_.open(arguments, row_);
            if (row_.has_logits) {
                open_.open(arguments, table_, row_);
                draw_and_report();
            } else {
                results_.close_without_logits(table_.borrows_slots() ? Status::kInvalid : Status::kIdle);
            }
        }
    }

private:
    void draw_and_report() {
        const SlotSettings& settings = open_.header.settings;
        const bool reports = settings.logprobs != kNone, processed = reports && arguments_->processed_logprobs;
        const Drawn drawn = open_.draw(processed);
        if (processed && open_.forced != kNone) {
            results_.set_chosen(0, 1);
            if (settings.logprobs) results_.top.add(open_.forced, 0);
        } else if (drawn.best != kNoKey && processed) {
            open_.read_from(false);
            report({drawn.best, settings.inverse_temperature, kept_weight(drawn)}, drawn.floor, drawn.chosen);
        } else if (drawn.best != kNoKey && reports) {
            report_raw(key_token(drawn.chosen));
        }
        write_and_append(drawn);
    }

    // The token may be -inf, and even the whole row: it may be forced, and `sample` takes the raw logits separately.
    void report_raw(uint32_t token) {
        Ranking& ranking = open_.ranking;
        open_.read_from(true);
        const Key best = ranking.sorter.sort_first(ranking.row, 1) ? open_.list()[0] : kNoKey;
        const Key chosen = std::max(ranking.row.fetcher.key_of(token), make_key(kMinusInfinity, token));
        report({best, make_real(1, 0), ranking.row.summaries.weight()}, kLowestKey, chosen);
    }

    // If the vector unit has summed the row's weights and the filters keep all of it, that sum serves.
    Weight kept_weight(const Drawn& drawn) {
        Ranking& ranking = open_.ranking;
        if (Logprobs::is_certain_with(drawn.best)) return 0;
        if (row_.entry & ScanMode::kWeights && drawn.floor == kLowestKey) return ranking.row.summaries.weight();
        const LogWeights log_weights(open_.header.settings.log_weight_scale, key_order(drawn.best));
        return weight_from(ranking.row, ranking.weights, drawn.floor, log_weights);
    }

    [[gnu::noinline]] void report(const Logprobs& logprobs, Key floor, Key chosen) {
        results_.set_chosen(logprobs.of(chosen), 1 + count_before(open_.ranking.row, chosen, table_.columns));
        logprobs.list_first(open_.ranking, floor, open_.header.settings.logprobs, results_.top);
    }

    void write_and_append(const Drawn& drawn) {
        if (drawn.best == kNoKey) return results_.close(kNone, Status::kEmpty);
        results_.close(key_token(drawn.chosen), open_.has_nan ? Status::kNan : Status::kOk);
        if (!arguments_->commit) return;
        // L1 is short, so the history takes the room of the ranking, which keeps nothing from one row to the next.
        static_assert(sizeof(History) <= sizeof(Ranking) && alignof(History) <= alignof(Ranking));
        History& history = *new (&open_.ranking) History;
        history.open(*arguments_, row_.slot(), table_.shard, open_.header);
        history.append(key_token(drawn.chosen));
        history.close();
        new (&open_.ranking) Ranking;
    }

    const Arguments* arguments_;
    Row row_;
    RowTable table_;
    ResultWriter results_;
    OpenRow open_;
};

}  // namespace sampling::finish
