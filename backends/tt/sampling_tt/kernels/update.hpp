// The kernel that changes slots between steps. A launch stores patches from the host, applies new settings,
// appends tokens, moves the runs of a verification on, or makes a call's own row table.
#pragma once

#include "history.hpp"
#include "row_settings.hpp"
#include "rows.hpp"
#include "runs.hpp"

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
        runs_.open(arguments);
        for (uint32_t item = arguments.first_row + worker; item < arguments.rows; item += arguments.workers) {
            if (arguments.update == Update::kStorePatches) store_patch(item);
            else if (arguments.update == Update::kApplySettings) apply_settings(item);
            else if (arguments.update == Update::kSelectRows) select_row(item);
            else if (arguments.update == Update::kMoveRuns) move_run(item);
            else if (arguments.update == Update::kBorrowSlots) borrow_slot(item);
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

    void apply_settings(uint32_t slot) {
        const uint32_t entry = slots_[slot];
        if (entry == kNone) return;
        open_history({0, entry, 0, true});
        if (!header_.settings.is_new) return;
        writer_.write(0, arguments_->state, slot, (kSettingsOffset + offsetof(SlotSettings, is_new)) / 4, false);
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
        write_entry(number, entry);
    }

    void move_run(uint32_t request) {
        writer_.write(0, arguments_->run_rows, 0, request, runs_.next_row(request));
        wait_for_writes();
    }

    void borrow_slot(uint32_t number) {
        const Arguments& arguments = *arguments_;
        const auto given = [&](const Buffer& buffer, uint32_t otherwise) {
            return buffer.page_size ? read_word(buffer, 0, number, word_) : otherwise;
        };
        const uint32_t slot = number - arguments.first_row;
        const uint32_t temperature = given(arguments.temperatures, arguments.temperature);
        uint32_t mode = ScanMode::kWeights;
        header_.progress = {};
        if (arguments.scores) {
            header_.settings = settings_at(temperature);
        } else {
            const int32_t top_k = given(arguments.top_ks, 0);
            const RowParams params{temperature, top_k, given(arguments.top_ps, kOneBits), given(arguments.min_ps, 0)};
            mode = settings_to_draw(arguments, params, header_.settings);
            const uint32_t position = given(arguments.drawn_positions, 0);
            word_.open(arguments.seeds, number, 0, 2);
            header_.progress.seed_low = word_[0], header_.progress.seed_high = word_[1];
            header_.progress.prompt_length = position + 1;  // As if the prompt ended there (4.4).
        }
        write(arguments.state, slot, arguments.header_offset, &header_, sizeof(SlotHeader));
        write_entry(slot, mode == kNone ? kNone : slot << kSlotShift | mode);
    }

    void write_entry(uint32_t place, uint32_t entry) {
        writer_.write(0, arguments_->row_table, arguments_->table_page, kRowTableHeader + place, entry);
        wait_for_writes();
    }

    void append_row(const Row& row) {
        const Arguments& arguments = *arguments_;
        if (!row.has_logits) return;
        if (arguments.status.page_size && read_word(arguments.status, 0, row.number, word_) > Status::kNan) return;
        open_history(row);
        Progress& progress = header_.progress;
        if (arguments.update == Update::kTakeBack) progress.thought_start = progress.earlier_thought_start;
        else progress.earlier_thought_start = progress.thought_start;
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
    Runs runs_;
    History history_;
};

}  // namespace sampling::update
