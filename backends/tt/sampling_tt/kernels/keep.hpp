// The last kernel of `kept`. It draws as a step would, finds the exact floor, and marks what reaches it (6.6).
#pragma once

#include "open_row.hpp"

namespace sampling::keep {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (number_ = worker; number_ < arguments.rows; number_ += arguments.workers) {
            const Row row = table_[number_];
            written_ = 0;
            std::fill_n(words_, kWords, 0);
            if (row.has_logits) mark_kept(row);
            while (written_ < table_.columns.chunks()) write_words();
        }
    }

private:
    static constexpr uint32_t kWords = 256;

    // Keys come in the order of their tokens, so the bitmask can be written from its start to its end.
    void mark_kept(const Row& row) {
        open_.open(*arguments_, table_, row);
        const Drawn drawn = open_.draw(true);
        if (drawn.best == kNoKey) return;
        if (open_.forced != kNone) return mark(open_.forced);
        const bool keeps_one = open_.header.settings.flags & Flag::kGreedy || key_order(drawn.best) == kPlusInfinity;
        RowReader& reader = open_.ranking.row;
        open_.read_from(false);
        for (reader.start(keeps_one ? drawn.best : drawn.floor); const uint32_t count = reader.next();) {
            for (uint32_t i = 0; i < count; i++) mark(key_token(reader.key(i)));
        }
    }

    void mark(uint32_t token) {
        while (token / kChunk >= written_ + kWords) write_words();
        words_[token / kChunk - written_] |= 1u << token % kChunk;
    }

    [[gnu::noinline]] void write_words() {
        const uint32_t count = std::min(kWords, table_.columns.chunks() - written_);
        write(arguments_->kept, number_, 4 * written_, words_, 4 * count);
        wait_for_writes();
        std::fill_n(words_, count, 0);
        written_ += count;
    }

    const Arguments* arguments_;
    uint32_t number_, written_;
    RowTable table_;
    alignas(16) uint32_t words_[kWords];
    OpenRow open_;
};

}  // namespace sampling::keep
