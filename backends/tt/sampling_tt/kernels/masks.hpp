// Sorts a piece's tokens into three kinds (section 2). Banned tokens and padding count for nothing. Marked tokens have
// a penalty or a bias, or are repeats. They are few, and are adjusted one by one. The vector unit takes the plain
// rest, as they are stored.
#pragma once

#include "adjust.hpp"
#include "stream.hpp"

namespace sampling {

class PieceMasks {
public:
    // Returns the tile from which on jobs need masks, or kNone if all tokens are plain. Nothing else may be called for
    // earlier tiles. Without `adjust` only padding is left out, which lies in the last job. With it, so are the bans
    // and, in rows with ScanMode::kAdjusts, the marked tokens.
    uint32_t open(const Arguments& arguments, RowTable& table, const Piece& piece, bool adjust) {
        arguments_ = &arguments, table_ = &table, piece_ = &piece;
        adjust = adjust && (arguments.masked || piece.modes & ScanMode::kNeedsMasks);
        if (!adjust && table.columns.lanes(piece.first_chunk + piece.chunks - 1) == ~0u) return kNone;
        const uint32_t masked_from = adjust ? 0 : (piece.chunks - 1) / kJobTiles * kJobTiles;
        load(adjust, masked_from);
        return masked_from;
    }

    // Writes the masks of a batch's tiles for the vector unit. Those past its last tile get rubbish.
    template <typename Vectors>
    void write_masks(Batch batch) {
        uint32_t* const tiles = masks_room(batch.job.room);
        for (uint32_t place = 0; place < piece_->count; place++) {
            uint32_t* lanes = tiles + Vectors::lanes_of(piece_->lines[place], 0);
            const uint32_t* words = plain_words(place) + batch.first;
#pragma GCC unroll 4
            for (uint32_t i = 0; i < kJobTiles; i++) Vectors::set_mask(lanes + i * Vectors::kWords, words[i]);
        }
    }

    uint32_t plain(uint32_t place, uint32_t tile) { return plain_words(place)[tile]; }

    // Calls `see` with the place, the tile and the adjusted logit of each marked token of a batch that is not banned.
    template <typename See>
    void for_each_marked(Batch batch, See see) {
        for (uint32_t places = with_marks_; places; places &= places - 1) {
            const uint32_t place = __builtin_ctz(places);
            for (uint32_t i = 0; i < batch.job.tiles; i++) {
                const uint32_t tile = batch.first + i, chunk = piece_->first_chunk + tile;
                if (!marked_[place][tile]) continue;
                const ChunkMasks masks = open_adjuster(place, chunk);
                const TileLine line = piece_->line_in(logits_room(batch.job.room), i, place);
                for (uint32_t lanes = marked_[place][tile]; lanes; lanes &= lanes - 1) {
                    const uint32_t lane = __builtin_ctz(lanes);
                    see(place, tile, adjuster_.adjusted(line[lane], chunk, lane, masks));
                }
            }
        }
    }

private:
    // A read starts at a multiple of 16 words, so up to 15 words come before a block's own.
    static constexpr uint32_t kReadWords = kMostBlockChunks + 16;

    uint32_t* plain_words(uint32_t place) { return plain_[place] + before_plain_; }

    [[gnu::noinline]] void load(bool adjust, uint32_t from) {
        const Piece& piece = *piece_;
        with_marks_ = 0, adjusted_place_ = kNone;
        const uint32_t first_word = table_->columns.first / kChunk + piece.first_chunk;
        before_plain_ = first_word % 16;
        if (adjust && arguments_->masked) {
            load_grammar(first_word);
        } else {
            for (uint32_t place = 0; place < piece.count; place++) {
                std::fill(plain_words(place) + from, plain_words(place) + piece.chunks, ~0u);
            }
        }
        const uint32_t last = piece.chunks - 1, last_lanes = table_->columns.lanes(piece.first_chunk + last);
        for (uint32_t place = 0; place < piece.count; place++) plain_words(place)[last] &= last_lanes;
        if (!adjust) return;
        combine(Array::kAllowed, ScanMode::kHasBans, [&](uint32_t place, const uint32_t* words) {
            for (uint32_t i = 0; i < piece.chunks; i++) plain_words(place)[i] &= words[i];
        });
        const auto mark_all = [&](uint32_t place, const uint32_t* words) {
            start_marks(place);
            uint32_t* const plain = plain_words(place);
            for (uint32_t i = 0; i < piece.chunks; i++) {
                if (words[i]) mark(plain[i], marked_[place][i], words[i]);
            }
        };
        combine(Array::kSeen, ScanMode::kAdjusts | ScanMode::kHasPenalties, mark_all);
        combine(Array::kHasBias, ScanMode::kAdjusts | ScanMode::kHasBiases, mark_all);
        if (piece.modes & ScanMode::kHasRepeats) mark_repeats();
    }

