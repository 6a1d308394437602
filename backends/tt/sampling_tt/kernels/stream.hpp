// Takes a piece through the vector unit, a job at a time, and keeps one job ahead of it.
#pragma once

#include "jobs.hpp"
#include "tiles.hpp"

namespace sampling {

// A job, and the first of the piece's tiles that it covers.
struct Batch {
    Job job;
    uint32_t first;
};

// `Pass` prepares each batch's rooms, and later takes its results.
template <typename Pass>
class JobStream {
public:
    void run(Pass& pass, const Piece& piece, Job job, uint32_t masked_from = kNone) {
        pass_ = &pass, is_waiting_ = false;
        for (uint32_t first = 0; first < piece.chunks; first += kJobTiles, job.room ^= 1) {
            job.tiles = std::min(kJobTiles, piece.chunks - first), job.is_masked = first >= masked_from;
            if (job.kind != JobKind::kHash) piece.request_tiles(first, job.tiles, logits_room(job.room));
            wait_for_reads();
            pass.prepare({job, first});
            start({job, first});
        }
        drain();
    }

    // Starts a job, and while it runs takes the results of the one before.
    void start(Batch batch) {
        start_job(batch.job);
        drain();
        waiting_ = batch, is_waiting_ = true;
    }

    [[gnu::noinline]] void drain() {
        if (!is_waiting_) return;
        pass_->take(waiting_, wait_for_job());
        end_job();
        is_waiting_ = false;
    }

private:
    Pass* pass_;
    Batch waiting_;
    bool is_waiting_;
};

inline Job job_of(JobKind kind, uint32_t groups) {
    Job job{};
    job.kind = kind, job.groups = groups;
    return job;
}

}  // namespace sampling
