// The kernel of `apply_penalties`: it writes the adjusted logits out, as float32 tiles.
#pragma once

#include "fetch.hpp"

namespace sampling::penalties {

// The adjusted logits have a line for each row, whatever lines the rows came from. A block has kPenaltyChunks chunks.
class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        for (uint32_t item = worker; item < arguments.rows * arguments.blocks; item += arguments.workers) {
            const uint32_t first = item % arguments.blocks * kPenaltyChunks;
            write_block(
                table_[item / arguments.blocks], first,
                std::min(kPenaltyChunks, arguments.adjusted.band_tiles - first));
        }
    }

private:
    void write_block(const Row& row, uint32_t first, uint32_t count) {
        const Arguments& arguments = *arguments_;
        fetcher_.clear();
        if (row.has_logits) {
            table_.read_header(row, header_);
            fetcher_.open(arguments, header_.settings, row, table_.columns, false);
            for (uint32_t chunk = first; chunk < std::min(first + count, table_.columns.chunks()); chunk++) {
                fetcher_.request(chunk, kPlusInfinity, kLowestKey);
            }
            wait_for_reads();
        }
        const Tiles& out = arguments.adjusted;
        const uint32_t page = first_page_of(out, row.number) + first, offset = TileLine::offset(row.number, kFloat32);
        for (uint32_t i = 0; i < count; i++) {
            for (uint32_t& bits : adjusted_[i]) bits = kMinusInfinityBits;
            if (i < fetcher_.count()) adjust_chunk(fetcher_.line_at(i), first + i);
            write(out.buffer, page + i, offset, &adjusted_[i][0], 64);
            write(out.buffer, page + i, offset + 4 * index_of_lane(16), &adjusted_[i][16], 64);
        }
        wait_for_writes();
    }

    void adjust_chunk(TileLine line, uint32_t chunk) {
        uint32_t* out = adjusted_[chunk % kPenaltyChunks];
        if (const uint32_t forced = header_.forced(*arguments_); forced != kNone) {
            if (forced / kChunk == table_.columns.first / kChunk + chunk) out[forced % kChunk] = 0;
            return;
        }
        auto& adjuster = fetcher_.adjuster;
        const ChunkMasks masks = adjuster.masks(chunk);
        for (uint32_t lane = 0, rest = table_.columns.lanes(chunk); rest; lane++, rest >>= 1) {
            const uint32_t bits = line[lane];
            if (!is_nan(bits) && masks.allowed >> lane & 1) {
                const bool marked = masks.marked() >> lane & 1;
                out[lane] = marked ? bits_of(adjuster.adjusted(bits, chunk, lane, masks)) : bits;
            }
        }
    }

    const Arguments* arguments_;
    RowTable table_;
    SlotHeader header_;
    alignas(64) uint32_t adjusted_[kPenaltyChunks][kChunk];
    ChunkFetcher<kPenaltyChunks> fetcher_;
};

}  // namespace sampling::penalties
