// A step's first kernel, on every core. It takes each logit through the vector unit once, and leaves the best logit of
// each chunk and each block in the row's slot. The later kernels use those to decide which few chunks to read again.
#pragma once

#include "masks.hpp"
#include "summaries.hpp"

namespace sampling::scan {

// `Spread` is that of VectorTile: the vector unit works in 16 bits unless the logits are float32.
template <uint32_t Spread>
class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        const Tiles& tiles = arguments.raw_only ? arguments.raw : arguments.logits;
        piece_.for_each(arguments, tiles, table_, worker, [&] { scan_piece(); });
        start_job(job_of(JobKind::kNoMoreJobs, 0));
    }

    void prepare(Batch batch) {
        if (batch.job.is_masked) masks_.template write_masks<Vectors>(batch);
    }

    void take(Batch batch, const uint32_t* results) {
        if (batch.job.tiles < kJobTiles) take_bests<false>(batch, results);
        else take_bests<true>(batch, results);
        if (!batch.job.is_masked) return;
        masks_.for_each_marked(batch, [&](uint32_t place, uint32_t tile, Order adjusted) {
            Record& record = records_[place];
            record.chunks[tile] = std::max(record.chunks[tile], adjusted);
            record.block.best = std::max(record.block.best, adjusted);
        });
    }

private:
    using Vectors = VectorTile<Spread>;

    void scan_piece() {
        const Arguments& arguments = *arguments_;
        if (arguments.raw_only) {
            summarise(false);
            return store(SummarySet::kRawBests, 0);
        }
        const bool was_masked = summarise(arguments.adjust);
        store(SummarySet::kBests, 0);
        if (piece_.modes & ScanMode::kRaw && !arguments.raw.buffer.page_size) {
            if (was_masked) summarise(false);
            store(SummarySet::kRawBests, ScanMode::kRaw);
        }
    }

    // Returns false if it left out nothing but padding.
    [[gnu::noinline]] bool summarise(bool adjust) {
        const uint32_t masked_from = masks_.open(*arguments_, table_, piece_, adjust);
        for (uint32_t place = 0; place < piece_.count; place++) {
            BlockSummary& block = records_[place].block;
            block.best = kMinusInfinity, block.has_nan = false;
            block.weight_low = Vectors::result_of(piece_.lines[place]);
        }
        stream_.run(*this, piece_, job_of(JobKind::kFindBests, 0xFF), masked_from);
        return masked_from == 0;
    }

    // The words after a block's last chunk are -inf, so that a reader may take four at a time.
    template <bool IsFull>
    [[gnu::always_inline]] void take_bests(Batch batch, const uint32_t* results) {
        const uint32_t tiles = batch.job.tiles;
        Order highest = kMinusInfinity, *bests = records_[0].chunks + batch.first;
#pragma GCC unroll 4
        for (Record *record = records_, *const end = record + piece_.count; record != end; record++) {
            // Until the block is weighed, the record has room for the place of its row's results.
            const uint32_t* found = results + record->block.weight_low;
            Order best = record->block.best;
            asm("" : "+r"(bests));  // Without this, the compiler works out each store's address afresh.
#pragma GCC unroll 4
            for (uint32_t i = 0; i < kJobTiles; i++) {
                bests[i] = IsFull || i < tiles ? found[i * Vectors::kResultPitch] : kMinusInfinity;
                best = std::max(best, bests[i]);
            }
            highest = std::max(highest, record->block.best = best);
            bests += sizeof(Record) / sizeof(Order);
        }
        if (highest > kPlusInfinity) mend_nans(batch);
    }

    [[gnu::noinline]] void mend_nans(Batch batch) {
        for (uint32_t place = 0; place < piece_.count; place++) {
            Record& record = records_[place];
            if (record.block.best <= kPlusInfinity) continue;
            for (uint32_t i = 0; i < batch.job.tiles; i++) {
                Order& best = record.chunks[batch.first + i];
                if (best > kPlusInfinity) best = best_beside_nan(batch, place, i);
            }
            record.block.best = *std::max_element(record.chunks, record.chunks + batch.first + batch.job.tiles);
        }
    }

    // Goes over a chunk with a NaN token by token. A NaN among the padding counts for nothing (2.1).
    [[gnu::noinline]] Order best_beside_nan(Batch batch, uint32_t place, uint32_t i) {
        const uint32_t tile = batch.first + i, real = table_.columns.lanes(piece_.first_chunk + tile);
        const uint32_t plain = batch.job.is_masked ? masks_.plain(place, tile) : real;
        const TileLine line = piece_.line_in(logits_room(batch.job.room), i, place);
        Order best = kMinusInfinity;
        for (uint32_t lane = 0; lane < kChunk && real >> lane; lane++) {
            const uint32_t bits = line[lane];
            records_[place].block.has_nan |= is_nan(bits);
            if (plain >> lane & 1) best = std::max(best, order_of(bits));
        }
        return best;
    }

    // Writes the records of the rows that have this mode.
    [[gnu::noinline]] void store(SummarySet set, uint32_t mode) {
        const Arguments& arguments = *arguments_;
        const uint32_t offset = record_offset(arguments, set, piece_.block), size = arguments.record_bytes;
        const Buffer state = arguments.state;
        const Record* record = records_;
        for (const Row *row = piece_.rows, *const end = row + piece_.count; row != end; row++, record++) {
            if (!(~row->entry & mode)) write_inline(state, row->slot(), offset, record, size);
        }
        wait_for_writes();
    }

    const Arguments* arguments_;
    JobStream<Kernel> stream_;
    Piece piece_;
    RowTable table_;
    Record records_[kTile];
    PieceMasks masks_;
};

}  // namespace sampling::scan
