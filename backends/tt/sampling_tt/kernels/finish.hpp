// A step's last kernel, with one core for each row: it draws the token, reports on it, and appends it.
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
        const bool writes_results = arguments.scope != TokenScope::kOwnShard;
        for (uint32_t number = arguments.first_row + worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            results_.open(arguments, row_);
            if (row_.has_logits) {
                open_.open(arguments, table_, row_);
                if (arguments.scope == TokenScope::kVocabulary) draw_from_vocabulary();
                else if (writes_results) draw_from_candidates();
                else write_own_candidates();
            } else if (writes_results) {
                // A run that has ended keeps its status.
                const Status without_slot = table_.borrows_slots() ? Status::kInvalid : Status::kIdle;
                results_.close(kNone, row_.entry == kNone ? without_slot : Status::kOk);
            }
        }
    }

private:
    void draw_from_vocabulary() {
        const SlotSettings& settings = open_.header.settings;
        const bool reports = settings.logprobs != kNone, processed = reports && arguments_->processed_logprobs;
        const Drawn drawn = open_.draw(processed);
        if (processed && open_.forced != kNone) {
            results_.set_chosen(0, 1);
            if (settings.logprobs) results_.top.add(open_.forced, 0);
        } else if (drawn.best != kNoKey && processed) {
            const bool is_weighed = row_.entry & ScanMode::kWeights && drawn.floor == kLowestKey;
            open_.read_from(false);
            report(
                {drawn.best, drawn.floor, settings.log_weight_scale, settings.inverse_temperature, is_weighed},
                drawn.chosen);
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
        report({best, kLowestKey, kRawLogWeightScale, make_real(1, 0), true}, chosen);
    }

    [[gnu::noinline]] void report(const Distribution& distribution, Key chosen) {
        const Logprobs logprobs(open_.ranking, distribution);
        results_.set_chosen(logprobs.of(chosen), rank_of(open_.ranking.row, chosen));
        logprobs.list_first(open_.ranking, open_.header.settings.logprobs, results_.top);
    }

    // Writes out this shard's best token, and every token of it that could be drawn. Under a top-k those are its
    // first k. Otherwise it is the winner of its own race, since the winner of the whole row wins in its shard too.
    // The host sends only rows here for which that is enough: see _exchange.py.
    void write_own_candidates() {
        const SlotSettings& settings = open_.header.settings;
        Key* const list = open_.list();
        // Min-p is measured from the best logit of all shards, so its race waits for the second round.
        const bool knows_best = arguments_->all_candidates.page_size && merge_all_shards();
        const Order best_of_all = knows_best ? key_order(list[0]) : kMinusInfinity;
        uint32_t count = open_.sort_list();
        if (count && !open_.lists_all_kept() && (knows_best || settings.min_p_depth == kNone)) {
            const Key winner = own_winner(list[0], std::max(best_of_all, key_order(list[0])));
            if (winner != kNoKey) list[count++] = winner;
        }
        Candidates& own = open_.candidates[0];
        own.take(list, count, open_.has_nan);
        write(arguments_->own_candidates, row_.number, 0, &own, sizeof(Candidates));
        wait_for_writes();
    }

    // kNoKey if the row is greedy because its best is +inf (4.1), or if min-p keeps nothing of this shard.
    Key own_winner(Key own_best, Order best_known) {
        const SlotHeader& header = open_.header;
        if (best_known == kPlusInfinity) return kNoKey;
        const LogWeights log_weights(header.settings.log_weight_scale, best_known);
        const Key floor = log_weights.min_p_floor(header.settings.min_p_depth);
        if (own_best < floor) return kNoKey;
        return open_.ranking.racer.winner_from(open_.ranking.row, floor, own_best, log_weights, header.progress);
    }

    void draw_from_candidates() {
        const uint32_t count = merge_all_shards();
        write_and_append(draw_from_list(open_.ranking, count, open_.header));
    }

    // Merges all shards' candidates into the list, and returns its length.
    [[gnu::noinline]] uint32_t merge_all_shards() {
        Candidates& theirs = open_.candidates[0];
        uint32_t count = 0;
        open_.has_nan = false;
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            read(arguments_->all_candidates, shard * arguments_->rows + row_.number, 0, &theirs, sizeof(Candidates));
            wait_for_reads();
            count = theirs.merge_into(open_.list(), count);
            open_.has_nan |= theirs.has_nan;
            // A top-k needs no more than these. The winner of a shard's race must stay, however low it ranks.
            if (draws_from_a_list(open_.header.settings)) count = std::min(count, kMostCandidates);
        }
        return count;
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
