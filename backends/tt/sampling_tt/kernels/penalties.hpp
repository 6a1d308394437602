// `apply_penalties`: writes the adjusted logits out, as float32 tiles.
#pragma once

#include "adjust.hpp"

namespace sampling::penalties {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        table_.open(arguments);
        for (uint32_t index = worker; item_.open(arguments, table_.columns, index); index += arguments.workers) {
            item_.load(arguments.logits);
            for (uint32_t row = item_.first_row; row < item_.end_row; row++) write_row(arguments, row);
        }
    }

private:
    void write_row(const Arguments& arguments, uint32_t row) {
        const uint32_t entry = table_.entry(row), first = item_.group * kGroupChunks;
        if (entry != kNone) {
            read_header(arguments, entry >> kSlotShift, header_);
            adjuster_.open(arguments, header_.settings, entry >> kSlotShift, row, table_.columns, true);
        }
        const Tiles& out = arguments.adjusted;
        for (uint32_t i = 0; i < kGroupChunks && first + i < out.band_tiles; i++) {
            for (uint32_t& bits : adjusted_[i]) bits = kMinusInfinityBits;
            if (entry != kNone && i < item_.chunks) adjust_chunk(item_.line(row, i), first + i, arguments.keep_nans);
            for (uint32_t half = 0; half < 2; half++) {
                const uint32_t offset = Line::offset(out.line(row), true) + half * Line::face_size(true);
                write(out.buffer, out.page(row, first + i), offset, &adjusted_[i][16 * half], 64);
            }
        }
        wait_for_writes();
    }

    // A NaN that is kept counts as -inf all the same, and carries the row's status to the other chips.
    void adjust_chunk(Line line, uint32_t chunk, bool keep_nans) {
        const Marks marks = adjuster_.marks(chunk);
        uint32_t* out = adjusted_[chunk % kGroupChunks];
        for (uint32_t lane = 0, rest = table_.columns.lanes(chunk); rest; lane++, rest >>= 1) {
            const uint32_t bits = line[lane];
            if (is_nan(bits)) {
                if (keep_nans) out[lane] = bits;
            } else if (marks.allowed >> lane & 1) {
                const bool marked = (marks.seen | marks.biased) >> lane & 1;
                out[lane] = marked ? bits_of(adjuster_.adjusted(bits, chunk, lane, marks)) : bits;
            }
        }
    }

    RowTable table_;
    Header header_;
    Adjuster<kGroupChunks> adjuster_;
    alignas(64) uint32_t adjusted_[kGroupChunks][kChunk];
    Item item_;
};

}  // namespace sampling::penalties
