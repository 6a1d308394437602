// The kernel that changes slots between steps. A launch either stores patches from the host, or appends tokens.
#pragma once

#include "history.hpp"

namespace sampling::update {

// One page of Arguments::patches, as _patches.py packs it. A patch whose slot is kNone is only padding.
struct alignas(64) Patch {
    uint32_t words[kPatchWords];
    uint32_t slot, offset;
};

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        for (uint32_t index = worker; index < arguments.patch_count; index += arguments.workers) {
            read(arguments.patches, index, 0, &patch_, arguments.patches.page_size);
            wait_for_reads();
            if (patch_.slot == kNone) continue;
            write(arguments.state, patch_.slot, patch_.offset, patch_.words, sizeof(patch_.words));
            wait_for_writes();
        }
        if (worker < arguments.rows) table_.open(arguments);
        for (uint32_t row = worker; row < arguments.rows; row += arguments.workers) {
            if (table_.entry(row) != kNone && drew_a_token(arguments, row)) append_row(arguments, row);
        }
    }

private:
    bool drew_a_token(const Arguments& arguments, uint32_t row) {
        if (!arguments.status.page_size) return true;
        words_.open(arguments.status, 0, 0, arguments.rows);
        return words_[row] <= Status::kNan;
    }

    // With no tokens at all, this still brings the row's bans up to date.
    void append_row(const Arguments& arguments, uint32_t row) {
        const uint32_t slot = table_.entry(row) >> kSlotShift;
        read_header(arguments, slot, header_);
        history_.open(arguments, slot, table_.shard, header_);
        const Words& given = arguments.appended;
        const uint32_t first = given.page_stride ? 0 : row;
        words_.open(given.buffer, row * given.page_stride, 0, first + given.length);
        for (uint32_t i = first; i < first + given.length; i++) {
            if (words_[i] >= arguments.vocab_size) continue;
            if (arguments.undo) history_.take_back(words_[i]);
            else history_.append(words_[i]);
        }
        history_.close();
    }

    Patch patch_;
    RowTable table_;
    SlotHeader header_;
    Window<uint32_t, 64> words_;
    History history_;
};

}  // namespace sampling::update
