// The entry point of the three compute processors. They run plain C++ for the scan, and leave the matrix unit alone.
#include "api/compute/common.h"
#include "internal/tt-1xx/cache.h"

#include "chores.hpp"
#include "fence.hpp"

void kernel_main() {
    sampling::scan::Board* boards[2];
    for (uint32_t processor = 0; processor < 2; processor++) {
        cb_wait_front(processor, 1);
        boards[processor] = reinterpret_cast<sampling::scan::Board*>(read_tile_value(processor, 0, 0));
    }
    while (boards[0]->help(COMPILE_FOR_TRISC) | boards[1]->help(COMPILE_FOR_TRISC)) {}
}
