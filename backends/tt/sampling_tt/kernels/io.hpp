// The only way in which the sampling logic reaches memory outside its core, and the core's other processors.
// device.cpp implements it on the NoC. Nothing else needs a Tenstorrent header, so any C++17 compiler builds it.
#pragma once

#include <cstdint>

namespace sampling {

// An interleaved tensor. A page is one tile, or one row if the layout is row-major.
struct Buffer {
    uint32_t address;
    uint32_t page_size;
    uint32_t in_l1;
};

// `offset` and `to` are multiples of 64. The bytes are there after wait_for_reads.
void read(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size);
void wait_for_reads();

// `offset` and `from` are equal modulo 16. The bytes at `from` must stay until wait_for_writes.
void write(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size);
void wait_for_writes();

// Hands the address of something in this core's memory to its compute processors, once in a launch.
void invite_helpers(void* board);
// What this processor stored before this call, the others see before anything that it stores after it.
inline void order_memory();
inline void let_helpers_work();

// Keeps the part of an array that was last asked for, `Size` items at a time.
template <typename Item, uint32_t Size>
class Window {
public:
    void open(const Buffer& buffer, uint32_t page, uint32_t offset, uint32_t length) {
        buffer_ = &buffer, page_ = page, offset_ = offset, length_ = length, part_ = kNoPart;
    }

    const Item& operator[](uint32_t index) {
        if (index / Size != part_) load(index / Size);
        return items_[index % Size];
    }

    // Writes through, and waits.
    void set(uint32_t index, Item item) {
        if ((*this)[index] == item) return;
        items_[index % Size] = item;
        write(*buffer_, page_, offset_ + index * sizeof(Item), &items_[index % Size], sizeof(Item));
        wait_for_writes();
    }

private:
    static_assert(Size * sizeof(Item) % 64 == 0);
    static constexpr uint32_t kNoPart = ~0u;

    [[gnu::noinline]] void load(uint32_t part) {
        const uint32_t first = part * Size, count = length_ - first < Size ? length_ - first : Size;
        read(*buffer_, page_, offset_ + first * sizeof(Item), items_, count * sizeof(Item));
        wait_for_reads();
        part_ = part;
    }

    const Buffer* buffer_;
    uint32_t page_, offset_, length_, part_;
    alignas(64) Item items_[Size];
};

}  // namespace sampling
