// The only way in which the sampling logic reaches memory outside its core, and the core's other processors.
// device.cpp implements it on the chip's network, the NoC, and the tests implement it on plain memory. The logic needs
// no Tenstorrent header, so any C++17 compiler builds it.
#pragma once

#include <cstdint>

namespace sampling {

// Starts a read. `offset` and `to` must be multiples of 64. The bytes are there only after wait_for_reads.
void read(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size);
void wait_for_reads();

// Starts a write. `offset` and `from` must be equal modulo 16, and the bytes must not change until wait_for_writes.
void write(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size);
void wait_for_writes();

// A core has two data-movement processors, which run the kernels, and three compute processors, which can only reach
// the core's own memory and serve as their helpers. This tells the helpers where their work is, once in a launch.
void invite_helpers(void* queue);
// The other processors see what this one stored before the call earlier than anything that it stores after it.
inline void order_memory();
// Called again and again while a processor waits for its helpers.
inline void let_helpers_work();

// An array in a tensor's page, read on demand. `Size` items around the one last asked for are kept in this core's
// memory, so a reference to an item lasts only until an item outside them is asked for.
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

    // Changes the item here and in the tensor, and waits until it is written.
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
