// A step's last kernel, with one core for each row: it draws the token, reports on it, and appends it.
// Each row branches on its own settings, so one recorded launch serves every mix of parameters.
#pragma once

#include "candidates.hpp"
#include "draw.hpp"
#include "history.hpp"
#include "logprobs.hpp"

namespace sampling::finish {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (row_ = worker; row_ < arguments.rows; row_ += arguments.workers) {
            entry_ = table_.entry(row_);
            results_.open(arguments, row_);
            if (entry_ == kNone) {
                if (arguments.scope != TokenScope::kOwnShard) results_.close(kNone, Status::kIdle);
                continue;
            }
            if (arguments.position && results_.run_has_ended()) {
                results_.close(kNone, Status::kOk);
                continue;
            }
            read_header(arguments, slot(), header_);
            if (arguments.scope == TokenScope::kVocabulary) draw_from_vocabulary();
            else if (arguments.scope == TokenScope::kOwnShard) write_own_candidates();
            else draw_from_candidates();
        }
    }

private:
    void draw_from_vocabulary() {
        const SlotSettings& settings = header_.settings;
        const bool has_nan = open_row_and_find_nans(), reports = settings.logprobs != kNone;
        const bool is_weighed = entry_ & ScanMode::kWeights, processed = reports && arguments_->processed_logprobs;
        const Drawn drawn = draw(ranking_, sort_list(), header_, is_weighed, processed);
        if (drawn.best != kNoKey && processed) {
            const Distribution kept{
                drawn.best, drawn.floor, settings.log_weight_scale, settings.inverse_temperature,
                is_weighed && drawn.floor == kLowestKey};
            report_logprobs(ranking_, kept, drawn.chosen, settings.logprobs, results_);
        } else if (drawn.best != kNoKey && reports) {
            report_raw_logprobs(key_token(drawn.chosen));
        }
        write_and_append(drawn, has_nan);
    }

    void report_raw_logprobs(uint32_t token) {
        open_row(true);
        // The raw row may be empty although the adjusted one is not, since `sample` takes them as separate tensors.
        const Key best = ranking_.sorter.sort_first(ranking_.row, 1) ? list()[0] : kNoKey;
        const Distribution raw{best, kLowestKey, kRawLogWeightScale, make_real(1, 0), true};
        report_logprobs(ranking_, raw, ranking_.row.fetcher.raw_key_of(token), header_.settings.logprobs, results_);
    }

    // Writes out this shard's best token, and every token of it that could be drawn. Under a top-k those are its
    // first k. Otherwise it is the winner of its own race, since the winner of the whole row wins in its shard too.
    // The host sends only rows here for which that is enough: see _exchange.py.
    void write_own_candidates() {
        const SlotSettings& settings = header_.settings;
        // Min-p is measured from the best logit of all shards, so its race waits for the second round.
        const bool knows_best = arguments_->all_candidates.page_size && merge_all_shards();
        const Order best_of_all = knows_best ? key_order(list()[0]) : kMinusInfinity;
        const bool has_nan = open_row_and_find_nans();
        uint32_t count = sort_list();
        if (count && !draws_from_a_list(settings) && (knows_best || settings.min_p_depth == kNone)) {
            const Key winner = own_winner(list()[0], std::max(best_of_all, key_order(list()[0])));
            if (winner != kNoKey) list()[count++] = winner;
        }
        std::copy_n(list(), count, candidates_.keys);
        candidates_.count = count, candidates_.has_nan = has_nan;
        write(arguments_->own_candidates, row_, 0, &candidates_, sizeof(Candidates));
        wait_for_writes();
    }

    // kNoKey if the row is greedy because its best is +inf (4.1), or if min-p keeps nothing of this shard.
    Key own_winner(Key own_best, Order best_known) {
        if (best_known == kPlusInfinity) return kNoKey;
        const LogWeights log_weights(header_.settings.log_weight_scale, best_known);
        const Key floor = log_weights.min_p_floor(header_.settings.min_p_depth);
        if (own_best < floor) return kNoKey;
        return ranking_.racer.winner_from(ranking_.row, floor, own_best, log_weights, header_.progress);
    }

    void draw_from_candidates() {
        const uint32_t count = merge_all_shards();
        write_and_append(draw_from_list(list(), count, header_), shards_have_nan_);
    }

    void write_and_append(const Drawn& drawn, bool has_nan) {
        if (drawn.best == kNoKey) return results_.close(kNone, Status::kEmpty);
        results_.close(key_token(drawn.chosen), has_nan ? Status::kNan : Status::kOk);
        if (!arguments_->commit) return;
        history_.open(*arguments_, slot(), table_.shard, header_);
        history_.append(key_token(drawn.chosen));
        history_.close();
    }

    [[gnu::noinline]] void open_row(bool of_raw) {
        ranking_.row.open(*arguments_, header_.settings, source_of(*arguments_, table_.columns, row_, entry_, of_raw));
    }

    // Opens the logits that are drawn from. A NaN counts whether it is among them or in a separate raw tensor.
    bool open_row_and_find_nans() {
        bool found = false;
        if (arguments_->raw.buffer.page_size) {
            open_row(true);
            found = ranking_.row.summaries.has_nan();
        }
        open_row(false);
        return ranking_.row.summaries.has_nan() || found;
    }

    // Puts the row's first list_length keys into the list, and returns how many there are.
    [[gnu::noinline]] uint32_t sort_list() {
        const Arguments& arguments = *arguments_;
        const uint32_t wanted = list_length(header_.settings);
        if (!is_shortlisted(arguments, header_.settings)) return ranking_.sorter.sort_first(ranking_.row, wanted);
        uint32_t count = 0;
        for (uint32_t part = 0; part < arguments.parts; part++) {
            count = merge_candidates(arguments.state, slot(), shortlist_offset(arguments, part), count);
            count = std::min(count, wanted);
        }
        // If the parts found too few, their floor was too high, and the search goes on from the second attempt.
        return count == wanted ? count : ranking_.sorter.sort_first(ranking_.row, wanted, kHighestKey, 1);
    }

    // Merges all shards' candidates into the list, and returns its length.
    [[gnu::noinline]] uint32_t merge_all_shards() {
        uint32_t count = 0;
        shards_have_nan_ = false;
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            count = merge_candidates(arguments_->all_candidates, shard * arguments_->rows + row_, 0, count);
            shards_have_nan_ |= candidates_.has_nan;
            // A top-k needs no more than these. The winner of a shard's race must stay, however low it ranks.
            if (draws_from_a_list(header_.settings)) count = std::min(count, kMostCandidates);
        }
        return count;
    }

    [[gnu::noinline]] uint32_t merge_candidates(const Buffer& from, uint32_t page, uint32_t offset, uint32_t count) {
        read(from, page, offset, &candidates_, sizeof(Candidates));
        wait_for_reads();
        return candidates_.merge_into(list(), count);
    }

    uint32_t slot() const { return entry_ >> kSlotShift; }
    Key* list() { return ranking_.sorter.list(); }

    const Arguments* arguments_;
    uint32_t row_, entry_;
    bool shards_have_nan_;
    RowTable table_;
    SlotHeader header_;
    Candidates candidates_;
    ResultWriter results_;
    History history_;
    Ranking ranking_;
};

}  // namespace sampling::finish
