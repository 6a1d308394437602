// The kernel that runs once each row's best logit is known. For the rows that need them, it has the vector unit find
// each chunk's least hash, and each block's weight. If no row does, it reads no logit.
//
// Every token's weight is rounded against the row's best, and all go through the vector unit, marked ones too. So a
// weight depends on the token's adjusted logit alone, and a sum of them not on how the row was split (4.5).
//
// A mesh launches it twice: for the hashes before the offers, and for the weights once those have brought the best.
#pragma once

#include "masks.hpp"
#include "noise.hpp"
#include "summaries.hpp"
#include "weights.hpp"

namespace sampling::weigh {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        arguments_ = &arguments;
        table_.open(arguments);
        const Tiles& tiles = arguments.raw_only ? arguments.raw : arguments.logits;
        if (table_.may_have(arguments.weighed_modes)) {
            piece_.for_each(arguments, tiles, table_, worker, [&] { weigh_piece(); });
        }
        start_job(job_of(JobKind::kNoMoreJobs, 0));
    }

    void prepare(Batch batch) {
        if (batch.job.kind == JobKind::kHash) return write_tokens(batch);
        if (!batch.job.is_masked) return;
        masks_.write_masks<Vectors>(batch);
        masks_.for_each_marked(batch, [&](uint32_t place, uint32_t, Order adjusted) {
            if (listed_[place] == kChunk) weigh_listed();
            listed_room()[index_of_line(piece_.lines[place]) + index_of_lane(listed_[place]++)] = bits_of(adjusted);
            has_listed_ = true;
        });
    }

    void take(Batch batch, const uint32_t* results) {
        for_each_chosen([&](uint32_t place) {
            const uint32_t* found = results + Vectors::result_of(piece_.lines[place]);
            Record& record = records_[place];
            if (batch.job.kind != JobKind::kHash) {
                const int32_t rest = found[kFineResult * Vectors::kResultPitch];
                return record.set_weight(record.weight() + (Weight{found[0]} << kPartBits) + rest);
            }
            for (uint32_t i = 0; i < batch.job.tiles; i++) {
                const uint32_t least = found[i * Vectors::kResultPitch] << 1;
                record.block.best = std::min(record.block.best, record.chunks[batch.first + i] = least);
            }
        });
    }

