// One row, or a shard of it, as the kernel after the weighing sees it. It opens the logits and the summaries when they
// are first needed, sorts the first keys, and draws.
#pragma once

#include "candidates.hpp"
#include "draw.hpp"

namespace sampling {

class OpenRow {
public:
    void open(const Arguments& arguments, RowTable& table, const Row& row) {
        arguments_ = &arguments, columns_ = table.columns, row_ = row, is_reading_ = false;
        table.read_header(row, header);
        forced = header.forced(arguments);
    }

    // Points the ranking at the logits that are drawn from, or at the raw ones.
    [[gnu::noinline]] void read_from(bool of_raw) {
        if (is_reading_ && of_raw == reads_raw_) return;
        ranking.row.open(*arguments_, header.settings, row_, columns_, of_raw);
        is_reading_ = true, reads_raw_ = of_raw;
    }

    // Puts the row's first list_length keys into the list, and returns how many there are. It also sets `has_nan`. A
    // NaN counts whether it is among the logits that are drawn from or in a separate raw tensor.
    [[gnu::noinline]] uint32_t sort_list() {
        const Arguments& arguments = *arguments_;
        const uint32_t wanted = list_length(header.settings);
        has_nan = false;
        if (arguments.raw.buffer.page_size) read_from(true), has_nan = ranking.row.summaries.has_nan();
        if (forced != kNone) {
            read_from(false), has_nan |= ranking.row.summaries.has_nan();
            list()[0] = make_key(kZero, forced);
            return columns_.holds(forced);
        }
        if (!is_shortlisted(header.settings)) {
            read_from(false);
            if (row_.entry & ScanMode::kHashes) ranking.racer.open(arguments, row_.slot(), columns_);
            const uint32_t count = ranking.sorter.sort_first(ranking.row, wanted);
            has_nan |= ranking.sorter.saw_nan();
            return count;
        }
        read(
            arguments.state, row_.slot(), shortlist_offset(arguments, 0), candidates,
            arguments.parts * sizeof(Candidates));
        wait_for_reads();
        has_nan |= candidates[0].has_nan;
        const uint32_t count = merge_first(candidates, arguments.parts, list(), wanted);
        if (count == wanted) return count;
        // The parts found too few, so their floor was too high, and the search goes on from the second attempt.
        read_from(false);
        return ranking.sorter.sort_first(ranking.row, wanted, kHighestKey, 1);
    }

    Drawn draw(bool needs_floor) {
        const uint32_t count = sort_list();
        if (!count || lists_all_kept() || key_order(list()[0]) == kPlusInfinity) {
            return draw_from_list(list(), count, header, ranking.listed_weights);
        }
        return draw_from_row(ranking, list()[0], header, row_.entry & ScanMode::kWeights, needs_floor);
    }

    Key* list() { return ranking.sorter.list(); }

private:
    // Whether the list has every token that could be drawn.
    bool lists_all_kept() const { return draws_from_a_list(header.settings) || forced != kNone; }

    const Arguments* arguments_;
    Span columns_;
    Row row_;
    bool is_reading_, reads_raw_;

public:
    bool has_nan;
    // If this is not kNone, it is the row's only token (2.10). The summaries and the ranking know nothing of that.
    uint32_t forced;
    SlotHeader header;
    Candidates candidates[kMostParts];
    Ranking ranking;
};

}  // namespace sampling
