// Changes slots between steps: stores the blocks that the host sent, or else appends tokens.
#pragma once

#include "adjust.hpp"
#include "history.hpp"

namespace sampling::update {

// One page of Arguments::blocks. Shards that have fewer are filled up with blocks whose slot is kNone.
struct alignas(64) Block {
    uint32_t words[32];
    uint32_t slot, offset;
};

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        for (uint32_t index = worker; index < arguments.block_count; index += arguments.workers) {
            read(arguments.blocks, index, 0, &block_, arguments.blocks.page_size);
            wait_for_reads();
            if (block_.slot == kNone) continue;
            write(arguments.state, block_.slot, block_.offset, block_.words, sizeof(block_.words));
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
        return words_[row] <= kNan;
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

    Block block_;
    RowTable table_;
    Header header_;
    Window<uint32_t, 64> words_;
    History history_;
};

}  // namespace sampling::update
