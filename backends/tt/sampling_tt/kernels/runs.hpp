// Moves each request's run to its next row of logits, before each position of a verification (section 8).
// The host has read neither the offsets nor the parents, so no address is made from them before it is checked.
#pragma once

#include "layout.hpp"

namespace sampling {

class Runs {
public:
    void open(const Arguments& arguments) {
        arguments_ = &arguments;
        offsets_.open(arguments.offsets, 0, 0, arguments.rows + 1);
        inputs_.open(arguments.drafts, 0, 0, arguments.packed_rows);
        parents_.open(arguments.parents, 0, 0, arguments.packed_rows);
    }

    // The request's word of Arguments::run_rows at the launch's position.
    uint32_t next_row(uint32_t request) {
        const Arguments& arguments = *arguments_;
        const bool is_packed = arguments.offsets.page_size;
        if (!arguments.position) return is_packed ? root(request) : 0;
        const uint32_t place = arguments.position - 1, row = read_word(arguments.run_rows, 0, request, word_);
        if (row == kNone) return kNone;
        if (read_word(arguments.lengths, 0, request, word_) <= place) return kEnded;
        const uint32_t token = read_word(arguments.tokens, request, place, word_);
        if (is_packed) return child(request, row, token);
        return read_word(arguments.drafts, request, place, word_) == token ? 0 : kEnded;
    }

private:
    // Where the request's rows end, or 0 if its own two offsets make no sense.
    uint32_t end_of(uint32_t request) {
        const uint32_t start = offsets_[request], end = offsets_[request + 1];
        return start < end && end <= arguments_->packed_rows ? end : 0;
    }

    // Chains may share rows, but trees may not (8.1).
    uint32_t root(uint32_t request) {
        const uint32_t start = offsets_[request];
        if (!end_of(request)) return kNone;
        for (uint32_t earlier = 0; arguments_->parents.page_size && earlier < request; earlier++) {
            if (end_of(earlier) > start) return kNone;
        }
        return start;
    }

    uint32_t child(uint32_t request, uint32_t parent, uint32_t token) {
        const uint32_t start = offsets_[request], end = offsets_[request + 1];
        if (!arguments_->parents.page_size) {
            return parent + 1 < end && inputs_[parent + 1] == token ? parent + 1 : kEnded;
        }
        for (uint32_t row = parent + 1; row < end; row++) {
            if (parents_[row] == parent - start && inputs_[row] == token) return row;
        }
        return kEnded;
    }

    const Arguments* arguments_;
    Window<uint32_t, 64> offsets_, inputs_, parents_;
    Window<uint32_t, 16> word_;
};

}  // namespace sampling
