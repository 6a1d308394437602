// The kernel between two exchanges, with one core for each row. It takes in what the shards sent last, and goes through
// its own shard for the next message: the sums, a histogram, or its part of `kept`.
#pragma once

#include "bitmask.hpp"
#include "findings.hpp"

namespace sampling::tally {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        const bool marks = arguments.sent_kind == Message::kKeptSet;
        for (uint32_t number = worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            if (marks) bitmask_.open(arguments.sent, number, table_.columns);
            if (row_.has_logits) {
                found_.open(arguments, table_, row_);
                if (found_.has_token()) answer();
                found_.store();
            }
            if (marks) bitmask_.close();
        }
    }

private:
    void answer() {
        const Arguments& arguments = *arguments_;
        const Cut& cut = found_.cut;
        if (arguments.received_kind == Message::kOffer) found_.offers.write_plan();
        read_from(false);
        if (cut.is_found && cut.kind == arguments.received_kind) {
            found_.own_floor = std::max(found_.own_floor, cut.own_floor(reader_));
        }
        if (arguments.sent_kind == Message::kSums) {
            send_sums();
        } else if (arguments.sent_kind == Message::kKeptSet) {
            mark_kept();
        } else if (arguments.sent_kind != Message::kNothing && cut.takes(arguments.sent_kind)) {
            found_.histogram.send_own(arguments, row_, cut, reader_, found_.own_floor, cache_, found_.log_weights());
        }
    }

    [[gnu::noinline]] void read_from(bool of_raw) {
        reader_.open(*arguments_, found_.header.settings, row_, table_.columns, of_raw);
    }

    // The ranks of a staircase's steps grow geometrically, so a pass for each costs little more than that for the last.
    void send_sums() {
        Sums& sums = found_.sums;
        const uint32_t finalists = found_.finalist_count;
        sums.totals = {};
        std::fill_n(sums.before, finalists, Sums::Before{});
        if (!found_.is_certain()) sum_adjusted(sums);
        if (found_.reports_raw) {
            read_from(true);
            sums.totals.raw_total = reader_.summaries.weight();
            for (uint32_t i = 0; i < finalists; i++) {
                sums.before[i].raw_count = count_before(reader_, found_.raw_key(i), table_.columns);
            }
        }
        send(*arguments_, row_, 0, &sums, Sums::bytes_for(finalists));
    }

    // The vector unit and the scalar code round weights differently. So each sum comes from where one chip takes it.
    void sum_adjusted(Sums& sums) {
        const LogWeights log_weights = found_.log_weights();
        const bool weighs = found_.applies_top_p(), counts = found_.applies_top_k() || found_.reports_processed;
        if (weighs || found_.reports_processed) {
            sums.totals.total = row_.entry & ScanMode::kWeights
                                    ? reader_.summaries.weight()
                                    : weight_from(reader_, cache_, found_.own_floor, log_weights);
        }
        // Nothing ranks before the row's best. A finalist under top-k's cut gets a count of k, and that drops it.
        for (uint32_t i = found_.finalists[0] == found_.best; i < found_.finalist_count; i++) {
            const Key key = std::max(found_.finalists[i], found_.own_floor - 1);
            if (counts) sums.before[i].count = count_before(reader_, key, table_.columns);
            if (weighs) sums.before[i].weight = weight_from(reader_, cache_, key + 1, log_weights);
        }
    }

    void mark_kept() {
        const uint32_t first = key_token(found_.best);
        if (!found_.is_certain() && !(found_.header.settings.flags & Flag::kGreedy)) {
            bitmask_.mark_from(reader_, std::max(found_.floor, found_.own_floor));
        } else if (table_.columns.holds(first)) {
            bitmask_.mark(first);
        }
    }

    const Arguments* arguments_;
    Row row_;
    RowTable table_;
    RowFindings found_;
    BitmaskWriter bitmask_;
    WeightCache cache_;
    RowReader reader_;
};

}  // namespace sampling::tally
