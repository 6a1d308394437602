// A step's first kernel, on every core: reads each logit once, and summarises each chunk and group.
#pragma once

#include <algorithm>

#include "chores.hpp"

namespace sampling::scan {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        board_.open(arguments.helped);
        table_.open(arguments);
        for (uint32_t index = worker; item_.open(arguments, table_.columns, index); index += arguments.workers) {
            if (!item_.chunks || !has_requests()) continue;
            scrambled_ = false;
            const bool separate_raw = arguments.raw.buffer.page_size;
            item_.load(arguments.logits);
            summarise_rows(false, 0);
            if (separate_raw) item_.load(arguments.raw);
            if (separate_raw || scan_modes_ & kScanRaw) summarise_rows(true, separate_raw ? 0 : kScanRaw);
            wait_for_writes();
        }
        board_.close();
    }

private:
    bool has_requests() {
        for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
            if (table_.entry(row) != kNone) return true;
        }
        return false;
    }

    // Of the item's rows that have all the bits of `mode`.
    [[gnu::noinline]] void summarise_rows(bool of_raw, uint32_t mode) {
        uint32_t count = 0;
        scan_modes_ = 0;
        for (uint32_t row = item_.first_row; row < item_.end_row; row++) {
            const uint32_t entry = table_.entry(row);
            if (entry == kNone || ~entry & mode) continue;
            Chore chore{item_.line(row, 0), item_.chunks, nullptr, {}, &summaries_[of_raw][count]};
            if (!of_raw && entry & kScanHashes) {
                read_header(*arguments_, entry >> kSlotShift, header_);
                chore.scrambled_tokens = scrambled_tokens(), chore.stream = Stream(header_.progress);
            }
            scan_modes_ |= entry, posted_[count] = {row, entry};
            board_.post(count++, chore);
        }
        for (uint32_t place = 0; place < count; place++) {
            board_.complete(place);
            summarise(posted_[place].row, posted_[place].entry, of_raw, summaries_[of_raw][place]);
        }
    }

    void summarise(uint32_t row, uint32_t entry, bool of_raw, Summary& summary) {
        const Arguments& arguments = *arguments_;
        const uint32_t slot = entry >> kSlotShift;
        const bool adjusts = !of_raw && arguments.adjust && (entry & kScanAdjusts || arguments.masked);
        const bool weighs = entry & (of_raw ? kScanRaw : kScanWeights), hashes = !of_raw && entry & kScanHashes;
        if (adjusts || weighs) read_header(arguments, slot, header_);

        const bool has_nan = summary.group.best == kNone;
        summary.group.has_nan = false;
        if (adjusts || weighs || has_nan || table_.columns.count < (item_.group + 1) * kGroup) {
            adjuster_.open(arguments, header_.settings, slot, row, table_.columns, adjusts);
            exact_bests(row, summary, weighs);
        }
        if (weighs) weigh(summary.group, of_raw ? Factor{kLog2EQ31, -31} : header_.settings.lead_scale);

        const uint32_t details = item_.group * sizeof(summary.bests);
        const uint32_t place = arguments.groups_offset(of_raw) + item_.group * sizeof(GroupSummary);
        write(arguments.state, slot, place, &summary.group, sizeof(GroupSummary));
        write(arguments.state, slot, arguments.bests_offset(of_raw) + details, summary.bests, sizeof(summary.bests));
        if (hashes) write(arguments.state, slot, arguments.hashes_offset() + details, summary.hashes, 64);
    }

    // Goes over the chunks that have a NaN, padding or adjustments again, token by token.
    [[gnu::noinline]] void exact_bests(uint32_t row, Summary& summary, bool keep_orders) {
        summary.group.best = kNothing;
        for (uint32_t i = 0; i < kGroupChunks; i++) {
            const uint32_t chunk = item_.group * kGroupChunks + i;
            const Marks marks = adjuster_.marks(chunk);
            Order& best = summary.bests[i];
            if (i >= item_.chunks) {
                best = kNothing;
                continue;
            }
            const Line line = item_.line(row, i);
            for (uint32_t lane = 0, rest = best == kNone ? table_.columns.lanes(chunk) : 0; rest; lane++, rest >>= 1) {
                summary.group.has_nan |= is_nan(line[lane]);
            }
            if (keep_orders || best == kNone || ~marks.allowed || marks.seen || marks.biased) {
                best = kNothing;
                lanes_[i] = marks.allowed;
                for (uint32_t lane = 0, rest = marks.allowed; rest; lane++, rest >>= 1) {
                    if (rest & 1) best = std::max(best, orders_[i][lane] = adjuster_.adjusted(line[lane], chunk, lane, marks));
                }
            }
            summary.group.best = std::max(summary.group.best, best);
        }
    }

    [[gnu::noinline]] void weigh(GroupSummary& group, Factor scale) {
        Weight total = 0;
        if (group.best != kNothing && group.best != kInfinite) {
            const Leads leads(scale, group.best);
            for (uint32_t i = 0; i < item_.chunks; i++) {
                for (uint32_t lane = 0, rest = lanes_[i]; rest; lane++, rest >>= 1) {
                    if (rest & 1) total += weight_of(leads(orders_[i][lane]));
                }
            }
        }
        group.weight = (total + (1 << 17)) >> 18;
    }

    [[gnu::noinline]] const uint32_t* scrambled_tokens() {
        const uint32_t first = table_.columns.first + item_.group * kGroup;
        for (uint32_t i = 0; !scrambled_ && i < item_.chunks * kChunk; i++) tokens_[i] = scramble(first + i);
        scrambled_ = true;
        return tokens_;
    }

    const Arguments* arguments_;
    bool scrambled_;
    uint32_t scan_modes_;
    struct {
        uint32_t row, entry;
    } posted_[Board::kPlaces];
    RowTable table_;
    Header header_;
    Board board_;
    Adjuster<kGroupChunks> adjuster_;
    uint32_t lanes_[kGroupChunks], tokens_[kGroup];
    Order orders_[kGroupChunks][kChunk];
    Summary summaries_[2][Board::kPlaces];  // one for each write in flight
    Item item_;
};

}  // namespace sampling::scan
