// A step's last kernel on a mesh, with one core for each row. It takes in the last exchange, reports on the token that
// the shards have found, and appends it. It reads no logit.
#pragma once

#include "findings.hpp"
#include "history.hpp"
#include "logprobs.hpp"

namespace sampling::conclude {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            results_.open(arguments, row_);
            if (!row_.has_logits) {
                results_.close_without_logits(Status::kIdle);
                continue;
            }
            found_.open(arguments, table_, row_);
            if (found_.has_token()) write_and_append(key_token(found_.finalists[found_.chosen]));
            else results_.close(kNone, found_.status);
        }
    }

private:
    void write_and_append(uint32_t token) {
        if (found_.reports_raw) report_raw();
        if (found_.reports_processed) report_processed();
        results_.close(token, found_.status);
        if (!arguments_->commit) return;
        history_.open(*arguments_, row_.slot(), table_.shard, found_.header);
        history_.append(token);
        history_.close();
    }

    void report_raw() {
        const Logprobs logprobs(found_.raw_best, make_real(1, 0), found_.totals.raw_total);
        results_.set_chosen(logprobs.of(found_.raw_key(found_.chosen)), found_.rank);
        found_.offers.start(kTopList);
        for (Key key; wants_more() && logprobs.is_possible(key = found_.offers.next());) {
            results_.top.add(key_token(key), logprobs.of(key));
        }
    }

    // The list is the start of the row's ranking, so it shows by itself what comes before each of its entries.
    void report_processed() {
        if (found_.is_certain()) {
            results_.set_chosen(0, 1);
            if (wants_more()) results_.top.add(key_token(found_.best), 0);
            return;
        }
        const Logprobs logprobs(found_.best, found_.header.settings.inverse_temperature, found_.totals.total);
        const LogWeights log_weights = found_.log_weights();
        results_.set_chosen(logprobs.of(found_.finalists[found_.chosen]), found_.rank);
        found_.offers.start(kTopList);
        for (Weight before = 0; wants_more() && found_.keeps(results_.top.length(), before);) {
            const Key key = found_.offers.next();
            if (key < found_.floor) return;
            results_.top.add(key_token(key), logprobs.of(key));
            before += weight_of(log_weights(key_order(key)));
        }
    }

    bool wants_more() const { return results_.top.length() < found_.header.settings.logprobs; }

    const Arguments* arguments_;
    Row row_;
    RowTable table_;
    ResultWriter results_;
    RowFindings found_;
    History history_;
};

}  // namespace sampling::conclude
