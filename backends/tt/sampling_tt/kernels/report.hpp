// Writes a row's results, with its logprobs (specification, sections 5, 6 and 8).
#pragma once

#include "ranking.hpp"

namespace sampling {

// The softmax over the keys from `floor` up. `best` is 0 if there are none.
struct Distribution {
    Key best, floor;
    Factor lead_scale;
    Real inverse_temperature;
    bool has_weights;  // the scan weighed the row, and all of it is kept
};

class Report {
public:
    void open(const Arguments& arguments, uint32_t row) {
        arguments_ = &arguments, row_ = row;
        logprob_ = kMinusInfinityBits, rank_ = listed_ = 0;
        run_status_ = kOk, run_length_ = 0;
    }

    // At a later position of `verify`: whether the row's run stopped before it.
    [[gnu::noinline]] bool run_has_ended() {
        const Arguments& arguments = *arguments_;
        const uint32_t last = arguments.position - 1;
        run_status_ = word_at(arguments.status, 0, row_), run_length_ = word_at(arguments.lengths, 0, row_);
        return run_length_ <= last || word_at(arguments.tokens, row_, last) != word_at(arguments.drafts, row_, last);
    }

    [[gnu::noinline]] void add_logprobs(Ranking& ranking, const Distribution& odds, Key chosen, uint32_t wanted) {
        const bool certain = key_order(odds.best) == kInfinite || !odds.best;  // 6.4
        const Real log_total = certain ? Real{} : log_total_weight(ranking, odds);
        const auto logprob_of = [&](Key key) {
            if (certain || key < kLowestKey) return key == odds.best ? 0 : kMinusInfinityBits;
            const Real gap = real_of(bits_of(key_order(key))) + -real_of(bits_of(key_order(odds.best)));
            return float32_of(gap * odds.inverse_temperature + -log_total, kInfinityBits);
        };
        logprob_ = logprob_of(chosen);
        rank_ = 1 + ranking.count_from(chosen + 1);

        const Key floor = certain ? odds.best : odds.floor;
        for (Key last = kHighestKey; listed_ < wanted;) {
            const uint32_t count = ranking.sort_first(std::min(wanted - listed_, Ranking::kMostSorted), last);
            for (uint32_t i = 0; i < count && ranking.sorted()[i] >= floor; i++) {
                list(key_token(ranking.sorted()[i]), logprob_of(ranking.sorted()[i]));
            }
            if (!count || (last = ranking.sorted()[count - 1]) < floor) break;
        }
    }

    // A token of kNone is none.
    [[gnu::noinline]] void close(uint32_t token, Status status) {
        const Arguments& arguments = *arguments_;
        while (listed_ < arguments.max_logprobs) list(kNone, kMinusInfinityBits);
        const bool in_run = arguments.positions;
        const uint32_t page = in_run ? row_ : 0, place = in_run ? arguments.position : row_;
        put(0, arguments.tokens, page, place, token == kNone && !in_run ? 0 : token);
        put(1, arguments.logprobs, page, place, logprob_);
        put(2, arguments.ranks, page, place, rank_);
        put(3, arguments.status, 0, row_, std::max<uint32_t>(status, run_status_));
        if (in_run) put(4, arguments.lengths, 0, row_, run_length_ + (token != kNone));
        wait_for_writes();
    }

private:
    static constexpr uint32_t kListPart = 64;

    uint32_t word_at(const Buffer& buffer, uint32_t page, uint32_t place) {
        earlier_.open(buffer, page, 0, place + 1);
        return earlier_[place];
    }

    void put(uint32_t field, const Buffer& buffer, uint32_t page, uint32_t place, uint32_t value) {
        words_[field][place % 4] = value;
        write(buffer, page, 4 * place, &words_[field][place % 4], 4);
    }

    static Real log_total_weight(Ranking& ranking, const Distribution& odds) {
        const Leads leads(odds.lead_scale, key_order(odds.best));
        const Weight total = odds.has_weights ? ranking.whole_weight(leads) : ranking.weight_from(odds.floor, leads);
        const int drop = 32 - __builtin_clzll(total);  // the total is at least one
        const int32_t log2 = log2_of(total >> drop) - ((kWeightBits - drop + 0u) << 26);
        return make_real(log2, -26) * make_real(kLn2Q32 >> 2, -30);
    }

    void list(uint32_t token, uint32_t logprob) {
        const uint32_t place = listed_++ % kListPart, offset = 4 * (listed_ - 1 - place);
        ids_[place] = token, logprobs_[place] = logprob;
        if (place + 1 < kListPart && listed_ < arguments_->max_logprobs) return;
        const uint32_t page = arguments_->positions ? row_ * arguments_->positions + arguments_->position : row_;
        write(arguments_->top_ids, page, offset, ids_, 4 * (place + 1));
        write(arguments_->top_logprobs, page, offset, logprobs_, 4 * (place + 1));
        wait_for_writes();
    }

    const Arguments* arguments_;
    uint32_t row_, logprob_, rank_, listed_, run_status_, run_length_;
    Window<uint32_t, 16> earlier_;
    alignas(16) uint32_t words_[5][4], ids_[kListPart], logprobs_[kListPart];
};

}  // namespace sampling
