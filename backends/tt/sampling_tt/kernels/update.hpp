// The kernel that changes slots between steps. A launch stores patches from the host, appends tokens, brings the bans
// up to date, or makes a row table from the caller's `rows`.
#pragma once

#include "history.hpp"
#include "rows.hpp"

namespace sampling::update {

// One page of Arguments::patches, as _patches.py packs it. A patch whose slot is kNone is only padding.
struct alignas(64) Patch {
    uint32_t words[kPatchWords];
    uint32_t slot, offset;
};

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        slots_.open(arguments.row_table, 0, 4 * (kRowTableHeader + arguments.max_rows), arguments.max_requests);
        for (uint32_t item = worker; item < arguments.rows; item += arguments.workers) {
            if (arguments.update == Update::kStorePatches) store_patch(item);
            else if (arguments.update == Update::kStartBans) start_bans(item);
            else if (arguments.update == Update::kSelectRows) select_row(item);
            else append_row(table_[item]);
        }
    }

private:
    void store_patch(uint32_t index) {
        read(arguments_->patches, index, 0, &patch_, arguments_->patches.page_size);
        wait_for_reads();
        if (patch_.slot == kNone) return;
        write(arguments_->state, patch_.slot, patch_.offset, patch_.words, sizeof(patch_.words));
        wait_for_writes();
    }

    // The bans of a slot whose settings are not new come out as they were.
    void start_bans(uint32_t slot) {
        const uint32_t entry = slots_[slot];
        if (entry == kNone || !(entry & ScanMode::kHasBans)) return;
        open_history({0, entry, 0, true});
        history_.close();
    }

    // The host has not read `rows`. A row is idle if its slot is out of range, is empty, or came before (4.5).
    void select_row(uint32_t number) {
        const Arguments& arguments = *arguments_;
        words_.open(arguments.given_rows, 0, 0, arguments.given_row_count);
        const uint32_t slot = number < arguments.given_row_count ? words_[number] : kNone;
        uint32_t entry = slot < arguments.max_requests ? slots_[slot] : kNone;
        for (uint32_t earlier = 0; earlier < number && entry != kNone; earlier++) {
            if (words_[earlier] == slot) entry = kNone;
        }
        writer_.write(0, arguments.row_table, arguments.table_page, kRowTableHeader + number, entry);
        wait_for_writes();
    }

    void append_row(const Row& row) {
        const Arguments& arguments = *arguments_;
        if (!row.has_logits) return;
        if (arguments.status.page_size && read_word(arguments.status, 0, row.number, word_) > Status::kNan) return;
        open_history(row);
        const Numbers& given = arguments.appended;
        const uint32_t first = given.has_page_per_row ? 0 : row.number, end = first + arguments.appended_count;
        words_.open(given.buffer, given.has_page_per_row ? row.number : 0, 0, end);
        for (uint32_t i = first; i < end; i++) {
            if (words_[i] >= arguments.vocab_size) continue;
            if (arguments.update == Update::kTakeBack) history_.take_back(words_[i]);
            else history_.append(words_[i]);
        }
        history_.close();
    }

    void open_history(const Row& row) {
        table_.read_header(row, header_);
        history_.open(*arguments_, row.slot(), table_.shard, header_);
    }

    const Arguments* arguments_;
    Patch patch_;
    RowTable table_;
    SlotHeader header_;
    Window<uint32_t, 64> words_, slots_;
    Window<uint32_t, 16> word_;
    WordWriter<1> writer_;
    History history_;
};

}  // namespace sampling::update
