// The last kernel of `kept` on one chip. It draws as a step would, and marks what reaches the exact floor (6.6).
#pragma once

#include "bitmask.hpp"
#include "open_row.hpp"

namespace sampling::keep {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t number = worker; number < arguments.rows; number += arguments.workers) {
            const Row row = table_[number];
            bitmask_.open(arguments.kept, number, table_.columns);
            if (row.has_logits) mark_kept(row);
            bitmask_.close();
        }
    }

private:
    void mark_kept(const Row& row) {
        open_.open(*arguments_, table_, row);
        const Drawn drawn = open_.draw(true);
        if (drawn.best == kNoKey) return;
        if (open_.forced != kNone) return bitmask_.mark(open_.forced);
        const bool keeps_one = open_.header.settings.flags & Flag::kGreedy || key_order(drawn.best) == kPlusInfinity;
        open_.read_from(false);
        bitmask_.mark_from(open_.ranking.row, keeps_one ? drawn.best : drawn.floor);
    }

    const Arguments* arguments_;
    RowTable table_;
    BitmaskWriter bitmask_;
    OpenRow open_;
};

}  // namespace sampling::keep
