// Finds logits in a tiled tensor.
//
// A tile of 32 x 32 logits is stored as four faces of 16 x 16: top left, top right, bottom left, bottom right.
// One line of a tile is one chunk of one row.
#pragma once

#include "layout.hpp"

namespace sampling {

inline bool is_float32(const Tiles& tiles) { return tiles.buffer.page_size == 4 * kTile * kTile; }
inline uint32_t line_of(const Tiles& tiles, uint32_t row) { return row * tiles.line_stride + tiles.line_offset; }
inline uint32_t page_of(const Tiles& tiles, uint32_t row, uint32_t chunk) {
    return line_of(tiles, row) / kTile * tiles.band_tiles + chunk;
}

// One line of a tile in this core's memory: 16 logits in one face, and 16 in the face to its right.
struct TileLine {
    const uint8_t* start;
    bool is_float32;

    // In bytes: the size of a face, and where a line starts within its tile.
    static uint32_t face_size(bool is_float32) { return is_float32 ? 1024 : 512; }
    static uint32_t offset(uint32_t line, bool is_float32) {
        return (line & 16) * face_size(is_float32) / 8 + (line & 15) * face_size(is_float32) / 16;
    }

    // How many logits lie between the line's start and this lane.
    static uint32_t index_of(uint32_t lane) { return (lane & 16) * 16 + (lane & 15); }

    // The lane's logit, as the bits of a float32.
    uint32_t operator[](uint32_t lane) const {
        const uint32_t index = index_of(lane);
        return is_float32 ? at<uint32_t>(index) : uint32_t{at<uint16_t>(index)} << 16;
    }

    template <typename Word>
    Word at(uint32_t index) const {
        using Aliasing [[gnu::may_alias]] = Word;
        return reinterpret_cast<const Aliasing*>(start)[index];
    }
};

// The scan and the penalties kernel read all logits, and divide that work into items. An item is one block of
// chunks, for a few rows that lie in the same tiles.
class WorkItem {
public:
    // Returns false if `index` is past the last item.
    bool open(const Arguments& arguments, Span columns, uint32_t index) {
        const uint32_t blocks = arguments.blocks_per_row;
        block = index % blocks, first_row = index / blocks * arguments.rows_per_item;
        end_row = first_row + arguments.rows_per_item < arguments.rows ? first_row + arguments.rows_per_item
                                                                        : arguments.rows;
        const uint32_t first = block * kBlockChunks, rest = columns.chunks() > first ? columns.chunks() - first : 0;
        chunks = rest < kBlockChunks ? rest : kBlockChunks;
        return first_row < arguments.rows;
    }

    void load(const Tiles& tiles) {
        source_ = &tiles;
        const uint32_t size = tiles.buffer.page_size, first = page_of(tiles, first_row, block * kBlockChunks);
        for (uint32_t i = 0; i < chunks; i++) read(tiles.buffer, first + i, 0, tiles_ + i * size, size);
        wait_for_reads();
    }

    TileLine line(uint32_t row, uint32_t tile) const {
        const bool wide = is_float32(*source_);
        return {tiles_ + tile * source_->buffer.page_size + TileLine::offset(line_of(*source_, row), wide), wide};
    }

    uint32_t block, first_row, end_row;
    uint32_t chunks;  // how many of the block's chunks are not all padding

private:
    const Tiles* source_;
    alignas(64) uint8_t tiles_[kBlockChunks * 4 * kTile * kTile];
};

}  // namespace sampling
