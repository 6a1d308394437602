// The kernel of `apply_penalties`: it writes the adjusted logits out, as float32 tiles. A mesh also uses it before it
// gathers logits, since only the chip that holds a token has its counts.
#pragma once

#include "adjust.hpp"
#include "tiles.hpp"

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
        const uint32_t entry = table_.entry(row), first = item_.block * kBlockChunks;
        if (entry != kNone) {
            read_header(arguments, entry >> kSlotShift, header_);
            adjuster_.open(arguments, header_.settings, entry >> kSlotShift, row, table_.columns, true);
        }
        const Tiles& out = arguments.adjusted;
        for (uint32_t i = 0; i < kBlockChunks && first + i < out.band_tiles; i++) {
            for (uint32_t& bits : adjusted_[i]) bits = kMinusInfinityBits;
            if (entry != kNone && i < item_.chunks) adjust_chunk(item_.line(row, i), first + i, arguments.keep_nans);
            for (uint32_t half = 0; half < 2; half++) {
                const uint32_t offset = TileLine::offset(line_of(out, row), true) + half * TileLine::face_size(true);
                write(out.buffer, page_of(out, row, first + i), offset, &adjusted_[i][16 * half], 64);
            }
        }
        wait_for_writes();
    }

    // Logits that will be gathered keep their NaNs, so that every chip sees them and reports the row's status.
    void adjust_chunk(TileLine line, uint32_t chunk, bool keep_nans) {
        const ChunkMasks masks = adjuster_.masks(chunk);
        uint32_t* out = adjusted_[chunk % kBlockChunks];
        for (uint32_t lane = 0, rest = table_.columns.lanes(chunk); rest; lane++, rest >>= 1) {
            const uint32_t bits = line[lane];
            if (is_nan(bits)) {
                if (keep_nans) out[lane] = bits;
            } else if (masks.allowed >> lane & 1) {
                const bool marked = (masks.seen | masks.biased) >> lane & 1;
                out[lane] = marked ? bits_of(adjuster_.adjusted(bits, chunk, lane, masks)) : bits;
            }
        }
    }

    RowTable table_;
    SlotHeader header_;
    Adjuster<kBlockChunks> adjuster_;
    alignas(64) uint32_t adjusted_[kBlockChunks][kChunk];
    WorkItem item_;
};

}  // namespace sampling::penalties
