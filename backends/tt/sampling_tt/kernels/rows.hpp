// Tells a kernel what each row of the batch is: its slot, where its logits lie, and its request's header.
#pragma once

#include "layout.hpp"

namespace sampling {

struct Row {
    uint32_t number;
    uint32_t entry;       // its slot, shifted left by kSlotShift, and its ScanMode; kNone if it is idle
    uint32_t packed_row;  // where its run stands in the tensors of `verify_packed`
    bool has_logits;      // false if it is idle, or if its run has ended

    uint32_t slot() const { return entry >> kSlotShift; }
    uint32_t index(const Indexing& by) const { return by.is_packed ? packed_row : number * by.stride + by.offset; }
};

class RowTable {
public:
    void open(const Arguments& arguments) {
        arguments_ = &arguments;
        words_.open(arguments.row_table, arguments.table_page, 0, kRowTableHeader + arguments.max_rows);
        const uint32_t first = words_[0] * arguments.shard_width;
        const uint32_t rest = first < arguments.vocab_size ? arguments.vocab_size - first : 0;
        shard = {first, std::min(rest, arguments.shard_width)};
        columns = arguments.scope == TokenScope::kVocabulary ? Span{0, arguments.vocab_size} : shard;
        run_rows_.open(arguments.run_rows, 0, 0, arguments.rows);
        has_runs_ = arguments.run_rows.page_size;
    }

    [[gnu::always_inline]] Row operator[](uint32_t number) {
        if (has_runs_) return in_run(number);
        const uint32_t entry = entry_of(number);
        return {number, entry, 0, entry != kNone};
    }

    // Calls `take` with each row from `number` on that has logits, until it refuses one. `number` is then that row's,
    // or else `end`. The rows lie within one group of 32.
    template <typename Take>
    [[gnu::always_inline]] void for_each_row(uint32_t& number, uint32_t end, Take take) {
        const uint32_t first = arguments_->first_row;
        if (!has_runs_ && end - first <= arguments_->max_rows) {
            for (const uint32_t* entry = &words_[kRowTableHeader + number - first]; number < end; number++, entry++) {
                if (*entry != kNone && !take(Row{number, *entry, 0, true})) return;
            }
        }
        for (; number < end; number++) {
            if (const Row row = (*this)[number]; row.has_logits && !take(row)) return;
        }
    }

    bool borrows_slots() const { return arguments_->header_offset != kSettingsOffset; }

    // False if no row of the launch has any of these bits of ScanMode.
    bool may_have(uint32_t modes) { return borrows_slots() || words_[1] & modes; }

    // Several headers can be requested, waited for together, and then completed.
    void request_header(const Row& row, SlotHeader& header) {
        read(arguments_->state, row.slot(), arguments_->header_offset, &header, sizeof(SlotHeader));
    }

    void complete_header(const Row& row, SlotHeader& header) {
        if (arguments_->noise_positions.buffer.page_size) apply_position(row, header);
    }

    void read_header(const Row& row, SlotHeader& header) {
        request_header(row, header);
        wait_for_reads();
        complete_header(row, header);
    }

    // The row's word of a tensor. One with two axes has a page for each row, and one with one axis a single page.
    uint32_t word_of(const Row& row, const Numbers& numbers) {
        if (numbers.has_page_per_row) return read_word(numbers.buffer, row.number, numbers.by.offset, word_);
        return read_word(numbers.buffer, 0, row.index(numbers.by), word_);
    }

    Span shard;    // the tokens whose state this chip holds
    Span columns;  // the tokens whose logits it was given

private:
    [[gnu::always_inline]] uint32_t entry_of(uint32_t number) {
        const uint32_t place = number - arguments_->first_row;
        return place < arguments_->max_rows ? words_[kRowTableHeader + place] : kNone;
    }

    [[gnu::noinline]] Row in_run(uint32_t number) {
        const uint32_t entry = entry_of(number), packed_row = run_rows_[number];
        if (entry == kNone || packed_row == kNone) return {number, kNone, 0, false};
        return {number, entry, packed_row, packed_row != kEnded};
    }

    // The prompt's length serves only for the position (4.4), and is never written back.
    [[gnu::noinline]] void apply_position(const Row& row, SlotHeader& header) {
        Progress& progress = header.progress;
        progress.prompt_length = word_of(row, arguments_->noise_positions) + 1 - progress.output_length;
    }

    const Arguments* arguments_;
    bool has_runs_;
    Window<uint32_t, 64> words_, run_rows_;
    Window<uint32_t, 16> word_;
};

}  // namespace sampling
