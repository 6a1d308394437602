// Shell's sort: insertion among items a wide gap apart, and then with ever narrower gaps. It needs no stack.
#pragma once

#include <cstdint>

namespace sampling {

template <typename Item, typename Before>
[[gnu::always_inline]] inline void shell_sort(Item* items, uint32_t count, Before before) {
    for (uint32_t gap = (count / 4) | 1; gap; gap = gap == 1 ? 0 : (gap / 4) | 1) {
        for (Item *next = items + gap, *const second = next; next < items + count; next++) {
            const Item item = *next;
            if (!before(item, *(next - gap))) continue;
            Item* hole = next;
            do *hole = *(hole - gap), hole -= gap;
            while (hole >= second && before(item, *(hole - gap)));
            *hole = item;
        }
    }
}

}  // namespace sampling
