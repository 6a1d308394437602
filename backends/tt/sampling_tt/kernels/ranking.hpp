// All that the finish can ask about one row's ranking. The row is never sorted as a whole: each step reads again only
// the chunks that the scan's summaries cannot rule out.
#pragma once

#include "cutoff.hpp"
#include "measure.hpp"
#include "race.hpp"
#include "reader.hpp"
#include "sort.hpp"

namespace sampling {

// The steps have arrays too large for the stack, so they lie together in the kernel's workspace.
struct Ranking {
    RowReader row;                       // Which keys reach a floor?
    Sorter sorter;                       // Which keys come first?
    WeightCache weights;                 // What do the keys above a floor weigh?
    CutoffFinder cutoffs;                // Where does a large top-k or a top-p end?
    Weight listed_weights[kMostSorted];  // What does each of the first keys weigh?
    RowRacer racer;                      // Which key above a floor has the highest score?
};

}  // namespace sampling