    void start_marks(uint32_t place) {
        if (!(with_marks_ >> place & 1)) std::fill_n(marked_[place], piece_->chunks, 0);
        with_marks_ |= 1u << place;
    }

    static void mark(uint32_t& plain, uint32_t& marked, uint32_t lanes) { marked |= plain & lanes, plain &= ~lanes; }

    [[gnu::noinline]] void mark_repeats() {
        const Piece& piece = *piece_;
        for (uint32_t place = 0; place < piece.count; place++) {
            if (~piece.rows[place].entry & (ScanMode::kAdjusts | ScanMode::kHasRepeats)) continue;
            repeats_.open(*arguments_, piece.rows[place].slot());
            const uint32_t first = piece.first_chunk, end = first + piece.chunks;
            for (uint32_t chunk = first; (chunk = repeats_.next_chunk(chunk)) < end; chunk++) {
                start_marks(place);
                mark(plain_words(place)[chunk - first], marked_[place][chunk - first], repeats_.lanes(chunk));
            }
        }
    }

    // Tokens past the bitmask's end are banned (2.6).
    void load_grammar(uint32_t first) {
        const Piece& piece = *piece_;
        const Words& grammar = arguments_->grammar;
        const uint32_t given = first < grammar.length ? std::min(grammar.length - first, piece.chunks) : 0;
        for (uint32_t place = 0; given && place < piece.count; place++) {
            const uint32_t page = piece.rows[place].index(grammar.by);
            read(grammar.buffer, page, 4 * (first - before_plain_), plain_[place], 4 * (before_plain_ + given));
        }
        wait_for_reads();
        for (uint32_t place = 0; place < piece.count; place++) {
            for (uint32_t i = given; i < piece.chunks; i++) plain_words(place)[i] = 0;
        }
    }

    // Reads the block's words of one array for each row that has all these modes, and hands them to `use`.
    template <typename Use>
    [[gnu::noinline]] void combine(Array array, uint32_t modes, Use use) {
        const Piece& piece = *piece_;
        if (~piece.modes & modes) return;
        const uint32_t before = piece.first_chunk % 16;
        const uint32_t offset = array_offset(*arguments_, array) + 4 * (piece.first_chunk - before);
        for (uint32_t place = 0; place < piece.count; place++) {
            const Row& row = piece.rows[place];
            if (!(~row.entry & modes)) {
                read(arguments_->state, row.slot(), offset, read_[place], 4 * (before + piece.chunks));
            }
        }
        wait_for_reads();
        for (uint32_t place = 0; place < piece.count; place++) {
            if (!(~piece.rows[place].entry & modes)) use(place, read_[place] + before);
        }
    }

    [[gnu::noinline]] ChunkMasks open_adjuster(uint32_t place, uint32_t chunk) {
        if (place != adjusted_place_) {
            table_->read_header(piece_->rows[place], header_);
            adjuster_.open(*arguments_, header_.settings, piece_->rows[place], table_->columns, true);
            adjusted_place_ = place;
        }
        return adjuster_.marks(chunk);
    }

    const Arguments* arguments_;
    RowTable* table_;
    const Piece* piece_;
    uint32_t with_marks_, adjusted_place_, before_plain_;
    SlotHeader header_;
    Adjuster<16> adjuster_;
    uint32_t marked_[kTile][kMostBlockChunks];
    alignas(64) uint32_t plain_[kTile][kReadWords], read_[kTile][kReadWords];
    RepeatList repeats_;
};

}  // namespace sampling
