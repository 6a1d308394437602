// Between the scan and the finish, if there are cores to spare: several share the search for one row's top-k.
#pragma once

#include "candidates.hpp"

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
            ranking_.open(arguments, header_.settings, source_of(arguments, table_.columns, row, entry, false));
            candidates_.count = ranking_.sort_part(header_.settings.top_k, {part, arguments.parts});
            std::copy_n(ranking_.sorted(), candidates_.count, candidates_.keys);
            const uint32_t offset = arguments.shortlists_offset + part * sizeof(Candidates);
            write(arguments.state, slot, offset, &candidates_, sizeof(Candidates));
            wait_for_writes();
        }
    }

private:
    RowTable table_;
    Header header_;
    Candidates candidates_;
    Ranking ranking_;
};

}  // namespace sampling::shortlist
