// Writes one row's bitmask of some consecutive tokens, from its start to its end (6.6).
#pragma once

#include "reader.hpp"

namespace sampling {

class BitmaskWriter {
public:
    void open(const Buffer& buffer, uint32_t page, Span tokens) {
        buffer_ = &buffer, page_ = page, tokens_ = tokens, written_ = 0;
        std::fill_n(words_, kWords, 0);
    }

    // No later word may have been given before.
    void add_word(uint32_t place, uint32_t bits) {
        while (place >= written_ + kWords) write_words();
        words_[place - written_] |= bits;
    }

    void mark(uint32_t token) { add_word((token - tokens_.first) / kChunk, 1u << token % kChunk); }

    // The reader gives keys in the order of their tokens.
    void mark_from(RowReader& reader, Key floor) {
        for (reader.start(floor); const uint32_t count = reader.next();) {
            for (uint32_t i = 0; i < count; i++) mark(key_token(reader.key(i)));
        }
    }

    void close() {
        while (written_ < tokens_.chunks()) write_words();
    }

private:
    static constexpr uint32_t kWords = 256;

    [[gnu::noinline]] void write_words() {
        const uint32_t count = std::min(kWords, tokens_.chunks() - written_);
        write(*buffer_, page_, 4 * written_, words_, 4 * count);
        wait_for_writes();
        std::fill_n(words_, count, 0);
        written_ += count;
    }

    const Buffer* buffer_;
    Span tokens_;
    uint32_t page_, written_;
    alignas(16) uint32_t words_[kWords];
};

}  // namespace sampling
