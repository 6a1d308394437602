// Tells a kernel what each row of the batch is: its slot, where its logits lie, and its request's header.
#pragma once

#include "layout.hpp"
#include "score_settings.hpp"

namespace sampling {

struct Row {
    uint32_t number;
    uint32_t entry;  // its slot, shifted left by kSlotShift, and its ScanMode; kNone if it is idle
    uint32_t start;  // where it starts in the tensors of `verify_packed`
    bool has_logits;  // false if it is idle, or if its packed logits end before this launch's position

    uint32_t slot() const { return entry >> kSlotShift; }
    uint32_t index(const Indexing& by) const { return (by.is_packed ? start : number) * by.stride + by.offset; }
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
        offsets_.open(arguments.offsets, 0, 0, arguments.rows + 1);
        is_plain_ = !arguments.scores && !arguments.offsets.page_size;
    }

    [[gnu::always_inline]] Row operator[](uint32_t number) {
        if (!is_plain_) return packed_or_scored(number);
        const uint32_t entry = entry_of(number);
        return {number, entry, 0, entry != kNone};
    }

    // Calls `take` with each row from `number` on that has logits, until it refuses one. `number` is then that row's,
    // or else `end`. The rows lie within one group of 32.
    template <typename Take>
    [[gnu::always_inline]] void for_each_row(uint32_t& number, uint32_t end, Take take) {
        if (is_plain_ && end <= arguments_->max_rows) {
            for (const uint32_t* entry = &words_[kRowTableHeader + number]; number < end; number++, entry++) {
                if (*entry != kNone && !take(Row{number, *entry, 0, true})) return;
            }
        }
        for (; number < end; number++) {
            if (const Row row = (*this)[number]; row.has_logits && !take(row)) return;
        }
    }

    // False if no row of the launch has any of these bits of ScanMode.
    bool may_have(uint32_t modes) { return arguments_->scores || words_[1] & modes; }

    // Several headers can be requested, waited for together, and then completed.
    void request_header(const Row& row, SlotHeader& header) {
        if (!arguments_->scores) read(arguments_->state, row.slot(), kSettingsOffset, &header, sizeof(SlotHeader));
    }

    void complete_header(const Row& row, SlotHeader& header) {
        if (arguments_->scores || arguments_->noise_positions.buffer.page_size) apply_call(row, header);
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
        return number < arguments_->max_rows ? words_[kRowTableHeader + number] : kNone;
    }

    // A scored row has no request, and borrows a slot's room for its summaries, which no request needs between steps.
    // The host has not read the offsets, so a request whose own two make no sense is idle.
    [[gnu::noinline]] Row packed_or_scored(uint32_t number) {
        const Arguments& arguments = *arguments_;
        if (arguments.scores) {
            return {number, (number - arguments.first_row) << kSlotShift | ScanMode::kWeights, 0, true};
        }
        const uint32_t entry = entry_of(number), start = offsets_[number], end = offsets_[number + 1];
        if (entry == kNone || start >= end || end > arguments.packed_rows) return {number, kNone, 0, false};
        return {number, entry, start, arguments.position < end - start};
    }

    [[gnu::noinline]] void apply_call(const Row& row, SlotHeader& header) {
        const Arguments& arguments = *arguments_;
        if (arguments.scores) {
            const bool has_own = arguments.temperatures.buffer.page_size;
            header.settings = score_settings(has_own ? word_of(row, arguments.temperatures) : arguments.temperature);
        } else {
            // The prompt's length serves only for the position (4.4), and is never written back.
            Progress& progress = header.progress;
            progress.prompt_length = word_of(row, arguments.noise_positions) + 1 - progress.output_length;
        }
    }

    const Arguments* arguments_;
    bool is_plain_;
    Window<uint32_t, 64> words_, offsets_;
    Window<uint32_t, 16> word_;
};

}  // namespace sampling
