// The kernel after the scan, with a few cores for each row. They share the search for a small top-k: each leaves the
// best keys of its part in the slot, and the finish merges them. One of them also tells the weighing what it needs.
#pragma once

#include "candidates.hpp"
#include "sort.hpp"

namespace sampling::shortlist {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t item = worker; arguments.first_row + item / arguments.parts < arguments.rows;
             item += arguments.workers) {
            const Row row = table_[arguments.first_row + item / arguments.parts];
            const uint32_t part = item % arguments.parts;
            if (!row.has_logits) continue;
            table_.read_header(row, header_);
            if (is_shortlisted(header_.settings)) write_candidates(row, part);
            const bool needs_plan = row.entry & (ScanMode::kHashes | ScanMode::kWeights | ScanMode::kRaw);
            if (needs_plan && part + 1 == arguments.parts) write_plan(row);
            wait_for_writes();
        }
    }

private:
    void write_candidates(const Row& row, uint32_t part) {
        const Arguments& arguments = *arguments_;
        reader_.open(arguments, header_.settings, row, table_.columns, false);
        const uint32_t count =
            sorter_.sort_part(reader_, std::max<uint32_t>(header_.settings.top_k, 1), {part, arguments.parts});
        candidates_.take(sorter_.list(), count, sorter_.saw_nan());
        write(arguments.state, row.slot(), shortlist_offset(arguments, part), &candidates_, sizeof(Candidates));
    }

    // The bests are exact in a row that is weighed. In any other they only decide about the hashes, and so about time.
    void write_plan(const Row& row) {
        Summaries& summaries = reader_.summaries;
        if (row.entry & ScanMode::kRaw) {
            summaries.open(*arguments_, row.slot(), table_.columns, SummarySet::kRawBests);
            plan_.raw_best = summaries.best();
        }
        if (row.entry & (ScanMode::kHashes | ScanMode::kWeights)) {
            summaries.open(*arguments_, row.slot(), table_.columns, SummarySet::kBests);
            plan_.best = summaries.best();
            plan_.is_hashed = plan_.best != kMinusInfinity && has_many_contenders();
        }
        write(arguments_->state, row.slot(), arguments_->plan_offset, &plan_, sizeof(RowPlan));
    }

    // If only a few chunks have tokens that min-p and the bans keep, scoring those is quicker than hashing the row.
    bool has_many_contenders() {
        const SlotSettings& settings = header_.settings;
        if (plan_.best == kPlusInfinity) return !reader_.summaries.few_reach(key_order(kLowestKey));
        const Key floor = LogWeights(settings.log_weight_scale, plan_.best).min_p_floor(settings.min_p_depth);
        return !reader_.summaries.few_reach(key_order(floor));
    }

    const Arguments* arguments_;
    RowTable table_;
    SlotHeader header_;
    AlignedPlan plan_;
    Candidates candidates_;
    RowReader reader_;
    Sorter sorter_;
};

}  // namespace sampling::shortlist