private:
    using Vectors = VectorTile<2>;
    static_assert(2 * kPartBits == kWeightBits);

    void weigh_piece() {
        const Arguments& arguments = *arguments_;
        const uint32_t modes = piece_.modes & arguments.weighed_modes;
        if (!modes) return;
        read_plans(modes);
        if (modes & ScanMode::kHashes) hash();
        if (modes & ScanMode::kWeights) {
            weigh(JobKind::kWeigh, ScanMode::kWeights, SummarySet::kBests);
            // A scored row has no raw summaries, so their room takes the sums for its entropy.
            if (arguments.scores) weigh(JobKind::kWeighDepths, ScanMode::kWeights, SummarySet::kRawBests);
        }
        if (modes & ScanMode::kRaw) weigh(JobKind::kWeigh, ScanMode::kRaw, SummarySet::kRawBests);
    }

    void read_plans(uint32_t modes) {
        choose([&](uint32_t place) { return piece_.rows[place].entry & modes; });
        for_each_chosen([&](uint32_t place) {
            const Row& row = piece_.rows[place];
            read(arguments_->state, row.slot(), arguments_->plan_offset, &plans_[place], sizeof(RowPlan));
            if (row.entry & (ScanMode::kHashes | ScanMode::kWeights)) table_.request_header(row, headers_[place]);
        });
        wait_for_reads();
        for_each_chosen([&](uint32_t place) { table_.complete_header(piece_.rows[place], headers_[place]); });
    }

    [[gnu::noinline]] void hash() {
        choose([&](uint32_t place) { return piece_.rows[place].entry & ScanMode::kHashes && plans_[place].is_hashed; });
        if (!chosen_) return;
        for_each_chosen([&](uint32_t place) {
            set_constant(place, 0, Stream(headers_[place].progress).state());
            records_[place].block.best = ~0u;
        });
        stream_.run(*this, piece_, job_of(JobKind::kHash, groups_));
        store(SummarySet::kLeastHashes, 0, arguments_->record_bytes);
    }

    // The part of each token's hash that all rows share. Each vector takes eight tokens, in each of its four lines.
    void write_tokens(Batch batch) {
        uint32_t token = table_.columns.first + (piece_.first_chunk + batch.first) * kChunk;
        for (uint32_t i = 0; i < batch.job.tiles; i++) {
            for (uint32_t line = 0; line < 16; line += 4) {
                uint32_t* lanes = masks_room(batch.job.room) + i * Vectors::kWords + Vectors::lanes_of(line, 0);
                for (const uint32_t* end = lanes + 16; lanes != end; lanes += 2) {
                    lanes[0] = lanes[16] = lanes[32] = lanes[48] = scramble(token++);
                }
            }
        }
    }

    // A row whose best is infinite has no use for its weights, so it does not matter what they come to.
    [[gnu::noinline]] void weigh(JobKind kind, uint32_t mode, SummarySet set) {
        const bool of_raw = mode == ScanMode::kRaw;
        if (!choose([&](uint32_t place) { return piece_.rows[place].entry & mode; })) return;
        for_each_chosen([&](uint32_t place) {
            const uint32_t best = bits_of(of_raw ? plans_[place].raw_best : plans_[place].best);
            const Factor scale = of_raw ? kRawLogWeightScale : headers_[place].settings.log_weight_scale;
            // Quarters keep both the widest gap and the scale of the highest temperature within float32's normal range.
            const bool is_tiny = (best & kInfinityBits) <= 2 << 23;
            set_constant(place, 0, is_tiny ? 0 : (best ^ kSignBit) - (2 << 23));
            set_constant(place, 1, float32_of(make_real(scale.mantissa >> 2, scale.exponent + 4), kInfinityBits));
            records_[place].set_weight(0);
        });
        const uint32_t masked_from = masks_.open(*arguments_, table_, piece_, !of_raw && arguments_->adjust);
        job_ = job_of(kind, groups_), has_listed_ = false;
        if (masked_from != kNone) std::fill_n(listed_, kTile, 0);
        stream_.run(*this, piece_, job_, masked_from);
        if (has_listed_) weigh_listed();
        store(set, offsetof(BlockSummary, weight_low), sizeof(Weight));
    }

    // Marked tokens' adjusted logits collect in a tile of their own, each in its row's line, until one line is full.
    [[gnu::noinline]] void weigh_listed() {
        for (uint32_t place = 0; place < piece_.count; place++) {
            uint32_t* line = listed_room() + index_of_line(piece_.lines[place]);
            for (uint32_t lane = listed_[place]; lane < kChunk; lane++) line[index_of_lane(lane)] = kMinusInfinityBits;
            listed_[place] = 0;
        }
        Job job = job_;
        job.is_listed = true, job.tiles = 1, has_listed_ = false;
        stream_.start({job, 0});
        stream_.drain();
    }

    void set_constant(uint32_t place, uint32_t set, uint32_t value) {
        Vectors::fill(constants_room() + Vectors::lanes_of(piece_.lines[place], set), value);
    }

    // Writes a part of each chosen row's record.
    void store(SummarySet set, uint32_t from, uint32_t size) {
        const uint32_t offset = record_offset(*arguments_, set, piece_.block) + from;
        for_each_chosen([&](uint32_t place) {
            const auto* bytes = reinterpret_cast<const uint8_t*>(&records_[place]);
            write(arguments_->state, piece_.rows[place].slot(), offset, bytes + from, size);
        });
        wait_for_writes();
    }

    // Chooses the rows that the next steps work on, and returns whether there are any.
    template <typename Wants>
    bool choose(Wants wants) {
        chosen_ = groups_ = 0;
        for (uint32_t place = 0; place < piece_.count; place++) {
            if (wants(place)) chosen_ |= 1u << place, groups_ |= 1u << piece_.lines[place] / 4;
        }
        return chosen_;
    }

    template <typename See>
    void for_each_chosen(See see) {
        for (uint32_t place = 0, rest = chosen_; rest; place++, rest >>= 1) {
            if (rest & 1) see(place);
        }
    }

    const Arguments* arguments_;
    uint32_t chosen_, groups_, listed_[kTile];
    bool has_listed_;
    Job job_;
    JobStream<Kernel> stream_;
    Piece piece_;
    RowTable table_;
    AlignedPlan plans_[kTile];
    Record records_[kTile];
    SlotHeader headers_[kTile];
    PieceMasks masks_;
};

}  // namespace sampling::weigh
