// Finds things in a slot and in the row table.
//
// The constants, enums and structs that the host shares with the kernels (kChunk, Flag, SlotSettings, Arguments and
// so on) are declared and explained in _layout.py. The host turns that file into C++, and puts it in front of
// every kernel's source.
#pragma once

#include <cstddef>

#include "io.hpp"

namespace sampling {

// The start of a slot, which a kernel reads in one piece.
struct SlotHeader {
    alignas(kPatchBytes) SlotSettings settings;
    alignas(kPatchBytes) Progress progress;
};
static_assert(offsetof(SlotHeader, progress) == kProgressOffset && sizeof(SlotHeader) == kTailOffset);

inline void read_header(const Arguments& arguments, uint32_t slot, SlotHeader& header) {
    read(arguments.state, slot, kSettingsOffset, &header, sizeof(SlotHeader));
    wait_for_reads();
}

inline uint32_t array_offset(const Arguments& arguments, Array array) {
    return kArraysOffset + 4 * array * arguments.array_pitch;
}

// A slot has two sets of summaries: of the logits that are drawn from, and of the raw ones. A set holds every
// block's BlockSummary, then every chunk's best logit, then every chunk's least hash.
inline uint32_t blocks_offset(const Arguments& arguments, bool of_raw) {
    return arguments.summaries_offset + of_raw * arguments.summary_blocks * 4 * kSummaryWords;
}
inline uint32_t bests_offset(const Arguments& arguments, bool of_raw) {
    return blocks_offset(arguments, of_raw) + arguments.summary_blocks * sizeof(BlockSummary);
}
inline uint32_t hashes_offset(const Arguments& arguments) {
    return bests_offset(arguments, false) + arguments.summary_blocks * 4 * kBlockChunks;
}

// Consecutive tokens. Their chunks and blocks are numbered from the first of them.
struct Span {
    uint32_t first, count;

    uint32_t chunks() const { return (count + kChunk - 1) / kChunk; }
    uint32_t blocks() const { return (count + kBlock - 1) / kBlock; }
    bool holds(uint32_t token) const { return token - first < count; }

    // A lane is a token's place in its chunk. This has a bit for each lane that is not padding (2.1).
    uint32_t lanes(uint32_t chunk) const {
        const uint32_t start = chunk * kChunk;
        return start >= count ? 0 : count - start >= kChunk ? ~0u : (1u << (count - start)) - 1;
    }
};

// Tells a kernel which slot each row uses, and which shard its chip holds.
class RowTable {
public:
    void open(const Arguments& arguments) {
        max_rows_ = arguments.max_rows;
        words_.open(arguments.row_table, 0, 0, kRowTableHeader + max_rows_);
        const uint32_t first = words_[0] * arguments.shard_width;
        const uint32_t rest = first < arguments.vocab_size ? arguments.vocab_size - first : 0;
        shard = {first, rest < arguments.shard_width ? rest : arguments.shard_width};
        columns = arguments.scope == TokenScope::kVocabulary ? Span{0, arguments.vocab_size} : shard;
    }

    // The row's slot, shifted left by kSlotShift, and its ScanMode. An idle row's entry is kNone.
    uint32_t entry(uint32_t row) { return row < max_rows_ ? words_[kRowTableHeader + row] : kNone; }

    Span shard;    // the tokens whose state this chip holds
    Span columns;  // the tokens whose logits it was given

private:
    Window<uint32_t, 64> words_;
    uint32_t max_rows_;
};

}  // namespace sampling
