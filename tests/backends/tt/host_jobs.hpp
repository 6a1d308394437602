// The scalar twin of compute.cpp, which does the jobs of jobs.hpp on the host.
//
// A job runs only when it is waited for, so a kernel that reuses a room too early gets a wrong result.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "jobs.hpp"
#include "noise.hpp"
#include "tiles.hpp"

namespace {

using namespace sampling;

void require(bool holds, const char* rule) {
    if (holds) return;
    std::fprintf(stderr, "a kernel broke this rule: %s\n", rule);
    std::abort();
}

float float_of(uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof(value));
    return value;
}

class VectorUnit {
public:
    void open(Format format, uint32_t spread) {
        is_open = true, format_ = format, spread_ = spread;
        for (uint32_t room = 0; room < 2; room++) {
            logits[room].reset(static_cast<uint8_t*>(std::aligned_alloc(64, kJobTiles * format)));
            masks[room].assign(kJobTiles * 512 * spread, kRubbish);
        }
        constants.assign(1024, kRubbish), listed.assign(1024, kRubbish);
        spoil_results();
    }

    void start(Job job) {
        require(is_open && jobs_.size() < 2, "at most two jobs are under way");
        if (job.kind != kNoMoreJobs) return jobs_.push_back(job);
        require(jobs_.empty(), "every job is waited for");
        is_open = false;
    }

    const uint32_t* finish_oldest() {
        require(!jobs_.empty(), "only a job that was started is waited for");
        const Job job = jobs_.front();
        jobs_.pop_front();
        for (uint32_t line = 0; line < kTile; line++) {
            if (!(job.groups >> line / 4 & 1)) continue;
            if (job.kind == kWeigh || job.kind == kWeighDepths) weigh(job, line);
            else for (uint32_t tile = 0; tile < job.tiles; tile++) {
                result(tile, line) = job.kind == kHash ? hash(job, tile, line) : best(job, tile, line);
            }
        }
        return results_.data();
    }

    void spoil_results() { results_.assign(512 * spread_, kRubbish); }

    bool is_open = false;
    std::unique_ptr<uint8_t, void (*)(void*)> logits[2] = {{nullptr, std::free}, {nullptr, std::free}};
    std::vector<uint32_t> masks[2], constants, listed;

private:
    static constexpr uint32_t kRubbish = 0xA5A5A5A5;

    uint32_t& result(uint32_t number, uint32_t line) {
        return results_[(number * VectorTile<1>::kResultPitch + VectorTile<1>::result_of(line)) * spread_];
    }

    // The word that a column's lane sees in one set of a tile of words.
    uint32_t word(
        const std::vector<uint32_t>& tiles, uint32_t tile, uint32_t line, uint32_t set, uint32_t column) const {
        return tiles[(tile * VectorTile<1>::kWords + VectorTile<1>::lanes_of(line, set) + column % 16 / 2) * spread_];
    }

    uint32_t logit(Job job, uint32_t tile, uint32_t line, uint32_t column) const {
        if (job.is_listed) return listed[index_of_line(line) + index_of_lane(column)];
        const uint32_t bits = TileLine::in(logits[job.room].get() + tile * format_, line, format_)[column];
        const bool is_banned = job.is_masked && !(word(masks[job.room], tile, line, 0, column & 8) >> column & 1);
        return is_banned && !is_nan(bits) ? kMinusInfinityBits : bits;
    }

    uint32_t best(Job job, uint32_t tile, uint32_t line) const {
        Order best = kMinusInfinity;
        for (uint32_t column = 0; column < kChunk; column++) {
            const uint32_t bits = logit(job, tile, line, column);
            best = std::max(best, is_nan(bits) ? bits | kSignBit : order_of(bits));
        }
        return best;
    }

    uint32_t hash(Job job, uint32_t tile, uint32_t line) const {
        uint32_t least = ~0u;
        for (uint32_t part = 0; part < 4; part++) {
            for (uint32_t column = 0; column < 16; column += 2) {
                const Stream stream(word(constants, 0, line, 0, column));
                least =
                    std::min(least, stream.coarse_hash(word(masks[job.room], tile, 4 * part + line % 4, 0, column)));
            }
        }
        return least >> 1;
    }

    void weigh(Job job, uint32_t line) {
        uint32_t coarse = 0, fine = 0;
        for (uint32_t i = 0; i < job.tiles * kChunk; i++) {
            const uint32_t column = i % kChunk;
            const float gap =
                float_of(logit(job, i / kChunk, line, column)) * 0.25f + float_of(word(constants, 0, line, 0, column));
            const float depth =
                __builtin_fminf(__builtin_fabsf(gap * float_of(word(constants, 0, line, 1, column))), 64);
            const float weight = __builtin_exp2(double{kPartBits} - depth) * (job.kind == kWeighDepths ? depth : 1);
            const float rounded = __builtin_rintf(weight);
            coarse += static_cast<int32_t>(rounded);
            fine += static_cast<int32_t>(__builtin_rintf((weight - rounded) * (1 << kPartBits)));
        }
        result(0, line) = coarse, result(kFineResult, line) = fine;
    }

    Format format_;
    uint32_t spread_;
    std::deque<Job> jobs_;
    std::vector<uint32_t> results_;
} vector_unit;

}  // namespace
