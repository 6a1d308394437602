// The only way in which the sampling logic reaches memory outside its core.
// device.cpp implements it on the chip's network, the NoC, and the tests implement it on plain memory. The logic needs
// no Tenstorrent header, so any C++17 compiler builds it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sampling {

// A transfer up to this size is one packet on every chip, which takes half the instructions to start.
constexpr uint32_t kMostTransferBytes = 8192;

// Starts a read. `offset` and `to` must be multiples of 64. The bytes are there only after wait_for_reads.
inline void read_inline(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size);
void wait_for_reads();

// Starts a write. `offset` and `from` must be equal modulo 16, and the bytes must not change until wait_for_writes.
inline void write_inline(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size);
void wait_for_writes();

// All but the hottest loops use these, since a kernel has little room for code.
[[gnu::noinline]] inline void read(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size) {
    read_inline(from, page, offset, to, size);
}

[[gnu::noinline]] inline void write(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size) {
    write_inline(to, page, offset, from, size);
}

// These take any size, as several transfers.
[[gnu::noinline]] inline void read_long(const Buffer& from, uint32_t page, uint32_t offset, void* to, uint32_t size) {
    for (uint32_t done = 0; done < size; done += kMostTransferBytes) {
        read(from, page, offset + done, static_cast<uint8_t*>(to) + done, std::min(size - done, kMostTransferBytes));
    }
}

inline void write_long(const Buffer& to, uint32_t page, uint32_t offset, const void* from, uint32_t size) {
    const auto* bytes = static_cast<const uint8_t*>(from);
    for (uint32_t done = 0; done < size; done += kMostTransferBytes) {
        write(to, page, offset + done, bytes + done, std::min(size - done, kMostTransferBytes));
    }
}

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

// Writes single words, up to `Count` of which can be on their way together.
template <uint32_t Count>
class WordWriter {
public:
    // Each word has 16 bytes of its own here, within which it lies as it will in the tensor, since `write` needs
    // both ends to be equal modulo 16.
    void write(uint32_t number, const Buffer& buffer, uint32_t page, uint32_t place, uint32_t value) {
        outgoing_[number][place % 4] = value;
        sampling::write(buffer, page, 4 * place, &outgoing_[number][place % 4], 4);
    }

private:
    alignas(16) uint32_t outgoing_[Count][4];
};

[[gnu::noinline]] inline uint32_t read_word(
    const Buffer& buffer, uint32_t page, uint32_t place, Window<uint32_t, 16>& through) {
    through.open(buffer, page, 0, place + 1);
    return through[place];
}

}  // namespace sampling
