// The kernel that writes a shard's offer, with one core for each row.
//
// It scores against the shard's own best logit. The row's best would shift every score that matters by the same
// integer (see weights.hpp), so the staircase is exact and needs no margin.
#pragma once

#include "open_row.hpp"
#include "top_offer.hpp"

namespace sampling::offer {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = worker; number < arguments.rows; number += arguments.workers) {
            row_ = table_[number];
            if (!row_.has_logits) continue;
            open_.open(arguments, table_, row_);
            header_ = {};
            find_candidates();
            if (open_.header.settings.logprobs != kNone && !arguments.keeps) add_for_logprobs();
            send(arguments, row_, arguments.offer_body_offset, &candidates_, sizeof(candidates_));
            send(arguments, row_, 0, &header_, sizeof(header_));
        }
    }

private:
    uint32_t& count() { return header_.lengths[kCandidateList]; }

    void add(Key key) {
        if (count() < kMostCandidates) candidates_.keys[count()++] = key;
        else header_.overflows = true;
    }

    void find_candidates() {
        const SlotSettings& settings = open_.header.settings;
        const Key* list = open_.list();
        const uint32_t sorted = open_.sort_list();
        header_.has_nan = open_.has_nan;
        if (!sorted) return;
        header_.best = list[0];
        if (open_.forced != kNone || key_order(list[0]) == kPlusInfinity) return add(list[0]);
        if (is_shortlisted(settings)) {
            for (uint32_t i = 0; i < sorted; i++) add(list[i]);
            return;
        }
        // The row's best is no lower than the shard's, so min-p keeps nothing that it would drop here.
        const LogWeights log_weights(settings.log_weight_scale, key_order(list[0]));
        const Key floor = log_weights.min_p_floor(settings.min_p_depth);
        if (!draws_from_a_list(settings)) return find_staircase_by_races(floor, log_weights);
        if (sorted == settings.top_k) header_.floor = list[sorted - 1];
        Race race{log_weights, Stream(open_.header.progress)};
        for (uint32_t i = 0; i < sorted && list[i] >= floor; i++) {
            if (race.takes_lead(list[i])) add(list[i]);
        }
    }

    // The highest step wins the whole race, and each other step the race among the tokens before the step above it.
    // Without any filter, only the highest step and the shard's best are needed.
    void find_staircase_by_races(Key floor, const LogWeights& log_weights) {
        const SlotSettings& settings = open_.header.settings;
        const bool has_filter = settings.top_k || settings.top_p_cut.mantissa || settings.min_p_depth != kNone;
        Ranking& ranking = open_.ranking;
        for (Key step = kNoKey; step != header_.best && !header_.overflows; floor = step + 1) {
            if (count() && !has_filter) step = header_.best;
            else step = ranking.racer.winner_from(ranking.row, floor, header_.best, log_weights, open_.header.progress);
            add(step);
        }
        std::reverse(candidates_.keys, candidates_.keys + count());
    }

    void add_for_logprobs() {
        Ranking& ranking = open_.ranking;
        const bool of_raw = !arguments_->processed_logprobs;
        open_.read_from(of_raw);
        if (of_raw) {
            if (ranking.sorter.sort_first(ranking.row, 1)) header_.raw_best = open_.list()[0];
            for (uint32_t i = 0; i < count(); i++) {
                const Key raw = ranking.row.fetcher.key_of(key_token(candidates_.keys[i]));
                candidates_.raw[i] = std::max(key_order(raw), kMinusInfinity);
            }
        }
        header_.lengths[kTopList] =
            offer_top_list(*arguments_, row_, ranking.row, ranking.sorter, open_.header.settings.logprobs);
    }

    const Arguments* arguments_;
    Row row_;
    RowTable table_;
    OfferHeader header_;
    OfferedCandidates candidates_;
    OpenRow open_;
};

}  // namespace sampling::offer
