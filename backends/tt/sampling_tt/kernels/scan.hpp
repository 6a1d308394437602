// A step's first kernel, on every core. It reads each logit once, and leaves a summary of each chunk and each block in
// the row's slot. The later kernels use those to decide which few chunks to read again.
#pragma once

#include <algorithm>

#include "adjust.hpp"
#include "row_scan.hpp"
#include "weights.hpp"

namespace sampling::scan {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        queue_.open(arguments.has_helpers);
        table_.open(arguments);
        for (uint32_t index = worker; item_.open(arguments, table_.columns, index); index += arguments.workers) {
            if (!item_.chunks || !has_requests()) continue;
            scrambled_ = false;
            const bool separate_raw = arguments.raw.buffer.page_size;
            item_.load(arguments.logits);
            summarise_rows(false, 0);
            if (separate_raw) item_.load(arguments.raw);
            if (separate_raw || scan_modes_ & ScanMode::kRaw) {
                summarise_rows(true, separate_raw ? 0 : uint32_t{ScanMode::kRaw});
            }
            wait_for_writes();
        }
        queue_.close();
    }

private:
    bool has_requests() {
        for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
            if (table_.entry(row) != kNone) return true;
        }
        return false;
    }

    // Summarises those rows of the item whose ScanMode has all the bits of `mode`.
    [[gnu::noinline]] void summarise_rows(bool of_raw, uint32_t mode) {
        uint32_t count = 0;
        scan_modes_ = 0;
        for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
            const uint32_t entry = table_.entry(row);
            if (entry == kNone || ~entry & mode) continue;
            RowScan row_scan{item_.line(row, 0), item_.chunks, nullptr, {}, &summaries_[of_raw][count]};
            if (!of_raw && entry & ScanMode::kHashes) {
                read_header(*arguments_, entry >> kSlotShift, header_);
                row_scan.scrambled_tokens = scrambled_tokens(), row_scan.stream = Stream(header_.progress);
            }
            scan_modes_ |= entry, posted_[count] = {row, entry};
            queue_.post(count++, row_scan);
        }
        for (uint32_t place = 0; place < count; place++) {
            queue_.complete(place);
            summarise(posted_[place].row, posted_[place].entry, of_raw, summaries_[of_raw][place]);
        }
    }

    // Corrects and completes what the row scan found, and writes it to the slot.
    void summarise(uint32_t row, uint32_t entry, bool of_raw, RowSummary& summary) {
        const Arguments& arguments = *arguments_;
        const uint32_t slot = entry >> kSlotShift;
        const bool adjusts = !of_raw && arguments.adjust && (entry & ScanMode::kAdjusts || arguments.masked);
        const bool weighs = entry & (of_raw ? ScanMode::kRaw : ScanMode::kWeights);
        const bool hashes = !of_raw && entry & ScanMode::kHashes;
        if (adjusts || weighs) read_header(arguments, slot, header_);

        const bool has_nan = summary.block.best == kNone;
        summary.block.has_nan = false;
        if (adjusts || weighs || has_nan || table_.columns.count < (item_.block + 1) * kBlock) {
            adjuster_.open(arguments, header_.settings, slot, row, table_.columns, adjusts);
            exact_bests(row, summary, weighs);
        }
        if (weighs) weigh(summary.block, of_raw ? kRawLogWeightScale : header_.settings.log_weight_scale);

        const uint32_t details = item_.block * sizeof(summary.bests);
        const uint32_t place = blocks_offset(arguments, of_raw) + item_.block * sizeof(BlockSummary);
        write(arguments.state, slot, place, &summary.block, sizeof(BlockSummary));
        write(arguments.state, slot, bests_offset(arguments, of_raw) + details, summary.bests, sizeof(summary.bests));
        if (hashes) write(arguments.state, slot, hashes_offset(arguments) + details, summary.hashes, 64);
    }

    // Goes over the chunks that have a NaN, padding or adjustments again, token by token.
    [[gnu::noinline]] void exact_bests(uint32_t row, RowSummary& summary, bool keep_orders) {
        summary.block.best = kMinusInfinity;
        for (uint32_t i = 0; i < kBlockChunks; i++) {
            const uint32_t chunk = item_.block * kBlockChunks + i;
            const ChunkMasks masks = adjuster_.masks(chunk);
            Order& best = summary.bests[i];
            if (i >= item_.chunks) {
                best = kMinusInfinity;
                continue;
            }
            const TileLine line = item_.line(row, i);
            for (uint32_t lane = 0, rest = best == kNone ? table_.columns.lanes(chunk) : 0; rest; lane++, rest >>= 1) {
                summary.block.has_nan |= is_nan(line[lane]);
            }
            if (keep_orders || best == kNone || ~masks.allowed || masks.seen || masks.biased) {
                best = kMinusInfinity;
                lanes_[i] = masks.allowed;
                for (uint32_t lane = 0, rest = masks.allowed; rest; lane++, rest >>= 1) {
                    if (!(rest & 1)) continue;
                    best = std::max(best, orders_[i][lane] = adjuster_.adjusted(line[lane], chunk, lane, masks));
                }
            }
            summary.block.best = std::max(summary.block.best, best);
        }
    }

    // Sums the weights of the logits that exact_bests kept, relative to the block's own best.
    [[gnu::noinline]] void weigh(BlockSummary& block, Factor scale) {
        Weight total = 0;
        if (block.best != kMinusInfinity && block.best != kPlusInfinity) {
            const LogWeights log_weights(scale, block.best);
            for (uint32_t i = 0; i < item_.chunks; i++) {
                for (uint32_t lane = 0, rest = lanes_[i]; rest; lane++, rest >>= 1) {
                    if (rest & 1) total += weight_of(log_weights(orders_[i][lane]));
                }
            }
        }
        constexpr int kShift = kWeightBits - kBlockWeightBits;
        block.weight = (total + (1 << (kShift - 1))) >> kShift;
    }

    // The part of each token's hash that all rows share. It is worked out once for an item, when first needed.
    [[gnu::noinline]] const uint32_t* scrambled_tokens() {
        const uint32_t first = table_.columns.first + item_.block * kBlock;
        for (uint32_t i = 0; !scrambled_ && i < item_.chunks * kChunk; i++) tokens_[i] = scramble(first + i);
        scrambled_ = true;
        return tokens_;
    }

    const Arguments* arguments_;
    bool scrambled_;
    uint32_t scan_modes_;
    struct {
        uint32_t row, entry;
    } posted_[RowScanQueue::kPlaces];
    RowTable table_;
    SlotHeader header_;
    RowScanQueue queue_;
    Adjuster<kBlockChunks> adjuster_;
    uint32_t lanes_[kBlockChunks], tokens_[kBlock];
    Order orders_[kBlockChunks][kChunk];
    RowSummary summaries_[2][RowScanQueue::kPlaces];  // each must stay until its write has ended
    WorkItem item_;
};

}  // namespace sampling::scan
