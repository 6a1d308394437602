// The entry point of every kernel on a Tensix core. SAMPLING_KERNEL names the logic that it runs.
#include "api/dataflow/dataflow_api.h"

#include "fence.hpp"

#if SAMPLING_KERNEL_scan
#include "scan.hpp"
#elif SAMPLING_KERNEL_shortlist
#include "shortlist.hpp"
#elif SAMPLING_KERNEL_finish
#include "finish.hpp"
#elif SAMPLING_KERNEL_penalties
#include "penalties.hpp"
#else
#include "update.hpp"
#endif

namespace sampling {

inline uint64_t noc_address(const Buffer& buffer, uint32_t page, uint32_t offset) {
    if (buffer.in_l1) return InterleavedAddrGen<false>{buffer.address, buffer.page_size}.get_noc_addr(page, offset);
    return InterleavedAddrGen<true>{buffer.address, buffer.page_size}.get_noc_addr(page, offset);
}

[[gnu::noinline]] void read(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size) {
    noc_async_read(noc_address(from, page, offset), reinterpret_cast<uintptr_t>(to), size);
}

// The empty asm statements tell the compiler that the NoC, too, reads and writes this core's memory.
void wait_for_reads() {
    noc_async_read_barrier();
    asm volatile("" ::: "memory");
}

[[gnu::noinline]] void write(
    const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size) {
    asm volatile("" ::: "memory");
    // A store may still be on its way to L1. A load cannot pass it, so the NoC starts after both.
    static_cast<void>(static_cast<const volatile uint8_t*>(from)[size - 1]);
    noc_async_write(reinterpret_cast<uintptr_t>(from), noc_address(to, page, offset), size);
}

void wait_for_writes() {
    noc_async_write_barrier();
    asm volatile("" ::: "memory");
}

// The address goes into the first word of the workspace. That word holds whatever the last kernel left there, so the
// helpers cannot poll it: they wait for the push to the circular buffer.
void invite_helpers(void* queue) {
    auto* word = reinterpret_cast<volatile uintptr_t*>(get_write_ptr(PROCESSOR));
    *word = reinterpret_cast<uintptr_t>(queue);
    static_cast<void>(*word);
    order_memory();
    cb_push_back(PROCESSOR, 1);
}

}  // namespace sampling

void kernel_main() {
    using Kernel = sampling::SAMPLING_KERNEL::Kernel;
    static_assert(sizeof(Kernel) + alignof(Kernel) <= WORKSPACE_BYTES);
    // A RISC-V core has a few KiB of stack, so a kernel's state lies in a circular buffer of its own.
    const uintptr_t workspace = (get_write_ptr(PROCESSOR) + alignof(Kernel)) & ~(alignof(Kernel) - 1);
    const auto& arguments = *reinterpret_cast<const sampling::Arguments*>(get_common_arg_addr(0));
    const uint32_t worker = get_arg_val<uint32_t>(0) + PROCESSOR * arguments.cores;
    reinterpret_cast<Kernel*>(workspace)->run(arguments, worker);
}
