// What a shard finds out about a row from the messages of all shards. It reads no logit.
//
// All shards read the same messages, so they come to the same findings, but for their own floors. The rules are those
// of draw.hpp, with each sum over the row replaced by the sum of the shards' parts.
#pragma once

#include "candidates.hpp"
#include "cut.hpp"
#include "draw.hpp"
#include "offers.hpp"

namespace sampling {

// These lie in a tensor of their own from one launch to the next.
struct alignas(64) Findings {
    Status status;
    bool is_filtered;  // The row is long and has a finite best, so top-k and top-p are still to be applied.
    uint32_t finalist_count, chosen, rank;
    Key best, raw_best;
    Key floor;      // of all filters in a row that is not filtered, and else of at least min-p
    Key own_floor;  // of the tokens that this shard's next sums or histogram cover
    Weight limit;   // top-p's
    Totals totals;
    Cut cut;
    Key finalists[kMostCandidates];  // in the order of the ranking, so that their scores rise
    Order raw_orders[kMostCandidates];

    bool has_token() const { return status <= Status::kNan; }
    Key raw_key(uint32_t finalist) const { return make_key(raw_orders[finalist], key_token(finalists[finalist])); }
};
static_assert(sizeof(Findings) == kFindingsBytes);

class RowFindings : public Findings {
public:
    // Brings the row's findings up to date with the launch's received message.
    [[gnu::noinline]] void open(const Arguments& arguments, RowTable& table, const Row& row) {
        arguments_ = &arguments, row_ = &row;
        table.read_header(row, header);
        offers.open(arguments, row);
        const bool reports = header.settings.logprobs != kNone && !arguments.keeps;
        reports_raw = reports && !arguments.processed_logprobs, reports_processed = reports && !reports_raw;
        is_forced = header.forced(arguments) != kNone;
        if (arguments.received_kind == Message::kOffer) return take_offers();
        read(arguments.findings, row.number, 0, static_cast<Findings*>(this), sizeof(Findings));
        wait_for_reads();
        if (!has_token() || arguments.received_kind == Message::kNothing) return;
        if (arguments.received_kind == Message::kSums) take_sums();
        else if (cut.takes(arguments.received_kind)) take_histograms(table.shard.first / arguments.shard_width);
    }

    void store() {
        write(arguments_->findings, row_->number, 0, static_cast<Findings*>(this), sizeof(Findings));
        wait_for_writes();
    }

    // Whether one token has all the probability, whatever the parameters are.
    bool is_certain() const { return is_forced || key_order(best) == kPlusInfinity; }
    bool applies_top_k() const { return is_filtered && header.settings.top_k; }
    bool applies_top_p() const { return is_filtered && header.settings.top_p_cut.mantissa; }
    LogWeights log_weights() const { return {header.settings.log_weight_scale, key_order(best)}; }

private:
    // The host's `Exchanges` has the same conditions, so the histograms that a row waits for do come.
    bool needs_kept_set() const { return arguments_->keeps || reports_processed; }

    [[gnu::noinline]] void take_offers() {
        const OfferHeader& all = offers.combine_headers();
        best = floor = own_floor = finalists[0] = all.best, raw_best = all.raw_best;
        status = all.overflows ? Status::kOverflow : !best ? Status::kEmpty : all.has_nan ? Status::kNan : Status::kOk;
        finalist_count = 1, chosen = 0, limit = ~Weight{0};
        cut.open(Message::kNothing, 0);
        is_filtered = has_token() && !is_certain() && !is_shortlisted(header.settings);
        if (is_filtered) find_finalists(std::max(all.floor, kLowestKey));
        else if (has_token() && !is_certain()) draw_from_candidates();
        for (uint32_t i = 0; reports_raw && has_token() && i < finalist_count; i++) {
            raw_orders[i] = offers.raw_order_of(finalists[i]);
        }
    }

    // A short row's whole top-k is among the candidates.
    void draw_from_candidates() {
        uint32_t count = 0;
        offers.start(kCandidateList);
        for (const uint32_t wanted = list_length(header.settings); count < wanted; count++) {
            if (!(finalists[count] = offers.next())) break;
        }
        const Drawn drawn = draw_from_list(finalists, count, header, weights_);
        finalists[0] = drawn.chosen, floor = own_floor = drawn.floor;
    }

    void find_finalists(Key top_k_floor) {
        const SlotSettings& settings = header.settings;
        const LogWeights scale = log_weights();
        floor = std::max(top_k_floor, scale.min_p_floor(settings.min_p_depth));
        own_floor = applies_top_p() && settings.flags & Flag::kMinPAfterTopP ? top_k_floor : floor;
        if (applies_top_k() && (applies_top_p() || needs_kept_set())) cut.open(Message::kTopKHistogram, settings.top_k);
        Race race{scale, Stream(header.progress)};
        finalist_count = 0;
        offers.start(kCandidateList);
        for (Key key; (key = offers.next()) >= floor;) {
            if (!race.takes_lead(key)) continue;
            if (!applies_top_k() && !applies_top_p()) finalist_count = 0;
            if (finalist_count < kMostCandidates) finalists[finalist_count++] = key;
            else status = Status::kOverflow;
        }
    }

    [[gnu::noinline]] void take_sums() {
        const SlotSettings& settings = header.settings;
        Sums::Before* const before = all_sums_.before;
        totals = {};
        std::fill_n(before, finalist_count, Sums::Before{});
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            receive(*arguments_, arguments_->received, *row_, shard, &sums, Sums::bytes_for(finalist_count));
            totals.total += sums.totals.total, totals.raw_total += sums.totals.raw_total;
            for (uint32_t i = 0; i < finalist_count; i++) {
                const Sums::Before& theirs = sums.before[i];
                before[i].weight += theirs.weight, before[i].count += theirs.count;
                before[i].raw_count += theirs.raw_count;
            }
        }
        if (applies_top_p()) limit = top_p_limit(totals.total, settings.top_p_cut);
        while (chosen + 1 < finalist_count && keeps(before[chosen + 1].count, before[chosen + 1].weight)) chosen++;
        rank = 1 + (reports_raw ? before[chosen].raw_count : before[chosen].count);
        if (!applies_top_p() || !needs_kept_set()) return;
        // The cut lies above the first finalist that was dropped, which spares the histograms the rest of the row.
        own_floor = std::max({own_floor, floor, chosen + 1 < finalist_count ? finalists[chosen + 1] : kNoKey});
        cut.open(Message::kTopPHistogram, limit);
    }

    void take_histograms(uint32_t own_shard) {
        histogram.take_all(*arguments_, *row_, own_shard, cut, log_weights());
        if (cut.kind != Message::kTopPHistogram || cut.round < kCutRounds) return;
        // Where nothing at all is dropped, one chip takes the vector unit's total, which is rounded in its own way.
        const bool keeps_all_weighed = !cut.is_found && row_->entry & ScanMode::kWeights && floor == kLowestKey;
        if (!keeps_all_weighed) totals.total = cut.kept;
    }

    const Arguments* arguments_;
    const Row* row_;
    Weight weights_[kMostCandidates];
    Sums all_sums_;

public:
    // Whether top-k and top-p keep a token that has so many tokens, and so much weight, before it.
    bool keeps(uint32_t count, Weight weight) const {
        return (!applies_top_k() || count < header.settings.top_k) && weight < limit;
    }

    bool reports_raw, reports_processed, is_forced;
    SlotHeader header;
    Offers offers;
    // Room for a message, whether it is taken or sent.
    Sums sums;
    Histogram histogram;
};

}  // namespace sampling
