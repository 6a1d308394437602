// Writes one row's results (specification, sections 5, 6 and 8).
//
// A step's result tensors have one page, with a word for each row. Those of `verify` have a page for each row, with a
// word for each position. Its status and lengths describe the row's whole run, and are updated at each position.
#pragma once

#include "keys.hpp"
#include "rows.hpp"

namespace sampling {

// One page of the top-n tensors. It is written out whenever kPart entries have gathered, and at its end.
class TopList {
public:
    void open(const Arguments& arguments, uint32_t page) { arguments_ = &arguments, page_ = page, length_ = 0; }

    uint32_t length() const { return length_; }

    void add(uint32_t token, uint32_t logprob) {
        ids_[length_ % kPart] = token, logprobs_[length_ % kPart] = logprob;
        if (++length_ % kPart == 0 || length_ == arguments_->max_logprobs) write_part();
    }

    // Fills the rest of the page with -1 and -inf.
    void close() {
        for (const uint32_t room = arguments_->max_logprobs; length_ < room; write_part()) {
            const uint32_t first = length_ % kPart, end = std::min(kPart, first + room - length_);
            for (uint32_t i = first; i < end; i++) ids_[i] = kNone, logprobs_[i] = kMinusInfinityBits;
            length_ += end - first;
        }
    }

private:
    static constexpr uint32_t kPart = 64;

    [[gnu::noinline]] void write_part() {
        const uint32_t first = (length_ - 1) / kPart * kPart;
        write(arguments_->top_ids, page_, 4 * first, ids_, 4 * (length_ - first));
        write(arguments_->top_logprobs, page_, 4 * first, logprobs_, 4 * (length_ - first));
        wait_for_writes();
    }

    const Arguments* arguments_;
    uint32_t page_, length_;
    alignas(16) uint32_t ids_[kPart], logprobs_[kPart];
};

class ResultWriter {
public:
    void open(const Arguments& arguments, const Row& row) {
        arguments_ = &arguments, row_ = &row;
        logprob_ = kMinusInfinityBits, rank_ = 0, run_status_ = Status::kOk, run_length_ = 0;
        top.open(arguments, arguments.positions ? row.number * arguments.positions + arguments.position : row.number);
        if (arguments.position) {
            run_status_ = read_word(arguments.status, 0, row.number, earlier_);
            run_length_ = read_word(arguments.lengths, 0, row.number, earlier_);
        }
    }

    void set_chosen(uint32_t logprob, uint32_t rank) { logprob_ = logprob, rank_ = rank; }

    // For a `token` of kNone, a step gives 0 and `verify` gives -1.
    [[gnu::noinline]] void close(uint32_t token, Status status) {
        const Arguments& arguments = *arguments_;
        const bool in_run = arguments.positions, emits = token != kNone;
        const uint32_t number = row_->number, page = in_run ? number : 0, place = in_run ? arguments.position : number;
        writer_.write(0, arguments.tokens, page, place, emits || in_run ? token : 0);
        writer_.write(1, arguments.logprobs, page, place, logprob_);
        writer_.write(2, arguments.ranks, page, place, rank_);
        writer_.write(3, arguments.status, 0, number, std::max<uint32_t>(status, run_status_));
        if (in_run) writer_.write(4, arguments.lengths, 0, number, run_length_ + emits);
        if (arguments.reached.page_size) {
            writer_.write(5, arguments.reached, page, place, emits ? row_->packed_row : kNone);
        }
        top.close();
        wait_for_writes();
    }

    // A run that has ended keeps its status.
    void close_without_logits(Status without_slot) { close(kNone, row_->entry == kNone ? without_slot : Status::kOk); }

private:
    const Arguments* arguments_;
    const Row* row_;
    uint32_t logprob_, rank_, run_status_, run_length_;
    Window<uint32_t, 16> earlier_;
    WordWriter<6> writer_;

public:
    TopList top;
};

}  // namespace sampling
