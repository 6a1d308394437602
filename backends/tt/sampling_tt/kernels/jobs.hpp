// The work that a core's data-movement processor gives to its vector unit. compute.cpp does it on the chip, and the
// tests have a scalar twin. A job covers a few tiles, and gives some numbers for each of their 32 lines.
//
// Jobs end in the order in which they start, and two may be under way. Each has a room for its logits and one for its
// masks, so the next job's tiles can be read while this one's are worked on.
#pragma once

#include <cstdint>

namespace sampling {

enum JobKind : uint32_t {
    // For each tile, each line's highest logit as an Order. A line with a NaN gives more than kPlusInfinity.
    kFindBests,
    // For each tile, half of each line's least coarse hash. It reads no logits: the first 16
    // lines of each tile's masks hold its scrambled tokens, and set 0 of the constants each line's Stream.
    kHash,
    // Each line's weight over all tiles, in two parts: kPartBits of fraction, and the signed rest in units that are
    // as much finer again. Sets 0 and 1 of the constants hold a quarter of minus the best logit, and four times the
    // log-weight scale, as float32.
    kWeigh,
    // The same for the sum of each weight times its depth.
    kWeighDepths,
    kNoMoreJobs,
};

constexpr int kPartBits = 20;
constexpr uint32_t kFineResult = 4;  // which result holds the second part

// One word, so that a single load hands it to the three compute processors.
union Job {
    struct {
        uint32_t kind : 3, room : 1, tiles : 3;
        uint32_t is_masked : 1;  // Set 0 of each tile's masks has a bit for each token that counts.
        uint32_t is_listed : 1;  // Its one tile is the listed logits, which are float32.
        uint32_t groups : 8;     // a bit for every four lines. The results of the others are rubbish.
    };
    uint32_t word;
};

// A vector has 32 lanes, which cover four lines of a tile with eight lanes each. In a tile of float32 they lie on
// every other word. The vector unit can also work in 16 bits, where they fill all the words of a tile half that size.
// `Spread` is 2 or 1 for these.
template <uint32_t Spread>
struct VectorTile {
    static constexpr uint32_t kWords = 512 * Spread;

    // A tile has two sets of eight lanes for each line, one in each of its faces.
    static uint32_t lanes_of(uint32_t line, uint32_t set) {
        return ((line & 16) * 16 + set * 128 + (line & 15) * 8) * Spread;
    }

    [[gnu::always_inline]] static void fill(uint32_t* lanes, uint32_t value) {
#pragma GCC unroll 8
        for (uint32_t lane = 0; lane < 8; lane++) lanes[lane * Spread] = value;
    }

    // A mask is written to two of its lanes, and the vector unit hands it on to the others, which it does more quickly.
    static void set_mask(uint32_t* lanes, uint32_t mask) { lanes[0] = lanes[4 * Spread] = mask; }

    // A result is one vector with a lane for each line. The next one lies kResultPitch further on.
    static uint32_t result_of(uint32_t line) { return (line % 4 * 8 + line / 4) * Spread; }
    static constexpr uint32_t kResultPitch = 32 * Spread;
};

uint8_t* logits_room(uint32_t room);
uint32_t* masks_room(uint32_t room);
uint32_t* constants_room();
uint32_t* listed_room();

// All that was stored or read into the rooms before this call is there for the job.
void start_job(Job job);
// Waits for the oldest job. Its results stay until end_job.
const uint32_t* wait_for_job();
void end_job();

}  // namespace sampling
