// What the shards of a mesh send each other. docs/shards.md has the protocol, and _layout.py the sizes.
//
// A message is one page for each row. Once gathered, a tensor has all the pages of the first shard, then all those of
// the second, and so on. A row fills only as much of its page as the others will read.
#pragma once

#include "keys.hpp"
#include "rows.hpp"
#include "weights.hpp"

namespace sampling {

// An offer has two sorted lists of keys.
enum OfferList : uint32_t { kTopList, kCandidateList };

// An offer is this header, then the shard's first tokens for a top-n list, and then its body.
struct alignas(64) OfferHeader {
    uint32_t lengths[2];  // by OfferList
    uint32_t has_nan, overflows;
    Key best, raw_best;  // kNoKey if the shard has nothing above -inf
    Key floor;           // the shard's k-th key where it has sorted that many, which the row's k-th must reach
};
static_assert(sizeof(OfferHeader) == kMessageHeaderBytes);

// The body of a request's offer. That of `score` has an Order for each given token, which is 0 if it is impossible.
struct alignas(64) OfferedCandidates {
    Key keys[kMostCandidates];
    Order raw[kMostCandidates];
};
static_assert(sizeof(OfferedCandidates) == kOfferedCandidatesBytes);

inline uint32_t offset_of(const Arguments& arguments, OfferList list) {
    return list == kTopList ? sizeof(OfferHeader) : arguments.offer_body_offset;
}

// The sums start with these. In `score` the second is the sum of weights times depths, and a count for each given
// token follows.
struct alignas(64) Totals {
    Weight total, raw_total;
};
static_assert(sizeof(Totals) == kMessageHeaderBytes);

struct Sums {
    Totals totals;
    struct Before {
        Weight weight;
        uint32_t count, raw_count;
    } before[kMostCandidates];  // what ranks before each finalist

    static uint32_t bytes_for(uint32_t finalists) { return sizeof(Totals) + finalists * sizeof(Before); }
};
static_assert(sizeof(Sums) == kSumsBytes);

inline uint32_t own_page(const Arguments& arguments, const Row& row) { return row.number - arguments.first_row; }

inline uint32_t page_from(const Arguments& arguments, const Row& row, uint32_t shard) {
    return shard * (arguments.rows - arguments.first_row) + own_page(arguments, row);
}

// Writes a part of the row's next message, and waits until it is written.
[[gnu::noinline]] inline void send(
    const Arguments& arguments, const Row& row, uint32_t offset, const void* from, uint32_t size) {
    write_long(arguments.sent, own_page(arguments, row), offset, from, size);
    wait_for_writes();
}

// Reads the start of what one shard sent for the row.
[[gnu::noinline]] inline void receive(
    const Arguments& arguments, const Buffer& gathered, const Row& row, uint32_t shard, void* to, uint32_t size) {
    read(gathered, page_from(arguments, row, shard), 0, to, size);
    wait_for_reads();
}

}  // namespace sampling
