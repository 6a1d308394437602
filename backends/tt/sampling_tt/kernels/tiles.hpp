// Finds logits in a tiled tensor.
//
// A tile of 32 x 32 logits is stored as four faces of 16 x 16: top left, top right, bottom left, bottom right.
// One line of a tile is one chunk of one row, and a band is the tiles that lie side by side across the tensor.
#pragma once

#include "rows.hpp"

namespace sampling {

// The formats of logits, by the size of a tile. In bfloat8_b, the 16 logits of a face's line share an exponent, and
// a tile starts with its 64 exponents.
enum Format : uint32_t { kBfloat8 = 64 + kTile * kTile, kBfloat16 = 2 * kTile * kTile, kFloat32 = 4 * kTile * kTile };

inline Format format_of(const Tiles& tiles) { return static_cast<Format>(tiles.buffer.page_size); }
inline uint32_t first_page_of(const Tiles& tiles, uint32_t line) { return line / kTile * tiles.band_tiles; }

// How many logits lie in a tile before the start of a line, and between that start and a lane.
inline uint32_t index_of_line(uint32_t line) { return (line & 16) * 32 + (line & 15) * 16; }
inline uint32_t index_of_lane(uint32_t lane) { return (lane & 16) * 16 + (lane & 15); }

// As the chip's unpacker reads it: a sign, and 7 bits of magnitude of which the highest is worth 2^(exponent - 127).
inline uint32_t bits_of_bfloat8(uint32_t stored, uint32_t exponent) {
    const uint32_t sign = stored >> 7 << 31, magnitude = stored << 25;
    if (!magnitude) return sign ? kMinusInfinityBits : 0;
    const uint32_t zeros = __builtin_clz(magnitude);
    return sign | ((exponent - zeros) & 0xFF) << 23 | magnitude << zeros << 1 >> 9;
}

// One line of a tile in this core's memory: 16 logits in one face, and 16 in the face to its right.
struct TileLine {
    const uint8_t* start;
    const uint8_t* exponents;  // only of bfloat8_b; that of the right face lies 16 further on
    Format format;

    // In bytes, from the start of the tile.
    static uint32_t offset(uint32_t line, Format format) {
        return format == kBfloat8 ? 64 + index_of_line(line) : index_of_line(line) * (format / (kTile * kTile));
    }

    static TileLine in(const uint8_t* tile, uint32_t line, Format format) {
        return {tile + offset(line, format), tile + index_of_line(line) / 16, format};
    }

    // The lane's logit, as the bits of a float32.
    uint32_t operator[](uint32_t lane) const {
        const uint32_t index = index_of_lane(lane);
        if (format == kBfloat16) return uint32_t{at<uint16_t>(index)} << 16;
        return format == kFloat32 ? at<uint32_t>(index) : bits_of_bfloat8(start[index], exponents[lane & 16]);
    }

    template <typename Word>
    Word at(uint32_t index) const {
        using Aliasing [[gnu::may_alias]] = Word;
        return reinterpret_cast<const Aliasing*>(start)[index];
    }
};

// The scan and the weighing divide the logits into pieces: one block of chunks, for those rows of the batch that lie
// in the same band. In a step those are 32 rows. In `verify` each row has its own band, and in `verify_packed` a few
// share one.
class Piece {
public:
    // Calls `work` with each piece of this worker open. Idle rows are in no piece.
    template <typename Work>
    void for_each(const Arguments& arguments, const Tiles& tiles, RowTable& table, uint32_t worker, Work work) {
        tiles_ = &tiles;
        for (uint32_t item = worker;; item += arguments.workers) {
            uint32_t number = arguments.first_row + item / arguments.blocks * kTile;
            if (number >= arguments.rows) return;
            block = item % arguments.blocks, first_chunk = block * arguments.block_chunks;
            if (first_chunk >= table.columns.chunks()) continue;
            chunks = std::min(table.columns.chunks() - first_chunk, arguments.block_chunks);
            for (const uint32_t end = std::min(number + kTile, arguments.rows); number < end;) {
                number = take_rows(table, number, end);
                if (count) work();
            }
        }
    }

    // Starts to read some of the piece's tiles.
    void request_tiles(uint32_t first, uint32_t tile_count, uint8_t* to) const {
        const Buffer buffer = tiles_->buffer;
        for (uint32_t page = first_page_ + first_chunk + first, end = page + tile_count; page != end; page++) {
            read_inline(buffer, page, 0, to, buffer.page_size);
            to += buffer.page_size;
        }
    }

    // One of the piece's rows, in one of the tiles that were read to `tiles`.
    TileLine line_in(const uint8_t* tiles, uint32_t tile, uint32_t place) const {
        return TileLine::in(tiles + tile * tiles_->buffer.page_size, lines[place], format_of(*tiles_));
    }

    uint32_t block, first_chunk, chunks;  // `chunks` leaves out those that are all padding
    uint32_t count;                       // of rows. A row's place is its index in the next two.
    uint32_t modes;                       // the bits that any row's ScanMode has
    uint32_t lines[kTile];                // within the tiles
    Row rows[kTile];

private:
    // Takes rows for as long as they go down one band. Returns the first row that it left.
    [[gnu::noinline]] uint32_t take_rows(RowTable& table, uint32_t number, uint32_t end) {
        const Indexing by = tiles_->by;
        uint32_t taken = 0, last = 0, all_modes = 0;
        table.for_each_row(number, end, [&](const Row& row) {
            const uint32_t line = row.index(by);
            if (taken && (line <= last || (line ^ last) >= kTile)) return false;
            lines[taken] = line % kTile, rows[taken++] = row, last = line, all_modes |= row.entry;
            return true;
        });
        count = taken, modes = all_modes, first_page_ = first_page_of(*tiles_, last);
        return number;
    }

    const Tiles* tiles_;
    uint32_t first_page_;
};

}  // namespace sampling
