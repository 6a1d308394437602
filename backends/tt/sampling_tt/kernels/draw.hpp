// Applies a row's filters and draws its token (specification, sections 3 and 4).
#pragma once

#include "ranking.hpp"

namespace sampling {

struct Drawn {
    Key best, chosen;  // kNoKey if the row is empty
    Key floor;         // of all the filters together; right only where processed logprobs need it
};

// Whether all that the row can keep fits in a sorted list. The host asks for hashes exactly if it does not.
inline bool draws_from_a_list(const SlotSettings& settings) {
    return settings.flags & Flag::kGreedy || (settings.top_k && settings.top_k <= kMostSorted);
}

// How many of the row's first keys to sort. A row that does not draw from a list still needs its best.
inline uint32_t list_length(const SlotSettings& settings) {
    return draws_from_a_list(settings) && settings.top_k ? settings.top_k : 1;
}

// How many of the sorted `keys` top-p keeps, out of the first `kept`, when it is a share of the first `summed`.
// `weights` is room for as many.
inline uint32_t count_in_top_p(
    const Key* keys, uint32_t kept, uint32_t summed, Factor cut, const LogWeights log_weights, Weight* weights) {
    Weight total = 0, before = 0;
    Weight weight = 0;
    Order weighed = kNone;  // Sixteen-bit logits often tie, and then the weight is known already.
    for (uint32_t i = 0; i < summed; i++) {
        if (key_order(keys[i]) != weighed) weight = weight_of(log_weights(weighed = key_order(keys[i])));
        total += weights[i] = weight;
    }
    const Weight limit = top_p_limit(total, cut);
    uint32_t count = 0;
    while (count < kept && before < limit) before += weights[count++];
    return count;
}

// The `count` sorted keys include the row's best, and every token that could be drawn. `weights` is room for as many.
[[gnu::noinline]] inline Drawn draw_from_list(
    const Key* keys, uint32_t count, const SlotHeader& header, Weight* weights) {
    const SlotSettings& settings = header.settings;
    if (!count) return {kNoKey, kNoKey, kNoKey};
    if (settings.flags & Flag::kGreedy || key_order(keys[0]) == kPlusInfinity) {
        return {keys[0], keys[0], settings.top_k == 1 ? keys[0] : kLowestKey};
    }
    const LogWeights log_weights(settings.log_weight_scale, key_order(keys[0]));
    const uint32_t in_top_k = settings.top_k ? std::min(count, settings.top_k) : count;
    uint32_t kept = in_top_k;
    if (settings.min_p_depth != kNone) {
        while (!log_weights.passes_min_p(key_order(keys[kept - 1]), settings.min_p_depth)) kept--;
    }
    if (settings.top_p_cut.mantissa) {
        const uint32_t summed = settings.flags & Flag::kMinPAfterTopP ? in_top_k : kept;
        kept = count_in_top_p(keys, kept, summed, settings.top_p_cut, log_weights, weights);
    }
    Race race{log_weights, Stream(header.progress)};
    for (uint32_t i = 0; i < kept; i++) race.enter(keys[i]);
    return {keys[0], race.winner, keys[kept - 1]};
}

// For a row that may keep too many tokens to sort. `is_weighed` says that the vector unit summed its weights.
//
// Top-p's own floor is not needed for the draw. Take the winner among all that the other filters keep. If the weight
// ranked before it is under top-p's limit, top-p keeps it, and it is the winner of that smaller set too. If not, top-p
// keeps only tokens ranked before it, so race again among those. A token's score is the same in every round.
[[gnu::noinline]] inline Drawn draw_from_row(
    Ranking& ranking, Key best, const SlotHeader& header, bool is_weighed, bool needs_floor) {
    const SlotSettings& settings = header.settings;
    RowReader& row = ranking.row;
    const LogWeights log_weights(settings.log_weight_scale, key_order(best));
    const Key top_k_floor = settings.top_k ? ranking.cutoffs.top_k_floor(row, best, settings.top_k) : kLowestKey;
    Key floor = std::max(top_k_floor, log_weights.min_p_floor(settings.min_p_depth));
    const auto winner_from = [&](Key from) {
        return ranking.racer.winner_from(row, from, best, log_weights, header.progress);
    };
    if (!settings.top_p_cut.mantissa) return {best, winner_from(floor), floor};
    const Key summed_from = settings.flags & Flag::kMinPAfterTopP ? top_k_floor : floor;
    const Weight total =
        is_weighed ? row.summaries.weight() : weight_from(row, ranking.weights, summed_from, log_weights);
    const Weight limit = top_p_limit(total, settings.top_p_cut);
    floor = floor_of_heavy_keys(row, ranking.weights, floor, log_weights, limit);
    Key chosen = winner_from(floor);
    while (chosen != best && weight_from(row, ranking.weights, chosen + 1, log_weights, limit) >= limit) {
        chosen = winner_from(chosen + 1);
    }
    if (needs_floor) floor = ranking.cutoffs.top_p_floor(row, ranking.weights, floor, best, limit, log_weights);
    return {best, chosen, floor};
}

}  // namespace sampling
