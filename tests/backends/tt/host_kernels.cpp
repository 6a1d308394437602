// Runs the tt backend's kernels on the host, for host_chips.py. It stands where device.cpp does: it provides
// io.hpp's functions over plain memory, and stops at anything that the NoC would not do as the kernel expects.
// host_jobs.hpp stands for the vector unit.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "conclude.hpp"
#include "finish.hpp"
#include "join.hpp"
#include "keep.hpp"
#include "offer.hpp"
#include "penalties.hpp"
#include "scan.hpp"
#include "score.hpp"
#include "score_shards.hpp"
#include "shortlist.hpp"
#include "tally.hpp"
#include "update.hpp"
#include "weigh.hpp"

#include "host_jobs.hpp"

namespace {

std::map<uint32_t, std::vector<uint8_t>> buffers;

struct Transfer {
    void* to;
    const void* from;
    uint32_t size;
    std::vector<uint8_t> sent;
};
std::vector<Transfer> reads, writes;
uint32_t transfer_counts[2];  // of reads and of writes, since they were last asked for

uint8_t* locate(const sampling::Buffer& buffer, uint32_t page, uint32_t offset, uint32_t size) {
    std::vector<uint8_t>& bytes = buffers.at(buffer.address);
    require(size && uint64_t{offset} + size <= buffer.page_size, "a transfer lies within one page");
    require(size <= kMostTransferBytes, "a transfer is one packet");
    require((page + uint64_t{1}) * buffer.page_size <= bytes.size(), "a page lies within its buffer");
    return bytes.data() + uint64_t{page} * buffer.page_size + offset;
}

void receive(void* to, size_t size) {
    if (size && std::fread(to, size, 1, stdin) != 1) std::exit(0);
}

// `Spread` is that of the kernel's VectorTile, or 0 if it has no jobs.
template <typename Kernel, uint32_t Spread = 0>
void launch(const sampling::Arguments& arguments) {
    const std::unique_ptr<Kernel> kernel(new Kernel);
    // Backwards, since no worker may count on another's having run.
    for (uint32_t worker = arguments.workers; worker-- > 0;) {
        std::memset(static_cast<void*>(kernel.get()), 0xA5, sizeof(Kernel));  // L1 holds whatever ran before
        if (Spread) vector_unit.open(format_of(arguments.raw_only ? arguments.raw : arguments.logits), Spread);
        kernel->run(arguments, worker);
        require(reads.empty() && writes.empty(), "a kernel waits for its transfers before it ends");
        require(!vector_unit.is_open, "a kernel dismisses the vector unit");
    }
}

}  // namespace

namespace sampling {

// Transfers land only when they are waited for, so a missing wait gives a wrong result.
inline void read_inline(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size) {
    require(offset % 64 == 0 && reinterpret_cast<uintptr_t>(to) % 64 == 0, "reads are aligned to 64 bytes");
    transfer_counts[0]++;
    reads.push_back({to, locate(from, page, offset, size), size, {}});
    std::memset(to, 0x5A, size);
}

void wait_for_reads() {
    for (const Transfer& transfer : reads) std::memcpy(transfer.to, transfer.from, transfer.size);
    reads.clear();
}

inline void write_inline(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size) {
    require(offset % 16 == reinterpret_cast<uintptr_t>(from) % 16, "a write's two ends are equal modulo 16");
    const auto* bytes = static_cast<const uint8_t*>(from);
    transfer_counts[1]++;
    writes.push_back({locate(to, page, offset, size), from, size, {bytes, bytes + size}});
}

void wait_for_writes() {
    for (const Transfer& transfer : writes) {
        require(!std::memcmp(transfer.from, transfer.sent.data(), transfer.size), "bytes stay until they are written");
        std::memcpy(transfer.to, transfer.from, transfer.size);
    }
    writes.clear();
}

uint8_t* logits_room(uint32_t room) { return vector_unit.logits[room].get(); }
uint32_t* masks_room(uint32_t room) { return vector_unit.masks[room].data(); }
uint32_t* constants_room() { return vector_unit.constants.data(); }
uint32_t* listed_room() { return vector_unit.listed.data(); }

void start_job(Job job) {
    require(reads.empty(), "a job's tiles have arrived when it starts");
    vector_unit.start(job);
}

const uint32_t* wait_for_job() { return vector_unit.finish_oldest(); }
void end_job() { vector_unit.spoil_results(); }

}  // namespace sampling

// A command is three words: its kind, a buffer or a kernel, and a size in bytes.
int main() {
    enum : uint32_t { kAllocate, kFree, kStore, kFetch, kLaunch, kCount };
    using namespace sampling;
    constexpr void (*kKernels[])(const Arguments&) = {
        launch<scan::Kernel<1>, 1>, launch<scan::Kernel<2>, 2>, launch<weigh::Kernel, 2>, launch<penalties::Kernel>,
        launch<shortlist::Kernel>, launch<finish::Kernel>, launch<keep::Kernel>, launch<score::Kernel>,
        launch<update::Kernel>, launch<offer::Kernel>, launch<tally::Kernel>, launch<conclude::Kernel>,
        launch<join::Kernel>, launch<score_shards::Kernel>};
    for (uint32_t command[3];;) {
        receive(command, sizeof(command));
        const auto [kind, name, size] = command;
        if (kind == kAllocate) buffers[name].assign(size, 0xC3);
        if (kind == kFree) buffers.erase(name);
        if (kind == kStore) receive(buffers.at(name).data(), size);
        if (kind == kFetch && size) std::fwrite(buffers.at(name).data(), size, 1, stdout);
        if (kind == kCount) {
            std::fwrite(transfer_counts, sizeof(transfer_counts), 1, stdout);
            transfer_counts[0] = transfer_counts[1] = 0;
        }
        if (kind == kLaunch) {
            Arguments arguments;
            require(size == sizeof(arguments), "the host's arguments are the kernels'");
            receive(&arguments, size);
            kKernels[name](arguments);
        }
        std::fflush(stdout);
    }
}
