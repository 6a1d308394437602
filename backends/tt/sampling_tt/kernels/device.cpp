// The entry point of every kernel on a core's data-movement processor. SAMPLING_KERNEL names the logic that it runs.
#include "api/dataflow/dataflow_api.h"

#include SAMPLING_KERNEL_HEADER
#include "jobs.hpp"

namespace sampling {

[[gnu::always_inline]] inline uint64_t noc_address(const Buffer& buffer, uint32_t page, uint32_t offset) {
    if (buffer.in_l1) return InterleavedAddrGen<false>{buffer.address, buffer.page_size}.get_noc_addr(page, offset);
    return InterleavedAddrGen<true>{buffer.address, buffer.page_size}.get_noc_addr(page, offset);
}

// A store to the NoC's registers or to a circular buffer's counter can overtake earlier stores to L1. Those stay in
// order among themselves, so it is enough to wait for one more. That takes a load from the very same address whose
// result is used: Wormhole's fence does nothing. The word is the workspace's first, which no kernel owns.
[[gnu::always_inline]] inline void finish_stores() {
    uint32_t loaded;
    const uint32_t word = get_write_ptr(Room::kWorkspace);
    asm volatile("sw zero, 0(%1)\n lw %0, 0(%1)\n addi x0, %0, 0" : "=&r"(loaded) : "r"(word) : "memory");
}

[[gnu::always_inline]] inline void read_inline(
    const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size) {
    noc_async_read<kMostTransferBytes>(noc_address(from, page, offset), reinterpret_cast<uintptr_t>(to), size);
}

// The empty asm statements tell the compiler that the NoC, too, reads and writes this core's memory.
void wait_for_reads() {
    noc_async_read_barrier();
    asm volatile("" ::: "memory");
}

[[gnu::always_inline]] inline void write_inline(
    const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size) {
    finish_stores();
    noc_async_write<kMostTransferBytes>(reinterpret_cast<uintptr_t>(from), noc_address(to, page, offset), size);
}

void wait_for_writes() {
    noc_async_write_barrier();
    asm volatile("" ::: "memory");
}

#if SAMPLING_HAS_JOBS
// Nothing is ever pushed to these circular buffers, so their pointers stay at their starts.
template <typename Word>
Word* room_start(Room buffer, uint32_t room) {
    return reinterpret_cast<Word*>(get_write_ptr(buffer) + room * kJobTiles * get_tile_size(buffer));
}

uint8_t* logits_room(uint32_t room) { return room_start<uint8_t>(Room::kLogits, room); }
uint32_t* masks_room(uint32_t room) { return room_start<uint32_t>(Room::kMasks, room); }
uint32_t* constants_room() { return room_start<uint32_t>(Room::kConstants, 0); }
uint32_t* listed_room() { return room_start<uint32_t>(Room::kListed, 0); }

void start_job(Job job) {
    cb_reserve_back(Room::kJobs, 1);
    *reinterpret_cast<volatile uint32_t*>(get_write_ptr(Room::kJobs)) = job.word;
    finish_stores();
    cb_push_back(Room::kJobs, 1);
}

// Blackhole's processors have a small data cache, which may hold an earlier job's results.
const uint32_t* wait_for_job() {
    cb_wait_front(Room::kResults, 1);
    invalidate_l1_cache();
    asm volatile("" ::: "memory");
    return reinterpret_cast<const uint32_t*>(get_read_ptr(Room::kResults));
}

void end_job() {
    asm volatile("" ::: "memory");
    cb_pop_front(Room::kResults, 1);
}
#endif

}  // namespace sampling

void kernel_main() {
    using Kernel = sampling::SAMPLING_KERNEL;
    static_assert(sizeof(Kernel) + alignof(Kernel) <= WORKSPACE_BYTES);
    // A RISC-V core has a few KiB of stack, so a kernel's state lies in a circular buffer of its own.
    const uintptr_t workspace = (get_write_ptr(sampling::Room::kWorkspace) + alignof(Kernel)) & ~(alignof(Kernel) - 1);
    const auto& arguments = *reinterpret_cast<const sampling::Arguments*>(get_common_arg_addr(0));
    reinterpret_cast<Kernel*>(workspace)->run(arguments, get_arg_val<uint32_t>(0));
}
