// The last tokens of a slot's prompt and output, in order, and the phrases that they are held against.
// A placeholder is kNone. The ring has room for what an undo takes back, so that needs no repair.
#pragma once

#include "layout.hpp"

namespace sampling {

// Room for `Count` tokens of the ring. A read starts at a multiple of 16 words, so up to 15 come before them.
template <uint32_t Count>
struct alignas(64) Stretch {
    uint32_t words[16 + Count];
};

// A slot's page of the state, as the code that follows its history sees it.
struct OpenSlot {
    const Arguments* arguments;
    uint32_t number;
    Span shard;
    SlotHeader* header;

    // Reads the `count` tokens that end where the history had the length `end`, and gives the address behind them. It
    // waits for earlier reads too.
    [[gnu::noinline]] const uint32_t* read_ring(uint32_t end, uint32_t count, uint32_t* room) const {
        for (uint32_t next = (end - count) & ~15u; next != end;) {
            const uint32_t place = next % arguments->ring_length;
            const uint32_t taken = std::min(end - next, arguments->ring_length - place);
            read_long(arguments->state, number, arguments->ring_offset + 4 * place, room, 4 * taken);
            next += taken, room += taken;
        }
        wait_for_reads();
        return room;
    }

    template <uint32_t Count>
    const uint32_t* read_newest(uint32_t count, Stretch<Count>& room) const {
        return read_ring(header->progress.length, count, room.words);
    }
};

// A bad word or a marker in this core's memory: its length, and then its tokens.
struct Phrase {
    const uint32_t* words;

    uint32_t length() const { return words[0]; }
    uint32_t operator[](uint32_t place) const { return words[1 + place]; }
    uint32_t last() const { return words[length()]; }
    Phrase next() const { return {words + 1 + length()}; }

    // Whether the `known` tokens before `end` end with the first `count` of this phrase.
    bool stands_before(const uint32_t* end, uint32_t known, uint32_t count) const {
        if (count > known) return false;
        while (count && words[count] == *--end) count--;
        return !count;
    }
};

}  // namespace sampling
