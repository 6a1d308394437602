// io.hpp's ordering of memory, on a Tensix core. Only Blackhole has a data cache to empty.
#pragma once

#include "io.hpp"

namespace sampling {

inline void order_memory() {
    asm volatile("" ::: "memory");
    invalidate_l1_cache();
    asm volatile("" ::: "memory");
}

inline void let_helpers_work() { order_memory(); }

}  // namespace sampling
