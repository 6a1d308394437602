// The last kernel of `kept` on a mesh. It puts the shards' bitmasks side by side, without their padding.
#pragma once

#include "bitmask.hpp"
#include "messages.hpp"

namespace sampling::join {

class Kernel {
public:
    void run(const Arguments& arguments, uint32_t worker) {
        const Span vocabulary{0, arguments.vocab_size};
        const uint32_t shard_words = arguments.shard_width / kChunk;
        for (Row row{worker, kNone, 0, false}; row.number < arguments.rows; row.number += arguments.workers) {
            bitmask_.open(arguments.kept, row.number, vocabulary);
            for (uint32_t shard = 0, first = 0; first < vocabulary.chunks(); shard++, first += shard_words) {
                const uint32_t count = std::min(shard_words, vocabulary.chunks() - first);
                theirs_.open(arguments.received, page_from(arguments, row, shard), 0, count);
                for (uint32_t i = 0; i < count; i++) bitmask_.add_word(first + i, theirs_[i]);
            }
            bitmask_.close();
        }
    }

private:
    BitmaskWriter bitmask_;
    Window<uint32_t, 256> theirs_;
};

}  // namespace sampling::join
