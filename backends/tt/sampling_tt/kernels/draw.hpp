// Draws a row's token (specification, sections 3 and 4).
#pragma once

#include "ranking.hpp"

namespace sampling {

struct Drawn {
    Key best, chosen;  // 0 if the row is empty
    Key floor;         // the lowest key that the filters keep, if processed logprobs need it
};

// `keys` are sorted, and include all that top-k keeps.
[[gnu::noinline]] inline Drawn draw_among(const Key* keys, uint32_t count, const Header& header) {
    const Settings& settings = header.settings;
    if (!count) return {0, 0, 0};
    if (settings.flags & kGreedy || key_order(keys[0]) == kInfinite) {
        return {keys[0], keys[0], settings.top_k == 1 ? keys[0] : kLowestKey};
    }
    const Leads leads(settings.lead_scale, key_order(keys[0]));
    const uint32_t in_top_k = settings.top_k ? std::min(count, settings.top_k) : count;
    uint32_t kept = in_top_k;
    while (settings.min_p != kNone && leads.unclamped(key_order(keys[kept - 1])) < -int64_t{settings.min_p}) kept--;
    if (settings.top_p_cut.mantissa) {
        const uint32_t summed = settings.flags & kMinPAfterTopP ? in_top_k : kept;
        Weight total = 0, before = 0;
        for (uint32_t i = 0; i < summed; i++) total += weight_of(leads(key_order(keys[i])));
        const Weight limit = top_p_limit(total, settings.top_p_cut);
        uint32_t nucleus = 0;
        while (nucleus < kept && before < limit) before += weight_of(leads(key_order(keys[nucleus++])));
        kept = nucleus;
    }
    Race race{leads, Stream(header.progress)};
    for (uint32_t i = 0; i < kept; i++) race.enter(keys[i]);
    return {keys[0], race.winner, keys[kept - 1]};
}

// The highest score from `floor` up. `best` is a key there.
inline Key winner_from(Ranking& ranking, Key floor, Key best, const Leads& leads, const Progress& progress) {
    Race race{leads, Stream(progress)};
    race.enter(best);
    ranking.run_race(floor, race);
    return race.winner;
}

// Top-p needs no sort. Take the winner among all tokens that the other filters keep, and accept it if the weight
// ranked before it is under the limit. If not, only the tokens before it can be kept: repeat there.
[[gnu::noinline]] inline Drawn draw_widely(
    Ranking& ranking, Key best, const Header& header, bool has_weights, bool needs_floor) {
    const Settings& settings = header.settings;
    const Leads leads(settings.lead_scale, key_order(best));
    const Key top_k_floor = settings.top_k ? ranking.cutoff(kLowestKey, best, settings.top_k, nullptr) : kLowestKey;
    Key floor = std::max(top_k_floor, leads.min_p_floor(settings.min_p));
    Key chosen = winner_from(ranking, floor, best, leads, header.progress);
    if (settings.top_p_cut.mantissa) {
        const Key summed = settings.flags & kMinPAfterTopP ? top_k_floor : floor;
        const Weight total = has_weights ? ranking.whole_weight(leads) : ranking.weight_from(summed, leads);
        const Weight limit = top_p_limit(total, settings.top_p_cut);
        while (chosen != best && ranking.weight_from(chosen + 1, leads, limit) >= limit) {
            chosen = winner_from(ranking, chosen + 1, best, leads, header.progress);
        }
        if (needs_floor) floor = ranking.cutoff(floor, best, limit, &leads);
    }
    return {best, chosen, floor};
}

inline bool draws_from_a_list(const Settings& settings) {
    return settings.flags & kGreedy || (settings.top_k && settings.top_k <= Ranking::kMostSorted);
}

inline uint32_t list_length(const Settings& settings) {
    return draws_from_a_list(settings) && settings.top_k ? settings.top_k : 1;
}

// The ranking holds the row's list: `count` sorted keys.
inline Drawn draw(Ranking& ranking, uint32_t count, const Header& header, bool has_weights, bool needs_floor) {
    if (!count || draws_from_a_list(header.settings) || key_order(ranking.sorted()[0]) == kInfinite) {
        return draw_among(ranking.sorted(), count, header);
    }
    return draw_widely(ranking, ranking.sorted()[0], header, has_weights, needs_floor);
}

}  // namespace sampling
