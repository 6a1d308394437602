// The kernel between the scan and the finish, if there are cores to spare. Several cores share the search for one
// row's top-k: each leaves the best keys of its part in the slot, and the finish merges them.
#pragma once

#include "candidates.hpp"
#include "sort.hpp"

namespace sampling::shortlist {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        table_.open(arguments);
        for (uint32_t index = worker; index < arguments.rows * arguments.parts; index += arguments.workers) {
            const uint32_t row = index / arguments.parts, part = index % arguments.parts;
            const uint32_t entry = table_.entry(row), slot = entry >> kSlotShift;
            if (entry == kNone) continue;
            read_header(arguments, slot, header_);
            if (!is_shortlisted(arguments, header_.settings)) continue;
            row_.open(arguments, header_.settings, source_of(arguments, table_.columns, row, entry, false));
            candidates_.count = sorter_.sort_part(row_, header_.settings.top_k, {part, arguments.parts});
            std::copy_n(sorter_.list(), candidates_.count, candidates_.keys);
            write(arguments.state, slot, shortlist_offset(arguments, part), &candidates_, sizeof(Candidates));
            wait_for_writes();
        }
    }

private:
    RowTable table_;
    SlotHeader header_;
    Candidates candidates_;
    RowReader row_;
    Sorter sorter_;
};

}  // namespace sampling::shortlist
