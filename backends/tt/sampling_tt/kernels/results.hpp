// Writes one row's results (specification, sections 5, 6 and 8).
//
// A step's result tensors have one page, with a word for each row. Those of `verify` have a page for each row, with a
// word for each position. Its status and lengths describe the row's whole run, and are updated at each position.
#pragma once

#include <algorithm>

#include "keys.hpp"
#include "layout.hpp"

namespace sampling {

class ResultWriter {
public:
    void open(const Arguments& arguments, uint32_t row) {
        arguments_ = &arguments, row_ = row;
        logprob_ = kMinusInfinityBits, rank_ = listed_ = 0;
        run_status_ = Status::kOk, run_length_ = 0;
    }

    // Call this at each position of `verify` but the first. It reads back the run so far, which has ended if the
    // position before gave no token, or another token than its draft.
    [[gnu::noinline]] bool run_has_ended() {
        const Arguments& arguments = *arguments_;
        const uint32_t last = arguments.position - 1;
        run_status_ = read_word(arguments.status, 0, row_), run_length_ = read_word(arguments.lengths, 0, row_);
        if (run_length_ <= last) return true;
        return read_word(arguments.tokens, row_, last) != read_word(arguments.drafts, row_, last);
    }

    void set_chosen(uint32_t logprob, uint32_t rank) { logprob_ = logprob, rank_ = rank; }

    uint32_t listed() const { return listed_; }

    // Adds to the top-n list, which is written out whenever kListPart entries have gathered, and at its end.
    void add_to_list(uint32_t token, uint32_t logprob) {
        const uint32_t place = listed_++ % kListPart, offset = 4 * (listed_ - 1 - place);
        ids_[place] = token, logprobs_[place] = logprob;
        if (place + 1 < kListPart && listed_ < arguments_->max_logprobs) return;
        const uint32_t page = arguments_->positions ? row_ * arguments_->positions + arguments_->position : row_;
        write(arguments_->top_ids, page, offset, ids_, 4 * (place + 1));
        write(arguments_->top_logprobs, page, offset, logprobs_, 4 * (place + 1));
        wait_for_writes();
    }

    // Pads the top-n list, and writes the rest. For a `token` of kNone, a step gives 0 and `verify` gives -1.
    [[gnu::noinline]] void close(uint32_t token, Status status) {
        const Arguments& arguments = *arguments_;
        while (listed_ < arguments.max_logprobs) add_to_list(kNone, kMinusInfinityBits);
        const bool in_run = arguments.positions;
        const uint32_t page = in_run ? row_ : 0, place = in_run ? arguments.position : row_;
        write_word(0, arguments.tokens, page, place, token == kNone && !in_run ? 0 : token);
        write_word(1, arguments.logprobs, page, place, logprob_);
        write_word(2, arguments.ranks, page, place, rank_);
        write_word(3, arguments.status, 0, row_, std::max<uint32_t>(status, run_status_));
        if (in_run) write_word(4, arguments.lengths, 0, row_, run_length_ + (token != kNone));
        wait_for_writes();
    }

private:
    static constexpr uint32_t kListPart = 64;

    uint32_t read_word(const Buffer& buffer, uint32_t page, uint32_t place) {
        earlier_.open(buffer, page, 0, place + 1);
        return earlier_[place];
    }

    // The writes are in flight together, so each has 16 bytes of its own here, within which the word lies as it will
    // in the tensor: `write` needs both ends to be equal modulo 16.
    void write_word(uint32_t number, const Buffer& buffer, uint32_t page, uint32_t place, uint32_t value) {
        outgoing_[number][place % 4] = value;
        write(buffer, page, 4 * place, &outgoing_[number][place % 4], 4);
    }

    const Arguments* arguments_;
    uint32_t row_, logprob_, rank_, listed_, run_status_, run_length_;
    Window<uint32_t, 16> earlier_;
    alignas(16) uint32_t outgoing_[5][4], ids_[kListPart], logprobs_[kListPart];
};

}  // namespace sampling
