// A step's last kernel, one core for each row: draws the token, reports on it, and appends it.
// Each row branches on its own settings, so one recorded launch serves every mix of parameters.
#pragma once

#include "candidates.hpp"
#include "history.hpp"
#include "report.hpp"

namespace sampling::finish {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (row_ = worker; row_ < arguments.rows; row_ += arguments.workers) {
            entry_ = table_.entry(row_);
            report_.open(arguments, row_);
            if (entry_ == kNone) {
                if (arguments.stage != kSummarise) report_.close(kNone, kIdle);
                continue;
            }
            if (arguments.position && report_.run_has_ended()) {
                report_.close(kNone, kOk);
                continue;
            }
            read_header(arguments, slot(), header_);
            if (arguments.stage == kWhole) finish_whole();
            else if (arguments.stage == kSummarise) summarise_shard();
            else merge_shards();
        }
    }

private:
    uint32_t slot() const { return entry_ >> kSlotShift; }

    [[gnu::noinline]] void open_ranking(bool of_raw) {
        ranking_.open(*arguments_, header_.settings, source_of(*arguments_, table_.columns, row_, entry_, of_raw));
    }

    // Sorts the row's first list_length tokens into the ranking's list, and returns how many there are.
    [[gnu::noinline]] uint32_t sort_list() {
        const Arguments& arguments = *arguments_;
        const uint32_t wanted = list_length(header_.settings);
        if (!is_shortlisted(arguments, header_.settings)) return ranking_.sort_first(wanted);
        uint32_t count = 0;
        for (uint32_t part = 0; part < arguments.parts; part++) {
            const uint32_t offset = arguments.shortlists_offset + part * sizeof(Candidates);
            count = std::min(wanted, merge_candidates(arguments.state, slot(), offset, count));
        }
        return count == wanted ? count : ranking_.sort_first(wanted, kHighestKey, 1);
    }

    [[gnu::noinline]] uint32_t merge_candidates(const Buffer& from, uint32_t page, uint32_t offset, uint32_t count) {
        read(from, page, offset, &candidates_, sizeof(Candidates));
        wait_for_reads();
        return candidates_.merge_into(ranking_.sorted(), count);
    }

    // Leaves the ranking of the adjusted logits open.
    bool find_nans() {
        bool found = false;
        if (arguments_->raw.buffer.page_size) {
            open_ranking(true);
            found = ranking_.has_nan();
        }
        open_ranking(false);
        return ranking_.has_nan() || found;
    }

    void finish_whole() {
        const Settings& settings = header_.settings;
        const bool has_nan = find_nans(), reports = settings.logprobs != kNone;
        const bool has_weights = entry_ & kScanWeights, processed = reports && arguments_->processed_logprobs;
        const Drawn drawn = draw(ranking_, sort_list(), header_, has_weights, processed);
        if (drawn.best && processed) {
            const Distribution odds{
                drawn.best, drawn.floor, settings.lead_scale, settings.inverse_temperature,
                has_weights && drawn.floor == kLowestKey};
            report_.add_logprobs(ranking_, odds, drawn.chosen, settings.logprobs);
        } else if (drawn.best && reports) {
            open_ranking(true);
            // `sample` may be given raw logits that have nothing to do with the adjusted ones.
            const Key best = ranking_.sort_first(1) ? ranking_.sorted()[0] : 0;
            const Distribution odds{best, kLowestKey, {kLog2EQ31, -31}, make_real(1, 0), true};
            report_.add_logprobs(ranking_, odds, ranking_.key_of(key_token(drawn.chosen)), settings.logprobs);
        }
        conclude(drawn, has_nan);
    }

    // Tells the other shards this one's best token, and then all that may be drawn.
    // For rows without logprobs that are greedy, have a top-k of up to kMost, or have no top-k and no top-p.
    void summarise_shard() {
        const Settings& settings = header_.settings;
        // Min-p needs the best logit of all shards, which a first round of candidates brings.
        const bool knows_best = arguments_->all_candidates.page_size && gather_candidates();
        const Order best_of_all = knows_best ? key_order(ranking_.sorted()[0]) : kNothing;
        const bool has_nan = find_nans();
        uint32_t count = sort_list();
        const Key best = ranking_.sorted()[0];
        if (count && !draws_from_a_list(settings) && (knows_best || settings.min_p == kNone)) {
            const Order reference = std::max(best_of_all, key_order(best));
            if (reference != kInfinite) {
                const Leads leads(settings.lead_scale, reference);
                const Key floor = leads.min_p_floor(settings.min_p);
                if (best >= floor) ranking_.sorted()[count++] = winner_from(ranking_, floor, best, leads, header_.progress);
            }
        }
        std::copy_n(ranking_.sorted(), count, candidates_.keys);
        candidates_.count = count, candidates_.has_nan = has_nan;
        write(arguments_->own_candidates, row_, 0, &candidates_, sizeof(Candidates));
        wait_for_writes();
    }

    void merge_shards() {
        const uint32_t count = gather_candidates();
        conclude(draw_among(ranking_.sorted(), count, header_), shards_have_nan_);
    }

    // Sorts the first of all shards' candidates into the ranking's list, and returns how many.
    [[gnu::noinline]] uint32_t gather_candidates() {
        uint32_t count = 0;
        shards_have_nan_ = false;
        for (uint32_t shard = 0; shard < arguments_->shards; shard++) {
            count = merge_candidates(arguments_->all_candidates, shard * arguments_->rows + row_, 0, count);
            shards_have_nan_ |= candidates_.has_nan;
            if (draws_from_a_list(header_.settings)) count = std::min(count, Candidates::kMost);
        }
        return count;
    }

    void conclude(const Drawn& drawn, bool has_nan) {
        if (!drawn.best) return report_.close(kNone, kEmpty);
        report_.close(key_token(drawn.chosen), has_nan ? kNan : kOk);
        if (!arguments_->commit) return;
        history_.open(*arguments_, slot(), table_.shard, header_);
        history_.append(key_token(drawn.chosen));
        history_.close();
    }

    const Arguments* arguments_;
    uint32_t row_, entry_;
    bool shards_have_nan_;
    RowTable table_;
    Header header_;
    Candidates candidates_;
    Report report_;
    History history_;
    Ranking ranking_;
};

}  // namespace sampling::finish
