// The entry point of the three compute processors. They help the scan in plain C++, and leave the matrix unit alone.
// Each serves the queues of both data-movement processors, until both are closed.
#include "api/compute/common.h"
#include "internal/tt-1xx/cache.h"

#include "row_scan.hpp"
#include "fence.hpp"

void kernel_main() {
    sampling::scan::RowScanQueue* queues[2];
    for (uint32_t processor = 0; processor < 2; processor++) {
        cb_wait_front(processor, 1);
        queues[processor] = reinterpret_cast<sampling::scan::RowScanQueue*>(read_tile_value(processor, 0, 0));
    }
    while (queues[0]->help(COMPILE_FOR_TRISC) | queues[1]->help(COMPILE_FOR_TRISC)) {}
}
